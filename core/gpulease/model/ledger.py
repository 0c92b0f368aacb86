"""A node's ledger, and the edits that keep it right.

- A grant is added only where it fits (see `booking`), and is removed by its id, so a repeat is harmless.
- A grant inside a reservation takes the reservation's room, not the card's.
- A reservation stays in the ledger while any grant is inside it.

- An orphaned reservation has lost its lease. Its pods run on for a while, and a lease of its name may take it over.
`unknown` has the stored fields that this build does not know. Edit with `replace`, which keeps them.
"""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from functools import cached_property
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpulease.model.links import Links
from gpulease.model.names import Json
from gpulease.model.reasons import DISPLACED, Reason

# Bounds a ledger at about 200 KiB with one card to a grant. A kubelet runs 110 pods by default.
MAX_GRANTS = 512

# So much unaccounted memory counts as none. Display servers and the driver take it, and the default margin covers it.
NOISE_MIB = 256

POD = "Pod"
LEASE = "GPULease"


# A reservation that is closed for one of these may open again, so a reason that lasts takes their place.
REVOCABLE = (*DISPLACED, Reason.DRAINED, Reason.GRANT_LOST)


class Health(StrEnum):
    """Whether a card takes grants, as its node's plugin judges it."""

    HEALTHY = "Healthy"
    FAILED = "Failed"  # its holders are evicted
    UNKNOWN = "Unknown"  # no new grants, and no evictions
    EXCLUDED = "Excluded"  # never shared: a GPU in MIG mode, or unified memory without a size


class Instance(Struct, frozen=True):
    """What makes a card a MIG instance. Its parent is in the ledger too, and takes no grants."""

    parent: str
    profile: str
    parent_mib: int
    unknown: Json | None = None


def is_instance(uuid: str) -> bool:
    return uuid.startswith("MIG-")


def instance_index(parent_index: int, number: int) -> int:
    """GPU 0 has the instances 100, 101 and so on, and GPU 1 has 200."""
    return 100 * (parent_index + 1) + number


class Excess(Struct, frozen=True):
    """What one pod uses of a card beyond its grant, or without one. It is left alone until it is in somebody's way."""

    holder: "Holder"
    memory_mib: int
    since: float
    unknown: Json | None = None


class Card(Struct, frozen=True):
    """One GPU or MIG instance, as its node's plugin publishes it."""

    uuid: str
    index: int
    model: str
    memory_mib: int  # what can be granted
    total_mib: int = 0
    unaccounted_mib: int = 0
    used_mib: int | None = None
    health: Health = Health.HEALTHY
    reason: str = ""
    links: Links = ()
    instance: Instance | None = None
    # The node's self-test books its memory as a part of `unaccounted_mib`, because every version honours that.
    self_test_mib: int = 0
    excess: tuple[Excess, ...] = ()  # parts of `unaccounted_mib`
    unknown: Json | None = None

    @property
    def stray_mib(self) -> int:
        """Memory in use that neither a grant nor the self-test has booked."""
        return self.unaccounted_mib - self.self_test_mib

    def stray_mib_without(self, excess: Iterable[Excess]) -> int:
        """What its node would report once those pods have gone."""
        left_mib = self.stray_mib - sum(part.memory_mib for part in excess)
        return left_mib if left_mib > NOISE_MIB else 0

    @property
    def is_shared_gpu(self) -> bool:
        """Only such a card can have the cap and parking: not a MIG instance, nor one that gets no pods."""
        return self.instance is None and self.health is not Health.EXCLUDED

    @property
    def can_be_self_tested(self) -> bool:
        return self.is_shared_gpu and self.health is Health.HEALTHY

    @property
    def whole_mib(self) -> int:
        """The size of what a team counts as one card."""
        return self.instance.parent_mib if self.instance else self.memory_mib

    @property
    def physical(self) -> str:
        """The UUID of the GPU that it is, or is a part of."""
        return self.instance.parent if self.instance else self.uuid


