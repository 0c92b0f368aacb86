"""A lease that a user made: its wait, its grant, and its end.

To end one: record why, close it in the ledger, which has the pods inside it evicted through their own leases, and
remove it once it is empty.
"""

from collections.abc import Mapping

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpulease.model import lease_status
from gpulease.model.ask import Ask
from gpulease.model.lease import Lease, Phase
from gpulease.model.lease_status import EVICTION_BLOCKED
from gpulease.model.ledger import Grant, Ledger
from gpulease.model.names import ENDED_ANNOTATION, NO_BACKUP_LABEL, Json
from gpulease.model.reasons import Reason, sentence
from gpulease.settings import Settings
from gpulease_operator.decide.assessment import Assessment, GrantFacts, assess, extension
from gpulease_operator.decide.causes import Cause
from gpulease_operator.decide.decision import Close, Decision, GrantReservation, MarkLease, Reopen, Strand
from gpulease_operator.decide.nomination import Choice

# A reservation that loses its grant for one of these has done nothing wrong, so it queues again.
_BACK_TO_PENDING = (Reason.NODE_LOST, Reason.GPU_FAILED, Reason.GRANT_LOST, Reason.DRAINED)
_QUEUE_FULL_RETRY = 60.0
_HEAD_START_RETRY = 0.2


_ADOPTION_RETRY = 1.0


class PendingFacts(Struct, frozen=True):
    """A reservation that waits, and what the scheduler has just answered."""

    lease: Lease
    ask: Ask | None  # None if its request or its class is invalid
    now: float
    node: str = ""  # where it fits
    refusal: Reason | None = None  # or why it fits nowhere
    pod_goes_first: bool = False  # a waiting pod has a head start on that node
    excludes_gpu_nodes: bool = False  # by its nodeSelector, or by taints
    choice: Choice = msgspec.field(default_factory=Choice)

    class_objection: str = ""
    awaits_adoption: bool = False  # pods run under its name on a node whose ledger is being rebuilt


class ActiveFacts(Struct, frozen=True):
    """A reservation that is Active or Revoking."""

    lease: Lease
    granted: GrantFacts
    settings: Settings
    now: float
    obstacles: Mapping[str, str] = {}  # by name: why a pod inside it cannot be evicted


def decide(facts: PendingFacts | ActiveFacts) -> Decision:
    return _pending(facts) if isinstance(facts, PendingFacts) else _active(facts)


def decide_ended(lease: Lease) -> Decision:
    """A backup brings a lease back without its status, and it would then queue again."""
    if lease.ended_as or lease.deleting:
        return Decision()
    return Decision(
        actions=(MarkLease({"labels": {NO_BACKUP_LABEL: "true"}, "annotations": {ENDED_ANNOTATION: lease.reason}}),)
    )


def _pending(facts: PendingFacts) -> Decision:
    lease, ask, choice, now = facts.lease, facts.ask, facts.choice, facts.now
    if lease.deleting:
        return Decision(lease_status.ended_status(lease, Reason.RELEASED, "It was deleted.", now))
    if lease.ended_as:
        reason = next((each for each in Reason if each == lease.ended_as), Reason.RELEASED)
        message = f"It is a copy of one that had ended. To reserve again, create it without {ENDED_ANNOTATION}."
        return Decision(lease_status.ended_status(lease, reason, message, now))
    if ask is None:
        message = lease.request_error or facts.class_objection
        return Decision(lease_status.pending_status(lease, Reason.INVALID_REQUEST, message, now))
    if facts.awaits_adoption:
        return Decision(requeue_at=now + _ADOPTION_RETRY)
    if facts.pod_goes_first:
        return Decision(requeue_at=now + _HEAD_START_RETRY)
    if facts.node:
        return Decision(actions=(GrantReservation(ask, facts.node),))
    reason, message = choice.explain(*_why_it_waits(facts))
    status = lease_status.pending_status(lease, reason, message, now, ask.priority, choice.pin)
    if facts.refusal is not Reason.TOO_MANY_WAITERS:
        return Decision(status, choice.drops, choice.requeue_at)
    # Another replica's queue may have taken it, so a reason that is there already stays.
    return Decision(None if lease.status else status, choice.drops, min(choice.requeue_at, now + _QUEUE_FULL_RETRY))


