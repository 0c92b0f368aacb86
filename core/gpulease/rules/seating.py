"""Where a gang's members go: on the fewest nodes, and then under one value of a label.

It is greedy. Each round takes the node that holds most of those who are left, and the hardest to place choose first.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from gpulease.model.gang import Member
from gpulease.model.ledger import Share, Shares, total_mib
from gpulease.model.node import Node
from gpulease.model.team import Cards
from gpulease.rules import placement
from gpulease.rules.quota import UNLIMITED, Headroom
from gpulease.rules.room import Room, misfit, room_less


class Seat(NamedTuple):
    """A place that has not been booked."""

    member: Member
    node: str
    devices: Shares = ()
    cards: Cards = ()


Seating = Sequence[Seat]


class Site(Struct, frozen=True):
    """One node, as one gang finds it."""

    node: Node
    room: Room
    free: Mapping[str, int]  # of each resource that a member asks for
    kinds: frozenset[str]  # of the members that accept the node

    def takes(self, member: Member) -> bool:
        """Whether all but its GPUs would do."""
        return member.kind in self.kinds and all(need <= self.free[name] for name, need in member.demands.amounts)

    def seat(self, member: Member, devices: Shares) -> Seat:
        uuids = {share.uuid for share in devices}
        cards = [card for card in self.room.all_cards if card.uuid in uuids]
        return Seat(member, self.node.name, devices, placement.cost_of(member.request, cards) if member.request else ())

    def less(self, seats: Iterable[Seat]) -> "Site":
        free, devices = dict(self.free), list[Share]()
        for each in seats:
            devices += each.devices
            for name, need in each.member.demands.amounts:
                free[name] -= need
        return Site(self.node, room_less(self.room, devices), free, self.kinds)

    def holds(self, seats: Seating) -> bool:
        free = self.less(seats).free
        enough = all(free[name] >= 0 for each in seats for name, _ in each.member.demands.amounts)
        return enough and misfit(self.room.cards, (share for each in seats for share in each.devices)) is None


def less(left: Headroom, seats: Iterable[Seat]) -> Headroom:
    """Each member with a GPU counts as one lease."""
    for each in seats if left is not UNLIMITED else ():
        left = left.less(total_mib(each.devices), bool(each.devices), each.cards)
    return left


def by_node(seats: Iterable[Seat]) -> dict[str, list[Seat]]:
    """In the order of the nodes' names."""
    found: dict[str, list[Seat]] = {}
    for each in sorted(seats, key=lambda each: each.node):
        found.setdefault(each.node, []).append(each)
    return found


def hardest_first(members: Iterable[Member], sites: Iterable[Site]) -> list[Member]:
    """Those with a GPU, then those that accept the fewest nodes, then the largest."""
    choices = Counter(kind for site in sites for kind in site.kinds)

    def ease(member: Member) -> tuple[Any, ...]:
        request, amounts = member.request, [-need for _, need in member.demands.amounts]
        if request is None:
            return True, choices[member.kind], amounts, member.kind
        size = not request.whole, -(request.gpus or 1), -(request.memory_percent or 0), -(request.memory_mib or 0)
        return False, choices[member.kind], size, amounts, member.kind

    return sorted(members, key=ease)


def seat_all(members: Sequence[Member], sites: Sequence[Site], left: Headroom = UNLIMITED, label: str = "") -> Seating:
    """A seat for every member, or none."""
    lines: dict[str, list[Member]] = {}
    for member in hardest_first(members, sites):
        lines.setdefault(member.kind, []).append(member)
    search = _Search(list(lines.values()), left)
    anywhere = search.seating(sites)
    domains: dict[str, list[Site]] = {}
    for site in sites if anywhere else ():
        if label in site.node.labels:
            domains.setdefault(site.node.labels[label], []).append(site)
    # The smallest that will do, which keeps the larger ones for larger gangs.
    for domain in sorted(domains.values(), key=lambda each: sum(site.room.free_mib for site in each)):
        if (together := search.seating(domain)) and len(by_node(together)) <= len(by_node(anywhere)):
            return together
    return anywhere


def fill(site: Site, lines: Iterable[Sequence[Member]], left: Headroom) -> Iterator[Seat]:
    """As many as fit on one node. Each line has members of one kind."""
    for line in lines:
        for member in line:
            if not site.takes(member):
                break
            devices = placement.choose(member.request, site.room, left) if member.request else ()
            if member.request and not devices:
                break
            yield (taken := site.seat(member, devices))
            site, left = site.less([taken]), less(left, [taken])


class _Search:
    """Most nodes look alike to a gang, so what fits on one is worked out once for all of them."""

    def __init__(self, lines: list[list[Member]], left: Headroom) -> None:
        self._lines, self._left = lines, left
        self._most = sum((Counter(dict(each.demands.amounts)) for line in lines for each in line), Counter[str]())
        self._names_cards = any(line[0].request and placement.named_uuids(line[0].request) for line in lines)
        self._counts: dict[tuple[Any, ...], int] = {}

    def seating(self, sites: Sequence[Site]) -> Seating:
        lines, left, seats = self._lines, self._left, list[Seat]()
        heap = [(-self._count(site, lines, left), site.room.free_mib, site.node.name, site) for site in sites]
        heapq.heapify(heap)
        while any(lines) and heap and heap[0][0]:
            # A count only falls as members are seated, so the best one stands if it has not fallen.
            known, free_mib, name, site = heapq.heappop(heap)
            if (count := self._count(site, lines, left)) != -known:
                heapq.heappush(heap, (-count, free_mib, name, site))
                continue
            taken = list(fill(site, lines, left))
            seated = {each.member.holder.uid for each in taken}
            lines = [[each for each in line if each.holder.uid not in seated] for line in lines]
            seats, left = seats + taken, less(left, taken)
        return [] if any(lines) else seats

    def _count(self, site: Site, lines: list[list[Member]], left: Headroom) -> int:
        cards = (card if self._names_cards else card._replace(uuid="") for card in site.room.cards)
        free = (min(site.free[name], most) for name, most in self._most.items())
        accounts = left.memory_mib, left.limit and left.limit.left
        key = site.kinds, site.room.full, *cards, *free, *accounts, *map(len, lines)
        if key not in self._counts:
            self._counts[key] = sum(1 for _ in fill(site, lines, left))
        return self._counts[key]
