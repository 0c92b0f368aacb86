"""Which holders on a node are leaving, stuck or protected, as the pod and budget caches show them."""

from collections import Counter
from collections.abc import Iterable

from gpulease.kube.cache import key_of
from gpulease.kube.cluster import Cluster
from gpulease.model.ask import Ask
from gpulease.model.ledger import POD, Grant, Holder, Ledger, ParkState
from gpulease.model.pod import Pod
from gpulease.rules.disruption import allowance, spent_by_evicting
from gpulease.rules.nomination import victims_ahead
from gpulease.rules.parking import disrupts, is_stalled, is_stuck_parking
from gpulease.rules.victims import Evictability

# A pod whose processes outlive its grace period by this much is stuck, and nobody should wait for it.
_OVERDUE = 120.0


class EvictabilityIndex:
    """Gathers a node's `Evictability`, and remembers for how long each departed pod has kept its grant."""

    def __init__(self, cluster: Cluster) -> None:
        self.deleting_on: Counter[str] = Counter()  # pods, by node
        self._cluster = cluster
        self._over_since: dict[str, dict[str, float]] = {}  # by node, then grant id: its pod is gone or finished
        self._stalled: dict[str, list[Holder]] = {}  # by node
        cluster.pods.listen(self._count_deleting)
        cluster.ledgers.listen(self._note_stalled)
        cluster.ledgers.listen(self._forget_removed)

    def of(self, ledger: Ledger, ask: Ask) -> Evictability:
        now, already_victims = self._cluster.clock(), victims_ahead(ledger, ask)
        settings = self._cluster.settings
        leaving, unevictable, allowed = set(), set(), {}
        spends: dict[str, list[str]] = {}
        for grant in ledger.outer_grants:
            stop_times = [self._stop_by(ledger, each, now) for each in ledger.pod_grants(grant)]
            stopping = None not in stop_times and (grant.holder.kind == POD or grant.closing)
            overdue = any(at is not None and now > at + _OVERDUE for at in stop_times)
            if overdue or is_stuck_parking(grant, settings.parking_timeout, now):
                unevictable.add(grant.id)
            elif (
                grant.id in already_victims or stopping or grant.park_state is ParkState.PARKING or not grant.memory_mib
            ):
                leaving.add(grant.id)
            elif not settings.preemption:
                unevictable.add(grant.id)
            elif disrupts(grant) and (budgets := self._cluster.budgets_in[grant.holder.namespace]):
                for pod in self.pods_under(ledger, grant):
                    spent = spent_by_evicting(pod, budgets)
                    if spent is None:
                        unevictable.add(grant.id)
                    for budget in spent or ():
                        spends.setdefault(grant.id, []).append(budget.key)
                        allowed[budget.key] = allowance(budget, self.stalled_in(budget.namespace))
        standings = {
            grant.id: self._cluster.standing(grant, ask)
            for grant in ledger.outer_grants
            if self._cluster.standings.active
        }
        return Evictability(leaving, unevictable, spends, allowed, standings)

    def stalled_in(self, namespace: str) -> list[Pod]:
        holders = (holder for of_node in self._stalled.values() for holder in of_node if holder.namespace == namespace)
        return list(filter(None, map(self._cluster.pod, holders)))

    def protects(self, pods: Iterable[Pod]) -> bool:
        """Whether disruption budgets forbid evicting all of these."""
        spends = [spent_by_evicting(pod, self._cluster.budgets_in[pod.namespace]) for pod in pods]
        budgets = {budget.key: budget for spent in spends for budget in spent or ()}
        times = Counter(budget.key for spent in spends for budget in spent or ())
        return None in spends or any(
            times[key] > allowance(budget, self.stalled_in(budget.namespace)) for key, budget in budgets.items()
        )

    def pods_under(self, ledger: Ledger, grant: Grant) -> list[Pod]:
        """The unfinished pods that an end of this grant would have to stop."""
        if grant.gang:
            members = self._cluster.members[key_of(grant.holder.namespace, grant.holder.name)]
            return [pod for pod in members if pod.in_gang and pod.node and not pod.finished]
        pods = (self._cluster.pod(each.holder) for each in ledger.pod_grants(grant))
        return [pod for pod in pods if pod is not None and not pod.finished]

    def _stop_by(self, ledger: Ledger, grant: Grant, now: float) -> float | None:
        pod = self._cluster.pod(grant.holder)
        if pod is None or pod.finished:
            return self._over_since.setdefault(ledger.name, {}).setdefault(grant.id, now)
        # One that has given itself longer is worth no wait. It can be a victim, and its grace is then cut.
        bound = self._cluster.settings.max_termination_grace
        return pod.stop_by if pod.grace <= bound or (pod.stop_by or now) <= now + bound else None

    def _count_deleting(self, old: Pod | None, new: Pod | None) -> None:
        if new and new.deleting:
            self.deleting_on[new.node] += 1
        if old and old.deleting:
            self.deleting_on[old.node] -= 1
            if not self.deleting_on[old.node]:
                del self.deleting_on[old.node]

    def _note_stalled(self, old: Ledger | None, new: Ledger | None) -> None:
        if old:
            self._stalled.pop(old.name, None)
        if new and (stalled := [grant.holder for grant in new.grants if is_stalled(grant)]):
            self._stalled[new.name] = stalled

    def _forget_removed(self, old: Ledger | None, new: Ledger | None) -> None:
        over = self._over_since.pop(old.name, {}) if old else {}
        if new and (kept := {grant_id: since for grant_id, since in over.items() if new.grant(grant_id)}):
            self._over_since[new.name] = kept
