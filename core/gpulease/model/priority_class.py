"""The part of a PriorityClass that gpulease needs. Only reservations need it: a pod carries its priority itself."""

from msgspec import Struct

from gpulease.model.labels import selects
from gpulease.model.names import SLOT_RESOURCE, Json

_NEEDED_BY_A_POD = (
    "pods",
    "count/pods",
    f"requests.{SLOT_RESOURCE}",
    *(side + resource for side in ("", "requests.", "limits.") for resource in ("cpu", "memory")),
)


class PriorityClass(Struct, frozen=True):
    """A priority, whether it is the cluster's default, and whether it may preempt."""

    version: int
    value: int
    default: bool
    may_preempt: bool

    @classmethod
    def from_json(cls, body: Json) -> "PriorityClass":
        version, may_preempt = int(body["metadata"]["resourceVersion"]), body.get("preemptionPolicy") != "Never"
        return cls(version, body.get("value", 0), body.get("globalDefault", False), may_preempt)


class ClassQuota(Struct, frozen=True):
    """What a ResourceQuota says about the classes that its namespace's pods may have."""

    namespace: str
    name: str
    version: int
    expressions: tuple[Json, ...]  # its scopes that are about the class, as those of a label selector
    admits_none: bool  # of the GPU pods whose class they match

    @classmethod
    def from_json(cls, body: Json) -> "ClassQuota":
        metadata, spec = body["metadata"], body.get("spec") or {}
        scopes = [{"scopeName": scope, "operator": "Exists"} for scope in spec.get("scopes") or ()]
        scopes += (spec.get("scopeSelector") or {}).get("matchExpressions") or ()
        by_class = tuple({**scope, "key": "class"} for scope in scopes if scope["scopeName"] == "PriorityClass")
        has_zero = any((spec.get("hard") or {}).get(resource) == "0" for resource in _NEEDED_BY_A_POD)
        admits_none = has_zero and len(by_class) == len(scopes)
        return cls(metadata["namespace"], metadata["name"], int(metadata["resourceVersion"]), by_class, admits_none)

    def covers(self, class_name: str) -> bool:
        return bool(self.expressions) and selects({"matchExpressions": self.expressions}, {"class": class_name})
