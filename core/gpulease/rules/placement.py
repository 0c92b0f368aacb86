"""Which cards a request takes, how good a node is for it, and why it does not fit."""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache

from gpulease.model import cpu
from gpulease.model.ledger import Share, Shares
from gpulease.model.reasons import Reason
from gpulease.model.request import Policy, Request
from gpulease.rules.room import CardRoom, Room

# Lower is better; None where the request does not fit.
Scorer = Callable[[Room], int | None]

# A score's three parts, weighted so that each outranks the next: MiB left on the cards, CPU, MiB free on the node.
_CPU_WEIGHT = 1 << 28
_SHORT_OF_CPU = 1 << 28
_CARD_WEIGHT = 2 * _SHORT_OF_CPU * _CPU_WEIGHT


def _words(text: str) -> str:
    return " " + " ".join(re.findall(r"[^\W_]+", text.casefold())) + " "


@lru_cache(maxsize=4096)
def _names_model(wanted: tuple[str, ...], model: str) -> bool:
    return any(_words(each) in _words(model) for each in wanted)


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
        (request.models and not _names_model(request.models, card.model))
        or (request.uuids and not _names_uuid(request.uuids, card.uuid))
        or (request.exclude_models and _names_model(request.exclude_models, card.model))
        or (request.exclude_uuids and _names_uuid(request.exclude_uuids, card.uuid))
    )


def need_mib(request: Request, card: CardRoom) -> int:
    if request.memory_mib is not None:
        return request.memory_mib
    if request.memory_percent is None:
        return max(card.size_mib, 1)
    # Rounded down, so that two halves fit on a card of an odd size.
    return max(int(card.card_mib * request.memory_percent / 100 + 1e-6), 1)


def card_count(request: Request, room: Room) -> int:
    if request.gpus is None and request.whole and room.reservation:
        return max(len(room.cards) + len(room.closed_cards), 1)
    return request.gpus or 1


def fits_when_empty(request: Request, card: CardRoom) -> bool:
    """Whether the card would do if it were empty."""
    return allows(request, card) and need_mib(request, card) <= card.size_mib and request.compute <= card.size_compute


def _pick(request: Request, room: Room, budget_mib: float, prefer: Collection[str] = ()) -> list[tuple[int, CardRoom]]:
    """The chosen cards with the MiB left on each, or nothing."""
    count = card_count(request, room)
    if len(room.frees) < count or room.frees[-count] < (request.memory_mib or 1):
        return []
    fitting = []
    for card in room.cards:
        left = card.free_mib - need_mib(request, card)
        if left >= 0 and (not request.compute or request.compute <= card.free_compute) and allows(request, card):
            fitting.append((left, card))
    if len(fitting) < count:
        return []
    if request.policy is Policy.SPREAD:
        fitting.sort(key=lambda each: (-each[0], each[1].index))
    else:
        fitting.sort()
    if prefer:
        fitting.sort(key=lambda each: each[1].uuid not in prefer)
    if budget_mib < math.inf and _needed_mib(fitting[:count]) > budget_mib:
        # On unequal cards, a percentage of a smaller one may still be within the quota.
        fitting.sort(key=lambda each: each[1].free_mib - each[0])
        if _needed_mib(fitting[:count]) > budget_mib:
            return []
    return fitting[:count]


def _needed_mib(picks: list[tuple[int, CardRoom]]) -> int:
    return sum(card.free_mib - left for left, card in picks)


def shares_on(request: Request, cards: Iterable[CardRoom]) -> Shares:
    in_order = sorted(cards, key=lambda card: card.index)
    return tuple(Share(card.uuid, need_mib(request, card), request.compute) for card in in_order)


def choose(request: Request, room: Room, budget_mib: float = math.inf, prefer: Collection[str] = ()) -> Shares:
    """The shares that the request takes here, or none. `budget_mib` is what its quotas have left."""
    return shares_on(request, (card for _, card in _pick(request, room, budget_mib, prefer)))


def need_on_alike(request: Request, room: Room, budget_mib: float) -> int:
    """What it takes of each card in a room whose cards are alike, or 0 if no such room would do."""
    need, count = need_mib(request, room.cards[0]), request.gpus or 1
    return need if len(room.cards) >= count and need * count <= budget_mib and allows(request, room.cards[0]) else 0


