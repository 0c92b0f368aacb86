"""A node's ledger, and the edits that keep it right.

- A grant is added only where it fits (see `rules.booking`), and is removed by its id, so a repeat is harmless.
- A grant inside a reservation takes the reservation's room, not the card's.
- A reservation stays in the ledger while any grant is inside it.
- An orphaned reservation has lost its lease. Its pods run on for a while, and a lease of its name may take it over.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar

from msgspec import field
from msgspec.structs import replace

from gpulease.model.card import Card, Health, SelfTest
from gpulease.model.grant import REVOCABLE, Grant
from gpulease.model.move import Move
from gpulease.model.names import ELASTIC_FEATURE, GANG_FEATURE, MIG_FEATURE, MOVE_FEATURE, PARK_FEATURE, Json
from gpulease.model.nomination import Nomination
from gpulease.model.reasons import Reason
from gpulease.model.shares import LEASE, POD, Holder, per_card, seats_per_card
from gpulease.model.stored import ALWAYS_WRITTEN, Column, Kind, Schema, Stored, Time, decode

# Bounds a ledger at about 200 KiB with one card to a grant. A kubelet runs 110 pods by default.
MAX_GRANTS = 512


class Scope(Stored, frozen=True):
    """The cards that a cordon or a drain covers."""

    node: Annotated[bool, "Every card of the node."] = False
    gpus: Annotated[tuple[str, ...], "Single cards, by UUID.", Schema(maxItems=256, items={"maxLength": 128})] = ()
    deadline: Annotated[
        Time | None, "For a drain: disruption budgets are honoured until this time, and pods are deleted after it."
    ] = None

    def covers(self, uuid: str, ledger: "Ledger") -> bool:
        """What covers a GPU covers its MIG instances."""
        if self.node or not self.gpus or uuid in self.gpus:
            return self.node or bool(self.gpus)
        return (card := ledger.card(uuid)) is not None and card.physical in self.gpus


_NAMES_CARDS = {
    "rule": "(has(self.node) && self.node) || (has(self.gpus) && size(self.gpus) > 0)",
    "message": "set node to true or list UUIDs in gpus; to clear it, remove the whole field",
}


class LedgerSpec(Stored, frozen=True):
    cordon: Annotated[Scope, "Stops new grants.", Schema(rules=[_NAMES_CARDS])] = Scope()
    drain: Annotated[
        Scope,
        "Stops new grants and evicts the holders. Removing it cancels what has not happened yet.",
        Schema(rules=[_NAMES_CARDS]),
    ] = Scope()
    empty_since: Annotated[
        Time | None,
        "Stops new grants and moves the node's pods to other nodes. The operator removes it once the node is empty, "
        "or once it cannot be emptied.",
    ] = None


class Refusal(Stored, frozen=True):
    """A bound pod that has no grant and cannot be adopted."""

    holder: Annotated[Holder, "The pod."]
    message: Annotated[str, "Why."]


class Ledger(Stored, frozen=True, dict=True):
    """One version of a GPULedger. Its stored fields are those of the status. Edits return a new ledger."""

    KIND: ClassVar[Kind]
    DERIVED = ("requires", "gpu_count", "grant_count", "memory_mib", "booked_mib")

    name: str = field(default="", name="metadata.name")
    uid: str = field(default="", name="metadata.uid")
    version: int = field(default=0, name="metadata.resourceVersion")
    cordon: Scope = field(default=Scope(), name="spec.cordon")
    drain: Scope = field(default=Scope(), name="spec.drain")
    empty_since: float | None = field(default=None, name="spec.emptySince")
    cards: Annotated[tuple[Card, ...], "The cards.", ALWAYS_WRITTEN] = field(default=(), name="gpus")
    grants: Annotated[tuple[Grant, ...], "Who holds what.", ALWAYS_WRITTEN] = ()
    nominations: Annotated[
        tuple[Nomination, ...],
        "Room kept for a waiting request, oldest first. Only it, or a higher priority, may take that room.",
    ] = ()
    moves: Annotated[tuple[Move, ...], "Room kept for the replacements of pods that are being moved."] = ()
    refusals: Annotated[
        tuple[Refusal, ...], "Pods bound to this node that have no grant and cannot be adopted. They are evicted."
    ] = ()
    closed: Annotated[str, "Why the node's plugin allows no new grants."] = ""
    features: Annotated[tuple[str, ...], "What the node offers, of cap, park and elastic."] = ()
    self_tests: Annotated[
        tuple[SelfTest, ...],
        "The last self-test of each model of card. A failure takes cap or park out of the features.",
    ] = ()

    @classmethod
    def from_json(cls, body: Json) -> "Ledger":
        metadata, spec = body["metadata"], decode(LedgerSpec, body.get("spec"))
        return replace(
            decode(cls, body.get("status")),
            name=metadata["name"],
            uid=metadata.get("uid", ""),
            version=int(metadata.get("resourceVersion", 0)),
            cordon=spec.cordon,
            drain=spec.drain,
            empty_since=spec.empty_since,
        )

    def to_json(self) -> Json:
        return self.KIND.status_write("", self.name, self.uid, self.version, self)

    @property
    def requires(self) -> tuple[str, ...]:
        """Features that a process must know before it may write this object. One that lacks any sets it aside."""
        in_use = {
            PARK_FEATURE: any(grant.parking for grant in self.grants),
            GANG_FEATURE: any(grant.gang for grant in self.grants) or any(kept.parts for kept in self.nominations),
            ELASTIC_FEATURE: any(grant.elastic for grant in self.grants),
            MOVE_FEATURE: bool(self.moves) or any(kept.moved for kept in self.nominations),
            MIG_FEATURE: any(card.instance for card in self.cards),
        }
        return tuple(feature for feature, is_used in in_use.items() if is_used)

    @property
    def gpu_count(self) -> int:
        """The number of cards."""
        return len(self.cards)

    @property
    def grant_count(self) -> int:
        """The number of grants."""
        return len(self.grants)

    @property
    def memory_mib(self) -> int:
        """Grantable memory over all cards."""
        return sum(card.memory_mib for card in self.cards)

    @property
    def booked_mib(self) -> int:
        """Granted memory over all cards."""
        return sum(taken[0] for taken in self.booked.values())

    @cached_property
    def booked(self) -> Mapping[str, tuple[int, int]]:
        """Memory and compute granted, by card."""
        return per_card(share for grant in self.outer_grants for share in grant.devices)

    @cached_property
    def parked(self) -> Mapping[str, tuple[int, int]]:
        """Memory and compute that parked pods get back when they wake, by card."""
        return per_card(
            share for grant in self.grants if grant.parking and grant.is_off_card for share in grant.entitled
        )

    @cached_property
    def seats_taken(self) -> Mapping[str, int]:
        return seats_per_card(share for grant in self.outer_grants for share in grant.devices)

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
        return next((kept for kept in self.nominations if kept.id == nomination_id), None)

    @property
    def open_moves(self) -> tuple[Move, ...]:
        """The moves whose replacements have not booked their room here."""
        return tuple(move for move in self.moves if all(grant.succeeds != move.grant_id for grant in self.grants))

    def is_victim(self, grant: Grant) -> bool:
        return any(grant.id in nomination.victims for nomination in self.nominations)

    def inside(self, reservation_id: str) -> tuple[Grant, ...]:
        return tuple(grant for grant in self.grants if grant.reservation == reservation_id)

    def pod_grants(self, grant: Grant) -> tuple[Grant, ...]:
        """The grants of the pods that work under this one: itself, or those inside it."""
        return (grant,) if grant.holder.kind == POD else self.inside(grant.id)

    def accepts(self, card: Card) -> bool:
        """Whether the card is open to new grants."""
        stopped = (
            self.closed or self.empty_since or self.cordon.covers(card.uuid, self) or self.drain.covers(card.uuid, self)
        )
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
        return replace(self, nominations=tuple(kept for kept in self.nominations if kept.id != nomination_id))


Ledger.KIND = Kind(
    "GPULedger",
    short_name="gld",
    namespaced=False,
    description="One node's cards and every grant on them; the only authority on GPU memory. Named as its node.",
    spec=Annotated[LedgerSpec, "What an admin asks of the node."],
    status=Annotated[Ledger, "The books. Written by gpulease, always conditional on the resourceVersion."],
    columns=(
        Column("GPUs", "integer", ".status.gpuCount"),
        Column("Memory MiB", "integer", ".status.memoryMiB"),
        Column("Booked MiB", "integer", ".status.bookedMiB"),
        Column("Grants", "integer", ".status.grantCount"),
        Column("Cordon", "string", ".spec.cordon"),
        Column("Drain", "string", ".spec.drain"),
        Column("Closed", "string", ".status.closed"),
        Column("Age", "date", ".metadata.creationTimestamp"),
    ),
    requires_spec=False,
)
