"""A pod's lease, from its wait to its end. Whatever the cause, an end is: record why, then stop the pod."""

import math

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpulease.model import lease_status, names
from gpulease.model.labels import safe_label
from gpulease.model.lease import Lease, Phase
from gpulease.model.lease_status import EVICTION_BLOCKED
from gpulease.model.names import Json
from gpulease.model.pod import Pod
from gpulease.model.reasons import DISPLACED, ENDED_BY_POD, Reason
from gpulease.model.renewal import Renewal
from gpulease.model.scheduler_message import explain_scheduler_message
from gpulease.model.times import format_time, optional_time
from gpulease.rules.parking import can_be_told
from gpulease.settings import Settings
from gpulease_operator.decide.assessment import GrantFacts, assess, extension
from gpulease_operator.decide.causes import Cause
from gpulease_operator.decide.decision import (
    Action,
    AnnotatePod,
    ClearInterruption,
    Decision,
    DeleteLease,
    DeletePod,
    DropNomination,
    Evict,
    FailPod,
    MarkLease,
    Obey,
    Park,
    RepeatEvents,
)
from gpulease_operator.decide.nomination import Choice
from gpulease_operator.decide.parking import pending_order, with_parking
from gpulease_operator.decide.replacement import demand_at

_RETRY = 2.0


class PodFacts(Struct, frozen=True):
    """One pod and its lease."""

    pod: Pod | None  # None if it is gone and was not remembered
    lease: Lease
    settings: Settings
    now: float
    granted: GrantFacts | None = None  # None if it was never bound
    choice: Choice = msgspec.field(default_factory=Choice)  # among its nominations, while it waits to start or to wake
    gone: bool = False  # then `pod` is how it was last seen
    yields: int = 0  # how many of its controller's pods have yielded in a row before it
    obstacle: str = ""  # why the API server has just refused to evict it


def decide(facts: PodFacts) -> Decision:
    decision, lease = _decide(facts), facts.lease
    if (pod := facts.pod) is None or facts.gone or not lease.is_stored:
        return decision
    has_labels = marks_of(pod)["labels"].items() <= lease.labels.items()
    if not has_labels or pod.workload not in ("", lease.workload) or pod.yields not in (0, lease.yields):
        return replace(decision, actions=(*decision.actions, MarkLease(marks_of(pod))))
    return decision


def marks_of(pod: Pod) -> Json:
    """The labels and annotations of its lease, which is derived from the pod and has no place in a backup."""
    labels = {names.POD_LABEL: safe_label(pod.name), names.NO_BACKUP_LABEL: "true"}
    labels |= {names.CONTROLLER_LABEL: safe_label(pod.controller)} if pod.controller else {}
    annotations = {names.WORKLOAD_ANNOTATION: pod.workload} if pod.workload else {}
    annotations |= {names.GRANT_YIELDS: str(pod.yields)} if pod.yields else {}
    return {"labels": labels} | ({"annotations": annotations} if annotations else {})


def _decide(facts: PodFacts) -> Decision:
    pod, lease = facts.pod, facts.lease
    if pod is None or facts.gone or pod.finished or lease.phase is Phase.ENDED:
        return _stopped(facts)
    if pod_cache_is_behind(pod, lease):
        return Decision(requeue_at=facts.now + _RETRY)
    return _waiting(pod, facts) if facts.granted is None else _running(pod, facts.granted, facts)


def pod_cache_is_behind(pod: Pod, lease: Lease) -> bool:
    """Another replica has seen the pod bound and our cache has not. What it recorded must not be taken back."""
    return not pod.node and lease.has_grant


