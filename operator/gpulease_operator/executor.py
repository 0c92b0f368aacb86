"""Applies a `Decision`: the one place where a reconcile of a pod or a reservation writes anything."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NamedTuple, assert_never

from gpulease.decision_log import log_decision
from gpulease.kube.api import PODS
from gpulease.kube.errors import NotFound
from gpulease.model.lease import Lease
from gpulease.model.ledger import POD, Ledger
from gpulease.protocol.grant import attempt, attempt_gang
from gpulease.protocol.holders import PodState, ReservationState
from gpulease.protocol.undo import settle
from gpulease.scheduling.rooms import Rooms
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.decide import decision as act
from gpulease_operator.decide.causes import ledger_shows
from gpulease_operator.events import Events, Notice
from gpulease_operator.eviction import Evictor
from gpulease_operator.lease_writer import LeaseWriter
from gpulease_operator.parking import ParkingOrders


class Applied(NamedTuple):
    """What came of a decision."""

    lease: Lease  # as it was written
    obstacle: str  # why an eviction, or parking, was refused


class Executor:
    """An `ApiError` stops it where it is. The work queue then has the holder read and decided on again."""

    def __init__(
        self, cluster: OperatorCluster, rooms: Rooms, lease_writer: LeaseWriter, events: Events, evictor: Evictor
    ) -> None:
        self._evictor, self._orders = evictor, ParkingOrders(cluster, evictor)
        self._cluster, self._rooms, self._lease_writer, self._events = cluster, rooms, lease_writer, events

    async def apply(self, lease: Lease, decision: act.Decision) -> Applied:
        if decision.status is not None:
            lease = await self._lease_writer.write(lease, decision.status)
        if not decision.together:
            return Applied(lease, max([await self._perform(lease, each) for each in decision.actions], default=""))
        performing = (self._perform(lease, each) for each in decision.actions)
        for outcome in await asyncio.gather(*performing, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        return Applied(lease, "")

    async def _perform(self, lease: Lease, action: act.Action) -> str:
        """Returns the obstacle, if it meets one."""
        match action:
            case act.GrantReservation():
                await self._grant(lease, action)
            case act.GrantGang():
                await self._grant_gang(lease, action)
            case act.TellMember():
                await self._tell(action)
            case act.Settle():
                await self._settle(lease, action)
            case act.Strand():
                await self._strand(action)
            case act.Extend():
                await self._extend(lease, action)
            case act.Close():
                await self._close(action)
            case act.Reopen():
                await self._reopen(lease, action)
            case act.DropNomination():
                await self._drop(action)
            case act.Evict():
                return await self._evictor.evict(action.pod, action.reason, action.grace)
            case act.Park():
                return await self._orders.park(action)
            case act.Obey():
                if await self._is_current(lease):  # or an earlier order could follow a later one
                    await self._orders.obey(action)
            case act.DeletePod():
                await self._evictor.delete(action.pod, action.reason, action.grace)
            case act.FailPod():
                await self._evictor.fail(action.pod, action.reason)
            case act.ClearInterruption():
                await self._evictor.clear_interruption(action.pod)
            case act.AnnotatePod():
                await self._annotate(action)
            case act.MarkLease():
                await self._lease_writer.mark(lease, action.metadata)
            case act.DeleteLease():
                await self._lease_writer.delete(lease)
            case act.RepeatEvents():
                self._events.announce(None, lease)
            case _:
                assert_never(action)
        return ""

    async def _grant(self, lease: Lease, action: act.GrantReservation) -> None:
        rooms, ask, uid = self._rooms, action.ask, lease.uid
        state = ReservationState(self._cluster.leases, lease)
        prefer = () if ask.replaces else rooms.assumptions[uid].devices
        try:
            await attempt(self._cluster, state, ask, action.node, prefer, lambda: rooms.forget(uid))
        finally:
            rooms.forget(uid)
        if granted := self._cluster.lease(ask.holder):
            self._events.announce(lease, granted)

    async def _grant_gang(self, lease: Lease, action: act.GrantGang) -> None:
        state = ReservationState(self._cluster.leases, lease, action.status)
        try:
            await attempt_gang(self._cluster, state, action.ask, action.places)
        finally:
            self._rooms.forget(lease.uid)
        if granted := self._cluster.lease(lease.holder):
            self._events.announce(lease, granted)

    async def _tell(self, action: act.TellMember) -> None:
        if action.note:  # first, so that no crash loses it
            self._events.tell(action.pod.holder, Notice("RunsAlone", "", f"It starts by itself. {action.note}"))
        await PodState(self._cluster, action.pod).seat(action.place, action.node)

    async def _settle(self, lease: Lease, action: act.Settle) -> None:
        cluster, holder = self._cluster, action.grant.holder
        if holder.kind != POD:
            await settle(cluster, action.node, action.grant, ReservationState(cluster.leases, lease), action.has_heir)
        elif pod := cluster.pod(holder):
            await settle(cluster, action.node, action.grant, PodState(cluster, pod))

    async def _annotate(self, action: act.AnnotatePod) -> None:
        cluster, pod = self._cluster, action.pod
        metadata = {"uid": pod.uid, "annotations": action.annotations}
        cluster.pods.observe(await cluster.api.patch(PODS, pod.name, pod.namespace, {"metadata": metadata}))

    async def _strand(self, action: act.Strand) -> None:
        await self._edit(action.node, lambda ledger: ledger.changed(action.grant.id, stranded=True))

    async def _extend(self, lease: Lease, action: act.Extend) -> None:
        """Only if the lease is still as it was judged, or an old deadline could take the place of a renewal's."""

        def extend(ledger: Ledger) -> Ledger:
            live = ledger.grant(action.grant.id)
            unchanged = live is not None and live.expires_at == action.grant.expires_at
            return ledger.changed(action.grant.id, expires_at=action.expires_at) if unchanged else ledger

        if await self._is_current(lease):
            await self._edit(action.node, extend)

    async def _close(self, action: act.Close) -> None:
        def close(ledger: Ledger) -> Ledger:
            if action.if_empty:
                return ledger if ledger.inside(action.grant.id) else ledger.without(action.grant.id)
            # Another replica may be reprieving it, which it does only once the cause is gone from the ledger.
            if not action.grant.gang and not ledger_shows(action.reason, ledger, action.grant):
                return ledger
            return ledger.changed(action.grant.id, closing=action.reason.value).without(
                action.grant.id, action.reason.value
            )

        left = (await self._edit(action.node, close)).grant(action.grant.id)
        if not action.grant.closing and (left is None or left.closing):
            log_decision("close", action.grant.holder, action.node, action.reason, id=action.grant.id)

    async def _reopen(self, lease: Lease, action: act.Reopen) -> None:
        """Only if the lease is still Active: where its status did not change, no conditional write has shown that."""
        if await self._is_current(lease):
            await self._edit(action.node, lambda ledger: ledger.changed(action.grant.id, closing="", stranded=False))

    async def _drop(self, action: act.DropNomination) -> None:
        nomination = action.nomination
        with contextlib.suppress(NotFound):
            await self._edit(action.node, lambda ledger: ledger.without_nomination(nomination.id))
        log_decision("drop-nomination", nomination.holder, action.node, action.reason, id=nomination.id)

    async def _is_current(self, lease: Lease) -> bool:
        live = await self._cluster.read_lease(lease.holder)
        return live is not None and live.version == lease.version

    async def _edit(self, node: str, edit: Callable[[Ledger], Ledger]) -> Ledger:
        return await self._cluster.ledger_writer.change(node, None, edit)
