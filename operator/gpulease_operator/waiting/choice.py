"""Which one of a request's nominations stands. Its lease names that one, the pin, and only that one may evict."""

import math
from collections.abc import Collection, Sequence
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from gpulease.model.account import UNLIMITED, Cost, Headroom
from gpulease.model.ask import Ask, Right
from gpulease.model.lease_fields import Pin
from gpulease.model.ledger import Ledger
from gpulease.model.nomination import Nomination, NominationReason
from gpulease.model.reasons import Reason
from gpulease.planner.nominations import (
    accounts_allow,
    as_nominee,
    can_succeed,
    is_spent,
    is_still_offered,
    nominee_fits,
)
from gpulease.planner.victims import Evictability
from gpulease.settings import Settings
from gpulease_operator.decision import Action

# The caches of the process that made a nomination may be ahead of ours by this much.
_CACHE_LAG = 2.0
_CACHE_RECHECK = 0.1
# If the room is there and the nominee does not come for it in this time, something else keeps it from the node.
_UNCLAIMED_TIMEOUT = 30.0
_RECHECK = 5.0


class DropNomination(Action, frozen=True):
    """Give up the room that was kept for a request."""

    node: str
    nomination: Nomination
    reason: str


class DemoteNomination(Action, frozen=True):
    """Keep the room as borrowed room from now on, since its team's guarantee no longer covers it."""

    node: str
    nomination: Nomination


class Candidate(Struct, frozen=True):
    """One of the request's nominations, with the state of its node."""

    nomination: Nomination
    ledger: Ledger
    usable: bool
    evictability: Evictability

    target: Ledger | None = None  # of the devices of one that makes room in an account
    keepable: Headroom = UNLIMITED  # what its accounts admit after the starving requests that are ahead of it
    rights: tuple[Right, ...] = ()  # the rights of return that bind the request on this node

    def bound(self, ask: Ask) -> Ask:
        return replace(ask, rights=self.rights)


class NominationFacts(Struct, frozen=True):
    """A waiting request and all of its nominations. There are several when two schedulers have raced."""

    ask: Ask
    candidates: Sequence[Candidate]
    pinned_id: str  # what its lease names now
    booked: bool  # an attempt to grant it is under way
    headroom: Headroom
    settings: Settings
    now: float
    fits_since: tuple[str, float] | None = None  # from the last `Choice`
    blocked: Collection[str] = ()  # the ids of those with a victim that cannot be evicted


class Choice(Struct, frozen=True):
    """The nomination that stands, if any, and the others to drop."""

    nomination: Nomination | None = None
    node: str = ""
    pinned: bool = False
    requeue_at: float = math.inf
    fits_since: tuple[str, float] | None = None  # its id, and since when its room has been there
    # Do these once the lease names the choice, so that two replicas cannot each drop the other's.
    drops: tuple[Action, ...] = ()

    nodes: int = 1  # of a gang's, of which `node` is the first

    @property
    def pin(self) -> Pin | None:
        return Pin(self.nomination.id, self.node) if self.nomination and self.pinned else None

    def explain(self, reason: Reason, message: str) -> tuple[Reason, str]:
        """The lease's reason and message, given what they would be without a nomination."""
        if self.nomination is None or not self.pinned:
            return reason, message
        where = self.node if self.nodes == 1 else f"{self.nodes} nodes"
        if self.nomination.reason is NominationReason.STARVATION:
            return reason, f"{message} Room is kept for it on {where} as it comes free."
        verb = "be moved" if self.nomination.moved else "stop"
        return Reason.WAITING_FOR_PREEMPTION, f"Waiting for holders on {where} to {verb}; their room is kept for it."


