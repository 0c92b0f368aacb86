"""Resizes one holder's grant, or gives a parked one its room back. `protocol.amend` has the steps."""

import math

from gpulease.model.ask import Ask
from gpulease.model.lease import Lease, Phase
from gpulease.model.ledger import POD, Grant, Holder, Ledger, ParkState, Sizes
from gpulease.protocol.amend import amend, settle_amendment
from gpulease.protocol.holders import HolderState, PodState, ReservationState
from gpulease.rules import amending
from gpulease.scheduling.scheduler import Scheduler
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.decide.resize import plan
from gpulease_operator.facts import growth_headroom
from gpulease_operator.head_start import HeadStarts

_HEAD_START_RETRY = 0.2
_QUEUE_FULL_RETRY = 60.0


class Resizer:
    """Runs after the holder's lease is brought up to date. A growth waits in the reservations' queue."""

    def __init__(self, cluster: OperatorCluster, scheduler: Scheduler) -> None:
        self.waiting: set[str] = set()  # the UIDs of growths
        self._cluster, self._scheduler = cluster, scheduler
        self._head_starts = HeadStarts(cluster)

    async def reconcile(self, holder: Holder) -> float:
        cluster, lease = self._cluster, self._cluster.lease(holder)
        for node, grant in cluster.bookings_of(holder):
            if grant.amendment and amending.is_undecided(grant):
                self.forget(holder)
                return await self._settle(node, grant, grant.amendment.started_at, lease)
            ledger = cluster.ledgers.items[node]
            if grant.parking and grant.vacated and (ask := cluster.waiting_ask(amending.growth_holder(holder))):
                return await self._amend(ledger, grant, grant.parking.sizes, ask, None)
            if lease and lease.resized_at and lease.phase is Phase.ACTIVE and lease.grant_id == grant.id:
                target = plan(lease, ledger, grant, growth_headroom(cluster, lease, ledger, grant)).target
                if target and grant.park_state is ParkState.AWAKE:
                    ask = amending.growth_ask(ledger, grant, target, lease.resized_at)
                    return await self._amend(ledger, grant, target, ask, lease)
        self.forget(holder)
        return math.inf

    def forget(self, holder: Holder) -> None:
        if self.waiting and (uid := amending.growth_holder(holder).uid) in self.waiting:
            self.waiting.remove(uid)
            self._scheduler.forget(uid)
            self._head_starts.forget(uid)

    async def _amend(self, ledger: Ledger, grant: Grant, target: Sizes, ask: Ask | None, wish: Lease | None) -> float:
        """`ask` is for the further room, and `wish` is the lease that says the size, unless the pod is waking."""
        cluster, now = self._cluster, self._cluster.clock()
        if (state := self._state(grant.holder, wish)) is None or state.committed_to != grant.id:
            self.forget(grant.holder)
            return math.inf
        if ask:
            has_waited = ask.holder.uid in self.waiting
            placed = self._scheduler.place(ask, [ledger.name])
            if not placed.node:
                self.waiting.add(ask.holder.uid)
                self._head_starts.forget(ask.holder.uid)
                return math.inf if self._scheduler.waiters.get(ask.holder.uid) else now + _QUEUE_FULL_RETRY
            if has_waited and self._head_starts.is_owed(ask, ledger.name):
                return now + _HEAD_START_RETRY
            self.waiting.add(ask.holder.uid)
        try:
            # Read after the holder: whoever commits a later wish than this one spoils this commit.
            if (wish is None or await cluster.read_lease(grant.holder) is wish) and cluster.ledgers.get(ledger.name):
                await amend(cluster, state, ledger.name, grant, target)
        finally:
            self.forget(grant.holder)
        return math.inf

    async def _settle(self, node: str, grant: Grant, started_at: float, lease: Lease | None) -> float:
        state = self._state(grant.holder, lease)
        if state is None:
            return math.inf  # the pod is gone or finished, and its node removes the whole grant
        committed = grant.amendment is not None and state.amended_to == grant.amendment.id
        if not committed and self._cluster.clock() < (due := started_at + self._cluster.settings.settle_after):
            return due
        await settle_amendment(self._cluster, node, grant, state)
        return math.inf

    def _state(self, holder: Holder, lease: Lease | None) -> HolderState | None:
        if holder.kind != POD:
            return ReservationState(self._cluster.leases, lease or Lease.stand_in(holder))
        pod = self._cluster.pod(holder)
        return PodState(self._cluster, pod) if pod and not pod.finished else None