class Holder(Struct, frozen=True):
    """The pod or reservation that a grant or a request belongs to. One with the same name and another UID differs."""

    kind: str
    namespace: str
    name: str
    uid: str
    unknown: Json | None = None

    def __str__(self) -> str:
        return f"{self.kind}/{self.namespace}/{self.name}"


class Share(Struct, frozen=True):
    """A part of one card."""

    uuid: str
    memory_mib: int
    compute: int = 0
    used_mib: int | None = None
    unknown: Json | None = None


Shares = tuple[Share, ...]


def total_mib(shares: Iterable[Share]) -> int:
    return sum(share.memory_mib for share in shares)


def resized(shares: Shares, sizes: Iterable[int]) -> Shares:
    return tuple(replace(share, memory_mib=mib) for share, mib in zip(shares, sizes, strict=True))


def per_card(shares: Iterable[Share]) -> dict[str, tuple[int, int]]:
    """Memory and compute added up by card."""
    sums: dict[str, tuple[int, int]] = {}
    for share in shares:
        memory, compute = sums.get(share.uuid, (0, 0))
        sums[share.uuid] = memory + share.memory_mib, compute + share.compute
    return sums


Sizes = tuple[int, ...]  # MiB, in the order of a grant's devices


class Amendment(Struct, frozen=True):
    """A resize that is not over. While it has a `target` it is undecided; after that, more is booked than `sizes`."""

    id: str
    sizes: Sizes  # what the holder is committed to
    target: Sizes = ()
    booked_before: Sizes = ()
    started_at: float = 0.0
    in_use: bool = False  # the node has measured more than `sizes`
    unknown: Json | None = None


class ParkState(StrEnum):
    """Only the operator starts Parking, and only the node's plugin reports any other state."""

    AWAKE = "Awake"
    PARKING = "Parking"
    PARKED = "Parked"  # also while it is being woken, when it books its room again
    LOST = "Lost"  # its GPU state cannot be brought back


class Parking(Struct, frozen=True):
    """A pod's offer to be parked instead of evicted, and what has come of it."""

    state: ParkState = ParkState.AWAKE
    id: str = ""  # names the last time that it was told to park
    reason: str = ""  # why that was
    message: str = ""  # the last thing that happened
    since: float | None = None  # in this state
    sizes: Sizes = ()  # this and `compute` are what it booked before it was parked
    compute: int = 0
    wake_at: float | None = None  # since when it wants its room back
    held: bool = False  # only its owner wakes it
    order: str = ""  # the last of its owner's orders that was dealt with
    obstacle: str = ""  # why it cannot be parked now
    failure: str = ""  # why the last try failed
    unknown: Json | None = None


class Library(StrEnum):
    """What the cap's library does in a pod. It is decided when the grant is booked, and never changes."""

    CAPS = "Caps"
    WATCHES = "Watches"  # it sets no limit, and only tells the node whether the pod works
    ABSENT = "Absent"


class Grant(Struct, frozen=True):
    """The right of one holder to shares of one node's cards. Its id names the attempt that made it."""

    id: str
    holder: Holder
    devices: Shares
    granted_at: float = 0.0
    priority: int = 0
    reservation: str = ""  # the id of the grant that this one is inside
    expires_at: float | None = None
    yield_after: int | None = None
    closing: str = ""  # why a reservation takes no new grants
    stranded: bool = False  # told to stop on a node that is down: still booked, no longer charged
    idle_since: float | None = None  # set once it has been idle for `yield_after`
    quiet_since: float | None = None  # set once it has been idle for a while, whether or not it yields
    over_since: float | None = None
    bypassed_since: float | None = None
    bypass: str = ""  # what the driver shows beyond the cap's count
    amendment: Amendment | None = None
    parking: Parking | None = None
    gang: int = 0  # for a place: how many members its gang has
    library: Library | None = None  # unset if its pod did not ask for it, and in the grants of release 5ffce4e
    uncapped: str = ""  # why a pod that is capped by default, or that may yield, has not got the library
    sandboxed: bool = False  # its pod runs under gVisor or Kata, so the node sees neither its processes nor its locks
    unknown: Json | None = None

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
        return tuple(replace(each, compute=self.parking.compute) for each in resized(self.devices, self.parking.sizes))

    def booking(self, sizes: Iterable[int]) -> Shares:
        """Its devices at these sizes. A parked grant books its compute together with its memory."""
        devices = resized(self.devices, sizes)
        if self.parking is None or self.parking.state is ParkState.AWAKE:
            return devices
        return tuple(replace(each, compute=self.parking.compute if each.memory_mib else 0) for each in devices)

    @property
    def orphaned(self) -> bool:
        """Then `granted_at` says since when."""
        return self.closing == Reason.GRANT_LOST and not self.gang

    @property
    def reservation_name(self) -> str:
        """What a request that is to run inside it has for `lease`."""
        return place_name(self.holder.name, self.id) if self.gang else self.holder.name


