"""Gives each gang a lease, takes that through the queue, and lets the members through their gates."""

import asyncio
import math

from msgspec.structs import replace

from gpulease.kube.errors import Forbidden
from gpulease.model.lease import Lease
from gpulease.model.names import NO_BACKUP_LABEL
from gpulease.model.pod import Pod
from gpulease.model.shares import Holder
from gpulease.model.store import key_of
from gpulease.protocol import ids
from gpulease.protocol.grant import attempt_gang
from gpulease.protocol.holders import PodState, ReservationState
from gpulease.rules.asks import waiting_members
from gpulease_operator.decision import Decision
from gpulease_operator.events import Notice
from gpulease_operator.eviction.actions import Evict
from gpulease_operator.gangs.decide import decide_gang
from gpulease_operator.gangs.facts import GangFacts, GrantGang, TellMember, controller_source
from gpulease_operator.gangs.gathering import is_a_gang, needs_findings
from gpulease_operator.gangs.sources import GangSources
from gpulease_operator.leases.reading import grant_facts, read_live
from gpulease_operator.leases.reconciler import LeaseReconciler, Tools

_NO_LEASE_RETRY = 30.0


class GangReconciler(LeaseReconciler[GangFacts]):
    """A gang that has no lease yet comes as a holder without a UID."""

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._sources = GangSources(self._cluster.api, self._cluster.clock)
        self._executor.on(GrantGang, self._grant)
        self._executor.on(TellMember, self._tell)

    async def _reconcile_lease(self, holder: Holder, lease: Lease | None) -> float:
        return await (super()._reconcile_lease(holder, lease) if holder.uid else self._record(holder))

    async def _record(self, holder: Holder) -> float:
        """Makes its lease, unless its pods turn out to start by themselves."""
        facts = await self._read(Lease.stand_in(holder, gang=True))
        decision = decide_gang(facts)
        if not (decision.actions or is_a_gang(facts)):
            return math.inf
        if found := await self._cluster.leases.read(holder.name, holder.namespace):
            return math.inf if found.gang else self._cannot_record(facts, "a reservation has the name of its lease")
        await self._executor.apply(facts.lease, decision)
        try:
            if is_a_gang(facts):
                metadata = {"namespace": holder.namespace, "name": holder.name, "labels": {NO_BACKUP_LABEL: "true"}}
                await self._writer.create(metadata, {"gang": True})
        except Forbidden as error:
            return self._cannot_record(facts, error.message)
        return decision.requeue_at

    def _cannot_record(self, facts: GangFacts, why: str) -> float:
        message = f"Its gang {facts.lease.name} cannot start, since its GPULease cannot be made: {why}"
        for pod, _ in waiting_members(facts.pods)[:1]:
            self._events.tell(pod.holder, Notice("GangHasNoLease", "", message))
        return facts.now + _NO_LEASE_RETRY

    async def _read(self, lease: Lease) -> GangFacts:
        return await (self._read_granted(lease) if lease.has_grant else self._read_waiting(lease))

    async def _read_waiting(self, lease: Lease) -> GangFacts:
        cluster = self._cluster
        findings = await self._sources.findings(lease.namespace, needs_findings(self._pods(lease)))
        facts = GangFacts(lease, self._pods(lease), cluster.settings, cluster.clock(), findings)
        if is_a_gang(facts):
            cluster.loads.need()  # so that they are known by the time that it is complete
        if cluster.lease(lease.holder) is lease and (ask := cluster.waiting_ask(lease.holder)):
            turn = await self._turns.with_choice(self._turns.take(ask), lease)
            return replace(facts, turn=turn, attempt_id=ids.new_id() if turn.seats else "")
        return facts

    async def _read_granted(self, lease: Lease) -> GangFacts:
        cluster, places = self._cluster, lease.gang.places if lease.gang else ()
        occupants = [place.occupant(lease.namespace) for place in places if place.pod_uid]
        # Another replica may have seated a pod that our cache has not shown yet.
        await asyncio.gather(*(cluster.read_pod(occupant) for occupant in occupants if cluster.pod(occupant) is None))

        pods = self._pods(lease)
        with_ttl = filter(None, (cluster.lease(pod.holder) for pod in pods if pod.request and pod.request.ttl))
        running = [pod for pod in pods if pod.in_gang and pod.node]
        staying = [pod for pod in running if not pod.leaving]
        sources = controller_source(staying) if len(staying) < len(places) else []
        return GangFacts(
            lease,
            pods,
            cluster.settings,
            cluster.clock(),
            await self._sources.findings(lease.namespace, sources),
            granted={place.id: grant_facts(cluster, lease, place.node, place.id) for place in places},
            deadlines={own.holder.uid: own.deadline for own in with_ttl if own.deadline},
            protected=bool(cluster.budgets_in[lease.namespace]) and cluster.holders.are_protected(running),
        )

    async def _read_live(self, facts: GangFacts) -> None:
        cluster = self._cluster
        unbound = (pod.holder for pod in facts.pods if pod.waiting)
        expired = (pod.holder for pod in facts.pods if facts.deadlines.get(pod.uid, math.inf) <= facts.now)
        victims_last = sorted(facts.granted.values(), key=lambda granted: bool(granted.preemptor))
        one_a_node = {granted.node_name: granted for granted in victims_last}
        await asyncio.gather(
            *(read_live(cluster, granted) for granted in one_a_node.values()),
            *map(cluster.read_pod, unbound),
            *map(cluster.read_lease, expired),
        )

    def _decide(self, facts: GangFacts) -> Decision:
        return decide_gang(facts)

    async def _apply(self, lease: Lease, facts: GangFacts, decision: Decision) -> float:
        """No write to a member is conditional on the lease, so that must be current if its status is not written."""
        unwritten = decision.status is None or lease.has_status(decision.status)
        if unwritten and any(isinstance(action, TellMember | Evict) for action in decision.actions):
            live = await self._cluster.read_lease(lease.holder)
            if live is None or live.status != lease.status:
                return math.inf
        return await super()._apply(lease, facts, decision)

    async def _grant(self, lease: Lease, action: GrantGang) -> None:
        state = ReservationState(self._cluster.leases, lease, action.status)
        await self._granting(lease, attempt_gang(self._cluster, state, action.ask, action.places))

    async def _tell(self, lease: Lease, action: TellMember) -> None:
        if action.note:  # first, so that no crash loses it
            self._events.tell(action.pod.holder, Notice("RunsAlone", "", f"It starts by itself. {action.note}"))
        await PodState(self._cluster, action.pod).seat(action.place, action.node)

    def _pods(self, lease: Lease) -> list[Pod]:
        return self._cluster.members[key_of(lease.namespace, lease.name)]
