"""A holder that has its grant and still waits for room: to wake, or to grow. The CLI and the metrics share this."""

from typing import Literal, NamedTuple

from gpulease.model.grant import Grant
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.lease_status import RESIZING
from gpulease.model.reasons import PARKED_FOR, REFUSALS, Reason

_WAITING = frozenset({*REFUSALS, Reason.WAITING_FOR_PREEMPTION})


class Stall(NamedTuple):
    """What it waits for, since when, and why."""

    purpose: Literal["wake", "grow"]
    since: float
    reason: str
    message: str


def stall_of(lease: Lease, grant: Grant | None) -> Stall | None:
    """Only the grant shows an allocation that waits, since that is over too soon for the lease to record it."""
    status = lease.status
    if lease.phase is Phase.PARKED and lease.reason not in PARKED_FOR:
        return Stall("wake", status.wake_at or status.parked_at or lease.created_at, lease.reason, status.message)
    if lease.phase is not Phase.ACTIVE:
        return None
    if grant and grant.holds_a_call and grant.elastic and (since := grant.elastic.held_since):
        return Stall("grow", since, Reason.WAITING_FOR_MEMORY, "An allocation waits for room that is on its way.")
    resizing = status.condition(RESIZING)
    if resizing and resizing.is_true and resizing.reason in _WAITING:
        return Stall("grow", lease.spec.resize_time or lease.created_at, resizing.reason, resizing.message)
    return None
