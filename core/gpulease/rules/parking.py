"""Parking a grant and waking it: the edits of the ledger at each step. Getting its room back is an amendment.

The operator says that a pod is to be parked. Only its node, which measures, takes the booking away. What the node
reports applies only to the `Parking.id` that it worked on, so a late or a repeated report changes nothing.
"""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from gpulease.model.grant import Grant, Parking, ParkState
from gpulease.model.lease_fields import Action, Order
from gpulease.model.ledger import Ledger
from gpulease.model.reasons import Reason
from gpulease.model.shares import resized
from gpulease.rules import elastic
from gpulease.rules.amending import is_undecided
from gpulease.rules.ranking import is_served
from gpulease.rules.room import misfit, room_of

# A plugin that gives up on parking a pod has this long to say so.
_REPORT_TIME = 60.0
_RESUMPTIONS_KEPT = 4


def is_stalled(grant: Grant) -> bool:
    """It has GPU work to do and cannot, so to a disruption budget it is as good as down."""
    return grant.parking is not None and (grant.parking.wake_at is not None or grant.parking.held)


def is_stuck_parking(grant: Grant, timeout: float, now: float) -> bool:
    """Its node has not said how parking went, so its plugin is down. Nobody should wait for that room."""
    parking = grant.parking
    return (
        parking is not None
        and parking.state is ParkState.PARKING
        and now > (parking.since or 0) + timeout + _REPORT_TIME
    )


def is_down(ledger: Ledger, grant: Grant) -> bool:
    """Whether a disruption budget should count the pod as down, although it is Ready.

    That is so while it is stalled, and while it could not wake because a higher rank has its room.
    """
    if grant.parking is None or grant.park_state is ParkState.AWAKE:
        return False
    reclaimed = grant.parking.reason == Reason.RECLAIMED
    others = (other for other in ledger.outer_grants if other is not grant)
    staying = tuple(
        other for other in others if reclaimed or (other.priority, not other.parks) > (grant.priority, False)
    )
    coming = (kept for kept in ledger.nominations if kept.victims and not is_served(kept, ledger))
    claims = [share for kept in coming if reclaimed or kept.priority > grant.priority for share in kept.devices]
    cards = room_of(replace(ledger, grants=staying), claims).all_cards
    return is_stalled(grant) or misfit(cards, grant.entitled) is not None


def disrupts(grant: Grant, reason: Reason | None) -> bool:
    """Whether making it give way for this reason is for a disruption budget to allow.

    An idle pod that is parked still serves, unless its room goes to a rank from which it cannot take it back.
    """
    can_return = grant.idle_since is not None and reason not in (Reason.PREEMPTED, Reason.RECLAIMED)
    return not (grant.parks and (can_return or grant.park_state is not ParkState.AWAKE))


def last_worked(grant: Grant, now: float) -> float:
    """A pod whose call waits is at work. Release 5ffce4e recorded only when it parked a pod."""
    parking = grant.parking
    if parking is None or parking.state is ParkState.AWAKE:
        return grant.idle_since or now
    return now if parking.wake_at else parking.worked_at or parking.since or now


def resumed(parking: Parking, now: float) -> Parking:
    """Records that the pod has gone back to work after it had yielded. Parking ahead goes by these times."""
    return replace(parking, resumed_at=(*parking.resumed_at, now)[-_RESUMPTIONS_KEPT:])


def can_start_parking(grant: Grant) -> bool:
    """Whether it can be told to park now. One that is being woken can, since it books its room.

    A shrink must be over, or the node would take the memory that leaves the card for memory that is no longer needed.
    """
    is_changing = grant.amendment is not None or grant.holds_a_call
    return grant.parks and grant.park_state is not ParkState.PARKING and not grant.vacated and not is_changing


def start_parking(
    ledger: Ledger, seen: Grant, parking_id: str, reason: Reason, message: str, now: float, *, ready: bool = True
) -> Ledger:
    """Parks it so that it gives way. A pod that was working wants to wake from the start, and need give no sign.

    One that is not `ready`, or has not touched the GPU, may never come up. It must give the sign, or it would take
    turns with the pods that do work.
    """
    grant = _same(ledger, seen)
    if grant is None or grant.parking is None or not can_start_parking(grant) or grant.idle_since != seen.idle_since:
        return ledger
    was_working = grant.idle_since is None and ready and not is_untouched(grant)
    wake_at = grant.parking.wake_at or (now if was_working else None)
    return _begun(ledger, grant, parking_id, reason, message, now, wake_at=wake_at)


