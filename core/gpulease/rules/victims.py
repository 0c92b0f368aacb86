"""Whom to evict on one node so that a request fits. Choosing is separate from evicting, which is the operator's job."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpulease.model.ask import Ask
from gpulease.model.ledger import Grant, Ledger, Share, Shares, per_card
from gpulease.model.reasons import Reason
from gpulease.model.request import Request
from gpulease.rules import placement
from gpulease.rules.booking import room_for
from gpulease.rules.room import CardRoom, Room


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

    def standing(self, grant: Grant) -> Standing:
        return self.standings.get(grant.id, Standing.OWN)

    def can_end(self, ask: Ask, grant: Grant) -> bool:
        reason = displacement_reason(ask, grant, self.standing(grant))
        return ask.may_preempt and grant.id not in self.unevictable and reason is not None

    def order(self, grant: Grant) -> tuple[float, ...]:
        """Who goes first: borrowers; the lowest priority; the idle; those that park, by what there is to copy; then the
        longest idle, and then the newest.
        """
        used = (each.memory_mib if each.used_mib is None else each.used_mib for each in grant.devices)
        to_copy, idle_since = sum(used) if grant.parks else math.inf, grant.idle_since
        spared = self.standing(grant) is not Standing.BORROWED
        return spared, grant.priority, idle_since is None, to_copy, idle_since or 0, -grant.granted_at

    def cost(self, victims: Collection[Grant]) -> tuple[Any, ...]:
        """Fewer victims cost less. Sets of one size are compared by the victim that `order` would take last."""
        return headcount(victims), sorted(map(self.order, victims), reverse=True)

    def within_budgets(self, victims: Iterable[Grant]) -> bool:
        spent = Counter(budget for grant in victims for budget in self.spends.get(grant.id, ()))
        return all(times <= self.allowed[budget] for budget, times in spent.items())


class PreemptionPlan(Struct, frozen=True):
    """The room that a request would get on a node, and the grants that must end for it."""

    node: str
    devices: Shares
    victims: tuple[Grant, ...]
    cost: tuple[Any, ...]
    guaranteed: bool


def headcount(victims: Iterable[Grant]) -> int:
    """A gang goes whole, so any of its places costs all of its members."""
    return sum({grant.holder.uid if grant.gang else grant.id: grant.gang or 1 for grant in victims}.values())


def priority_to_displace(grant: Grant, after_yield: bool = False) -> int:
    """A higher priority may displace it, and an equal one once the holder has yielded.

    At first nobody yields to the replacement of a pod that has yielded, or two idle workloads would never rest.
    """
    return grant.priority + (not grant.has_yielded or after_yield)


def displacement_reason(ask: Ask, grant: Grant, standing: Standing = Standing.OWN) -> Reason | None:
    """The one rule for who may displace whom: why the grant would end for this request, or None if it need not."""
    if standing is Standing.BORROWED and ask.guaranteed:
        return Reason.RECLAIMED
    if ask.priority < priority_to_displace(grant, ask.after_yield):
        return None
    if standing is Standing.GUARANTEED:
        return Reason.YIELDED if grant.has_yielded and not ask.after_yield else None
    return Reason.PREEMPTED if ask.priority > grant.priority else Reason.YIELDED


def room_without(ask: Ask, ledger: Ledger, gone: Collection[str], assumed: Collection[Share] = ()) -> Room:
    staying = tuple(grant for grant in ledger.grants if grant.id not in gone and grant.reservation not in gone)
    # A self-test gives its room back by itself, and an excess gives way to any request, so neither takes a victim.
    return room_for(ask, replace(ledger.without_self_test_booking().without_excess(), grants=staying), assumed)


def plan(
    ask: Ask, ledger: Ledger, evictability: Evictability, assumed: Collection[Share] = ()
) -> PreemptionPlan | None:
    """Exactly the fewest victims for memory on one card. Several cards are chosen greedily, from each first card."""
    request, room = ask.request, room_without(ask, ledger, evictability.leaving, assumed)
    count = placement.card_count(request, room)
    if room.full or not (groups := placement.suitable_groups(request, room.cards, count)):
        return None
    staying = (grant for grant in ledger.outer_grants if grant.id not in evictability.leaving)
    endable = [grant for grant in staying if evictability.can_end(ask, grant)]
    candidates = _gangs_joined(endable)
    search = _Search(request, sorted(candidates, key=evictability.order), evictability)
    spanning = count > 1 and any(len(grant.devices) > 1 for grant in candidates)
    found = [search.clear(cards, count, first) for cards in groups for first in (cards if spanning else [None])]
    best = min(filter(None, found), key=lambda each: evictability.cost(each[1]), default=None)
    if best is None:
        return None
    devices, cost = placement.shares_on(request, best[0]), evictability.cost(best[1])
    places = {each.id: [g for g in endable if g.holder == each.holder] for each in best[1] if each.gang}
    chosen = tuple(grant for each in best[1] for grant in places.get(each.id, [each]))
    return PreemptionPlan(ledger.name, devices, chosen, cost, ask.guaranteed)


def _gangs_joined(grants: list[Grant]) -> list[Grant]:
    """A gang's places on one node come free together, so the search takes them as one grant."""
    joined: dict[str, Grant] = {}
    for grant in grants:
        if (first := joined.setdefault(key := grant.holder.uid if grant.gang else grant.id, grant)) is not grant:
            sums = per_card([*first.devices, *grant.devices])
            joined[key] = replace(first, devices=tuple(Share(uuid, *amounts) for uuid, amounts in sums.items()))
    return list(joined.values())


