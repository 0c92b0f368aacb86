"""The part of a PriorityClass that gpulease needs. Only reservations need it: a pod carries its priority itself."""

from dataclasses import dataclass

from gpulease.model.names import Json


@dataclass(frozen=True, slots=True)
class PriorityClass:
    """A priority, whether it is the cluster's default, and whether it may preempt."""

    version: int
    value: int
    default: bool
    may_preempt: bool

    @classmethod
    def from_json(cls, body: Json) -> "PriorityClass":
        version, may_preempt = int(body["metadata"]["resourceVersion"]), body.get("preemptionPolicy") != "Never"
        return cls(version, body.get("value", 0), body.get("globalDefault", False), may_preempt)
