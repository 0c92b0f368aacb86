"""One attempt to grant: book the cards, charge the accounts, and commit to the holder.

The caller reads the holder first, before any write. Every write to the holder is conditional on that version or on
this attempt's own write, so an attempt that was fenced off can never commit, however late it comes.
"""

import contextlib
from collections.abc import Callable

from gpulease import metrics
from gpulease.decision_log import log_decision
from gpulease.kube.cluster import Cluster
from gpulease.kube.errors import ApiError, Conflict, NotFound, Unavailable
from gpulease.model.ask import Ask
from gpulease.model.ledger import Grant, Ledger, Shares
from gpulease.model.reasons import Reason, Refused
from gpulease.protocol import ids, undo
from gpulease.protocol.holders import HolderState
from gpulease.rules.booking import book
from gpulease.rules.quota import Account, amount_of, charge


class HolderChanged(Conflict):
    """The attempt was rolled back because its holder has changed since it was read. A new one may follow at once."""


async def attempt(
    cluster: Cluster,
    holder: HolderState,
    ask: Ask,
    node: str,
    prefer: Shares = (),
    on_charged: Callable[[], None] = lambda: None,
) -> Grant:
    """Returns the committed grant, or raises Refused or an ApiError."""
    grant, ledger = await _book(cluster, ask, node, prefer)
    charged: list[Account] = []
    try:
        await _charge(cluster, ask, grant, ledger, charged)
        on_charged()
        prepared = await _prepare(holder, grant, ledger)
    except (Refused, ApiError) as error:
        await undo.roll_back(cluster, node, grant.id, ask.holder, charged, error)
        raise
    try:
        await prepared.commit(grant, node)
    except Unavailable:
        if await undo.settle(cluster, node, grant, prepared) is not undo.Settled.COMMITTED:
            raise
    except ApiError as refusal:
        await _after_refusal(cluster, node, grant, prepared, charged, refusal)
    devices = ",".join(f"{share.uuid}:{share.memory_mib}Mi" for share in grant.devices)
    log_decision("grant", ask.holder, node, Reason.GRANTED, id=grant.id, devices=devices, inside=grant.reservation)
    metrics.GRANTS.labels(ask.holder.kind).inc()
    metrics.WAIT_SECONDS.observe(max(cluster.clock() - ask.created_at, 0))
    return grant


async def _book(cluster: Cluster, ask: Ask, node: str, prefer: Shares) -> tuple[Grant, Ledger]:
    if not cluster.usable(node):
        raise Refused(Reason.GPUS_UNAVAILABLE)
    grant_id, now = ids.new_id(), round(cluster.clock(), 3)
    # Looking at the accounts first keeps a request that they refuse out of the ledger altogether.
    left = cluster.headroom(ask)
    try:
        ledger = await cluster.ledger_writer.change(
            node,
            None,
            lambda live: book(live, cluster.standings.ranked_on(ask, live, now), grant_id, now, left, prefer),
        )
    except NotFound:
        raise Refused(Reason.NO_GPUS) from None
    except Unavailable as error:
        await undo.roll_back(cluster, node, grant_id, ask.holder, (), error)
        raise
    grant = ledger.grant(grant_id)
    if grant is None:
        raise Conflict(409, f"the ledger of {node} lost the grant as it was written")
    return grant, ledger


async def _charge(cluster: Cluster, ask: Ask, grant: Grant, ledger: Ledger, charged: list[Account]) -> None:
    def edit(live: Account) -> Account:
        return charge(live.refunded({ask.replaces}), grant.id, amount_of(grant, ledger, live))

    for account in cluster.accounts(ask):
        charged.append(account)  # before the write, whose reply may be lost
        await cluster.change_account(account, edit)


async def _prepare(holder: HolderState, grant: Grant, ledger: Ledger) -> HolderState:
    try:
        return await holder.prepare(grant, ledger)
    except Conflict as error:
        raise HolderChanged(error.status, error.message) from error


async def _after_refusal(
    cluster: Cluster, node: str, grant: Grant, holder: HolderState, charged: list[Account], refusal: ApiError
) -> None:
    """Returns only if the holder turns out to be committed under this id after all."""
    if not isinstance(refusal, Conflict):
        await undo.roll_back(cluster, node, grant.id, grant.holder, charged, refusal)
        await _wipe(holder, grant)
        raise refusal
    live = await holder.read_again()
    if live is None:
        await undo.settle(cluster, node, grant, holder)
        raise refusal
    if live.committed_to != grant.id:
        await undo.roll_back(cluster, node, grant.id, grant.holder, charged, refusal)
        await _wipe(live, grant)
        raise HolderChanged(refusal.status, refusal.message) from refusal


async def _wipe(holder: HolderState, grant: Grant) -> None:
    """A waiting pod should not show a grant that it does not have. Another attempt's annotations are left alone."""
    if holder.committed_to is None and holder.names(grant.id):
        with contextlib.suppress(ApiError):
            await holder.fence()
