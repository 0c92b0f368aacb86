"""Which cards a request takes, how good a node is for it, and why it does not fit."""

import math
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from gpulease.model import cpu
from gpulease.model.account import UNLIMITED, Headroom
from gpulease.model.cards import CardBudget, Cards, as_cards
from gpulease.model.reasons import Reason
from gpulease.model.request import Policy, Request, names_model
from gpulease.model.shares import Share, Shares, seats_for
from gpulease.rules import topology
from gpulease.rules.room import CardRoom, Room

# Compared in order, and lower is better.
Score = tuple[int, ...]
# One room's figure, or a numpy column with that of many rooms. The CLI and the plugin should not have to load numpy.
Figure = Any

_SHORT_OF_CPU = 1 << 40  # ranks after any real CPU per GiB
_BESIDE_A_SIBLING = 1 << 40  # outweighs any real number of MiB


def _names_uuid(wanted: tuple[str, ...], uuid: str) -> bool:
    return uuid.casefold() in _folded(wanted)


@lru_cache(maxsize=1024)
def _folded(uuids: tuple[str, ...]) -> frozenset[str]:
    return frozenset(uuid.casefold() for uuid in uuids)


def named_uuids(request: Request) -> frozenset[str]:
    """The cards that it tells apart from others of their kind."""
    return _folded(request.uuids + request.exclude_uuids)


def allows(request: Request, card: CardRoom) -> bool:
    return not (
        (request.models and not names_model(request.models, card.model))
        or (request.uuids and not _names_uuid(request.uuids, card.uuid))
        or (request.exclude_models and names_model(request.exclude_models, card.model))
        or (request.exclude_uuids and _names_uuid(request.exclude_uuids, card.uuid))
        or card.total_mib < request.card_memory
        or (card.instance and not takes_instance(request, card.instance.profile))
        or (request.needs and not offers_needs(request, card))
    )


def offers_needs(request: Request, card: CardRoom) -> bool:
    """The one rule that keeps a pod which asks for the cap or for parking to the cards that offer it."""
    return all(feature in card.features for feature in request.needs)


def without_needs(request: Request) -> Request:
    return replace(request, needs=())


def matches(request: Request, card: CardRoom) -> bool:
    """Whether the card is of the right kind. A GPU in MIG mode has no memory to grant, and is of none."""
    return card.card_mib > 0 and allows(without_needs(request), card)


def takes_instance(request: Request, profile: str) -> bool:
    """Whole cards, percentages and compute would come to less there than was meant, and CUDA uses only one instance."""
    if request.lease or request.uuids or any(names_model((profile,), model) for model in request.models):
        return True
    return request.memory_mib is not None and not request.compute and (request.gpus or 1) == 1


def need_mib(request: Request, card: CardRoom) -> int:
    if request.memory_mib is not None:
        return request.memory_mib
    if request.mib_by_card:
        return dict(request.mib_by_card).get(card.uuid, 1)
    if request.memory_percent is None:
        return max(card.size_mib, 1)
    return percent_of(card.card_mib, request.memory_percent)


def percent_of(card_mib: int, percent: float) -> int:
    """Rounded down, so that two halves fit on a card of an odd size."""
    return max(int(card_mib * percent / 100 + 1e-6), 1)


def card_count(request: Request, room: Room) -> int:
    if request.gpus is None and request.whole and room.reservation:
        return max(len(room.cards) + len(room.closed_cards), 1)
    return request.gpus or 1


def fits_when_empty(request: Request, card: CardRoom) -> bool:
    """Whether the card would do if it were empty."""
    return allows(request, card) and need_mib(request, card) <= card.size_mib and request.compute <= card.size_compute


def suitable_groups(request: Request, cards: Iterable[CardRoom], count: int) -> list[list[CardRoom]]:
    """The sets of cards of which any `count` would do if they were empty."""
    return topology.groups([card for card in cards if fits_when_empty(request, card)], request.link, count)


def _seats_needed(request: Request) -> int:
    return 0 if request.enlarges else seats_for(request.compute)


def shortfall(request: Request, card: CardRoom) -> tuple[int, int, int]:
    """How much memory, compute and seats the card lacks for the request."""
    return card.shortfall(need_mib(request, card), request.compute, _seats_needed(request))


def nearest_cards(request: Request, room: Room) -> tuple[int, list[CardRoom]] | None:
    """The open cards on which the request lacks the least, and how many MiB it lacks there in all."""
    count = card_count(request, room)
    groups = suitable_groups(request, room.cards, count)
    nearest = (sorted((shortfall(request, card), card) for card in group)[:count] for group in groups)
    return min(((sum(short[0] for short, _ in some), [card for _, card in some]) for some in nearest), default=None)


