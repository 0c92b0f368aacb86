"""Every node's room, kept ready for filter, and the holds on it.

A hold is room that this process expects a request to take. Holds only prevent wasted binds: the ledger decides.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from gpulease.kube.cluster import Cluster
from gpulease.model.ask import Ask
from gpulease.model.ledger import Ledger, Share, Shares, total_mib
from gpulease.model.node import Node
from gpulease.rules.booking import room_for
from gpulease.rules.quota import UNLIMITED, Headroom
from gpulease.rules.room import Room, room_of
from gpulease.rules.room_table import RoomTable, Survey


@dataclass(slots=True)
class Hold:
    ask: Ask
    node: str
    devices: Shares
    lapses_at: float


@lru_cache(maxsize=8192)
def _no_room(node: str) -> Room:
    return Room(node)


class _ByNode(dict[str, Room]):
    def __missing__(self, node: str) -> Room:
        return _no_room(node)


class Rooms:
    def __init__(self, cluster: Cluster, on_change: Callable[[str], None]) -> None:
        """`on_change(node)` is called whenever room may have appeared there."""
        self.holds: dict[str, Hold] = {}  # by holder UID
        self._cluster, self._on_change = cluster, on_change
        self._holds_on: dict[str, dict[str, Hold]] = {}  # by node
        self._held_in: dict[str, tuple[int, int]] = {}  # MiB and leases, by namespace
        self._plain = _ByNode()  # as a request sees them that no nomination or reservation concerns
        self._table = RoomTable()
        self._stale: set[str] = set()
        self._with_nominations: set[str] = set()
        self._with_reservations: set[str] = set()
        cluster.ledgers.listen(self._ledger_changed)
        cluster.nodes.listen(self._node_changed)

    def of(self, ask: Ask, nodes: Iterable[str]) -> list[Room]:
        if ask.request.lease:
            return [self._exact(ask, node) if node in self._with_reservations else _no_room(node) for node in nodes]
        self.refresh()
        if nominated := self._with_nominations:
            return [self._exact(ask, node) if node in nominated else self._plain[node] for node in nodes]
        return list(map(self._plain.__getitem__, nodes))

    def survey(self, ask: Ask, nodes: Sequence[str], budget_mib: float) -> Survey:
        self.refresh()
        return self._table.survey(ask.request, nodes, budget_mib, ask.cpu_milli)

    def refresh(self) -> None:
        while self._stale:
            node = self._stale.pop()
            if ledger := self._cluster.ledgers.get(node):
                usable, cpu_milli = _traits(self._cluster.nodes.get(node))
                self._plain[node] = room_of(ledger, self.held(ledger), usable=usable, cpu_milli=cpu_milli)
                self._table.put(self._plain[node], usual=not ledger.nominations)
            else:
                self._plain.pop(node, None)
                self._table.remove(node)

    def held(self, ledger: Ledger, inside: tuple[str, str] | None = None) -> list[Share]:
        """What is held on a node and not yet in its ledger; `inside` is a reservation's namespace and name."""
        return [
            share
            for uid, hold in self._holds_on.get(ledger.name, {}).items()
            if uid not in ledger.holder_uids and _reservation_of(hold.ask) == inside
            for share in hold.devices
        ]

    def headroom(self, ask: Ask) -> Headroom:
        """What the quotas leave once the holds have become charges."""
        left = UNLIMITED if ask.request.lease else self._cluster.headroom(ask.holder.namespace)
        return left if left is UNLIMITED else left.less(*self._held_in.get(ask.holder.namespace, (0, 0)))

    def hold(self, ask: Ask, node: str, devices: Shares, lapses_at: float) -> None:
        self.release(ask.holder.uid)
        hold = self.holds[ask.holder.uid] = Hold(ask, node, devices, lapses_at)
        self._holds_on.setdefault(node, {})[ask.holder.uid] = hold
        self._count(hold, 1)

    def release(self, uid: str) -> None:
        if hold := self.holds.pop(uid, None):
            del self._holds_on[hold.node][uid]
            if not self._holds_on[hold.node]:
                del self._holds_on[hold.node]
            self._count(hold, -1)
            self._on_change(hold.node)

    def release_lapsed(self, now: float) -> None:
        for uid in [uid for uid, hold in self.holds.items() if hold.lapses_at <= now]:
            self.release(uid)

    def _count(self, hold: Hold, sign: int) -> None:
        self._stale.add(hold.node)
        if hold.ask.request.lease is None:
            namespace = hold.ask.holder.namespace
            mib, leases = self._held_in.pop(namespace, (0, 0))
            if leases + sign:
                self._held_in[namespace] = mib + sign * total_mib(hold.devices), leases + sign

    def _exact(self, ask: Ask, node: str) -> Room:
        ledger = self._cluster.ledgers.items[node]
        usable, cpu_milli = _traits(self._cluster.nodes.get(node))
        return room_for(ask, ledger, self.held(ledger, _reservation_of(ask)), usable=usable, cpu_milli=cpu_milli)

    def _ledger_changed(self, old: Ledger | None, new: Ledger | None) -> None:
        if ledger := new or old:
            (self._with_nominations.add if new and new.nominations else self._with_nominations.discard)(ledger.name)
            (self._with_reservations.add if new and new.reservations else self._with_reservations.discard)(ledger.name)
            self._changed(ledger.name)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if (node := new or old) and _traits(old) != _traits(new):
            self._changed(node.name)

    def _changed(self, node: str) -> None:
        self._stale.add(node)
        self._on_change(node)


def _traits(node: Node | None) -> tuple[bool, int]:
    return (node.usable, node.cpu_milli) if node else (False, 0)


def _reservation_of(ask: Ask) -> tuple[str, str] | None:
    return (ask.holder.namespace, ask.request.lease) if ask.request.lease else None
