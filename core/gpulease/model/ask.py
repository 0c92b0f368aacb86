"""What the planner is asked for. Pods, reservations, gangs, growths and wakes all come to it in this one form."""

from enum import Enum, auto
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpulease.model.gang import Member
from gpulease.model.grant import Grant, Parking
from gpulease.model.move import Move
from gpulease.model.request import Request
from gpulease.model.shares import Holder, Shares

_NO_REQUEST = Request()


class Purpose(Enum):
    START = auto()  # a pod or a reservation wants its grant
    START_GANG = auto()  # all members want theirs at once
    GROW = auto()  # a grant wants more memory on its own cards
    WAKE = auto()  # a parked grant wants its room back on its own cards


class Right(NamedTuple):
    """A parked pod's right of return, as it binds one request: its room must be left beside some other grants."""

    holder: Holder
    shares: Shares  # its own, and those of the pods that park and would not give way to it
    beside: frozenset[str]  # the ids of the other grants that would not give way to it


class Ask(Struct, frozen=True):
    """A list of members, each with its request, and their place in the queue. All but a gang have one member."""

    holder: Holder
    members: tuple[Member, ...]
    priority: int = 0
    created_at: float = 0.0
    may_preempt: bool = True
    purpose: Purpose = Purpose.START
    cpu_milli: int = 0
    after_yield: bool = False  # it replaces a pod that has yielded, and does not count as demand yet
    reservation_id: str = ""  # the grant that the lease of `request.lease` holds, where that is known
    wants_library: str = ""  # for what: FOR_CAP or FOR_IDLENESS
    sandboxed: bool = False  # it is a pod under gVisor or Kata
    replaces: str = ""  # the orphaned grant that a reservation takes over, with the pods inside it
    avoid: tuple[str, ...] = ()  # the nodes that a gang takes only if it must
    holds_a_call: bool = False  # it is a growth for which an allocation waits
    counted_by_kueue: bool = False
    lineage: str = ""  # for a movable pod, what it has in common with its replacement
    move: Move | None = None  # the one whose replacement it is; `Moves.claimed_by` fills it in
    controller: str = ""  # the UID, for a pod that parks
    # These two concern one node, and `Rooms.as_on` fills them in.
    rights: tuple[Right, ...] = ()
    sibling_cards: tuple[str, ...] = ()  # a card's UUID for each other pod of its controller that is on it
    # Its rank among teams changes with what they hold, so `Standings` works these out when they are needed.
    guaranteed: bool = False
    borrowing: float = 0.0  # what its team borrows, for its weight

    @classmethod
    def of(cls, holder: Holder, request: Request, *rank: Any, **fields: Any) -> "Ask":
        """An ask with one member, which accepts any node."""
        return cls(holder, (Member(holder, request),), *rank, **fields)

    @property
    def is_gang(self) -> bool:
        return self.purpose is Purpose.START_GANG

    @property
    def wakes(self) -> bool:
        return self.purpose is Purpose.WAKE

    @property
    def grows(self) -> bool:
        """Whether it is for more under a grant that exists, as a wake is too."""
        return self.purpose in (Purpose.GROW, Purpose.WAKE)

    @property
    def request(self) -> Request:
        """The request of its only member. For a gang it is empty."""
        return _NO_REQUEST if self.is_gang else self.members[0].request or _NO_REQUEST

    @property
    def inherited_charge(self) -> str:
        """The id of the grant whose charge counts as its own: one that it takes over, or whose pod it replaces."""
        return self.move.grant_id if self.move else self.replaces

    def with_request(self, request: Request) -> "Ask":
        """An ask of the same rank for this request alone."""
        purpose = Purpose.START if self.is_gang else self.purpose
        return replace(self, members=(replace(self.members[0], request=request),), purpose=purpose)

    def grant(self, grant_id: str, devices: Shares, granted_at: float, reservation: str = "") -> Grant:
        """The one place where a request's terms become a grant's, whether the grant is new or is being adopted."""
        return Grant(
            id=grant_id,
            holder=self.holder,
            devices=devices,
            granted_at=granted_at,
            priority=self.priority,
            reservation=reservation,
            expires_at=granted_at + self.request.ttl if self.request.ttl else None,
            yield_after=self.request.yield_when_idle,
            parking=Parking(may_preempt=self.may_preempt) if self.request.park else None,
            sandboxed=self.sandboxed,
            succeeds=self.move.grant_id if self.move else "",
            moved_at=self.move.begun_at if self.move else None,
            admitted_mib=(self.request.memory_mib or 0) if self.counted_by_kueue else 0,
        )
