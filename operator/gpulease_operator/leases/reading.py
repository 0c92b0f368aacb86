"""Reads the facts that all leases have in common, from the caches or live."""

from gpulease.model.grant import Grant
from gpulease.model.lease import Lease
from gpulease.model.ledger import Ledger
from gpulease.model.shares import POD, Holder
from gpulease.model.store import key_of
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.eviction.rivals import growth_bounds, offences_on, preemptor_of, read_nominee
from gpulease_operator.leases.assessment import GrantFacts
from gpulease_operator.leases.leftovers import BookedGrant, LeftoverFacts
from gpulease_operator.moves.decide import calls_for_eviction


def leftover_facts(cluster: OperatorCluster, holder: Holder) -> LeftoverFacts:
    def booked(ledger: Ledger, grant: Grant) -> BookedGrant:
        occupied = holder.kind != POD and bool(ledger.inside(grant.id))
        return BookedGrant(ledger.name, grant, occupied, _is_abandoned(cluster, ledger, grant))

    namesake = cluster.leases.get(holder.name, holder.namespace) if holder.kind != POD else None
    return LeftoverFacts(
        holder=cluster.pod(holder) if holder.kind == POD else cluster.lease(holder),
        ask=cluster.waiting_ask(holder),
        grants=[booked(cluster.ledgers.items[node], grant) for node, grant in cluster.bookings_of(holder)],
        nominations=dict(cluster.nominations.get(holder.uid, {})),
        settle_after=cluster.settings.settle_after,
        now=cluster.clock(),
        has_heir=namesake is not None and namesake.uid != holder.uid and namesake.is_reservation and namesake.waiting,
    )


def grant_facts(cluster: OperatorCluster, lease: Lease, node: str, grant_id: str) -> GrantFacts:
    ledger = cluster.ledgers.get(node)
    grant = ledger.grant(grant_id) if ledger else None
    tolerated = _tolerated_outage(cluster, lease, node)
    if ledger is None or grant is None or grant.holder != lease.holder:
        return GrantFacts(node, cluster.nodes.get(node), ledger, None, tolerated_outage=tolerated)
    preemptor = preemptor_of(cluster, ledger, ledger.grant(grant.reservation) or grant)
    abandoned, (left, rights) = _is_abandoned(cluster, ledger, grant), growth_bounds(cluster, lease, ledger, grant)
    team, borrowed = team_facts(cluster, grant)
    offence = offences_on(cluster, ledger).get(grant.holder.uid)
    moves = (kept for kept in cluster.moves.of_grant(grant.id) if calls_for_eviction(kept.move, cluster.clock()))
    return GrantFacts(
        node,
        cluster.nodes.get(node),
        ledger,
        grant,
        preemptor,
        abandoned,
        left,
        team,
        borrowed,
        tolerated,
        offence,
        rights,
        next(moves, None),
    )


def _tolerated_outage(cluster: OperatorCluster, lease: Lease, node_name: str) -> float:
    """A reservation or a gang stays for as long as any of its pods there asks, since its end would be theirs."""
    if (node := cluster.nodes.get(node_name)) is None or node.ready:
        return 0.0
    if lease.is_reservation:
        pods = (cluster.members if lease.gang else cluster.pods_inside)[key_of(lease.namespace, lease.name)]
    else:
        pods = list(filter(None, [cluster.pod(lease.holder)]))
    staying = (pod.outage_tolerations for pod in pods if pod.node == node_name and not pod.leaving)
    return max(map(node.tolerated_outage, (lease.demands.tolerations, *staying)))


def team_facts(cluster: OperatorCluster, grant: Grant) -> tuple[str, bool]:
    """Its GPUTeam, and whether it is borrowed. A pod inside a reservation borrows if that does."""
    team, outer = cluster.standings.team_of(grant.holder.namespace), cluster.bookings.get(grant.reservation)
    return team.name if team and team.uid else "", cluster.standings.is_borrowed(outer.grant if outer else grant)


async def read_live(cluster: OperatorCluster, facts: GrantFacts) -> None:
    """Brings the caches up to date on all that these facts were read from."""
    await cluster.nodes.read(facts.node_name)
    if facts.move:
        await cluster.ledgers.read(facts.move.node)
    ledger = await cluster.ledgers.read(facts.node_name)
    if ledger is None or facts.grant is None:
        return
    for nomination in ledger.nominations:
        if facts.offence or (facts.grant.reservation or facts.grant.id) in nomination.victims:
            await read_nominee(cluster, nomination)


def _is_abandoned(cluster: OperatorCluster, ledger: Ledger, grant: Grant) -> bool:
    if not cluster.is_down(ledger.name):
        return False
    pods = (cluster.pod(inner.holder) for inner in ledger.pod_grants(grant))
    return all(pod is None or pod.leaving for pod in pods)
