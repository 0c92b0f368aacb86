"""Predicts what the API server will say to an eviction, from the PodDisruptionBudgets."""

from collections.abc import Iterable

from gpulease.model.budgets import Budget
from gpulease.model.labels import selects
from gpulease.model.pod import Pod


def spent_by_evicting(pod: Pod, budgets: Iterable[Budget]) -> list[Budget] | None:
    """The budget that the eviction would spend, if any. None if the pod cannot be evicted at all."""
    if pod.leaving or pod.phase == "Pending":
        return []
    covering = [budget for budget in budgets if selects(budget.selector, pod.labels)]
    if len(covering) > 1:
        return None
    return [budget for budget in covering if pod.ready or not budget.spares_unready]
