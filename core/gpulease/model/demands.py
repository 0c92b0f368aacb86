"""What kube-scheduler checks of a pod beside its GPUs. The planner needs it to place a gang, and to choose victims."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from sys import intern

from kubernetes.utils.quantity import parse_quantity
from msgspec import Struct

from gpulease.model.labels import digest, is_label_key, is_label_value, selects
from gpulease.model.names import REQUEST_RESOURCES, SLOT_RESOURCES, Json
from gpulease.model.node import Node
from gpulease.model.pod_terms import REQUIRED, PodTerm, Spread, pod_terms, required_affinity, spreads_of
from gpulease.model.quantities import quoted

Amounts = tuple[tuple[str, int], ...]  # by resource, in thousandths
_Written = tuple[tuple[str, str], ...]  # the same, as a pod spells them

# A host port, or a rule against sharing a node with the pod's like, counts as a resource of which each node has one.
_ONE_PER_NODE = "one:"
_ONE = 1000
# A node has far more of these than it has room for GPU pods.
_SELDOM_SHORT = ("pods", *SLOT_RESOURCES)


class Demands(Struct, frozen=True):
    """What a node must have free for a pod, and which nodes it accepts."""

    amounts: Amounts = ()
    selector: Mapping[str, str] = {}
    terms: Sequence[Json] = ()  # of its required node affinity
    tolerations: Sequence[Json] = ()
    affinities: tuple[PodTerm, ...] = ()
    anti_affinities: tuple[PodTerm, ...] = ()
    spreads: tuple[Spread, ...] = ()
    claims: tuple[str, ...] = ()  # the names of its PersistentVolumeClaims
    claims_devices: bool = False  # through DRA, of which gpulease knows nothing

    @classmethod
    def from_json(cls, pod: Json) -> "Demands":
        spec = pod["spec"]
        return cls(
            amounts=_amounts(pod),
            selector=spec.get("nodeSelector") or {},
            terms=(required_affinity(spec, "nodeAffinity") or {}).get("nodeSelectorTerms") or (),
            tolerations=spec.get("tolerations") or (),
            affinities=pod_terms(pod, "podAffinity"),
            anti_affinities=pod_terms(pod, "podAntiAffinity"),
            spreads=spreads_of(pod),
            claims=tuple(_claims(pod)),
            claims_devices=bool(spec.get("resourceClaims")),
        )

    @property
    def takes_resources(self) -> bool:
        """Whether it asks for anything, such as CPU or RAM, that a node may lack while it has a card to spare."""
        return any(name not in _SELDOM_SHORT for name, _ in self.amounts)

    @property
    def minds_neighbours(self) -> bool:
        return bool(self.affinities or self.anti_affinities or self.spreads)

    def select(self, node: Node) -> bool:
        """Whether its selector and its node affinity match the node."""
        return self.selector.items() <= node.labels.items() and (not self.terms or any(map(node.meets, self.terms)))

    def accept(self, node: Node) -> bool:
        return self.select(node) and node.admits({}, self.tolerations)

    def pinned_to(self, node: str) -> Json:
        """A merge patch of its spec. It only adds to each term, which is allowed while the pod is gated."""
        pin = {"key": "metadata.name", "operator": "In", "values": [node]}
        terms = [{**term, "matchFields": [*term.get("matchFields", ()), pin]} if term else {} for term in self.terms]
        return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms or [{"matchFields": [pin]}]}}}}


class Load(Struct, frozen=True):
    """What any pod takes of its node."""

    version: int
    uid: str
    node: str
    amounts: Amounts
    namespace: str = ""
    labels: Mapping[str, str] = {}
    anti_affinities: tuple[PodTerm, ...] = ()
    deleting: bool = False

    @classmethod
    def from_json(cls, pod: Json) -> "Load":
        metadata = pod["metadata"]
        return cls(
            version=int(metadata["resourceVersion"]),
            uid=metadata["uid"],
            node=intern(pod["spec"]["nodeName"]),
            amounts=_amounts(pod),
            namespace=intern(metadata["namespace"]),
            labels=metadata.get("labels") or {},
            anti_affinities=pod_terms(pod, "podAntiAffinity"),
            deleting="deletionTimestamp" in metadata,
        )


def placement_objection(demands: Demands) -> str:
    """What the API server would refuse in a pod with this reservation's nodeSelector and tolerations, if anything."""
    form = "write up to 63 letters, digits, dashes, underscores and dots, with a letter or a digit at each end"
    for key, value in demands.selector.items():
        if not (is_label_key(key) and is_label_value(value)):
            return f"spec.nodeSelector: {quoted(f'{key}: {value}')} is no label that a node could have; {form}"
    for toleration in demands.tolerations:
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


def _claims(pod: Json) -> Iterator[str]:
    for volume in pod["spec"].get("volumes") or ():
        if "persistentVolumeClaim" in volume:
            yield volume["persistentVolumeClaim"]["claimName"]
        elif "ephemeral" in volume:
            yield f"{pod['metadata'].get('name')}-{volume['name']}"


def _amounts(pod: Json) -> Amounts:
    spec = pod["spec"]
    init_containers = tuple(
        (_requests(container), container.get("restartPolicy") == "Always")
        for container in spec.get("initContainers") or ()
    )
    containers, overhead = (
        tuple(map(_requests, spec.get("containers") or ())),
        tuple((spec.get("overhead") or {}).items()),
    )
    return _added_up(init_containers, containers, _requests(spec), overhead, tuple(_exclusive(pod)))


@lru_cache(maxsize=4096)
def _added_up(
    init_containers: tuple[tuple[_Written, bool], ...],
    containers: tuple[_Written, ...],
    of_pod: _Written,
    overhead: _Written,
    exclusive: tuple[str, ...],
) -> Amounts:
    """Most pods ask for the same, so the cache saves both the work and the memory."""
    running, peak = Counter[str](), Counter[str]()
    for requests, is_sidecar in init_containers:
        if is_sidecar:
            running += _parsed(requests)
        else:
            peak |= running + _parsed(requests)
    running = sum(map(_parsed, containers), running)
    total = Counter({**(running | peak), **_parsed(of_pod)}) + _parsed(overhead)
    return tuple(sorted({**total, "pods": _ONE, **dict.fromkeys(exclusive, _ONE)}.items()))


def _exclusive(pod: Json) -> Iterator[str]:
    metadata, spec = pod["metadata"], pod["spec"]
    for port in (port for container in spec.get("containers") or () for port in container.get("ports") or ()):
        if port.get("hostPort"):
            yield f"{_ONE_PER_NODE}{port.get('protocol', 'TCP')}/{port['hostPort']}"
    for term in required_affinity(spec, "podAntiAffinity") or ():
        selector = term.get("labelSelector")
        if term.get("topologyKey") == "kubernetes.io/hostname" and selects(selector, metadata.get("labels") or {}):
            yield _ONE_PER_NODE + digest(f"{metadata['namespace']}/{selector}", 16)


def _requests(owner: Json) -> _Written:
    return tuple(((owner.get("resources") or {}).get("requests") or {}).items())


def _parsed(written: _Written) -> Counter[str]:
    return Counter({name: _thousandths(text) for name, text in written if name not in REQUEST_RESOURCES})


@lru_cache(maxsize=4096)
def _thousandths(quantity: str) -> int:
    return math.ceil(Decimal(parse_quantity(quantity)) * _ONE)
