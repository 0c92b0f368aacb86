"""The status of a lease that has a grant, and whether it must end. The same for a pod's lease and a reservation."""

import math

from msgspec import Struct
from msgspec.structs import replace

from gpulease.model import lease_status
from gpulease.model.account import UNLIMITED, Headroom
from gpulease.model.ask import Right
from gpulease.model.grant import Grant, ParkState
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import LeaseStatus
from gpulease.model.ledger import Ledger
from gpulease.model.node import Node
from gpulease.model.reasons import Reason
from gpulease.model.times import format_time
from gpulease.planner.moves import Kept
from gpulease.rules.expiry import warning_time
from gpulease.rules.features import may_yield
from gpulease.rules.overuse import Offence
from gpulease.settings import Settings
from gpulease_operator.eviction import causes
from gpulease_operator.eviction.causes import Cause, CauseFacts, Preemptor
from gpulease_operator.leases.actions import Extend
from gpulease_operator.resizing.resize import plan_resize, with_resizing

# A ledger stores times to the millisecond.
_ROUNDING = 0.01


class GrantFacts(Struct, frozen=True):
    """What the cluster says of the grant that a holder is committed to. None is what does not exist."""

    node_name: str
    node: Node | None
    ledger: Ledger | None
    grant: Grant | None
    preemptor: Preemptor | None = None  # the one that may evict this grant, or the reservation that it is inside
    abandoned: bool = False  # its node is down, and all of its pods have been told to stop

    headroom: Headroom = UNLIMITED  # for a growth that its lease asks for, or for waking

    team: str = ""  # the GPUTeam of its namespace
    borrowed: bool = False
    tolerated_outage: float = 0.0  # in seconds, by the tolerations of the pods under it
    offence: Offence | None = None  # its pod's excess is in somebody's way
    rights: tuple[Right, ...] = ()  # the rights of return that bind its growth
    move: Kept | None = None  # that calls for its eviction now


class Assessment(Struct, frozen=True):
    """A granted lease as it stands."""

    status: LeaseStatus  # as it would be without a cause to end
    cause: Cause | None
    requeue_at: float
    node_is_lost: bool


def assess(lease: Lease, facts: GrantFacts, settings: Settings, now: float, since: float | None = None) -> Assessment:
    """`since` is when its pod says that it was revoked. A user can delete the lease, but cannot change that."""
    grant, node = facts.grant, facts.node_name
    status = lease_status.granted_status(lease, grant, node, now) if grant else _without_grant(lease, node, now)
    deadline, revoked_at = status.expires_at, since or lease.status.revoked_at or now
    about = CauseFacts(
        lease.holder,
        node,
        facts.node,
        facts.ledger,
        grant,
        deadline,
        facts.preemptor,
        revoked_at,
        settings,
        facts.tolerated_outage,
        facts.offence,
        facts.move,
        lease_deleted=lease.is_reservation and lease.deleting,
        shut_out=_is_shut_out(lease, facts),
    )
    # A replica whose clock is behind must not reprieve what another has revoked on time.
    cause, requeue_at = causes.judge(about, max(now, revoked_at))
    node_is_lost = any(loss.due_at <= now for loss in causes.node_lost(about))

    ttl = lease.request.ttl if lease.request else None
    warn_at = warning_time(deadline, ttl, settings.expiry_warning) if deadline and ttl else math.inf
    warning = f"It expires at {format_time(deadline)} unless it is renewed." if deadline and now >= warn_at else ""
    status = lease_status.with_warning(lease, status, lease_status.EXPIRING, warning, now)
    if grant and facts.ledger:
        status = replace(status, team=facts.team, borrowed=facts.borrowed)
        status = lease_status.with_warning(lease, status, lease_status.OVER_BUDGET, causes.overuse(grant), now)
        status = lease_status.with_warning(lease, status, lease_status.CAP_BYPASSED, causes.bypass(grant), now)
        status = lease_status.with_warning(lease, status, lease_status.UNCAPPED, _uncapped(facts.ledger, grant), now)
        refusal = (
            f"Its last growth was refused: {grant.elastic.refusal}" if grant.elastic and grant.elastic.refusal else ""
        )
        status = lease_status.with_warning(lease, status, lease_status.GROWTH_REFUSED, refusal, now)
        status = lease_status.with_idleness(lease, status, grant.quiet_since)
    if grant and facts.ledger and (grant.park_state is ParkState.AWAKE or grant.is_off_card):
        status = with_resizing(
            lease, status, plan_resize(lease, facts.ledger, grant, facts.headroom, facts.rights), grant, now
        )
    return Assessment(status, cause, min(requeue_at, warn_at if warn_at > now else math.inf), node_is_lost)


def extension(status: LeaseStatus, facts: GrantFacts) -> tuple[Extend, ...]:
    """One action if the lease has been renewed, or its ttl changed, since the ledger was told. Else none."""
    deadline, grant = status.expires_at, facts.grant
    if grant is None or math.isclose(deadline or 0, grant.expires_at or 0, rel_tol=0, abs_tol=_ROUNDING):
        return ()
    return (Extend(facts.node_name, grant, deadline),)


def _uncapped(ledger: Ledger, grant: Grant) -> str:
    if not grant.uncapped:
        return ""
    message = f"It runs without the cap, because {grant.uncapped}."
    if may_yield(ledger, grant):
        message += " Only the cap's library sees all GPU work, so it does not yield while it may have a GPU process."
    return message


def _is_shut_out(lease: Lease, facts: GrantFacts) -> bool:
    if not lease.is_reservation or facts.node is None or facts.ledger is None or facts.grant is None:
        return False
    return facts.node.is_cordoned_for(lease.demands.tolerations) and not facts.ledger.inside(facts.grant.id)


def _without_grant(lease: Lease, node: str, now: float) -> LeaseStatus:
    """Its ledger is being rebuilt, or our cache of it lags. What was known stays."""
    if not lease.grant_id:
        return lease_status.pending_status(lease, Reason.SCHEDULING, f"Waiting for the ledger of {node}.", now)
    return replace(lease.status, expires_at=lease.deadline)
