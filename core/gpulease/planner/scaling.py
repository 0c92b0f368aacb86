"""How many nodes an autoscaler must add: the waiters are packed in queue order, on present nodes and then new ones."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from gpulease.model.account import Cost, Headroom
from gpulease.model.ask import Ask
from gpulease.model.cards import Cards, added
from gpulease.model.demands import Demands, capacity, is_offered
from gpulease.model.gang import Member
from gpulease.model.labels import digest
from gpulease.model.ledger import Ledger
from gpulease.model.names import Json
from gpulease.model.node import Node
from gpulease.model.shape import Shape
from gpulease.model.shares import total_mib
from gpulease.planner.seating import PLENTY, Seating, Site, by_node, fill, seat_all
from gpulease.rules.room import room_of


class Wishes(NamedTuple):
    """What a pod demands of labels that no shape mentions, such as the zone. Only the autoscaler can judge that."""

    selector: Mapping[str, str]
    terms: Sequence[Json]

    def are_met_by(self, nodes: Iterable[Node]) -> bool:
        """Whether they are none, or one of these nodes meets them."""
        selected = (node for node in nodes if self.selector.items() <= node.labels.items())
        return not any(self) or any(not self.terms or any(map(node.meets, self.terms)) for node in selected)


@dataclass
class NewNode:
    """One node that is needed. Its waiters have the same wishes, so that an impossible one holds up no other."""

    shape: Shape
    wishes: Wishes
    site: Site
    members: list[Member] = field(default_factory=list)


def empty_site(shape: Shape, node: Node, resources: Iterable[str]) -> Site:
    free = {name: capacity(node, name) if is_offered(node, name) else PLENTY for name in resources}
    return Site(node, room_of(Ledger(node.name, cards=shape.cards, features=shape.features)), free, frozenset())


def turn_of_doubtful(ask: Ask, patience: float, now: float) -> tuple[bool, str]:
    """Orders the doubtful waiters: those that have not had their `patience` yet go first.

    The others take turns, each for that long.
    """
    if now < ask.created_at + patience:
        return False, ""
    wishes = sorted(repr((member.demands.selector, member.demands.terms)) for member in ask.members)
    return True, digest(f"{now // max(patience, 1)}/{wishes}", 8)


class ScalingPlan:
    """`add` each waiter in turn. Then `new_nodes` are needed, and the nodes in `counted_on` must stay.

    A wish that no node of the shape meets today is doubtful: the autoscaler may be unable to grant it. Such waiters get
    new nodes only in a second round, so that they cannot use up a shape's `max_nodes` before the others.
    """

    def __init__(self, sites: Iterable[Site], shapes: Sequence[Shape], resources: Collection[str]) -> None:
        """A shape's `max_nodes` is how many more there may be. `resources` are all that any waiter asks for."""
        self.new_nodes: dict[str, NewNode] = {}
        self.counted_on: set[str] = set()
        self._sites = {site.node.name: site for site in sites}
        self._names = list(self._sites)
        self._shapes, self._resources = shapes, resources
        nodes = [site.node for site in self._sites.values()]
        self._nodes_of = {shape.name: [node for node in nodes if shape.has(node)] for shape in shapes}
        self._allows_doubtful = False
        self._known_labels = {key for shape in shapes for key in shape.new_node("").labels}
        self._numbers, self._added = itertools.count(), Counter[str]()
        # Room and headroom only shrink, so a node that has refused a kind of waiter is not tried for it again.
        self._tried: Counter[tuple[str, str]] = Counter()
        self._unserved: set[tuple[str, ...]] = set()
        self._in_namespace: dict[str, tuple[int, int]] = {}
        self._in_team: dict[str, Cards] = {}  # by the first of its namespaces

    def allow_doubtful_wishes(self) -> None:
        """Begins the second round."""
        self._allows_doubtful = True
        self._unserved.clear()

    def add(self, members: Sequence[Member], left: Headroom) -> bool:
        """One waiter, or a whole gang. `left` is what its accounts admit today. Returns whether it has room."""
        namespace, team = members[0].holder.namespace, min(left.members, default="")
        if (likeness := (namespace, *sorted(member.kind for member in members))) in self._unserved:
            return False
        mib, leases = self._in_namespace.get(namespace, (0, 0))
        left = left.less(Cost(mib, leases, self._in_team.get(team, ())))
        seats = self._first_fit(members[0], left) if len(members) == 1 else self._seat(members, self._names, [], left)
        if not (seats := seats or self._with_new_nodes(members, left)):
            self._unserved.add(likeness)
            return False
        for name, on_node in by_node(seats).items():
            self._sites[name] = self._sites[name].less(on_node)
            self.counted_on.add(name)
            if name in self.new_nodes:
                self.new_nodes[name].members += (seat.member for seat in on_node)
        with_gpus = [seat.devices for seat in seats if seat.devices]
        self._in_namespace[namespace] = mib + sum(map(total_mib, with_gpus)), leases + len(with_gpus)
        self._in_team[team] = added([self._in_team.get(team, ()), *(seat.cards for seat in seats)])
        return True

    def _first_fit(self, member: Member, left: Headroom) -> Seating:
        key = member.holder.namespace, member.kind
        while self._tried[key] < len(self._names):
            name = self._names[self._tried[key]]
            site = self._site_for([member], self._sites[name], self.new_nodes.get(name))
            if seats := list(fill(site, [[member]], left)):
                return seats
            self._tried[key] += 1
        return []

    def _with_new_nodes(self, members: Sequence[Member], left: Headroom) -> Seating:
        """Seats the members with new nodes of the first shape that will do.

        A gang whose members differ may need several.
        """
        is_gang = len(members) > 1
        others = self._names if is_gang else []
        for shapes in (*([shape] for shape in self._shapes), *[self._shapes] * is_gang):
            offered = [offer for shape in shapes for offer in self._offers(shape, members)]
            if not (seats := self._seat(members, others, offered, left)):
                continue
            # Seating takes the fewest nodes, and so may pass over room that there is for a node that there is not.
            used = {seat.node for seat in seats}
            needed = [offer for offer in offered if offer.site.node.name in used]
            while needed[1:] and (on_fewer := self._seat(members, others, needed[:-1], left)):
                needed, seats = needed[:-1], on_fewer
            for new in needed:
                name = new.site.node.name
                self.new_nodes[name], self._sites[name] = new, new.site
                self._names.append(name)
                self._added[new.shape.name] += 1
            return seats
        return []

    def _offers(self, shape: Shape, members: Sequence[Member]) -> Iterator[NewNode]:
        """One for each member that could run on it."""
        sample, allowed = shape.new_node("new"), min(shape.max_nodes - self._added[shape.name], len(members))
        wishing = (wishes for member in members if (wishes := self._wishes(member.demands, sample)))
        credible = (
            wishes for wishes in wishing if self._allows_doubtful or wishes.are_met_by(self._nodes_of[shape.name])
        )
        for wishes in itertools.islice(credible, max(int(allowed), 0)):
            node = shape.new_node(f"new/{next(self._numbers):06}")
            yield NewNode(shape, wishes, empty_site(shape, node, self._resources))

    def _seat(self, members: Sequence[Member], names: Iterable[str], new: Iterable[NewNode], left: Headroom) -> Seating:
        samples = {member.kind: member for member in members}.values()
        sites = [self._site_for(samples, self._sites[name], self.new_nodes.get(name)) for name in names]
        return seat_all(members, sites + [self._site_for(samples, offer.site, offer) for offer in new], left)

    def _site_for(self, members: Iterable[Member], site: Site, new: NewNode | None) -> Site:
        def accepts(demands: Demands) -> bool:
            return self._wishes(demands, site.node) == new.wishes if new else demands.accept(site.node)

        return replace(site, kinds=frozenset(member.kind for member in members if accepts(member.demands)))

    def _wishes(self, demands: Demands, node: Node) -> Wishes | None:
        """Returns what only the autoscaler can judge, or None if what is known of the node rules it out."""
        known = self._known_labels
        if not node.admits(
            {key: value for key, value in demands.selector.items() if key in known}, demands.tolerations
        ):
            return None
        terms = []
        for term in filter(None, demands.terms):
            expressions = term.get("matchExpressions") or ()
            judged = {
                **term,
                "matchExpressions": [expression for expression in expressions if expression["key"] in known],
            }
            if not any(judged.values()) or node.meets(judged):
                terms.append(
                    {"matchExpressions": [expression for expression in expressions if expression["key"] not in known]}
                )
        if demands.terms and not terms:
            return None
        selector = {key: value for key, value in demands.selector.items() if key not in known}
        return Wishes(selector, terms if all(term["matchExpressions"] for term in terms) else [])
