"""Applies the actions that change a committed grant, or that remove one which never was committed."""

from collections.abc import Callable

from gpulease.decision_log import log_decision
from gpulease.model.lease import Lease
from gpulease.model.ledger import Ledger
from gpulease.model.shares import POD
from gpulease.protocol.holders import PodState, ReservationState
from gpulease.protocol.undo import settle
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.eviction.causes import ledger_shows
from gpulease_operator.executor import Executor
from gpulease_operator.leases.actions import Close, Extend, Reopen, Settle, Strand


class GrantEditor:
    """Each edit is made on the live ledger, and changes nothing there if it has been overtaken."""

    def __init__(self, cluster: OperatorCluster, executor: Executor) -> None:
        self._cluster = cluster
        executor.on(Settle, self._settle)
        executor.on(Strand, self._strand)
        executor.on(Extend, self._extend)
        executor.on(Close, self._close)
        executor.on(Reopen, self._reopen)

    async def _settle(self, lease: Lease, action: Settle) -> None:
        cluster, holder = self._cluster, action.grant.holder
        if holder.kind != POD:
            await settle(cluster, action.node, action.grant, ReservationState(cluster.leases, lease), action.has_heir)
        elif pod := cluster.pod(holder):
            await settle(cluster, action.node, action.grant, PodState(cluster, pod))

    async def _strand(self, lease: Lease, action: Strand) -> None:
        await self._edit(action.node, lambda ledger: ledger.changed(action.grant.id, stranded=True))

    async def _extend(self, lease: Lease, action: Extend) -> None:
        """Writes the deadline only if the lease is still as it was judged, or an old one could replace a renewal's."""

        def extend(ledger: Ledger) -> Ledger:
            live = ledger.grant(action.grant.id)
            unchanged = live is not None and live.expires_at == action.grant.expires_at
            return ledger.changed(action.grant.id, expires_at=action.expires_at) if unchanged else ledger

        if await self._cluster.is_current(lease):
            await self._edit(action.node, extend)

    async def _close(self, lease: Lease, action: Close) -> None:
        def close(ledger: Ledger) -> Ledger:
            if action.if_empty:
                return ledger if ledger.inside(action.grant.id) else ledger.without(action.grant.id)
            # Another replica may be reprieving it, which it does only once the cause is gone from the ledger.
            if not action.grant.gang and not ledger_shows(action.reason, ledger, action.grant):
                return ledger
            return ledger.changed(action.grant.id, closing=action.reason.value).without(
                action.grant.id, action.reason.value
            )

        left = (await self._edit(action.node, close)).grant(action.grant.id)
        if not action.grant.closing and (left is None or left.closing):
            log_decision("close", action.grant.holder, action.node, action.reason, id=action.grant.id)

    async def _reopen(self, lease: Lease, action: Reopen) -> None:
        """Reopens the grant only if the lease is still Active, which no conditional write may have shown yet."""
        if await self._cluster.is_current(lease):
            await self._edit(action.node, lambda ledger: ledger.changed(action.grant.id, closing="", stranded=False))

    async def _edit(self, node: str, edit: Callable[[Ledger], Ledger]) -> Ledger:
        return await self._cluster.ledger_writer.change(node, None, edit)
