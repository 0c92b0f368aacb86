"""Changing the size of a grant, which is also how a parked one wakes: what it needs, and the ledger's edits.

An amendment books the larger of the present and the target size. Each edit applies only to the amendment that it
names, so a late or a repeated one changes nothing.
"""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from gpulease.model.account import Cost, Headroom
from gpulease.model.ask import Ask, Purpose, Right
from gpulease.model.grant import Amendment, Grant, ParkState
from gpulease.model.lease import Lease
from gpulease.model.ledger import Ledger
from gpulease.model.reasons import HOPELESS, Reason, Refused
from gpulease.model.request import Request
from gpulease.model.shares import Share, Sizes, per_card, resized, total_mib
from gpulease.rules import elastic, placement
from gpulease.rules.booking import room_for
from gpulease.rules.room import Room, misfit, room_inside, room_of


def target_of(request: Request, ledger: Ledger, grant: Grant) -> Sizes:
    """What the request comes to on the grant's cards."""
    cards = {card.uuid: card for card in _whole_room(ledger, grant).all_cards}
    return tuple(
        placement.need_mib(request, cards[share.uuid]) if share.uuid in cards else share.memory_mib
        for share in grant.allowed
    )


def wanted_sizes(lease: Lease | None, ledger: Ledger, grant: Grant) -> Sizes:
    """A lease that was never resized keeps its size, even where a percentage has come to mean another."""
    if grant.park_state is not ParkState.AWAKE:
        return tuple(share.memory_mib for share in grant.entitled) if wants_room(grant) else grant.sizes
    if bounds := elastic.wanted_bounds(lease, ledger, grant):
        return elastic.target_of(bounds, grant)
    return (
        target_of(lease.request, ledger, grant) if lease and lease.spec.resize_time and lease.request else grant.sizes
    )


def parked_sizes(lease: Lease, ledger: Ledger, grant: Grant, left: Headroom) -> Sizes:
    """What a parked pod that was resized wakes with. It is never less than its copy, nor more than it could get."""
    assert grant.parking is not None
    present = grant.parking.sizes
    if not (lease.spec.resize_time and lease.request and lease.grant_id == grant.id):
        return present
    target = tuple(map(max, target_of(lease.request, ledger, grant), grant.parking.holds or present))
    is_hopeless = refusal(ledger, grant, target, left) in HOPELESS or max(target) > (grant.admitted_mib or math.inf)
    return tuple(map(min, target, present)) if is_hopeless else target


def growth_ask(ledger: Ledger, grant: Grant, target: Sizes, asked_at: float) -> Ask | None:
    """The further memory as a request, to take its place in the queue. None if enough is booked already."""
    if not (more := further_shares(grant, target)):
        return None
    outer, alike = ledger.grant(grant.reservation), len({share.memory_mib for share in more}) == 1
    request = Request(
        memory_mib=more[0].memory_mib if alike else None,
        mib_by_card=() if alike else tuple((share.uuid, share.memory_mib) for share in more),
        compute=more[0].compute,
        gpus=len(more),
        uuids=tuple(share.uuid for share in more),
        lease=outer.reservation_name if outer else None,
        enlarges=not grant.vacated,
    )
    purpose = Purpose.WAKE if grant.vacated else Purpose.GROW
    return Ask.of(
        grant.holder,
        request,
        grant.priority,
        asked_at,
        holds_a_call=grant.holds_a_call,
        purpose=purpose,
        reservation_id=grant.reservation,
    )


def refusal(
    ledger: Ledger, grant: Grant, target: Sizes, left: Headroom, rights: tuple[Right, ...] = ()
) -> Reason | None:
    """Why the grant cannot have that size now. `left` and `rights` are those of its `growth_ask`."""
    if (ask := growth_ask(ledger, grant, target, 0)) is None:
        return None
    sizes = {card.uuid: card.size_mib for card in _whole_room(ledger, grant).all_cards}
    if any(share.memory_mib > sizes.get(share.uuid, 0) for share in resized(grant.devices, target)):
        return Reason.EXCEEDS_RESERVATION if grant.reservation else Reason.NEVER_FITS
    if max(target) > (grant.admitted_mib or math.inf) and not grant.vacated:
        return Reason.EXCEEDS_QUOTA
    more = further_shares(grant, target)
    if (whole := left.refusal(Cost.of(ledger, resized(grant.devices, target)))) in HOPELESS:
        return whole
    if reason := left.refusal(Cost.of(ledger, more)):
        return reason if reason is Reason.WAITING_FOR_TEAM_LIMIT else Reason.WAITING_FOR_QUOTA
    open_cards = room_for(replace(ask, rights=rights), ledger).cards
    if {share.uuid for share in more} - {card.uuid for card in open_cards}:
        return Reason.GPUS_UNAVAILABLE
    return Reason.WAITING_FOR_MEMORY if misfit(open_cards, more, already_there=not grant.vacated) else None


