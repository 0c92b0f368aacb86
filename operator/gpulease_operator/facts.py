"""Reads the facts that pods and reservations have in common, from the caches or live."""

import contextlib

from gpulease.kube.errors import SetAside
from gpulease.model.lease import Lease
from gpulease.model.ledger import POD, Grant, Holder, Ledger
from gpulease.rules.amending import growth_ask, real_holder
from gpulease.rules.nomination import as_nominee, is_still_offered, nominee_fits
from gpulease.rules.quota import UNLIMITED, Headroom
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.decide.assessment import GrantFacts
from gpulease_operator.decide.causes import Preemptor
from gpulease_operator.decide.leftovers import BookedGrant, LeftoverFacts
from gpulease_operator.decide.resize import wanted_sizes


def leftover_facts(cluster: OperatorCluster, holder: Holder) -> LeftoverFacts:
    def booked(ledger: Ledger, grant: Grant) -> BookedGrant:
        occupied = holder.kind != POD and bool(ledger.inside(grant.id))
        return BookedGrant(ledger.name, grant, occupied, _is_abandoned(cluster, ledger, grant))

    namesake = cluster.leases.get(holder.name, holder.namespace) if holder.kind != POD else None
    return LeftoverFacts(
        holder=cluster.pod(holder) if holder.kind == POD else cluster.lease(holder),
        waiting=cluster.waiting_ask(holder) is not None,
        grants=[booked(cluster.ledgers.items[node], grant) for node, grant in cluster.bookings_of(holder)],
        nominations=dict(cluster.nominations.get(holder.uid, {})),
        settle_after=cluster.settings.settle_after,
        now=cluster.clock(),
        has_heir=namesake is not None and namesake.uid != holder.uid and namesake.is_reservation and namesake.waiting,
    )


def grant_facts(cluster: OperatorCluster, lease: Lease, node: str, grant_id: str) -> GrantFacts:
    ledger = cluster.ledgers.get(node)
    grant = ledger.grant(grant_id) if ledger else None
    if ledger is None or grant is None or grant.holder != lease.holder:
        return GrantFacts(node, cluster.nodes.get(node), ledger, None)
    preemptor = _preemptor(cluster, ledger, ledger.grant(grant.reservation) or grant)
    abandoned, left = _is_abandoned(cluster, ledger, grant), growth_headroom(cluster, lease, ledger, grant)
    return GrantFacts(
        node, cluster.nodes.get(node), ledger, grant, preemptor, abandoned, left, *team_facts(cluster, grant)
    )


def team_facts(cluster: OperatorCluster, grant: Grant) -> tuple[str, bool]:
    """Its GPUTeam, and whether it is borrowed. A pod inside a reservation borrows if that does."""
    team, outer = cluster.standings.team_of(grant.holder.namespace), cluster.bookings.get(grant.reservation)
    return team.name if team and team.uid else "", cluster.standings.is_borrowed(outer.grant if outer else grant)


def growth_headroom(cluster: OperatorCluster, lease: Lease, ledger: Ledger, grant: Grant) -> Headroom:
    ask = (
        growth_ask(ledger, grant, wanted_sizes(lease, ledger, grant), 0) if lease.resized_at or grant.vacated else None
    )
    return cluster.headroom(ask) if ask else UNLIMITED


async def read_live(cluster: OperatorCluster, facts: GrantFacts) -> None:
    """Brings the caches up to date on all that these facts were read from."""
    await cluster.nodes.read(facts.node_name)
    ledger = await cluster.ledgers.read(facts.node_name)
    if ledger is None or facts.grant is None:
        return
    for nomination in ledger.nominations:
        if (facts.grant.reservation or facts.grant.id) in nomination.victims:
            with contextlib.suppress(SetAside):  # then it evicts nobody, and other causes still count
                await cluster.read_lease(nominee := real_holder(nomination.holder))
                if nominee.kind == POD:
                    await cluster.read_pod(nominee)


def _is_abandoned(cluster: OperatorCluster, ledger: Ledger, grant: Grant) -> bool:
    if not cluster.is_down(ledger.name):
        return False
    pods = (cluster.pod(each.holder) for each in ledger.pod_grants(grant))
    return all(pod is None or pod.leaving for pod in pods)


def _preemptor(cluster: OperatorCluster, ledger: Ledger, grant: Grant) -> Preemptor | None:
    """Only the one nomination that its request's lease names may evict, and only while it is needed."""
    for nomination in ledger.nominations:
        if grant.id in nomination.victims and not cluster.bookings_of(nomination.holder):
            ask, lease = cluster.waiting_ask(nomination.holder), cluster.lease(real_holder(nomination.holder))
            parts = [each for each in cluster.nominations[nomination.holder.uid].values() if each.id == nomination.id]
            pinned = lease is not None and lease.status.get("nomination", {}).get("id") == nomination.id
            if ask and pinned and len(parts) >= nomination.parts:
                ask, target = as_nominee(ask, nomination, cluster.clock()), cluster.ledgers.get(nomination.target)
                has_room = nominee_fits(nomination, ask, ledger, target, cluster.headroom(ask))
                if not has_room and is_still_offered(nomination, ask, target or ledger):
                    return Preemptor(nomination, ask, cluster.standing(grant, ask))
    return None
