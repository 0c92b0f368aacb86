"""The quota sweep: makes a namespace's charges match its live grants.

The quota is read before the ledgers. A grant is written before its charge, so a charge that was read first and has no
grant in a later, live list has none for good.
"""

import contextlib
import math
from dataclasses import replace

from gpulease.kube.errors import NotFound
from gpulease.model.ledger import POD, Grant, Ledger
from gpulease.model.quota import Quota
from gpulease_operator.cluster import OperatorCluster

# A charge without a grant most likely means that the ledger's watch is behind the quota's.
_WATCH_LAG = 2.0


class QuotaSweep:
    def __init__(self, cluster: OperatorCluster) -> None:
        self._cluster = cluster
        self._removed: dict[str, set[str]] = {}  # ids of grants that we saw go, by namespace
        self._orphans: dict[str, dict[str, float]] = {}  # since when a charge has had no grant, by namespace
        cluster.ledgers.listen(self._notice_removals)

    async def reconcile(self, namespace: str) -> float:
        cluster = self._cluster
        quotas = cluster.quotas_in[namespace]
        removed, orphans = self._removed.pop(namespace, set()), self._orphans.pop(namespace, {})
        if not quotas:
            return math.inf
        now, charged = cluster.clock(), {grant_id for quota in quotas for grant_id in quota.charges}
        stale = (charged & removed) - cluster.bookings.keys()
        orphans = {key: orphans.get(key, now) for key in charged - cluster.bookings.keys() - stale}
        self._orphans[namespace] = orphans
        if any(not quota.swept for quota in quotas) or any(now >= since + _WATCH_LAG for since in orphans.values()):
            await cluster.ledgers.relist()
            claimed, next_sweep = self._claimed(namespace), now + cluster.settings.sweep_interval
            stale |= orphans.keys() - cluster.bookings.keys() - claimed
            orphans = self._orphans[namespace] = dict.fromkeys(orphans.keys() & claimed, next_sweep)
        for grant in self._grants(namespace):
            if grant.id in charged and await self._has_ended(grant):
                stale.add(grant.id)
        for quota in quotas:
            await self._correct(quota, stale)
        if not orphans:
            del self._orphans[namespace]
        return min(orphans.values(), default=math.inf) + _WATCH_LAG

    def _grants(self, namespace: str) -> list[Grant]:
        return [grant for _, grant in self._cluster.bookings_in(namespace) if not grant.reservation]

    async def _has_ended(self, grant: Grant) -> bool:
        if grant.stranded or grant.holder.kind != POD:
            return grant.stranded
        pod = self._cluster.pod(grant.holder) or await self._cluster.read_pod(grant.holder)
        return pod is None or pod.finished

    def _claimed(self, namespace: str) -> set[str]:
        """Grants that live holders are committed to. One that no ledger holds is about to be adopted."""
        cluster = self._cluster
        pods = (pod for pod in cluster.pods.values() if pod.namespace == namespace and pod.node and not pod.leaving)
        leases = (each for each in cluster.leases.values() if each.namespace == namespace and each.is_reservation)
        return {*(pod.grant_id for pod in pods), *(each.grant_id for each in leases if each.has_grant)}

    async def _correct(self, seen: Quota, stale: set[str]) -> None:
        missing = {}
        for grant in self._grants(seen.namespace):
            if grant.id not in seen.charges and await self._lacks_charge(grant, seen):
                missing[grant.id] = grant.memory_mib

        def edit(quota: Quota) -> Quota:
            # Additions were checked against this very version. Made later, they could undo a refund.
            if quota.version == seen.version:
                quota = replace(quota, charges={**quota.charges, **missing}, swept=True)
            return quota.refunded(stale)

        if edit(seen) != seen:
            with contextlib.suppress(NotFound):
                await self._cluster.quota_writer.change(seen.name, seen.namespace, edit)

    async def _lacks_charge(self, grant: Grant, seen: Quota) -> bool:
        """An attempt under way charges for itself; doing it here could make two rivals both lose."""
        cluster, holder = self._cluster, grant.holder
        if not seen.swept:
            return not await self._has_ended(grant)
        if grant.stranded or not self._is_committed(grant) or cluster.quotas.get(seen.name, seen.namespace) is not seen:
            return False
        if await cluster.quotas.read(seen.name, seen.namespace) is not seen:
            return False
        await (cluster.read_pod(holder) if holder.kind == POD else cluster.read_lease(holder))
        if booking := cluster.bookings.get(grant.id):
            await cluster.ledgers.read(booking.node)
        booking = cluster.bookings.get(grant.id)
        return booking is not None and not booking.grant.stranded and self._is_committed(grant)

    def _is_committed(self, grant: Grant) -> bool:
        if grant.holder.kind == POD:
            pod = self._cluster.pod(grant.holder)
            return pod is not None and not pod.finished and pod.committed(grant.id)
        lease = self._cluster.lease(grant.holder)
        return bool(grant.closing) or (lease is not None and lease.committed(grant.id))

    def _notice_removals(self, old: Ledger | None, new: Ledger | None) -> None:
        if old and new and old.uid == new.uid:
            for grant in old.outer_grants:
                if grant.id not in self._cluster.bookings and self._cluster.quotas_in[grant.holder.namespace]:
                    self._removed.setdefault(grant.holder.namespace, set()).add(grant.id)
