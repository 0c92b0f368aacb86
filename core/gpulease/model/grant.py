"""A grant: the right of one holder to shares of one node's cards."""

import operator
from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated

from msgspec import field
from msgspec.structs import replace

from gpulease.model.card import is_instance
from gpulease.model.reasons import DISPLACED, Reason, StoredReason
from gpulease.model.shares import Holder, Shares, Sizes, resized, total_mib
from gpulease.model.stored import ALWAYS_WRITTEN, Stored, Time

# A reservation that is closed for one of these may open again, so a reason that lasts takes their place.
REVOCABLE = (*DISPLACED, Reason.DRAINED, Reason.GRANT_LOST)


class Amendment(Stored, frozen=True):
    """A resize that is not over. While it has a `target` it is undecided; after that, more is booked than `sizes`."""

    id: Annotated[str, "Names one attempt, and is never used again."]
    sizes: Annotated[Sizes, "The sizes that the holder is committed to, and capped at."] = field(name="sizesMiB")
    target: Annotated[Sizes, "The sizes that it is to get. Gone once that is decided."] = field(
        default=(), name="targetMiB"
    )
    booked_before: Annotated[Sizes, "What a rollback books again."] = field(default=(), name="bookedBeforeMiB")
    started_at: Annotated[Time, "When it was booked.", ALWAYS_WRITTEN] = 0.0
    in_use: Annotated[bool, "The node has measured more than a smaller size in use, and keeps that booked."] = False


class ParkState(StrEnum):
    """Only the operator starts Parking, and only the node's plugin reports any other state."""

    AWAKE = "Awake"
    PARKING = "Parking"
    PARKED = "Parked"  # also while it is being woken, when it books its room again
    LOST = "Lost"  # its GPU state cannot be brought back


class Parking(Stored, frozen=True):
    """A pod's offer to be parked instead of evicted, and what has come of it."""

    state: Annotated[ParkState, "Awake, Parking, Parked or Lost.", ALWAYS_WRITTEN] = ParkState.AWAKE
    id: Annotated[str, "Names the last time that it was told to park."] = ""
    reason: Annotated[StoredReason, "Why that was."] = ""
    message: Annotated[str, "The last thing that happened."] = ""
    since: Annotated[Time | None, "When it came into this state."] = None
    sizes: Annotated[Sizes, "What it gets back when it wakes, in the order of devices."] = field(
        default=(), name="sizesMiB"
    )
    compute: Annotated[int, "The compute that it gets back."] = 0
    wake_at: Annotated[Time | None, "Since when it wants to wake."] = None
    held: Annotated[bool, "Only its owner wakes it."] = False
    order: Annotated[str, "The id of the last order in its lease that was dealt with."] = ""
    obstacle: Annotated[str, "Why it cannot be parked now."] = ""
    failure: Annotated[str, "Why the last try to park or wake it failed."] = ""
    may_preempt: Annotated[bool, "False if its PriorityClass lets its wake displace nobody."] = True
    worked_at: Annotated[Time | None, "Its last GPU work before it was last told to park."] = None
    away_since: Annotated[Time | None, "Since when it is off its cards and free to return. Unset while it is held."] = (
        None
    )
    grew_at: Annotated[Time | None, "When it last booked more memory."] = None
    holds: Annotated[Sizes, "The least that it can be restored into, in the order of devices."] = field(
        default=(), name="holdsMiB"
    )
    copied: Annotated[Sizes, "What its last parking copied to host RAM, in the order of devices."] = field(
        default=(), name="copiedMiB"
    )
    park_ms: Annotated[int | None, "How long its last parking took, in milliseconds."] = None
    restore_ms: Annotated[int | None, "How long its last restore took, in milliseconds."] = None
    resumed_at: Annotated[tuple[Time, ...], "The last few times that it went back to work after it had yielded."] = ()
    busy_since: Annotated[
        Time | None, "Since when it works without a pause. Set after 30 s, for a controller's pod."
    ] = None


class Elastic(Stored, frozen=True):
    """The bounds of a grant that follows its pod's use, and its node's wish. Lists are in the order of devices."""

    certain: Annotated[Sizes, "The least that it has."] = field(name="certainMiB")
    maximum: Annotated[Sizes, "The most that it may grow to."] = field(name="maxMiB")
    wanted: Annotated[Sizes, "The sizes that its node asks for."] = field(default=(), name="wantedMiB")
    held_since: Annotated[Time | None, "Since when an allocation waits for those."] = None
    refusal: Annotated[str, "Why that allocation was refused."] = ""


class Library(StrEnum):
    """What the cap's library does in a pod. It is decided when the grant is booked, and never changes."""

    CAPS = "Caps"
    WATCHES = "Watches"  # it sets no limit, and only tells the node whether the pod works
    ABSENT = "Absent"


