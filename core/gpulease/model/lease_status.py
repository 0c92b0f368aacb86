"""A GPULease's status in each phase. Every function starts from the stored status, so an idle pass changes nothing."""

from msgspec.structs import replace

from gpulease.model.ask import Ask
from gpulease.model.compatibility import to_stored, unknown_fields
from gpulease.model.gang import GangRecord, Place
from gpulease.model.lease import Lease, Phase
from gpulease.model.ledger import Grant
from gpulease.model.ledger_format import read_shares, write_shares
from gpulease.model.names import GANG_FEATURE, Json
from gpulease.model.quantities import format_mib
from gpulease.model.reasons import Reason
from gpulease.model.request import Request
from gpulease.model.times import format_optional, format_time, optional_time

GRANTED = "Granted"
EXPIRING = "Expiring"
OVER_BUDGET = "OverBudget"
EVICTION_BLOCKED = "EvictionBlocked"
CAP_BYPASSED = "CapBypassed"
UNCAPPED = "Uncapped"
RESIZING = "Resizing"
RESIZE_IN_PROGRESS = "InProgress"  # one of that condition's reasons
IDLE = "Idle"
PARKABLE = "Parkable"
PARKED = "Parked"
# Its reasons, beside Parking and Parked.
ORDERED, AWAKE, WOKEN, NOT_PARKED = "Ordered", "Awake", "Woken", "NotParked"
WARNINGS = (EXPIRING, OVER_BUDGET, CAP_BYPASSED, UNCAPPED, EVICTION_BLOCKED)

_MAX_MESSAGE = 1024
# `requires` is only checked, and so travels with the unknown fields.
_STATUS_FIELDS = frozenset(
    {"phase", "reason", "message", "node", "gpus", "memory", "devices", "usedMiB", "grantId", "reservation", "priority"}
    | {"grantedAt", "expiresAt", "revokedAt", "endedAt", "nomination", "fence", "amendmentId", "conditions"}
    | {"parkedAt", "team", "borrowed", "gang", "peakMiB", "obeyedOrder"}
)
_CONDITION_FIELDS = frozenset({"type", "status", "reason", "message", "lastTransitionTime", "observedGeneration"})


def pending_status(
    lease: Lease, reason: Reason, message: str, now: float, priority: int = 0, nomination: Json | None = None
) -> Json:
    request, pinned = lease.request, lease.status.get("nomination") or {}
    asked = "all" if request and request.whole else str(lease.spec.get("memory", ""))
    if request and request.memory_mib is not None:
        asked = format_mib(request.memory_mib)
    kept = to_stored(
        gpus=lease.spec.get("gpus", 1),
        memory=asked,
        priority=priority or None,
        nomination=pinned if nomination and pinned.get("id") == nomination["id"] else nomination,
        fence=lease.status.get("fence"),
        conditions=_without_warnings(lease.status),
    )
    return _in_phase(lease, kept, Phase.PENDING, reason, message, now)


def granted_status(lease: Lease, grant: Grant, node: str, now: float) -> Json:
    sizes = dict.fromkeys(format_mib(share.memory_mib) for share in grant.entitled)
    used = [share.used_mib for share in grant.devices if share.used_mib is not None]
    same = lease.grant_id == grant.id
    # The ledger's deadline is for a lease that was deleted and made again, and so has lost its renewal.
    deadlines = (lease.deadline,) if same and lease.renewed_at else (grant.expires_at, lease.deadline if same else None)
    # The lease's devices keep their own unknown fields, and do not take those of the ledger's.
    unknown = {share.uuid: share.unknown for share in read_shares(lease.status.get("devices") or [])}
    held = to_stored(
        node=node,
        gpus=len(grant.devices),
        memory=",".join(sizes),
        devices=write_shares(replace(share, unknown=unknown.get(share.uuid)) for share in grant.entitled),
        usedMiB=sum(used) if used else None,
        peakMiB=max([lease.peak_mib if same else 0, *used]) or None,
        grantId=grant.id,
        amendmentId=lease.status.get("amendmentId") if same else None,
        obeyedOrder=lease.status.get("obeyedOrder"),
        priority=grant.priority or None,
        grantedAt=format_time(grant.granted_at),
        expiresAt=format_optional(max(filter(None, deadlines), default=None)),
        conditions=lease.status.get("conditions", []),
    )
    cards = "1 GPU" if len(grant.devices) == 1 else f"each of {len(grant.devices)} GPUs"
    mig = " That is a MIG instance, where the cap is off." if grant.on_instance else ""
    message = f"Holds {held['memory']} on {cards} of {node}.{mig}"
    return _in_phase(lease, held, Phase.ACTIVE, Reason.GRANTED, message, now)


def parked_status(lease: Lease, held: Json, since: float, reason: Reason, message: str, now: float) -> Json:
    return _in_phase(lease, {**held, "parkedAt": format_time(since)}, Phase.PARKED, reason, message, now)


def recorded_grant(lease: Lease) -> Grant:
    """The grant that `granted_status` wrote, for adopting it into a ledger that has lost it."""
    ask = Ask(lease.holder, lease.request or Request(), lease.status.get("priority", 0))
    devices = tuple(replace(share, unknown=None) for share in read_shares(lease.status.get("devices") or []))
    granted_at = lease.time("grantedAt") or lease.created_at
    closing = lease.reason if lease.phase is Phase.REVOKING else ""
    return replace(ask.grant(lease.grant_id, devices, granted_at), expires_at=lease.deadline, closing=closing)