def place_name(gang: str, place_id: str) -> str:
    """No pod can write this as its `gpulease.io/lease`."""
    return f"{gang}/{place_id}"


class NominationReason(StrEnum):
    """Whether holders are evicted to make the room, or it is only kept as it comes free."""

    PREEMPTION = "Preemption"
    STARVATION = "Starvation"

    QUOTA = "Quota"  # the victims make room in its quota or under its team's limit, and only that room is kept


class Nomination(Struct, frozen=True):
    """Room that only its holder, or a higher priority, may take."""

    id: str
    holder: Holder
    devices: Shares
    priority: int
    created_at: float
    reason: NominationReason = NominationReason.PREEMPTION
    victims: tuple[str, ...] = ()  # grant ids
    guaranteed: bool = False  # by its team, when it was made
    target: str = ""  # for QUOTA: the node of `devices`, which need not be the victims'
    parts: int = 0  # for a gang: on how many nodes it is, under this id
    unknown: Json | None = None


class Scope(Struct, frozen=True):
    """What a cordon or a drain covers."""

    node: bool = False
    gpus: tuple[str, ...] = ()
    deadline: float | None = None

    def covers(self, uuid: str, ledger: "Ledger") -> bool:
        """What covers a GPU covers its MIG instances."""
        if self.node or not self.gpus or uuid in self.gpus:
            return self.node or bool(self.gpus)
        return (card := ledger.card(uuid)) is not None and card.physical in self.gpus


class Refusal(Struct, frozen=True):
    """A bound pod that has no grant and cannot be adopted."""

    holder: Holder
    message: str
    unknown: Json | None = None


# What `Ledger.closed` says while an empty node tests itself. It is no fault, and passes by itself.
SELF_TESTING = "the node is trying the cap and parking on its cards before its first grant; it opens in a moment"


class SelfTest(Struct, frozen=True):
    """What a node found when it last tried the cap and parking on a card of one model."""

    driver: str  # the version
    model: str
    build: str  # of the cap's library
    tested_at: float
    tried_parking: bool = True
    cap_failure: str = ""  # each failure is a clause, and is empty if that part works
    park_failure: str = ""
    failures: int = 0  # how many tests in a row have failed
    unknown: Json | None = None

    @property
    def failure(self) -> str:
        """The cap's comes first, since parking needs the cap."""
        return self.cap_failure or self.park_failure


