"""A GPUTeam: some namespaces, and for each model the cards that they are guaranteed and may have at most."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, ClassVar

from msgspec import Struct

from gpulease.model.account import Account, AccountStatus, Charge, Cost, Headroom
from gpulease.model.cards import CARD, CardBudget, Entry, by_entry
from gpulease.model.conditions import Condition
from gpulease.model.names import Json
from gpulease.model.quantities import parse_duration
from gpulease.model.stored import ALWAYS_WRITTEN, Column, Kind, Schema, Stored, decode, encode
from gpulease.model.times import optional_time

# This bounds a team at about 500 KiB.
MAX_TEAM_CHARGES = 8_000

_DURATION, _CARDS = Schema(maxLength=24), Schema(minimum=0, maximum=1_000_000)
_MODEL_NAME = {"maxLength": 128, "pattern": "^[A-Za-z0-9][A-Za-z0-9 ._()+/-]*$"}
_NAMESPACE_NAME = {"maxLength": 63, "pattern": "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"}
_HAS_MEMBERS = {
    "rule": "has(self.namespaces) || has(self.namespaceSelector)",
    "message": "say who is in the team, with namespaces, namespaceSelector or both",
}
_GUARANTEE_WITHIN_LIMIT = {
    "rule": "!has(self.guaranteed) || !has(self.limit) || self.guaranteed <= self.limit",
    "message": "guaranteed is above limit; the limit counts guaranteed and borrowed cards together",
}


class _Expression(Stored, frozen=True):
    key: Annotated[str, "The label."]
    operator: Annotated[str, "How it is tested.", Schema(enum=["In", "NotIn", "Exists", "DoesNotExist"])]
    values: Annotated[tuple[str, ...], "For In and NotIn."] = ()


class _LabelSelector(Stored, frozen=True):
    match_labels: Annotated[dict[str, str], "Labels that must all be there."] = {}
    match_expressions: Annotated[tuple[_Expression, ...], "Tests that must all hold."] = ()


class _EntrySpec(Stored, frozen=True):
    models: Annotated[
        tuple[str, ...],
        "They match whole words in any case. Unset means any model.",
        Schema(maxItems=32, items=_MODEL_NAME),
    ] = ()
    guaranteed: Annotated[
        float, "Cards that it may reclaim, and keeps. A share counts as its fraction of a card.", _CARDS
    ] = 0
    limit: Annotated[float | None, "The most cards that it may hold. Unset means no limit.", _CARDS] = None


class _Defaults(Stored, frozen=True):
    ttl: Annotated[str, "Such as 8h.", _DURATION] = ""
    yield_when_idle: Annotated[str, "Such as 30m.", _DURATION] = ""
    park: Annotated[bool, "Whether pods are parked instead of evicted."] = False
    movable: Annotated[bool, "Whether the pods of ReplicaSets and StatefulSets may be moved."] = False


class TeamSpec(Stored, frozen=True):
    namespaces: Annotated[
        tuple[str, ...],
        "Its namespaces. One that two teams claim belongs to the older.",
        Schema(maxItems=1000, items=_NAMESPACE_NAME),
    ] = ()
    namespace_selector: Annotated[
        _LabelSelector | None, "Its further namespaces, by their labels.", Schema(atomic=True)
    ] = None
    gpus: Annotated[
        tuple[_EntrySpec, ...],
        "A card counts under the first entry that matches it. Others are borrowed, with no limit.",
        Schema(maxItems=32, items={"rules": [_GUARANTEE_WITHIN_LIMIT]}),
    ] = ()
    weight: Annotated[
        float,
        "Its share of what is borrowed, against other teams' weights; 1 if unset.",
        Schema(minimum=0.001, maximum=1_000_000),
    ] = 1
    defaults: Annotated[_Defaults, "For new pods and reservations that do not say."] = _Defaults()
    max_ttl: Annotated[str, "The longest ttl. A request without one gets it.", _DURATION] = ""


class EntryReport(Stored, frozen=True):
    models: Annotated[tuple[str, ...], "As in the spec."] = ()
    guaranteed: Annotated[str, "The cards that it is guaranteed."] = ""
    limit: Annotated[str, "The most that it may hold."] = ""
    used: Annotated[str, "The cards that it holds."] = ""
    borrowed: Annotated[str, "Of those, the borrowed ones."] = ""


class TeamCondition(Condition, frozen=True):
    message: Annotated[str, "Why, in a sentence.", ALWAYS_WRITTEN] = ""


class TeamStatus(AccountStatus, frozen=True):
    """Beside the charges, it has a report for people to read. Nothing is decided on that."""

    charges: Annotated[
        dict[str, dict[str, int]], "Millionths of a card, by grant id and model. Kept only while it has a limit."
    ] = {}
    namespaces: Annotated[tuple[str, ...] | None, "The first 100 of those that it has."] = None
    gpus: Annotated[tuple[EntryReport, ...], "The figures for each entry."] = ()
    guaranteed: Annotated[str, "Its guarantees, in words."] = ""
    used: Annotated[str, "The cards that it holds, in words."] = ""
    borrowed: Annotated[str, "Of those, the borrowed ones."] = ""
    waiting: Annotated[int | None, "Its Pending leases."] = None
    conditions: Annotated[
        tuple[TeamCondition, ...],
        "Ready, which is false for NamespaceConflict, UnknownNamespace, UnknownModel or Oversubscribed.",
    ] = ()


class Terms(Struct, frozen=True):
    """What admission applies to the team's requests. Times are seconds."""

    ttl: int | None = None
    yield_when_idle: int | None = None
    park: bool = False
    max_ttl: int | None = None
    movable: bool = False


