"""The sweeps that make the charges of quotas and of teams match their live grants. `decide.quota` has the rule."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from gpulease.kube.cache import key_of
from gpulease.model.ledger import POD, Grant, Ledger
from gpulease.model.quota import Quota
from gpulease.rules.amending import is_undecided
from gpulease.rules.quota import Account, Amount, amount_of, is_charged
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.decide.quota import QuotaFacts, decide, needs_live_list


class Sweep(ABC):
    """Reconciles the accounts of one scope, a namespace or a team: read, decide, apply."""

    def __init__(self, cluster: OperatorCluster) -> None:
        self._cluster = cluster
        self._removed: dict[str, set[str]] = {}  # ids of grants that we saw go, by scope
        self._orphans: dict[str, Mapping[str, float]] = {}  # by scope
        cluster.ledgers.listen(self._notice_removals)

    @abstractmethod
    def _scope_of(self, namespace: str) -> str:
        """Empty if the namespace has no account of this kind."""

    @abstractmethod
    def _accounts(self, scope: str) -> Sequence[Account]: ...

    @abstractmethod
    def _namespaces(self, scope: str) -> Collection[str]: ...

    @abstractmethod
    async def _is_current(self, account: Account) -> bool:
        """By a live read."""

    async def reconcile(self, scope: str) -> float:
        if not (accounts := self._accounts(scope)):
            self._removed.pop(scope, None)
            self._orphans.pop(scope, None)
            return math.inf
        corrections = decide(await self._read(scope, accounts))
        self._orphans.pop(scope, None)
        if corrections.orphans:
            self._orphans[scope] = corrections.orphans
        for account in accounts:
            if corrections.applied(account, account) != account:
                await self._cluster.change_account(account, partial(corrections.applied, judged=account))
        return corrections.requeue_at

    async def _read(self, scope: str, quotas: Sequence[Account]) -> QuotaFacts:
        cluster, namespaces = self._cluster, self._namespaces(scope)

        def amounts(grants: Sequence[Grant]) -> dict[str, Amount]:
            nodes = ((grant, cluster.bookings[grant.id].node) for grant in grants)
            return {grant.id: amount_of(grant, cluster.ledgers.items[node], quotas[0]) for grant, node in nodes}

        def is_incomplete() -> bool:
            return any(namespace in cluster.ledgers.set_aside.mentioned for namespace in namespaces)

        grants, removed, orphans = (
            self._grants(namespaces),
            self._removed.pop(scope, set()),
            self._orphans.get(scope, {}),
        )
        facts = QuotaFacts(quotas, amounts(grants), cluster.clock(), cluster.settings.sweep_interval)
        facts = replace(facts, removed=removed, orphans=orphans, incomplete=is_incomplete())
        if needs_live_list(facts):
            await cluster.ledgers.relist()
            grants = self._grants(namespaces)
            facts = replace(
                facts, grants=amounts(grants), claimed=self._claimed(namespaces), incomplete=is_incomplete()
            )

        ended, committed = set(), set()
        for grant in grants:
            lacking = [quota for quota in quotas if quota.swept and grant.id not in quota.charges]
            # An uncharged grant whose pod our cache lacks is most likely being bound. It is not worth a live read.
            if len(lacking) < len(quotas) and await self._has_ended(grant):
                ended.add(grant.id)
            elif lacking and await self._is_committed_live(grant, lacking):
                committed.add(grant.id)
        resized = [key for key, due in facts.grants.items() if any(q.charges.get(key, due) != due for q in quotas)]
        live = await self._read_live(resized)
        undecided = {grant.id for grant in live if is_undecided(grant)}
        return replace(facts, ended=ended, committed=committed, amounts=amounts(live), undecided=undecided)

    async def _read_live(self, grant_ids: Sequence[str]) -> list[Grant]:
        bookings = self._cluster.bookings
        for node in sorted({bookings[key].node for key in grant_ids if key in bookings}):
            await self._cluster.ledgers.read(node)
        return [bookings[key].grant for key in grant_ids if key in bookings]

    def _grants(self, namespaces: Collection[str]) -> list[Grant]:
        return [grant for each in namespaces for _, grant in self._cluster.bookings_in(each) if not grant.reservation]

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

    def _claimed(self, namespaces: Collection[str]) -> set[str]:
        """Grants that live holders are committed to, which will be adopted, or that something set aside mentions."""
        cluster = self._cluster
        pods = (pod for pod in cluster.pods.values() if pod.namespace in namespaces and pod.node and not pod.leaving)
        leases = (each for each in cluster.leases.values() if each.namespace in namespaces and each.is_reservation)
        mentioned = {*cluster.ledgers.set_aside.mentioned, *cluster.leases.set_aside.mentioned}
        return {*(pod.grant_id for pod in pods), *(key for each in leases for key in each.grant_ids), *mentioned}

    async def _is_committed_live(self, grant: Grant, lacking: Sequence[Account]) -> bool:
        """Reads a quota, the holder and the ledger, in that order, and stops as soon as the answer is no."""
        cluster, holder = self._cluster, grant.holder
        if not is_charged(grant) or not self._is_committed(grant):
            return False
        for quota in lacking:  # most often our cache has only missed the charge
            if not await self._is_current(quota):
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
                if grant.id not in self._cluster.bookings and (scope := self._scope_of(grant.holder.namespace)):
                    self._removed.setdefault(scope, set()).add(grant.id)


class QuotaSweep(Sweep):
    """Its scopes are namespaces."""

    def _scope_of(self, namespace: str) -> str:
        return namespace if namespace in self._cluster.quotas_in.groups else ""

    def _accounts(self, scope: str) -> Sequence[Account]:
        aside = self._cluster.quotas.set_aside
        return [each for each in self._cluster.quotas_in[scope] if key_of(scope, each.name) not in aside]

    def _namespaces(self, scope: str) -> Collection[str]:
        return [scope]

    async def _is_current(self, account: Account) -> bool:
        assert isinstance(account, Quota)
        quotas, key = self._cluster.quotas, (account.name, account.namespace)
        return quotas.get(*key) is account and await quotas.read(*key) is account


class TeamSweep(Sweep):
    """Its scopes are the teams that have a limit."""

    def _scope_of(self, namespace: str) -> str:
        team = self._cluster.standings.team_of(namespace)
        return team.name if team and team.has_limit else ""

    def _accounts(self, scope: str) -> Sequence[Account]:
        team = self._cluster.teams.get(scope)
        return [team] if team and team.has_limit and scope not in self._cluster.teams.set_aside else []

    def _namespaces(self, scope: str) -> Collection[str]:
        return self._cluster.standings.members(self._cluster.teams.items[scope])

    async def _is_current(self, account: Account) -> bool:
        teams = self._cluster.teams
        return teams.get(account.name) is account and await teams.read(account.name) is account
