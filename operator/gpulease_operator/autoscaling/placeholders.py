"""What an autoscaler is shown: a placeholder pod for each node that is needed, and marks on the nodes that must stay.

No scheduler has a placeholder's `schedulerName`, so it is never bound, and takes nothing from anybody.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import orjson

from gpulease.model import names
from gpulease.model.labels import digest
from gpulease.model.names import Json
from gpulease.model.node import Node
from gpulease.model.shape import Shape
from gpulease.planner.scaling import NewNode
from gpulease.settings import Settings

MAX_PLACEHOLDERS = 200
# It is this condition that an autoscaler acts on.
UNSCHEDULABLE = {
    "type": "PodScheduled",
    "status": "False",
    "reason": "Unschedulable",
    "message": "It stands for one GPU node that gpulease's waiters need, and never runs.",
}
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_CONTAINER = {
    "name": "placeholder",
    "image": "never-pulled",
    "securityContext": {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    },
}


def placeholders(needed: Iterable[NewNode], nodes: Sequence[Node], settings: Settings) -> dict[str, Json]:
    """Returns the placeholder pods that stand for the needed nodes, by name.

    A name follows from the spec, so every replica wants the same pods, also after a restart.
    """
    found: dict[str, Json] = {}
    alike = Counter[str]()
    for new_node in list(needed)[:MAX_PLACEHOLDERS]:
        spec = _spec(new_node, nodes, settings)
        stem = f"gpulease-{new_node.shape.name}-{digest(orjson.dumps(spec, option=orjson.OPT_SORT_KEYS).decode(), 8)}"
        alike[stem] += 1
        name, labels = f"{stem}-{alike[stem]}", {names.PLACEHOLDER_LABEL: new_node.shape.name}
        metadata = {"name": name, "namespace": settings.own_namespace, "labels": labels}
        found[name] = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
    return found


def _spec(needed: NewNode, nodes: Sequence[Node], settings: Settings) -> Json:
    shape, wishes = needed.shape, needed.wishes
    only_new = _only_new(shape, nodes, settings)
    terms = [{"matchExpressions": [*term.get("matchExpressions", ()), *only_new]} for term in wishes.terms or [{}]]
    apart = {
        "labelSelector": {"matchExpressions": [{"key": names.PLACEHOLDER_LABEL, "operator": "Exists"}]},
        "topologyKey": names.HOSTNAME_LABEL,
    }
    affinity: Json = {"podAntiAffinity": {_REQUIRED: [apart]}}
    if only_new or wishes.terms:
        affinity["nodeAffinity"] = {_REQUIRED: {"nodeSelectorTerms": terms}}
    first, *others = (member.demands.tolerations for member in needed.members)
    common = [first_node for first_node in first if all(first_node in other for other in others)]
    return {
        "schedulerName": "gpulease-placeholder",
        "nodeSelector": {**shape.labels, **wishes.selector},
        "tolerations": [{"key": taint["key"], "operator": "Exists"} for taint in shape.taints] + common,
        "affinity": affinity,
        "automountServiceAccountToken": False,
        "containers": [_CONTAINER],
    }


def _only_new(shape: Shape, nodes: Sequence[Node], settings: Settings) -> list[Json]:
    """Cluster Autoscaler copies a live node's labels to the next, all but the hostname. Karpenter refuses that one."""
    if settings.autoscaler == names.KARPENTER:
        return [{"key": names.COUNTED_LABEL, "operator": "DoesNotExist"}]
    taken = sorted(node.labels.get(names.HOSTNAME_LABEL, "") for node in nodes if shape.has(node))
    return [{"key": names.HOSTNAME_LABEL, "operator": "NotIn", "values": taken}] if taken else []


def keep_annotations(node: Node, *, must_stay: bool) -> Json:
    """The annotations of a merge patch, or nothing. One that an admin has set is never removed."""
    keys = names.KEEP_ANNOTATIONS.values()
    ours = [key for key in keys if key in node.marks.get(names.KEPT_ANNOTATION, "").split(",")]
    if not must_stay:
        return dict.fromkeys([*ours, names.KEPT_ANNOTATION]) if ours else {}
    missing = [key for key in keys if node.marks.get(key) != "true"]
    kept = ",".join(key for key in keys if key in ours or key in missing)
    return {**dict.fromkeys(missing, "true"), names.KEPT_ANNOTATION: kept} if missing else {}
