"""A GPULease's status in each phase. Every function starts from the stored status, so an idle pass changes nothing."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from gpulease.model.ask import Ask
from gpulease.model.conditions import Condition
from gpulease.model.gang import GangRecord, Place
from gpulease.model.grant import Grant, Parking
from gpulease.model.lease import NO_STATUS, Lease
from gpulease.model.lease_fields import LeaseStatus, Phase, Pin
from gpulease.model.names import GANG_FEATURE
from gpulease.model.quantities import format_mib
from gpulease.model.reasons import Reason
from gpulease.model.request import Request
from gpulease.model.shares import Shares

GRANTED = "Granted"
EXPIRING = "Expiring"
OVER_BUDGET = "OverBudget"
EVICTION_BLOCKED = "EvictionBlocked"
CAP_BYPASSED = "CapBypassed"
UNCAPPED = "Uncapped"
GROWTH_REFUSED = "GrowthRefused"
RESIZING = "Resizing"
RESIZE_IN_PROGRESS = "InProgress"  # one of that condition's reasons
IDLE = "Idle"
PARKABLE = "Parkable"
PARKED = "Parked"
# Its reasons, beside Parking and Parked.
ORDERED, AWAKE, WOKEN, NOT_PARKED = "Ordered", "Awake", "Woken", "NotParked"
WARNINGS = (EXPIRING, OVER_BUDGET, CAP_BYPASSED, UNCAPPED, GROWTH_REFUSED, EVICTION_BLOCKED)

_MAX_MESSAGE = 1024
_CONDITIONS_OF_A_GRANT = (*WARNINGS, RESIZING, PARKABLE, PARKED, IDLE)


def pending_status(
    lease: Lease, reason: Reason, message: str, now: float, priority: int = 0, pin: Pin | None = None
) -> LeaseStatus:
    stored = lease.status
    if lease.gang:
        gpus, memory, record = stored.gpus, stored.memory, replace(lease.gang, places=(), start_by=None)
    else:
        gpus, record = lease.spec.gpus or 1, None
        memory = format_asked(lease.request) if lease.request else str(lease.spec.memory or "")
    status = LeaseStatus(
        gpus=gpus,
        memory=memory,
        gang=record,
        priority=priority,
        nomination=stored.nomination if pin and pin == stored.nomination else pin,
        fence=stored.fence,
        conditions=_lasting_conditions(stored),
    )
    return _in_phase(lease, status, Phase.PENDING, reason, message, now)


def format_asked(request: Request) -> str:
    if request.memory_mib is not None:
        return format_mib(request.memory_mib)
    return "all" if request.whole else f"{request.memory_percent:g}%"


def granted_status(lease: Lease, grant: Grant, node: str, now: float) -> LeaseStatus:
    stored, is_same_grant = lease.status, lease.grant_id == grant.id
    used = [share.used_mib for share in grant.devices if share.used_mib is not None]
    recorded_deadline = lease.deadline if is_same_grant else None
    # The ledger's deadline is for a lease that was deleted and made again, and so has lost its renewal.
    deadlines = [recorded_deadline] if is_same_grant and lease.renewed_at else [grant.expires_at, recorded_deadline]
    # The lease's devices keep their own unknown fields, and do not take those of the ledger's.
    unknown = {share.uuid: share.unknown for share in stored.devices}
    is_shrinking = bool(grant.amendment and grant.amendment.in_use) and not grant.vacated
    status = LeaseStatus(
        node=node,
        gpus=len(grant.devices),
        memory=",".join(dict.fromkeys(format_mib(share.memory_mib) for share in grant.entitled)),
        devices=tuple(replace(share, unknown=unknown.get(share.uuid)) for share in grant.entitled),
        booked=grant.booked if is_shrinking else (),
        used_mib=sum(used) if used else None,
        peak_mib=max([lease.peak_mib if is_same_grant else 0, grant.peak_mib, *used]),
        certain_mib=max(grant.elastic.certain) if grant.elastic else 0,
        max_mib=max(grant.elastic.maximum) if grant.elastic else 0,
        grant_id=grant.id,
        amendment_id=stored.amendment_id if is_same_grant else "",
        obeyed_order=stored.obeyed_order,
        priority=grant.priority,
        granted_at=grant.granted_at,
        expires_at=max(filter(None, deadlines), default=None),
        conditions=stored.conditions,
    )
    cards = "1 GPU" if len(grant.devices) == 1 else f"each of {len(grant.devices)} GPUs"
    mig = " That is a MIG instance, where the cap is off." if grant.on_instance else ""
    more = f" {format_mib(max(grant.booked))} stays booked until it is given up." if is_shrinking else ""
    message = f"Holds {status.memory} on {cards} of {node}.{more}{mig}"
    return _in_phase(lease, status, Phase.ACTIVE, Reason.GRANTED, message, now)


def gang_status(lease: Lease, record: GangRecord, message: str, now: float, **changes: Any) -> LeaseStatus:
    """The Active status of a gang that holds these places."""
    shares = [share for place in record.places for share in place.devices]
    memory = joined_sizes(format_mib(share.memory_mib) for share in shares)
    status = replace(lease.status, gang=record, gpus=len(shares), memory=memory, nomination=None, fence="", **changes)
    return _in_phase(lease, status, Phase.ACTIVE, Reason.GRANTED, message, now)


def joined_sizes(sizes: Iterable[str]) -> str:
    """A gang's members may differ, and the column shows a few of their sizes."""
    return ",".join(sorted(set(sizes))[:4])


