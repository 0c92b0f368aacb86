"""Reconciles one gang: read, decide, apply. `decide.gang_wait` and `decide.gang` have the rules."""

import asyncio
import math

from msgspec.structs import replace

from gpulease.kube.cache import key_of
from gpulease.kube.errors import Forbidden
from gpulease.model.gang import GangRecord
from gpulease.model.lease import Lease, Phase
from gpulease.model.ledger import Holder
from gpulease.model.pod import Pod
from gpulease.protocol import ids
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.decide import gang, gang_wait, leftovers
from gpulease_operator.decide.decision import Decision, Evict, TellMember
from gpulease_operator.decide.gang import GangFacts
from gpulease_operator.decide.gang_wait import WaitFacts
from gpulease_operator.events import Events, Notice
from gpulease_operator.executor import Executor
from gpulease_operator.facts import grant_facts, leftover_facts, read_live
from gpulease_operator.gang_sources import GangSources
from gpulease_operator.lease_writer import LeaseWriter
from gpulease_operator.reservations import LeaseQueue

_NO_LEASE_RETRY = 30.0
_LOADS_RETRY = 0.05


class GangReconciler:
    """Gives each gang a lease, takes that through the reservations' queue, and lets the members through their gates."""

    def __init__(
        self, cluster: OperatorCluster, executor: Executor, queue: LeaseQueue, lease_writer: LeaseWriter, events: Events
    ) -> None:
        self._cluster, self._executor, self._lease_writer, self._events = cluster, executor, lease_writer, events
        self._queue, (self._scheduler, self._head_starts, self._nominations) = queue, queue
        self._sources = GangSources(cluster.api, cluster.clock)

    async def reconcile(self, holder: Holder) -> float:
        """`holder` has no UID if the gang has no lease."""
        if not holder.uid:
            return await self._reconcile_unrecorded(holder)
        settle_at = await self._clear_leftovers(holder)
        if (lease := self._cluster.lease(holder)) is None or lease.gang is None:
            return settle_at
        if lease.has_grant:
            return min(settle_at, await self._reconcile_granted(lease, lease.gang))
        # Another replica may be granting it, and a write now would only spoil that.
        return settle_at if settle_at < math.inf else await self._reconcile_waiting(lease)

    async def _clear_leftovers(self, holder: Holder) -> float:
        facts = leftover_facts(self._cluster, holder)
        decision = leftovers.decide(facts)
        if not facts.waiting or decision.requeue_at < math.inf:
            self._queue.forget(holder.uid)
        # Settling a Pending lease fences it, and those writes would spoil each other.
        fences = isinstance(facts.holder, Lease) and facts.holder.phase is Phase.PENDING
        await self._executor.apply(Lease.stand_in(holder), replace(decision, together=not fences))
        return decision.requeue_at

    async def _reconcile_unrecorded(self, holder: Holder) -> float:
        cluster = self._cluster
        facts = await self._read_waiting(replace(Lease.stand_in(holder), gang=GangRecord()))
        decision, is_a_gang = gang_wait.decide(facts), gang_wait.is_a_gang(facts)
        if not (decision.actions or is_a_gang):
            return math.inf
        if found := await cluster.leases.read(holder.name, holder.namespace):
            return math.inf if found.gang else self._cannot_record(facts, "a reservation has the name of its lease")
        await self._executor.apply(facts.lease, decision)
        try:
            if is_a_gang:
                await self._lease_writer.create_for_gang(holder)
        except Forbidden as error:
            return self._cannot_record(facts, error.message)
        return decision.requeue_at

    def _cannot_record(self, facts: WaitFacts, why: str) -> float:
        message = f"Its gang {facts.lease.name} cannot start, since its GPULease cannot be made: {why}"
        for pod, _ in gang_wait.waiting_members(facts.pods)[:1]:
            self._events.tell(pod.holder, Notice("GangHasNoLease", "", message))
        return facts.now + _NO_LEASE_RETRY

    async def _reconcile_waiting(self, lease: Lease) -> float:
        cluster = self._cluster
        facts = await self._read_waiting(lease)
        if (ask := cluster.waiting_ask(lease.holder)) and cluster.lease(lease.holder) is lease:
            if not cluster.loads.pods.synced.is_set():
                return facts.now + _LOADS_RETRY
            has_waited = lease.uid in self._scheduler.rooms.assumptions
            placed = self._scheduler.place(ask, list(cluster.nodes.items))
            if placed.seated:
                nodes = sorted({each.node for each in placed.seated.seats if each.devices}) if has_waited else []
                goes_first = any(self._head_starts.is_owed(ask, node) for node in nodes)
                ask, seats = placed.seated
                facts = replace(facts, ask=ask, seats=seats, attempt_id=ids.new_id(), pod_goes_first=goes_first)
            else:
                self._head_starts.forget(lease.uid)
                facts = replace(
                    facts, ask=ask, refusal=placed.reason, choice=await self._nominations.choose(ask, lease)
                )
        return await self._apply(lease, gang_wait.decide(facts))

    async def _read_waiting(self, lease: Lease) -> WaitFacts:
        cluster = self._cluster
        findings = await self._sources.findings(lease.namespace, gang_wait.needs_findings(self._pods(lease)))
        facts = WaitFacts(lease, self._pods(lease), cluster.settings, cluster.clock(), findings)
        if gang_wait.is_a_gang(facts):
            cluster.loads.wanted.set()
        return facts

    async def _reconcile_granted(self, lease: Lease, record: GangRecord) -> float:
        cluster = self._cluster
        occupants = [place.occupant(lease.namespace) for place in record.places if place.pod_uid]
        # Another replica may have seated a pod that our cache has not shown yet.
        await asyncio.gather(*(cluster.read_pod(each) for each in occupants if cluster.pod(each) is None))
        facts = self._read_granted(lease, record)
        decision = gang.decide(facts)
        if decision.needs_live_read:
            unbound = (pod.holder for pod in facts.pods if pod.waiting)
            expired = (pod.holder for pod in facts.pods if facts.deadlines.get(pod.uid, math.inf) <= facts.now)
            one_a_node = {
                each.node_name: each for each in sorted(facts.granted.values(), key=lambda e: bool(e.preemptor))
            }
            await asyncio.gather(
                *(read_live(cluster, each) for each in one_a_node.values()),
                *map(cluster.read_pod, unbound),
                *map(cluster.read_lease, expired),
            )
            decision = gang.decide(self._read_granted(lease, record))
        return await self._apply(lease, decision)

    def _read_granted(self, lease: Lease, record: GangRecord) -> GangFacts:
        cluster, pods = self._cluster, self._pods(lease)
        granted = {place.id: grant_facts(cluster, lease, place.node, place.id) for place in record.places}
        leases = (cluster.lease(pod.holder) for pod in pods if pod.request and pod.request.ttl)
        deadlines = {each.holder.uid: each.deadline for each in leases if each and each.deadline}
        protected = bool(
            cluster.budgets_in[lease.namespace]
        ) and self._scheduler.nominator.planner.evictability.protects(pod for pod in pods if pod.in_gang and pod.node)
        return GangFacts(lease, record, pods, granted, cluster.settings, cluster.clock(), deadlines, protected)

    async def _apply(self, lease: Lease, decision: Decision) -> float:
        """No write to a member is conditional on the lease, so that must be current if its status is not written."""
        unwritten = decision.status in (None, lease.status)
        if unwritten and any(isinstance(action, TellMember | Evict) for action in decision.actions):
            live = await self._cluster.read_lease(lease.holder)
            if live is None or live.status != lease.status:
                return math.inf
        await self._executor.apply(lease, decision)
        return decision.requeue_at

    def _pods(self, lease: Lease) -> list[Pod]:
        return self._cluster.members[key_of(lease.namespace, lease.name)]
