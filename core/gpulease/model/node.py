"""The part of a Node that gpulease needs."""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct

from gpulease.model import cpu, names
from gpulease.model.labels import selects
from gpulease.model.names import Json
from gpulease.model.times import optional_time

# The API server gives this toleration of an outage to every pod that has none of its own.
_USUAL_TOLERATION = 300
_MARKS = frozenset({names.KEPT_ANNOTATION, *names.KEEP_ANNOTATIONS.values()})
_UNREACHABLE, _NOT_READY = "node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready"
_CORDON_TAINT = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}


class Node(Struct, frozen=True):
    """Whether a node can run GPU pods, and which ones it admits. Its cards are in its ledger."""

    name: str
    version: int
    labels: Mapping[str, str]
    taints: tuple[Json, ...]
    down_since: float | None  # None while it is Ready
    cpu_milli: int
    has_slots: bool
    rival_resource: str  # one under which another device plugin offers the cards
    rival_resources_known: frozenset[str]  # also those of a plugin that has left
    allocatable: Mapping[str, str] = {}
    created_at: float = 0.0
    marks: Mapping[str, str] = {}  # its annotations about being scaled away
    outage_taint: str = _UNREACHABLE  # the one that Kubernetes gives it while it is down

    @classmethod
    def from_json(cls, body: Json) -> "Node":
        metadata, spec, status = body["metadata"], body.get("spec") or {}, body.get("status") or {}
        allocatable = status.get("allocatable") or {}
        ready: Json = next(
            (condition for condition in status.get("conditions") or () if condition["type"] == "Ready"), {}
        )
        changed_at = optional_time(ready.get("lastTransitionTime") or metadata.get("creationTimestamp")) or 0.0
        rivals = frozenset(name for name in allocatable if name.startswith(names.RIVAL_RESOURCES))
        return cls(
            name=metadata["name"],
            version=int(metadata["resourceVersion"]),
            labels=metadata.get("labels") or {},
            taints=(*(spec.get("taints") or ()), *([_CORDON_TAINT] if spec.get("unschedulable") else ())),
            down_since=None if ready.get("status") == "True" else changed_at,
            cpu_milli=cpu.milli(allocatable.get("cpu")),
            has_slots=allocatable.get(names.SLOT_RESOURCE, "0") != "0",
            rival_resource=min((name for name in rivals if allocatable[name] != "0"), default=""),
            rival_resources_known=rivals,
            allocatable=allocatable,
            created_at=optional_time(metadata.get("creationTimestamp")) or 0.0,
            marks={key: value for key, value in (metadata.get("annotations") or {}).items() if key in _MARKS},
            outage_taint=_NOT_READY if ready.get("status") == "False" else _UNREACHABLE,
        )

    @classmethod
    def presumed_usable(cls, name: str) -> "Node":
        """Takes the place of a node for a user who may read its ledger, but not the Node."""
        return cls(name, 0, {}, (), None, 0, True, "", frozenset())

    @property
    def ready(self) -> bool:
        return self.down_since is None

    @property
    def usable(self) -> bool:
        return self.ready and self.has_slots and not self.rival_resource

    @property
    def cordoned(self) -> bool:
        """Whether `kubectl cordon` or `kubectl drain` has closed the node."""
        return _CORDON_TAINT in self.taints

    def is_cordoned_for(self, tolerations: Sequence[Json]) -> bool:
        return self.cordoned and not any(_tolerates(toleration, _CORDON_TAINT) for toleration in tolerations)

    def tolerated_outage(self, tolerations: Sequence[Json]) -> float:
        """For how many seconds these keep a pod here while the node is down. The first that matches counts."""
        taint = {"key": self.outage_taint, "effect": "NoExecute"}
        matching = (toleration for toleration in tolerations if _tolerates(toleration, taint))
        return next((float(toleration.get("tolerationSeconds", math.inf)) for toleration in matching), 0.0)

    @property
    def discouraged(self) -> bool:
        return any(taint["effect"] == "PreferNoSchedule" for taint in self.taints)

    def admits(self, selector: Mapping[str, str], tolerations: Sequence[Json]) -> bool:
        if any(self.labels.get(key) != value for key, value in selector.items()):
            return False
        hard = (taint for taint in self.taints if taint["effect"] != "PreferNoSchedule")
        return all(any(_tolerates(toleration, taint) for toleration in tolerations) for taint in hard)

    def meets(self, term: Json) -> bool:
        """One term of a node affinity. An empty one matches nothing."""
        on_labels, on_fields = ({"matchExpressions": term.get(key)} for key in ("matchExpressions", "matchFields"))
        return (
            any(term.values()) and selects(on_labels, self.labels) and selects(on_fields, {"metadata.name": self.name})
        )


def outage_tolerations(tolerations: Sequence[Json]) -> tuple[Json, ...]:
    """Returns the tolerations that a pod's author wrote, and that could keep it on a node which is down."""
    evicting = (toleration for toleration in tolerations if toleration.get("effect", "NoExecute") == "NoExecute")
    return tuple(toleration for toleration in evicting if toleration.get("tolerationSeconds") != _USUAL_TOLERATION)


def _tolerates(toleration: Json, taint: Json) -> bool:
    if toleration.get("effect") and toleration["effect"] != taint["effect"]:
        return False
    if toleration.get("operator") == "Exists":
        return toleration.get("key") in (None, "", taint["key"])
    return (toleration.get("key"), toleration.get("value") or "") == (taint["key"], taint.get("value") or "")
