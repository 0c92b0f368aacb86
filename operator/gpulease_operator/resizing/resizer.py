"""Resizes one holder's grant, or gives a parked one its room back. `protocol.amend` has the steps."""

import math

from gpulease.model.ask import Ask
from gpulease.model.grant import Grant
from gpulease.model.lease import Lease
from gpulease.model.shares import POD, Holder, Sizes
from gpulease.protocol.amend import amend, settle_amendment
from gpulease.protocol.holders import HolderState, PodState, ReservationState
from gpulease.rules.amending import is_undecided, wanted_sizes
from gpulease.rules.asks import may_resize
from gpulease_operator.cluster import Booking, OperatorCluster
from gpulease_operator.waiting.turns import Turns


class Resizer:
    """It runs after the holder's lease has been brought up to date. A growth waits its turn like any request."""

    def __init__(self, cluster: OperatorCluster, turns: Turns) -> None:
        self._cluster, self._turns = cluster, turns

    async def reconcile(self, holder: Holder) -> float:
        cluster, lease = self._cluster, self._cluster.lease(holder)
        for node, grant in cluster.bookings_of(holder):
            if grant.amendment and is_undecided(grant):
                return await self._settle(node, grant, grant.amendment.started_at, lease)
        if (booking := cluster.committed_booking(holder)) is None:
            return math.inf
        ledger, grant, ask = cluster.ledgers.items[booking.node], booking.grant, cluster.waiting_ask(holder)
        if grant.parking and ask and ask.wakes:
            return await self._amend(booking, grant.parking.sizes, ask, None)
        if lease and lease.spec.resize_time and may_resize(lease, grant):
            target = wanted_sizes(lease, ledger, grant)
            return await self._amend(booking, target, ask, lease) if target != grant.sizes else math.inf
        return math.inf

    async def _amend(self, booking: Booking, target: Sizes, ask: Ask | None, wish: Lease | None) -> float:
        """`ask` is for the further room, and `wish` is the lease that says the size, unless the pod is waking."""
        cluster, (node, grant) = self._cluster, booking
        state = self._state(grant.holder, wish)
        if state and ask and not (turn := self._turns.take(ask)).seats:
            return turn.retry_at(cluster.clock())
        try:
            # The wish is read after the holder, so whoever commits a later wish than this one spoils this commit.
            if state and (wish is None or await cluster.read_lease(grant.holder) is wish) and cluster.ledgers.get(node):
                await amend(cluster, state, node, grant, target)
        finally:
            self._turns.forget(grant.holder.uid)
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