def gang_status(
    lease: Lease, record: GangRecord, phase: Phase, reason: Reason, message: str, now: float, **fields: object
) -> Json:
    """`fields` replace the stored ones. What belongs to a grant stays for as long as there are places."""
    stays = ("grantId", "grantedAt", "priority", "team", "borrowed", "revokedAt") if record.places else ("fence",)
    kept = {key: lease.status.get(key) for key in (*stays, "gpus", "memory", "endedAt", "conditions")}
    kept |= {"conditions": _without_warnings(lease.status)} if phase is not Phase.ACTIVE else {}
    requires = sorted({*lease.status.get("requires", ()), GANG_FEATURE})
    status = to_stored(**{**kept, **fields}, gang=record.to_json(), requires=requires)
    return _in_phase(lease, status, phase, reason, message, now)


def recorded_grants(lease: Lease, node: str) -> list[Grant]:
    """Those that a reservation or a gang holds on this node."""
    if lease.gang is None:
        return [recorded_grant(lease)] if lease.has_grant and lease.node == node else []
    places = (place for place in lease.gang.places if lease.has_grant and place.node == node and place.devices)
    return [place_grant(lease, place) for place in places]


def place_grant(lease: Lease, place: Place) -> Grant:
    devices = tuple(replace(share, unknown=None) for share in place.devices)
    return replace(recorded_grant(lease), id=place.id, devices=devices, gang=lease.gang.size if lease.gang else 0)


def revoking_status(
    lease: Lease, held: Json, reason: Reason, message: str, now: float, since: float | None = None
) -> Json:
    revoked_at = lease.status.get("revokedAt") or format_time(since or now)
    held = {key: value for key, value in held.items() if key != "nomination"}
    return _in_phase(lease, {**held, "revokedAt": revoked_at}, Phase.REVOKING, reason, message, now)


def ended_status(lease: Lease, reason: Reason, message: str, now: float) -> Json:
    status = lease.status or pending_status(lease, reason, message, now)
    kept = {key: value for key, value in status.items() if key not in ("usedMiB", "nomination", "parkedAt", "borrowed")}
    kept["conditions"] = _without_warnings(status)
    kept.setdefault("endedAt", format_time(now))
    return _in_phase(lease, kept, Phase.ENDED, reason, message, now)


def _in_phase(lease: Lease, status: Json, phase: Phase, reason: Reason, message: str, now: float) -> Json:
    unknown = unknown_fields(lease.status, _STATUS_FIELDS) or {}
    status = {**unknown, **status, "phase": phase.value, "reason": reason.value, "message": message[:_MAX_MESSAGE]}
    granted = phase in (Phase.ACTIVE, Phase.PARKED, Phase.REVOKING) and "grantId" in status
    return with_condition(lease, status, GRANTED, granted, Reason.GRANTED if granted else reason, "", now)


def condition(status: Json, kind: str) -> Json | None:
    return next((each for each in status.get("conditions", ()) if each["type"] == kind), None)


def is_true(status: Json, kind: str) -> bool:
    return (condition(status, kind) or {}).get("status") == "True"


def with_condition(lease: Lease, status: Json, kind: str, true: bool, reason: str, message: str, now: float) -> Json:
    stored = condition(lease.status, kind)
    unchanged = stored is not None and stored["status"] == str(true)
    updated = to_stored(
        unknown_fields(stored or {}, _CONDITION_FIELDS),
        type=kind,
        status=str(true),
        reason=str(reason),
        message=message[:_MAX_MESSAGE] or None,
        lastTransitionTime=stored.get("lastTransitionTime") if stored and unchanged else format_time(int(now)),
        observedGeneration=lease.generation,
    )
    others = [each for each in status.get("conditions", ()) if each["type"] != kind]
    return {**status, "conditions": sorted([*others, updated], key=lambda each: each["type"])}


def with_warning(lease: Lease, status: Json, kind: str, message: str, now: float) -> Json:
    """A condition that is true while there is a message, and absent until it first is."""
    if not message and condition(status, kind) is None:
        return status
    return with_condition(lease, status, kind, bool(message), kind if message else "Cleared", message, now)


def with_idleness(lease: Lease, status: Json, since: float | None) -> Json:
    others = [each for each in status.get("conditions", ()) if each["type"] != IDLE]
    if since is None:
        return {**status, "conditions": others}
    unknown = unknown_fields(condition(lease.status, IDLE) or {}, _CONDITION_FIELDS)
    idle = to_stored(unknown, type=IDLE, status="True", reason="NoGPUWork", lastTransitionTime=format_time(int(since)))
    return {**status, "conditions": sorted([*others, idle], key=lambda each: each["type"])}


def idle_since(lease: Lease) -> float | None:
    return optional_time((condition(lease.status, IDLE) or {}).get("lastTransitionTime"))


def _without_warnings(status: Json) -> list[Json]:
    return [
        each
        for each in status.get("conditions", ())
        if each["type"] not in (*WARNINGS, RESIZING, PARKABLE, PARKED, IDLE)
    ]
