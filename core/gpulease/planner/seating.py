"""Where a request's members go: on the fewest nodes, and then under one value of a label.

It is greedy. Each round takes the node that holds most of those who are left, and the hardest to place choose first.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from gpulease.model.account import UNLIMITED, Cost, Headroom
from gpulease.model.cards import Cards
from gpulease.model.gang import Member
from gpulease.model.node import Node
from gpulease.model.shares import Shares, total_mib
from gpulease.planner.neighbours import Neighbours
from gpulease.rules import placement
from gpulease.rules.room import Room, misfit, room_less

# So much of a resource stands for an amount that nobody need check.
PLENTY = 1 << 62


class Seat(NamedTuple):
    """A member's place, before it has been booked."""

    member: Member
    node: str
    devices: Shares = ()
    cards: Cards = ()  # what the devices come to for a team

    @classmethod
    def on(cls, room: Room, member: Member, devices: Shares) -> "Seat":
        uuids = {share.uuid for share in devices}
        cards = [card for card in room.cards if card.uuid in uuids]
        return cls(member, room.node, devices, placement.cost_of(member.request, cards) if member.request else ())


Seating = Sequence[Seat]


class Site(Struct, frozen=True):
    """One node, as one request finds it."""

    node: Node
    room: Room
    free: Mapping[str, int]  # of each resource that a member asks for
    kinds: frozenset[str]  # of the members that accept the node

    def takes(self, member: Member) -> bool:
        """Whether all but its GPUs would do."""
        return member.kind in self.kinds and all(need <= self.free[name] for name, need in member.demands.amounts)

    def less(self, seats: Seating) -> "Site":
        if not seats:
            return self
        free = dict(self.free)
        for name, need in (amount for seat in seats for amount in seat.member.demands.amounts):
            if name in free:
                free[name] -= need
        return Site(
            self.node, room_less(self.room, [share for seat in seats for share in seat.devices]), free, self.kinds
        )

    def has_resources_for(self, seats: Seating) -> bool:
        free = self.less(seats).free
        return all(free[name] >= 0 for seat in seats for name, _ in seat.member.demands.amounts)

    def holds(self, seats: Seating) -> bool:
        devices = [share for seat in seats for share in seat.devices]
        return self.has_resources_for(seats) and misfit(self.room.cards, devices) is None


def cost_of_seats(seats: Iterable[Seat]) -> Cost:
    """Each member with a GPU counts as one lease."""
    return Cost.total(Cost(total_mib(seat.devices), int(bool(seat.devices)), seat.cards) for seat in seats)


def by_node(seats: Iterable[Seat]) -> dict[str, list[Seat]]:
    """Groups the seats by node, in the order of the nodes' names."""
    found: dict[str, list[Seat]] = {}
    for seat in sorted(seats, key=lambda seat: seat.node):
        found.setdefault(seat.node, []).append(seat)
    return found


def hardest_first(members: Sequence[Member], accepted: Iterable[frozenset[str]]) -> list[Member]:
    """Orders the members: those with a GPU, then those that accept the fewest nodes, then the largest.

    `accepted` has the kinds that accept each node. A member with a pod affinity comes after those that it may need.
    """
    if len(members) == 1:
        return list(members)
    choices = Counter(kind for kinds in accepted for kind in kinds)

    def ease(member: Member) -> tuple[Any, ...]:
        request, amounts = member.request, [-need for _, need in member.demands.amounts]
        follows = bool(member.demands.affinities)
        if request is None:
            return follows, True, choices[member.kind], amounts, member.kind
        size = not request.whole, -(request.gpus or 1), -(request.memory_percent or 0), -(request.memory_mib or 0)
        return follows, False, choices[member.kind], size, amounts, member.kind

    return sorted(members, key=ease)


