"""Whether a member's rules about other pods allow it on a node, as kube-scheduler will judge them.

Those are its required pod affinity and anti-affinity, its spread constraints, and the anti-affinity of the pods that
are there. A domain is the set of nodes that have one value for a rule's topology key, such as a zone.
"""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gpulease.model.demands import Demands, Load
from gpulease.model.gang import Member
from gpulease.model.node import Node
from gpulease.model.pod_terms import PodTerm, Spread
from gpulease.model.team import Namespace


class _Tally(NamedTuple):
    """How many pods match one term, by domain."""

    term: PodTerm
    counts: Counter[str]
    eligible: frozenset[str] | None = None  # for a spread, the only nodes that count


class Neighbours:
    """Counts the pods that are there. `add` counts a member as it is seated."""

    def __init__(
        self,
        members: Iterable[Member],
        loads: Iterable[Load],
        nodes: Mapping[str, Node],
        namespaces: Mapping[str, Namespace],
    ) -> None:
        self._nodes, self._namespaces = nodes, namespaces
        self._tallies: dict[str, _Tally] = {}  # by `_key`
        self._shunning: dict[str, tuple[PodTerm, frozenset[str]]] = {}  # others' anti-affinity, with its domains
        self._keys: dict[str, list[str]] = {}  # by the member's kind, in the order of `_rules`
        self.together_by = ""  # the topology key of an affinity, within which a seating is worth trying
        for member in members:
            if member.kind not in self._keys:
                self._keys[member.kind] = [self._register(rule, member.demands) for rule in _rules(member.demands)]
            self.together_by = next((term.topology_key for term in member.demands.affinities), self.together_by)
        for load in loads:
            self._count(load)

    def __bool__(self) -> bool:
        """Whether there is any rule to follow."""
        return bool(self._tallies or self._shunning)

    def copy(self) -> "Neighbours":
        other = copy.copy(self)
        other._tallies = {key: tally._replace(counts=tally.counts.copy()) for key, tally in self._tallies.items()}
        other._shunning = dict(self._shunning)
        return other

    def add(self, member: Member, node: str) -> None:
        self._count(member.load_on(node))

    def allow(self, member: Member, node: str) -> bool:
        labels, demands = self._labels_of(node), member.demands
        for term, domains in self._shunning.values():
            if labels.get(term.topology_key) in domains and self._matches(term, member.holder.namespace, member.labels):
                return False
        for number, (rule, key) in enumerate(zip(_rules(demands), self._keys[member.kind], strict=True)):
            tally = self._tallies[key]
            domain = labels.get(tally.term.topology_key)
            matches_itself = self._matches(tally.term, member.holder.namespace, member.labels)
            if isinstance(rule, Spread):
                allowed = domain is not None and _skew(rule, tally.counts, domain) + matches_itself <= rule.max_skew
            elif number < len(demands.affinities):
                # The first of a group of pods that want each other can go anywhere.
                allowed = domain is not None and (tally.counts[domain] > 0 or (matches_itself and not tally.counts))
            else:
                allowed = domain is None or not tally.counts[domain]
            if not allowed:
                return False
        return True

    def _register(self, rule: PodTerm | Spread, demands: Demands) -> str:
        key = repr((rule, demands.selector, demands.terms, demands.tolerations) if isinstance(rule, Spread) else rule)
        if key not in self._tallies:
            self._tallies[key] = (
                self._spread_tally(rule, demands) if isinstance(rule, Spread) else _Tally(rule, Counter())
            )
        return key

    def _spread_tally(self, spread: Spread, demands: Demands) -> _Tally:
        """A domain with no pod in it counts too, since it decides the skew."""
        keys = {other.term.topology_key for other in demands.spreads}
        eligible = [
            node
            for node in self._nodes.values()
            if keys <= node.labels.keys()
            and (not spread.honours_affinity or demands.select(node))
            and (not spread.honours_taints or node.admits({}, demands.tolerations))
        ]
        domains = Counter(dict.fromkeys((node.labels[spread.term.topology_key] for node in eligible), 0))
        return _Tally(spread.term, domains, frozenset(node.name for node in eligible))

    def _count(self, load: Load) -> None:
        labels = self._labels_of(load.node)
        for term, counts, eligible in self._tallies.values():
            counts_here = eligible is None or (load.node in eligible and not load.deleting)
            if counts_here and term.topology_key in labels and self._matches(term, load.namespace, load.labels):
                counts[labels[term.topology_key]] += 1
        for term in (term for term in load.anti_affinities if term.topology_key in labels):
            _, domains = self._shunning.get(repr(term), (term, frozenset[str]()))
            self._shunning[repr(term)] = term, domains | {labels[term.topology_key]}

    def _matches(self, term: PodTerm, namespace: str, labels: Mapping[str, str]) -> bool:
        known = self._namespaces.get(namespace)
        return term.matches(namespace, known.labels if known else {}, labels)

    def _labels_of(self, node: str) -> Mapping[str, str]:
        return known.labels if (known := self._nodes.get(node)) else {}


def _rules(demands: Demands) -> Sequence[PodTerm | Spread]:
    return *demands.affinities, *demands.anti_affinities, *demands.spreads


def _skew(spread: Spread, counts: Counter[str], domain: str) -> int:
    return counts[domain] - (min(counts.values()) if len(counts) >= spread.min_domains else 0)
