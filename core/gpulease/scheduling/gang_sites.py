"""The cluster's nodes as one gang finds them: now, without some holders, or empty."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from gpulease.kube.cluster import Cluster
from gpulease.model.ask import Ask
from gpulease.model.demands import capacity
from gpulease.model.ledger import Ledger, Share
from gpulease.rules.room import Room, room_of
from gpulease.rules.seating import Site
from gpulease.rules.victims import room_without
from gpulease.scheduling.rooms import Rooms


class Sites:
    """It is made for one decision, and keeps the nodes and ledgers that it began with."""

    def __init__(self, cluster: Cluster, rooms: Rooms, ask: Ask, names: Iterable[str] | None = None) -> None:
        self.ask, self._loads, self._rooms = ask, cluster.loads, rooms
        self._expected = cluster.loads.expected()
        samples = {member.kind: member for member in ask.members}
        self._resources = {name for member in samples.values() for name, _ in member.demands.amounts}
        self._nodes, self._kinds = {}, {}
        self.ledgers: dict[str, Ledger] = {}  # of the nodes that can serve a gang
        for node in cluster.nodes.values() if names is None else filter(None, map(cluster.nodes.get, names)):
            ledger = cluster.ledgers.get(node.name)
            if ledger and node.usable:
                self.ledgers[node.name] = ledger
            able = (each for each in samples.values() if each.request is None or node.name in self.ledgers)
            if node.ready and (kinds := frozenset(each.kind for each in able if each.demands.accept(node))):
                self._nodes[node.name], self._kinds[node.name] = node, kinds

    @property
    def names(self) -> list[str]:
        return list(self._nodes)

    def assumed_on(self, name: str) -> list[Share]:
        return self._rooms.assumed_on(self.ledgers[name])

    def now(self) -> list[Site]:
        return [self._site(room) for room in self._rooms.of(self.ask, self._nodes)]

    def without(self, name: str, gone: Collection[str]) -> Site:
        """As it will be once these grants, and the pods under them, have gone."""
        if (ledger := self.ledgers.get(name)) is None:
            return self._site(Room(name))
        pods = (each.holder.uid for each in ledger.grants if each.id in gone or each.reservation in gone)
        return self._site(room_without(self.ask, ledger, gone, self.assumed_on(name)), pods)

    def empty(self) -> list[Site]:
        """With no pod on them at all, and every card open."""
        sites = []
        for name, node in self._nodes.items():
            cards = room_of(replace(self.ledgers[name], grants=())).all_cards if name in self.ledgers else ()
            room = Room(name, (card._replace(free_mib=card.size_mib) for card in cards))
            sites.append(Site(node, room, {each: capacity(node, each) for each in self._resources}, self._kinds[name]))
        return sites

    def for_gpus_alone(self) -> list[Site]:
        """As they are now, but with all of their CPU and RAM."""
        return [replace(site, free=empty.free) for site, empty in zip(self.now(), self.empty(), strict=True)]

    def _site(self, room: Room, gone: Iterable[str] = ()) -> Site:
        node = self._nodes[room.node]
        free = self._loads.free(node, self._resources, self._expected.get(node.name, ()), gone)
        return Site(node, room, free, self._kinds[node.name])
