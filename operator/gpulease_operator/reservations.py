"""Reconciles one reservation: read, decide, apply. `decide.leftovers` and `decide.reservation` have the rules."""

import math
from typing import NamedTuple

from msgspec.structs import replace

from gpulease.kube.cache import key_of
from gpulease.model import lease_status
from gpulease.model.ask import Ask
from gpulease.model.lease import Lease, Phase
from gpulease.model.lease_status import EVICTION_BLOCKED
from gpulease.model.ledger import Holder, Ledger
from gpulease.rules.booking import can_take_over
from gpulease.rules.queue import queue_key
from gpulease.scheduling.scheduler import Scheduler
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.decide import leftovers
from gpulease_operator.decide.decision import Close, Strand
from gpulease_operator.decide.reservation import ActiveFacts, PendingFacts, decide, decide_ended
from gpulease_operator.executor import Executor
from gpulease_operator.facts import grant_facts, leftover_facts, read_live
from gpulease_operator.head_start import HeadStarts
from gpulease_operator.nominations import Nominations

_STEPS_TO_END = 3  # close, strand, and write the last status


class LeaseQueue(NamedTuple):
    """What the operator remembers of the reservations and gangs that wait."""

    scheduler: Scheduler
    head_starts: HeadStarts
    nominations: Nominations

    def forget(self, uid: str) -> None:
        for memory in self:
            memory.forget(uid)


class ReservationReconciler:
    """Queues and grants reservations, as kube-scheduler and the extender do pods, and ends them."""

    def __init__(self, cluster: OperatorCluster, executor: Executor, queue: LeaseQueue) -> None:
        self._cluster, self._executor, self._queue = cluster, executor, queue
        self._scheduler, self._head_starts, self._nominations = queue

    def enqueue_pending(self) -> None:
        """At start-up, so that they are served in queue order and not in the order in which they are reconciled."""
        cluster = self._cluster
        reservations = (lease for lease in cluster.leases.values() if lease.is_reservation)
        waiting = [(ask, lease) for lease in reservations if (ask := cluster.waiting_ask(lease.holder))]
        for ask, lease in sorted(waiting, key=lambda each: (queue_key(each[0]), each[1].version)):
            self._scheduler.enqueue(ask, list(cluster.nodes.items) if lease.gang else self._offered(lease))

    async def reconcile(self, holder: Holder) -> float:
        cluster = self._cluster
        if cluster.lease(holder) is None and holder.uid in cluster.nominations:
            await cluster.read_lease(holder)
        settle_at = await self._clear_leftovers(holder)
        if (lease := cluster.lease(holder)) and lease.gang:
            return cluster.clock()  # the cache has only now shown what it is
        if lease and lease.phase is Phase.PENDING and settle_at == math.inf:
            decision = decide(await self._read_pending(lease))
            await self._executor.apply(lease, decision)
            return decision.requeue_at
        if lease and lease.phase is Phase.ENDED:
            await self._executor.apply(lease, decide_ended(lease))
        # If it is still Pending, another replica is granting it, and a write now would only spoil that.
        self._scheduler.forget(holder.uid)
        return min(settle_at, await self._reconcile_active(lease)) if lease and lease.has_grant else settle_at

    async def _clear_leftovers(self, holder: Holder) -> float:
        facts = leftover_facts(self._cluster, holder)
        decision = leftovers.decide(facts)
        if not facts.waiting:
            self._queue.forget(holder.uid)
        await self._executor.apply(Lease.stand_in(holder), decision)
        return decision.requeue_at

    async def _reconcile_active(self, lease: Lease) -> float:
        facts = self._read_active(lease)
        decision = decide(facts)
        if decision.needs_live_read:
            await read_live(self._cluster, facts.granted)
            decision = decide(self._read_active(lease))
        for _ in range(_STEPS_TO_END):
            lease, _obstacle = await self._executor.apply(lease, decision)
            if not any(isinstance(action, Close | Strand) for action in decision.actions):
                break
            decision = decide(self._read_active(lease))  # on the ledger that the write has just returned
        return decision.requeue_at

    async def _read_pending(self, lease: Lease) -> PendingFacts:
        cluster = self._cluster
        if (ask := cluster.waiting_ask(lease.holder)) is None:
            return PendingFacts(lease, None, cluster.clock(), class_objection=cluster.class_objection(lease))
        offered = self._offered(lease)
        if restored := self._read_restored(lease, ask, offered):
            self._scheduler.forget(lease.uid)
            return restored
        placed = self._scheduler.place(ask, offered)
        if placed.node:
            has_waited = bool(lease.reason)
            pod_goes_first = has_waited and self._head_starts.is_owed(ask, placed.node)
            return PendingFacts(lease, ask, cluster.clock(), placed.node, pod_goes_first=pod_goes_first)
        self._head_starts.forget(ask.holder.uid)
        choice, excludes = await self._nominations.choose(ask, lease), bool(cluster.ledgers.items.keys() - offered)
        return PendingFacts(lease, ask, cluster.clock(), "", placed.reason, excludes_gpu_nodes=excludes, choice=choice)

    def _read_restored(self, lease: Lease, ask: Ask, offered: list[str]) -> PendingFacts | None:
        """If pods already run under its name, as after a restore, it goes where they are and skips the queue."""
        cluster, now = self._cluster, self._cluster.clock()
        for pod in cluster.pods_inside[key_of(lease.namespace, lease.name)]:
            if pod.leaving or pod.node not in offered or not cluster.usable(pod.node):
                continue
            ledger = cluster.ledgers.get(pod.node) or Ledger(pod.node)
            inner = ledger.grant(pod.grant_id)
            outer = ledger.grant(inner.reservation) if inner else None
            heir = replace(ask, replaces=outer.id) if outer else None
            if heir and can_take_over(heir, ledger, cluster.headroom(heir)):
                return PendingFacts(lease, heir, now, pod.node)
            # The node has yet to adopt the pod, the earlier lease's grant to be settled, or a new quota to be swept.
            unswept = not all(quota.swept for quota in cluster.accounts(ask))
            unsettled = not ledger.cards or (outer and (not outer.closing or (outer.orphaned and unswept)))
            if unsettled and now < lease.created_at + cluster.settings.restore_grace:
                return PendingFacts(lease, ask, now, awaits_adoption=True)
        return None

    def _read_active(self, lease: Lease) -> ActiveFacts:
        cluster, obstacles = self._cluster, {}
        granted = grant_facts(cluster, lease, lease.node, lease.grant_id)
        for inner in granted.ledger.inside(lease.grant_id) if granted.ledger else ():
            inner_lease = cluster.lease(inner.holder)
            blocked = lease_status.condition(inner_lease.status, EVICTION_BLOCKED) if inner_lease else None
            if blocked and blocked["status"] == "True":
                obstacles[inner.holder.name] = blocked.get("message", "")
        return ActiveFacts(lease, granted, cluster.settings, cluster.clock(), obstacles)

    def _offered(self, lease: Lease) -> list[str]:
        selector, tolerations = lease.spec.get("nodeSelector") or {}, lease.spec.get("tolerations") or ()
        return [node.name for node in self._cluster.nodes.values() if node.admits(selector, tolerations)]