def fewest(
    shortages: Sequence[tuple[float, Mapping[str, int]]], pool: list[Grant], rules: Evictability
) -> list[Grant] | None:
    """Victims from any node. Each shortage of an account comes with what each grant would free of it, by id."""
    affordable: list[Grant] = []
    for grant in sorted(pool, key=rules.order):
        if grant.id not in rules.spends or rules.within_budgets([*affordable, grant]):
            affordable.append(grant)
    options = [_covering(shortages, each) for each in _by_largest_gang(affordable)]
    return min((each for each in options if each is not None), key=rules.cost, default=None)


def _covering(shortages: Sequence[tuple[float, Mapping[str, int]]], pool: list[Grant]) -> list[Grant] | None:
    chosen: list[Grant] = []
    for short, frees in shortages:
        rest = short - sum(frees.get(grant.id, 0) for grant in chosen)
        others = [(grant, frees[grant.id]) for grant in pool if frees.get(grant.id) and grant not in chosen]
        if (more := _cover(rest, others)) is None:
            return None
        chosen += more
    return chosen


def _by_largest_gang(pool: list[Grant]) -> list[list[Grant]]:
    """One place may free the most and still cost more than several pods, so the larger gangs are left out in turn."""
    return [[grant for grant in pool if grant.gang <= most] for most in sorted({0, *(each.gang for each in pool)})]


class _Search:
    """Finds the victims card by card, within the disruption budgets."""

    def __init__(self, request: Request, candidates: list[Grant], evictability: Evictability) -> None:
        self._request, self._evictability = request, evictability
        self._on_card: dict[str, list[tuple[Grant, Share]]] = {}
        for grant in candidates:
            for share in grant.devices:
                self._on_card.setdefault(share.uuid, []).append((grant, share))

    def clear(
        self, cards: list[CardRoom], count: int, first: CardRoom | None
    ) -> tuple[list[CardRoom], list[Grant]] | None:
        chosen: list[CardRoom] = []
        victims: list[Grant] = []
        while len(chosen) < count:
            choices = [first] if first and not chosen else [card for card in cards if card not in chosen]
            options = [(more, card) for card in choices if (more := self._clear_card(card, victims)) is not None]
            if not options:
                return None
            more, card = min(options, key=lambda option: self._evictability.cost(option[0]))
            chosen.append(card)
            victims += more
        return chosen, self._reprieved(chosen, victims)

    def _clear_card(self, card: CardRoom, taken: list[Grant]) -> list[Grant] | None:
        """The victims that this card takes beyond those already `taken`."""
        taken_ids = {grant.id for grant in taken}
        pool = [each for each in self._on_card.get(card.uuid, ()) if each[0].id not in taken_ids]
        shares = {grant.id: share for grant, share in pool}
        pools = ([(grant, shares[grant.id]) for grant in some] for some in _by_largest_gang([g for g, _ in pool]))
        options = [found for each in pools if (found := self._within_budgets(card, taken, each)) is not None]
        return min(options, key=self._evictability.cost, default=None)

    def _within_budgets(
        self, card: CardRoom, taken: list[Grant], pool: list[tuple[Grant, Share]]
    ) -> list[Grant] | None:
        more = self._fewest(card, taken, pool)
        if more is None or self._evictability.within_budgets([*taken, *more]):
            return more
        # A budget allows fewer evictions than that, so try again with those that free the most.
        affordable = list(taken)
        for grant, _ in sorted(pool, key=lambda each: -each[1].memory_mib):
            if self._evictability.within_budgets([*affordable, grant]):
                affordable.append(grant)
        return self._fewest(card, taken, [each for each in pool if each[0] in affordable])

    def _fewest(self, card: CardRoom, taken: list[Grant], pool: list[tuple[Grant, Share]]) -> list[Grant] | None:
        short_mib, short_compute = self._shortfall(card, taken)
        by_memory = _cover(short_mib, [(grant, share.memory_mib) for grant, share in pool])
        by_compute = _cover(short_compute, [(grant, share.compute) for grant, share in pool])
        if by_memory is None or by_compute is None:
            return None
        both = [*by_memory, *(grant for grant in by_compute if grant not in by_memory)]
        return self._reprieved([card], both, taken) if by_compute else by_memory

    def _shortfall(self, card: CardRoom, victims: Iterable[Grant]) -> tuple[int, int]:
        freed = per_card(share for grant in victims for share in grant.devices)
        freed_mib, freed_compute = freed.get(card.uuid, (0, 0))
        vacated = card._replace(free_mib=card.free_mib + freed_mib, free_compute=card.free_compute + freed_compute)
        return placement.shortfall(self._request, vacated)

    def _reprieved(self, cards: list[CardRoom], victims: list[Grant], taken: Sequence[Grant] = ()) -> list[Grant]:
        """Takes back each victim that is not needed after all, starting with the one that would be taken last."""
        for spared in sorted(victims, key=self._evictability.order, reverse=True):
            rest = [grant for grant in victims if grant is not spared]
            if all(self._shortfall(card, [*taken, *rest]) == (0, 0) for card in cards):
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
