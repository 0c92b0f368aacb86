"""The room to keep for a request that has waited too long: the cards that are nearest to having room for it.

A node keeps room for one starving request at a time, and that is the first in the queue that wants it. Wakes keep it
card by card.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpulease.model.account import Headroom
from gpulease.model.ask import Ask
from gpulease.model.gang import Member
from gpulease.model.ledger import Ledger
from gpulease.planner.answers import Fits, Steps
from gpulease.planner.options import Option, Options
from gpulease.planner.seating import Seat, cost_of_seats, hardest_first
from gpulease.planner.sites import Sites
from gpulease.planner.snapshot import Snapshot
from gpulease.planner.victims import Evictability, gone_in_time
from gpulease.rules import placement
from gpulease.rules.ranking import with_room_kept
from gpulease.rules.room import Room


def room_to_keep(snapshot: Snapshot, ask: Ask, offered: Sequence[str]) -> Steps[Fits | None]:
    """Room inside its team's guarantee is kept at that rank. Nobody keeps more than their accounts would admit."""
    left = snapshot.headroom_for_keeping(ask, snapshot.headroom_for_nominating(ask))
    if left.budget_mib < sum(member.request.memory_mib or 1 for member in ask.members if member.request):
        return None
    guaranteed = [(replace(ask, guaranteed=True), left.within_guarantee)] if left.guarantee else []
    for ranked, budget in (*guaranteed, (ask, left)):
        if kept := (yield from _Search(snapshot, ranked, offered, budget).run()):
            return kept
    return None


class _Search:
    def __init__(self, snapshot: Snapshot, ask: Ask, offered: Sequence[str], left: Headroom) -> None:
        self._snapshot, self._ask, self._offered, self._left = snapshot, ask, offered, left
        self._sites = Sites(snapshot, ask, offered)
        self._options = Options(offered, self._find, self._is_affordable, self._sites.neighbours)

    def run(self) -> Steps[Fits | None]:
        for member in hardest_first(self._ask.members, self._sites.accepting(self._offered)):
            if (yield from self._options.take_cheapest(member)) is None:
                return None
        return Fits(self._ask, self._options.seats) if any(seat.devices for seat in self._options.seats) else None

    def _is_affordable(self, option: Option) -> bool:
        return self._left.refusal(cost_of_seats([*self._options.seats, option.seat])) is None

    def _find(self, member: Member, node: str) -> Iterator[Option]:
        request, ledger, taken = member.request, self._sites.ledger(node), self._options.taken_on(node)
        if not self._sites.kinds_on(node) or (
            request and (ledger is None or with_room_kept(ledger, self._ask) is None)
        ):
            return
        gone = gone_in_time(self._ask, ledger, self._evictability(ledger)) if ledger else set()
        emptied = self._sites.without(node, gone, nominations=False).less(taken)
        if not emptied.takes(member):
            return
        if request is None or ledger is None:
            yield Option((False, 0), Seat(member, node))
            return
        usable = {card.uuid for card in emptied.room.cards if not any(placement.shortfall(request, card))}
        cards = [
            card
            for card in self._sites.without(node, (), nominations=False).less(taken).room.cards
            if card.uuid in usable
        ]
        for model in sorted({card.model for card in cards}) if self._left.limit else ():
            yield from self._nearest(member, Room(node, (card for card in cards if card.model == model)))
        yield from self._nearest(member, Room(node, cards))

    def _evictability(self, ledger: Ledger) -> Evictability:
        """Only a wake's kept room depends on it, and any other request would have it worked out for every node."""
        return self._snapshot.holders.evictability(ledger, self._ask) if self._ask.wakes else Evictability()

    def _nearest(self, member: Member, room: Room) -> Iterator[Option]:
        """It takes another request's turn only where it has no other choice."""
        ledger = self._sites.ledger(room.node)
        if member.request and (nearest := placement.nearest_cards(member.request, room)):
            lacking_mib, cards = nearest
            seat = Seat.on(room, member, placement.shares_on(member.request, cards))
            yield Option((bool(ledger and ledger.nominations), lacking_mib), seat)
