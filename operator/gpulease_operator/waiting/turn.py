"""What the scheduler has just answered a reservation, a gang, a growth or a wake."""

import math

from msgspec import Struct

from gpulease.model.ask import Ask
from gpulease.model.reasons import Reason
from gpulease.planner.seating import Seating
from gpulease_operator.waiting.choice import Choice

_HEAD_START_RETRY = 0.2
_QUEUE_FULL_RETRY = 60.0
# No watch wakes a gang when a pod that its affinity or its spread depends on has come, or a volume has been bound.
_UNSCHEDULABLE_RETRY = 30.0


class Turn(Struct, frozen=True):
    """It has either seats or a refusal. With neither, the request must wait a moment and ask again."""

    ask: Ask
    seats: Seating = ()
    refusal: Reason | None = None
    choice: Choice = Choice()

    @property
    def is_put_off(self) -> bool:
        return not self.seats and self.refusal is None

    def retry_at(self, now: float) -> float:
        """When to ask again. The scheduler itself wakes a request that it has queued."""
        if self.is_put_off:
            return now + _HEAD_START_RETRY
        pauses = {Reason.TOO_MANY_WAITERS: _QUEUE_FULL_RETRY, Reason.UNSCHEDULABLE: _UNSCHEDULABLE_RETRY}
        return min(self.choice.requeue_at, now + pauses[self.refusal] if self.refusal in pauses else math.inf)
