"""A request together with who makes it."""

from dataclasses import dataclass

from gpulease.model.ledger import Holder
from gpulease.model.request import Request


@dataclass(frozen=True, slots=True)
class Ask:
    holder: Holder
    request: Request
    priority: int = 0
    created_at: float = 0.0
    may_preempt: bool = True
    cpu_milli: int = 0
    reservation_id: str = ""  # the grant that the lease of `request.lease` holds, where that is known

    @property
    def turn(self) -> tuple[int, float]:
        """The queue's order: by priority, then age."""
        return -self.priority, self.created_at
