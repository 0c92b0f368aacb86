"""Finds whom a request may displace when what it lacks is room in its own quota, or under its own team's limit.

Its victims can be on any node. They are nominated a node at a time, and each round is planned from the ledgers again.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from gpulease.kube.cluster import Cluster
from gpulease.model.ask import Ask
from gpulease.model.ledger import Grant, Ledger, Shares, total_mib
from gpulease.model.team import Cards, Team, cards_of
from gpulease.rules import placement, victims
from gpulease.rules.quota import Account, Headroom
from gpulease.rules.victims import Evictability
from gpulease.scheduling.preemption import PreemptionPlanner
from gpulease.scheduling.rooms import Rooms


class Place(Struct, frozen=True):
    """Where the request could go if its accounts admitted it, and who would have to give way there."""

    node: str
    devices: Shares
    victims: Sequence[Grant] = ()


class AccountPlan(Struct, frozen=True):
    """The victims on the first of the nodes that have any."""

    node: str
    victims: tuple[str, ...]
    place: Place


class _Use(Struct, frozen=True):
    """What one grant, or one request, takes."""

    id: str
    namespace: str
    mib: int
    cards: Cards
    keeps_lease: bool = False


def gives_way(account: Account) -> bool:
    return account.swept and (isinstance(account, Team) or account.preempt_within)


class AccountPlanner:
    """It counts what the ledgers hold and not the charges, since those are refunded a moment after their grants go."""

    def __init__(self, cluster: Cluster, rooms: Rooms, planner: PreemptionPlanner) -> None:
        self._cluster, self._rooms, self._planner = cluster, rooms, planner

    async def plan(self, ask: Ask, nodes: Sequence[str]) -> AccountPlan | None:
        cluster, accounts = self._cluster, self._cluster.accounts(ask)
        if not any(map(gives_way, accounts)) or not self._held(ask, accounts, displaceable=True):
            return None
        places = self._free_places(ask, nodes)
        unbounded = Headroom(guarantee=cluster.standings.spare(ask))
        if not places and (plan := await self._planner.best_plan(ask, nodes, unbounded)):
            places = [Place(plan.node, plan.devices, plan.victims)]

        held = self._held(ask, accounts)
        rules = _joined(self._planner.evictability.of(each, ask) for each in {e.name: e for e, _ in held}.values())
        options = [(found, place) for place in places if (found := self._victims(ask, place, held, rules)) is not None]
        if not options:
            return None
        chosen, place = min(options, key=lambda option: rules.cost(option[0]))
        nodes_of = {grant.id: ledger.name for ledger, grant in held}
        first = nodes_of[chosen[0].id] if chosen else ""
        return AccountPlan(first, tuple(g.id for g in chosen if nodes_of[g.id] == first), place) if first else None

    def _held(self, ask: Ask, accounts: Sequence[Account], *, displaceable: bool = False) -> list[tuple[Ledger, Grant]]:
        cluster, last = self._cluster, accounts[-1]
        namespaces = cluster.standings.members(last) if isinstance(last, Team) else [ask.holder.namespace]
        ledgers = ((cluster.ledgers.items[each.node], each.id) for each in cluster.standings.held_in(namespaces))
        found = ((ledger, grant) for ledger, grant_id in ledgers if (grant := ledger.grant(grant_id)))
        return [each for each in found if not displaceable or victims.displacement_reason(ask, each[1])]

    def _free_places(self, ask: Ask, nodes: Sequence[str]) -> list[Place]:
        """One for each cost that it can have."""
        places: dict[Cards, Place] = {}
        for room in self._rooms.of(ask, nodes):
            models = {card.model for card in room.cards} if placement.choose(ask.request, room) else ()
            for model in sorted(models):
                preferred = [card.uuid for card in room.cards if card.model == model]
                devices = placement.choose(ask.request, room, prefer=preferred)
                places.setdefault(cards_of(self._cluster.ledgers.items[room.node], devices), Place(room.node, devices))
        return list(places.values())

    def _victims(
        self, ask: Ask, place: Place, held: Sequence[tuple[Ledger, Grant]], rules: Evictability
    ) -> list[Grant] | None:
        cluster, ahead = self._cluster, self._cluster.quota_nominations_ahead(ask)
        going = {*rules.leaving, *(each.id for each in place.victims), *(key for _, n in ahead for key in n.victims)}
        staying = [(ledger, grant) for ledger, grant in held if grant.id not in going or grant.parks]
        uses = [_use(grant, ledger, gone=grant.id in going) for ledger, grant in staying]
        wanted = [(ask.holder, place.node, place.devices), *((n.holder, n.target, n.devices) for _, n in ahead)]
        for holder, node, devices in wanted:
            if (ledger := cluster.ledgers.get(node)) is None:
                return None
            uses.append(_Use("", holder.namespace, total_mib(devices), cards_of(ledger, devices)))
        shortages = []
        for account in cluster.accounts(ask):
            members = cluster.standings.members(account) if isinstance(account, Team) else [account.namespace]
            own = uses[len(staying)]
            short = list(_shortages(account, own, [use for use in uses if use.namespace in members]))
            if short and not gives_way(account):
                return None
            shortages += short
        pool = [grant for _, grant in staying if grant.id not in going and rules.can_end(ask, grant)]
        return victims.fewest(shortages, pool, rules)


def _use(grant: Grant, ledger: Ledger, *, gone: bool) -> _Use:
    devices = () if gone else grant.devices
    return _Use(grant.id, grant.holder.namespace, total_mib(devices), cards_of(ledger, devices), grant.parks)


def _shortages(account: Account, own: _Use, uses: Sequence[_Use]) -> Iterator[tuple[float, Mapping[str, int]]]:
    """By how much each of its limits that the request needs would be passed, and what each grant would free of it."""
    if isinstance(account, Team):
        taken, needs = [(use.id, account.by_entry(use.cards)) for use in uses], account.by_entry(own.cards)
        limits = [
            (e.limit, [(key, each[at]) for key, each in taken]) for at, e in enumerate(account.entries) if needs[at]
        ]
    else:
        kept = sum(use.keeps_lease for use in uses)
        leases = account.leases - kept, [(use.id, 1) for use in uses if not use.keeps_lease]
        limits = [(account.memory_mib, [(use.id, use.mib) for use in uses]), leases]
    for limit, amounts in limits:
        if limit < math.inf and (short := sum(amount for _, amount in amounts) - limit) > 0:
            yield short, dict(amounts)


def _joined(of_nodes: Iterable[Evictability]) -> Evictability:
    parts = list(of_nodes)
    return Evictability(
        {key for each in parts for key in each.leaving},
        {key for each in parts for key in each.unevictable},
        {key: spent for each in parts for key, spent in each.spends.items()},
        {key: left for each in parts for key, left in each.allowed.items()},
    )
