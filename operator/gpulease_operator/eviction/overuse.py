"""Watches the cards on which a pod uses more than it was granted. `rules.overuse` says who must go.

A pod with a grant is ended through its lease, as for any other cause. One without has no lease, and is evicted here.
"""

import math
from collections.abc import Callable

from gpulease import metrics
from gpulease.kube.api import PODS
from gpulease.kube.errors import NotFound
from gpulease.model.lease import Lease
from gpulease.model.ledger import Ledger
from gpulease.model.pod import Pod, same_pod
from gpulease.model.reasons import Reason
from gpulease.model.shares import Holder
from gpulease.rules.overuse import Offence
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.events import Events, Notice
from gpulease_operator.eviction.actions import grace_of
from gpulease_operator.eviction.evictor import Evictor
from gpulease_operator.eviction.rivals import offences_on, read_nominee
from gpulease_operator.work import WorkQueue


class OveruseWatch:
    """Reconciles each node that has an excess, at every probe's interval and when room is kept there."""

    def __init__(
        self, cluster: OperatorCluster, evictor: Evictor, events: Events, reconcile_holder: Callable[[Holder], None]
    ) -> None:
        self._cluster, self._evictor, self._events, self._reconcile_holder = cluster, evictor, events, reconcile_holder
        self._nodes = WorkQueue(self._reconcile, cluster.clock)
        self._blocked_since: dict[str, dict[str, float]] = {}  # by node and pod UID; a restart only prolongs the wait
        cluster.ledgers.listen(self._ledger_changed)
        cluster.leases.listen(self._lease_changed)

    async def run(self) -> None:
        await self._nodes.run()

    def _ledger_changed(self, old: Ledger | None, new: Ledger | None) -> None:
        if new and new.has_excess:
            self._nodes.add(new.name)

    def _lease_changed(self, old: Lease | None, new: Lease | None) -> None:
        if new and (pin := new.status.nomination):
            self._ledger_changed(None, self._cluster.ledgers.get(pin.node))

    async def _reconcile(self, node: str) -> float:
        cluster = self._cluster
        if (ledger := cluster.ledgers.get(node)) is None or not ledger.has_excess:
            self._blocked_since.pop(node, None)
            return math.inf
        for offence in offences_on(cluster, ledger).values():
            if offence.excess.holder.uid in ledger.holder_uids:
                self._reconcile_holder(offence.excess.holder)
        if self._without_grant(ledger) and (ledger := await cluster.ledgers.read(node)):
            for nomination in ledger.nominations:
                await read_nominee(cluster, nomination)
        due = self._without_grant(cluster.ledgers.get(node) or Ledger(node))
        earlier, blocked_since = self._blocked_since.get(node, {}), {}
        for uid, offence in due.items():
            if await self._evict(offence, since := earlier.get(uid, cluster.clock())):
                blocked_since[uid] = since
        self._blocked_since[node] = blocked_since
        return cluster.clock() + cluster.settings.probe_interval

    def _without_grant(self, ledger: Ledger) -> dict[str, Offence]:
        now, interval = self._cluster.clock(), self._cluster.settings.probe_interval
        found = offences_on(self._cluster, ledger).items()
        return {
            uid: offence
            for uid, offence in found
            if uid not in ledger.holder_uids and now >= offence.certain_at(interval)
        }

    async def _evict(self, offence: Offence, blocked_since: float) -> bool:
        """Returns whether a disruption budget keeps the pod."""
        cluster, holder = self._cluster, offence.excess.holder
        try:
            pod = same_pod(Pod.from_json(await cluster.api.get(PODS, holder.name, holder.namespace)), holder)
        except NotFound:
            return False
        if pod is None or pod.leaving:
            return False
        self._events.tell(holder, Notice(Reason.OVER_BUDGET.value, str(offence.excess.since), offence.message))
        grace = grace_of(pod, cluster.settings)
        if await self._evictor.evict(pod, Reason.OVER_BUDGET, grace):
            if cluster.clock() < blocked_since + cluster.settings.eviction_grace:
                return True
            await self._evictor.delete(pod, Reason.OVER_BUDGET, grace)
        metrics.REVOCATIONS.labels(Reason.OVER_BUDGET.value).inc()
        return False