class Team(Account, frozen=True):
    """One version of a GPUTeam. It is charged as an account only while it has a limit."""

    KIND: ClassVar[Kind] = Kind(
        "GPUTeam",
        short_name="gt",
        namespaced=False,
        description="Some namespaces, and the cards that they are guaranteed and may have at most.",
        spec=Annotated[
            TeamSpec, "The terms. Lowering a limit stops new grants and evicts nothing.", Schema(rules=[_HAS_MEMBERS])
        ],
        status=Annotated[TeamStatus, "What it holds. Written by gpulease."],
        columns=(
            Column("Guaranteed", "string", ".status.guaranteed"),
            Column("Used", "string", ".status.used"),
            Column("Borrowed", "string", ".status.borrowed"),
            Column("Waiting", "integer", ".status.waiting"),
            Column("Status", "string", '.status.conditions[?(@.type=="Ready")].reason'),
            Column("Age", "date", ".metadata.creationTimestamp"),
            Column("Message", "string", '.status.conditions[?(@.type=="Ready")].message', wide=True),
        ),
    )

    status: TeamStatus = TeamStatus()
    generation: int = 0
    created_at: float = 0.0
    namespaces: tuple[str, ...] = ()
    selector: Json | None = None
    entries: tuple[Entry, ...] = (Entry(),)  # the last is for any model
    weight: float = 1
    terms: Terms = Terms()

    @classmethod
    def from_json(cls, body: Json) -> "Team":
        metadata, spec = body["metadata"], decode(TeamSpec, body.get("spec"))
        entries = [_parse_entry(written) for written in spec.gpus]
        durations = spec.defaults.ttl, spec.defaults.yield_when_idle, spec.max_ttl
        ttl, yield_when_idle, max_ttl = (parse_duration(text) if text else None for text in durations)
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            version=int(metadata["resourceVersion"]),
            status=decode(TeamStatus, body.get("status")),
            generation=metadata.get("generation", 1),
            created_at=optional_time(metadata.get("creationTimestamp")) or 0.0,
            namespaces=spec.namespaces,
            selector=encode(spec.namespace_selector) if spec.namespace_selector else None,
            entries=tuple(entries if entries and not entries[-1].models else [*entries, Entry()]),
            weight=spec.weight,
            terms=Terms(ttl, yield_when_idle, spec.defaults.park, max_ttl, spec.defaults.movable),
        )

    @classmethod
    def stand_in(cls, body: Json) -> "Team":
        """Takes the place of a team whose status cannot be read. It is not swept, so its limits admit nothing."""
        return cls.from_json({**body, "status": None})

    @cached_property
    def has_limit(self) -> bool:
        return any(entry.limit < math.inf for entry in self.entries)

    @cached_property
    def has_guarantee(self) -> bool:
        return any(entry.guaranteed for entry in self.entries)

    @cached_property
    def used(self) -> list[int]:
        """What it is charged under each entry."""
        return self.by_entry(part for cards in self.charges.values() for part in cards.items())

    @cached_property
    def headroom(self) -> Headroom:
        used = self.used if self.swept else [math.inf] * len(self.entries)
        left = (limit - taken if limit < math.inf else limit for limit, taken in zip(self.limits, used, strict=True))
        return Headroom(limit=CardBudget(self.entries, tuple(left)), untrackable=len(self.charges) >= MAX_TEAM_CHARGES)

    @property
    def limits(self) -> Sequence[float]:
        return [entry.limit for entry in self.entries]

    @property
    def holders_give_way(self) -> bool:
        return self.swept

    def measure(self, cost: Cost) -> Sequence[int]:
        return self.by_entry(cost.cards)

    def charge_for(self, cost: Cost) -> Charge:
        return dict(cost.cards)

    def size_of(self, charge: Charge) -> int:
        return int(sum(charge.values()))

    def by_entry(self, cards: Iterable[tuple[str, int]]) -> list[int]:
        return by_entry(self.entries, cards)


def _parse_entry(written: _EntrySpec) -> Entry:
    limit = math.inf if written.limit is None else round(written.limit * CARD)
    return Entry(written.models, round(written.guaranteed * CARD), limit)


class Namespace(Struct, frozen=True):
    """The part of a Namespace that a team's selector looks at."""

    name: str
    version: int
    labels: Mapping[str, str]

    @classmethod
    def from_json(cls, body: Json) -> "Namespace":
        metadata = body["metadata"]
        return cls(metadata["name"], int(metadata["resourceVersion"]), metadata.get("labels") or {})
