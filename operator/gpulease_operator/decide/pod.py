"""A pod's lease, from its wait to its end. Whatever the cause, an end is: record why, then stop the pod."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from gpulease.model import lease_status, names
from gpulease.model.labels import safe_label
from gpulease.model.lease import Lease, Phase
from gpulease.model.lease_status import EVICTION_BLOCKED
from gpulease.model.ledger import Holder, ParkState
from gpulease.model.names import Json
from gpulease.model.pod import Pod
from gpulease.model.reasons import DISPLACED, ENDED_BY_POD, Reason
from gpulease.model.scheduler_message import explain_scheduler_message
from gpulease.model.times import format_time, optional_time
from gpulease.rules.parking import can_be_told
from gpulease.settings import Settings
from gpulease_operator.decide.assessment import GrantFacts, assess, extension
from gpulease_operator.decide.causes import Cause
from gpulease_operator.decide.decision import (
    Action,
    AnnotatePod,
    Decision,
    DeleteLease,
    DeletePod,
    DropNomination,
    Evict,
    MarkLease,
    Obey,
    Park,
    RepeatEvents,
)
from gpulease_operator.decide.nomination import Choice
from gpulease_operator.decide.parking import pending_order, with_parking

_RETRY = 2.0


# A parked pod would hang in its first CUDA call, so a longer grace would be of no use to it.
_PARKED_GRACE = 2
# A controller replaces a pod as it is evicted, or within this time of its end.
_REPLACED_IN = 120.0


@dataclass(frozen=True)
class PodFacts:
    """One pod and its lease."""

    pod: Pod | None  # None if it is gone and was not remembered
    lease: Lease
    settings: Settings
    now: float
    granted: GrantFacts | None = None  # None if it was never bound
    choice: Choice = field(default_factory=Choice)  # among its nominations, while it waits to start or to wake
    gone: bool = False  # then `pod` is how it was last seen
    follows_a_yield: bool = False  # its controller made it when another of its pods had to yield
    obstacle: str = ""  # why the API server has just refused to evict it


def decide(facts: PodFacts) -> Decision:
    decision, lease = _decide(facts), facts.lease
    if (pod := facts.pod) is None or facts.gone or not lease.is_stored:
        return decision
    # Its owner may have taken them off.
    if not marks_of(pod)["labels"].items() <= lease.labels.items() or pod.workload not in ("", lease.workload):
        return replace(decision, actions=(*decision.actions, MarkLease(marks_of(pod))))
    return decision


def marks_of(pod: Pod) -> Json:
    """The labels and annotations of its lease, which is derived from the pod and has no place in a backup."""
    labels = {names.POD_LABEL: safe_label(pod.name), names.NO_BACKUP_LABEL: "true"}
    labels |= {names.CONTROLLER_LABEL: safe_label(pod.controller)} if pod.controller else {}
    return {"labels": labels} | ({"annotations": {names.WORKLOAD_ANNOTATION: pod.workload}} if pod.workload else {})


def follows_a_yield(pod: Pod, siblings: Sequence[Lease], is_gone: Callable[[Holder], bool]) -> bool:
    """`siblings` are the leases of its controller's pods. A user who deletes the replacement has asked anew."""
    yields = [
        since
        for lease in siblings
        if lease.reason == Reason.YIELDED
        and (since := (lease.time("revokedAt") or math.inf) - 1) <= pod.created_at  # which is cut to the second
        and pod.created_at <= (lease.time("endedAt") or math.inf) + _REPLACED_IN
    ]
    if not yields:
        return False
    replacements = (lease for lease in siblings if lease.created_at >= min(yields) and not lease.grant_id)
    return len(yields) > sum(is_gone(lease.holder) for lease in replacements)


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
    if facts.follows_a_yield or pod.after_yield:
        message += " It replaces a pod that has yielded, so no idle pod yields to it; delete it to ask anew."
    # A pod that has not been refused may be in its bind, which a patch would spoil.
    unmarked = facts.follows_a_yield and pod.refused and not pod.after_yield
    marks = (AnnotatePod(pod, {names.GRANT_AFTER_YIELD: "true"}),) if unmarked else ()
    status = lease_status.pending_status(lease, reason, message, facts.now, pod.priority, choice.pin)
    return Decision(_with_reservation(pod, status), (*choice.drops, *marks), choice.requeue_at)


def _running(pod: Pod, granted: GrantFacts, facts: PodFacts) -> Decision:
    lease, now = facts.lease, facts.now
    assessed = assess(lease, granted, facts.settings, now, pod.revoked_at)
    status = with_parking(lease, _with_reservation(pod, assessed.status), granted, facts.choice, now)
    grant, cause = granted.grant, assessed.cause
    if pod.deleting:
        status = lease_status.revoking_status(lease, status, *_ending(pod, lease, assessed.cause), now)
        if assessed.cause and (grace := _grace(pod, facts)) < pod.grace:
            return Decision(status, (DeletePod(pod, assessed.cause.reason, grace),), needs_live_read=True)
    elif cause and not (cause.reason in DISPLACED and grant and grant.parks):
        status = lease_status.revoking_status(lease, status, cause.reason, cause.message, now, pod.revoked_at)
        return _revoking(pod, status, cause, granted, facts)
    reprieved = (lease.phase is Phase.REVOKING or pod.revoked_at is not None) and not pod.deleting
    unmark = (AnnotatePod(pod, {names.GRANT_REVOKED_AT: None}),) if reprieved and pod.revoked_at else ()
    status = lease_status.with_warning(lease, status, EVICTION_BLOCKED, "", now)
    parking = () if pod.deleting else _parking(pod, cause, granted, facts)
    return Decision(
        status,
        (*unmark, *extension(status, granted), *facts.choice.drops, *parking),
        min(assessed.requeue_at, facts.choice.requeue_at),
        needs_live_read=reprieved or any(isinstance(action, Park) for action in parking),
    )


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
    grace = _grace(pod, facts)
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


def _grace(pod: Pod, facts: PodFacts) -> int:
    if facts.granted and facts.granted.grant and facts.granted.grant.park_state in (ParkState.PARKED, ParkState.LOST):
        return min(pod.grace, _PARKED_GRACE)
    return min(pod.grace, int(facts.settings.max_termination_grace))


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
