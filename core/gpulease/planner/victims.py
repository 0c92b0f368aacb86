"""Who may displace whom, and the fewest victims that cover what a request lacks.

One search serves for a card's memory and compute, a node's CPU and RAM, and the room in an account.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import Enum, auto
from itertools import product
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpulease.model.ask import Ask, Purpose
from gpulease.model.grant import Grant, ParkState
from gpulease.model.ledger import Ledger
from gpulease.model.reasons import Reason
from gpulease.model.request import Request
from gpulease.model.shares import Share, Shares, seats_for
from gpulease.rules import placement
from gpulease.rules.booking import room_for
from gpulease.rules.parking import is_untouched
from gpulease.rules.room import CardRoom, Room
from gpulease.rules.turns import awake_since


class Standing(Enum):
    """What a grant is to a request."""

    OWN = auto()  # of the same team; without GPUTeams, every grant is
    BORROWED = auto()
    GUARANTEED = auto()


class Evictability(Struct, frozen=True):
    """Which of a node's grants could be ended, and at what cost to disruption budgets. All keys are grant ids."""

    leaving: Collection[str] = ()  # they are ending already, so their memory comes back anyway
    unevictable: Collection[str] = ()  # no eviction would free them
    spends: Mapping[str, Sequence[str]] = {}  # a disruption budget for each pod to evict
    allowed: Mapping[str, int] = {}  # evictions left, by budget

    standings: Mapping[str, Standing] = {}  # of other teams' grants
    turns_over: Collection[str] = ()  # for a wake, the equals that must give way although they work
    turns_to_end: Collection[str] = ()  # those, and the ones that will have to in time
    moving: Collection[str] = ()  # they give way by being moved

    def standing(self, grant: Grant) -> Standing:
        return self.standings.get(grant.id, Standing.OWN)

    def reason(self, ask: Ask, grant: Grant) -> Reason | None:
        if grant.id in self.moving:
            return Reason.MOVED
        return displacement_reason(ask, grant, self.standing(grant), turn_is_over=grant.id in self.turns_over)

    def can_end(self, ask: Ask, grant: Grant) -> bool:
        return ask.may_preempt and grant.id not in self.unevictable and self.reason(ask, grant) is not None

    def harm(self, grant: Grant) -> int:
        """A wake parks a working equal only where other victims do not suffice, and evicts one only after that."""
        if grant.id not in self.turns_over or (grant.parks and is_untouched(grant)):
            return 0
        return 1 if grant.parks else 2

    def order(self, grant: Grant) -> tuple[float, ...]:
        """Who goes first: borrowers; the lowest priority; the idle; those that park, by what there is to copy; then the
        longest idle, and then the newest. Turns come last, and go by the newest alone.
        """
        if harm := self.harm(grant):
            return 1 + harm, -awake_since(grant)
        used = (share.memory_mib if share.used_mib is None else share.used_mib for share in grant.devices)
        to_copy, idle_since = sum(used) if grant.parks else math.inf, grant.idle_since
        spared = self.standing(grant) is not Standing.BORROWED
        return spared, grant.priority, idle_since is None, to_copy, idle_since or 0, -grant.granted_at

    def cost(self, victims: Collection[Grant]) -> tuple[Any, ...]:
        """Less harm costs less, then fewer victims. Equal sets are compared by the victim that `order` takes last."""
        return (
            max(map(self.harm, victims), default=0),
            headcount(victims),
            sorted(map(self.order, victims), reverse=True),
        )

    def within_budgets(self, victims: Iterable[Grant]) -> bool:
        spent = Counter(budget for grant in victims for budget in self.spends.get(grant.id, ()))
        return all(times <= self.allowed[budget] for budget, times in spent.items())


def joined(of_nodes: Iterable[Evictability]) -> Evictability:
    parts = list(of_nodes)
    return Evictability(
        {grant_id for part in parts for grant_id in part.leaving},
        {grant_id for part in parts for grant_id in part.unevictable},
        {grant_id: budgets for part in parts for grant_id, budgets in part.spends.items()},
        {budget: count for part in parts for budget, count in part.allowed.items()},
        {grant_id: standing for part in parts for grant_id, standing in part.standings.items()},
        {grant_id for part in parts for grant_id in part.turns_over},
    )


class Shortage(NamedTuple):
    """How much a request lacks of one thing, and how much of it each holder would free."""

    amount: float
    freed_by: Mapping[str, int]  # by `Grant.unit`

    def left_after(self, victims: Iterable[Grant]) -> float:
        return self.amount - sum(self.freed_by.get(grant.unit, 0) for grant in victims)


class Cleared(NamedTuple):
    """The shares that a request would get on a node, and who must give way for them. One place stands for a gang."""

    devices: Shares
    victims: tuple[Grant, ...]


