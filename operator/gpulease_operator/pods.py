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
from gpulease.model.reasons import Reason
from gpulease.model.scheduler_message import explain_scheduler_message
from gpulease.model.times import format_time
from gpulease.protocol.holders import PodState
from gpulease.protocol.undo import settle
from gpulease_operator import assessment, eviction
from gpulease_operator.assessment import Assessment
from gpulease_operator.causes import PREEMPTIONS, Cause
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.events import ENDED_BY_POD
from gpulease_operator.lease_writer import LeaseWriter
from gpulease_operator.nominations import Nominations

log = logging.getLogger(__name__)

_BLOCKED_RETRY = 2.0
_FORBIDDEN_RETRY = 30.0


class PodLeases:
    def __init__(self, cluster: OperatorCluster, lease_writer: LeaseWriter, nominations: Nominations) -> None:
        self._cluster, self._lease_writer, self._nominations = cluster, lease_writer, nominations
        self._unrecorded: dict[str, Pod] = {}  # as last seen, by UID: pods that went before they had a lease
        cluster.pods.listen(self._notice_departure)

    async def reconcile(self, holder: Holder) -> float:
        cluster = self._cluster
        pod, lease = cluster.pod(holder), cluster.lease(holder)
        expected = holder.uid in cluster.nominations or (lease and lease.phase is not Phase.ENDED)
        if (pod is None and expected) or (pod and lease and _pod_cache_is_behind(pod, lease)):
            pod = await cluster.read_pod(holder)
        requeue_at = await self._settle_grants(pod) if pod and not pod.finished else math.inf
        if cluster.waiting_ask(holder) is None:
            await self._nominations.drop_all(holder)
        pod, lease = cluster.pod(holder), cluster.lease(holder)
        if pod is None and (departed := self._unrecorded.get(holder.uid)):
            requeue_at = await self._end(departed, lease or await self._create_lease(departed))
            del self._unrecorded[holder.uid]
            return requeue_at
        if lease is None:
            if pod is None or self._ended_long_ago(pod):
                return requeue_at
            lease = await self._create_lease(pod)
            pod = cluster.pod(holder)
            requeue_at = requeue_at if lease.version else min(requeue_at, cluster.clock() + _FORBIDDEN_RETRY)
        if pod is None or pod.finished or lease.phase is Phase.ENDED:
            return min(requeue_at, await self._end(pod, lease))
        if _pod_cache_is_behind(pod, lease):
            return cluster.clock() + _BLOCKED_RETRY
        return min(
            requeue_at, await (self._reconcile_granted(pod, lease) if pod.node else self._reconcile_waiting(pod, lease))
        )

    def _notice_departure(self, old: Pod | None, new: Pod | None) -> None:
        gone = old is not None and (new is None or new.uid != old.uid)
        if old and gone and self._cluster.lease(old.holder) is None and not self._ended_long_ago(old):
            self._unrecorded[old.uid] = old if old.leaving else replace(old, stop_by=self._cluster.clock())

    async def _settle_grants(self, pod: Pod) -> float:
        cluster, requeue_at = self._cluster, math.inf
        for node, grant in cluster.bookings_of(pod.holder):
            if not pod.committed(grant.id):
                due_at = grant.granted_at + cluster.settings.settle_after
                if pod.node or cluster.clock() >= due_at:
                    await settle(cluster, node, grant, PodState(cluster, pod))
                else:
                    requeue_at = min(requeue_at, due_at)
            elif pod.deleting and not grant.stranded and cluster.is_down(node):
                await assessment.strand(cluster, node, grant)
        return requeue_at

    def _ended_long_ago(self, pod: Pod) -> bool:
        ended_at = pod.stopped_at or pod.created_at
        return pod.finished and self._cluster.clock() >= ended_at + self._cluster.settings.lease_retention

    async def _create_lease(self, pod: Pod) -> Lease:
        """Where that is forbidden, as by a ResourceQuota, the pod goes unrecorded but is still held to its terms."""
        try:
            return await self._lease_writer.create(pod)
        except Forbidden as error:
            if "NamespaceTerminating" not in error.causes:
                log.warning("no lease for pod %s/%s: %s", pod.namespace, pod.name, error)
            return Lease.from_json(self._lease_writer.draft(pod))

    async def _reconcile_waiting(self, pod: Pod, lease: Lease) -> float:
        if (ask := pod.ask) is None:
            status = lease_status.pending_status(
                lease, Reason.INVALID_REQUEST, pod.request_error, self._cluster.clock()
            )
            await self._lease_writer.write(lease, status)
            return math.inf
        if not lease.version:
            await self._nominations.drop_all(pod.holder)
        choice = await self._nominations.choose(ask, lease)
        reason, message = choice.explain(*explain_scheduler_message(pod.scheduler_message))
        status = lease_status.pending_status(lease, reason, message, self._cluster.clock(), ask.priority, choice.pin)
        await self._lease_writer.write(lease, _inside(pod, status))
        await self._nominations.drop_rejected(choice)
        return choice.requeue_at

    async def _reconcile_granted(self, pod: Pod, lease: Lease) -> float:
        cluster = self._cluster
        assessed = assessment.assess(cluster, lease, pod.node, pod.grant_id)
        if not pod.deleting and (assessed.cause or lease.phase is Phase.REVOKING):
            await assessment.confirm(cluster, pod.node, assessed)
            if (live := await cluster.read_pod(pod.holder)) is None or live.finished:
                return await self._end(live, lease)
            pod, assessed = live, assessment.assess(cluster, lease, pod.node, pod.grant_id)
        status, now = _inside(pod, assessed.status), cluster.clock()
        if pod.deleting:
            reason, message = _ending(pod, lease, assessed.cause)
            status = lease_status.revoking_status(lease, status, reason, message, now)
        elif assessed.cause:
            return await self._revoke(pod, lease, status, assessed, assessed.cause)
        lease = await self._lease_writer.write(
            lease, lease_status.with_warning(lease, status, EVICTION_BLOCKED, "", now)
        )
        await assessment.mirror_deadline(cluster, lease, pod.node, assessed.grant)
        return assessed.requeue_at

    async def _revoke(self, pod: Pod, lease: Lease, status: Json, assessed: Assessment, cause: Cause) -> float:
        cluster, resumed = self._cluster, lease.phase is Phase.REVOKING
        status = lease_status.revoking_status(lease, status, cause.reason, cause.message, cluster.clock())
        lease = await self._lease_writer.write(lease, status)
        if resumed and not lease_status.is_true(status, EVICTION_BLOCKED):
            self._lease_writer.events.announce(None, lease)  # whoever wrote Revoking may have died before its Event
        obstacle = await eviction.evict(cluster.api, pod)
        if obstacle and cluster.clock() >= cause.force_at:
            await eviction.delete(cluster.api, pod)
        elif obstacle and cause.reason in PREEMPTIONS and assessed.preemptor:
            await self._nominations.lapse(pod.node, assessed.preemptor)
        elif obstacle:
            if cause.force_at < math.inf:
                obstacle += f" The pod will be deleted at {format_time(math.ceil(cause.force_at))}."
            await self._lease_writer.write(
                lease, lease_status.with_warning(lease, status, EVICTION_BLOCKED, obstacle, cluster.clock())
            )
        return min(cluster.clock() + _BLOCKED_RETRY, cause.force_at if cause.force_at > cluster.clock() else math.inf)

    async def _end(self, pod: Pod | None, lease: Lease) -> float:
        cluster, now = self._cluster, self._cluster.clock()
        if lease.phase is not Phase.ENDED:
            node, grant_id = (pod.node, pod.grant_id) if pod else (lease.node, lease.grant_id)
            assessed = assessment.assess(cluster, lease, node, grant_id) if node else None
            reason, message = _ending(pod, lease, assessed.cause if assessed else None)
            if assessed and assessed.grant:
                # Only the node can say when its processes are gone, and it will remove the grant then.
                await self._lease_writer.write(
                    lease, lease_status.revoking_status(lease, assessed.status, reason, message, now)
                )
                return math.inf
            lease = await self._lease_writer.write(lease, lease_status.ended_status(lease, reason, message, now))
        delete_at = (lease.time("endedAt") or now) + cluster.settings.lease_retention
        if now < delete_at or not lease.version:
            return delete_at
        await self._lease_writer.delete(lease)
        return math.inf


def _pod_cache_is_behind(pod: Pod, lease: Lease) -> bool:
    """Another replica has seen more of the pod than our cache has. Its record must not be taken back."""
    return not pod.node and lease.has_grant


def _inside(pod: Pod, status: Json) -> Json:
    return {**status, "reservation": pod.request.lease} if pod.request and pod.request.lease else status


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
