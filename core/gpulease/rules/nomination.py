"""What a nomination is for, and whether it can still succeed."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from gpulease.model.ask import Ask
from gpulease.model.ledger import Grant, Ledger, Nomination, NominationReason, Shares, total_mib
from gpulease.model.team import cards_of
from gpulease.rules.booking import cards_for, fits_now, has_room
from gpulease.rules.queue import nominations_ahead
from gpulease.rules.quota import UNLIMITED, Headroom, is_charged
from gpulease.rules.room import misfit, room_of
from gpulease.rules.victims import Evictability, room_without


def with_nomination(ledger: Ledger, nomination: Nomination) -> Ledger:
    others = (each for each in ledger.nominations if each.holder.uid != nomination.holder.uid)
    return replace(ledger, nominations=(*others, nomination))


def victims_ahead(ledger: Ledger, ask: Ask) -> set[str]:
    """The victims of nominations ahead of this request. They count as gone, or their room would be taken off twice."""
    return {victim for each in nominations_ahead(ledger, ask) for victim in each.victims}


def accounts_allow(ask: Ask, ledger: Ledger, devices: Shares, ending: Iterable[Grant], left: Headroom) -> bool:
    """Whether its accounts will admit the request once the grants in `ending`, which are still charged, have gone."""
    for grant in filter(is_charged, ending) if left is not UNLIMITED else ():
        left = refunded(left, ask.holder.namespace, grant, ledger)
    return left.refusal(total_mib(devices), cards_of(ledger, devices)) is None


def refunded(left: Headroom, namespace: str, grant: Grant, ledger: Ledger) -> Headroom:
    """What the accounts of this namespace admit once the grant has given way. A parked pod keeps its lease."""
    same, cards = grant.holder.namespace == namespace, cards_of(ledger, grant.devices)
    in_team = grant.holder.namespace in left.members
    return left.less(grant.memory_mib * same, same and not grant.parks, cards if in_team else (), sign=-1)


def as_nominee(ask: Ask, nomination: Nomination) -> Ask:
    """It keeps the rank that the nomination was written with, unless it has turned out that it may not reclaim."""
    return replace(ask, guaranteed=nomination.guaranteed and not ask.after_yield)


def is_spent(nomination: Nomination, ledger: Ledger) -> bool:
    """One for room in an account has nothing left to do once its victims have given way. More may follow elsewhere."""
    holding = (grant for grant in map(ledger.grant, nomination.victims) if grant and grant.memory_mib)
    return nomination.reason is NominationReason.QUOTA and not any(holding)


def nominee_fits(nomination: Nomination, ask: Ask, ledger: Ledger, target: Ledger | None, left: Headroom) -> bool:
    """Whether the room is there, so that nobody more need stop. A larger card counts only if the quotas allow it.

    `target` is the ledger of the nomination's devices.
    """
    if nomination.reason is NominationReason.QUOTA:
        return target is not None and accounts_allow(ask, target, nomination.devices, (), left)
    if nomination.parts:
        return has_room(ask, ledger, nomination.devices)
    cards, mib = cards_of(ledger, nomination.devices), total_mib(nomination.devices)
    limit = left.limit and left.limit.at_least(cards)
    return fits_now(ask, ledger, Headroom(max(left.budget_mib, mib), limit=limit))


def is_still_offered(nomination: Nomination, ask: Ask, target: Ledger) -> bool:
    """Whether its cards, which are in `target`, have kept the features that the request needs."""
    usable = {card.uuid for card in cards_for(ask, room_of(target).all_cards)}
    return all(share.uuid in usable for share in nomination.devices)


def can_succeed(nomination: Nomination, ask: Ask, ledger: Ledger, evictability: Evictability) -> bool:
    if nomination.reason is NominationReason.STARVATION:
        return not ask.after_yield and _fits_without(nomination, ask, ledger, {grant.id for grant in ledger.grants})
    staying = (
        grant for grant in map(ledger.grant, nomination.victims) if grant and grant.id not in evictability.leaving
    )
    if not all(evictability.can_end(ask, grant) for grant in staying):
        return False
    gone = {*evictability.leaving, *nomination.victims}
    return nomination.reason is NominationReason.QUOTA or _fits_without(nomination, ask, ledger, gone)


def _fits_without(nomination: Nomination, ask: Ask, ledger: Ledger, gone: Collection[str]) -> bool:
    return misfit(room_without(ask, ledger, gone).cards, nomination.devices) is None
