"""What a gang's lease does in each phase.

A cause against one place takes the whole gang down, and that is never undone. Every place is closed, which has the pods
inside evicted through their own leases, and the gang queues again once its room is back.
"""

import math
from functools import cached_property

from msgspec.structs import replace

from gpulease.model import lease_status
from gpulease.model.gang import ALONE, GangRecord
from gpulease.model.lease_fields import LeaseStatus, Phase
from gpulease.model.lease_status import EVICTION_BLOCKED
from gpulease.model.reasons import DISPLACED, Reason
from gpulease.model.times import format_time
from gpulease.rules.asks import waiting_members
from gpulease_operator.decision import Decision
from gpulease_operator.eviction.causes import Cause, most_pressing
from gpulease_operator.gangs.facts import GangFacts, TellMember, strays
from gpulease_operator.gangs.gathering import active_status, decide_wait, why_singly
from gpulease_operator.gangs.holding import (
    causes_against,
    closing_places,
    due_places,
    is_back,
    reseated,
    stopping_pods,
    telling_places,
)
from gpulease_operator.leases.actions import DeleteLease
from gpulease_operator.leases.lifecycle import Lifecycle
from gpulease_operator.waiting.choice import DropNomination

_RETRY = 2.0
_FIRST_BACKOFF, _LONGEST_BACKOFF = 10.0, 600.0
_MOST_TEXT = 700


def decide_gang(facts: GangFacts) -> Decision:
    waiting = waiting_members(facts.pods)
    if facts.lease.has_grant:
        return _GangLifecycle(facts).decide()
    if waiting and (why := why_singly(facts)) is not None:
        decision = Decision(actions=tuple(TellMember(pod, ALONE, note=why) for pod, _ in waiting), together=True)
    else:
        decision = _GangLifecycle(facts).decide() if facts.lease.is_stored else Decision()
    if evictions := stopping_pods(facts, strays(facts.pods), Reason.RELEASED):
        return replace(decision, actions=(*evictions, *decision.actions), requeue_at=facts.now + _RETRY)
    return decision


class _GangLifecycle(Lifecycle):
    def __init__(self, facts: GangFacts) -> None:
        super().__init__(facts.lease, facts.settings, facts.now)
        self._facts = facts
        self._waiting = waiting_members(facts.pods)

    def decide(self) -> Decision:
        decision = super().decide()
        if decision.status is None or decision.status.phase is Phase.ACTIVE or not self.is_committed:
            return decision
        # A member that has been told a place must not be bound to it any more.
        fences = (TellMember(pod, "") for pod, member in self._waiting if member.place)
        return replace(decision, actions=(*decision.actions, *fences), together=True)

    def withdrawal(self) -> Cause | None:
        if self._waiting and not self.lease.deleting:
            return None
        return Cause(Reason.RELEASED, f"None of its members waits any more. {self._facts.record.last_failure}".strip())

    def waiting(self) -> Decision:
        return decide_wait(self._facts)

    def cause(self) -> Cause | None:
        if recorded := self.recorded_cause:
            return recorded
        cause, _ = self._judgement
        # Half a gang is of no use, so a budget that could stop the eviction of any member keeps all of them.
        is_protected = cause and self._facts.protected and cause.reason in (*DISPLACED, Reason.DRAINED)
        if cause and not (is_protected and self.now < cause.force_at):
            return cause
        return None if self._reseated.places else Cause(Reason.RELEASED, "Its members have finished.")

    def holding(self) -> Decision:
        facts, record, (blocked, next_at) = self._facts, self._reseated, self._judgement
        held = next((granted for granted in facts.granted.values() if granted.grant), None)
        team = {"team": held.team, "borrowed": held.borrowed} if held else {}
        obstacle = f"{blocked.message} A disruption budget keeps its members." if blocked else ""
        status = self.blocked_by(active_status(self.lease, record, self.now, **team), obstacle)

        rivals = ((granted.node_name, granted.preemptor) for granted in facts.granted.values()) if blocked else ()
        drops = (DropNomination(node, rival.nomination, EVICTION_BLOCKED) for node, rival in rivals if rival)
        stops = stopping_pods(facts, strays(facts.pods, record.places), Reason.RELEASED)
        # Nothing tells of a change to the controller of an empty place, so that is read again.
        is_short = any(not place.pod_uid for place in record.places)
        requeue_at = min(next_at, self.now + _RETRY if blocked or stops or is_short else math.inf)
        return Decision(status, (*telling_places(facts, record), *drops, *stops), requeue_at, together=True)

    def is_room_back(self, cause: Cause) -> bool:
        facts = self._facts
        if self.lease.phase is not Phase.REVOKING:
            return not self._reseated.places
        return not strays(facts.pods) and all(is_back(facts, place) for place in facts.record.places)

    def stopping(self, cause: Cause) -> Decision:
        facts, record, is_new = self._facts, self._facts.record, self.lease.phase is not Phase.REVOKING
        if is_new and cause.reason is Reason.START_DEADLINE:
            failed = {place.node for place in due_places(facts, self._reseated) if place.pod_uid}
            record = replace(record, failures=self._reseated.failures + 1, avoid=tuple(sorted(failed)))
        status = self.revoking(self.blocked_by(replace(self.lease.status, gang=record), ""), cause)
        stops = stopping_pods(facts, strays(facts.pods), cause.reason)
        actions = (*closing_places(facts, cause.reason), *stops)
        return Decision(status, actions, self.now + _RETRY if stops else math.inf, needs_live_read=is_new)

    def queued_again(self, cause: Cause) -> LeaseStatus | None:
        if self.lease.phase is not Phase.REVOKING or self.lease.deleting or not self._waiting:
            return None
        record, message = replace(self._facts.record, places=(), start_by=None), cause.message
        if cause.reason is Reason.START_DEADLINE:
            retry_at = self.now + min(_FIRST_BACKOFF * 2 ** min(record.failures - 1, 10), _LONGEST_BACKOFF)
            record = replace(record, retry_at=retry_at, last_failure=f"Its last start failed: {message}"[:_MOST_TEXT])
            message = f"It queues again at {format_time(math.ceil(retry_at))}. {message}"
        return replace(lease_status.pending_status(self.lease, cause.reason, message, self.now), gang=record)

    def ended(self, status: LeaseStatus) -> Decision:
        """New members need a new lease of the same name, so they cut its retention short."""
        if self.lease.deleting:
            return Decision(status)
        return Decision(status, (DeleteLease(),)) if self._waiting else super().ended(status)

    @cached_property
    def _reseated(self) -> GangRecord:
        return reseated(self._facts)

    @cached_property
    def _judgement(self) -> tuple[Cause | None, float]:
        return most_pressing(list(causes_against(self._facts, self._reseated)), self.now)