def scorer(request: Request, budget_mib: float = math.inf, cpu_milli: int = 0) -> Scorer:
    """Spread takes the emptiest cards. Pack takes, in this order:

    1. the tightest cards;
    2. the node with the least CPU per GiB that still covers the pod's, so that no node's CPU runs out before its cards;
    3. the fullest node, which keeps whole nodes for large requests.
    """

    def node_part(room: Room, taken_mib: int) -> int:
        covered = room.cpu_per_gib >= cpu.per_gib(cpu_milli, taken_mib)
        return (room.cpu_per_gib if covered else _SHORT_OF_CPU) * _CPU_WEIGHT + room.free_mib

    def score(room: Room) -> int | None:
        if not (picks := _pick(request, room, budget_mib)):
            return None
        card_part = sum(left for left, _ in picks) * _CARD_WEIGHT
        if request.policy is Policy.SPREAD:
            return -card_part - room.free_mib
        return card_part + node_part(room, _needed_mib(picks))

    count, compute, spread = request.gpus or 1, request.compute, request.policy is Policy.SPREAD
    named = named_uuids(request)
    by_kind: dict[
        str, tuple[int, int]
    ] = {}  # the MiB that it takes of each such card, and the CPU per GiB that it wants

    def score_alike(room: Room) -> int | None:
        """The same score from the sorted free sizes alone, since a filter call may offer thousands of nodes."""
        if not room.kind or (compute and compute > room.least_compute) or (named and named & room.uuids):
            return score(room)
        if room.kind not in by_kind:
            need = need_on_alike(request, room, budget_mib)
            by_kind[room.kind] = need, cpu.per_gib(cpu_milli, need * count)
        need, wanted_cpu = by_kind[room.kind]
        frees = room.frees
        if not need or frees[-count] < need:
            return None
        if spread:
            return (need * count - sum(frees[-count:])) * _CARD_WEIGHT - room.free_mib
        first = bisect_left(frees, need)
        left = frees[first] - need if count == 1 else sum(frees[first : first + count]) - need * count
        cpu_part = room.cpu_per_gib if room.cpu_per_gib >= wanted_cpu else _SHORT_OF_CPU
        return left * _CARD_WEIGHT + cpu_part * _CPU_WEIGHT + room.free_mib

    return score_alike


def best(request: Request, rooms: Iterable[Room], budget_mib: float = math.inf, cpu_milli: int = 0) -> Room | None:
    score = scorer(request, budget_mib, cpu_milli)
    lowest, winner = math.inf, None
    for room in rooms:
        if (value := score(room)) is not None and value < lowest:
            lowest, winner = value, room
    return winner


def smallest_mib(request: Request, room: Room) -> int | None:
    """The least that the request could ever take here, or None if it never could."""
    count = card_count(request, room)
    needs = sorted(
        need_mib(request, card) for card in (*room.cards, *room.closed_cards) if fits_when_empty(request, card)
    )
    return sum(needs[:count]) if len(needs) >= count else None


def why_not(request: Request, room: Room) -> Reason:
    """Why a request does not fit in this room, quotas aside."""
    count = card_count(request, room)
    suitable = [card for card in room.cards if fits_when_empty(request, card)]
    if len(suitable) >= count:
        if room.full:
            return Reason.TOO_MANY_GRANTS
        with_memory = sum(need_mib(request, card) <= card.free_mib for card in suitable)
        return Reason.WAITING_FOR_COMPUTE if with_memory >= count else Reason.WAITING_FOR_MEMORY
    if smallest_mib(request, room) is not None:
        return Reason.GPUS_UNAVAILABLE
    cards = (*room.cards, *room.closed_cards)
    if request.lease:
        return Reason.EXCEEDS_RESERVATION if room.reservation else Reason.WAITING_FOR_RESERVATION
    if not cards:
        return Reason.NO_GPUS
    return Reason.NEVER_FITS if any(allows(request, card) for card in cards) else Reason.NO_MATCHING_GPU