def cost_of(request: Request, cards: Iterable[CardRoom]) -> Cards:
    """What the request comes to on these cards, as a team counts it."""
    return as_cards(
        (card.model, need_mib(request, card), card.instance.parent_mib if card.instance else card.card_mib)
        for card in cards
    )


def possible_costs(request: Request, room: Room) -> dict[Cards, int]:
    """What it would come to on each kind of card here that could ever serve it, with the MiB."""
    count, kinds = card_count(request, room), dict[tuple[str, int], list[CardRoom]]()
    usable = {card.uuid: card for group in suitable_groups(request, room.all_cards, count) for card in group}
    suitable = sorted(usable.values(), key=lambda card: card.card_mib)
    for card in suitable:
        kinds.setdefault((card.model, card.card_mib), []).append(card)
    choices = (cards[:count] for cards in (*kinds.values(), suitable) if len(cards) >= count)
    return {cost_of(request, cards): sum(need_mib(request, card) for card in cards) for cards in choices}


def merit(request: Request, cards: Sequence[CardRoom], left: Headroom) -> tuple[int, int, int]:
    """Which cards to prefer, lowest first: those guaranteed, the best linked, and for packing the smallest."""
    borrows = left.guarantee is not None and not left.guarantees(cost_of(request, cards))
    link = topology.weakest(cards) if len(cards) > 1 else 0
    return int(borrows), -link, 0 if request.policy is Policy.SPREAD else max(card.card_mib for card in cards)


def spare_mib(left_mib: int, card: CardRoom) -> int:
    """What a request that spreads wants the most of: the memory that would be left if all parked pods woke.

    A lack is scaled to the card's size, so that large and small cards are equally oversubscribed. Any card without one
    of the request's siblings is better than any with one.
    """
    spare = left_mib - card.parked_mib
    scaled = spare if spare >= 0 else spare * 1024 // max(card.size_mib, 1)
    return scaled - card.siblings * _BESIDE_A_SIBLING


def _pick(request: Request, room: Room, left: Headroom, prefer: Collection[str] = ()) -> list[tuple[int, CardRoom]]:
    """The chosen cards with the MiB left on each, or nothing."""
    count = card_count(request, room)
    if len(room.frees) < count or room.frees[-count] < (request.memory_mib or 1):
        return []
    fitting, seats = [], _seats_needed(request)
    for card in room.cards:
        need = need_mib(request, card)
        if card.fits(need, request.compute, seats) and allows(request, card):
            fitting.append((card.free_mib - need, card))
    if len(fitting) < count:
        return []
    if request.policy is Policy.SPREAD:
        fitting.sort(key=lambda pick: (-spare_mib(*pick), pick[1].index))
    else:
        fitting.sort()
    if not room.kind:
        fitting.sort(key=lambda pick: merit(request, [pick[1]] * count, left))
    if prefer:
        fitting.sort(key=lambda pick: pick[1].uuid not in prefer)
    if not room.even and sum(card.uuid in prefer for _, card in fitting) < count:
        fitting = _linked_first(request, room, fitting, count, left)
    picks = _within_limit(request, fitting, count, left.limit)
    if left.budget_mib < math.inf and _needed_mib(picks) > left.budget_mib:
        # On unequal cards, a percentage of a smaller one may still be within the quota.
        fitting.sort(key=lambda pick: pick[1].free_mib - pick[0])
        picks = _within_limit(request, fitting, count, left.limit)
    if request.link and count > 1 and topology.weakest([card for _, card in picks]) < request.link:
        return []
    return picks if _needed_mib(picks) <= left.budget_mib else []


def _linked_first(
    request: Request, room: Room, fitting: list[tuple[int, CardRoom]], count: int, left: Headroom
) -> list[tuple[int, CardRoom]]:
    """Several cards are the best-connected set. For one card, the links only break a tie."""
    (first_left, first), cards = fitting[0], [card for _, card in fitting]
    if count == 1:
        best = spare_mib(first_left, first), first.model
        cards = [card for _, card in takewhile(lambda pick: (spare_mib(*pick), pick[1].model) == best, fitting)]
    elif left.guarantee and (own := [card for card in cards if not merit(request, [card] * count, left)[0]]):
        cards = own if topology.groups(own, request.link, count) else cards
    empty = [card for card in room.cards if card.free_mib >= card.size_mib]
    chosen = {cards[at].uuid for at in topology.best_set(cards, count, empty)}
    return sorted(fitting, key=lambda pick: pick[1].uuid not in chosen)


def _within_limit(
    request: Request, fitting: list[tuple[int, CardRoom]], count: int, limit: CardBudget | None
) -> list[tuple[int, CardRoom]]:
    if limit is None:
        return fitting[:count]
    picks: list[tuple[int, CardRoom]] = []
    for pick in fitting:
        if len(picks) < count and limit.admits(cost_of(request, (card for _, card in (*picks, pick)))):
            picks.append(pick)
    return picks if len(picks) == count else []


