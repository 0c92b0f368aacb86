"""A probe's readings, turned into the ledger's cards. Pure."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpulease.model.card import Card, Health
from gpulease.model.ledger import Ledger
from gpulease_device_plugin.machine import CardReading

_OLD_LAYOUT_HELD = "its memory is still granted under the last MIG layout; it opens once those pods have gone"


def with_cards(ledger: Ledger, readings: Sequence[CardReading]) -> Ledger:
    cards = {reading.uuid: _card(reading, ledger.card(reading.uuid)) for reading in readings}
    parents = {card.physical for card in cards.values() if card.instance}
    # A GPU that is now laid out in instances is no longer the card that was granted, and nor is a changed instance.
    gone = [
        card
        for card in ledger.cards
        if card.uuid in ledger.booked
        and (card.uuid not in cards or card.uuid in parents or cards[card.uuid].instance != card.instance)
    ]
    for card in cards.values():
        known = ledger.card(card.uuid)
        is_new = known is None or known.health is not Health.HEALTHY or known.instance != card.instance
        if is_new and card.health is Health.HEALTHY and any(missing.physical == card.physical for missing in gone):
            cards[card.uuid] = replace(card, health=Health.UNKNOWN, reason=_OLD_LAYOUT_HELD)
    for card in gone:
        cards[card.uuid] = replace(
            card, health=Health.FAILED, reason="the driver no longer lists this card", used_mib=None
        )
    in_order = tuple(sorted(cards.values(), key=lambda card: card.index))
    return ledger if in_order == ledger.cards else replace(ledger, cards=in_order)


def _card(reading: CardReading, known: Card | None) -> Card:
    if known and reading.health in (Health.FAILED, Health.UNKNOWN):
        # It keeps its size, so that a request for it reads as waiting and not as hopeless.
        return replace(known, health=reading.health, reason=reading.reason)
    # What other steps have written on the card, such as its use and whose excess that is, stays.
    card = known or Card(reading.uuid, reading.index, reading.model, reading.capacity_mib, used_mib=reading.used_mib)
    return replace(
        card.with_links(reading.links),
        index=reading.index,
        model=reading.model,
        memory_mib=reading.capacity_mib,
        total_mib=reading.total_mib,
        health=reading.health,
        reason=reading.reason,
        instance=card.instance if card.instance == reading.instance else reading.instance,
    )
