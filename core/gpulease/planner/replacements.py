"""Seats the replacements of pods that are to be moved, in room that is free now.

A replacement is taken to be like its pod. Its seat must do in all that kube-scheduler will check, and in its accounts.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain

from msgspec.structs import replace

from gpulease.model.account import Cost, Headroom
from gpulease.model.ask import Ask
from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger
from gpulease.model.move import Move
from gpulease.model.request import Policy
from gpulease.model.shares import total_mib
from gpulease.planner.answers import Relocation
from gpulease.planner.neighbours import Neighbours
from gpulease.planner.seating import Seat, Seating, Site, by_node, cost_of_seats
from gpulease.planner.sites import Sites
from gpulease.planner.snapshot import Snapshot
from gpulease.rules import placement
from gpulease.rules.booking import cards_for
from gpulease.rules.ranking import nominations_ahead
from gpulease.rules.room import room_less


class Replacements:
    """It is made for one search, and works out each kind of pod's view of the nodes once."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._sites: dict[tuple[object, ...], list[Site]] = {}
        self._asks: dict[str, Ask] = {}  # by grant id

    def has_room_elsewhere(self, ledger: Ledger, grant: Grant) -> bool:
        """A quick test, which disregards accounts and other pods."""
        ask, own = self._ask(ledger, grant), tuple(share.uuid for share in grant.devices)
        request = replace(ask.request, exclude_uuids=(*ask.request.exclude_uuids, *own))
        return any(placement.choose(request, site.room) for site in self._sites_for(ask))

    def seat(
        self,
        moving: Sequence[tuple[Ledger, Grant]],
        beside: Seating = (),
        closed: Collection[str] = (),
        paid: Seating = (),
    ) -> list[Relocation]:
        """Seats them, the largest first, until one finds no seat.

        The seats `beside` are taken, and those in `paid` are about to be charged. The `closed` nodes are not used.
        """
        snapshot, found = self._snapshot, list[Relocation]()
        neighbours = self._neighbours(moving, beside)
        costs = [(seat.member.holder.namespace, cost_of_seats([seat])) for seat in paid]
        for ledger, grant in sorted(moving, key=lambda pair: -total_mib(pair[1].entitled)):
            ask, namespace = self._ask(ledger, grant), grant.holder.namespace
            left = snapshot.headroom_after_assumptions(ask)
            for payer, cost in costs:
                left = left.less_of(cost, payer, namespace)
            taken = by_node([*beside, *(relocation.seat for relocation in found)])
            if (seat := self._best(ask, grant, taken, closed, left, neighbours)) is None:
                break
            if neighbours:
                neighbours.add(seat.member, seat.node)
            found.append(Relocation(ask, seat))
            costs += [(namespace, Cost.total([cost_of_seats([seat]), -Cost.of(ledger, grant.devices)]))]
        return found

    def can_still_use(self, ledger: Ledger, grant: Grant, target: Ledger, move: Move) -> bool:
        """Whether the room that is kept would do now, although no ledger keeps CPU or RAM."""
        ask = self._ask(ledger, grant)
        sites, neighbours = Sites(self._snapshot, ask).now([target.name]), self._neighbours([(ledger, grant)], ())
        is_allowed = not neighbours or neighbours.allow(ask.members[0], target.name)
        is_admitted = not self._snapshot.headroom(ask).refusal(Cost.of(target, move.devices))
        usable = {card.uuid for site in sites if site.takes(ask.members[0]) for card in cards_for(ask, site.room.cards)}
        return is_allowed and is_admitted and usable >= {share.uuid for share in move.devices}

    def _best(
        self,
        ask: Ask,
        grant: Grant,
        taken: Mapping[str, Seating],
        closed: Collection[str],
        left: Headroom,
        neighbours: Neighbours | None,
    ) -> Seat | None:
        """A moved pod packs whatever its policy, since a move is for making room."""
        member, own = ask.members[0], tuple(share.uuid for share in grant.devices)
        request = replace(
            ask.request, policy=Policy.PACK, node_policy=Policy.PACK, exclude_uuids=(*ask.request.exclude_uuids, *own)
        )
        sites = (
            site.less(taken.get(site.node.name, ())) for site in self._sites_for(ask) if site.node.name not in closed
        )
        rooms = (
            site.room
            for site in sites
            if site.takes(member) and (not neighbours or neighbours.allow(member, site.node.name))
        )
        room = placement.best(request, rooms, left, ask.cpu_milli) if left.budget_mib >= 1 else None
        return Seat.on(room, member, placement.choose(request, room, left)) if room else None

    def _ask(self, ledger: Ledger, grant: Grant) -> Ask:
        """The replacement's. It has the move that is planned for it, as yet without an id or room."""
        if grant.id not in self._asks:
            pod = self._snapshot.pod(grant.holder)
            ask = pod.ask if pod else None
            assert ask is not None
            move = Move("", grant.holder, grant.id, ledger.name, ask.lineage, (), 0.0)
            self._asks[grant.id] = replace(ask, move=move, after_yield=False)
        return self._asks[grant.id]

    def _sites_for(self, ask: Ask) -> list[Site]:
        member = ask.members[0]
        if (key := (member.kind, ask.priority, ask.holder.namespace)) not in self._sites:
            sites = Sites(self._snapshot, replace(ask, move=None))
            nodes = sorted(self._snapshot.ledgers.items) if sites.volumes_are_ready(member) else []
            found = (self._without_nominated(site, ask) for site in sites.now(nodes))
            self._sites[key] = [
                site for site in found if site.takes(member) and placement.choose(ask.request, site.room)
            ]
        return self._sites[key]

    def _without_nominated(self, site: Site, ask: Ask) -> Site:
        """A replacement takes no room that is kept for a waiter, whatever their ranks."""
        ledger = self._snapshot.ledgers.items[site.node.name]
        ahead = nominations_ahead(ledger, self._snapshot.rooms.as_on(ask, ledger)) if ledger.nominations else []
        behind = [
            share for kept in ledger.nominations if kept not in ahead and not kept.target for share in kept.devices
        ]
        return replace(site, room=room_less(site.room, behind)) if behind else site

    def _neighbours(self, moving: Sequence[tuple[Ledger, Grant]], beside: Seating) -> Neighbours | None:
        """The rules about other pods, as they will be once the moved pods have gone."""
        snapshot, gone = self._snapshot, {grant.holder.uid for _, grant in moving}
        members = [self._ask(ledger, grant).members[0] for ledger, grant in moving]
        has_rules, expected = any(member.demands.minds_neighbours for member in members), snapshot.loads.expected()
        loads = snapshot.loads.all(expected) if has_rules else snapshot.loads.with_anti_affinity(expected)
        staying = (load for load in loads if load.uid not in gone)
        coming = (seat.member.load_on(seat.node) for seat in beside)
        return Neighbours(members, chain(staying, coming), snapshot.nodes.items, snapshot.namespaces.items) or None