def is_untouched(grant: Grant) -> bool:
    """It has nothing on its cards, so parking it copies nothing. After a wake the figures lag, and are not trusted."""
    never_parked = grant.parking is not None and not grant.parking.id
    return never_parked and not any(share.used_mib for share in grant.devices)


def order_starts_parking(grant: Grant, order: Order) -> bool:
    """Unlike a rival's need, an owner's order tries again after a failure."""
    parking = grant.parking
    retried = replace(grant, parking=replace(parking, failure="")) if parking else grant
    return order.action is not Action.WAKE and can_start_parking(retried)


def obey_order(ledger: Ledger, seen: Grant, order: Order, parking_id: str, now: float, objection: str = "") -> Ledger:
    """`objection` is a disruption budget's."""
    grant = _same(ledger, seen)
    if grant is None or grant.parking is None or seen.parking is None or is_undecided(grant):
        return ledger
    is_changing = grant.amendment is not None or grant.holds_a_call
    resizing = is_changing and not grant.parking.obstacle and order.action is not Action.WAKE
    if grant.parking.order != seen.parking.order or resizing:
        return ledger
    parking, held = grant.parking, order.action is Action.HOLD
    if order_starts_parking(grant, order) and not objection:
        message = "Its owner has parked it."
        return _begun(ledger, grant, parking_id, Reason.PARKED_BY_HAND, message, now, held=held, order=order.id)
    if parking.state in (ParkState.PARKING, ParkState.PARKED):
        wake_at = (parking.wake_at or now) if order.action is Action.WAKE else None
        away_since = None if held else now if parking.held else parking.away_since
        return _with(ledger, grant, held=held, wake_at=wake_at, away_since=away_since, order=order.id)
    if order.action is Action.WAKE or parking.state is ParkState.LOST:
        return _with(ledger, grant, order=order.id)
    message = f"It was not parked: {(objection or parking.obstacle).rstrip('.')}."
    return _with(ledger, grant, reason="", message=message, since=now, order=order.id)


def with_obstacle(ledger: Ledger, seen: Grant, obstacle: str) -> Ledger:
    grant = ledger.grant(seen.id)
    return _with(ledger, grant, obstacle=obstacle) if grant and grant.parking else ledger


def parked(
    ledger: Ledger,
    seen: Grant,
    now: float,
    copy_seconds: float = 0.0,
    needed_mib: Mapping[str, int] | None = None,
    copied_mib: Mapping[str, int] | None = None,
) -> Ledger:
    """The node has measured that the pod holds nothing. An elastic pod gets back only what its copy needs."""
    if (grant := _same(ledger, seen)) is None or (parking := grant.parking) is None:
        return ledger
    message = f"{parking.message} Parking took {_seconds(parking.since, now)}."
    park_ms = round(copy_seconds * 1000)
    holds = grant.booked if needed_mib is None else tuple(map(min, grant.booked, elastic.covering(grant, needed_mib)))
    copied = () if copied_mib is None else tuple(copied_mib.get(share.uuid, 0) for share in grant.devices)
    sizes = tuple(map(min, grant.booked, map(max, holds, grant.elastic.certain))) if grant.elastic else grant.booked
    ledger = _with(
        ledger,
        grant,
        state=ParkState.PARKED,
        message=message,
        since=now,
        sizes=sizes,
        holds=holds,
        copied=copied,
        park_ms=park_ms,
    )
    ledger = elastic.withdrawn(ledger, grant)
    nothing = tuple(
        replace(share, compute=0, utilisation=0) for share in resized(grant.devices, (0 for _ in grant.devices))
    )
    return ledger.changed(grant.id, devices=nothing, amendment=None, idle_since=None)


def not_parked(ledger: Ledger, seen: Grant, failure: str, now: float) -> Ledger:
    if (grant := _same(ledger, seen)) is None:
        return ledger
    return _awake(ledger, grant, f"It was not parked: {failure}.", now, reason="", failure=failure)


