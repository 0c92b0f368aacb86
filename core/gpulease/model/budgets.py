"""The part of a PodDisruptionBudget that gpulease needs."""

from msgspec import Struct

from gpulease.model.names import Json


class Budget(Struct, frozen=True):
    """Which pods a PodDisruptionBudget covers, and how many of them may be evicted now."""

    namespace: str
    name: str
    version: int
    selector: Json | None
    allowed: int
    spares_unready: bool  # an unready pod can go without spending anything
    allows_none_ever: bool = False  # not even while all of its pods are healthy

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
            allows_none_ever=current and status.get("desiredHealthy", 0) >= status.get("expectedPods", 0) > 0,
        )

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"