def _needed_mib(picks: list[tuple[int, CardRoom]]) -> int:
    return sum(card.free_mib - left for left, card in picks)


def shares_on(request: Request, cards: Iterable[CardRoom]) -> Shares:
    in_order = sorted(cards, key=lambda card: card.index)
    return tuple(Share(card.uuid, need_mib(request, card), request.compute) for card in in_order)


def choose(request: Request, room: Room, left: Headroom = UNLIMITED, prefer: Collection[str] = ()) -> Shares:
    """The shares that the request takes here, or none."""
    return shares_on(request, (card for _, card in _pick(request, room, left, prefer)))


def on_alike(request: Request, room: Room, left: Headroom) -> tuple[int, ...] | None:
    """Returns what it takes of each card, and their `merit`, in any room whose cards are all like this one's."""
    card, count = room.cards[0], request.gpus or 1
    need = need_mib(request, card)
    if len(room.cards) < count or need * count > left.budget_mib or not allows(request, card):
        return None
    if left.limit and not left.limit.admits(cost_of(request, [card] * count)):
        return None
    if request.link and not topology.groups(room.cards, request.link, count):
        return None
    return need, *merit(request, room.cards[:count], left)


def rank(
    request: Request,
    merits: Sequence[Figure],
    left_mib: Figure,
    free_mib: Figure,
    fullness: Figure,
    cpu_has: Figure,
    cpu_wanted: Figure,
) -> tuple[Figure, ...]:
    """The one rule for how good a node is. `left_mib` is what would be left on the chosen cards; CPU is per GiB.

    The cards' `merit` comes first. Then spread takes the emptiest cards, and the emptiest node. Pack takes:
    1. the tightest cards;
    2. the node with the least CPU per GiB that still covers the pod's, so that no node's CPU runs out before its cards;
    3. the fullest node, which keeps whole nodes for large requests.

    A request that spreads over nodes takes the least full one, before all but its team's guarantee.
    """
    if request.node_policy is Policy.SPREAD:
        merits = merits[0], fullness, *merits[1:]
    if request.policy is Policy.SPREAD:
        return *merits, -left_mib, -free_mib
    # Arithmetic in place of an `if`, so that it works on a column too.
    return *merits, left_mib, cpu_has + (_SHORT_OF_CPU - cpu_has) * (cpu_has < cpu_wanted), free_mib


def score(request: Request, room: Room, left: Headroom = UNLIMITED, cpu_milli: int = 0) -> Score | None:
    """Returns how good the room is for the request, or None where it does not fit."""
    if not (picks := _pick(request, room, left)):
        return None
    left_mib = sum(spare_mib(mib, card) if request.policy is Policy.SPREAD else mib for mib, card in picks)
    cpu_wanted = cpu.per_gib(cpu_milli, _needed_mib(picks))
    merits = merit(request, [card for _, card in picks], left)
    return rank(request, merits, left_mib, room.free_mib, room.fullness, room.cpu_per_gib, cpu_wanted)


def best(request: Request, rooms: Iterable[Room], left: Headroom = UNLIMITED, cpu_milli: int = 0) -> Room | None:
    """The first of those with the lowest score."""
    scored = [(value, room) for room in rooms if (value := score(request, room, left, cpu_milli))]
    return min(scored, key=lambda pick: pick[0])[1] if scored else None


def smallest_mib(request: Request, room: Room) -> int | None:
    """The least that the request could ever take here, or None if it never could."""
    return min(possible_costs(request, room).values(), default=None)


def why_not(request: Request, room: Room) -> Reason:
    """Why a request does not fit in this room, quotas aside."""
    count = card_count(request, room)
    if groups := suitable_groups(request, room.cards, count):
        if room.full:
            return Reason.TOO_MANY_GRANTS
        with_memory = max(sum(not shortfall(request, card)[0] for card in group) for group in groups)
        return Reason.WAITING_FOR_COMPUTE if with_memory >= count else Reason.WAITING_FOR_MEMORY
    if smallest_mib(request, room) is not None:
        return Reason.GPUS_UNAVAILABLE
    if request.needs and smallest_mib(without_needs(request), room) is not None:
        return Reason.NOT_OFFERED
    cards = room.all_cards
    if request.lease:
        return Reason.EXCEEDS_RESERVATION if room.reservation else Reason.WAITING_FOR_RESERVATION
    if not cards:
        return Reason.NO_GPUS
    has_match = any(matches(request, card) for card in cards)
    return Reason.NEVER_FITS if has_match else Reason.NO_MATCHING_GPU
