"""What is free on a node, or inside a reservation: the frozen view that placement works on."""

import operator
from array import array
from collections.abc import Collection, Iterable
from functools import lru_cache
from sys import intern
from typing import NamedTuple

from msgspec.structs import replace

from gpulease.model import cpu
from gpulease.model.ask import Ask, Right
from gpulease.model.card import Card, Instance
from gpulease.model.grant import Grant
from gpulease.model.ledger import MAX_GRANTS, Ledger
from gpulease.model.links import Link, Links, link_to
from gpulease.model.shares import ALL_SEATS, Share, per_card, seats_per_card
from gpulease.rules.features import offered_on


class Amounts(NamedTuple):
    """So much of each thing that a card has."""

    memory_mib: int
    compute: int
    seats: int

    def shortfall(self, memory_mib: int, compute: int, seats: int) -> tuple[int, int, int]:
        return (
            max(memory_mib - self.memory_mib, 0),
            compute and max(compute - self.compute, 0),
            seats and max(seats - self.seats, 0),
        )

    def least(self, other: "Amounts | None") -> "Amounts":
        return Amounts(*map(min, self, other)) if other else self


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
    free_seats: int = ALL_SEATS  # see `shares.seats_for`
    parked_mib: int = 0  # what the pods that are parked off it get back when they wake
    total_mib: int = 0  # with what the driver keeps
    left_by_rights: Amounts | None = None  # the most that their rights of return leave this request
    siblings: int = 0  # the other pods of this request's controller that are on it

    @property
    def free(self) -> Amounts:
        return Amounts(self.free_mib, self.free_compute, self.free_seats)

    def shortfall(self, memory_mib: int, compute: int, seats: int) -> tuple[int, int, int]:
        """How much memory, compute and seats the card lacks for a share. This is the one rule for what fits."""
        return self.free.least(self.left_by_rights).shortfall(memory_mib, compute, seats)

    def fits(self, memory_mib: int, compute: int, seats: int) -> bool:
        return self.shortfall(memory_mib, compute, seats) == (0, 0, 0)

    @property
    def most_compute(self) -> int:
        """The most compute that a new share could name. It is -1 where a holder has the card alone."""
        _, compute, seats = self.free.least(self.left_by_rights)
        return -1 if seats < 1 else min(compute, 100 if seats == ALL_SEATS else 99)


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
        self.least_compute = min((card.most_compute for card in self.cards), default=0)
        # Most nodes have cards of one model and size. What a request makes of such a card is then worked out only once.
        kinds = {(card.model, card.card_mib, card.total_mib, card.features) for card in self.cards}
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


def misfit(cards: Iterable[CardRoom], shares: Collection[Share], *, already_there: bool = False) -> str | None:
    """The UUID of the first card that is missing from `cards` or lacks the room for its shares. None if all fit.

    Shares that are `already_there`, such as those of running pods that are adopted, need no seat.
    """
    by_uuid, seats = {card.uuid: card for card in cards}, {} if already_there else seats_per_card(shares)
    for uuid, (memory_mib, compute) in per_card(shares).items():
        if uuid not in by_uuid or not by_uuid[uuid].fits(memory_mib, compute, seats.get(uuid, 0)):
            return uuid
    return None


def room_of(ledger: Ledger, claims: Collection[Share] = (), *, usable: bool = True, cpu_milli: int = 0) -> Room:
    """The node's room, less `claims`: assumptions and nominations."""
    open_cards, closed_cards = list[CardRoom](), list[CardRoom]()
    for card in ledger.cards:
        booked_mib, booked_compute = ledger.booked.get(card.uuid, (0, 0))
        room = _card_room(
            ledger,
            card,
            size=(card.memory_mib, 100),
            taken=(card.unaccounted_mib + booked_mib, booked_compute, ledger.seats_taken.get(card.uuid, 0)),
        )
        (open_cards if usable and ledger.accepts(card) else closed_cards).append(room)
    full = len(ledger.grants) >= MAX_GRANTS
    return Room(ledger.name, _less(open_cards, claims), _less(closed_cards, claims), full=full, cpu_milli=cpu_milli)