def loses_no_work(grant: Grant) -> bool:
    """Whether it gives way at no cost to its owner. Such a victim is preferred to a move, and a move to any other."""
    return grant.has_yielded or (grant.parks and is_untouched(grant))


def headcount(victims: Iterable[Grant]) -> int:
    """A gang goes whole, so any of its places costs all of its members."""
    return sum({grant.unit: grant.gang or 1 for grant in victims}.values())


def priority_to_displace(grant: Grant, after_yield: bool = False) -> int:
    """A higher priority may displace it, and an equal one once the holder has yielded.

    At first nobody yields to the replacement of a pod that has yielded, or two idle workloads would never rest.
    """
    return grant.priority + (not grant.has_yielded or after_yield)


def displacement_reason(
    ask: Ask, grant: Grant, standing: Standing = Standing.OWN, *, turn_is_over: bool = False
) -> Reason | None:
    """The one rule for who may displace whom: why the grant would end for this request, or None if it need not."""
    if ask.purpose is Purpose.GROW:  # nobody is evicted for a growth, and nobody stops working
        return Reason.YIELDED if grant.parks and grant.has_yielded and ask.priority >= grant.priority else None
    if standing is Standing.BORROWED and ask.guaranteed:
        return Reason.RECLAIMED
    if ask.priority < priority_to_displace(grant, ask.after_yield):
        takes_turn = turn_is_over and ask.priority == grant.priority and standing is not Standing.GUARANTEED
        return Reason.PREEMPTED if takes_turn else None
    if standing is Standing.GUARANTEED:
        return Reason.YIELDED if grant.has_yielded and not ask.after_yield else None
    return Reason.PREEMPTED if ask.priority > grant.priority else Reason.YIELDED


def room_without(ask: Ask, ledger: Ledger, gone: Collection[str], assumed: Collection[Share] = ()) -> Room:
    staying = tuple(grant for grant in ledger.grants if grant.id not in gone and grant.reservation not in gone)
    # A self-test gives its room back by itself, and an excess gives way to any request, so neither takes a victim.
    return room_for(ask, replace(ledger.without_self_test_booking().without_excess(), grants=staying), assumed)


def clear_cards(
    ask: Ask, ledger: Ledger, room: Room, rules: Evictability, also: Sequence[Shortage] = ()
) -> Cleared | None:
    """The fewest victims on one node, whose `room` is already without those that are leaving. They cover `also` too.

    For memory on one card, that is exactly the fewest. Several cards are chosen greedily, from each first card.
    """
    request = ask.request
    count = placement.card_count(request, room)
    if room.full or not (groups := placement.suitable_groups(request, room.cards, count)):
        return None
    pool = [grant for grant in ledger.outer_grants if grant.id not in rules.leaving and rules.can_end(ask, grant)]
    shortages = {card.uuid: _card_shortages(ask, card, pool) for cards in groups for card in cards}

    def clear(cards: list[CardRoom], first: CardRoom | None) -> Cleared | None:
        chosen, victims = list[CardRoom](), list[Grant]()
        while len(chosen) < count:
            choices = [first] if first and not chosen else [card for card in cards if card not in chosen]
            found = ((fewest([*shortages[card.uuid], *also], pool, rules, victims), card) for card in choices)
            if not (options := [(more, card) for more, card in found if more is not None]):
                return None
            more, card = min(options, key=lambda option: rules.cost(option[0]))
            chosen.append(card)
            victims += more
        lacking = [*(shortage for card in chosen for shortage in shortages[card.uuid]), *also]
        return Cleared(placement.shares_on(request, chosen), tuple(_without_needless(lacking, victims, rules)))

    spanning = count > 1 and any(len(grant.devices) > 1 or grant.gang for grant in pool)
    found = (clear(cards, first) for cards in groups for first in (cards if spanning else [None]))
    return min(filter(None, found), key=lambda cleared: rules.cost(cleared.victims), default=None)


def _card_shortages(ask: Ask, card: CardRoom, pool: Sequence[Grant]) -> list[Shortage]:
    """What the card lacks, and what it lacks beside the rights of return. To park a pod does nothing for the second."""
    shortages = _shortages_of(ask.request, card._replace(left_by_rights=None), pool)
    if left := card.left_by_rights:
        rights = [right for right in ask.rights if any(share.uuid == card.uuid for share in right.shares)]
        blockers = [grant for grant in pool if all(grant.id in right.beside for right in rights)]
        as_left = card._replace(free_mib=left.memory_mib, free_compute=left.compute, free_seats=left.seats)
        shortages += _shortages_of(ask.request, as_left, blockers)
    return shortages