def seat_all(
    members: Sequence[Member],
    sites: Sequence[Site],
    left: Headroom = UNLIMITED,
    label: str = "",
    neighbours: Neighbours | None = None,
) -> Seating:
    """A seat for every member, or none. It prefers nodes with one value of `label`, unless that takes more nodes."""
    lines: dict[str, list[Member]] = {}
    for member in hardest_first(members, (site.kinds for site in sites)):
        lines.setdefault(member.kind, []).append(member)
    search = _Search(list(lines.values()), left, neighbours)
    if not (anywhere := search.seating(sites)):
        # Members that must be together follow the first, which may have chosen a domain that is too small.
        domains = _domains(sites, neighbours.together_by) if neighbours else []
        return next(filter(None, map(search.seating, domains)), [])
    for domain in _domains(sites, label):
        if (together := search.seating(domain)) and len(by_node(together)) <= len(by_node(anywhere)):
            return together
    return anywhere


def _domains(sites: Sequence[Site], label: str) -> list[list[Site]]:
    """The sites by their value of the label. The smallest come first, which keeps the larger for larger gangs."""
    domains: dict[str, list[Site]] = {}
    for site in sites:
        if label in site.node.labels:
            domains.setdefault(site.node.labels[label], []).append(site)
    return sorted(domains.values(), key=lambda domain: sum(site.room.free_mib for site in domain))


def fill(
    site: Site, lines: Iterable[Sequence[Member]], left: Headroom, neighbours: Neighbours | None = None
) -> Iterator[Seat]:
    """Seats as many as fit on one node, and adds them to `neighbours`. Each line has members of one kind."""
    for line in lines:
        for member in line:
            if not site.takes(member) or (neighbours and not neighbours.allow(member, site.node.name)):
                break
            devices = placement.choose(member.request, site.room, left) if member.request else ()
            if member.request and not devices:
                break
            if neighbours:
                neighbours.add(member, site.node.name)
            yield (seat := Seat.on(site.room, member, devices))
            site, left = site.less([seat]), left.less(cost_of_seats([seat]))


class _Search:
    """Most nodes look alike to a gang, so what fits on one is worked out once for all of them."""

    def __init__(self, lines: list[list[Member]], left: Headroom, neighbours: Neighbours | None) -> None:
        self._lines, self._left, self._neighbours = lines, left, neighbours
        self._most = sum((Counter(dict(member.demands.amounts)) for line in lines for member in line), Counter[str]())
        self._names_cards = any(line[0].request and placement.named_uuids(line[0].request) for line in lines)
        self._counts: dict[tuple[Any, ...], int] = {}

    def seating(self, sites: Sequence[Site]) -> Seating:
        lines, left, seats = self._lines, self._left, list[Seat]()
        neighbours = self._neighbours and self._neighbours.copy()
        heap = [(-self._count(site, lines, left), site.room.free_mib, site.node.name, site) for site in sites]
        heapq.heapify(heap)
        forbidden = []  # by the rules about other pods, which may allow them again once another member is seated
        while any(lines) and heap and heap[0][0]:
            # A count only falls as members are seated, so the best one stands if it has not fallen.
            known, free_mib, name, site = heapq.heappop(heap)
            if (count := self._count(site, lines, left)) != -known:
                heapq.heappush(heap, (-count, free_mib, name, site))
                continue
            taken = list(fill(site, lines, left, neighbours))
            if neighbours:
                forbidden.append((known, free_mib, name, site.less(taken)))
            while taken and forbidden:
                heapq.heappush(heap, forbidden.pop())
            seated = {seat.member.holder.uid for seat in taken}
            lines = (
                [[member for member in line if member.holder.uid not in seated] for line in lines] if taken else lines
            )
            seats, left = seats + taken, left.less(cost_of_seats(taken))
        return [] if any(lines) else seats

    def _count(self, site: Site, lines: list[list[Member]], left: Headroom) -> int:
        cards = (card if self._names_cards else card._replace(uuid="") for card in site.room.cards)
        free = (min(site.free[name], most) for name, most in self._most.items())
        accounts = left.memory_mib, left.limit and left.limit.left
        key = site.kinds, site.room.full, *cards, *free, *accounts, *map(len, lines)
        if key not in self._counts:
            self._counts[key] = sum(1 for _ in fill(site, lines, left))
        return self._counts[key]