def interrupted(ledger: Ledger, seen: Grant, now: float) -> Ledger:
    """One of its allocations is held, so the driver cannot lock it. Unlike a failure, that does not keep it awake."""
    grant = _same(ledger, seen)
    return _awake(ledger, grant, "It was not parked: it had begun to grow.", now, reason="") if grant else ledger


def wants_to_wake(ledger: Ledger, seen: Grant, now: float) -> Ledger:
    """Records that one of its CUDA calls waits, which is the sign to wake it."""
    grant = _same(ledger, seen)
    if grant is None or grant.parking is None or is_stalled(grant):
        return ledger
    return ledger.changed(grant.id, parking=replace(resumed(grant.parking, now), wake_at=now))


def wanted_by_siblings(ledger: Ledger, seen: Grant, now: float) -> Ledger:
    """It is to wake without a call of its own, since its siblings have more work than they can pause for."""
    grant = _same(ledger, seen)
    return _with(ledger, grant, wake_at=now) if grant and not is_stalled(grant) else ledger


def woken(ledger: Ledger, seen: Grant, restore_began: float, now: float) -> Ledger:
    if (grant := _same(ledger, seen)) is None or grant.parking is None:
        return ledger
    waited, restoring = _seconds(grant.parking.wake_at, now), _seconds(restore_began, now)
    message = f"It woke {waited} after it asked to, of which restoring took {restoring}."
    return _awake(ledger, grant, message, now, restore_ms=round(max(now - restore_began, 0) * 1000))


def lost(ledger: Ledger, seen: Grant, failure: str, now: float) -> Ledger:
    """Whatever it has been told meanwhile."""
    grant = ledger.grant(seen.id)
    if grant is None or grant.parking is None or grant.parking.state is ParkState.LOST:
        return ledger
    compute = grant.parking.compute if grant.vacated else grant.devices[0].compute
    return _with(ledger, grant, state=ParkState.LOST, failure=failure, since=now, compute=compute, wake_at=None)


def as_parked(grant: Grant, now: float) -> Grant:
    """Returns the grant as it is adopted for a pod that its node has parked.

    If it was working, its call still waits and gives the sign.
    """
    alone = Ledger("", grants=(grant,))
    alone = _begun(alone, grant, grant.id, Reason.PREEMPTED, "", now)
    alone = parked(alone, alone.grants[0], now)
    return _with(alone, alone.grants[0], message="It was found parked when its ledger was rebuilt.").grants[0]


def _begun(
    ledger: Ledger, grant: Grant, parking_id: str, reason: Reason, message: str, now: float, **more: Any
) -> Ledger:
    begun = {"state": ParkState.PARKING, "id": parking_id, "reason": reason.value, "message": message, "since": now}
    away = {"worked_at": grant.idle_since or grant.quiet_since or now, "away_since": None if more.get("held") else now}
    cleared = {"failure": "", "busy_since": None, "wake_at": None}
    return _with(ledger, grant, **begun, **away, compute=grant.devices[0].compute, **cleared | more)


def _awake(ledger: Ledger, grant: Grant, message: str, now: float, **more: Any) -> Ledger:
    rest = {
        "sizes": (),
        "holds": (),
        "compute": 0,
        "wake_at": None,
        "held": False,
        "worked_at": None,
        "away_since": None,
    }
    return _with(ledger, grant, state=ParkState.AWAKE, message=message, since=now, **rest, **more)


def _same(ledger: Ledger, seen: Grant) -> Grant | None:
    grant = ledger.grant(seen.id)
    if grant is None or grant.parking is None or seen.parking is None:
        return None
    now, then = ((version.state, version.id) for version in (grant.parking, seen.parking))
    return grant if now == then and grant.vacated == seen.vacated else None


def _with(ledger: Ledger, grant: Grant, **changes: Any) -> Ledger:
    assert grant.parking is not None
    return ledger.changed(grant.id, parking=replace(grant.parking, **changes))


def _seconds(since: float | None, now: float) -> str:
    return f"{max(now - (since or now), 0):.1f} s"
