"""Who needs the room that a holder has: the request that may displace it, or that its excess keeps out."""

import contextlib

from msgspec.structs import replace

from gpulease.kube.errors import SetAside
from gpulease.model.account import UNLIMITED, Headroom
from gpulease.model.ask import Ask, Right
from gpulease.model.grant import Grant, ParkState
from gpulease.model.lease import Lease
from gpulease.model.ledger import Ledger
from gpulease.model.nomination import Nomination, NominationReason
from gpulease.model.shares import POD
from gpulease.planner.nominations import as_nominee, is_still_offered, nominee_fits
from gpulease.rules.amending import growth_ask, wanted_sizes
from gpulease.rules.asks import wake_ask
from gpulease.rules.overuse import Offence, offences
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.eviction.causes import Preemptor


def preemptor_of(cluster: OperatorCluster, ledger: Ledger, grant: Grant) -> Preemptor | None:
    for nomination in ledger.nominations:
        if grant.id in nomination.victims and (ask := _nominee_in_need(cluster, ledger, nomination)):
            turn_is_over = ask.wakes and grant.id in cluster.holders.evictability(ledger, ask).turns_over
            return Preemptor(nomination, ask, cluster.standings.standing(grant, ask.holder.namespace), turn_is_over)
    return None


def offences_on(cluster: OperatorCluster, ledger: Ledger) -> dict[str, Offence]:
    """A waiter counts once room is kept for it here, since only its scheduler knows that it can use the node."""
    if not ledger.has_excess:
        return {}
    nominations = [
        nomination
        for nomination in ledger.nominations
        if nomination.reason is NominationReason.PREEMPTION and _nominee_in_need(cluster, ledger, nomination)
    ]
    victims = {victim for nomination in nominations for victim in nomination.victims}
    going = {
        inner.holder.uid
        for grant in ledger.grants
        if grant.id in victims or _is_going(cluster, grant)
        for inner in (grant, *ledger.inside(grant.id))
    }
    kept = [share for nomination in nominations for share in nomination.devices]
    return offences(ledger, kept, going)


async def read_nominee(cluster: OperatorCluster, nomination: Nomination) -> None:
    with contextlib.suppress(SetAside):  # then it evicts nobody, and other causes still count
        await cluster.read_lease(nominee := nomination.holder)
        if nominee.kind == POD:
            await cluster.read_pod(nominee)


def _is_going(cluster: OperatorCluster, grant: Grant) -> bool:
    if grant.holder.kind != POD:
        return False
    pod = cluster.pod(grant.holder)
    return pod is None or pod.leaving or grant.park_state is ParkState.PARKING


def growth_bounds(
    cluster: OperatorCluster, lease: Lease, ledger: Ledger, grant: Grant
) -> tuple[Headroom, tuple[Right, ...]]:
    """What bounds the grant's growth or wake beside the free room: its accounts, and others' rights of return."""
    ask = None
    if grant.is_off_card:
        ask = wake_ask(ledger, grant, 0)
    elif lease.spec.resize_time:
        ask = growth_ask(ledger, grant, wanted_sizes(lease, ledger, grant), 0)
    return (cluster.headroom(ask), cluster.rights.against(ask, ledger)) if ask else (UNLIMITED, ())


def _nominee_in_need(cluster: OperatorCluster, ledger: Ledger, nomination: Nomination) -> Ask | None:
    """Only the one nomination that its request's lease names may evict, and only while it is needed."""
    ask, lease = cluster.nominee_ask(nomination), cluster.lease(nomination.holder)
    parts = [part for part in cluster.nominations[nomination.holder.uid].values() if part.id == nomination.id]
    pin = lease.status.nomination if lease else None
    if not (ask and pin) or pin.id != nomination.id or len(parts) < nomination.parts or cluster.is_being_granted(ask):
        return None
    ask, target = as_nominee(ask, nomination), cluster.ledgers.get(nomination.target)
    ask = replace(ask, rights=cluster.rights.against(ask, ledger))
    has_room = nominee_fits(nomination, ask, ledger, target, cluster.headroom(ask))
    return ask if not has_room and is_still_offered(nomination, ask, target or ledger) else None
