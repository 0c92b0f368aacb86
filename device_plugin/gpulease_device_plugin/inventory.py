"""A probe's readings, turned into the ledger's cards. Pure."""

from collections.abc import Sequence
from dataclasses import replace

from gpulease.model.ledger import Card, Health, Ledger
from gpulease_device_plugin.machine import CardReading


def with_cards(ledger: Ledger, readings: Sequence[CardReading]) -> Ledger:
    cards = [_card(reading, ledger.card(reading.uuid)) for reading in readings]
    listed = {card.uuid for card in cards}
    cards += [
        replace(card, health=Health.FAILED, reason="the driver no longer lists this card", used_mib=None)
        for card in ledger.cards
        if card.uuid not in listed and card.uuid in ledger.booked
    ]
    in_order = tuple(sorted(cards, key=lambda card: card.index))
    return ledger if in_order == ledger.cards else replace(ledger, cards=in_order)


def _card(reading: CardReading, known: Card | None) -> Card:
    if known and reading.health in (Health.FAILED, Health.UNKNOWN):
        # It keeps its size, so that a request for it reads as waiting and not as hopeless.
        return replace(known, health=reading.health, reason=reading.reason)
    return Card(
        uuid=reading.uuid,
        index=reading.index,
        model=reading.model,
        memory_mib=reading.capacity_mib,
        total_mib=reading.total_mib,
        unaccounted_mib=known.unaccounted_mib if known else 0,
        used_mib=known.used_mib if known else reading.used_mib,
        health=reading.health,
        reason=reading.reason,
        unknown=known.unknown if known else None,
    )
