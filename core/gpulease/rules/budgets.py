"""PodDisruptionBudgets, as far as it takes to foresee what the API server will say to an eviction."""

from collections.abc import Iterable
from dataclasses import dataclass

from gpulease.rules.labels import selects
from gpulease.rules.names import Json
from gpulease.rules.pod import Pod


@dataclass(frozen=True, slots=True)
class Budget:
    namespace: str
    name: str
    version: int
    selector: Json | None
    allowed: int
    spares_unready: bool  # an unready pod can go without spending anything

    @classmethod
    def from_json(cls, body: Json) -> "Budget":
        metadata, spec, status = body["metadata"], body.get("spec") or {}, body.get("status") or {}
        current = status.get("observedGeneration", 0) >= metadata.get("generation", 0)
        satisfied = status.get("currentHealthy", 0) >= status.get("desiredHealthy", 0) > 0
        return cls(
            namespace=metadata["namespace"],
            name=metadata["name"],
            version=int(metadata["resourceVersion"]),
            selector=spec.get("selector"),
            allowed=status.get("disruptionsAllowed", 0) if current else 0,
            spares_unready=satisfied or spec.get("unhealthyPodEvictionPolicy") == "AlwaysAllow",
        )

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


def spent_by_evicting(pod: Pod, budgets: Iterable[Budget]) -> list[Budget] | None:
    """The budget that the eviction would spend, if any. None if the pod cannot be evicted at all."""
    if pod.leaving or pod.phase == "Pending":
        return []
    covering = [budget for budget in budgets if selects(budget.selector, pod.labels)]
    if len(covering) > 1:
        return None
    return [budget for budget in covering if pod.ready or not budget.spares_unready]