def begun(
    ledger: Ledger,
    seen: Grant,
    target: Sizes,
    amendment_id: str,
    now: float,
    left: Headroom,
    rights: tuple[Right, ...] = (),
) -> Ledger:
    """Changes nothing if the grant is no longer as it was seen, or has an undecided amendment. Raises Refused."""
    grant = ledger.grant(seen.id)
    if grant is None or _standing(grant) != _standing(seen) or not _is_amendable(ledger, grant):
        return ledger
    if reason := refusal(ledger, grant, target, left, rights):
        raise Refused(reason)
    amendment = Amendment(amendment_id, grant.sizes, target, grant.booked, now)
    # The booking takes the place of any room that was kept for it.
    others = tuple(kept for kept in ledger.nominations if kept.holder != grant.holder)
    devices = grant.booking(map(max, grant.booked, target))
    has_grown = total_mib(devices) > grant.memory_mib
    parking = replace(grant.parking, grew_at=now) if grant.parking and has_grown else grant.parking
    return replace(ledger, nominations=others).changed(grant.id, devices=devices, amendment=amendment, parking=parking)


def _standing(grant: Grant) -> object:
    return grant.sizes, grant.booked, grant.parking and (grant.parking.id, grant.parking.sizes)


def _is_amendable(ledger: Ledger, grant: Grant) -> bool:
    """While it is not awake, the only amendment is the one that wakes it.

    A grant cannot be parked in the middle of a resize, so a victim begins none, or it could put that off for ever.
    A held allocation is the exception, since the driver cannot park a pod in the middle of that either.
    """
    if grant.closing or is_undecided(grant):
        return False
    if grant.park_state is not ParkState.AWAKE:
        return wants_room(grant)
    return grant.holds_a_call or not ledger.is_victim(grant)


def wants_room(grant: Grant) -> bool:
    parking = grant.parking
    return parking is not None and parking.state is ParkState.PARKED and parking.wake_at is not None and grant.vacated


def as_committed(grant: Grant) -> Grant:
    """The grant once its undecided amendment is committed."""
    assert grant.amendment is not None
    return _decided(grant, grant.amendment, grant.amendment.target, grant.booked)


def decided(ledger: Ledger, grant_id: str, amendment_id: str, *, committed: bool) -> Ledger:
    grant = ledger.grant(grant_id)
    if grant is None or (amendment := grant.amendment) is None or amendment.id != amendment_id or not amendment.target:
        return ledger
    after = as_committed(grant) if committed else _decided(grant, amendment, amendment.sizes, amendment.booked_before)
    wish = elastic.once_amended(after) if committed else grant.elastic
    return ledger.changed(grant_id, devices=after.devices, amendment=after.amendment, elastic=wish)


def is_undecided(grant: Grant) -> bool:
    return grant.amendment is not None and bool(grant.amendment.target)


def is_shrinking(grant: Grant) -> bool:
    return grant.amendment is not None and not grant.amendment.target


def lowered(ledger: Ledger, measured: Grant, used_mib: Mapping[str, int]) -> Ledger:
    """Frees what a shrunk grant does not use. `used_mib`, by card, was read with `measured`'s limit in force."""
    grant = ledger.grant(measured.id)
    if grant is None or grant.amendment is None or not is_shrinking(grant) or measured.amendment is None:
        return ledger
    if grant.amendment.id != measured.amendment.id or not is_shrinking(measured):
        return ledger
    inside = per_card(share for inner in ledger.inside(grant.id) for share in inner.devices)
    needed = (max(used_mib.get(share.uuid, 0), inside.get(share.uuid, (0, 0))[0]) for share in grant.devices)
    booked = tuple(min(now, max(size, mib)) for now, size, mib in zip(grant.booked, grant.sizes, needed, strict=True))
    amendment = None if booked == grant.sizes else replace(grant.amendment, in_use=True)
    return ledger.changed(grant.id, devices=resized(grant.devices, booked), amendment=amendment)


def _decided(grant: Grant, amendment: Amendment, sizes: Sizes, booked: Sizes) -> Grant:
    rest = None if booked == sizes else replace(amendment, sizes=sizes, target=(), booked_before=())
    return replace(grant, devices=grant.booking(booked), amendment=rest)


def further_shares(grant: Grant, target: Sizes) -> list[Share]:
    return [
        Share(now.uuid, then.memory_mib - now.memory_mib, then.compute - now.compute)
        for now, then in zip(grant.devices, grant.booking(target), strict=True)
        if then.memory_mib > now.memory_mib
    ]


def _whole_room(ledger: Ledger, grant: Grant) -> Room:
    outer = ledger.grant(grant.reservation)
    return room_inside(ledger, outer) if outer else room_of(ledger)
