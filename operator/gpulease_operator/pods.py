"""Reconciles one pod: read, decide, apply. `decide.leftovers` and `decide.pod` have the rules."""

import logging
import math

from msgspec.structs import replace

from gpulease.kube.errors import Conflict, Forbidden, NotFound
from gpulease.model.lease import Lease, Phase
from gpulease.model.ledger import Holder
from gpulease.model.pod import Pod
from gpulease.rules.amending import growth_holder
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.decide import leftovers
from gpulease_operator.decide.nomination import Choice
from gpulease_operator.decide.pod import PodFacts, decide, pod_cache_is_behind
from gpulease_operator.executor import Executor
from gpulease_operator.facts import grant_facts, leftover_facts, read_live
from gpulease_operator.lease_writer import LeaseWriter
from gpulease_operator.nominations import Nominations

log = logging.getLogger(__name__)

_FORBIDDEN_RETRY = 30.0


class PodReconciler:
    """Gives every pod a lease, keeps that current, and stops the pod when the lease must end."""

    def __init__(
        self, cluster: OperatorCluster, executor: Executor, lease_writer: LeaseWriter, nominations: Nominations
    ) -> None:
        self._cluster, self._executor = cluster, executor
        self._lease_writer, self._nominations = lease_writer, nominations
        self._departed: dict[str, Pod] = {}  # as last seen, by UID: pods that went before they had a lease
        cluster.pods.listen(self._notice_departure)

    async def reconcile(self, holder: Holder) -> float:
        await self._catch_up(holder)
        if (waking := growth_holder(holder)).uid in self._cluster.nominations:
            await self._clear_leftovers(waking)
        else:
            self._nominations.forget(waking.uid)
        return min(await self._clear_leftovers(holder), await self._reconcile_lease(holder))

    async def _catch_up(self, holder: Holder) -> None:
        """Reads the pod live where the other caches show more of it than its own does."""
        cluster = self._cluster
        pod, lease = cluster.pod(holder), cluster.lease(holder)
        expected = holder.uid in cluster.nominations or (lease and lease.phase is not Phase.ENDED)
        if (pod is None and expected) or (pod and lease and pod_cache_is_behind(pod, lease)):
            await cluster.read_pod(holder)

    async def _clear_leftovers(self, holder: Holder) -> float:
        facts = leftover_facts(self._cluster, holder)
        decision = leftovers.decide(facts)
        if not facts.waiting:
            self._nominations.forget(holder.uid)
        if decision.actions:
            await self._executor.apply(Lease.stand_in(holder), decision)
        return decision.requeue_at

    async def _reconcile_lease(self, holder: Holder) -> float:
        cluster, departed = self._cluster, self._departed.get(holder.uid)
        pod, lease = cluster.pod(holder) or departed, cluster.lease(holder)
        if lease is None:
            if pod is None or _needs_no_gpu(pod) or (self._ended_long_ago(pod) and not departed):
                return math.inf
            lease = await self._create_lease(pod)
        try:
            return await self._judge_and_apply(lease, departed)
        except NotFound:
            if pod is None or not pod.node or cluster.lease(holder):
                raise
        # An owner who deletes each lease as soon as it is made must not put off the pod's end by that.
        return await self._judge_and_apply(self._unrecorded(pod), departed)

    async def _judge_and_apply(self, lease: Lease, departed: Pod | None) -> float:
        cluster, holder = self._cluster, lease.holder
        facts = await self._read(cluster.pod(holder), lease, departed)
        decision = decide(facts)
        if decision.needs_live_read and facts.granted:
            await read_live(cluster, facts.granted)
            facts = await self._read(await cluster.read_pod(holder), lease, departed)
            decision = decide(facts)
        lease, obstacle = await self._executor.apply(lease, decision)
        if obstacle:
            decision = decide(replace(facts, lease=lease, obstacle=obstacle, now=cluster.clock()))
            await self._executor.apply(lease, decision)
        if departed:
            del self._departed[holder.uid]
        retry_at = math.inf if lease.is_stored or departed else cluster.clock() + _FORBIDDEN_RETRY
        return min(decision.requeue_at, retry_at)

    async def _read(self, pod: Pod | None, lease: Lease, departed: Pod | None) -> PodFacts:
        cluster, choice = self._cluster, Choice()
        if pod and (ask := pod.ask) and not (pod.node or pod.finished) and lease.phase is Phase.PENDING:
            choice = await self._nominations.choose(cluster.waiting_ask(pod.holder) or ask, lease)
        elif pod and pod.node and (ask := cluster.waiting_ask(growth_holder(pod.holder))):
            choice = await self._nominations.choose(ask, lease)
        last = pod or departed
        node, grant_id = (last.node, last.grant_id) if last else (lease.node, lease.grant_id)
        granted = grant_facts(cluster, lease, node, grant_id) if node else None
        return PodFacts(
            last,
            lease,
            cluster.settings,
            cluster.clock(),
            granted,
            choice,
            gone=pod is None,
            yields=cluster.yields_before(pod) if pod else 0,
        )

    async def _create_lease(self, pod: Pod) -> Lease:
        """Where that is forbidden, or another lease takes its name, the pod goes unrecorded. Its terms still apply."""
        try:
            return await self._lease_writer.create(pod)
        except Forbidden as error:
            if "NamespaceTerminating" not in error.causes:
                log.warning("no lease for pod %s/%s: %s", pod.namespace, pod.name, error)
        except Conflict:
            if self._cluster.lease(pod.holder) or not pod.node:
                raise
        return self._unrecorded(pod)

    def _unrecorded(self, pod: Pod) -> Lease:
        return Lease.from_json(self._lease_writer.draft(pod))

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