def choose(facts: NominationFacts) -> Choice:
    """The first that can succeed: one with victims before one that only keeps room; the pinned; the oldest."""

    def preference(candidate: Candidate) -> tuple[bool, bool, bool, float, str]:
        kept = candidate.nomination
        starves, spent = kept.reason is NominationReason.STARVATION, is_spent(kept, candidate.ledger)
        return starves, spent, kept.id != facts.pinned_id, kept.created_at, kept.id

    choice, drops = Choice(), list[Action]()
    for _, group in groupby(sorted(facts.candidates, key=preference), lambda candidate: candidate.nomination.id):
        parts = sorted(group, key=lambda part: part.ledger.name)
        verdict = "Superseded" if choice.nomination else _judge(parts, facts)
        if isinstance(verdict, Choice):
            choice = replace(verdict, nodes=len(parts))
            if _is_beyond_guarantee(parts):
                drops += (DemoteNomination(part.ledger.name, part.nomination) for part in parts)
        else:
            drops += (DropNomination(part.ledger.name, part.nomination, verdict) for part in parts)
    return replace(choice, drops=tuple(drops))


def _judge(parts: Sequence[Candidate], facts: NominationFacts) -> Choice | str:
    """The choice of this nomination, or the reason to drop it. A gang's stands only with all of its parts."""
    candidate, whole = parts[0], len(parts) >= parts[0].nomination.parts
    nomination, node, now = candidate.nomination, candidate.ledger.name, facts.now
    pinned = nomination.id == facts.pinned_id
    facts = replace(facts, ask=as_nominee(facts.ask, nomination))
    fits = all(
        part.usable and nominee_fits(part.nomination, part.bound(facts.ask), part.ledger, part.target, facts.headroom)
        for part in parts
    )
    if facts.booked or (whole and fits) or is_spent(nomination, candidate.ledger):
        since = facts.fits_since[1] if facts.fits_since and facts.fits_since[0] == nomination.id else now
        lapses_at = since + _UNCLAIMED_TIMEOUT
        return Choice(nomination, node, pinned, lapses_at, (nomination.id, since)) if now < lapses_at else "Unclaimed"
    too_much = nomination.reason is NominationReason.STARVATION and candidate.keepable.refusal(_cost(parts))
    if too_much or not whole or not all(_can_succeed(part, facts, pinned) for part in parts):
        young = abs(now - nomination.created_at) < _CACHE_LAG
        return Choice(nomination, node, False, now + _CACHE_RECHECK) if young else "CannotSucceed"
    return "EvictionBlocked" if nomination.id in facts.blocked else Choice(nomination, node, True, now + _RECHECK)


def _cost(parts: Sequence[Candidate]) -> Cost:
    return Cost.total(Cost.of(part.ledger, part.nomination.devices) for part in parts)


def _is_beyond_guarantee(parts: Sequence[Candidate]) -> bool:
    keeps_as_guaranteed = any(
        part.nomination.guaranteed and part.nomination.reason is NominationReason.STARVATION for part in parts
    )
    return keeps_as_guaranteed and not parts[0].keepable.guarantees(_cost(parts).cards)


def _can_succeed(candidate: Candidate, facts: NominationFacts, pinned: bool) -> bool:
    nomination, ledger, ask = candidate.nomination, candidate.ledger, candidate.bound(facts.ask)
    if not candidate.usable or not can_succeed(nomination, ask, ledger, candidate.evictability):
        return False
    target = candidate.target if nomination.target else ledger
    if target and not is_still_offered(nomination, ask, target):
        return False
    if nomination.reason is NominationReason.STARVATION:
        return facts.now < nomination.created_at + facts.settings.starvation_hold
    pinned |= nomination.reason is NominationReason.QUOTA  # its other victims may be on other nodes
    # The accounts are checked only before the pin. Once victims leave, a grant and its charge go at different moments.
    gone = {*nomination.victims, *candidate.evictability.leaving}
    ending = (grant for grant in ledger.outer_grants if grant.id in gone)
    return (facts.settings.preemption or not nomination.victims) and (
        pinned or accounts_allow(ask, ledger, nomination.devices, ending, facts.headroom)
    )
