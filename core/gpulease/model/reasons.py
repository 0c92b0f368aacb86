"""Why a request waits and why a lease ends.

The extender's failure texts are constant, because kube-scheduler retries a pod at once when its text changes.
"""

from enum import StrEnum
from typing import TYPE_CHECKING, Literal


class Reason(StrEnum):
    """The one word in a lease's `status.reason`. Released ones never change."""

    # Waiting: this can pass by itself.
    SCHEDULING = "Scheduling"
    WAITING_FOR_MEMORY = "WaitingForMemory"
    WAITING_FOR_COMPUTE = "WaitingForCompute"
    WAITING_FOR_QUOTA = "WaitingForQuota"
    WAITING_FOR_TEAM_LIMIT = "WaitingForTeamLimit"
    WAITING_FOR_PREEMPTION = "WaitingForPreemption"
    WAITING_FOR_RESERVATION = "WaitingForReservation"
    WAITING_FOR_MEMBERS = "WaitingForMembers"
    WAITING_FOR_GANG = "WaitingForGang"
    TOO_MANY_GRANTS = "TooManyGrants"
    TOO_MANY_CHARGES = "TooManyCharges"
    TOO_MANY_WAITERS = "TooManyWaiters"
    GPUS_UNAVAILABLE = "GPUsUnavailable"
    UNSCHEDULABLE = "Unschedulable"
    # Hopeless until somebody changes the request or the cluster.
    EXCEEDS_QUOTA = "ExceedsQuota"
    EXCEEDS_TEAM_LIMIT = "ExceedsTeamLimit"
    EXCEEDS_RESERVATION = "ExceedsReservation"
    MISSING_MEMBERS = "MissingMembers"
    NEVER_FITS = "NeverFits"
    NO_MATCHING_GPU = "NoMatchingGPU"
    NOT_OFFERED = "NotOffered"
    NO_GPUS = "NoGPUs"
    INVALID_REQUEST = "InvalidRequest"
    # Holding.
    GRANTED = "Granted"
    # Parked. A lease in that phase can also say whom it gave way to, or wait as a new one does.
    PARKED_BY_HAND = "ParkedByHand"
    WAKING = "Waking"
    # Ending.
    EXPIRED = "Expired"
    PREEMPTED = "Preempted"
    YIELDED = "Yielded"
    RECLAIMED = "Reclaimed"
    MOVED = "Moved"
    DRAINED = "Drained"
    NODE_LOST = "NodeLost"
    GPU_FAILED = "GPUFailed"
    OVER_BUDGET = "OverBudget"
    GRANT_LOST = "GrantLost"
    WAKE_FAILED = "WakeFailed"
    WAKE_DEADLINE = "WakeDeadline"
    START_DEADLINE = "StartDeadline"
    RELEASED = "Released"
    POD_SUCCEEDED = "PodSucceeded"
    POD_FAILED = "PodFailed"
    POD_DELETED = "PodDeleted"


# A stored field of this type has a reason or is empty. Any other value makes its object unreadable.
if TYPE_CHECKING:
    StoredReason = str
else:
    StoredReason = Literal[("", *(reason.value for reason in Reason))]

TEXT_PREFIX = "gpulease: "

# Nearest to success first: where nodes differ, the earliest of their reasons is the request's.
REFUSALS = {
    Reason.TOO_MANY_WAITERS: "too many pods wait for GPUs, so this one is retried only every few minutes",
    Reason.INVALID_REQUEST: "the pod has no valid GPU request",
    Reason.TOO_MANY_CHARGES: "the namespace's GPUQuota tracks as many leases as it can",
    Reason.WAITING_FOR_QUOTA: "waiting for room in the namespace's GPUQuota",
    Reason.WAITING_FOR_TEAM_LIMIT: "waiting for room under the limit of the namespace's GPUTeam",
    Reason.TOO_MANY_GRANTS: "the node holds as many grants as it can",
    Reason.WAITING_FOR_COMPUTE: "waiting for free GPU compute",
    Reason.WAITING_FOR_MEMORY: "waiting for free GPU memory",
    Reason.GPUS_UNAVAILABLE: "the GPUs that would fit are cordoned, unhealthy or offline",
    Reason.EXCEEDS_QUOTA: "the request is larger than the namespace's GPUQuota",
    Reason.EXCEEDS_TEAM_LIMIT: "the request is larger than the limit of the namespace's GPUTeam",
    Reason.EXCEEDS_RESERVATION: "the request can never fit in its reservation",
    Reason.NOT_OFFERED: "the pod asks for the cap or for parking, which the GPUs that would fit do not offer",
    Reason.WAITING_FOR_RESERVATION: "the reservation is not active on a node that the pod can use",
    Reason.NEVER_FITS: "the request can never fit, as the GPUs are too small or too few",
    Reason.NO_MATCHING_GPU: "no GPU is of a kind that the request can use",
    Reason.NO_GPUS: "the node has published no GPUs",
}
_RANK = {reason: rank for rank, reason in enumerate(REFUSALS)}

HOPELESS = frozenset(
    {
        Reason.EXCEEDS_QUOTA,
        Reason.EXCEEDS_TEAM_LIMIT,
        Reason.EXCEEDS_RESERVATION,
        Reason.MISSING_MEMBERS,
        Reason.NEVER_FITS,
        Reason.NO_MATCHING_GPU,
        Reason.NOT_OFFERED,
        Reason.NO_GPUS,
        Reason.INVALID_REQUEST,
    }
)
# Why a holder gives way to a request.
DISPLACED = (Reason.PREEMPTED, Reason.YIELDED, Reason.RECLAIMED)
# Why a pod is parked. A Parked lease with any other reason wants to wake.
PARKED_FOR = (*DISPLACED, Reason.PARKED_BY_HAND)

# The only revocations that count as a failure of the pod, as against a Job's backoffLimit.
OWN_FAULT = (Reason.EXPIRED, Reason.OVER_BUDGET)
# Endings that are the pod's own doing, and no revocation by gpulease.
ENDED_BY_POD = (Reason.POD_DELETED, Reason.POD_SUCCEEDED, Reason.POD_FAILED)


class Refused(Exception):
    """A ledger or a quota has no room for the request."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(failure_text(reason))
        self.reason = reason


def failure_text(reason: Reason) -> str:
    return TEXT_PREFIX + REFUSALS[reason]


def nearest(reasons: set[Reason]) -> Reason:
    return min(reasons, key=_RANK.__getitem__, default=Reason.NO_GPUS)


def sentence(reason: Reason) -> str:
    text = REFUSALS[reason]
    return f"{text[0].upper()}{text[1:]}."
