"""The status of a lease that holds a grant, and whether it must end. The same for a pod's lease and a reservation."""

import math
from dataclasses import dataclass

from gpulease.model import lease_status
from gpulease.model.lease import Lease
from gpulease.model.ledger import POD, Grant, Ledger, Nomination
from gpulease.model.names import Json
from gpulease.model.reasons import Reason
from gpulease.model.times import format_time, optional_time
from gpulease.rules.booking import fits_now
from gpulease.rules.expiry import warning_time
from gpulease_operator import causes
from gpulease_operator.causes import Cause, Facts
from gpulease_operator.cluster import OperatorCluster


@dataclass(frozen=True)
class Assessment:
    status: Json  # as it is without any cause
    grant: Grant | None
    cause: Cause | None
    preemptor: Nomination | None
    requeue_at: float


def assess(cluster: OperatorCluster, lease: Lease, node: str, grant_id: str) -> Assessment:
    now, ledger = cluster.clock(), cluster.ledgers.get(node)
    grant = ledger.grant(grant_id) if ledger else None
    if grant and grant.holder != lease.holder:
        grant = None
    status = lease_status.granted_status(lease, grant, node, now) if grant else _without_grant(lease, node, now)
    deadline = optional_time(status.get("expiresAt"))
    preemptor = _preemptor(cluster, ledger, grant.reservation or grant.id) if ledger and grant else None
    revoked_at = lease.time("revokedAt") or now
    facts = Facts(
        lease.holder, node, cluster.nodes.get(node), ledger, grant, deadline, preemptor, revoked_at, cluster.settings
    )
    # A replica whose clock is behind must not reprieve what another has revoked on time.
    cause, requeue_at = causes.judge(facts, max(now, revoked_at))

    ttl = lease.request.ttl if lease.request else None
    warn_at = warning_time(deadline, ttl, cluster.settings.expiry_warning) if deadline and ttl else math.inf
    warning = f"It expires at {format_time(deadline)} unless it is renewed." if deadline and now >= warn_at else ""
    status = lease_status.with_warning(lease, status, lease_status.EXPIRING, warning, now)
    if grant:
        status = lease_status.with_warning(lease, status, lease_status.OVER_BUDGET, causes.overuse(grant), now)
    return Assessment(status, grant, cause, preemptor, min(requeue_at, warn_at if warn_at > now else math.inf))


async def confirm(cluster: OperatorCluster, node: str, assessed: Assessment) -> None:
    """Before anybody is evicted or reprieved, the caches are brought up to live reads of what the verdict rests on."""
    await cluster.nodes.read(node)
    ledger = await cluster.ledgers.read(node)
    if ledger and assessed.grant:
        for nomination in ledger.nominations:
            if (assessed.grant.reservation or assessed.grant.id) in nomination.victims:
                await cluster.read_lease(nomination.holder)
                if nomination.holder.kind == POD:
                    await cluster.read_pod(nomination.holder)


async def mirror_deadline(cluster: OperatorCluster, lease: Lease, node: str, grant: Grant | None) -> None:
    """A renewal is copied to the ledger, where it outlives the lease and is there for all to see."""
    deadline = lease.deadline
    if grant is None or deadline is None or lease.grant_id != grant.id or deadline <= (grant.expires_at or 0) + 0.01:
        return

    def extend(ledger: Ledger) -> Ledger:
        live = ledger.grant(grant.id)
        return ledger.changed(grant.id, expires_at=max(deadline, live.expires_at or 0)) if live else ledger

    await cluster.ledger_writer.change(node, None, extend)


async def strand(cluster: OperatorCluster, node: str, grant: Grant) -> None:
    """Its holder was told to stop and its node cannot answer. The memory stays booked, and the quota comes back."""
    await cluster.ledger_writer.change(node, None, lambda ledger: ledger.changed(grant.id, stranded=True))


def _without_grant(lease: Lease, node: str, now: float) -> Json:
    """Its ledger is being rebuilt, or our view of it lags. What was known stays."""
    if not lease.grant_id:
        return lease_status.pending_status(lease, Reason.SCHEDULING, f"Waiting for the ledger of {node}.", now)
    return {**lease.status, "expiresAt": format_time(lease.deadline)} if lease.deadline else lease.status


def _preemptor(cluster: OperatorCluster, ledger: Ledger, grant_id: str) -> Nomination | None:
    """Only the one nomination that its request's lease names may evict, and only while it is needed."""
    for nomination in ledger.nominations:
        if grant_id in nomination.victims and not cluster.bookings_of(nomination.holder):
            ask, lease = cluster.waiting_ask(nomination.holder), cluster.lease(nomination.holder)
            pinned = lease is not None and lease.status.get("nomination", {}).get("id") == nomination.id
            if ask and pinned and not fits_now(ask, ledger):
                return nomination
    return None
