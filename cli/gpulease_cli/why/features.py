"""Where a pod cannot go because it asks for the cap or for parking, in each node's own words."""

from collections.abc import Iterable

from gpulease.model.ledger import Ledger
from gpulease.model.names import PARK_FEATURE, REQUEST_PREFIX
from gpulease.model.request import Request
from gpulease.rules import placement
from gpulease.rules.features import why_not_offered
from gpulease.rules.room import Room
from gpulease_cli.why.case import MOST_NODES
from gpulease_cli.words import counted, listed


def not_offered_lines(request: Request, rooms: Iterable[tuple[Ledger, Room]]) -> list[str]:
    """One line for each cause that keeps it off cards that would otherwise do."""
    nodes_by_cause: dict[str, dict[str, None]] = {}
    for ledger, room in rooms if request.needs else ():
        groups = placement.suitable_groups(
            placement.without_needs(request), room.all_cards, placement.card_count(request, room)
        )
        suitable = {card.uuid for group in groups for card in group}
        for card in (card for card in ledger.cards if card.uuid in suitable):
            causes = (why_not_offered(ledger, card, feature) for feature in request.needs)
            if cause := next(filter(None, causes), ""):
                has_others = any(placement.fits_when_empty(request, other) for other in room.all_cards)
                place = f"the MIG instances of {ledger.name}" if has_others else ledger.name
                nodes_by_cause.setdefault(cause, {})[place] = None
    lines = [f"Not on {listed(list(nodes))}, because {cause}." for cause, nodes in nodes_by_cause.items()]
    hidden = len(lines) - MOST_NODES
    return lines[:MOST_NODES] + ([f"Other nodes have {counted(hidden, 'more cause')}."] if hidden > 0 else [])


def how_to_do_without(request: Request) -> str:
    if request.is_elastic:
        return f"Remove {REQUEST_PREFIX}max-memory, and ask for the most that it needs with {REQUEST_PREFIX}memory."
    if PARK_FEATURE in request.needs:
        return f"Remove {REQUEST_PREFIX}park, and it is evicted when it must give way."
    written = " and ".join(REQUEST_PREFIX + key for key in ("cap", "park") if getattr(request, key))
    return f"Remove {written}, and it may run uncapped."