class Ledger(Struct, frozen=True, dict=True):
    """One node's cards and every grant on them: the only authority on GPU memory. Edits return a new one."""

    name: str
    uid: str = ""
    version: int = 0
    cordon: Scope = Scope()
    drain: Scope = Scope()
    cards: tuple[Card, ...] = ()
    grants: tuple[Grant, ...] = ()
    nominations: tuple[Nomination, ...] = ()
    refusals: tuple[Refusal, ...] = ()
    closed: str = ""  # why the plugin allows no new grants
    features: tuple[str, ...] = ()
    self_tests: tuple[SelfTest, ...] = ()  # one for each model of card that has been tested
    unknown: Json | None = None

    @cached_property
    def booked(self) -> Mapping[str, tuple[int, int]]:
        """Memory and compute granted, by card."""
        return per_card(share for grant in self.outer_grants for share in grant.devices)

    @cached_property
    def outer_grants(self) -> tuple[Grant, ...]:
        return tuple(grant for grant in self.grants if not grant.reservation)

    @cached_property
    def reservations(self) -> tuple[Grant, ...]:
        return tuple(grant for grant in self.grants if grant.holder.kind == LEASE)

    @cached_property
    def has_excess(self) -> bool:
        return any(card.excess for card in self.cards)

    @cached_property
    def holder_uids(self) -> frozenset[str]:
        return frozenset(grant.holder.uid for grant in self.grants)

    @cached_property
    def _grants_by_id(self) -> Mapping[str, Grant]:
        return {grant.id: grant for grant in self.grants}

    def card(self, uuid: str) -> Card | None:
        return next((card for card in self.cards if card.uuid == uuid), None)

    def grant(self, grant_id: str) -> Grant | None:
        return self._grants_by_id.get(grant_id)

    def nomination(self, nomination_id: str) -> Nomination | None:
        return next((each for each in self.nominations if each.id == nomination_id), None)

    def is_victim(self, grant: Grant) -> bool:
        return any(grant.id in nomination.victims for nomination in self.nominations)

    def inside(self, reservation_id: str) -> tuple[Grant, ...]:
        return tuple(grant for grant in self.grants if grant.reservation == reservation_id)

    def pod_grants(self, grant: Grant) -> tuple[Grant, ...]:
        """The grants of the pods that work under this one: itself, or those inside it."""
        return (grant,) if grant.holder.kind == POD else self.inside(grant.id)

    def accepts(self, card: Card) -> bool:
        """Whether the card is open to new grants."""
        stopped = self.closed or self.cordon.covers(card.uuid, self) or self.drain.covers(card.uuid, self)
        return card.health is Health.HEALTHY and not stopped

    def with_grant(self, grant: Grant) -> "Ledger":
        return replace(self, grants=(*self.grants, grant))

    def changed(self, grant_id: str, **changes: Any) -> "Ledger":
        return replace(self, grants=tuple(replace(g, **changes) if g.id == grant_id else g for g in self.grants))

    def without(self, grant_id: str, reason: str = Reason.RELEASED.value) -> "Ledger":
        """Removes a grant. A reservation that is not empty is closed instead, for `reason`."""
        if self.inside(grant_id):
            grant = self.grant(grant_id)
            stays = grant is None or grant.closing not in ("", *REVOCABLE)
            return self if stays else self.changed(grant_id, closing=reason)
        return replace(self, grants=tuple(grant for grant in self.grants if grant.id != grant_id))

    def orphaning(self, grant_id: str, now: float) -> "Ledger":
        """Removes a grant. A reservation that is open and not empty is orphaned instead."""
        grant = self.grant(grant_id)
        if grant is None or grant.gang or not self.inside(grant_id) or (grant.closing and not grant.orphaned):
            return self.without(grant_id)
        return self if grant.orphaned else self.changed(grant_id, closing=Reason.GRANT_LOST.value, granted_at=now)

    def without_self_test_booking(self) -> "Ledger":
        if not any(card.self_test_mib for card in self.cards):
            return self
        cards = tuple(replace(card, unaccounted_mib=card.stray_mib, self_test_mib=0) for card in self.cards)
        return replace(self, cards=cards)

    def without_excess(self) -> "Ledger":
        def cleared(card: Card) -> Card:
            unaccounted_mib = card.self_test_mib + card.stray_mib_without(card.excess)
            return replace(card, unaccounted_mib=unaccounted_mib, excess=()) if card.excess else card

        return replace(self, cards=tuple(map(cleared, self.cards))) if self.has_excess else self

    def without_nomination(self, nomination_id: str) -> "Ledger":
        return replace(self, nominations=tuple(each for each in self.nominations if each.id != nomination_id))
