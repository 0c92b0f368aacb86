"""Parking a grant and waking it: the edits of the ledger at each step. Getting its room back is an amendment.

The operator says that a pod is to be parked. Only its node, which measures, takes the booking away. What the node
reports applies only to the `Parking.id` that it worked on, so a late or a repeated report changes nothing.
"""

from typing import Any

from msgspec.structs import replace

from gpulease.model.grant import Grant, ParkState
from gpulease.model.lease_fields import Action, Order
from gpulease.model.ledger import Ledger
from gpulease.model.reasons import Reason
from gpulease.model.shares import resized
from gpulease.rules.amending import is_undecided

# A plugin that gives up on parking a pod has this long to say so.
_REPORT_TIME = 60.0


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


def disrupts(grant: Grant) -> bool:
    """Whether making it give way is for a disruption budget to allow."""
    return not (grant.parks and (grant.idle_since is not None or grant.park_state is not ParkState.AWAKE))


def can_start_parking(grant: Grant) -> bool:
    """Whether it can be told to park now. One that is being woken can, since it books its room.

    A shrink must be over, or the node would take the memory that leaves the card for memory that is no longer needed.
    """
    return grant.parks and grant.park_state is not ParkState.PARKING and not grant.vacated and grant.amendment is None


def start_parking(ledger: Ledger, seen: Grant, parking_id: str, reason: Reason, message: str, now: float) -> Ledger:
    """Parks it so that it gives way. A pod that was working wants to wake from the start, and need give no sign."""
    grant = _same(ledger, seen)
    if grant is None or grant.parking is None or not can_start_parking(grant) or grant.idle_since != seen.idle_since:
        return ledger
    wake_at = grant.parking.wake_at or (now if grant.idle_since is None else None)
    return _begun(ledger, grant, parking_id, reason, message, now, wake_at=wake_at)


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
    resizing = grant.amendment is not None and not grant.parking.obstacle and order.action is not Action.WAKE
    if grant.parking.order != seen.parking.order or resizing:
        return ledger
    parking, held = grant.parking, order.action is Action.HOLD
    if order_starts_parking(grant, order) and not objection:
        message = "Its owner has parked it."
        return _begun(ledger, grant, parking_id, Reason.PARKED_BY_HAND, message, now, held=held, order=order.id)
    if parking.state in (ParkState.PARKING, ParkState.PARKED):
        wake_at = (parking.wake_at or now) if order.action is Action.WAKE else None
        return _with(ledger, grant, held=held, wake_at=wake_at, order=order.id)
    if order.action is Action.WAKE or parking.state is ParkState.LOST:
        return _with(ledger, grant, order=order.id)
    message = f"It was not parked: {(objection or parking.obstacle).rstrip('.')}."
    return _with(ledger, grant, reason="", message=message, since=now, order=order.id)


def with_obstacle(ledger: Ledger, seen: Grant, obstacle: str) -> Ledger:
    grant = ledger.grant(seen.id)
    return _with(ledger, grant, obstacle=obstacle) if grant and grant.parking else ledger


def parked(ledger: Ledger, seen: Grant, now: float) -> Ledger:
    """The node has measured that the pod holds nothing."""
    if (grant := _same(ledger, seen)) is None or (parking := grant.parking) is None:
        return ledger
    message = f"{parking.message} Parking took {_seconds(parking.since, now)}."
    ledger = _with(ledger, grant, state=ParkState.PARKED, message=message, since=now, sizes=grant.booked)
    nothing = tuple(replace(share, compute=0) for share in resized(grant.devices, (0 for _ in grant.devices)))
    return ledger.changed(grant.id, devices=nothing, amendment=None, idle_since=None)


def not_parked(ledger: Ledger, seen: Grant, failure: str, now: float) -> Ledger:
    if (grant := _same(ledger, seen)) is None:
        return ledger
    return _awake(ledger, grant, f"It was not parked: {failure}.", now, reason="", failure=failure)


def wants_to_wake(ledger: Ledger, seen: Grant, now: float) -> Ledger:
    """Records that one of its CUDA calls waits, which is the sign to wake it."""
    grant = _same(ledger, seen)
    return _with(ledger, grant, wake_at=now) if grant and not is_stalled(grant) else ledger


def woken(ledger: Ledger, seen: Grant, restore_began: float, now: float) -> Ledger:
    if (grant := _same(ledger, seen)) is None or grant.parking is None:
        return ledger
    waited, restoring = _seconds(grant.parking.wake_at, now), _seconds(restore_began, now)
    return _awake(ledger, grant, f"It woke {waited} after it asked to, of which restoring took {restoring}.", now)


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
    return _with(ledger, grant, **begun, compute=grant.devices[0].compute, failure="", **{"wake_at": None, **more})


def _awake(ledger: Ledger, grant: Grant, message: str, now: float, **more: Any) -> Ledger:
    rest = {"sizes": (), "compute": 0, "wake_at": None, "held": False}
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
