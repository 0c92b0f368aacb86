"""A pod's lease, from its wait to its end. Whatever the cause, an end is: record why, then stop the pod."""

import logging
import math
from dataclasses import replace

from gpulease.kube.errors import Forbidden
from gpulease.model import lease_status
from gpulease.model.lease import Lease, Phase
from gpulease.model.lease_status import EVICTION_BLOCKED
from gpulease.model.ledger import Holder
from gpulease.model.names import Json
from gpulease.model.pod import Pod
from gpulease.model.reasons import Reason, explain_scheduler_message
from gpulease.model.times import format_time
from gpulease.protocol.holders import PodState
from gpulease.protocol.undo import settle
from gpulease_operator import eviction, holding
from gpulease_operator.causes import PREEMPTIONS, Cause
from gpulease_operator.events import OWN_DOING
from gpulease_operator.holding import Holding
from gpulease_operator.nominations import Nominations
from gpulease_operator.records import Records
from gpulease_operator.view import View

log = logging.getLogger(__name__)

_BLOCKED_RETRY = 2.0
_FORBIDDEN_RETRY = 30.0


class PodLeases:
    def __init__(self, view: View, records: Records, nominations: Nominations) -> None:
        self._view, self._records, self._nominations = view, records, nominations
        self._unrecorded: dict[str, Pod] = {}  # as last seen, by UID: pods that went before they had a lease
        view.pods.listen(self._notice_departure)

    async def reconcile(self, holder: Holder) -> float:
        view = self._view
        pod, lease = view.pod(holder), view.lease(holder)
        expected = holder.uid in view.nominations or (lease and lease.phase is not Phase.ENDED)
        if (pod is None and expected) or (pod and lease and _lags(pod, lease)):
            pod = await view.read_pod(holder)
        next_look = await self._tend_grants(pod) if pod and not pod.finished else math.inf
        if view.waiting_ask(holder) is None:
            await self._nominations.drop_all(holder)
        pod, lease = view.pod(holder), view.lease(holder)
        if pod is None and (departed := self._unrecorded.get(holder.uid)):
            next_look = await self._end(departed, lease or await self._create_lease(departed))
            del self._unrecorded[holder.uid]
            return next_look
        if lease is None:
            if pod is None or self._ended_long_ago(pod):
                return next_look
            lease = await self._create_lease(pod)
            pod = view.pod(holder)
            next_look = next_look if lease.version else min(next_look, view.clock() + _FORBIDDEN_RETRY)
        if pod is None or pod.finished or lease.phase is Phase.ENDED:
            return min(next_look, await self._end(pod, lease))
        if _lags(pod, lease):
            return view.clock() + _BLOCKED_RETRY
        return min(next_look, await (self._hold(pod, lease) if pod.node else self._wait(pod, lease)))

    def _notice_departure(self, old: Pod | None, new: Pod | None) -> None:
        gone = old is not None and (new is None or new.uid != old.uid)
        if old and gone and self._view.lease(old.holder) is None and not self._ended_long_ago(old):
            self._unrecorded[old.uid] = old if old.leaving else replace(old, stop_by=self._view.clock())

    async def _tend_grants(self, pod: Pod) -> float:
        view, next_look = self._view, math.inf
        for node, grant in view.bookings_of(pod.holder):
            if not pod.committed(grant.id):
                due_at = grant.granted_at + view.settings.settle_after
                if pod.node or view.clock() >= due_at:
                    await settle(view, node, grant, PodState(view, pod))
                else:
                    next_look = min(next_look, due_at)
            elif pod.deleting and not grant.stranded and view.is_down(node):
                await holding.strand(view, node, grant)
        return next_look

    def _ended_long_ago(self, pod: Pod) -> bool:
        ended_at = pod.stopped_at or pod.created_at
        return pod.finished and self._view.clock() >= ended_at + self._view.settings.lease_retention

    async def _create_lease(self, pod: Pod) -> Lease:
        """Where that is forbidden, as by a ResourceQuota, the pod goes unrecorded but is still held to its terms."""
        try:
            return await self._records.create(pod)
        except Forbidden as error:
            if "NamespaceTerminating" not in error.causes:
                log.warning("no lease for pod %s/%s: %s", pod.namespace, pod.name, error)
            return Lease.from_json(self._records.draft(pod))

    async def _wait(self, pod: Pod, lease: Lease) -> float:
        if (ask := pod.ask) is None:
            status = lease_status.pending_status(lease, Reason.INVALID_REQUEST, pod.request_error, self._view.clock())
            await self._records.write(lease, status)
            return math.inf
        if not lease.version:
            await self._nominations.drop_all(pod.holder)
        choice = await self._nominations.choose(ask, lease)
        reason, message = choice.explain(*explain_scheduler_message(pod.scheduler_message))
        status = lease_status.pending_status(lease, reason, message, self._view.clock(), ask.priority, choice.pin)
        await self._records.write(lease, _inside(pod, status))
        await self._nominations.drop_rejected(choice)
        return choice.next_look

    async def _hold(self, pod: Pod, lease: Lease) -> float:
        view = self._view
        held = holding.assess(view, lease, pod.node, pod.grant_id)
        if not pod.deleting and (held.cause or lease.phase is Phase.REVOKING):
            await holding.confirm(view, pod.node, held)
            if (live := await view.read_pod(pod.holder)) is None or live.finished:
                return await self._end(live, lease)
            pod, held = live, holding.assess(view, lease, pod.node, pod.grant_id)
        status, now = _inside(pod, held.status), view.clock()
        if pod.deleting:
            reason, message = _ending(pod, lease, held.cause)
            status = lease_status.revoking_status(lease, status, reason, message, now)
        elif held.cause:
            return await self._revoke(pod, lease, status, held, held.cause)
        lease = await self._records.write(lease, lease_status.with_warning(lease, status, EVICTION_BLOCKED, "", now))
        await holding.mirror_deadline(view, lease, pod.node, held.grant)
        return held.next_look

    async def _revoke(self, pod: Pod, lease: Lease, status: Json, held: Holding, cause: Cause) -> float:
        view, resumed = self._view, lease.phase is Phase.REVOKING
        status = lease_status.revoking_status(lease, status, cause.reason, cause.message, view.clock())
        lease = await self._records.write(lease, status)
        if resumed and not lease_status.is_true(status, EVICTION_BLOCKED):
            self._records.events.announce(None, lease)  # whoever wrote Revoking may have died before its Event
        obstacle = await eviction.evict(view.api, pod)
        if obstacle and view.clock() >= cause.force_at:
            await eviction.delete(view.api, pod)
        elif obstacle and cause.reason in PREEMPTIONS and held.preemptor:
            await self._nominations.lapse(pod.node, held.preemptor)
        elif obstacle:
            if cause.force_at < math.inf:
                obstacle += f" The pod will be deleted at {format_time(math.ceil(cause.force_at))}."
            await self._records.write(
                lease, lease_status.with_warning(lease, status, EVICTION_BLOCKED, obstacle, view.clock())
            )
        return min(view.clock() + _BLOCKED_RETRY, cause.force_at if cause.force_at > view.clock() else math.inf)

    async def _end(self, pod: Pod | None, lease: Lease) -> float:
        view, now = self._view, self._view.clock()
        if lease.phase is not Phase.ENDED:
            node, grant_id = (pod.node, pod.grant_id) if pod else (lease.node, lease.grant_id)
            held = holding.assess(view, lease, node, grant_id) if node else None
            reason, message = _ending(pod, lease, held.cause if held else None)
            if held and held.grant:
                # Only the node can say when its processes are gone, and it will remove the grant then.
                await self._records.write(lease, lease_status.revoking_status(lease, held.status, reason, message, now))
                return math.inf
            lease = await self._records.write(lease, lease_status.ended_status(lease, reason, message, now))
        delete_at = (lease.time("endedAt") or now) + view.settings.lease_retention
        if now < delete_at or not lease.version:
            return delete_at
        await self._records.delete(lease)
        return math.inf


def _lags(pod: Pod, lease: Lease) -> bool:
    """Another replica has seen more of the pod than our cache has. Its record must not be taken back."""
    return not pod.node and lease.holding


def _inside(pod: Pod, status: Json) -> Json:
    return {**status, "reservation": pod.request.lease} if pod.request and pod.request.lease else status


def _ending(pod: Pod | None, lease: Lease, cause: Cause | None) -> tuple[Reason, str]:
    """Why a pod that is stopping, or has stopped, lost its lease. The first reason that was recorded stays."""
    if lease.phase is Phase.REVOKING and (pod is None or lease.reason not in OWN_DOING):
        return Reason(lease.reason), lease.status.get("message", "")
    if cause and cause.reason is Reason.NODE_LOST and (pod is None or pod.phase != "Succeeded"):
        return cause.reason, cause.message  # Kubernetes' own controllers came first
    if pod is None or pod.deleting:
        return Reason.POD_DELETED, "The pod was deleted."
    if pod.phase == "Succeeded":
        return Reason.POD_SUCCEEDED, "The pod succeeded."
    return Reason.POD_FAILED, "The pod failed."
