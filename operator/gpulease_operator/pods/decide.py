"""What a pod's lease does in each phase. It only records: the extender grants the pod, and its node frees the room."""

import math
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from gpulease.model import lease_status, names
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import LeaseStatus, Phase
from gpulease.model.lease_status import EVICTION_BLOCKED
from gpulease.model.names import Json
from gpulease.model.pod import Pod
from gpulease.model.reasons import DISPLACED, ENDED_BY_POD, Reason
from gpulease.model.renewal import Renewal
from gpulease.model.scheduler_message import explain_scheduler_message
from gpulease.model.times import format_time
from gpulease.rules.replacement import demand_at
from gpulease.settings import Settings
from gpulease_operator.decision import Action, Decision
from gpulease_operator.eviction.actions import ClearInterruption, DeletePod, Evict, FailPod, grace_of
from gpulease_operator.eviction.causes import Cause
from gpulease_operator.leases.actions import MarkLease, RepeatEvents
from gpulease_operator.leases.assessment import Assessment, GrantFacts, assess, extension
from gpulease_operator.leases.lifecycle import Lifecycle
from gpulease_operator.parking.decide import Park, parking_actions, with_parking
from gpulease_operator.pods.record import marks_of
from gpulease_operator.waiting.choice import Choice, DropNomination

_RETRY = 2.0


class AnnotatePod(Action, frozen=True):
    """Record on a pod what must outlast its lease. None removes a key."""

    pod: Pod
    annotations: Json


class PodFacts(Struct, frozen=True):
    """One pod and its lease."""

    pod: Pod | None  # None if it is gone and was not remembered
    lease: Lease
    settings: Settings
    now: float
    granted: GrantFacts | None = None  # None if it was never bound
    choice: Choice = Choice()  # among its nominations, while it waits to start, to grow or to wake
    gone: bool = False  # then `pod` is how it was last seen
    yields: int = 0  # how many of its controller's pods have yielded in a row before it
    obstacle: str = ""  # why the API server has just refused to evict it


def decide_pod(facts: PodFacts) -> Decision:
    decision, lease = _PodLifecycle(facts).decide(), facts.lease
    if (pod := facts.pod) is None or facts.gone or not lease.is_stored:
        return decision
    has_labels = marks_of(pod)["labels"].items() <= lease.labels.items()
    if not has_labels or pod.workload not in ("", lease.workload) or pod.yields not in (0, lease.yields):
        return replace(decision, actions=(*decision.actions, MarkLease(marks_of(pod))))
    return decision


