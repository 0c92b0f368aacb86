"""Keeps the label `gpulease.io/serving` and the deletion costs on pods. `replicas` has the rules.

Two operators may each count on another pod to keep the label. So a label is taken off in three steps:

1. Note the pod's version, and then see in the live ledger that it is off its cards.
2. Change the sibling that stands in for it, conditional on a version that has the label.
3. Remove the label, conditional on the version of step 1.

A rival that relies on this pod changes it in its own step 2, which spoils step 3. A wake's commit does so too.
"""

import asyncio
import math
from collections.abc import Callable

from gpulease.kube.api import PODS
from gpulease.kube.errors import Conflict, NotFound
from gpulease.model.ledger import Ledger
from gpulease.model.names import DELETION_COST, GRANT_STANDS_IN, SERVING_LABEL, Json
from gpulease.model.pod import Pod
from gpulease.model.shares import Holder
from gpulease.planner.snapshot import replica_key
from gpulease.protocol import ids
from gpulease.rules.parking import wanted_by_siblings
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.parking.replicas import Replica, deletion_cost, reinforcement, replica_of, should_serve, soonest
from gpulease_operator.work import WorkQueue

# How soon a parked pod could wake also depends on accounts and on time.
_RECHECK = 30.0


class ServingLabels:
    """Reconciles the pods of one controller together. A pod without siblings that park only needs its label."""

    def __init__(self, cluster: OperatorCluster, busy: Callable[[], bool]) -> None:
        self._cluster = cluster
        self._controllers: WorkQueue[str] = WorkQueue(self._reconcile, cluster.clock)
        self._unlabelled: WorkQueue[Holder] = WorkQueue(self._label_alone, cluster.clock, busy)
        cluster.pods.listen(self._pod_changed)
        cluster.ledgers.listen(self._ledger_changed)

    async def run(self) -> None:
        await asyncio.gather(self._controllers.run(), self._unlabelled.run())

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        for pod in filter(None, (old, new)):
            if key := replica_key(pod):
                self._controllers.add(key)
        if new and _lacks_label_alone(new):
            self._unlabelled.add_deferred(new.holder)

    def _ledger_changed(self, old: Ledger | None, new: Ledger | None) -> None:
        for grant in (grant for ledger in (old, new) if ledger for grant in ledger.grants if grant.parking):
            if (pod := self._cluster.pod(grant.holder)) and (key := replica_key(pod)):
                self._controllers.add(key)

    async def _label_alone(self, holder: Holder) -> float:
        """An earlier release admitted it, or somebody has taken its label off."""
        if (pod := self._cluster.pod(holder)) and _lacks_label_alone(pod):
            await self._patch(pod, labels={SERVING_LABEL: "true"})
        return math.inf

    async def _reconcile(self, controller: str) -> float:
        cluster = self._cluster
        pods = sorted((pod for pod in cluster.replicas[controller] if pod.node), key=lambda pod: pod.name)
        if not (replicas := [replica for pod in pods if (replica := replica_of(cluster, pod))]):
            return math.inf
        stand_in = soonest(replicas)
        staying = [replica for replica in replicas if not replica.pod.leaving]
        for replica in sorted(staying, key=lambda replica: not should_serve(replica, stand_in)):
            if not await self._mark(replica, stand_in):
                break
        if sleeper := reinforcement(replicas):
            now = round(cluster.clock(), 3)
            await cluster.ledger_writer.change(
                sleeper.node, None, lambda live: wanted_by_siblings(live, sleeper.grant, now)
            )
        return cluster.clock() + _RECHECK if any(replica.grant.is_off_card for replica in replicas) else math.inf

    async def _mark(self, replica: Replica, stand_in: Replica) -> bool:
        """Returns False if the cache has turned out to be behind. Its catching up calls for another pass."""
        pod, serves = replica.pod, should_serve(replica, stand_in)
        cost = deletion_cost(replica, serves=serves)
        if pod.serving and not serves and not await self._is_covered(replica, stand_in):
            return False
        if (serves, cost) != (pod.serving, pod.deletion_cost):
            await self._patch(
                pod, labels={SERVING_LABEL: "true" if serves else None}, annotations={DELETION_COST: cost}
            )
        return True

    async def _is_covered(self, replica: Replica, stand_in: Replica) -> bool:
        ledger = await self._cluster.ledgers.read(replica.node)
        grant, sibling = ledger and ledger.grant(replica.grant.id), self._cluster.pod(stand_in.pod.holder)
        if not (grant and grant.is_off_card and sibling and sibling.serving and sibling.ready and not sibling.leaving):
            return False
        await self._patch(sibling, annotations={GRANT_STANDS_IN: ids.new_id()})
        return True

    async def _patch(self, pod: Pod, **metadata: Json) -> None:
        body = {"metadata": {"uid": pod.uid, "resourceVersion": str(pod.version), **metadata}}
        try:
            self._cluster.pods.observe(await self._cluster.api.patch(PODS, pod.name, pod.namespace, body))
        except (Conflict, NotFound):
            await self._cluster.read_pod(pod.holder)
            raise


def _lacks_label_alone(pod: Pod) -> bool:
    """A pod that is not bound is left alone, since a patch could spoil its bind."""
    return not pod.serving and bool(pod.node) and pod.request is not None and not pod.leaving and not replica_key(pod)
