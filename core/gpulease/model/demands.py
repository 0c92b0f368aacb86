"""What kube-scheduler checks of a pod beside its GPUs. A gang is placed before that check, and so needs it."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from sys import intern
from typing import Any

from kubernetes.utils.quantity import parse_quantity
from msgspec import Struct

from gpulease.model.labels import digest, is_label_key, is_label_value, selects
from gpulease.model.names import REQUEST_RESOURCES, Json
from gpulease.model.node import Node
from gpulease.model.quantities import quoted

Amounts = tuple[tuple[str, int], ...]  # by resource, in thousandths

# A host port, or a rule against sharing a node with the pod's like, counts as a resource of which each node has one.
_ONE_PER_NODE = "one:"
_ONE = 1000
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class Demands(Struct, frozen=True):
    """What a node must have free for a pod, and which nodes it accepts."""

    amounts: Amounts
    selector: Mapping[str, str]
    terms: Sequence[Json]  # of its required node affinity
    tolerations: Sequence[Json]

    @classmethod
    def from_json(cls, pod: Json) -> "Demands":
        spec = pod["spec"]
        terms = (_affinity(spec, "nodeAffinity") or {}).get("nodeSelectorTerms") or ()
        return cls(_amounts(pod), spec.get("nodeSelector") or {}, terms, spec.get("tolerations") or ())

    def accept(self, node: Node) -> bool:
        return node.admits(self.selector, self.tolerations) and (not self.terms or any(map(node.meets, self.terms)))

    def pinned_to(self, node: str) -> Json:
        """A merge patch of its spec. It only adds to each term, which is allowed while the pod is gated."""
        pin = {"key": "metadata.name", "operator": "In", "values": [node]}
        terms = [{**term, "matchFields": [*term.get("matchFields", ()), pin]} if term else {} for term in self.terms]
        return {"affinity": {"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": terms or [{"matchFields": [pin]}]}}}}


class Load(Struct, frozen=True):
    """What any pod takes of its node."""

    version: int
    uid: str
    node: str
    amounts: Amounts

    @classmethod
    def from_json(cls, pod: Json) -> "Load":
        metadata, node = pod["metadata"], intern(pod["spec"]["nodeName"])
        return cls(int(metadata["resourceVersion"]), metadata["uid"], node, _amounts(pod))


def placement_objection(spec: Json) -> str:
    """What the API server would refuse in a pod with this reservation's nodeSelector and tolerations, if anything."""
    form = "write up to 63 letters, digits, dashes, underscores and dots, with a letter or a digit at each end"
    for key, value in (spec.get("nodeSelector") or {}).items():
        if not (is_label_key(key) and is_label_value(value)):
            return f"spec.nodeSelector: {quoted(f'{key}: {value}')} is no label that a node could have; {form}"
    for toleration in spec.get("tolerations") or ():
        key, value, effect = (toleration.get(field, "") for field in ("key", "value", "effect"))
        exists = toleration.get("operator") == "Exists"
        if not (is_label_key(key) or (exists and not key)) or not is_label_value(value):
            return f"spec.tolerations: {quoted(f'{key}={value}')} is no taint that a node could have; {form}"
        if exists and value:
            return f"spec.tolerations: {quoted(key)} has a value and the operator Exists; remove one of them"
        if effect not in ("", "NoSchedule", "PreferNoSchedule", "NoExecute"):
            return f"spec.tolerations: {quoted(effect)} is no effect; write NoSchedule, PreferNoSchedule or NoExecute"
        if "tolerationSeconds" in toleration and effect != "NoExecute":
            return f"spec.tolerations: {quoted(key)} has tolerationSeconds, so give it the effect NoExecute"
    return ""


def capacity(node: Node, resource: str) -> int:
    return _ONE if resource.startswith(_ONE_PER_NODE) else _thousandths(node.allocatable.get(resource, "0"))


def is_offered(node: Node, resource: str) -> bool:
    return resource.startswith(_ONE_PER_NODE) or resource in node.allocatable


def _amounts(pod: Json) -> Amounts:
    spec, running, peak = pod["spec"], Counter[str](), Counter[str]()
    for container in spec.get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            running += _requests(container)
        else:
            peak |= running + _requests(container)
    running = sum(map(_requests, spec.get("containers") or ()), running)
    total = Counter({**(running | peak), **_requests(spec)}) + _parsed(spec.get("overhead"))
    return _shared(tuple(sorted({**total, "pods": _ONE, **dict.fromkeys(_exclusive(pod), _ONE)}.items())))


def _exclusive(pod: Json) -> Iterator[str]:
    metadata, spec = pod["metadata"], pod["spec"]
    for port in (port for container in spec.get("containers") or () for port in container.get("ports") or ()):
        if port.get("hostPort"):
            yield f"{_ONE_PER_NODE}{port.get('protocol', 'TCP')}/{port['hostPort']}"
    for term in _affinity(spec, "podAntiAffinity") or ():
        selector = term.get("labelSelector")
        if term.get("topologyKey") == "kubernetes.io/hostname" and selects(selector, metadata.get("labels") or {}):
            yield _ONE_PER_NODE + digest(f"{metadata['namespace']}/{selector}", 16)


def _affinity(spec: Json, kind: str) -> Any:
    return ((spec.get("affinity") or {}).get(kind) or {}).get(_REQUIRED)


def _requests(owner: Json) -> Counter[str]:
    requests = (owner.get("resources") or {}).get("requests") or {}
    return _parsed({name: amount for name, amount in requests.items() if name not in REQUEST_RESOURCES})


def _parsed(quantities: Json | None) -> Counter[str]:
    return Counter({name: _thousandths(text) for name, text in (quantities or {}).items()})


@lru_cache(maxsize=4096)
def _thousandths(quantity: str) -> int:
    return math.ceil(Decimal(parse_quantity(quantity)) * _ONE)


@lru_cache(maxsize=4096)
def _shared(amounts: Amounts) -> Amounts:
    """A cache of all pods keeps one copy of each kind."""
    return amounts