class _PodLifecycle(Lifecycle):
    def __init__(self, facts: PodFacts) -> None:
        super().__init__(facts.lease, facts.settings, facts.now)
        self._facts = facts
        self._has_stopped = facts.pod is None or facts.gone or facts.pod.finished

    @property
    def is_committed(self) -> bool:
        return self._facts.granted is not None

    def withdrawal(self) -> Cause | None:
        return self._own_ending(None) if self._has_stopped else None

    def waiting(self) -> Decision:
        lease, pod, choice, yields = self.lease, self._pod, self._facts.choice, self._facts.yields
        if pod_cache_is_behind(pod, lease):
            return Decision(requeue_at=self.now + _RETRY)
        if pod.request is None:
            return Decision(lease_status.pending_status(lease, Reason.INVALID_REQUEST, pod.request_error, self.now))

        reason, message = choice.explain(*explain_scheduler_message(pod.scheduler_message))
        if (member := pod.in_gang) and (member.gated or not member.place):
            reason, message = Reason.WAITING_FOR_GANG, f"It starts with its gang. See the GPULease {member.gang}."
        counts_at = demand_at(pod, yields)
        if after_yield := self.now < counts_at:
            message += (
                " It replaces a pod that has yielded, so no idle pod yields to it "
                f"before {format_time(int(counts_at))};"
                " delete it to ask sooner."
            )

        marks: Json = {names.GRANT_AFTER_YIELD: "true" if after_yield else None, names.GRANT_YIELDS: str(yields)}
        # A pod that has not been refused may be in its bind, which a patch would spoil.
        is_due = pod.refused and (pod.after_yield, pod.yields) != (after_yield, yields)
        marking = (AnnotatePod(pod, marks),) if is_due else ()
        status = lease_status.pending_status(lease, reason, message, self.now, pod.priority, choice.pin)
        requeue_at = min(choice.requeue_at, counts_at if after_yield else math.inf)
        return Decision(replace(status, reservation=pod.outer_lease or ""), (*choice.drops, *marking), requeue_at)

    def cause(self) -> Cause | None:
        cause, grant = self._assessed.cause, self._granted.grant
        if self._has_stopped or self._pod.deleting:
            return self._own_ending(cause)
        return None if cause and cause.reason in DISPLACED and grant and grant.parks else cause

    def holding(self) -> Decision:
        pod, unmarking = self._pod, _unmarking(self._pod)
        parking = parking_actions(pod, self.lease, self._assessed.cause, self._granted, self._facts.obstacle)
        is_reprieve = bool(unmarking) or self.lease.phase is Phase.REVOKING
        upkeep = self._upkeep(self._held)
        return replace(
            upkeep,
            actions=(*unmarking, *upkeep.actions, *parking),
            needs_live_read=is_reprieve or any(isinstance(action, Park) for action in parking),
        )

    def is_room_back(self, cause: Cause) -> bool:
        """Only the node can say when the pod's processes are gone, and it removes the grant then."""
        return self._has_stopped and self._granted.grant is None

    def stopping(self, cause: Cause) -> Decision:
        if self._has_stopped:
            return Decision(self.revoking(self._assessed.status, cause))
        pod = self._pod
        if not pod.deleting:
            return self._evicting(self.revoking(self._held, cause, pod.revoked_at), cause)

        status, ours = self.revoking(self._held, cause), self._assessed.cause
        if self._assessed.node_is_lost and pod.is_of_job:
            return Decision(status, (FailPod(pod, cause.reason),), needs_live_read=True)
        if ours and (grace := grace_of(pod, self.settings)) < pod.grace:
            return Decision(status, (DeletePod(pod, ours.reason, grace),), needs_live_read=True)
        return self._upkeep(status)

    def _upkeep(self, status: LeaseStatus) -> Decision:
        choice = self._facts.choice
        actions = (*_renewing(self._pod, self.lease), *extension(status, self._granted), *choice.drops)
        return Decision(self.blocked_by(status, ""), actions, min(self._assessed.requeue_at, choice.requeue_at))

    def _evicting(self, status: LeaseStatus, cause: Cause) -> Decision:
        """If the eviction is refused, the reconciler asks again with the obstacle among the facts."""
        pod, granted, now, obstacle = self._pod, self._granted, self.now, self._facts.obstacle
        actions: tuple[Action, ...] = ()
        grace = grace_of(pod, self.settings)
        if not obstacle:
            # The replica that wrote Revoking may have died before it posted the Event.
            resumed = self.lease.phase is Phase.REVOKING and not status.is_true(EVICTION_BLOCKED)
            actions = (*([RepeatEvents()] if resumed else []), Evict(pod, cause.reason, grace))
        elif now >= cause.force_at:
            actions = (DeletePod(pod, cause.reason, grace),)
        elif cause.reason in DISPLACED and granted.preemptor:
            actions = (DropNomination(granted.node_name, granted.preemptor.nomination, EVICTION_BLOCKED),)
        else:
            if cause.force_at < math.inf:
                obstacle += f" The pod will be deleted at {format_time(math.ceil(cause.force_at))}."
                if pod.revoked_at is None:
                    actions = (AnnotatePod(pod, {names.GRANT_REVOKED_AT: format_time(status.revoked_at or now)}),)
            status = self.blocked_by(status, obstacle)
        requeue_at = min(now + _RETRY, cause.force_at if cause.force_at > now else math.inf)
        return Decision(status, actions, requeue_at, needs_live_read=True)

    def _own_ending(self, cause: Cause | None) -> Cause:
        """Why a pod that is stopping, or has stopped, lost its lease. The first reason that was recorded stays."""
        pod, recorded = self._facts.pod, self.recorded_cause
        if recorded and (pod is None or recorded.reason not in ENDED_BY_POD):
            return recorded
        if cause and cause.reason is Reason.NODE_LOST and (pod is None or pod.phase != "Succeeded"):
            return cause  # Kubernetes' own controllers came first
        if pod is None or pod.deleting:
            return Cause(Reason.POD_DELETED, "The pod was deleted.")
        if pod.phase == "Succeeded":
            return Cause(Reason.POD_SUCCEEDED, "The pod succeeded.")
        return Cause(Reason.POD_FAILED, "The pod failed.")

    @property
    def _pod(self) -> Pod:
        assert self._facts.pod is not None
        return self._facts.pod

    @property
    def _granted(self) -> GrantFacts:
        assert self._facts.granted is not None
        return self._facts.granted

    @cached_property
    def _assessed(self) -> Assessment:
        revoked_at = None if self._has_stopped else self._pod.revoked_at
        return assess(self.lease, self._granted, self.settings, self.now, revoked_at)

    @cached_property
    def _held(self) -> LeaseStatus:
        """The status of a pod that still runs."""
        status = replace(
            self._assessed.status, reservation=self._pod.outer_lease or "", nomination=self._facts.choice.pin
        )
        return with_parking(self.lease, status, self._granted, self._facts.choice, self.settings, self.now)


def pod_cache_is_behind(pod: Pod, lease: Lease) -> bool:
    """Another replica has seen the pod bound and our cache has not. What it recorded must not be taken back."""
    return not pod.node and lease.has_grant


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
