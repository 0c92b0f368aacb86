"""The one lifecycle of a lease. A pod, a reservation and a gang differ only in what they do in each phase.

    Pending ──► Active ──► Revoking ──► Ended
       ▲          ▲  (or Parked)  │
       │          └───────────────┤ its cause has passed
       └──────────────────────────┘ its room is back, and it queues again

Whatever the cause, an end has the same steps: record why, have the holder let go, and wait until the room is back.
"""

from abc import ABC, abstractmethod

from msgspec.structs import replace

from gpulease.model import lease_status
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import LeaseStatus, Phase
from gpulease.model.lease_status import EVICTION_BLOCKED
from gpulease.model.reasons import Reason
from gpulease.settings import Settings
from gpulease_operator.decision import Decision
from gpulease_operator.eviction.causes import Cause
from gpulease_operator.leases.actions import DeleteLease


class Lifecycle(ABC):
    """Decides on one lease, from facts that have been read already. It has no I/O and no clock."""

    def __init__(self, lease: Lease, settings: Settings, now: float) -> None:
        self.lease, self.settings, self.now = lease, settings, now

    def decide(self) -> Decision:
        if self.lease.phase is Phase.ENDED:
            return self.ended(self.lease.status)
        if not self.is_committed:
            return self._ending(withdrawal) if (withdrawal := self.withdrawal()) else self.waiting()
        if (cause := self.cause()) is None:
            return self.holding()
        if not self.is_room_back(cause):
            return self.stopping(cause)
        again = self.queued_again(cause)
        return replace(Decision(again) if again else self._ending(cause), needs_live_read=self.holds_room_itself)

    @property
    def is_committed(self) -> bool:
        return self.lease.has_grant

    @property
    def holds_room_itself(self) -> bool:
        """Whether its last status gives a grant up. A pod's lease only records what the pod's node has done."""
        return self.lease.is_reservation

    @abstractmethod
    def withdrawal(self) -> Cause | None:
        """Why a lease that was never granted ends."""

    @abstractmethod
    def waiting(self) -> Decision:
        """Says why it waits, or grants it."""

    @abstractmethod
    def cause(self) -> Cause | None:
        """Why a lease that was granted must end now."""

    @abstractmethod
    def holding(self) -> Decision:
        """Keeps its status current. That also reprieves one that was Revoking."""

    @abstractmethod
    def stopping(self, cause: Cause) -> Decision:
        """Records the cause, and takes the next step that makes the holder let go."""

    @abstractmethod
    def is_room_back(self, cause: Cause) -> bool: ...

    def queued_again(self, cause: Cause) -> LeaseStatus | None:
        """Its Pending status, if it does not end now that its room is back."""
        return None

    def ended(self, status: LeaseStatus) -> Decision:
        """A lease that gpulease has made is kept for a while, for whoever asks what happened."""
        delete_at = (status.ended_at or self.now) + self.settings.lease_retention
        if self.now >= delete_at and self.lease.is_stored:
            return Decision(status, (DeleteLease(),))
        return Decision(status, requeue_at=delete_at)

    @property
    def recorded_cause(self) -> Cause | None:
        lease = self.lease
        return Cause(Reason(lease.reason), lease.status.message) if lease.phase is Phase.REVOKING else None

    def revoking(self, held: LeaseStatus, cause: Cause, since: float | None = None) -> LeaseStatus:
        return lease_status.revoking_status(self.lease, held, cause.reason, cause.message, self.now, since)

    def blocked_by(self, status: LeaseStatus, obstacle: str) -> LeaseStatus:
        return lease_status.with_warning(self.lease, status, EVICTION_BLOCKED, obstacle, self.now)

    def _ending(self, cause: Cause) -> Decision:
        return self.ended(lease_status.ended_status(self.lease, cause.reason, cause.message, self.now))
