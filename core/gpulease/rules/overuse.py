"""Whose excess is in somebody's way. An excess that takes only free room is left alone."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from gpulease.model.card import Card, Excess
from gpulease.model.ledger import Ledger
from gpulease.model.quantities import format_mib
from gpulease.model.shares import Share, per_card


class Offence(NamedTuple):
    """One pod must go because of this excess."""

    excess: Excess
    message: str

    def certain_at(self, probe_interval: float) -> float:
        """One reading can catch a process that is ending, so the excess must outlast the next."""
        return self.excess.since + 2 * probe_interval


def offences(ledger: Ledger, wanted: Iterable[Share] = (), going: Collection[str] = ()) -> dict[str, Offence]:
    """The fewest pods, by UID, that must go so that each card has what is booked on it and what waiters have `wanted`.

    `going` are the UIDs of the holders that are about to give up their memory anyway.
    """
    found: dict[str, Offence] = {}
    wanted_by_card = per_card(wanted)
    for card in (card for card in ledger.cards if card.excess):
        wanted_mib = wanted_by_card.get(card.uuid, (0, 0))[0]
        for excess in sorted(card.excess, key=lambda excess: (-excess.memory_mib, -excess.since)):
            gone, uid = {*going, *found}, excess.holder.uid
            booked = _booked_mib(ledger, card, gone)
            stray_mib = card.stray_mib_without(part for part in card.excess if part.holder.uid in gone)
            free_mib = card.memory_mib - sum(booked.values()) - stray_mib
            if uid in gone:
                continue
            if free_mib < 0 and any(mib for holder_uid, mib in booked.items() if holder_uid != uid):
                found[uid] = _offence(ledger, card, excess, "takes memory that is booked for another")
            elif wanted_mib and free_mib < wanted_mib:
                found[uid] = _offence(ledger, card, excess, "keeps out a request that would fit without it")
    return found


def _booked_mib(ledger: Ledger, card: Card, gone: Collection[str]) -> dict[str, int]:
    """Returns what is booked on the card, by the holder's UID."""
    booked: dict[str, int] = {}
    for grant in (grant for grant in ledger.outer_grants if grant.holder.uid not in gone):
        own_mib = sum(share.memory_mib for share in grant.devices if share.uuid == card.uuid)
        booked[grant.holder.uid] = booked.get(grant.holder.uid, 0) + own_mib
    return booked


def _offence(ledger: Ledger, card: Card, excess: Excess, harm: str) -> Offence:
    used = f"It uses {format_mib(excess.memory_mib)} of GPU {card.index} of {ledger.name}"
    if excess.holder.uid in ledger.holder_uids:
        return Offence(excess, f"{used} beyond its grant, which {harm}; ask for more, or use less.")
    return Offence(excess, f"{used} without a grant, which {harm}; ask for it with gpulease.io/memory.")
