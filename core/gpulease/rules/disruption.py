"""What PodDisruptionBudgets allow. This is the one rule, whether a pod is to be evicted or parked, and whatever for.

A parked pod stays Ready, so Kubernetes counts it as available. One that is `stalled` has work that it cannot do, or is
held, and so counts as down here.
"""

from collections.abc import Collection, Iterable

from gpulease.model.budgets import Budget
from gpulease.model.labels import selects
from gpulease.model.pod import Pod


def spent_by_evicting(pod: Pod, budgets: Iterable[Budget]) -> list[Budget] | None:
    """The budget that the eviction would spend, if any. None if the pod cannot be evicted at all."""
    if pod.leaving or pod.phase == "Pending":
        return []
    covering = [
        budget for budget in budgets if budget.namespace == pod.namespace and selects(budget.selector, pod.labels)
    ]
    if len(covering) > 1:
        return None
    return [budget for budget in covering if pod.ready or not budget.spares_unready]


def allowance(budget: Budget, stalled: Iterable[Pod]) -> int:
    """How many more of its pods may stop."""
    return budget.allowed - sum(pod.ready and bool(spent_by_evicting(pod, [budget])) for pod in stalled)


def objection(pod: Pod, budgets: Iterable[Budget], stalled: Collection[Pod], before: Collection[Pod] = ()) -> str:
    """Why this pod may not stop once those `before` it have, or nothing. To stop a stalled one takes no more down."""
    if (spent := spent_by_evicting(pod, budgets)) is None:
        return "Several PodDisruptionBudgets cover it."
    gone = {other.uid for other in before}
    is_down = any(other.uid == pod.uid for other in stalled)
    for budget in spent:
        earlier = sum(bool(spent_by_evicting(other, [budget])) for other in before)
        if budget.allowed <= earlier:
            return f"PodDisruptionBudget {budget.name} allows no more."
        if not is_down and allowance(budget, (other for other in stalled if other.uid not in gone)) <= earlier:
            return f"PodDisruptionBudget {budget.name} allows no more, counting its pods that are parked."
    return ""