def parked_status(
    lease: Lease, held: LeaseStatus, parking: Parking, reason: Reason, message: str, now: float
) -> LeaseStatus:
    status = replace(held, parked_at=parking.since or now, wake_at=parking.wake_at, copied=parking.copied)
    return _in_phase(lease, status, Phase.PARKED, reason, message, now)


def revoking_status(
    lease: Lease, held: LeaseStatus, reason: Reason, message: str, now: float, since: float | None = None
) -> LeaseStatus:
    status = replace(held, revoked_at=lease.status.revoked_at or since or now, nomination=None)
    return _in_phase(lease, status, Phase.REVOKING, reason, message, now)


def ended_status(lease: Lease, reason: Reason, message: str, now: float) -> LeaseStatus:
    """It keeps what the lease last held, for whoever asks afterwards. A gang's places are too large to keep."""
    is_blank = lease.status == NO_STATUS or lease.gang is not None
    last = pending_status(lease, reason, message, now) if is_blank else lease.status
    status = replace(
        last,
        used_mib=None,
        nomination=None,
        parked_at=None,
        wake_at=None,
        booked=(),
        copied=(),
        borrowed=False,
        conditions=_lasting_conditions(last),
        ended_at=lease.status.ended_at or now,
    )
    return _in_phase(lease, status, Phase.ENDED, reason, message, now)


def _in_phase(lease: Lease, status: LeaseStatus, phase: Phase, reason: Reason, message: str, now: float) -> LeaseStatus:
    requires = tuple(sorted({*lease.status.requires, GANG_FEATURE})) if lease.gang else lease.status.requires
    status = replace(
        status,
        phase=phase,
        reason=reason.value,
        message=message[:_MAX_MESSAGE],
        requires=requires,
        unknown=lease.status.unknown,
    )
    granted = phase in (Phase.ACTIVE, Phase.PARKED, Phase.REVOKING) and bool(status.grant_id)
    return with_condition(lease, status, GRANTED, granted, Reason.GRANTED if granted else reason, "", now)


def recorded_grant(lease: Lease) -> Grant:
    """The grant that `granted_status` wrote, for adopting it into a ledger that has lost it."""
    ask = Ask.of(lease.holder, lease.request or Request(), lease.status.priority)
    grant = ask.grant(lease.grant_id, _known_fields(lease.status.devices), lease.status.granted_at or lease.created_at)
    return replace(grant, expires_at=lease.deadline, closing=lease.reason if lease.phase is Phase.REVOKING else "")


def recorded_grants(lease: Lease, node: str) -> list[Grant]:
    """The grants that a reservation or a gang holds on this node."""
    if lease.gang is None:
        return [recorded_grant(lease)] if lease.has_grant and lease.node == node else []
    places = (place for place in lease.gang.places if lease.has_grant and place.node == node and place.devices)
    return [_grant_of_place(lease, place, lease.gang.size) for place in places]


def _grant_of_place(lease: Lease, place: Place, gang_size: int) -> Grant:
    return replace(recorded_grant(lease), id=place.id, devices=_known_fields(place.devices), gang=gang_size)


def _known_fields(shares: Shares) -> Shares:
    return tuple(replace(share, unknown=None) for share in shares)


def with_condition(
    lease: Lease, status: LeaseStatus, kind: str, true: bool, reason: str, message: str, now: float
) -> LeaseStatus:
    stored = lease.status.condition(kind) or Condition(kind, "")
    updated = replace(
        stored,
        status=str(true),
        reason=str(reason),
        message=message[:_MAX_MESSAGE],
        last_transition_time=stored.last_transition_time if stored.status == str(true) else int(now),
        observed_generation=lease.generation,
    )
    return _replacing_condition(status, kind, updated)


def with_warning(lease: Lease, status: LeaseStatus, kind: str, message: str, now: float) -> LeaseStatus:
    """A warning is a condition that is true while there is a message, and absent until it first is."""
    if not message and status.condition(kind) is None:
        return status
    return with_condition(lease, status, kind, bool(message), kind if message else "Cleared", message, now)


def with_idleness(lease: Lease, status: LeaseStatus, since: float | None) -> LeaseStatus:
    if since is None:
        return _replacing_condition(status, IDLE)
    stored = lease.status.condition(IDLE) or Condition(IDLE, "True", "NoGPUWork")
    return _replacing_condition(status, IDLE, replace(stored, last_transition_time=int(since)))


def idle_since(lease: Lease) -> float | None:
    idle = lease.status.condition(IDLE)
    return idle.last_transition_time if idle else None


def _replacing_condition(status: LeaseStatus, kind: str, *new: Condition) -> LeaseStatus:
    others = (condition for condition in status.conditions if condition.type != kind)
    return replace(status, conditions=tuple(sorted([*others, *new], key=lambda condition: condition.type)))


def _lasting_conditions(status: LeaseStatus) -> tuple[Condition, ...]:
    return tuple(condition for condition in status.conditions if condition.type not in _CONDITIONS_OF_A_GRANT)
