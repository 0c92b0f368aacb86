"""The four answers that the planner can give."""

from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gpulease.model.ask import Ask
from gpulease.model.grant import Grant
from gpulease.model.move import Move
from gpulease.model.reasons import Reason
from gpulease.model.shares import Holder
from gpulease.planner.seating import Seat, Seating

T = TypeVar("T")
# A long search pauses after each node, so that a service can answer other calls meanwhile.
Steps = Generator[None, None, T]


class Fits(Struct, frozen=True):
    """Each member has a seat. `ask` has the rank at which it was given them."""

    ask: Ask
    seats: Seating


class Relocation(NamedTuple):
    """The seat of a moved pod's replacement. `ask.move` names that pod."""

    ask: Ask
    seat: Seat

    def as_move(self, move_id: str, waiter: Holder | None, now: float) -> Move:
        assert self.ask.move is not None
        return replace(self.ask.move, id=move_id, devices=self.seat.devices, created_at=now, waiter=waiter)


class FitsAfter(Struct, frozen=True):
    """It fits once others have given way. A victim that is not in `moves` is parked if it can be, or else evicted.

    It has no victims where the room is already on its way back, from pods that are leaving or that overuse. It has
    no seats where a wake is served by moving its own pod.
    """

    ask: Ask
    seats: Seating
    victims: Mapping[str, tuple[Grant, ...]]  # by node
    short_of_resources: frozenset[str] = frozenset()  # the nodes on which the victims must free CPU or RAM too
    in_account: bool = False  # the victims make room in its accounts, and need not be on the node of its seat
    moves: Sequence[Relocation] = ()

    @property
    def moved(self) -> set[str]:
        """The ids of the grants that are moved."""
        return {relocation.ask.inherited_charge for relocation in self.moves}


class Waits(Struct, frozen=True):
    """It can fit once the cluster has changed by itself."""

    reason: Reason
    by_node: Mapping[str, Reason] = {}
    keep: Fits | None = None  # the room to keep for it as that comes free, if it starves


class NeverFits(Struct, frozen=True):
    """It fits only if somebody changes the request, its accounts or the nodes."""

    reason: Reason
    by_node: Mapping[str, Reason] = {}


Answer = Fits | FitsAfter | Waits | NeverFits