class Grant(Stored, frozen=True):
    """One entry of a ledger. A grant whose holder is a lease is a reservation, and pods' grants can be inside it."""

    id: Annotated[str, "Names one attempt, and is never used again."]
    holder: Annotated[Holder, "The pod or reservation."]
    devices: Annotated[Shares, "Its part of each card."]
    granted_at: Annotated[Time, "When it was added.", ALWAYS_WRITTEN] = 0.0
    priority: Annotated[int, "The holder's priority."] = 0
    reservation: Annotated[str, "The id of the reservation's grant that this one is inside."] = ""
    expires_at: Annotated[Time | None, "When its ttl ends."] = None
    yield_after: Annotated[int | None, "How long it may be idle before it yields."] = field(
        default=None, name="yieldAfterSeconds"
    )
    closing: Annotated[StoredReason, "Why this reservation takes no new pods."] = ""
    stranded: Annotated[bool, "It was told to stop on a node that is down; still booked, no longer charged."] = False
    idle_since: Annotated[Time | None, "Its last GPU work. Set only once it has yielded."] = field(
        default=None, name="idleSince"
    )
    quiet_since: Annotated[
        Time | None, "Its last GPU work, once that is devicePlugin.idleAfter ago. It only informs."
    ] = field(default=None, name="quietSince")
    over_since: Annotated[Time | None, "Since when it uses more than it was granted."] = field(
        default=None, name="overBudgetSince"
    )
    bypassed_since: Annotated[Time | None, "Since when the driver shows more for its pod than the cap has counted."] = (
        field(default=None, name="capBypassedSince")
    )
    bypass: Annotated[str, "By how much, and under which driver."] = field(default="", name="capBypassed")
    amendment: Annotated[
        Amendment | None,
        "A resize that is not over. Its lists are in the order of devices, "
        "where memoryMiB is the largest size that the holder may be using.",
    ] = None
    parking: Annotated[Parking | None, "The pod has offered to be parked. While it is, devices books nothing."] = None
    gang: Annotated[int, "For the place of a gang's member, how many members the gang has."] = 0
    # It is unset if the pod did not ask for the library, and in the grants of release 5ffce4e.
    library: Annotated[
        Library | None, "What the cap's library does in its pod, of Caps, Watches and Absent. It never changes."
    ] = None
    uncapped: Annotated[
        str, "Why a pod that is capped by default, or that may yield, has not got the cap's library."
    ] = ""
    sandboxed: Annotated[bool, "Its pod runs under gVisor or Kata, where the node cannot see it work."] = False
    elastic: Annotated[Elastic | None, "Set for a pod with max-memory."] = None
    admitted_mib: Annotated[int, "What Kueue has admitted it with on each card. It may not grow past that."] = 0
    succeeds: Annotated[str, "For the replacement of a pod that was moved, the id of that pod's grant."] = ""
    moved_at: Annotated[Time | None, "When that move began."] = None
    peak_mib: Annotated[int, "The most that the cap's library has counted on one card."] = 0

    @property
    def unit(self) -> str:
        """Grants with the same unit give way together, as all places of a gang do."""
        return self.holder.uid if self.gang else self.id

    @property
    def memory_mib(self) -> int:
        return total_mib(self.devices)

    @property
    def booked(self) -> Sizes:
        return tuple(share.memory_mib for share in self.devices)

    @property
    def sizes(self) -> Sizes:
        """What its holder may use. During a resize, more than that can be booked."""
        return self.amendment.sizes if self.amendment else self.booked

    @property
    def allowed(self) -> Shares:
        """Its devices, at `sizes`."""
        return resized(self.devices, self.sizes) if self.amendment else self.devices

    @property
    def holds_a_call(self) -> bool:
        """Whether one of its allocations waits for the grant to grow."""
        wish = self.elastic
        is_unanswered = wish is not None and wish.held_since is not None and not wish.refusal
        return is_unanswered and wish is not None and any(map(operator.gt, wish.wanted, self.sizes))

    @property
    def on_instance(self) -> bool:
        return any(is_instance(share.uuid) for share in self.devices)

    @property
    def allows_library(self) -> bool:
        """Whether its containers that take a capped slot load the cap's library."""
        return self.library is not Library.ABSENT and not self.on_instance

    @property
    def is_capped(self) -> bool:
        """Whether the library holds those containers to the grant."""
        return self.allows_library and self.library is not Library.WATCHES

    @property
    def park_state(self) -> ParkState:
        return self.parking.state if self.parking else ParkState.AWAKE

    @property
    def parks(self) -> bool:
        """Whether it gives way by being parked."""
        if self.parking is None or self.parking.state is ParkState.LOST:
            return False
        return self.parking.state is not ParkState.AWAKE or not (self.parking.obstacle or self.parking.failure)

    @property
    def is_off_card(self) -> bool:
        """It is parked and books nothing. Unlike `vacated`, this ends as soon as a wake has booked its room."""
        return self.park_state is ParkState.PARKED and not self.memory_mib

    def shares_a_card_with(self, other: "Grant") -> bool:
        return not {share.uuid for share in self.devices}.isdisjoint(share.uuid for share in other.devices)

    @property
    def has_yielded(self) -> bool:
        """A pod that has offered to be parked has not offered to be evicted, so it yields only if it can be parked."""
        return self.idle_since is not None and (self.parking is None or self.parks)

    @property
    def vacated(self) -> bool:
        """It is parked, and has not been given its room back."""
        return self.parking is not None and not any(self.sizes)

    @property
    def entitled(self) -> Shares:
        """What its holder has while it is awake."""
        if self.parking is None or not self.vacated:
            return self.allowed
        return tuple(
            replace(share, compute=self.parking.compute) for share in resized(self.devices, self.parking.sizes)
        )

    def booking(self, sizes: Iterable[int]) -> Shares:
        """Its devices at these sizes. A parked grant books its compute together with its memory."""
        devices = resized(self.devices, sizes)
        if self.parking is None or self.parking.state is ParkState.AWAKE:
            return devices
        return tuple(replace(share, compute=self.parking.compute if share.memory_mib else 0) for share in devices)

    @property
    def orphaned(self) -> bool:
        """Whether it is a reservation that has lost its lease. `granted_at` then says since when."""
        return self.closing == Reason.GRANT_LOST and not self.gang

    @property
    def reservation_name(self) -> str:
        """What a request that is to run inside it has for `lease`."""
        return place_name(self.holder.name, self.id) if self.gang else self.holder.name


def place_name(gang: str, place_id: str) -> str:
    """No pod can write this as its `gpulease.io/lease`."""
    return f"{gang}/{place_id}"
