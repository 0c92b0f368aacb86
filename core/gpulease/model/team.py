"""A GPUTeam: some namespaces, and for each model the cards that they are guaranteed and may have at most."""

import math
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from gpulease.model.compatibility import check_requires, to_stored, unknown_fields
from gpulease.model.ledger import Card, Ledger, Share
from gpulease.model.names import API_VERSION, Json
from gpulease.model.quantities import parse_duration
from gpulease.model.request import names_model
from gpulease.model.times import optional_time

# Cards are counted in millionths. A share is rounded down, so that those which fill a card are never more than one.
CARD = 1_000_000
Cards = tuple[tuple[str, int], ...]  # by model, in order

# What the operator reports, for people to read.
REPORT_FIELDS = frozenset({"namespaces", "gpus", "guaranteed", "used", "borrowed", "waiting", "conditions"})
_STATUS_FIELDS = REPORT_FIELDS | {"charges", "swept", "amendmentId"}


def as_cards(parts: Iterable[tuple[str, int, int]]) -> Cards:
    """Each part is a card's model, the MiB that are taken of it, and its size."""
    sums: dict[str, int] = {}
    for model, mib, card_mib in parts:
        sums[model] = sums.get(model, 0) + (mib * CARD // card_mib if card_mib else 0)
    return tuple(sorted(sums.items()))


def cards_of(ledger: Ledger, shares: Iterable[Share]) -> Cards:
    on: Iterable[tuple[Card | None, Share]] = ((ledger.card(share.uuid), share) for share in shares)
    return as_cards((card.model, share.memory_mib, card.whole_mib) for card, share in on if card)


def added(costs: Iterable[Cards]) -> Cards:
    return as_cards((model, amount, CARD) for cards in costs for model, amount in cards)


def format_cards(amount: float) -> str:
    return f"{amount / CARD:.2f}".rstrip("0").removesuffix(".")


class Entry(Struct, frozen=True):
    """The terms for some models. Without `models`, for any."""

    models: tuple[str, ...] = ()
    guaranteed: int = 0
    limit: float = math.inf

    @property
    def title(self) -> str:
        return "/".join(self.models) or "other"


class Terms(Struct, frozen=True):
    """What admission applies to the team's requests. Times are seconds."""

    ttl: int | None = None
    yield_when_idle: int | None = None
    park: bool = False
    max_ttl: int | None = None


class Team(Struct, frozen=True, dict=True):
    """One version of a GPUTeam. Like a quota it keeps charges by grant id, but only while it has a limit."""

    name: str
    uid: str = ""
    version: int = 0
    generation: int = 0
    created_at: float = 0.0
    namespaces: tuple[str, ...] = ()
    selector: Json | None = None
    entries: tuple[Entry, ...] = (Entry(),)  # the last is for any model
    weight: float = 1
    terms: Terms = Terms()
    charges: Mapping[str, Cards] = {}
    swept: bool = False  # until then, the charges do not cover the grants that were there first
    amendment_id: str = ""  # the last one that was charged
    report: Json = {}
    unknown: Json | None = None

    @classmethod
    def from_json(cls, body: Json) -> "Team":
        status = body.get("status") or {}
        check_requires(status)
        return replace(
            cls._from_spec(body),
            charges={key: tuple(sorted(cards.items())) for key, cards in (status.get("charges") or {}).items()},
            swept=status.get("swept", False),
            amendment_id=status.get("amendmentId", ""),
            report={key: value for key, value in status.items() if key in REPORT_FIELDS},
            unknown=unknown_fields(status, _STATUS_FIELDS),
        )

    @classmethod
    def stand_in(cls, body: Json) -> "Team":
        """For one whose status cannot be read. It is not swept, so its limits admit nothing."""
        return cls._from_spec(body)

    @classmethod
    def _from_spec(cls, body: Json) -> "Team":
        metadata, spec = body["metadata"], body.get("spec") or {}
        entries = [_entry(each) for each in spec.get("gpus") or ()]
        defaults = spec.get("defaults") or {}
        written = defaults.get("ttl"), defaults.get("yieldWhenIdle"), spec.get("maxTtl")
        ttl, idle, most = (parse_duration(text) if text else None for text in written)
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            version=int(metadata["resourceVersion"]),
            generation=metadata.get("generation", 1),
            created_at=optional_time(metadata.get("creationTimestamp")) or 0.0,
            namespaces=tuple(spec.get("namespaces") or ()),
            selector=spec.get("namespaceSelector"),
            entries=tuple(entries if entries and not entries[-1].models else [*entries, Entry()]),
            weight=spec.get("weight", 1),
            terms=Terms(ttl, idle, defaults.get("park", False), most),
        )

    def to_json(self) -> Json:
        """The body of a status write, conditional on the version that was read."""
        status = to_stored(
            self.unknown,
            **self.report,
            charges={key: dict(cards) for key, cards in self.charges.items()} or None,
            swept=self.swept or None,
            amendmentId=self.amendment_id or None,
        )
        metadata = {"name": self.name, "uid": self.uid, "resourceVersion": str(self.version)}
        return {"apiVersion": API_VERSION, "kind": "GPUTeam", "metadata": metadata, "status": status}

    @cached_property
    def has_limit(self) -> bool:
        return any(entry.limit < math.inf for entry in self.entries)

    @cached_property
    def has_guarantee(self) -> bool:
        return any(entry.guaranteed for entry in self.entries)

    @cached_property
    def charged(self) -> list[int]:
        return self.by_entry(each for cards in self.charges.values() for each in cards)

    def entry_of(self, model: str) -> int:
        """A card counts under the first entry that matches it."""
        return next(at for at, each in enumerate(self.entries) if not each.models or names_model(each.models, model))

    def by_entry(self, cards: Iterable[tuple[str, int]]) -> list[int]:
        by_model, sums = dict[str, int](), [0] * len(self.entries)
        for model, amount in cards:
            by_model[model] = by_model.get(model, 0) + amount
        for model, amount in by_model.items():
            sums[self.entry_of(model)] += amount
        return sums

    def refunded(self, grant_ids: Collection[str]) -> "Team":
        if not any(grant_id in self.charges for grant_id in grant_ids):
            return self
        return replace(self, charges={key: cards for key, cards in self.charges.items() if key not in grant_ids})


def _entry(written: Json) -> Entry:
    limit = round(written["limit"] * CARD) if "limit" in written else math.inf
    return Entry(tuple(written.get("models") or ()), round(written.get("guaranteed", 0) * CARD), limit)


class Namespace(Struct, frozen=True):
    """What a team's selector looks at."""

    name: str
    version: int
    labels: Mapping[str, str]

    @classmethod
    def from_json(cls, body: Json) -> "Namespace":
        metadata = body["metadata"]
        return cls(metadata["name"], int(metadata["resourceVersion"]), metadata.get("labels") or {})
