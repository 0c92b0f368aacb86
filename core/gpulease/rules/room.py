"""What is free on a node, or inside a reservation: the frozen view that placement works on."""

from array import array
from collections.abc import Iterable
from functools import lru_cache
from sys import intern
from typing import NamedTuple

from gpulease.model import cpu
from gpulease.model.ledger import MAX_GRANTS, Grant, Instance, Ledger, Share, per_card
from gpulease.model.links import Link, Links, link_to
from gpulease.rules.features import offered_on


class CardRoom(NamedTuple):
    """What is free on one card. These sort fullest first."""

    free_mib: int  # below zero where nominations or unaccounted use exceed what is left
    index: int  # type: ignore[assignment]
    free_compute: int
    uuid: str
    model: str
    card_mib: int  # what a percentage refers to
    size_mib: int  # the most there could be: the card, or the reservation's part of it
    size_compute: int
    links: Links = ()
    instance: Instance | None = None
    features: tuple[str, ...] = ()  # those of the cap and parking that a pod can have on it

    def shortfall(self, memory_mib: int, compute: int) -> tuple[int, int]:
        """How much memory and compute the card lacks for a share. This is the one rule for what fits."""
        return max(memory_mib - self.free_mib, 0), compute and max(compute - self.free_compute, 0)

    def fits(self, memory_mib: int, compute: int) -> bool:
        return self.shortfall(memory_mib, compute) == (0, 0)


class Room:
    """What one request may use on one node, with the figures that placement needs worked out ahead."""

    __slots__ = (
        "cards",
        "closed_cards",
        "cpu_per_gib",
        "even",
        "free_mib",
        "frees",
        "full",
        "fullness",
        "kind",
        "least_compute",
        "node",
        "reservation",
        "uuids",
    )

    def __init__(
        self,
        node: str,
        cards: Iterable[CardRoom] = (),
        closed_cards: Iterable[CardRoom] = (),
        *,
        full: bool = False,
        reservation: str = "",
        cpu_milli: int = 0,
    ) -> None:
        self.node = node
        self.cards = sorted(cards)  # open to new grants, fullest first
        self.closed_cards = list(closed_cards)
        self.full = full
        self.reservation = reservation
        self.frees = array("q", () if full else (card.free_mib for card in self.cards))
        self.free_mib = sum(self.frees)
        self.fullness = 1_000_000 - 1_000_000 * self.free_mib // max(sum(card.size_mib for card in self.cards), 1)
        self.cpu_per_gib = cpu.per_gib(cpu_milli, sum(card.card_mib for card in self.all_cards))
        self.uuids = frozenset(card.uuid.casefold() for card in self.cards)
        self.least_compute = min((card.free_compute for card in self.cards), default=0)
        # Most nodes have cards of one model and size. What a request makes of such a card is then worked out only once.
        kinds = {(card.model, card.card_mib, card.features) for card in self.cards}
        wiring, self.even = _wiring(
            frozenset((card.index, card.links) for card in self.cards if card.links), len(self.cards)
        )
        alike = len(kinds) == 1 and not (full or reservation)
        self.kind = intern(repr((*kinds, len(self.cards), wiring))) if alike else ""

    @property
    def all_cards(self) -> tuple[CardRoom, ...]:
        return *self.cards, *self.closed_cards


@lru_cache(maxsize=1024)
def _wiring(linked: frozenset[tuple[int, Links]], count: int) -> tuple[int, bool]:
    """A number that is the same for rooms that are wired alike, and whether all pairs of cards have the same link."""
    pairs = {link_to(links, other) for index, links in linked for other, _ in linked if other != index}
    return hash(linked), len(pairs | ({Link.NONE} if len(linked) < count else set())) <= 1


def misfit(cards: Iterable[CardRoom], shares: Iterable[Share]) -> str | None:
    """The UUID of the first card that is missing from `cards` or lacks the room for its shares. None if all fit."""
    by_uuid = {card.uuid: card for card in cards}
    wanted = per_card(shares).items()
    return next((uuid for uuid, amounts in wanted if uuid not in by_uuid or not by_uuid[uuid].fits(*amounts)), None)


def room_of(ledger: Ledger, claims: Iterable[Share] = (), *, usable: bool = True, cpu_milli: int = 0) -> Room:
    """The node's room, less `claims`: assumptions and nominations."""
    claimed = per_card(claims)
    cards: tuple[list[CardRoom], list[CardRoom]] = [], []
    for card in ledger.cards:
        booked_mib, booked_compute = ledger.booked.get(card.uuid, (0, 0))
        claimed_mib, claimed_compute = claimed.get(card.uuid, (0, 0))
        free_mib = card.memory_mib - card.unaccounted_mib - booked_mib - claimed_mib
        free_compute = 100 - booked_compute - claimed_compute
        room = CardRoom(
            free_mib,
            card.index,
            free_compute,
            card.uuid,
            card.model,
            card.memory_mib,
            card.memory_mib,
            100,
            card.links,
            card.instance,
            offered_on(ledger, card),
        )
        cards[not (usable and ledger.accepts(card))].append(room)
    return Room(ledger.name, *cards, full=len(ledger.grants) >= MAX_GRANTS, cpu_milli=cpu_milli)


def room_less(room: Room, shares: Iterable[Share]) -> Room:
    taken, cards = per_card(shares), []
    for card in room.cards:
        mib, compute = taken.get(card.uuid, (0, 0))
        cards.append(card._replace(free_mib=card.free_mib - mib, free_compute=card.free_compute - compute))
    return Room(room.node, cards, room.closed_cards, full=room.full)


def room_inside(ledger: Ledger, reservation: Grant, claims: Iterable[Share] = (), *, usable: bool = True) -> Room:
    taken = per_card([*claims, *(share for grant in ledger.inside(reservation.id) for share in grant.devices)])
    cards: tuple[list[CardRoom], list[CardRoom]] = [], []
    for share in reservation.allowed:
        if (card := ledger.card(share.uuid)) is None:
            continue
        taken_mib, taken_compute = taken.get(share.uuid, (0, 0))
        compute = share.compute or (100 if share.memory_mib >= card.memory_mib else 0)
        free_mib, free_compute = share.memory_mib - taken_mib, compute - taken_compute
        room = CardRoom(
            free_mib,
            card.index,
            free_compute,
            card.uuid,
            card.model,
            card.memory_mib,
            share.memory_mib,
            compute,
            card.links,
            card.instance,
            offered_on(ledger, card),
        )
        cards[not (usable and ledger.accepts(card) and not reservation.closing)].append(room)
    return Room(ledger.name, *cards, full=len(ledger.grants) >= MAX_GRANTS, reservation=reservation.id)


def open_reservation(ledger: Ledger, namespace: str, name: str, grant_id: str = "") -> Grant | None:
    """For a moment a name may have several grants: a rival attempt's, or that of an earlier lease of this name."""
    for grant in ledger.reservations:
        named = (grant.holder.namespace, grant.reservation_name) == (namespace, name)
        if named and grant_id in ("", grant.id) and not grant.closing:
            return grant
    return None