def _shortages_of(request: Request, card: CardRoom, pool: Sequence[Grant]) -> list[Shortage]:
    memory, compute, seats = Counter[str](), Counter[str](), Counter[str]()
    for grant in pool:
        for share in (share for share in grant.devices if share.uuid == card.uuid):
            memory[grant.unit] += share.memory_mib
            compute[grant.unit] += share.compute
            seats[grant.unit] += seats_for(share.compute)
    lacking = zip(placement.shortfall(request, card), (memory, compute, seats), strict=True)
    return [Shortage(amount, freed_by) for amount, freed_by in lacking if amount]


def gone_in_time(ask: Ask, ledger: Ledger, rules: Evictability) -> set[str]:
    """The ids of the grants whose room may be kept for a request that starves.

    Any holder may leave by itself. But room that is kept for a wake is kept from the card's other wakes, so it is
    kept only where turns will free it.
    """
    if not ask.wakes:
        return {grant.id for grant in ledger.grants}
    later = replace(rules, turns_over=rules.turns_to_end)
    ending = (grant for grant in ledger.outer_grants if later.can_end(ask, grant) and rules.within_budgets([grant]))
    being_woken = (
        grant for grant in ledger.grants if grant.park_state is ParkState.PARKED and grant.priority <= ask.priority
    )
    return {*rules.leaving, *(grant.id for grant in (*ending, *being_woken))}


def fewest(
    shortages: Sequence[Shortage], pool: Iterable[Grant], rules: Evictability, taken: Sequence[Grant] = ()
) -> list[Grant] | None:
    """The victims that cover the shortages beyond those already `taken`, within the disruption budgets."""
    excluded = {grant.unit for grant in taken}
    useful = (
        grant
        for grant in pool
        if grant.unit not in excluded and any(short.freed_by.get(grant.unit) for short in shortages)
    )
    candidates = sorted({grant.unit: grant for grant in useful}.values(), key=rules.order)
    # One place may free the most and still cost more than several pods, so the larger gangs are left out in turn.
    # The same goes for those to whom it would do more harm.
    sizes, harms = sorted({0, *(grant.gang for grant in candidates)}), sorted({0, *map(rules.harm, candidates)})
    pools = (
        [grant for grant in candidates if grant.gang <= size and rules.harm(grant) <= harm]
        for size, harm in product(sizes, harms)
    )
    options = (_within_budgets(shortages, some, rules, taken) for some in pools)
    return min((option for option in options if option is not None), key=rules.cost, default=None)


def _within_budgets(
    shortages: Sequence[Shortage], pool: list[Grant], rules: Evictability, taken: Sequence[Grant]
) -> list[Grant] | None:
    chosen = _cover_all(shortages, pool, rules, taken)
    if chosen is None or rules.within_budgets([*taken, *chosen]):
        return chosen
    # A budget allows fewer evictions than that, so it is spent on those that free the most.
    spending = [*taken]
    for grant in sorted(pool, key=lambda grant: [-shortage.freed_by.get(grant.unit, 0) for shortage in shortages]):
        if grant.id in rules.spends and rules.within_budgets([*spending, grant]):
            spending.append(grant)
    affordable = {grant.id for grant in spending}
    return _cover_all(
        shortages, [grant for grant in pool if grant.id in affordable or grant.id not in rules.spends], rules, taken
    )


def _cover_all(
    shortages: Sequence[Shortage], pool: list[Grant], rules: Evictability, taken: Sequence[Grant]
) -> list[Grant] | None:
    chosen: list[Grant] = []
    for shortage in shortages:
        others = [(grant, shortage.freed_by.get(grant.unit, 0)) for grant in pool if grant not in chosen]
        if (more := _cover(shortage.left_after([*taken, *chosen]), [pair for pair in others if pair[1]])) is None:
            return None
        chosen += more
    return _without_needless(shortages, chosen, rules, taken) if len(shortages) > 1 else chosen


def _without_needless(
    shortages: Sequence[Shortage], victims: list[Grant], rules: Evictability, taken: Sequence[Grant] = ()
) -> list[Grant]:
    """Takes back each victim that is not needed after all, starting with the one that would be taken last."""
    for spared in sorted(victims, key=rules.order, reverse=True):
        rest = [grant for grant in victims if grant is not spared]
        if all(shortage.left_after([*taken, *rest]) <= 0 for shortage in shortages):
            victims = rest
    return victims


def _cover(short: float, pool: list[tuple[Grant, int]]) -> list[Grant] | None:
    """The fewest of `pool` whose amounts add up to `short`. Among such sets, it prefers those early in `pool`."""
    count, total = 0, 0
    for amount in sorted((amount for _, amount in pool), reverse=True):
        if total >= short:
            break
        count, total = count + 1, total + amount
    if total < short:
        return None
    chosen = []
    for left in range(count, 0, -1):
        largest: list[int] = []
        for position, (grant, amount) in enumerate(pool):
            largest = sorted([*largest, amount], reverse=True)[:left]
            if sum(largest) >= short:
                chosen.append(grant)
                pool, short = pool[:position], short - amount
                break
    return chosen
