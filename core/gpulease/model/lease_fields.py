"""The spec and the status of a GPULease, as they are stored."""

from enum import StrEnum
from typing import Annotated

from msgspec import field

from gpulease.model.conditions import Condition, find_condition
from gpulease.model.gang import GangRecord
from gpulease.model.reasons import StoredReason
from gpulease.model.shares import Shares, Sizes
from gpulease.model.stored import CLOSED_ENUM, Requires, Schema, Stored, Time, stored_fields

_NAMES, _SHORT_TEXT = Schema(maxItems=256, items={"maxLength": 128}), Schema(maxLength=64)


class Phase(StrEnum):
    """Revoking means that its pods were told to stop and still have the memory."""

    PENDING = "Pending"
    ACTIVE = "Active"
    PARKED = "Parked"
    REVOKING = "Revoking"
    ENDED = "Ended"


class Action(StrEnum):
    """What an owner can order. A pod that is held stays parked even when it has GPU work to do."""

    PARK = "Park"
    HOLD = "Hold"
    WAKE = "Wake"


class Order(Stored, frozen=True):
    """An owner's order to park or wake a pod."""

    action: Annotated[Action, "After Park, its next CUDA call wakes it. After Hold, only Wake does.", CLOSED_ENUM]
    id: Annotated[str, "Any text. Each new one is obeyed once.", Schema(minLength=1, maxLength=64)]


class Toleration(Stored, frozen=True):
    key: Annotated[str, "The taint's key; empty with Exists matches all.", Schema(maxLength=317)] = ""
    operator: Annotated[str, "Equal if unset.", Schema(enum=["Equal", "Exists"])] = ""
    value: Annotated[str, "The taint's value.", Schema(maxLength=63)] = ""
    effect: Annotated[str, "The taint's effect; empty matches all.", Schema(maxLength=16)] = ""
    toleration_seconds: Annotated[int | None, "As on a pod, how long it outlasts an outage of its node."] = None


class PodRef(Stored, frozen=True):
    name: Annotated[str, "The pod's name.", Schema(maxLength=253)]
    uid: Annotated[str, "The pod's UID.", _SHORT_TEXT]


class LeaseSpec(Stored, frozen=True):
    memory: Annotated[
        int | str | None,
        "Per GPU, such as 8Gi, 8192Mi or 50% (of each card). A bare number is MiB, and at least 512. "
        "Unset means whole cards. Change it to resize.",
        _SHORT_TEXT,
    ] = None
    max_memory: Annotated[
        int | str | None, "For a pod, the most that its grant may grow to on each GPU as it allocates.", _SHORT_TEXT
    ] = None
    gpus: Annotated[int | None, "Distinct cards on one node; 1 if unset.", Schema(minimum=1, maximum=64)] = None
    compute: Annotated[
        int,
        "Percent of each card's compute. Booked, not enforced. With 100 it has its cards alone.",
        Schema(minimum=0, maximum=100),
    ] = 0
    models: Annotated[tuple[str, ...], "Allowed models. They match whole words in any case.", _NAMES] = ()
    uuids: Annotated[tuple[str, ...], "Allowed cards.", _NAMES] = ()
    exclude_models: Annotated[tuple[str, ...], "Models to avoid.", _NAMES] = ()
    exclude_uuids: Annotated[tuple[str, ...], "Cards to avoid.", _NAMES] = ()
    card_memory: Annotated[str, "The smallest card that will do, such as 40Gi.", _SHORT_TEXT] = ""
    link: Annotated[
        str, "The least that each pair of its cards must share.", Schema(enum=["nvlink", "switch", "numa"])
    ] = ""
    policy: Annotated[
        str, "Take the fullest cards that fit (pack, the default) or the emptiest.", Schema(enum=["pack", "spread"])
    ] = ""
    ttl: Annotated[
        str,
        "The lease ends this long after its grant or last renewal, such as 90s, 2h or 1d, or none. "
        "A change of it is also a renewal.",
        _SHORT_TEXT,
    ] = ""
    yield_when_idle: Annotated[
        str,
        "After this long without GPU work, a waiting request of equal or higher priority may take its place.",
        _SHORT_TEXT,
    ] = ""
    node_selector: Annotated[
        dict[str, str],
        "Labels that the node must have.",
        Schema(maxProperties=64, additionalProperties={"maxLength": 63}),
    ] = {}
    tolerations: Annotated[tuple[Toleration, ...], "Node taints to tolerate, as on a pod.", Schema(maxItems=64)] = ()
    priority_class_name: Annotated[
        str,
        "Its place in the queue, and whom it may preempt. The cluster's default class if unset.",
        Schema(maxLength=253),
    ] = ""
    gang: Annotated[bool | None, "Set by gpulease on the lease that holds the places of a gang's members."] = None
    pod_ref: Annotated[
        PodRef | None, "Set by gpulease on the lease that records a pod's request. A lease without it is a reservation."
    ] = None
    renew_time: Annotated[
        Time | None,
        "Change it to renew. The webhook stamps it with its own clock, and refuses once the lease has expired.",
    ] = None
    resize_time: Annotated[Time | None, "When a size was last changed under a grant. The webhook sets it."] = None
    parking: Annotated[Order | None, "An order to park or wake a pod that has gpulease.io/park."] = None


