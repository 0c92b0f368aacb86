"""Resizes one holder's grant, or gives a parked one its room back. `protocol.amend` has the steps."""

import math

from msgspec.structs import replace

from gpulease.decision_log import log_decision
from gpulease.model.ask import Ask
from gpulease.model.grant import Grant
from gpulease.model.lease import Lease
from gpulease.model.ledger import Ledger
from gpulease.model.shares import POD, Holder, Sizes
from gpulease.protocol.amend import amend, settle_amendment
from gpulease.protocol.holders import HolderState, PodState, ReservationState
from gpulease.rules import elastic
from gpulease.rules.amending import is_undecided, parked_sizes, wanted_sizes
from gpulease.rules.asks import may_resize, wake_ask
from gpulease_operator.cluster import Booking, OperatorCluster
from gpulease_operator.resizing.growth import why_refused, with_room_ahead
from gpulease_operator.waiting.turns import Turns

_HOLD_RECHECK = 1.0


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
        if lease and (redrawn := self._as_resized(lease, ledger, grant)) != grant:
            return await self._redraw(booking, redrawn, lease)
        if grant.parking and ask and ask.wakes:
            return await self._amend(booking, grant.parking.sizes, ask, None)
        if not may_resize(lease, grant):
            return math.inf
        target = wanted_sizes(lease, ledger, grant)
        if grant.holds_a_call:
            return await self._grow(booking, target, ask)
        # A pod's annotations must have its bounds, since a lease or a ledger that is made again reads them there.
        pod = cluster.pod(holder)
        is_told = pod is None or (pod.certain_mib, pod.max_mib) == (
            (grant.elastic.certain, grant.elastic.maximum) if grant.elastic else ((), ())
        )
        wish = lease if lease and lease.spec.resize_time else None
        return math.inf if target == grant.sizes and is_told else await self._amend(booking, target, ask, wish)

    def _as_resized(self, lease: Lease, ledger: Ledger, grant: Grant) -> Grant:
        """The grant with what a resize changes without a booking: its bounds, and the size that it wakes with."""
        if not lease.spec.resize_time:
            return grant
        parking = grant.parking
        if parking and grant.is_off_card:
            left = self._cluster.headroom(wake_ask(ledger, grant, 0))
            parking = replace(parking, sizes=parked_sizes(lease, ledger, grant, left))
        return replace(grant, elastic=elastic.wanted_bounds(lease, ledger, grant), parking=parking)

    async def _redraw(self, booking: Booking, redrawn: Grant, lease: Lease) -> float:
        def edit(live: Ledger) -> Ledger:
            is_as_judged = live.grant(redrawn.id) == booking.grant
            return live.changed(redrawn.id, elastic=redrawn.elastic, parking=redrawn.parking) if is_as_judged else live

        if await self._cluster.is_current(lease):
            await self._cluster.ledger_writer.change(booking.node, None, edit)
        return self._cluster.clock()

    async def _grow(self, booking: Booking, need: Sizes, ask: Ask | None) -> float:
        """A held allocation waits only while room is on its way."""
        cluster, (node, grant) = self._cluster, booking
        ledger = cluster.ledgers.items[node]
        cluster.rooms.forget(grant.holder.uid)
        why = why_refused(cluster, ask, ledger, grant, need) if ask else ""
        if why or need == grant.sizes:
            self._turns.forget(grant.holder.uid)
            why = why or "that would pass its maximum."
            await cluster.ledger_writer.change(node, None, lambda live: elastic.refused(live, grant, why))
            log_decision("growth", grant.holder, node, "Refused", id=grant.id, message=why)
            return math.inf
        target = with_room_ahead(cluster, ask, ledger, grant, need) if ask else need
        return min(await self._amend(booking, target, ask, None), cluster.clock() + _HOLD_RECHECK)

    async def _amend(self, booking: Booking, target: Sizes, ask: Ask | None, wish: Lease | None) -> float:
        """`ask` is for the further room, and `wish` is the lease that says the size, if the size comes from one."""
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
