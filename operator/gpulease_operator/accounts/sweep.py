"""Makes the charges of each account match its live grants. `corrections` has the rule."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from gpulease.model.account import Account, AccountKey, Charge, Cost
from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger
from gpulease.model.shares import POD
from gpulease.model.store import key_of
from gpulease.rules.accounts import is_charged
from gpulease.rules.amending import is_undecided
from gpulease_operator.accounts.corrections import AccountFacts, decide_corrections, needs_live_list
from gpulease_operator.cluster import OperatorCluster


class AccountSweep:
    """Reconciles one quota or one team: read, decide, apply."""

    def __init__(self, cluster: OperatorCluster) -> None:
        self._cluster = cluster
        self._removed: dict[AccountKey, set[str]] = {}  # the ids of grants that we saw go
        self._orphans: dict[AccountKey, Mapping[str, float]] = {}
        cluster.ledgers.listen(self._notice_removals)

    async def reconcile(self, key: AccountKey) -> float:
        if (account := self._account(key)) is None:
            self._removed.pop(key, None)
            self._orphans.pop(key, None)
            return math.inf
        corrections = decide_corrections(await self._read(account))
        self._orphans.pop(key, None)
        if corrections.orphans:
            self._orphans[key] = corrections.orphans
        if corrections.applied(account, account) != account:
            await self._cluster.change_account(account, partial(corrections.applied, judged=account))
        return corrections.requeue_at

    def _account(self, key: AccountKey) -> Account | None:
        cache = self._cluster.cache_of(key)
        account: Account | None = cache.get(key.name, key.namespace)
        return account if account and account.has_limit and key_of(*key) not in cache.set_aside else None

    async def _read(self, account: Account) -> AccountFacts:
        cluster, namespaces = self._cluster, self._cluster.namespaces_of(account)

        def amounts(grants: Sequence[Grant]) -> dict[str, Charge]:
            ledgers = ((grant, cluster.ledgers.items[cluster.bookings[grant.id].node]) for grant in grants)
            return {grant.id: account.charge_for(Cost.of(ledger, grant.devices)) for grant, ledger in ledgers}

        def is_incomplete() -> bool:
            return any(namespace in cluster.ledgers.set_aside.mentioned for namespace in namespaces)

        grants = self._grants(namespaces)
        facts = AccountFacts(
            account,
            amounts(grants),
            cluster.clock(),
            cluster.settings.sweep_interval,
            removed=self._removed.pop(account.key, set()),
            orphans=self._orphans.get(account.key, {}),
            incomplete=is_incomplete(),
        )
        if needs_live_list(facts):
            await cluster.ledgers.relist()
            grants = self._grants(namespaces)
            facts = replace(
                facts, grants=amounts(grants), claimed=self._claimed(namespaces), incomplete=is_incomplete()
            )

        ended, committed = set(), set()
        for grant in grants:
            # An uncharged grant whose pod our cache lacks is most likely being bound. It is not worth a live read.
            is_uncharged = account.swept and grant.id not in account.charges
            if not is_uncharged and await self._has_ended(grant):
                ended.add(grant.id)
            elif is_uncharged and await self._is_committed_live(grant, account):
                committed.add(grant.id)

        live = await self._read_live([key for key, due in facts.grants.items() if account.charges.get(key, due) != due])
        undecided = {grant.id for grant in live if is_undecided(grant)}
        return replace(facts, ended=ended, committed=committed, amounts=amounts(live), undecided=undecided)

    async def _read_live(self, grant_ids: Sequence[str]) -> list[Grant]:
        bookings = self._cluster.bookings
        for node in sorted({bookings[key].node for key in grant_ids if key in bookings}):
            await self._cluster.ledgers.read(node)
        return [bookings[key].grant for key in grant_ids if key in bookings]

    def _grants(self, namespaces: Collection[str]) -> list[Grant]:
        return [
            grant
            for namespace in namespaces
            for _, grant in self._cluster.bookings_in(namespace)
            if not grant.reservation
        ]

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
        leases = (lease for lease in cluster.leases.values() if lease.namespace in namespaces and lease.is_reservation)
        mentioned = {*cluster.ledgers.set_aside.mentioned, *cluster.leases.mentioned_by_set_aside}
        return {*(pod.grant_id for pod in pods), *(key for lease in leases for key in lease.grant_ids), *mentioned}

    async def _is_committed_live(self, grant: Grant, account: Account) -> bool:
        """Reads the account, the holder and the ledger, in that order, and stops as soon as the answer is no."""
        cluster, holder = self._cluster, grant.holder
        if not is_charged(grant) or not self._is_committed(grant):
            return False
        # Most often our cache has only missed the charge.
        if (
            self._account(account.key) is not account
            or await cluster.cache_of(account.key).read(account.name, account.namespace or None) is not account
        ):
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
        for grant in old.outer_grants if old and new and old.uid == new.uid else ():
            if grant.id not in self._cluster.bookings:
                for account in self._cluster.accounts_of(grant.holder.namespace):
                    self._removed.setdefault(account.key, set()).add(grant.id)