def _stays_the_same(key: str) -> str:
    # Comparing optionals (self.?x) would be shorter, but the API server cannot bound its cost.
    return f"(has(self.{key}) ? has(oldSelf.{key}) && self.{key} == oldSelf.{key} : !has(oldSelf.{key}))"


_CHANGEABLE = ("memory", "maxMemory", "ttl", "renewTime", "resizeTime", "parking")
_FIXED = [field.key for field in stored_fields(LeaseSpec) if field.key not in _CHANGEABLE]
SPEC_RULES = [
    {
        "rule": "has(self.podRef) || has(self.gang) || has(self.memory) || has(self.gpus)",
        "message": "set memory (such as 8Gi), gpus or both",
    },
    {
        # Every status write is checked too, and the first test spares those the rest.
        "rule": "self == oldSelf || " + " && ".join(map(_stays_the_same, _FIXED)),
        "message": "only memory, maxMemory, ttl, renewTime and parking can change; for the rest, make another lease",
    },
]


class Pin(Stored, frozen=True):
    """Names the nomination that stands, of those that racing schedulers may have written for one request."""

    id: Annotated[str, "Its id."]
    node: Annotated[str, "The node whose GPULedger holds it."]


class LeaseStatus(Stored, frozen=True):
    requires: Requires = ()
    phase: Annotated[
        Phase | None,
        "Parked means that its GPU memory is in host RAM, and Revoking that its pods were told to stop and still "
        "hold the memory.",
        CLOSED_ENUM,
    ] = None
    reason: Annotated[StoredReason, "Why it waits, is parked or ended, in one word."] = ""
    message: Annotated[str, "The same in a sentence."] = ""
    node: Annotated[str, "The node of the grant."] = ""
    gpus: Annotated[int | None, "The number of cards, granted or asked for."] = None
    memory: Annotated[str, "Memory per card, granted or asked for."] = ""
    certain_mib: Annotated[int, "For an elastic pod, the least that it has on a card."] = 0
    max_mib: Annotated[int, "For an elastic pod, the most that it may grow to on a card."] = 0
    devices: Annotated[Shares, "The granted part of each card."] = ()
    booked: Annotated[Sizes, "After a shrink, what stays booked on each card until it is given up."] = field(
        default=(), name="bookedMiB"
    )
    copied: Annotated[Sizes, "While it is parked, what it has in host RAM from each card."] = field(
        default=(), name="copiedMiB"
    )
    used_mib: Annotated[int | None, "Memory in use over all its cards, where it is known."] = None
    peak_mib: Annotated[
        int, "The most that it has used on one card: exact under the cap, and else sampled. It stays after the end."
    ] = 0
    obeyed_order: Annotated[str, "The id of the last order in spec.parking that is over."] = ""
    grant_id: Annotated[str, "The grant's id in the node's GPULedger."] = ""
    reservation: Annotated[str, "The reservation that the pod runs inside, or its gang's lease."] = ""
    priority: Annotated[int, "Its priority, where that is not 0."] = 0
    team: Annotated[str, "The GPUTeam that its grant counts under."] = ""
    borrowed: Annotated[bool, "It is beyond its team's guarantee, so another team may reclaim its room."] = False
    granted_at: Annotated[Time | None, "When it was granted."] = None
    expires_at: Annotated[Time | None, "When its ttl ends."] = None
    parked_at: Annotated[Time | None, "Since when it is parked."] = None
    wake_at: Annotated[Time | None, "Since when it wants to wake."] = None
    revoked_at: Annotated[Time | None, "When it was told to end."] = None
    ended_at: Annotated[Time | None, "When its memory came back."] = None
    nomination: Annotated[Pin | None, "The one nomination that may evict for this request."] = None
    gang: Annotated[GangRecord | None, "For a gang."] = None
    amendment_id: Annotated[str, "The last resize or wake that was committed."] = ""
    fence: Annotated[str, "The last attempt that was given up; writing it keeps that attempt from committing."] = ""
    conditions: Annotated[
        tuple[Condition, ...],
        "Granted, Idle, Expiring, OverBudget, CapBypassed, Uncapped, Resizing, GrowthRefused, Parkable, Parked "
        "and EvictionBlocked.",
    ] = ()

    def condition(self, kind: str) -> Condition | None:
        return find_condition(self.conditions, kind)

    def is_true(self, kind: str) -> bool:
        return any(condition.type == kind and condition.is_true for condition in self.conditions)

    def warning(self, kind: str) -> str:
        """The condition's message while it is true, and otherwise nothing."""
        found = self.condition(kind)
        return found.message or kind if found and found.is_true else ""
