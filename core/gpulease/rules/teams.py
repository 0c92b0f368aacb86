"""Which team a namespace is in, and which of a team's grants are guaranteed."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from gpulease.model.cards import CardBudget, Cards, added
from gpulease.model.labels import selects
from gpulease.model.team import Team


class Holding(NamedTuple):
    """A grant, or room that a request is expected to take, as a team counts it. These sort by priority and then age."""

    rank: int  # the priority, negated
    since: float
    id: str
    uid: str  # the holder's
    node: str
    cards: Cards
    gang: bool = False  # it is one part of a gang's
    preempts: bool = False  # it is room that is being made by priority, beyond the guarantee
    grows: bool = False  # it is room for a growth or a wake, so its holder has a grant and still waits
    borrows: bool = False  # it is kept beyond the guarantee, and takes none of that

    @property
    def key(self) -> str:
        return self.uid if self.gang else self.id


def claimants(namespace: str, labels: Mapping[str, str] | None, teams: Iterable[Team]) -> list[Team]:
    """The oldest first, and that one has it. `labels` is None for a namespace that is not known."""
    found = (t for t in teams if namespace in t.namespaces or (labels is not None and selects(t.selector, labels)))
    return sorted(found, key=lambda team: (team.created_at, team.name))


def alone(namespace: str) -> Team:
    """Once a GPUTeam exists, a namespace in none is a team with no guarantee. No GPUTeam can have this name."""
    return Team(f"namespace/{namespace}", namespaces=(namespace,))


class Position(Struct, frozen=True, dict=True):
    """One team's grants, set against its guarantee."""

    team: Team
    held: Sequence[Holding]

    @cached_property
    def guaranteed(self) -> dict[str, Holding]:
        """The holdings that are guaranteed, by grant id.

        Taken by priority and then age, they are those that fit whole.
        """
        held = sorted(self.held) if self.team.has_guarantee else []
        fitting = {holding.key for holding in self._fitting(self._whole_guarantee, _gangs_whole(held))[1]}
        return {holding.id: holding for holding in held if holding.key in fitting}

    @cached_property
    def borrowed(self) -> list[Holding]:
        """A parked grant takes nothing, and so borrows nothing."""
        return [
            holding for holding in self.held if holding.id not in self.guaranteed and any(n for _, n in holding.cards)
        ]

    @cached_property
    def holder_uids(self) -> frozenset[str]:
        return frozenset(holding.uid for holding in self.held)

    @cached_property
    def used(self) -> list[int]:
        return self.by_entry(self.held)

    def by_entry(self, holdings: Iterable[Holding]) -> list[int]:
        return self.team.by_entry(part for holding in holdings for part in holding.cards)

    def spare(self, priority: int, expected: Sequence[Holding]) -> CardBudget:
        """What a new request of this priority can have and be guaranteed. Lower priorities would then borrow.

        Nothing, while a higher priority of the team preempts: its victim's replacement would take the room back.
        """
        if any(holding.preempts and holding.rank < -priority for holding in expected):
            return CardBudget(self.team.entries, (0,) * len(self.team.entries))
        left = self._whole_guarantee.less(
            _joined(holding for holding in self.guaranteed.values() if holding.rank <= -priority)
        )
        return self._fitting(
            left, _gangs_whole(sorted(kept for kept in expected if kept.rank <= -priority and not kept.borrows))
        )[0]

    def borrowing(self, expected: Iterable[Holding]) -> float:
        """What it has beyond its guarantee, for its weight."""
        amounts = zip(self.team.entries, self.used, self.by_entry(expected), strict=True)
        return sum(max(used + more - entry.guaranteed, 0) for entry, used, more in amounts) / self.team.weight

    def _fitting(self, budget: CardBudget, in_order: Iterable[Holding]) -> tuple[CardBudget, list[Holding]]:
        """What is then left, and those that fit. A team's many grants come in few sizes, so each is worked out once."""
        left, found = budget.left, []
        amounts: dict[Cards, list[int]] = {}
        for holding in in_order:
            if holding.cards not in amounts:
                amounts[holding.cards] = self.team.by_entry(holding.cards)
            if all(map(operator.le, amounts[holding.cards], left)):
                left = tuple(map(operator.sub, left, amounts[holding.cards]))
                found.append(holding)
        return CardBudget(self.team.entries, left), found

    @property
    def _whole_guarantee(self) -> CardBudget:
        return CardBudget(self.team.entries, tuple(entry.guaranteed for entry in self.team.entries))


def _gangs_whole(in_order: list[Holding]) -> Iterable[Holding]:
    whole: dict[str, Holding] = {}
    for holding in in_order:
        if (first := whole.setdefault(holding.key, holding)) is not holding:
            whole[holding.key] = first._replace(cards=added([first.cards, holding.cards]))
    return whole.values()


def _joined(holdings: Iterable[Holding]) -> Cards:
    return tuple(part for holding in holdings for part in holding.cards)
