"""What a nomination is for, and whether it can still succeed."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from gpulease.model.ask import Ask
from gpulease.model.ledger import Grant, Ledger, Nomination, NominationReason, Shares, total_mib
from gpulease.rules.booking import fits_now
from gpulease.rules.queue import nominations_ahead
from gpulease.rules.quota import Headroom, is_charged
from gpulease.rules.room import misfit
from gpulease.rules.victims import Evictability, may_displace, room_without


def with_nomination(ledger: Ledger, nomination: Nomination) -> Ledger:
    others = (each for each in ledger.nominations if each.holder.uid != nomination.holder.uid)
    return replace(ledger, nominations=(*others, nomination))


def victims_ahead(ledger: Ledger, ask: Ask) -> set[str]:
    """The victims of nominations ahead of this request. They count as gone, or their room would be taken off twice."""
    return {victim for each in nominations_ahead(ledger, ask.holder.uid, ask.priority) for victim in each.victims}


def quota_allows(ask: Ask, devices: Shares, ending: Iterable[Grant], left: Headroom) -> bool:
    """Whether the request's quotas will admit it once the grants in `ending`, which are still charged, have gone."""
    own = [grant for grant in ending if grant.holder.namespace == ask.holder.namespace and is_charged(grant)]
    leases = sum(not grant.parks for grant in own)  # a parked pod keeps its lease
    return left.less(-sum(grant.memory_mib for grant in own), -leases).refusal(total_mib(devices)) is None


def nominee_fits(nomination: Nomination, ask: Ask, ledger: Ledger, left: Headroom) -> bool:
    """Whether the room is there, so that nobody more need stop. A larger card counts only if the quotas allow it."""
    return fits_now(ask, ledger, max(left.budget_mib, total_mib(nomination.devices)))


def can_succeed(nomination: Nomination, ask: Ask, ledger: Ledger, evictability: Evictability) -> bool:
    if nomination.reason is NominationReason.STARVATION:
        return not ask.after_yield and _fits_without(nomination, ask, ledger, {grant.id for grant in ledger.grants})
    to_evict = [
        grant for grant in map(ledger.grant, nomination.victims) if grant and grant.id not in evictability.leaving
    ]
    if any(grant.id in evictability.unevictable or not may_displace(ask, grant) for grant in to_evict):
        return False
    return _fits_without(nomination, ask, ledger, {*evictability.leaving, *nomination.victims})


def _fits_without(nomination: Nomination, ask: Ask, ledger: Ledger, gone: Collection[str]) -> bool:
    return misfit(room_without(ask, ledger, gone).cards, nomination.devices) is None
