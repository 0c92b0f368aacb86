"""The cluster's nodes as one request finds them: now, without some holders, or empty."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property

from msgspec.structs import replace

from gpulease.model.ask import Ask
from gpulease.model.demands import capacity
from gpulease.model.gang import Member
from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger
from gpulease.model.node import Node
from gpulease.planner.neighbours import Neighbours
from gpulease.planner.seating import PLENTY, Site
from gpulease.planner.snapshot import Snapshot
from gpulease.planner.victims import room_without
from gpulease.rules.room import Room, room_of


class Sites:
    """It is made for one search. The snapshot may change while that pauses, so each node is kept as first seen."""

    def __init__(self, snapshot: Snapshot, ask: Ask, offered: Sequence[str] = ()) -> None:
        """On an offered node, whoever offered it has checked all but the GPUs. Nobody has done that for a gang."""
        self.offered = offered
        self._snapshot, self._ask, self._loads = snapshot, ask, snapshot.loads
        self._checked = set() if ask.is_gang else set(offered)
        self._expected = snapshot.loads.expected()
        self._samples = {member.kind: member for member in ask.members}.values()
        self._resources = {name for member in self._samples for name, _ in member.demands.amounts}
        self._asks: dict[str, Ask] = {}  # by node
        self._seen: dict[str, tuple[Node | None, Ledger | None, frozenset[str]]] = {}

    @cached_property
    def neighbours(self) -> Neighbours | None:
        """The rules about other pods, or None if none need be followed."""
        snapshot, members = self._snapshot, self._ask.members
        if self._checked:
            return None
        has_rules = any(member.demands.minds_neighbours for member in self._samples)
        loads = self._loads.all(self._expected) if has_rules else self._loads.with_anti_affinity(self._expected)
        return Neighbours(members, loads, snapshot.nodes.items, snapshot.namespaces.items) or None

    def ledger(self, name: str) -> Ledger | None:
        """Returns the node's ledger, or None if the node cannot run GPU pods."""
        return self._see(name)[1]

    def ask_on(self, ledger: Ledger) -> Ask:
        """The request with the rights of return that bind it on this node. The search has chosen its rank."""
        if ledger.name not in self._asks:
            self._asks[ledger.name] = replace(self._ask, rights=self._snapshot.rights.against(self._ask, ledger))
        return self._asks[ledger.name]

    def kinds_on(self, name: str) -> frozenset[str]:
        """The kinds of member that accept the node."""
        return self._see(name)[2]

    def accepting(self, names: Iterable[str]) -> Iterator[frozenset[str]]:
        return map(self.kinds_on, names)

    def volumes_are_ready(self, member: Member) -> bool:
        return all(
            self._loads.volume_terms(member.holder.namespace, claim) is not None for claim in member.demands.claims
        )

    def now(self, names: Iterable[str]) -> list[Site]:
        rooms = self._snapshot.rooms.of(self._ask, [name for name in names if self.kinds_on(name)])
        return [self._site(room) for room in rooms]

    def without(self, name: str, gone: Collection[str], *, nominations: bool = True) -> Site:
        """As the node will be once these grants have given way."""
        if (ledger := self.ledger(name)) is None:
            return self._site(Room(name))
        books = ledger if nominations else replace(ledger, nominations=())
        room = room_without(self.ask_on(ledger), books, gone, self._snapshot.rooms.assumed_on(ledger))
        return self._site(
            room, (uid for grant in ledger.outer_grants if grant.id in gone for uid in self._stopping(ledger, grant))
        )

    def empty(self, names: Iterable[str]) -> list[Site]:
        """Returns the nodes with no pod on them at all, and every card open."""
        sites = []
        for node, ledger, kinds in map(self._see, names):
            if node and kinds:
                cards = room_of(replace(ledger, grants=())).all_cards if ledger else ()
                room = Room(node.name, (card._replace(free_mib=card.size_mib) for card in cards))
                sites.append(Site(node, room, {name: capacity(node, name) for name in self._resources}, kinds))
        return sites

    def freed_by(self, ledger: Ledger, grant: Grant, resource: str) -> int:
        """How much of a resource the node gets back if the grant gives way."""
        return sum(self._loads.amount(uid, resource) for uid in self._stopping(ledger, grant))

    def _stopping(self, ledger: Ledger, grant: Grant) -> Iterator[str]:
        """The UIDs of the pods that stop when the grant gives way. A parked pod keeps its CPU and RAM."""
        for inner in ledger.pod_grants(grant):
            if not inner.parks or ((pod := self._snapshot.pod(inner.holder)) and pod.leaving):
                yield inner.holder.uid

    def _see(self, name: str) -> tuple[Node | None, Ledger | None, frozenset[str]]:
        if name not in self._seen:
            node = self._snapshot.nodes.get(name)
            ledger = self._snapshot.ledgers.get(name) if node and node.usable else None
            able = (member for member in self._samples if member.request is None or ledger)
            kinds = frozenset(member.kind for member in able if node and node.ready and self._accepts(member, node))
            self._seen[name] = node, ledger, kinds
        return self._seen[name]

    def _accepts(self, member: Member, node: Node) -> bool:
        if node.name in self._checked:
            return True
        volumes = (self._loads.volume_terms(member.holder.namespace, claim) for claim in member.demands.claims)
        return member.demands.accept(node) and all(not terms or any(map(node.meets, terms)) for terms in volumes)

    def _site(self, room: Room, stopping: Iterable[str] = ()) -> Site:
        node, _, kinds = self._see(room.node)
        assert node is not None
        if node.name in self._checked:
            return Site(node, room, dict.fromkeys(self._resources, PLENTY), kinds)
        return Site(
            node, room, self._loads.free(node, self._resources, self._expected.get(node.name, ()), stopping), kinds
        )
