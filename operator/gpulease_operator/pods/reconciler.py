"""Gives every pod a lease, keeps that current, and stops the pod when the lease must end. `decide` has the rules."""

import logging
import math

from msgspec.structs import replace

from gpulease.kube.api import PODS
from gpulease.kube.errors import Conflict, Forbidden, NotFound
from gpulease.model.labels import lease_name
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.names import Json
from gpulease.model.pod import Pod
from gpulease.model.shares import Holder
from gpulease_operator.decision import Decision
from gpulease_operator.leases.reading import grant_facts, read_live
from gpulease_operator.leases.reconciler import LeaseReconciler, Tools
from gpulease_operator.pods.decide import AnnotatePod, PodFacts, decide_pod, pod_cache_is_behind
from gpulease_operator.pods.record import marks_of, spec_for
from gpulease_operator.waiting.choice import Choice

log = logging.getLogger(__name__)

_FORBIDDEN_RETRY = 30.0


class PodReconciler(LeaseReconciler[PodFacts]):
    """A pod's terms apply even while it has no lease, so it is then judged on one that is not stored."""

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._departed: dict[str, Pod] = {}  # as last seen, by UID: pods that went before they had a lease
        self._cluster.pods.listen(self._notice_departure)
        self._executor.on(AnnotatePod, self._annotate)

    async def _catch_up(self, holder: Holder) -> None:
        cluster = self._cluster
        pod, lease = cluster.pod(holder), cluster.lease(holder)
        expected = holder.uid in cluster.nominations or (lease and lease.phase is not Phase.ENDED)
        if (pod is None and expected) or (pod and lease and pod_cache_is_behind(pod, lease)):
            await cluster.read_pod(holder)

    async def _reconcile_lease(self, holder: Holder, lease: Lease | None) -> float:
        departed = self._departed.get(holder.uid)
        pod = self._cluster.pod(holder) or departed
        if lease is None:
            if pod is None or _needs_no_gpu(pod) or (self._ended_long_ago(pod) and not departed):
                return math.inf
            lease = await self._create_lease(pod)
        try:
            return await super()._reconcile_lease(holder, lease)
        except (NotFound, Conflict):
            if pod is None or not pod.node or self._cluster.lease(holder):
                raise
        # An owner who deletes each lease as soon as it is made must not put off the pod's end by that.
        return await super()._reconcile_lease(holder, self._unrecorded(pod))

    async def _read(self, lease: Lease) -> PodFacts:
        cluster, pod, choice = self._cluster, self._cluster.pod(lease.holder), Choice()
        ask = cluster.waiting_ask(lease.holder)
        if ask and (ask.grows or lease.phase is Phase.PENDING):
            choice = await self._turns.nominations.choose(ask, lease)
        last = pod or self._departed.get(lease.holder.uid)
        node, grant_id = (last.node, last.grant_id) if last else (lease.node, lease.grant_id)
        granted = grant_facts(cluster, lease, node, grant_id) if node else None
        yields = cluster.yields_before(pod) if pod else 0
        return PodFacts(last, lease, cluster.settings, cluster.clock(), granted, choice, pod is None, yields)

    async def _read_live(self, facts: PodFacts) -> None:
        if facts.granted:
            await read_live(self._cluster, facts.granted)
        await self._cluster.read_pod(facts.lease.holder)

    def _decide(self, facts: PodFacts) -> Decision:
        return decide_pod(facts)

    async def _apply(self, lease: Lease, facts: PodFacts, decision: Decision) -> float:
        lease, obstacle = await self._executor.apply(lease, decision)
        if obstacle:
            decision = decide_pod(replace(facts, lease=lease, obstacle=obstacle, now=self._cluster.clock()))
            await self._executor.apply(lease, decision)
        if facts.gone:
            self._departed.pop(lease.holder.uid, None)
        retry_at = math.inf if lease.is_stored or facts.gone else self._cluster.clock() + _FORBIDDEN_RETRY
        return min(decision.requeue_at, retry_at)

    async def _annotate(self, lease: Lease, action: AnnotatePod) -> None:
        cluster, pod = self._cluster, action.pod
        metadata = {"uid": pod.uid, "annotations": action.annotations}
        cluster.pods.observe(await cluster.api.patch(PODS, pod.name, pod.namespace, {"metadata": metadata}))

    async def _create_lease(self, pod: Pod) -> Lease:
        """Where that is forbidden, or another lease takes its name, the pod goes unrecorded."""
        try:
            return await self._writer.create(self._metadata_for(pod), spec_for(pod))
        except Forbidden as error:
            if "NamespaceTerminating" not in error.causes:
                log.warning("no lease for pod %s/%s: %s", pod.namespace, pod.name, error)
        except Conflict:
            if self._cluster.lease(pod.holder) or not pod.node:
                raise
        return self._unrecorded(pod)

    def _unrecorded(self, pod: Pod) -> Lease:
        return Lease.from_json({"metadata": self._metadata_for(pod), "spec": spec_for(pod)})

    def _metadata_for(self, pod: Pod) -> Json:
        name = lease_name(pod.name, pod.uid)
        while taken := self._cluster.leases.get(name, pod.namespace):
            name = lease_name(pod.name, pod.uid + taken.uid)  # a reservation has that name
        return {"namespace": pod.namespace, "name": name, **marks_of(pod)}

    def _notice_departure(self, old: Pod | None, new: Pod | None) -> None:
        gone = old is not None and (new is None or new.uid != old.uid)
        if (
            old
            and gone
            and not _needs_no_gpu(old)
            and self._cluster.lease(old.holder) is None
            and not self._ended_long_ago(old)
        ):
            self._departed[old.uid] = old if old.leaving else replace(old, stop_by=self._cluster.clock())

    def _ended_long_ago(self, pod: Pod) -> bool:
        ended_at = pod.stopped_at or pod.created_at
        return pod.finished and self._cluster.clock() >= ended_at + self._cluster.settings.lease_retention


def _needs_no_gpu(pod: Pod) -> bool:
    """Such a member has its gang's lease, and none of its own."""
    return pod.member is not None and pod.request is None
