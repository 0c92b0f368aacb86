"""The ways of stopping a pod. `Evictor` applies them."""

from gpulease.model.pod import Pod
from gpulease.model.reasons import Reason
from gpulease.settings import Settings
from gpulease_operator.decision import Action


class Evict(Action, frozen=True):
    """Ask the API server to evict a pod. A disruption budget may refuse."""

    pod: Pod
    reason: Reason

    grace: int


class DeletePod(Action, frozen=True):
    """Stop a pod in spite of its disruption budget. It still gets its grace period."""

    pod: Pod
    reason: Reason

    grace: int


class FailPod(Action, frozen=True):
    """Mark a Job's pod on a lost node as Failed, since the Job makes no other until then. Its memory stays booked."""

    pod: Pod
    reason: Reason


class ClearInterruption(Action, frozen=True):
    """Withdraw the condition that was put on a pod for an eviction, so that a failure of its own counts again."""

    pod: Pod


def grace_of(pod: Pod, settings: Settings) -> int:
    """Admission refuses a longer one, but a pod may be older than the limit, or have been deleted with any."""
    return min(pod.grace, int(settings.max_termination_grace))
