"""The four answers that the planner can give."""

from collections.abc import Generator, Mapping
from typing import TypeVar

from msgspec import Struct

from gpulease.model.ask import Ask
from gpulease.model.grant import Grant
from gpulease.model.reasons import Reason
from gpulease.planner.seating import Seating

T = TypeVar("T")
# A long search pauses after each node, so that a service can answer other calls meanwhile.
Steps = Generator[None, None, T]


class Fits(Struct, frozen=True):
    """Each member has a seat. `ask` has the rank at which it was given them."""

    ask: Ask
    seats: Seating


class FitsAfter(Struct, frozen=True):
    """It fits once others have given way. A victim is parked if `Grant.parks` says so, and is otherwise evicted.

    It has no victims where the room is already on its way back, from pods that are leaving or that overuse.
    """

    ask: Ask
    seats: Seating
    victims: Mapping[str, tuple[Grant, ...]]  # by node
    short_of_resources: frozenset[str] = frozenset()  # the nodes on which the victims must free CPU or RAM too
    in_account: bool = False  # the victims make room in its accounts, and need not be on the node of its seat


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
