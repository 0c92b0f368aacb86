"""Who uses how much, set against the grants. Pure.

Verdicts (unaccounted memory, overuse) steer scheduling and are written at once. Plain figures only inform, so they are
written when they have changed notably.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpulease.model.ledger import POD, Card, Grant, Ledger, Share
from gpulease_device_plugin.machine import CardReading

# Display servers and the driver's own bookkeeping; the default margin covers this much.
NOISE_MIB = 256
_STEP_MIB = 64

Readings = Mapping[str, CardReading]  # by UUID


def pods_of(ledger: Ledger, grant: Grant) -> list[str]:
    """The UIDs of the pods that work under a grant."""
    return [each.holder.uid for each in ledger.pod_grants(grant)]


def with_verdicts(ledger: Ledger, readings: Readings, now: float) -> Ledger:
    cards = tuple(_with_unaccounted(card, ledger, readings.get(card.uuid)) for card in ledger.cards)
    grants = tuple(_with_overuse(grant, readings, now) for grant in ledger.grants)
    return replace(ledger, cards=cards, grants=grants)


def with_figures(ledger: Ledger, readings: Readings) -> Ledger:
    def card_figure(card: Card) -> Card:
        used = readings[card.uuid].used_mib if card.uuid in readings else None
        return replace(card, used_mib=used) if _notable(card.used_mib, used, card.memory_mib // 4) else card

    def share_figure(share: Share, pods: Sequence[str]) -> Share:
        used = _used_mib(readings.get(share.uuid), pods)
        return replace(share, used_mib=used) if _notable(share.used_mib, used, share.memory_mib) else share

    def grant_figures(grant: Grant) -> Grant:
        pods = pods_of(ledger, grant)
        return replace(grant, devices=tuple(share_figure(share, pods) for share in grant.devices))

    return replace(ledger, cards=tuple(map(card_figure, ledger.cards)), grants=tuple(map(grant_figures, ledger.grants)))


def _notable(written: int | None, measured: int | None, scale_mib: int) -> bool:
    if written is None or measured is None:
        return bool(measured) or written is not None
    return abs(measured - written) >= max(_STEP_MIB, scale_mib // 20) or (measured == 0 and written != 0)


def _used_mib(reading: CardReading | None, pods: Sequence[str]) -> int | None:
    if reading is None or reading.pods is None:
        return None
    amounts = [reading.pods[uid].memory_mib for uid in pods if uid in reading.pods]
    return None if None in amounts else sum(filter(None, amounts))


def _with_unaccounted(card: Card, ledger: Ledger, reading: CardReading | None) -> Card:
    if reading is None or reading.used_mib is None:
        return card
    covered = 0
    for grant in ledger.outer_grants:
        for share in grant.devices:
            if share.uuid == card.uuid:
                used = _used_mib(reading, pods_of(ledger, grant))
                covered += share.memory_mib if used is None else min(used, share.memory_mib)
    stray = reading.used_mib - covered
    stray = -(-stray // _STEP_MIB) * _STEP_MIB if stray > NOISE_MIB else 0
    # A rise is always written, since it takes room away.
    if 0 < stray <= card.unaccounted_mib < stray + NOISE_MIB:
        return card
    return replace(card, unaccounted_mib=stray)


def _with_overuse(grant: Grant, readings: Readings, now: float) -> Grant:
    """Use of a card that is not its own counts too. Unknown use is no offence."""
    if grant.holder.kind != POD:
        return grant
    allowed = {share.uuid: share.memory_mib for share in grant.devices}
    uid = grant.holder.uid
    used = {uuid: each.pods[uid].memory_mib for uuid, each in readings.items() if each.pods and uid in each.pods}
    over = any((mib or 0) > allowed.get(uuid, 0) for uuid, mib in used.items())
    if over == (grant.over_since is not None):
        return grant
    devices = tuple(replace(share, used_mib=used.get(share.uuid)) for share in grant.devices)
    return replace(grant, devices=devices, over_since=round(now, 3) if over else None)
