"""One attempt to grant: book the cards, charge the accounts, and commit to the holder.

The caller reads the holder first, before any write. Every write to the holder is conditional on that version or on
this attempt's own write, so an attempt that was fenced off can never commit, however late it comes.
"""

import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from gpulease import metrics
from gpulease.decision_log import log_decision
from gpulease.kube.cluster import Cluster
from gpulease.kube.errors import ApiError, Conflict, NotFound, Unavailable
from gpulease.model.account import Account, Cost
from gpulease.model.ask import Ask
from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger
from gpulease.model.reasons import Reason, Refused
from gpulease.model.shares import Shares
from gpulease.protocol import ids, undo
from gpulease.protocol.holders import HolderState
from gpulease.rules.booking import book, book_places


class HolderChanged(Conflict):
    """The attempt was rolled back because its holder has changed since it was read. A new one may follow at once."""


class _Booking(NamedTuple):
    """What an attempt adds to one node's ledger."""

    grant_ids: Sequence[str]
    edit: Callable[[Ledger], Ledger]


_Booked = list[tuple[Grant, Ledger]]


async def attempt(
    cluster: Cluster,
    holder: HolderState,
    ask: Ask,
    node: str,
    prefer: Shares = (),
    on_charged: Callable[[], None] = lambda: None,
) -> Grant:
    """Returns the committed grant, or raises Refused or an ApiError."""
    grant_id, now = ids.new_id(), round(cluster.clock(), 3)
    # Looking at the accounts first keeps a request that they refuse out of the ledger altogether.
    left = cluster.headroom(ask)

    def edit(live: Ledger) -> Ledger:
        return book(live, cluster.rooms.as_on(ask, live), grant_id, now, left, prefer)

    return (await _attempt(cluster, holder, ask, {node: _Booking([grant_id], edit)}, on_charged))[0][0]


async def attempt_gang(cluster: Cluster, holder: HolderState, ask: Ask, places: Mapping[str, Sequence[Grant]]) -> None:
    """The same steps, for a gang's places by node. Its one commit lists them all."""

    def edit(grants: Sequence[Grant], live: Ledger) -> Ledger:
        return book_places(live, cluster.rooms.as_on(ask, live), grants)

    bookings = {
        node: _Booking([grant.id for grant in grants], partial(edit, grants)) for node, grants in places.items()
    }
    await _attempt(cluster, holder, ask, bookings, lambda: None)


async def _attempt(
    cluster: Cluster, holder: HolderState, ask: Ask, bookings: Mapping[str, _Booking], on_charged: Callable[[], None]
) -> _Booked:
    written: dict[str, Sequence[str]] = {}  # grant ids, by node
    charged: list[Account] = []
    booked: _Booked = []
    roll_back = partial(undo.roll_back, cluster, written, ask.holder, charged)
    try:
        for node in sorted(bookings):  # in one order, so that two gangs cannot each take a node and both lose
            booked += await _book(cluster, node, bookings[node], written)
        await _charge(cluster, ask, booked, charged)
        on_charged()
        prepared = await _prepare(holder, *booked[0])
    except (Refused, ApiError) as error:
        if written:
            await roll_back(error)
        raise
    try:
        await prepared.commit(booked[0][0], booked[0][1].name)
    except Unavailable:
        if not await _is_committed(cluster, booked, prepared):
            raise
    except ApiError as refusal:
        await _after_refusal(cluster, booked, prepared, roll_back, refusal)
    for grant, ledger in booked:
        devices = ",".join(f"{share.uuid}:{share.memory_mib}Mi" for share in grant.devices)
        details = {"id": grant.id, "devices": devices, "inside": grant.reservation}
        log_decision("grant", ask.holder, ledger.name, Reason.GRANTED, **details)
    metrics.GRANTS.labels(ask.holder.kind).inc()
    metrics.WAIT_SECONDS.observe(max(cluster.clock() - ask.created_at, 0))
    return booked


async def _book(cluster: Cluster, node: str, booking: _Booking, written: dict[str, Sequence[str]]) -> _Booked:
    if not cluster.usable(node):
        raise Refused(Reason.GPUS_UNAVAILABLE)
    try:
        ledger = await cluster.ledger_writer.change(node, None, booking.edit)
    except NotFound:
        raise Refused(Reason.NO_GPUS) from None
    except Unavailable:
        written[node] = booking.grant_ids
        raise
    written[node] = booking.grant_ids
    booked = [(grant, ledger) for grant in map(ledger.grant, booking.grant_ids) if grant]
    if len(booked) < len(booking.grant_ids):
        raise Conflict(409, f"the ledger of {node} lost the grant as it was written")
    return booked


async def _charge(cluster: Cluster, ask: Ask, booked: _Booked, charged: list[Account]) -> None:
    def edit(live: Account) -> Account:
        live = live.refunded({ask.inherited_charge})
        for grant, ledger in booked:
            live = live.charged(grant.id, Cost.of(ledger, grant.devices))
        return live

    for account in cluster.accounts(ask):
        charged.append(account)  # before the write, whose reply may be lost
        await cluster.change_account(account, edit)


async def _is_committed(cluster: Cluster, booked: _Booked, holder: HolderState) -> bool:
    """Settles the grants. One commit covers them all, so the first that is committed answers for the rest."""
    for grant, ledger in booked:
        if await undo.settle(cluster, ledger.name, grant, holder) is undo.Settled.COMMITTED:
            return True
    return False


async def _prepare(holder: HolderState, grant: Grant, ledger: Ledger) -> HolderState:
    try:
        return await holder.prepare(grant, ledger)
    except Conflict as error:
        raise HolderChanged(error.status, error.message) from error


async def _after_refusal(
    cluster: Cluster,
    booked: _Booked,
    holder: HolderState,
    roll_back: Callable[[ApiError], Awaitable[None]],
    refusal: ApiError,
) -> None:
    """Returns only if the holder turns out to be committed under this id after all."""
    grant = booked[0][0]
    if not isinstance(refusal, Conflict):
        await roll_back(refusal)
        await _wipe(holder, grant)
        raise refusal
    live = await holder.read_again()
    if live is None:
        await _is_committed(cluster, booked, holder)
        raise refusal
    if not any(live.holds(grant.id) for grant, _ in booked):
        await roll_back(refusal)
        await _wipe(live, grant)
        raise HolderChanged(refusal.status, refusal.message) from refusal


async def _wipe(holder: HolderState, grant: Grant) -> None:
    """A waiting pod should not show a grant that it does not have. Another attempt's annotations are left alone."""
    if holder.committed_to is None and holder.names(grant.id):
        with contextlib.suppress(ApiError):
            await holder.fence()