def _waiting(pod: Pod, facts: PodFacts) -> Decision:
    lease, choice = facts.lease, facts.choice
    if pod.request is None:
        return Decision(lease_status.pending_status(lease, Reason.INVALID_REQUEST, pod.request_error, facts.now))
    reason, message = choice.explain(*explain_scheduler_message(pod.scheduler_message))
    if (member := pod.in_gang) and (member.gated or not member.place):
        reason, message = Reason.WAITING_FOR_GANG, f"It starts with its gang. See the GPULease {member.gang}."
    counts_at = demand_at(pod, facts.yields)
    if after_yield := facts.now < counts_at:
        message += (
            f" It replaces a pod that has yielded, so no idle pod yields to it before {format_time(int(counts_at))};"
            " delete it to ask sooner."
        )
    marks: Json = {names.GRANT_AFTER_YIELD: "true" if after_yield else None, names.GRANT_YIELDS: str(facts.yields)}
    # A pod that has not been refused may be in its bind, which a patch would spoil.
    is_due = pod.refused and (pod.after_yield, pod.yields) != (after_yield, facts.yields)
    marking = (AnnotatePod(pod, marks),) if is_due else ()
    status = lease_status.pending_status(lease, reason, message, facts.now, pod.priority, choice.pin)
    requeue_at = min(choice.requeue_at, counts_at if after_yield else math.inf)
    return Decision(_with_reservation(pod, status), (*choice.drops, *marking), requeue_at)


def _running(pod: Pod, granted: GrantFacts, facts: PodFacts) -> Decision:
    lease, now = facts.lease, facts.now
    assessed = assess(lease, granted, facts.settings, now, pod.revoked_at)
    status = with_parking(lease, _with_reservation(pod, assessed.status), granted, facts.choice, now)
    grant, cause = granted.grant, assessed.cause
    if pod.deleting:
        reason, message = _ending(pod, lease, cause)
        status = lease_status.revoking_status(lease, status, reason, message, now)
        if assessed.node_is_lost and pod.is_of_job:
            return Decision(status, (FailPod(pod, reason),), needs_live_read=True)
        if cause and (grace := grace_of(pod, facts.settings)) < pod.grace:
            return Decision(status, (DeletePod(pod, cause.reason, grace),), needs_live_read=True)
    elif cause and not (cause.reason in DISPLACED and grant and grant.parks):
        status = lease_status.revoking_status(lease, status, cause.reason, cause.message, now, pod.revoked_at)
        return _revoking(pod, status, cause, granted, facts)
    unmarking = () if pod.deleting else _unmarking(pod)
    reprieved = bool(unmarking) or (lease.phase is Phase.REVOKING and not pod.deleting)
    status = lease_status.with_warning(lease, status, EVICTION_BLOCKED, "", now)
    parking = () if pod.deleting else _parking(pod, cause, granted, facts)
    return Decision(
        status,
        (*unmarking, *_renewing(pod, lease), *extension(status, granted), *facts.choice.drops, *parking),
        min(assessed.requeue_at, facts.choice.requeue_at),
        needs_live_read=reprieved or any(isinstance(action, Park) for action in parking),
    )


def _unmarking(pod: Pod) -> tuple[Action, ...]:
    """Takes off the pod what an ending that did not happen has left there."""
    revocation = [AnnotatePod(pod, {names.GRANT_REVOKED_AT: None})] if pod.revoked_at else []
    return (*revocation, *([ClearInterruption(pod)] if pod.interrupted else []))


def _renewing(pod: Pod, lease: Lease) -> tuple[Action, ...]:
    if lease.renewed_at is None or lease.request is None:
        return ()
    if pod.renewal and pod.renewal.ttl == lease.request.ttl and pod.renewal.at >= round(lease.renewed_at, 3):
        return ()
    return (AnnotatePod(pod, {names.GRANT_RENEWAL: Renewal(lease.renewed_at, lease.request.ttl).annotation}),)


