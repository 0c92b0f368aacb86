"""A pod's required rules about other pods: affinity, anti-affinity, and spread over a topology."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from gpulease.model.labels import selects
from gpulease.model.names import Json

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class PodTerm(Struct, frozen=True):
    """Some pods, counted by the value that their nodes have for one label."""

    topology_key: str
    selector: Json | None
    namespaces: tuple[str, ...]
    namespace_selector: Json | None = None

    def matches(self, namespace: str, namespace_labels: Mapping[str, str], labels: Mapping[str, str]) -> bool:
        in_scope = namespace in self.namespaces or selects(self.namespace_selector, namespace_labels)
        return in_scope and selects(self.selector, labels)


class Spread(Struct, frozen=True):
    """A topology spread constraint that says DoNotSchedule."""

    term: PodTerm
    max_skew: int
    min_domains: int = 1
    honours_affinity: bool = True  # only the nodes that the pod selects count
    honours_taints: bool = False


def required_affinity(spec: Json, kind: str) -> Any:
    return ((spec.get("affinity") or {}).get(kind) or {}).get(REQUIRED)


def pod_terms(pod: Json, kind: str) -> tuple[PodTerm, ...]:
    """`kind` is podAffinity or podAntiAffinity. The API server has already merged matchLabelKeys into each selector."""
    return tuple(_pod_term(term, pod["metadata"]["namespace"]) for term in required_affinity(pod["spec"], kind) or ())


def _pod_term(term: Json, own_namespace: str) -> PodTerm:
    named, namespace_selector = tuple(term.get("namespaces") or ()), term.get("namespaceSelector")
    namespaces = named if named or namespace_selector is not None else (own_namespace,)
    return PodTerm(term["topologyKey"], term.get("labelSelector"), namespaces, namespace_selector)


def spreads_of(pod: Json) -> tuple[Spread, ...]:
    constraints = pod["spec"].get("topologySpreadConstraints") or ()
    return tuple(
        _spread(written, pod["metadata"]) for written in constraints if written["whenUnsatisfiable"] == "DoNotSchedule"
    )


def _spread(constraint: Json, metadata: Json) -> Spread:
    selector, labels = constraint.get("labelSelector"), metadata.get("labels") or {}
    if selector is not None and (keys := constraint.get("matchLabelKeys")):
        own = {key: labels[key] for key in keys if key in labels}
        selector = {**selector, "matchLabels": {**(selector.get("matchLabels") or {}), **own}}
    return Spread(
        PodTerm(constraint["topologyKey"], selector, (metadata["namespace"],)),
        max_skew=constraint["maxSkew"],
        min_domains=constraint.get("minDomains") or 1,
        honours_affinity=constraint.get("nodeAffinityPolicy") != "Ignore",
        honours_taints=constraint.get("nodeTaintsPolicy") == "Honor",
    )
