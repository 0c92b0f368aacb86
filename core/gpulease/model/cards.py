"""Counting in cards, as teams do: a share counts as its fraction of its card, under that card's model."""

import math
from collections.abc import Iterable, Sequence

from msgspec import Struct

from gpulease.model.request import names_model

# Cards are counted in millionths. A share is rounded down, so that those which fill a card are never more than one.
CARD = 1_000_000
Cards = tuple[tuple[str, int], ...]  # by model, in order


def as_cards(parts: Iterable[tuple[str, int, int]]) -> Cards:
    """Each part is a card's model, the MiB that are taken of it, and its size."""
    sums: dict[str, int] = {}
    for model, mib, card_mib in parts:
        sums[model] = sums.get(model, 0) + (mib * CARD // card_mib if card_mib else 0)
    return tuple(sorted(sums.items()))


def added(costs: Iterable[Cards]) -> Cards:
    return as_cards((model, amount, CARD) for cards in costs for model, amount in cards)


def format_cards(amount: float) -> str:
    return f"{amount / CARD:.2f}".rstrip("0").removesuffix(".")


class Entry(Struct, frozen=True):
    """A team's guarantee and limit for some models. Without `models`, it is for any."""

    models: tuple[str, ...] = ()
    guaranteed: int = 0
    limit: float = math.inf

    @property
    def title(self) -> str:
        return "/".join(self.models) or "other"


def entry_of(entries: Sequence[Entry], model: str) -> int:
    """A card counts under the first entry that matches it."""
    return next(number for number, entry in enumerate(entries) if not entry.models or names_model(entry.models, model))


def by_entry(entries: Sequence[Entry], cards: Iterable[tuple[str, int]]) -> list[int]:
    by_model, sums = dict[str, int](), [0] * len(entries)
    for model, amount in cards:
        by_model[model] = by_model.get(model, 0) + amount
    for model, amount in by_model.items():
        sums[entry_of(entries, model)] += amount
    return sums


class CardBudget(Struct, frozen=True):
    """What is left of a team's limit or of its guarantee, for each of its entries."""

    entries: tuple[Entry, ...]
    left: tuple[float, ...]

    def less(self, cards: Cards) -> "CardBudget":
        taken = by_entry(self.entries, cards)
        return CardBudget(self.entries, tuple(left - amount for left, amount in zip(self.left, taken, strict=True)))

    def least(self, other: "CardBudget") -> "CardBudget":
        return CardBudget(self.entries, tuple(map(min, self.left, other.left)))

    def at_least(self, cards: Cards) -> "CardBudget":
        return CardBudget(self.entries, tuple(map(max, self.left, by_entry(self.entries, cards))))

    def admits(self, cards: Cards) -> bool:
        needs = by_entry(self.entries, cards)
        return all(not need or need <= left for need, left in zip(needs, self.left, strict=True))

    def limit_admits(self, cards: Cards) -> bool:
        """Whether the team's limit would admit these if the team held nothing else."""
        return CardBudget(self.entries, tuple(entry.limit for entry in self.entries)).admits(cards)