def _parking(pod: Pod, cause: Cause | None, granted: GrantFacts, facts: PodFacts) -> tuple[Action, ...]:
    """As with an eviction, the reconciler asks again with the obstacle if a disruption budget refuses."""
    grant = granted.grant
    if grant and cause and granted.preemptor and can_be_told(grant):
        if facts.obstacle:
            return (DropNomination(granted.node_name, granted.preemptor.nomination, EVICTION_BLOCKED),)
        return (Park(pod, grant, cause.reason, cause.message),)
    order = pending_order(facts.lease, grant)
    return (Obey(pod, grant, order),) if grant and order else ()


def _revoking(pod: Pod, status: Json, cause: Cause, granted: GrantFacts, facts: PodFacts) -> Decision:
    """Tries an eviction. If that is refused, the reconciler asks again with the obstacle among the facts."""
    lease, now, obstacle = facts.lease, facts.now, facts.obstacle
    actions: tuple[Action, ...] = ()
    grace = grace_of(pod, facts.settings)
    if not obstacle:
        # The replica that wrote Revoking may have died before it posted the Event.
        resumed = lease.phase is Phase.REVOKING and not lease_status.is_true(status, EVICTION_BLOCKED)
        actions = (*([RepeatEvents()] if resumed else []), Evict(pod, cause.reason, grace))
    elif now >= cause.force_at:
        actions = (DeletePod(pod, cause.reason, grace),)
    elif cause.reason in DISPLACED and granted.preemptor:
        actions = (DropNomination(granted.node_name, granted.preemptor.nomination, EVICTION_BLOCKED),)
    else:
        if cause.force_at < math.inf:
            obstacle += f" The pod will be deleted at {format_time(math.ceil(cause.force_at))}."
            if pod.revoked_at is None:
                actions = (AnnotatePod(pod, {names.GRANT_REVOKED_AT: status["revokedAt"]}),)
        status = lease_status.with_warning(lease, status, EVICTION_BLOCKED, obstacle, now)
    requeue_at = min(now + _RETRY, cause.force_at if cause.force_at > now else math.inf)
    return Decision(status, actions, requeue_at, needs_live_read=True)


def grace_of(pod: Pod, settings: Settings) -> int:
    """Admission refuses a longer one, but a pod may be older than the limit, or have been deleted with any."""
    return min(pod.grace, int(settings.max_termination_grace))


def _stopped(facts: PodFacts) -> Decision:
    lease, granted, now = facts.lease, facts.granted, facts.now
    status = lease.status
    if lease.phase is not Phase.ENDED:
        assessed = assess(lease, granted, facts.settings, now) if granted else None
        reason, message = _ending(facts.pod, lease, assessed.cause if assessed else None)
        if assessed and granted and granted.grant:
            # Only the node can say when its processes are gone, and it will remove the grant then.
            return Decision(lease_status.revoking_status(lease, assessed.status, reason, message, now))
        status = lease_status.ended_status(lease, reason, message, now)
    delete_at = (optional_time(status.get("endedAt")) or now) + facts.settings.lease_retention
    if now >= delete_at and lease.is_stored:
        return Decision(status, (DeleteLease(),))
    return Decision(status, requeue_at=delete_at)


def _with_reservation(pod: Pod, status: Json) -> Json:
    return {**status, "reservation": pod.outer_lease} if pod.outer_lease else status


def _ending(pod: Pod | None, lease: Lease, cause: Cause | None) -> tuple[Reason, str]:
    """Why a pod that is stopping, or has stopped, lost its lease. The first reason that was recorded stays."""
    if lease.phase is Phase.REVOKING and (pod is None or lease.reason not in ENDED_BY_POD):
        return Reason(lease.reason), lease.status.get("message", "")
    if cause and cause.reason is Reason.NODE_LOST and (pod is None or pod.phase != "Succeeded"):
        return cause.reason, cause.message  # Kubernetes' own controllers came first
    if pod is None or pod.deleting:
        return Reason.POD_DELETED, "The pod was deleted."
    if pod.phase == "Succeeded":
        return Reason.POD_SUCCEEDED, "The pod succeeded."
    return Reason.POD_FAILED, "The pod failed."