def _why_it_waits(facts: PendingFacts) -> tuple[Reason, str]:
    if facts.refusal and facts.refusal is not Reason.NO_GPUS:
        return facts.refusal, sentence(facts.refusal)
    if facts.excludes_gpu_nodes:
        return Reason.UNSCHEDULABLE, "No GPU node matches its nodeSelector and has only taints that it tolerates."
    return Reason.NO_GPUS, "No node has published any GPUs."


def _active(facts: ActiveFacts) -> Decision:
    lease, ledger, grant = facts.lease, facts.granted.ledger, facts.granted.grant
    assessed = assess(lease, facts.granted, facts.settings, facts.now)
    if ledger is None or grant is None:
        decision = Decision(_status_without_grant(assessed.cause, facts))
    elif assessed.cause:
        decision = _revoking(assessed.status, assessed.cause, ledger, grant, facts)
    else:
        decision = _keeping(assessed, ledger, grant, facts)
    undisturbed = grant and not grant.closing and not assessed.cause and lease.phase is Phase.ACTIVE
    return replace(decision, requeue_at=assessed.requeue_at, needs_live_read=not undisturbed)


def _keeping(assessed: Assessment, ledger: Ledger, grant: Grant, facts: ActiveFacts) -> Decision:
    if facts.lease.phase is Phase.REVOKING and ledger.is_victim(grant):
        return Decision()  # it is reprieved only once the ledger has no nomination against it
    status = lease_status.with_warning(facts.lease, assessed.status, EVICTION_BLOCKED, "", facts.now)
    reopening = (Reopen(ledger.name, grant),) if grant.closing else ()
    return Decision(status, (*reopening, *extension(status, facts.granted)))


def _revoking(status: Json, cause: Cause, ledger: Ledger, grant: Grant, facts: ActiveFacts) -> Decision:
    """Each step changes the ledger, and the next decision takes the next step."""
    lease, now = facts.lease, facts.now
    obstacles = " ".join(f"Pod {name}: {message}" for name, message in facts.obstacles.items())
    status = lease_status.revoking_status(lease, status, cause.reason, cause.message, now)
    status = lease_status.with_warning(lease, status, EVICTION_BLOCKED, obstacles, now)
    if grant.closing != cause.reason or not ledger.inside(grant.id):
        return Decision(status, (Close(ledger.name, grant, cause.reason, cause.if_empty),))
    if facts.granted.abandoned and not grant.stranded:
        return Decision(status, (Strand(ledger.name, grant),))
    if facts.granted.abandoned and cause.reason in _BACK_TO_PENDING and lease.phase is Phase.REVOKING:
        return Decision(_final_status(lease, cause.reason, cause.message, now))
    return Decision(status)


def _status_without_grant(cause: Cause | None, facts: ActiveFacts) -> Json | None:
    lease, ledger, now = facts.lease, facts.granted.ledger, facts.now
    if cause is None and (ledger is None or not ledger.cards):
        return None  # the ledger is being rebuilt, and will adopt it
    if lease.phase is Phase.REVOKING:
        return _final_status(lease, Reason(lease.reason), lease.status.get("message", ""), now)
    if cause:
        return lease_status.revoking_status(lease, lease.status, cause.reason, cause.message, now)
    return _final_status(lease, Reason.GRANT_LOST, f"The ledger of {lease.node} no longer holds its grant.", now)


def _final_status(lease: Lease, reason: Reason, message: str, now: float) -> Json:
    next_status = lease_status.pending_status if reason in _BACK_TO_PENDING else lease_status.ended_status
    return next_status(lease, reason, message, now)
