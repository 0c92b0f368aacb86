"""One attempt to resize a grant: book, charge, commit to the holder, and only then let the limit follow.

As with a grant, the caller reads the holder first, and the commit is conditional on that version. Nothing here lowers
a charge; the quota sweep does, once the ledger books less.
"""

from gpulease import metrics
from gpulease.decision_log import log_decision
from gpulease.kube.cluster import Cluster
from gpulease.kube.errors import ApiError, Conflict, Unavailable
from gpulease.model.account import UNLIMITED, Cost
from gpulease.model.ask import Ask
from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger
from gpulease.model.reasons import Refused
from gpulease.model.shares import Sizes
from gpulease.protocol import ids
from gpulease.protocol.holders import HolderState
from gpulease.protocol.undo import fenced
from gpulease.rules import amending


async def amend(cluster: Cluster, holder: HolderState, node: str, seen: Grant, target: Sizes) -> None:
    """Raises Refused or an ApiError. An amendment that this leaves undecided is settled later."""
    amendment_id, now = ids.new_id(), round(cluster.clock(), 3)
    growth = amending.growth_ask(cluster.ledgers.items[node], seen, target, now)
    left = cluster.headroom(growth) if growth else UNLIMITED

    def begin(live: Ledger) -> Ledger:
        rights = cluster.rights.against(growth, live) if growth else ()
        return amending.begun(live, seen, target, amendment_id, now, left, rights)

    ledger = await cluster.ledger_writer.change(node, None, begin)
    grant = ledger.grant(seen.id)
    if grant is None or grant.amendment is None or grant.amendment.id != amendment_id:
        raise Conflict(409, f"grant {seen.id} has changed, or is being resized by another")
    try:
        if growth:
            await _charge(cluster, growth, grant, ledger, amendment_id)
    except (Refused, ApiError) as error:
        await _decide(cluster, node, grant, amendment_id, error)
        raise
    try:
        await holder.amend(amending.as_committed(grant), amendment_id, ledger)
    except Unavailable:
        await settle_amendment(cluster, node, grant, holder)
    except ApiError as error:
        await _decide(cluster, node, grant, amendment_id, error)
        raise
    else:
        await _decide(cluster, node, grant, amendment_id, None)


async def settle_amendment(cluster: Cluster, node: str, grant: Grant, holder: HolderState) -> None:
    """Decides an amendment from a live read of its holder. An ApiError means that nothing is known."""
    amendment_id = grant.amendment.id if grant.amendment else ""
    live = await fenced(holder, lambda seen: seen.committed_to == grant.id and seen.amended_to != amendment_id)
    committed = live is not None and live.amended_to == amendment_id
    await _decide(cluster, node, grant, amendment_id, None if committed else Conflict(409, "it was not committed"))


async def _charge(cluster: Cluster, growth: Ask, grant: Grant, ledger: Ledger, amendment_id: str) -> None:
    for account in cluster.accounts(growth):
        await cluster.change_account(
            account, lambda live: live.charged_for_growth(grant.id, Cost.of(ledger, grant.devices), amendment_id)
        )


async def _decide(cluster: Cluster, node: str, grant: Grant, amendment_id: str, failure: Exception | None) -> None:
    await cluster.ledger_writer.change(
        node, None, lambda live: amending.decided(live, grant.id, amendment_id, committed=failure is None)
    )
    sizes = ",".join(f"{mib}Mi" for mib in grant.amendment.target) if grant.amendment else ""
    if failure:
        metrics.ROLLBACKS.inc()
        log_decision("rollback", grant.holder, node, "NotResized", id=amendment_id, to=sizes, message=str(failure))
    else:
        log_decision("resize", grant.holder, node, "Waking" if grant.vacated else "Resized", id=amendment_id, to=sizes)
