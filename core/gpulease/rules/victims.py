"""Whom to evict on one node so that a request fits. Choosing is separate from evicting, which is the operator's job."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gpulease.model.ask import Ask
from gpulease.model.ledger import Grant, Ledger, Share, Shares, per_card
from gpulease.model.reasons import Reason
from gpulease.model.request import Request
from gpulease.rules import placement
from gpulease.rules.booking import room_for
from gpulease.rules.room import CardRoom, Room


@dataclass(frozen=True)
class Evictability:
    """Which of a node's grants could be ended, and at what cost to disruption budgets. All keys are grant ids."""

    leaving: Collection[str] = ()  # they are ending already, so their memory comes back anyway
    unevictable: Collection[str] = ()  # no eviction would free them
    spends: Mapping[str, Sequence[str]] = field(default_factory=dict)  # a disruption budget for each pod to evict
    allowed: Mapping[str, int] = field(default_factory=dict)  # evictions left, by budget


@dataclass(frozen=True)
class PreemptionPlan:
    """The room that a request would get on a node, and the grants that must end for it."""

    node: str
    devices: Shares
    victims: tuple[Grant, ...]

    @property
    def cost(self) -> tuple[Any, ...]:
        return _cost(self.victims)


def priority_to_displace(grant: Grant, after_yield: bool = False) -> int:
    """The one rule for who may displace whom: a higher priority may, and an equal one once the holder has yielded.

    Nobody yields to the replacement of a pod that has yielded, or two idle workloads would take turns for ever.
    """
    return grant.priority + (grant.idle_since is None or after_yield)


def may_displace(ask: Ask, grant: Grant) -> bool:
    return ask.priority >= priority_to_displace(grant, ask.after_yield)


def displacement_reason(priority: int, grant: Grant) -> Reason | None:
    """Why the grant ends for a request of this priority, or None if it need not."""
    if priority < priority_to_displace(grant):
        return None
    return Reason.PREEMPTED if priority > grant.priority else Reason.YIELDED


def _order(grant: Grant) -> tuple[float, ...]:
    """Who goes first: the lowest priority; the idle; those that park, by what there is to copy; then the longest idle,
    and then the newest.
    """
    used = (each.memory_mib if each.used_mib is None else each.used_mib for each in grant.devices)
    to_copy = sum(used) if grant.parks else math.inf
    return grant.priority, grant.idle_since is None, to_copy, grant.idle_since or 0, -grant.granted_at


def _cost(victims: Collection[Grant]) -> tuple[Any, ...]:
    """Fewer victims cost less. Sets of one size are compared by the victim that `_order` would take last."""
    return len(victims), sorted(map(_order, victims), reverse=True)


def room_without(ask: Ask, ledger: Ledger, gone: Collection[str], assumed: Collection[Share] = ()) -> Room:
    staying = tuple(grant for grant in ledger.grants if grant.id not in gone and grant.reservation not in gone)
    return room_for(ask, replace(ledger, grants=staying), assumed)


def plan(
    ask: Ask, ledger: Ledger, evictability: Evictability, assumed: Collection[Share] = ()
) -> PreemptionPlan | None:
    """Exactly the fewest victims for memory on one card. Several cards are chosen greedily, from each first card."""
    request, room = ask.request, room_without(ask, ledger, evictability.leaving, assumed)
    cards = [card for card in room.cards if placement.fits_when_empty(request, card)]
    count = placement.card_count(request, room)
    if room.full or len(cards) < count:
        return None
    candidates = [
        grant
        for grant in ledger.outer_grants
        if may_displace(ask, grant)
        and grant.id not in evictability.leaving
        and grant.id not in evictability.unevictable
    ]
    search = _Search(request, sorted(candidates, key=_order), evictability)
    spanning = count > 1 and any(len(grant.devices) > 1 for grant in candidates)
    found = [search.clear(cards, count, first) for first in (cards if spanning else [None])]
    plans = [
        PreemptionPlan(ledger.name, placement.shares_on(request, each[0]), tuple(each[1])) for each in found if each
    ]
    return min(plans, key=lambda each: each.cost, default=None)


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
            more, card = min(options, key=lambda option: _cost(option[0]))
            chosen.append(card)
            victims += more
        return chosen, self._reprieved(chosen, victims)

    def _clear_card(self, card: CardRoom, taken: list[Grant]) -> list[Grant] | None:
        """The victims that this card takes beyond those already `taken`."""
        taken_ids = {grant.id for grant in taken}
        pool = [each for each in self._on_card.get(card.uuid, ()) if each[0].id not in taken_ids]
        more = self._fewest(card, taken, pool)
        if more is None or self._within_budgets([*taken, *more]):
            return more
        # A budget allows fewer evictions than that, so try again with those that free the most.
        affordable = list(taken)
        for grant, _ in sorted(pool, key=lambda each: -each[1].memory_mib):
            if self._within_budgets([*affordable, grant]):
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
        """Takes back each victim that is not needed after all, starting with the one that `_order` would take last."""
        for spared in sorted(victims, key=_order, reverse=True):
            rest = [grant for grant in victims if grant is not spared]
            if all(self._shortfall(card, [*taken, *rest]) == (0, 0) for card in cards):
                victims = rest
        return victims

    def _within_budgets(self, victims: Iterable[Grant]) -> bool:
        spent = Counter(budget for grant in victims for budget in self._evictability.spends.get(grant.id, ()))
        return all(times <= self._evictability.allowed[budget] for budget, times in spent.items())


def _cover(short: int, pool: list[tuple[Grant, int]]) -> list[Grant] | None:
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
