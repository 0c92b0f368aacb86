"""A gang that has its places: sending members to them, replacing members, and what can take it down."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from gpulease.model.gang import ALONE, GangRecord, Place
from gpulease.model.pod import Pod
from gpulease.model.quantities import format_duration
from gpulease.model.reasons import Reason
from gpulease.model.scheduler_message import scheduler_verdict
from gpulease.model.times import format_time
from gpulease.rules.asks import waiting_members
from gpulease_operator.decision import Action
from gpulease_operator.eviction import causes
from gpulease_operator.eviction.actions import DeletePod, Evict, grace_of
from gpulease_operator.eviction.causes import Cause, CauseFacts
from gpulease_operator.gangs.facts import GangFacts, TellMember
from gpulease_operator.leases.actions import Close, Strand


def reseated(facts: GangFacts) -> GangRecord:
    """A member that has succeeded gives its place up. Any other that leaves keeps it for its replacement."""
    record, pods = facts.record, {pod.uid: pod for pod in facts.pods}
    places = []
    for place in record.places:
        pod = pods.get(place.pod_uid)
        if pod is None or pod.phase != "Succeeded" or pod.deleting:
            places.append(place if pod and pod.in_gang and not pod.leaving else replace(place, pod_uid=""))
    seated = {place.pod_uid for place in places}
    heirs = [member for pod, member in waiting_members(facts.pods) if pod.uid not in seated and not member.other_gates]
    for same_role in (True, False):
        for at, place in ((at, place) for at, place in enumerate(places) if not place.pod_uid):
            node = facts.granted[place.id].node
            fitting = (
                member for member in heirs if member.shape == place.shape and node and member.demands.accept(node)
            )
            if heir := next((member for member in fitting if member.role == place.role or not same_role), None):
                heirs.remove(heir)
                places[at] = replace(place, pod=heir.holder.name, pod_uid=heir.holder.uid, role=heir.role)
    # Where the size is only a minimum, the pods beyond it may keep the gang whole.
    # A Deployment's surplus pod counts while it waits, since it may need the very room of the empty place.
    alone = (pod for pod in facts.pods if pod.in_gang is None and not pod.leaving)
    beyond = sum(bool(pod.node) or pod.is_of_deployment for pod in alone)
    # A controller that has been scaled down, as in a rollout, sends no replacement.
    wanted = record.size if facts.findings.replicas is None else min(record.size, facts.findings.replicas)
    occupied = [place for place in places if place.pod_uid]
    record = replace(record, places=tuple(occupied if len(occupied) + beyond >= wanted else places))
    if unbound_places(facts, record):
        return replace(record, start_by=record.start_by or facts.now + facts.start_deadline(record.size))
    return replace(record, start_by=None, failures=0, last_failure="", avoid=())


def unbound_places(facts: GangFacts, record: GangRecord) -> list[Place]:
    bound = {(pod.uid, pod.in_gang.place) for pod in facts.pods if pod.node and pod.in_gang}
    return [place for place in record.places if (place.pod_uid, place.id) not in bound]


def due_places(facts: GangFacts, record: GangRecord) -> list[Place]:
    """The places whose members may be bound now."""
    unbound = unbound_places(facts, record)
    return unbound[:1] if facts.binds_one_by_one else unbound


def telling_places(facts: GangFacts, record: GangRecord) -> Iterator[TellMember]:
    """While a place is empty, a pod that cannot take it stays gated: it may belong to the gang that comes next."""
    places, due = {place.pod_uid: place for place in record.places}, {place.id for place in due_places(facts, record)}
    for pod, member in waiting_members(facts.pods):
        if (place := places.get(pod.uid)) and place.id in due and (member.place != place.id or member.gated):
            yield TellMember(pod, place.id, "" if member.request else place.node)
        elif place is None and "" not in places:
            yield TellMember(pod, ALONE, note=f"Its gang of {record.size} runs already.")


def causes_against(facts: GangFacts, record: GangRecord) -> Iterator[Cause]:
    lease, settings = facts.lease, facts.settings
    for place in record.places:
        granted = facts.granted[place.id]
        about = CauseFacts(
            lease.holder,
            place.node,
            granted.node,
            granted.ledger,
            granted.grant,
            None,
            granted.preemptor,
            facts.now,
            settings,
        )
        yield from causes.all_causes(
            replace(about, lease_deleted=lease.deleting, tolerated_outage=granted.tolerated_outage)
        )
        if place.devices and (granted.grant.closing if granted.grant else granted.ledger and granted.ledger.cards):
            yield Cause(Reason.GRANT_LOST, f"The ledger of {place.node} no longer holds the place of {place.pod}.")
        if deadline := facts.deadlines.get(place.pod_uid):
            yield Cause(Reason.EXPIRED, f"The ttl of {place.pod} ran out at {format_time(deadline)}.", deadline)
    if record.places and not any(place.pod_uid for place in record.places):
        yield Cause(Reason.RELEASED, "All of its members have left.", force_at=-math.inf)
    if record.start_by:
        yield Cause(Reason.START_DEADLINE, _failure(facts, due_places(facts, record)), record.start_by, record.start_by)


def _failure(facts: GangFacts, unbound: list[Place]) -> str:
    place, waited = unbound[0], format_duration(facts.start_deadline(facts.record.size))
    others = f" Nor were {len(unbound) - 1} more." if len(unbound) > 1 else ""
    if (pod := next((pod for pod in facts.pods if pod.uid == place.pod_uid), None)) is None:
        return f"{place.pod} left, and was not replaced within {waited} by a pod that fits its place.{others}"
    said = scheduler_verdict(pod.scheduler_message) if pod.refused else "kube-scheduler never tried it."
    return f"{place.pod} was not bound to {place.node} within {waited}.{others} {said}"


def closing_places(facts: GangFacts, reason: Reason) -> Iterator[Action]:
    for granted in facts.granted.values():
        if granted.ledger and granted.grant and not (granted.grant.closing and granted.ledger.inside(granted.grant.id)):
            yield Close(granted.node_name, granted.grant, reason)
        elif granted.grant and granted.abandoned and not granted.grant.stranded:
            yield Strand(granted.node_name, granted.grant)


def stopping_pods(facts: GangFacts, pods: list[Pod], reason: Reason) -> list[Action]:
    """Where the lease is gone, the time that a disruption budget can buy counts from the first try to evict the pod."""

    def stopping(pod: Pod) -> Action:
        force_at = (facts.lease.status.revoked_at or pod.interrupted_at or math.inf) + facts.settings.eviction_grace
        return (DeletePod if facts.now >= force_at else Evict)(pod, reason, grace_of(pod, facts.settings))

    return [stopping(pod) for pod in pods]


def is_back(facts: GangFacts, place: Place) -> bool:
    """A ledger that is being rebuilt will adopt the place, unless its node is down."""
    granted = facts.granted[place.id]
    if granted.grant:
        return granted.grant.stranded
    return (
        not place.devices
        or bool(granted.ledger and granted.ledger.cards)
        or granted.node is None
        or not granted.node.ready
    )
