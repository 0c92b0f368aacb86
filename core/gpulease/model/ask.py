"""A request together with who makes it."""

from msgspec import Struct

from gpulease.model.gang import Member
from gpulease.model.ledger import Grant, Holder, Parking, Shares
from gpulease.model.request import Request


class Ask(Struct, frozen=True):
    """What the rules schedule, for a pod or a reservation: a `Request`, its holder, and its place in the queue."""

    holder: Holder
    request: Request
    priority: int = 0
    created_at: float = 0.0
    may_preempt: bool = True
    cpu_milli: int = 0
    after_yield: bool = False  # it replaces a pod that has yielded, and does not count as demand yet
    reservation_id: str = ""  # the grant that the lease of `request.lease` holds, where that is known
    wants_library: str = ""  # for what: FOR_CAP or FOR_IDLENESS
    sandboxed: bool = False  # it is a pod under gVisor or Kata

    grows: bool = False  # it is for more memory under a grant that is charged already
    wakes: bool = False  # that grant is parked, and wants its room back
    replaces: str = ""  # the orphaned grant that a reservation takes over, with the pods inside it
    members: tuple[Member, ...] = ()  # of a gang, whose own `request` is then empty
    avoid: tuple[str, ...] = ()  # the nodes that a gang takes only if it must
    # Its rank among teams, which changes with what they hold. `Standings` works it out when it is needed.
    guaranteed: bool = False
    borrowing: float = 0.0  # what its team borrows, for its weight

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
            parking=Parking() if self.request.park else None,
            sandboxed=self.sandboxed,
        )
