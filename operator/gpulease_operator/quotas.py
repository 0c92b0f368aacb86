"""The quota sweep, which makes a namespace's charges match its live grants. `decide.quota` has the rule."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from gpulease.kube.cache import key_of
from gpulease.kube.errors import NotFound
from gpulease.model.ledger import POD, Grant, Ledger
from gpulease.model.quota import Quota
from gpulease.rules.amending import is_undecided
from gpulease.rules.quota import is_charged
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.decide.quota import QuotaFacts, decide, needs_live_list


class QuotaSweep:
    """Reconciles one namespace: read, decide, apply."""

    def __init__(self, cluster: OperatorCluster) -> None:
        self._cluster = cluster
        self._removed: dict[str, set[str]] = {}  # ids of grants that we saw go, by namespace
        self._orphans: dict[str, Mapping[str, float]] = {}  # by namespace
        cluster.ledgers.listen(self._notice_removals)

    async def reconcile(self, namespace: str) -> float:
        aside = self._cluster.quotas.set_aside
        quotas = [each for each in self._cluster.quotas_in[namespace] if key_of(namespace, each.name) not in aside]
        if not quotas:
            self._removed.pop(namespace, None)
            self._orphans.pop(namespace, None)
            return math.inf
        corrections = decide(await self._read(namespace, quotas))
        self._orphans.pop(namespace, None)
        if corrections.orphans:
            self._orphans[namespace] = corrections.orphans
        for quota in quotas:
            if corrections.applied(quota, quota) != quota:
                edit = partial(corrections.applied, judged=quota)
                with contextlib.suppress(NotFound):
                    await self._cluster.quota_writer.change(quota.name, namespace, edit)
        return corrections.requeue_at

    async def _read(self, namespace: str, quotas: Sequence[Quota]) -> QuotaFacts:
        cluster, grants = self._cluster, self._grants(namespace)
        removed, orphans = self._removed.pop(namespace, set()), self._orphans.get(namespace, {})
        facts = QuotaFacts(
            quotas, _sizes(grants), cluster.clock(), cluster.settings.sweep_interval, removed=removed, orphans=orphans
        )
        facts = replace(facts, incomplete=namespace in cluster.ledgers.set_aside.mentioned)
        if needs_live_list(facts):
            await cluster.ledgers.relist()
            grants = self._grants(namespace)
            facts = replace(
                facts,
                grants=_sizes(grants),
                claimed=self._claimed(namespace),
                incomplete=namespace in cluster.ledgers.set_aside.mentioned,
            )
        ended, committed = set(), set()
        for grant in grants:
            lacking = [quota for quota in quotas if quota.swept and grant.id not in quota.charges]
            # An uncharged grant whose pod our cache lacks is most likely being bound. It is not worth a live read.
            if len(lacking) < len(quotas) and await self._has_ended(grant):
                ended.add(grant.id)
            elif lacking and await self._is_committed_live(grant, lacking):
                committed.add(grant.id)
        resized = [
            each.id
            for each in grants
            if any(q.charges.get(each.id, each.memory_mib) != each.memory_mib for q in quotas)
        ]
        live = await self._read_live(resized)
        amounts, undecided = _sizes(live), {grant.id for grant in live if is_undecided(grant)}
        return replace(facts, ended=ended, committed=committed, amounts=amounts, undecided=undecided)

    async def _read_live(self, grant_ids: Sequence[str]) -> list[Grant]:
        bookings = self._cluster.bookings
        for node in sorted({bookings[key].node for key in grant_ids if key in bookings}):
            await self._cluster.ledgers.read(node)
        return [bookings[key].grant for key in grant_ids if key in bookings]

    def _grants(self, namespace: str) -> list[Grant]:
        return [grant for _, grant in self._cluster.bookings_in(namespace) if not grant.reservation]

    async def _has_ended(self, grant: Grant) -> bool:
        if grant.stranded or grant.holder.kind != POD:
            return grant.stranded
        if grant.holder.uid in self._cluster.pods.set_aside.mentioned:
            return False
        pod = self._cluster.pod(grant.holder) or await self._cluster.read_pod(grant.holder)
        if pod is not None:
            return pod.finished
        # A pod that was deleted by force may still run. It stays charged for as long as its node can tell when it ends.
        booking = self._cluster.bookings.get(grant.id)
        return (
            booking is None
            or self._cluster.is_down(booking.node)
            or bool(self._cluster.ledgers.items[booking.node].closed)
        )

    def _claimed(self, namespace: str) -> set[str]:
        """Grants that live holders are committed to, which will be adopted, or that something set aside mentions."""
        cluster = self._cluster
        pods = (pod for pod in cluster.pods.values() if pod.namespace == namespace and pod.node and not pod.leaving)
        leases = (each for each in cluster.leases.values() if each.namespace == namespace and each.is_reservation)
        mentioned = {*cluster.ledgers.set_aside.mentioned, *cluster.leases.set_aside.mentioned}
        return {*(pod.grant_id for pod in pods), *(each.grant_id for each in leases if each.has_grant), *mentioned}

    async def _is_committed_live(self, grant: Grant, lacking: Sequence[Quota]) -> bool:
        """Reads a quota, the holder and the ledger, in that order, and stops as soon as the answer is no."""
        cluster, holder = self._cluster, grant.holder
        if not is_charged(grant) or not self._is_committed(grant):
            return False
        for quota in lacking:  # most often our cache has only missed the charge
            if cluster.quotas.get(quota.name, quota.namespace) is not quota:
                return False
            if await cluster.quotas.read(quota.name, quota.namespace) is not quota:
                return False
        await (cluster.read_pod(holder) if holder.kind == POD else cluster.read_lease(holder))
        if booking := cluster.bookings.get(grant.id):
            await cluster.ledgers.read(booking.node)
        booking = cluster.bookings.get(grant.id)
        return booking is not None and is_charged(booking.grant) and self._is_committed(grant)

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


def _sizes(grants: Sequence[Grant]) -> dict[str, int]:
    return {grant.id: grant.memory_mib for grant in grants}
