"""Taking a grant back that was never committed: rollback after a failure, and settle where the outcome is unknown."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto

from gpulease import metrics
from gpulease.decision_log import log_decision
from gpulease.kube.cluster import Cluster
from gpulease.kube.errors import ApiError, Conflict, NotFound
from gpulease.model.account import Account
from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger
from gpulease.model.reasons import Refused
from gpulease.model.shares import POD, Holder
from gpulease.protocol.holders import HolderState

log = logging.getLogger(__name__)

_FENCE_TRIES = 2


class Settled(Enum):
    """What a live read of the holder has made of a grant."""

    COMMITTED = auto()
    REMOVED = auto()  # or closed, if it is a reservation with pods inside
    LEFT_TO_NODE = auto()


async def roll_back(
    cluster: Cluster,
    grant_ids: Mapping[str, Sequence[str]],
    holder: Holder,
    charged: Iterable[Account],
    cause: Refused | ApiError,
) -> None:
    """Removes grants and their charges.

    Their commit must never have been sent, or must have been refused. What fails is left to the sweeps.
    """
    metrics.ROLLBACKS.inc()
    reason = cause.reason if isinstance(cause, Refused) else type(cause).__name__
    for node, ids in grant_ids.items():
        log_decision("rollback", holder, node, reason, id=",".join(ids), message=str(cause))
    await _refund(cluster, {grant_id for ids in grant_ids.values() for grant_id in ids}, charged)

    async def remove(node: str, grant_id: str) -> None:
        try:
            await _remove(cluster, node, grant_id, orphan=True)
        except ApiError as error:
            log.warning("grant %s stays on %s until it is settled: %s", grant_id, node, error)

    await asyncio.gather(*(remove(node, grant_id) for node, ids in grant_ids.items() for grant_id in ids))


async def settle(cluster: Cluster, node: str, grant: Grant, holder: HolderState, has_heir: bool = False) -> Settled:
    """Decide from a live read. An ApiError means that nothing is known, and the grant stays.

    `has_heir` says that a new reservation waits under the name of this one's lease.
    """
    live = await fenced(holder, lambda seen: seen.committed_to is None)
    if live is None and grant.holder.kind == POD:
        return Settled.LEFT_TO_NODE
    if live is not None and live.holds(grant.id):
        return Settled.COMMITTED
    if await _remove(cluster, node, grant.id, orphan=has_heir or live is not None):
        metrics.SETTLED.inc()
        log_decision("settle", grant.holder, node, "NotCommitted" if live else "HolderEnded", id=grant.id)
        accounts = cluster.accounts_of(grant.holder.namespace)
        await _refund(cluster, {grant.id}, (account for account in accounts if grant.id in account.charges))
    return Settled.REMOVED


async def fenced(holder: HolderState, may_commit: Callable[[HolderState], bool]) -> HolderState | None:
    """A live read of the holder, after which no attempt that is under way can commit."""
    for _ in range(_FENCE_TRIES):
        if (live := await holder.read_again()) is None or not may_commit(live):
            return live
        with contextlib.suppress(Conflict, NotFound):
            await live.fence()
            return live
    # Its owner may be changing it without end, and must not keep the room by that.
    return await holder.fence_any_version()


async def _remove(cluster: Cluster, node: str, grant_id: str, *, orphan: bool) -> bool:
    """Returns whether the grant is gone. A reservation with pods inside is closed, or orphaned, instead."""

    def remove(ledger: Ledger) -> Ledger:
        return ledger.orphaning(grant_id, round(cluster.clock(), 3)) if orphan else ledger.without(grant_id)

    try:
        ledger = await cluster.ledger_writer.change(node, None, remove)
    except NotFound:
        return True
    return ledger.grant(grant_id) is None


async def _refund(cluster: Cluster, grant_ids: set[str], accounts: Iterable[Account]) -> None:
    for account in accounts:
        try:
            await cluster.change_account(account, lambda live: live.refunded(grant_ids))
        except ApiError as error:
            log.warning("charge %s stays in %s until a sweep: %s", ",".join(sorted(grant_ids)), account.name, error)
