"""Chooses a seat for one member after another, where seats are not simply free and each has its price.

The searches for victims and for room to keep differ only in what a seat costs.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from gpulease.model.gang import Member
from gpulease.model.grant import Grant
from gpulease.planner.answers import Steps
from gpulease.planner.neighbours import Neighbours
from gpulease.planner.seating import Seat

_ENOUGH_NODES = 100  # kube-scheduler's own preemption samples as many


class Option(NamedTuple):
    """One way to seat one member on one node."""

    cost: tuple[Any, ...]
    seat: Seat
    victims: tuple[Grant, ...] = ()


class Options:
    """Remembers each kind of member's options on each node, until something changes there."""

    def __init__(
        self,
        nodes: Sequence[str],
        find: Callable[[Member, str], Iterable[Option]],
        is_affordable: Callable[[Option], bool],
        neighbours: Neighbours | None,
        *,
        sample: bool = False,
    ) -> None:
        """With `sample`, a search stops once it has seen enough nodes that would do."""
        self.seats: list[Seat] = []
        self._nodes, self._find, self._is_affordable = nodes, find, is_affordable
        self._neighbours = neighbours and neighbours.copy()
        self._enough = _ENOUGH_NODES if sample else math.inf
        self._taken: dict[str, list[Seat]] = {}  # by node
        self._known: dict[str, dict[str, list[Option]]] = {}  # by node, then the member's kind

    def taken_on(self, node: str) -> list[Seat]:
        return self._taken.get(node, [])

    def take_cheapest(self, member: Member) -> Steps[Option | None]:
        """Of equal options it takes one on a node that other members already use."""
        found: list[Option] = []
        usable_nodes = 0
        for node in self._nodes:
            if member.kind not in (known := self._known.setdefault(node, {})):
                known[member.kind] = list(self._find(member, node))
                yield
            found += known[member.kind]
            if self._enough < math.inf and any(map(self._is_affordable, known[member.kind])):
                usable_nodes += 1
                if usable_nodes >= self._enough:
                    break
        for option in sorted(found, key=lambda option: (option.cost, option.seat.node not in self._taken)):
            seat = option.seat._replace(member=member)
            if (not self._neighbours or self._neighbours.allow(member, seat.node)) and self._is_affordable(option):
                self._take(seat)
                return option
        return None

    def forget_all(self) -> None:
        self._known.clear()

    def _take(self, seat: Seat) -> None:
        self.seats.append(seat)
        self._taken.setdefault(seat.node, []).append(seat)
        self._known.pop(seat.node, None)
        if self._neighbours:
            self._neighbours.add(seat.member, seat.node)
