"""Finds whom a request may displace when what it lacks is room in its own quota, or under its own team's limit.

Its victims can be on any node. They are nominated a node at a time, and each round is planned from the ledgers again.
This counts what the ledgers hold and not the charges, since those are refunded a moment after their grants go.
"""

import math
from collections.abc import Iterator, Sequence

from gpulease.model.account import Account, Cost
from gpulease.model.ask import Ask
from gpulease.model.cards import Cards
from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger
from gpulease.planner import victims
from gpulease.planner.answers import FitsAfter
from gpulease.planner.seating import Seat, cost_of_seats
from gpulease.planner.snapshot import Snapshot
from gpulease.planner.victims import Evictability, Shortage
from gpulease.rules import placement
from gpulease.rules.accounts import refund_for

_Held = Sequence[tuple[Ledger, Grant]]


def has_displaceable_holders(snapshot: Snapshot, ask: Ask) -> bool:
    if not (ask.may_preempt and snapshot.settings.preemption):
        return False
    return any(account.holders_give_way for account in snapshot.accounts(ask)) and any(
        victims.displacement_reason(ask, grant) for _, grant in _held(snapshot, ask)
    )


def free_seats(snapshot: Snapshot, ask: Ask, offered: Sequence[str]) -> list[FitsAfter]:
    """Where it could go if its accounts admitted it: one seat for each cost that it can have."""
    seats: dict[Cards, Seat] = {}
    for room in snapshot.rooms.of(ask, offered):
        models = {card.model for card in room.cards} if placement.choose(ask.request, room) else ()
        for model in sorted(models):
            preferred = [card.uuid for card in room.cards if card.model == model]
            seat = Seat.on(room, ask.members[0], placement.choose(ask.request, room, prefer=preferred))
            seats.setdefault(seat.cards, seat)
    return [FitsAfter(ask, [seat], {}) for seat in seats.values()]


def make_room_in_accounts(snapshot: Snapshot, ask: Ask, choices: Sequence[FitsAfter]) -> FitsAfter | None:
    """The cheapest of the choices, with its victims on the first of the nodes that have any."""
    held = _held(snapshot, ask)
    ledgers = {ledger.name: ledger for ledger, _ in held}
    rules = victims.joined(snapshot.holders.evictability(ledger, ask) for ledger in ledgers.values())
    options = [
        (chosen, choice)
        for choice in choices
        if (chosen := _victims_for(snapshot, ask, choice, held, rules)) is not None
    ]
    chosen, choice = min(options, key=lambda option: rules.cost(option[0]), default=([], None))
    if choice is None or not chosen:
        return None
    first_node = next(ledger.name for ledger, grant in held if grant.id == chosen[0].id)
    units = {grant.unit for grant in chosen}
    named = tuple(grant for grant in ledgers[first_node].outer_grants if grant.unit in units)
    return FitsAfter(ask, choice.seats, {first_node: named}, in_account=True)


def _held(snapshot: Snapshot, ask: Ask) -> _Held:
    namespaces = {namespace for account in snapshot.accounts(ask) for namespace in snapshot.namespaces_of(account)}
    holdings = snapshot.standings.held_in(sorted(namespaces))
    located = ((snapshot.ledgers.items[holding.node], holding.id) for holding in holdings)
    return [(ledger, grant) for ledger, grant_id in located if (grant := ledger.grant(grant_id))]


def _victims_for(
    snapshot: Snapshot, ask: Ask, choice: FitsAfter, held: _Held, rules: Evictability
) -> list[Grant] | None:
    ahead = snapshot.account_nominations_ahead(ask)
    going = {*rules.leaving, *(victim for nomination in ahead for victim in nomination.victims)}
    going |= {grant.id for grants in choice.victims.values() for grant in grants}
    own = cost_of_seats(choice.seats)._replace(leases=int(not ask.grows))
    # Each use is a namespace and what it will take, if nobody more gives way.
    uses = [(ask.holder.namespace, own)]
    uses += [(nomination.holder.namespace, snapshot.cost_of(nomination, nomination.target)) for nomination in ahead]
    for ledger, grant in held:
        cost = Cost(leases=int(grant.parks)) if grant.id in going else Cost.of(ledger, grant.devices)
        uses.append((grant.holder.namespace, cost))
    staying = [(ledger, grant) for ledger, grant in held if grant.id not in going]
    shortages: list[Shortage] = []
    for account in snapshot.accounts(ask):
        members = set(snapshot.namespaces_of(account))
        total = Cost.total(cost for namespace, cost in uses if namespace in members)
        short = list(_shortages(account, own, total, [pair for pair in staying if pair[1].holder.namespace in members]))
        if short and not account.holders_give_way:
            return None
        shortages += short
    return victims.fewest(shortages, [grant for _, grant in staying if rules.can_end(ask, grant)], rules)


def _shortages(account: Account, own: Cost, total: Cost, staying: _Held) -> Iterator[Shortage]:
    """Yields by how much each limit that the request needs would be passed, and what each holder would free of it."""
    refunds = [(grant.unit, account.measure(refund_for(grant, ledger))) for ledger, grant in staying]
    amounts = zip(account.limits, account.measure(own), account.measure(total), strict=True)
    for measure, (limit, needed, taken) in enumerate(amounts):
        if needed and taken > limit < math.inf:
            freed_by: dict[str, int] = {}
            for unit, refund in refunds:
                freed_by[unit] = freed_by.get(unit, 0) + refund[measure]
            yield Shortage(taken - limit, freed_by)
