"""Reads the facts that pods and reservations have in common, from the caches or live."""

import contextlib

from gpulease.kube.cache import key_of
from gpulease.kube.errors import SetAside
from gpulease.model.ask import Ask
from gpulease.model.lease import Lease, Phase
from gpulease.model.ledger import POD, Grant, Holder, Ledger, Nomination, NominationReason, ParkState, Share
from gpulease.rules.amending import further_shares, growth_ask, real_holder, refusal
from gpulease.rules.nomination import as_nominee, is_still_offered, nominee_fits
from gpulease.rules.overuse import Offence, offences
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
    tolerated = _tolerated_outage(cluster, lease, node)
    if ledger is None or grant is None or grant.holder != lease.holder:
        return GrantFacts(node, cluster.nodes.get(node), ledger, None, tolerated_outage=tolerated)
    preemptor = _preemptor(cluster, ledger, ledger.grant(grant.reservation) or grant)
    abandoned, left = _is_abandoned(cluster, ledger, grant), growth_headroom(cluster, lease, ledger, grant)
    team, borrowed = team_facts(cluster, grant)
    offence = offences_on(cluster, ledger).get(grant.holder.uid)
    return GrantFacts(
        node, cluster.nodes.get(node), ledger, grant, preemptor, abandoned, left, team, borrowed, tolerated, offence
    )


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
        each.holder.uid
        for grant in ledger.grants
        if grant.id in victims or _is_going(cluster, grant)
        for each in (grant, *ledger.inside(grant.id))
    }
    kept = [share for nomination in nominations for share in nomination.devices]
    return offences(ledger, kept or _growth_kept_out(cluster, ledger), going)


def _is_going(cluster: OperatorCluster, grant: Grant) -> bool:
    if grant.holder.kind != POD:
        return False
    pod = cluster.pod(grant.holder)
    return pod is None or pod.leaving or grant.park_state is ParkState.PARKING


def _growth_kept_out(cluster: OperatorCluster, ledger: Ledger) -> list[Share]:
    """No room is kept for a resize, so this finds one that waits only for the excess of other pods."""
    offenders = {excess.holder.uid for card in ledger.cards for excess in card.excess}
    for grant in (grant for grant in ledger.outer_grants if grant.park_state is ParkState.AWAKE):
        lease = cluster.lease(grant.holder)
        if (
            lease
            and lease.resized_at
            and lease.phase is Phase.ACTIVE
            and offenders.isdisjoint(each.holder.uid for each in ledger.pod_grants(grant))
        ):
            target, left = wanted_sizes(lease, ledger, grant), growth_headroom(cluster, lease, ledger, grant)
            if refusal(ledger, grant, target, left) and not refusal(ledger.without_excess(), grant, target, left):
                return further_shares(grant, target)
    return []


def _tolerated_outage(cluster: OperatorCluster, lease: Lease, node_name: str) -> float:
    """A reservation or a gang stays for as long as any of its pods there asks, since its end would be theirs."""
    if (node := cluster.nodes.get(node_name)) is None or node.ready:
        return 0.0
    if lease.is_reservation:
        pods = (cluster.members if lease.gang else cluster.pods_inside)[key_of(lease.namespace, lease.name)]
    else:
        pods = list(filter(None, [cluster.pod(lease.holder)]))
    staying = (pod.outage_tolerations for pod in pods if pod.node == node_name and not pod.leaving)
    return max(map(node.tolerated_outage, (lease.spec.get("tolerations") or (), *staying)))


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
        if facts.offence or (facts.grant.reservation or facts.grant.id) in nomination.victims:
            await read_nominee(cluster, nomination)


async def read_nominee(cluster: OperatorCluster, nomination: Nomination) -> None:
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
    for nomination in ledger.nominations:
        if grant.id in nomination.victims and (ask := _nominee_in_need(cluster, ledger, nomination)):
            return Preemptor(nomination, ask, cluster.standing(grant, ask))
    return None


def _nominee_in_need(cluster: OperatorCluster, ledger: Ledger, nomination: Nomination) -> Ask | None:
    """Only the one nomination that its request's lease names may evict, and only while it is needed."""
    ask, lease = cluster.waiting_ask(nomination.holder), cluster.lease(real_holder(nomination.holder))
    parts = [each for each in cluster.nominations[nomination.holder.uid].values() if each.id == nomination.id]
    pinned = lease is not None and lease.status.get("nomination", {}).get("id") == nomination.id
    if ask is None or not pinned or len(parts) < nomination.parts or cluster.bookings_of(nomination.holder):
        return None
    ask, target = as_nominee(ask, nomination), cluster.ledgers.get(nomination.target)
    has_room = nominee_fits(nomination, ask, ledger, target, cluster.headroom(ask))
    return ask if not has_room and is_still_offered(nomination, ask, target or ledger) else None
