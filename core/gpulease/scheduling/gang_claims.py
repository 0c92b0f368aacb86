"""The room to nominate for a gang, on all of its nodes at once. Member by member, it applies the rules for a pod."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from gpulease.kube.cluster import Cluster
from gpulease.model.ask import Ask
from gpulease.model.gang import Member
from gpulease.model.ledger import Grant, Ledger, Shares, total_mib
from gpulease.model.team import added
from gpulease.rules import placement, seating, victims
from gpulease.rules.nomination import refunded
from gpulease.rules.quota import Headroom, is_charged
from gpulease.rules.room import Room
from gpulease.rules.seating import Seat, Seating
from gpulease.rules.victims import Evictability
from gpulease.scheduling.evictability import EvictabilityIndex
from gpulease.scheduling.gang_sites import Sites
from gpulease.scheduling.rooms import Rooms


class Claim(NamedTuple):
    """The room on one node, and who must leave it."""

    devices: Shares
    victims: tuple[Grant, ...] = ()


class Claims(NamedTuple):
    """All that a gang needs."""

    by_node: dict[str, Claim]
    guaranteed: bool

    @property
    def cost(self) -> int:
        return victims.headcount(grant for claim in self.by_node.values() for grant in claim.victims)


class _Option(NamedTuple):
    """One member's seat on one node."""

    cost: tuple[Any, ...]
    seat: Seat
    victims: tuple[Grant, ...] = ()


class _Options:
    """Each kind of member's option on each node, worked out again only where something has changed."""

    def __init__(self, nodes: list[str], find: Callable[[Member, str], _Option | None]) -> None:
        self.seats: dict[str, list[Seat]] = {}  # taken so far, by node
        self._nodes, self._find = nodes, find
        self._known: dict[str, dict[str, _Option | None]] = {}  # by node, then kind

    def cheapest_first(self, member: Member) -> Iterator[_Option]:
        for node in self._nodes:
            if member.kind not in (known := self._known.setdefault(node, {})):
                known[member.kind] = self._find(member, node)
        found = filter(None, (self._known[node][member.kind] for node in self._nodes))
        return iter(sorted(found, key=lambda option: (option.cost, option.seat.node not in self.seats)))

    def take(self, seat: Seat) -> None:
        self.seats.setdefault(seat.node, []).append(seat)
        self.forget(seat.node)

    def forget(self, node: str) -> None:
        self._known.pop(node, None)


async def claims_by_preempting(
    cluster: Cluster, rooms: Rooms, index: EvictabilityIndex, ask: Ask, left: Headroom
) -> Claims | None:
    """None unless all of the gang would then fit."""
    asks = [replace(ask, guaranteed=True), ask] if left.guarantee else [ask]
    found = [await _Preemption(Sites(cluster, rooms, each), index, left).claims() for each in asks]
    return min(filter(None, found), key=lambda claims: claims.cost, default=None)


