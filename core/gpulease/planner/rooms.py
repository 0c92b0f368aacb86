"""Every node's room, kept ready for filter, and the assumptions made about it.

kube-scheduler filters the next pod before the last one is bound, so this process assumes the room that it expects a
request to take. Assumptions only prevent wasted binds: the ledger decides.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpulease.model.account import Headroom
from gpulease.model.ask import Ask
from gpulease.model.cards import Cards, added
from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger
from gpulease.model.node import Node
from gpulease.model.nomination import Nomination
from gpulease.model.pod import Pod
from gpulease.model.reasons import Reason
from gpulease.model.shares import Share, total_mib
from gpulease.model.store import Index, Store, key_of
from gpulease.planner.loads import Loads
from gpulease.planner.rights import Rights
from gpulease.planner.seating import Seat, Seating
from gpulease.planner.standings import Standings
from gpulease.rules import placement
from gpulease.rules.accounts import is_chargeable
from gpulease.rules.booking import explainer, room_for
from gpulease.rules.room import Room, room_of

if TYPE_CHECKING:
    from gpulease.planner.room_table import RoomTable, Scan

# This many rooms are judged one by one sooner than numpy is set to work on them.
_FEW_NODES = 16


@dataclass(slots=True)
class Assumption:
    """Room that a request is expected to take, until it is bound or `expires_at` has passed."""

    ask: Ask
    seat: Seat
    expires_at: float


@lru_cache(maxsize=8192)
def _no_room(node: str) -> Room:
    return Room(node)


class _ByNode(dict[str, Room]):
    """A node without a ledger has a room without cards."""

    def __missing__(self, node: str) -> Room:
        return _no_room(node)


class Rooms:
    """What is free on each node, less what this process has assumed. A room is worked out again when it changes."""

    def __init__(
        self,
        nodes: Store[Node],
        ledgers: Store[Ledger],
        standings: Standings,
        loads: Loads,
        rights: Rights,
        replicas: Index[Pod],
    ) -> None:
        self.assumptions: dict[str, Assumption] = {}  # by holder UID; a gang's later parts by `_part_key`
        self.on_change: Callable[[str], None] = lambda _: None  # called with a node where room may have appeared
        # A scheduler sets this before the first ledger comes. Other callers need not load numpy.
        self.table: RoomTable | None = None
        self._nodes, self._ledgers, self._standings, self._loads = nodes, ledgers, standings, loads
        self._rights, self._replicas = rights, replicas
        self._assumed_on: dict[str, dict[str, Assumption]] = {}  # by node
        self._assumed_in: dict[str, tuple[int, int]] = {}  # MiB and leases, by namespace
        self._plain = _ByNode()  # the rooms without regard to nominations and reservations
        self._stale: set[str] = set()
        self.with_nominations: set[str] = set()  # or with moves
        self._with_reservations: set[str] = set()
        self._nodes_of_parkable: dict[str, set[str]] = {}  # by the UID of a pod that has offered to be parked
        ledgers.listen(self._ledger_changed)
        nodes.listen(self._node_changed)

    def of(self, ask: Ask, nodes: Iterable[str]) -> list[Room]:
        if ask.request.lease:
            return [self._exact(ask, node) if node in self._with_reservations else _no_room(node) for node in nodes]
        if ask.grows:
            return [self._exact(ask, node) if self._ledgers.get(node) else _no_room(node) for node in nodes]
        self.refresh()
        nominated, with_parked, with_siblings = self.with_nominations, self._rights.nodes, self._sibling_nodes(ask)
        if not (nominated or with_parked or with_siblings):
            return list(map(self._plain.__getitem__, nodes))
        return [
            self._exact(ask, node)
            if node in nominated or node in with_parked or node in with_siblings
            else self._plain[node]
            for node in nodes
        ]

    def as_on(self, ask: Ask, ledger: Ledger) -> Ask:
        """Returns the ask with all that depends on one node: its rank there, the rights that bind it, its siblings."""
        ask = self._standings.ranked_on(ask, ledger)
        rights, sibling_cards = self._rights.against(ask, ledger), self._sibling_cards(ask, ledger)
        is_same = (rights, sibling_cards) == (ask.rights, ask.sibling_cards)
        return ask if is_same else replace(ask, rights=rights, sibling_cards=sibling_cards)

    def shortlist(self, ask: Ask, nodes: Sequence[str], left: Headroom) -> list[Room]:
        """The rooms among which the best for this request is."""
        if self.table is None or len(nodes) <= _FEW_NODES:
            return self.of(ask, nodes)
        return self.of(ask, self._scan(ask, nodes, left).shortlist)

    def refusals(self, ask: Ask, nodes: Sequence[str], left: Headroom) -> dict[str, Reason]:
        """Returns each node's reason, for a request that fits on none of them."""
        explain = explainer(ask.request, left)
        if self.table is None or len(nodes) <= _FEW_NODES:
            return {room.node: explain(room) for room in self.of(ask, nodes)}
        scan = self._scan(ask, nodes, left)
        samples = scan.samples
        by_kind = dict(zip(samples, map(explain, self.of(ask, samples.values())), strict=True))
        refusals = dict(zip(scan.nodes, map(by_kind.__getitem__, scan.kinds.tolist()), strict=True))
        refusals.update((room.node, explain(room)) for room in self.of(ask, scan.slow_path))
        return refusals

    def fitting(self, ask: Ask, nodes: Sequence[str], left: Headroom) -> list[str]:
        """Returns the nodes that fit, in no order. It needs the table."""
        scan = self._scan(ask, nodes, left)
        return [*scan.fitting, *self._scores(ask, scan.slow_path, left)]

    def ranks(self, ask: Ask, nodes: Sequence[str], left: Headroom) -> dict[str, int]:
        """Ranks the nodes that fit, from 0 for the best. It needs the table."""
        scan = self._scan(ask, nodes, left)
        return scan.ranks(self._scores(ask, scan.slow_path, left))

    def _scan(self, ask: Ask, nodes: Sequence[str], left: Headroom) -> "Scan":
        assert self.table is not None
        self.refresh()
        return self.table.scan(ask.request, nodes, left, ask.cpu_milli, self._sibling_nodes(ask))

    def _scores(self, ask: Ask, nodes: Sequence[str], left: Headroom) -> dict[str, placement.Score]:
        """Judges the nodes one by one, and leaves out those that do not fit."""
        scored = ((room.node, placement.score(ask.request, room, left, ask.cpu_milli)) for room in self.of(ask, nodes))
        return {node: score for node, score in scored if score}

    def refresh(self) -> None:
        while self._stale:
            node = self._stale.pop()
            if ledger := self._ledgers.get(node):
                usable, cpu_milli = _node_facts(self._nodes.get(node))
                self._plain[node] = room_of(ledger, self.assumed_on(ledger), usable=usable, cpu_milli=cpu_milli)
                if self.table:
                    self.table.put(
                        self._plain[node], fast_path=not (ledger.nominations or ledger.moves or ledger.parked)
                    )
            else:
                self._plain.pop(node, None)
                if self.table:
                    self.table.remove(node)

    def assumed_on(self, ledger: Ledger, inside: tuple[str, str] | None = None) -> list[Share]:
        """What is assumed on a node and not yet in its ledger; `inside` is a reservation's namespace and name."""
        return [
            share
            for assumption in self._assumed_on.get(ledger.name, {}).values()
            if (assumption.ask.grows or assumption.ask.holder.uid not in ledger.holder_uids)
            and _reservation_of(assumption.ask) == inside
            for share in assumption.seat.devices
        ]

    def assumed_in(self, namespace: str) -> tuple[int, int]:
        """The MiB and the leases that the namespace's quotas are about to be charged."""
        return self._assumed_in.get(namespace, (0, 0))

    def possible_costs(self, ask: Ask, nodes: Iterable[str]) -> set[Cards]:
        if ask.is_gang:
            return self._costs_of_gang(ask, list(nodes))
        alike = not placement.named_uuids(ask.request)
        samples = {(alike and room.kind) or room.node: room for room in self.of(ask, nodes)}
        return {cards for room in samples.values() for cards in placement.possible_costs(ask.request, room)}

    def _costs_of_gang(self, ask: Ask, nodes: list[str]) -> set[Cards]:
        """Returns one cost for each model, with all those members on it that can use it."""
        counts = Counter(member.request for member in ask.members if member.request)
        costs = {request: sorted(self.possible_costs(ask.with_request(request), nodes)) for request in counts}
        models = {cards[0][0] for options in costs.values() for cards in options} if all(costs.values()) else ()
        return {
            added(
                min(costs[request], key=lambda cards: cards[0][0] != model) * count for request, count in counts.items()
            )
            for model in models
        }

    def assume(self, ask: Ask, seats: Seating, expires_at: float) -> None:
        self.forget(ask.holder.uid)
        for number, seat in enumerate(seats):
            key = _part_key(ask.holder.uid, number)
            assumption = self.assumptions[key] = Assumption(ask, seat, expires_at)
            self._assumed_on.setdefault(seat.node, {})[key] = assumption
            self._count(assumption, 1)
            if self._standings.active and is_chargeable(ask):
                self._standings.assume(key, ask, seat.node, seat.cards)
        if ask.is_gang:
            self._loads.expect(ask.holder.uid, (seat.member.load_on(seat.node) for seat in seats))

    def forget(self, uid: str) -> None:
        number = 0
        while assumption := self.assumptions.pop(key := _part_key(uid, number), None):
            del self._assumed_on[assumption.seat.node][key]
            if not self._assumed_on[assumption.seat.node]:
                del self._assumed_on[assumption.seat.node]
            self._count(assumption, -1)
            self._standings.forget(key, assumption.ask)
            self._loads.expect(uid, ())
            self.on_change(assumption.seat.node)
            number += 1

    def forget_expired(self, now: float) -> None:
        for uid in [uid for uid, assumption in self.assumptions.items() if assumption.expires_at <= now]:
            self.forget(uid)

    def _count(self, assumption: Assumption, sign: int) -> None:
        self._stale.add(assumption.seat.node)
        if is_chargeable(assumption.ask) and assumption.seat.devices:
            namespace = assumption.ask.holder.namespace
            mib, leases = self._assumed_in.pop(namespace, (0, 0))
            if leases + sign:
                self._assumed_in[namespace] = mib + sign * total_mib(assumption.seat.devices), leases + sign

    def _exact(self, ask: Ask, node: str) -> Room:
        ledger = self._ledgers.items[node]
        usable, cpu_milli = _node_facts(self._nodes.get(node))
        ask = self.as_on(ask, ledger)
        if not (
            ledger.nominations or ledger.moves or ask.rights or ask.sibling_cards or ask.grows or ask.request.lease
        ):
            return self._plain[node]
        return room_for(ask, ledger, self.assumed_on(ledger, _reservation_of(ask)), usable=usable, cpu_milli=cpu_milli)

    def _siblings(self, ask: Ask) -> Mapping[str, Pod]:
        """The pods of its controller by UID, for a pod that parks. It is one of them itself."""
        return self._replicas.groups.get(key_of(ask.holder.namespace, ask.controller), {}) if ask.controller else {}

    def _sibling_nodes(self, ask: Ask) -> set[str]:
        if not ask.controller:
            return set()
        assumed = (
            assumption.seat.node
            for assumption in self.assumptions.values()
            if assumption.ask.controller == ask.controller
        )
        booked = (node for uid in self._siblings(ask) for node in self._nodes_of_parkable.get(uid, ()))
        return {*assumed, *booked} & self._ledgers.items.keys()

    def _sibling_cards(self, ask: Ask, ledger: Ledger) -> tuple[str, ...]:
        """A sibling counts as soon as room is assumed or nominated for it, since replicas come together."""
        if not ask.controller:
            return ()
        siblings, assumed = self._siblings(ask), self._assumed_on.get(ledger.name, {})
        places = {uid: made.seat.devices for uid, made in assumed.items() if made.ask.controller == ask.controller}
        entries: list[Nomination | Grant] = [*ledger.nominations, *ledger.grants]
        for entry in entries:
            if (sibling := siblings.get(entry.holder.uid)) and not sibling.leaving:
                places[sibling.uid] = entry.devices
        return tuple(share.uuid for uid, shares in places.items() if uid != ask.holder.uid for share in shares)

    def _ledger_changed(self, old: Ledger | None, new: Ledger | None) -> None:
        if old:
            for uid in {grant.holder.uid for grant in old.grants if grant.parking}:
                self._nodes_of_parkable[uid].discard(old.name)
                if not self._nodes_of_parkable[uid]:
                    del self._nodes_of_parkable[uid]
        if new:
            for grant in (grant for grant in new.grants if grant.parking):
                self._nodes_of_parkable.setdefault(grant.holder.uid, set()).add(new.name)
        if ledger := new or old:
            (self.with_nominations.add if new and (new.nominations or new.moves) else self.with_nominations.discard)(
                ledger.name
            )
            (self._with_reservations.add if new and new.reservations else self._with_reservations.discard)(ledger.name)
            self._changed(ledger.name)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if (node := new or old) and _node_facts(old) != _node_facts(new):
            self._changed(node.name)

    def _changed(self, node: str) -> None:
        self._stale.add(node)
        self.on_change(node)


def _part_key(uid: str, number: int) -> str:
    return f"{uid}#{number}" if number else uid


def _node_facts(node: Node | None) -> tuple[bool, int]:
    return (node.usable, node.cpu_milli) if node else (False, 0)


def _reservation_of(ask: Ask) -> tuple[str, str] | None:
    return (ask.holder.namespace, ask.request.lease) if ask.request.lease else None