def room_less(room: Room, shares: Collection[Share]) -> Room:
    return Room(room.node, _less(room.cards, shares), room.closed_cards, full=room.full)


def left_beside(ledger: Ledger, right: Right) -> dict[str, Amounts]:
    """What would be free on each of a parked pod's cards if it were awake, and all had given way to it that would."""
    staying = tuple(grant for grant in ledger.grants if grant.id in right.beside)
    uuids = {share.uuid for share in right.shares}
    cards = tuple(card for card in ledger.cards if card.uuid in uuids)
    return {
        card.uuid: card.free for card in room_of(replace(ledger, cards=cards, grants=staying), right.shares).all_cards
    }


def room_among(room: Room, ask: Ask, ledger: Ledger, cpu_milli: int) -> Room:
    """The same room, with the rights of return that bind the request, and with its siblings."""
    left: dict[str, Amounts] = {}
    for right in ask.rights:
        left |= {uuid: amounts.least(left.get(uuid)) for uuid, amounts in left_beside(ledger, right).items()}
    cards = (
        card._replace(left_by_rights=left.get(card.uuid), siblings=ask.sibling_cards.count(card.uuid))
        for card in room.cards
    )
    return Room(room.node, cards, room.closed_cards, full=room.full, cpu_milli=cpu_milli)


def room_inside(ledger: Ledger, reservation: Grant, claims: Iterable[Share] = (), *, usable: bool = True) -> Room:
    taken = [*claims, *(share for grant in ledger.inside(reservation.id) for share in grant.devices)]
    open_cards, closed_cards = list[CardRoom](), list[CardRoom]()
    for share in reservation.allowed:
        if card := ledger.card(share.uuid):
            compute = share.compute or (100 if share.memory_mib >= card.memory_mib else 0)
            room = _card_room(ledger, card, size=(share.memory_mib, compute), taken=(0, 0, 0))
            (open_cards if usable and ledger.accepts(card) and not reservation.closing else closed_cards).append(room)
    full = len(ledger.grants) >= MAX_GRANTS
    return Room(
        ledger.name, _less(open_cards, taken), _less(closed_cards, taken), full=full, reservation=reservation.id
    )


def _card_room(ledger: Ledger, card: Card, size: tuple[int, int], taken: tuple[int, int, int]) -> CardRoom:
    (size_mib, size_compute), (taken_mib, taken_compute, taken_seats) = size, taken
    return CardRoom(
        size_mib - taken_mib,
        card.index,
        size_compute - taken_compute,
        card.uuid,
        card.model,
        card.memory_mib,
        size_mib,
        size_compute,
        card.links,
        card.instance,
        offered_on(ledger, card),
        ALL_SEATS - taken_seats,
        ledger.parked.get(card.uuid, (0, 0))[0],
        card.total_mib or card.memory_mib,
    )


def _less(cards: list[CardRoom], shares: Collection[Share]) -> list[CardRoom]:
    if not (cards and shares):
        return cards
    seats = seats_per_card(shares)
    taken = {uuid: (*amounts, seats.get(uuid, 0)) for uuid, amounts in per_card(shares).items()}

    def reduced(card: CardRoom) -> CardRoom:
        memory_mib, compute, free_seats = map(operator.sub, card.free, taken[card.uuid])
        left = card.left_by_rights and Amounts(*map(operator.sub, card.left_by_rights, taken[card.uuid]))
        return card._replace(free_mib=memory_mib, free_compute=compute, free_seats=free_seats, left_by_rights=left)

    return [reduced(card) if card.uuid in taken else card for card in cards]


def open_reservation(ledger: Ledger, namespace: str, name: str, grant_id: str = "") -> Grant | None:
    """For a moment a name may have several grants: a rival attempt's, or that of an earlier lease of this name."""
    for grant in ledger.reservations:
        named = (grant.holder.namespace, grant.reservation_name) == (namespace, name)
        if named and grant_id in ("", grant.id) and not grant.closing:
            return grant
    return None
