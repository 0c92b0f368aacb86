"""What a nomination is for, and whether it can still succeed."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from gpulease.model.ask import Ask
from gpulease.model.ledger import Grant, Ledger, Nomination, NominationReason, Shares, total_mib
from gpulease.rules import placement
from gpulease.rules.booking import room_for
from gpulease.rules.quota import Headroom
from gpulease.rules.room import Room, nominations_ahead
from gpulease.rules.victims import Evictability, may_displace, room_without


def with_nomination(ledger: Ledger, nomination: Nomination) -> Ledger:
    others = (each for each in ledger.nominations if each.holder.uid != nomination.holder.uid)
    return replace(ledger, nominations=(*others, nomination))


def victims_ahead(ledger: Ledger, ask: Ask) -> set[str]:
    """The victims of the nominations that a request gives way to. Their room counts as taken, so they count as gone."""
    return {victim for each in nominations_ahead(ledger, ask.holder.uid, ask.priority) for victim in each.victims}


def quota_allows(ask: Ask, devices: Shares, ending: Iterable[Grant], left: Headroom) -> bool:
    """Whether the request's quotas will admit it once the grants in `ending`, which are still charged, have gone."""
    own = [grant for grant in ending if grant.holder.namespace == ask.holder.namespace and not grant.stranded]
    return left.less(-sum(grant.memory_mib for grant in own), -len(own)).refusal(total_mib(devices)) is None


def nearest_room(ask: Ask, room: Room) -> tuple[int, Shares] | None:
    """The cards on which a starving request lacks the least, and how many MiB it lacks."""
    request, count = ask.request, placement.card_count(ask.request, room)
    suitable = (card for card in room.cards if placement.fits_when_empty(request, card))
    lacking = sorted((max(placement.need_mib(request, card) - card.free_mib, 0), card) for card in suitable)[:count]
    if len(lacking) < count:
        return None
    return sum(mib for mib, _ in lacking), placement.shares_on(request, (card for _, card in lacking))


def fits_now(ask: Ask, ledger: Ledger) -> bool:
    """Whether the nominee fits on this node already."""
    return bool(placement.choose(ask.request, room_for(ask, ledger)))


def can_succeed(nomination: Nomination, ask: Ask, ledger: Ledger, evictability: Evictability) -> bool:
    if nomination.reason is NominationReason.STARVATION:
        return _has_room(room_without(ask, ledger, {grant.id for grant in ledger.grants}), nomination.devices)
    to_evict = [
        grant for grant in map(ledger.grant, nomination.victims) if grant and grant.id not in evictability.leaving
    ]
    if any(grant.id in evictability.unevictable or not may_displace(ask.priority, grant) for grant in to_evict):
        return False
    gone: Collection[str] = {*evictability.leaving, *nomination.victims}
    return _has_room(room_without(ask, ledger, gone), nomination.devices)


def _has_room(room: Room, devices: Shares) -> bool:
    cards = {card.uuid: card for card in room.cards}
    return all(
        (card := cards.get(share.uuid))
        and card.free_mib >= share.memory_mib
        and (not share.compute or card.free_compute >= share.compute)
        for share in devices
    )