class _Preemption:
    """One search for victims. They come to count as leaving, and with a place, so do the others of its gang."""

    def __init__(self, sites: Sites, index: EvictabilityIndex, left: Headroom) -> None:
        self._sites, self._ask, self._left = sites, sites.ask, left
        self._rules = {name: index.of(ledger, sites.ask) for name, ledger in sites.ledgers.items()}
        self._held: dict[str, list[tuple[Ledger, Grant]]] = {}  # by holder UID
        for ledger in sites.ledgers.values():
            for grant in ledger.outer_grants:
                self._held.setdefault(grant.holder.uid, []).append((ledger, grant))
        self._options = _Options(sites.names, self._option)
        self._victims: dict[str, list[tuple[Ledger, Grant]]] = {}  # by holder UID, in the order of their choice
        self._spent = Counter[str]()  # of disruption budgets

    async def claims(self) -> Claims | None:
        for member in seating.hardest_first(self._ask.members, self._sites.now()):
            if (option := next(filter(self._is_affordable, self._options.cheapest_first(member)), None)) is None:
                return None
            self._take(option)
            await asyncio.sleep(0)
        # The gang will be seated by `seat_all`, so that must find the room before anybody is evicted for it.
        sites = [self._sites.without(name, self._gone(name)) for name in self._options.seats]
        left = self._refunded(())
        seats = seating.seat_all(self._ask.members, sites, left.within_guarantee if self._ask.guaranteed else left)
        on = seating.by_node(seats)
        for uid in reversed(list(self._victims)):
            spared = self._victims.pop(uid)
            nodes = on.keys() & {ledger.name for ledger, _ in spared}
            if not (all(self._sites.without(n, self._gone(n)).holds(on[n]) for n in nodes) and self._admits(seats, ())):
                self._victims[uid] = spared
        overused = (node for node, ledger in self._sites.ledgers.items() if ledger.has_excess)
        if not seats or not (any(map(self._gone, on)) or on.keys() & overused):
            return None
        claims = {node: self._claim(node, seats) for node, seats in on.items() if any(each.devices for each in seats)}
        return Claims(claims, self._ask.guaranteed) if self._covers_victims(claims) else None

    def _option(self, member: Member, node: str) -> _Option | None:
        taken, gone = self._options.seats.get(node, []), self._gone(node)
        if member.request is None or node not in self._rules:
            site = self._sites.without(node, gone).less(taken)
            return _Option((0, []), Seat(member, node)) if site.takes(member) else None
        ask, rules = replace(self._ask, request=member.request), self._rules_on(node)
        assumed = [*self._sites.assumed_on(node), *(share for each in taken for share in each.devices)]
        if (plan := victims.plan(ask, self._sites.ledgers[node], rules, assumed)) is None:
            return None
        site = self._sites.without(node, {*gone, *(grant.id for grant in plan.victims)}).less(taken)
        return _Option(plan.cost, site.seat(member, plan.devices), plan.victims) if site.takes(member) else None

    def _rules_on(self, node: str) -> Evictability:
        rules = self._rules[node]
        allowed = {budget: count - self._spent[budget] for budget, count in rules.allowed.items()}
        return replace(rules, leaving=self._gone(node), allowed=allowed)

    def _gone(self, node: str) -> set[str]:
        if node not in self._rules:
            return set()
        chosen = (each.id for each in self._sites.ledgers[node].outer_grants if each.holder.uid in self._victims)
        return {*self._rules[node].leaving, *chosen}

    def _take(self, option: _Option) -> None:
        self._options.take(option.seat)
        for grant in (each for each in option.victims if each.holder.uid not in self._victims):
            self._victims[grant.holder.uid] = self._held[grant.holder.uid]
            self._spent.update(spends := self._rules[option.seat.node].spends.get(grant.id, ()))
            for node in self._rules if spends else (ledger.name for ledger, _ in self._held[grant.holder.uid]):
                self._options.forget(node)

    def _is_affordable(self, option: _Option) -> bool:
        seats = [option.seat, *(each for taken in self._options.seats.values() for each in taken)]
        return self._admits(seats, option.victims)

    def _admits(self, seats: Seating, more_victims: tuple[Grant, ...]) -> bool:
        left = self._refunded(more_victims)
        return _within(left, seats) and (not self._ask.guaranteed or left.guarantees(added(e.cards for e in seats)))

    def _refunded(self, more_victims: tuple[Grant, ...]) -> Headroom:
        left = self._left
        for uid in {*self._victims, *(grant.holder.uid for grant in more_victims)}:
            for ledger, grant in self._held[uid]:
                left = refunded(left, self._ask.holder.namespace, grant, ledger) if is_charged(grant) else left
        return left

    def _claim(self, node: str, seats: Seating) -> Claim:
        outer = self._sites.ledgers[node].outer_grants
        named = (
            each for each in outer if each.holder.uid in self._victims and each.id not in self._rules[node].leaving
        )
        return Claim(tuple(share for each in seats for share in each.devices), tuple(named))

    def _covers_victims(self, claims: dict[str, Claim]) -> bool:
        """A victim that is needed only for its charge, or on a node without a claim, would never be told to stop."""
        return self._victims.keys() <= {grant.holder.uid for claim in claims.values() for grant in claim.victims}


async def claims_by_waiting(cluster: Cluster, rooms: Rooms, ask: Ask, left: Headroom) -> Claims | None:
    """The cards that are nearest to having room, on nodes that keep room for nobody else."""
    sites = Sites(cluster, rooms, ask)
    now = {site.node.name: site for site in sites.now()}

    def find(member: Member, node: str) -> _Option | None:
        ledger, taken = sites.ledgers.get(node, Ledger(node)), options.seats.get(node, [])
        later = sites.without(node, {grant.id for grant in ledger.grants}).less(taken)
        if not later.takes(member) or (member.request and ledger.nominations):
            return None
        if (request := member.request) is None:
            return _Option((0,), Seat(member, node))
        usable = {card.uuid for card in later.room.cards if placement.shortfall(request, card) == (0, 0)}
        room = Room(node, (card for card in now[node].less(taken).room.cards if card.uuid in usable))
        nearest = placement.nearest_cards(request, room)
        return nearest and _Option((nearest[0],), later.seat(member, placement.shares_on(request, nearest[1])))

    options, seats = _Options(sites.names, find), list[Seat]()
    for member in seating.hardest_first(ask.members, now.values()):
        option = next((each for each in options.cheapest_first(member) if _within(left, [*seats, each.seat])), None)
        if option is None:
            return None
        options.take(option.seat)
        seats.append(option.seat)
        await asyncio.sleep(0)
    devices = {node: tuple(s for each in on for s in each.devices) for node, on in seating.by_node(seats).items()}
    claims = {node: Claim(shares) for node, shares in devices.items() if shares}
    return Claims(claims, left.guarantees(added(each.cards for each in seats))) if claims else None


def _within(left: Headroom, seats: Seating) -> bool:
    leases, mib = sum(bool(each.devices) for each in seats), sum(total_mib(each.devices) for each in seats)
    return leases <= left.leases and left.refusal(mib, added(each.cards for each in seats)) is None
