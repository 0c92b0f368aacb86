"""Which holders could give way to a request: who is leaving, who is stuck, and whom a disruption budget protects."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from gpulease.model.ask import Ask, Purpose
from gpulease.model.budgets import Budget
from gpulease.model.grant import Grant, ParkState
from gpulease.model.ledger import Ledger
from gpulease.model.pod import Pod, same_pod
from gpulease.model.shares import POD, Holder
from gpulease.model.store import Index, Store, key_of
from gpulease.model.times import Clock
from gpulease.planner.moves import Moves
from gpulease.planner.standings import Standings
from gpulease.planner.victims import Evictability, Standing, displacement_reason, priority_to_displace
from gpulease.rules.disruption import allowance, spent_by_evicting
from gpulease.rules.parking import disrupts, is_down, is_stuck_parking
from gpulease.rules.ranking import nominations_ahead
from gpulease.rules.turns import turn_ends_at
from gpulease.settings import Settings

# A pod whose processes outlive its grace period by this much is stuck, and nobody should wait for it.
_OVERDUE = 120.0


class Holders:
    """Keeps the indexes that spare a search most nodes, and remembers how long each departed pod has kept its grant."""

    def __init__(
        self,
        pods: Store[Pod],
        ledgers: Store[Ledger],
        members: Index[Pod],
        budgets_in: Index[Budget],
        standings: Standings,
        moves: Moves,
        settings: Settings,
        clock: Clock,
    ) -> None:
        self._pods, self._ledgers, self._members, self._budgets_in = pods, ledgers, members, budgets_in
        self._standings, self._moves, self._settings, self._clock = standings, moves, settings, clock
        self._deleting_on: Counter[str] = Counter()  # pods, by node
        self._over_since: dict[str, dict[str, float]] = {}  # by node, then grant id: its pod is gone or finished
        self._stalled: dict[str, list[Holder]] = {}  # by node
        self._with_excess: set[str] = set()
        self._lowest_priority: dict[str, float] = {}  # by node: the least that could displace somebody there
        self._cheapest: list[tuple[float, str]] | None = None  # the same in order, worked out when it is needed
        pods.listen(self._count_deleting)
        ledgers.listen(self._ledger_changed)

    def may_give_way_to(self, ask: Ask) -> bool:
        """A quick test before any search. An excess gives way even to a request that may not preempt."""
        if self._with_excess or ask.grows or self._moves.movable_on:
            return True
        cheapest = self._cheapest_nodes() if ask.may_preempt else []
        return bool(cheapest) and (cheapest[0][0] <= ask.priority or self._standings.active)

    def nodes_worth_searching(self, ask: Ask, *, may_reclaim: bool) -> list[str]:
        """Returns the nodes on which somebody could give way to the request, with the lowest priorities first."""
        cheapest = self._cheapest_nodes() if ask.may_preempt else []
        lent = self._standings.nodes_lent(ask.holder.namespace) if may_reclaim and cheapest else set()
        nodes = [node for priority, node in cheapest if priority <= ask.priority or node in lent]
        if nodes or (may_reclaim and cheapest):
            # Room that leaving pods are about to free costs no victim, whatever their priority.
            nodes = [*self._deleting_on, *nodes]
        return list(dict.fromkeys([*nodes, *sorted(self._with_excess)]))

    def evictability(self, ledger: Ledger, ask: Ask) -> Evictability:
        now, namespace = self._clock(), ask.holder.namespace
        # The victims of nominations ahead count as gone, or their room would be taken off twice.
        already_victims = {victim for ahead in nominations_ahead(ledger, ask) for victim in ahead.victims}
        in_teams = ledger.outer_grants if self._standings.active else ()
        standings = {grant.id: self._standings.standing(grant, namespace) for grant in in_teams}
        turns = self._turns(ledger, ask, standings)
        moving = {kept.move.grant_id for kept in self._moves if kept.move.waiter == ask.holder}
        rules = Evictability(
            moving=moving, standings=standings, turns_over={key for key, at in turns.items() if at <= now}
        )
        leaving, unevictable, allowed = set(), set(), {}
        spends: dict[str, list[str]] = {}
        for grant in ledger.outer_grants:
            stop_times = [self._stop_by(ledger, inner, now) for inner in ledger.pod_grants(grant)]
            stopping = None not in stop_times and (grant.holder.kind == POD or grant.closing)
            overdue = any(at is not None and now > at + _OVERDUE for at in stop_times)
            # An allocation is not held for the grace period of another pod.
            too_slow = overdue or (stopping and ask.holds_a_call and bool(grant.memory_mib))
            is_own = ask.purpose is Purpose.GROW and grant.holder == ask.holder
            if too_slow or is_own or is_stuck_parking(grant, self._settings.parking_timeout, now):
                unevictable.add(grant.id)
            elif (
                grant.id in already_victims or stopping or grant.park_state is ParkState.PARKING or not grant.memory_mib
            ):
                leaving.add(grant.id)
            elif not self._settings.preemption:
                unevictable.add(grant.id)
            elif (budgets := self._budgets_in[grant.holder.namespace]) and disrupts(grant, rules.reason(ask, grant)):
                for pod in self.pods_under(ledger, grant):
                    spent = spent_by_evicting(pod, budgets)
                    if spent is None:
                        unevictable.add(grant.id)
                    for budget in spent or ():
                        spends.setdefault(grant.id, []).append(budget.key)
                        allowed[budget.key] = allowance(budget, self.stalled_in(budget.namespace))
        return Evictability(leaving, unevictable, spends, allowed, standings, rules.turns_over, turns.keys(), moving)

    def _turns(self, ledger: Ledger, ask: Ask, standings: Mapping[str, Standing]) -> dict[str, float]:
        """For a wake, from when each equal must give way that need not otherwise, by grant id."""
        sleeper = next((grant for grant in ledger.grants if grant.holder == ask.holder), None) if ask.wakes else None
        ends = {
            grant.id: turn_ends_at(ledger, grant, sleeper, self._settings)
            for grant in ledger.outer_grants
            if sleeper
            and grant.memory_mib
            and not displacement_reason(ask, grant, standings.get(grant.id, Standing.OWN))
        }
        return {grant_id: at for grant_id, at in ends.items() if at < math.inf}

    def stalled_in(self, namespace: str) -> list[Pod]:
        holders = (holder for of_node in self._stalled.values() for holder in of_node if holder.namespace == namespace)
        return list(filter(None, map(self._pod, holders)))

    def are_protected(self, pods: Iterable[Pod]) -> bool:
        """Whether disruption budgets forbid evicting all of these."""
        spends = [spent_by_evicting(pod, self._budgets_in[pod.namespace]) for pod in pods]
        budgets = {budget.key: budget for spent in spends for budget in spent or ()}
        times = Counter(budget.key for spent in spends for budget in spent or ())
        return None in spends or any(
            times[key] > allowance(budget, self.stalled_in(budget.namespace)) for key, budget in budgets.items()
        )

    def pods_under(self, ledger: Ledger, grant: Grant) -> list[Pod]:
        """The unfinished pods that an end of this grant would have to stop."""
        if grant.gang:
            members = self._members[key_of(grant.holder.namespace, grant.holder.name)]
            return [pod for pod in members if pod.in_gang and pod.node and not pod.finished]
        pods = (self._pod(inner.holder) for inner in ledger.pod_grants(grant))
        return [pod for pod in pods if pod is not None and not pod.finished]

    def _pod(self, holder: Holder) -> Pod | None:
        return same_pod(self._pods.get(holder.name, holder.namespace), holder)

    def _cheapest_nodes(self) -> list[tuple[float, str]]:
        if not self._settings.preemption:
            return []
        if self._cheapest is None:
            for name in self._ledgers.items.keys() - self._lowest_priority.keys():
                holding = (grant for grant in self._ledgers.items[name].outer_grants if grant.memory_mib)
                self._lowest_priority[name] = min(map(priority_to_displace, holding), default=math.inf)
            self._cheapest = sorted(
                (priority, node) for node, priority in self._lowest_priority.items() if priority < math.inf
            )
        return self._cheapest

    def _stop_by(self, ledger: Ledger, grant: Grant, now: float) -> float | None:
        pod = self._pod(grant.holder)
        if pod is None and not self._pods.complete:
            return None
        if pod is None or pod.finished:
            return self._over_since.setdefault(ledger.name, {}).setdefault(grant.id, now)
        # One that has given itself longer is worth no wait. It can be a victim, and its grace is then cut.
        bound = self._settings.max_termination_grace
        return pod.stop_by if pod.grace <= bound or (pod.stop_by or now) <= now + bound else None

    def _count_deleting(self, old: Pod | None, new: Pod | None) -> None:
        if new and new.deleting:
            self._deleting_on[new.node] += 1
        if old and old.deleting:
            self._deleting_on[old.node] -= 1
            if not self._deleting_on[old.node]:
                del self._deleting_on[old.node]

    def _ledger_changed(self, old: Ledger | None, new: Ledger | None) -> None:
        self._cheapest, over_since = None, {}
        if old:
            over_since = self._over_since.pop(old.name, {})
            self._stalled.pop(old.name, None)
            self._lowest_priority.pop(old.name, None)
            self._with_excess.discard(old.name)
        if new is None:
            return
        if kept := {grant_id: since for grant_id, since in over_since.items() if new.grant(grant_id)}:
            self._over_since[new.name] = kept
        if stalled := [grant.holder for grant in new.grants if grant.parking and is_down(new, grant)]:
            self._stalled[new.name] = stalled
        if new.has_excess:
            self._with_excess.add(new.name)
