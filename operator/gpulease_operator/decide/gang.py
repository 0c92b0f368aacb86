"""A gang that has its places: sending members to them, replacing members, and taking it down.

A cause against one place takes the whole gang down, and that is never undone: record why, close every place, which has
the pods inside evicted through their own leases, and queue again once the room is back.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpulease.model import lease_status
from gpulease.model.gang import ALONE, GangRecord, Place
from gpulease.model.lease import Lease, Phase
from gpulease.model.lease_status import EVICTION_BLOCKED
from gpulease.model.names import Json
from gpulease.model.pod import Pod
from gpulease.model.quantities import format_duration
from gpulease.model.reasons import DISPLACED, Reason
from gpulease.model.scheduler_message import scheduler_verdict
from gpulease.model.times import format_time
from gpulease.settings import Settings
from gpulease_operator.decide import causes
from gpulease_operator.decide.assessment import GrantFacts
from gpulease_operator.decide.causes import Cause
from gpulease_operator.decide.decision import (
    Action,
    Close,
    Decision,
    DeletePod,
    DropNomination,
    Evict,
    Strand,
    TellMember,
)
from gpulease_operator.decide.gang_wait import active_status, strays, waiting_members
from gpulease_operator.decide.pod import grace_of

_RETRY = 2.0
_FIRST_BACKOFF, _LONGEST_BACKOFF = 10.0, 600.0
_MOST_TEXT = 700


class GangFacts(Struct, frozen=True):
    """A gang that is Active or Revoking. A pod that a place names and that is not among `pods` is known to be gone."""

    lease: Lease
    record: GangRecord
    pods: Sequence[Pod]
    granted: Mapping[str, GrantFacts]  # by place id
    settings: Settings
    now: float
    deadlines: Mapping[str, float] = {}  # of its members' ttls, by UID
    protected: bool = False  # disruption budgets forbid evicting all of its members


def decide(facts: GangFacts) -> Decision:
    lease = facts.lease
    if lease.phase is Phase.REVOKING:
        return _taking_down(facts, Reason(lease.reason), lease.status.get("message", ""))
    record = _reseated(facts)
    cause, next_at = causes.most_pressing(list(_causes(facts, record)), facts.now)
    # Half a gang is of no use, so a budget that could stop the eviction of any member keeps all of them.
    waits = cause and facts.protected and cause.reason in (*DISPLACED, Reason.DRAINED) and facts.now < cause.force_at
    if cause and not waits:
        if cause.reason is Reason.START_DEADLINE:
            failed = tuple(sorted({place.node for place in _unbound(facts, record) if place.pod_uid}))
            facts = replace(facts, record=replace(facts.record, failures=record.failures + 1, avoid=failed))
        return replace(_taking_down(facts, cause.reason, cause.message), needs_live_read=True)
    if not record.places:
        ended = {"endedAt": format_time(facts.now)}
        message = "Its members have finished."
        return Decision(
            lease_status.gang_status(lease, record, Phase.ENDED, Reason.RELEASED, message, facts.now, **ended)
        )
    return _keeping(facts, record, cause, next_at)


def _keeping(facts: GangFacts, record: GangRecord, blocked: Cause | None, next_at: float) -> Decision:
    lease, now = facts.lease, facts.now
    held = next((each for each in facts.granted.values() if each.grant), None)
    team = {"team": held.team or None, "borrowed": held.borrowed or None} if held else {}
    obstacle = f"{blocked.message} A disruption budget keeps its members." if blocked else ""
    status = lease_status.with_warning(
        lease, active_status(lease, record, now, **team), EVICTION_BLOCKED, obstacle, now
    )
    rivals = ((each.node_name, each.preemptor) for each in facts.granted.values()) if blocked else ()
    drops = (DropNomination(node, rival.nomination, EVICTION_BLOCKED) for node, rival in rivals if rival)
    stops = _stopping(facts, strays(facts.pods, record.places), Reason.RELEASED)
    requeue_at = min(next_at, now + _RETRY if blocked or stops else math.inf)
    return Decision(status, (*_telling(facts, record), *drops, *stops), requeue_at, together=True)


def _reseated(facts: GangFacts) -> GangRecord:
    """A member that has succeeded gives its place up. Any other that leaves keeps it for its replacement."""
    record, pods = facts.record, {pod.uid: pod for pod in facts.pods}
    places = []
    for place in record.places:
        pod = pods.get(place.pod_uid)
        if pod is None or pod.phase != "Succeeded" or pod.deleting:
            places.append(place if pod and pod.in_gang and not pod.leaving else replace(place, pod_uid=""))
    seated = {place.pod_uid for place in places}
    heirs = [each for pod, each in waiting_members(facts.pods) if pod.uid not in seated and not each.other_gates]
    for same_role in (True, False):
        for at, place in ((at, place) for at, place in enumerate(places) if not place.pod_uid):
            node = facts.granted[place.id].node
            fitting = (each for each in heirs if each.shape == place.shape and node and each.demands.accept(node))
            if heir := next((each for each in fitting if each.role == place.role or not same_role), None):
                heirs.remove(heir)
                places[at] = replace(place, pod=heir.holder.name, pod_uid=heir.holder.uid, role=heir.role)
    # Where the size is only a minimum, the pods beyond it may keep the gang whole.
    beyond = sum(pod.in_gang is None and bool(pod.node) and not pod.leaving for pod in facts.pods)
    occupied = [place for place in places if place.pod_uid]
    record = replace(record, places=tuple(occupied if len(occupied) + beyond >= record.size else places))
    if _unbound(facts, record):
        return replace(record, start_by=record.start_by or facts.now + facts.settings.gang_start_deadline)
    return replace(record, start_by=None, failures=0, last_failure="", avoid=())


def _unbound(facts: GangFacts, record: GangRecord) -> list[Place]:
    bound = {(pod.uid, pod.in_gang.place) for pod in facts.pods if pod.node and pod.in_gang}
    return [place for place in record.places if (place.pod_uid, place.id) not in bound]


def _telling(facts: GangFacts, record: GangRecord) -> Iterator[TellMember]:
    """While a place is empty, a pod that cannot take it stays gated: it may belong to the gang that comes next."""
    places = {place.pod_uid: place for place in record.places}
    for pod, member in waiting_members(facts.pods):
        if (place := places.get(pod.uid)) and (member.place != place.id or member.gated):
            yield TellMember(pod, place.id, "" if member.request else place.node)
        elif place is None and "" not in places:
            yield TellMember(pod, ALONE, note=f"Its gang of {record.size} runs already.")


def _causes(facts: GangFacts, record: GangRecord) -> Iterator[Cause]:
    lease, settings = facts.lease, facts.settings
    for place in record.places:
        each = facts.granted[place.id]
        about = causes.Facts(
            lease.holder, place.node, each.node, each.ledger, each.grant, None, each.preemptor, facts.now, settings
        )
        yield from causes.all_causes(
            replace(about, lease_deleted=lease.deleting, tolerated_outage=each.tolerated_outage)
        )
        if place.devices and (each.grant.closing if each.grant else each.ledger and each.ledger.cards):
            yield Cause(Reason.GRANT_LOST, f"The ledger of {place.node} no longer holds the place of {place.pod}.")
        if deadline := facts.deadlines.get(place.pod_uid):
            yield Cause(Reason.EXPIRED, f"The ttl of {place.pod} ran out at {format_time(deadline)}.", deadline)
    if record.places and not any(place.pod_uid for place in record.places):
        yield Cause(Reason.RELEASED, "All of its members have left.", force_at=-math.inf)
    if record.start_by:
        yield Cause(Reason.START_DEADLINE, _failure(facts, _unbound(facts, record)), record.start_by, record.start_by)


def _failure(facts: GangFacts, unbound: list[Place]) -> str:
    place, waited = unbound[0], format_duration(facts.settings.gang_start_deadline)
    others = f" Nor were {len(unbound) - 1} more." if len(unbound) > 1 else ""
    if (pod := next((each for each in facts.pods if each.uid == place.pod_uid), None)) is None:
        return f"{place.pod} left, and was not replaced within {waited} by a pod that fits its place.{others}"
    said = scheduler_verdict(pod.scheduler_message) if pod.refused else "kube-scheduler never tried it."
    return f"{place.pod} was not bound to {place.node} within {waited}.{others} {said}"


def _taking_down(facts: GangFacts, reason: Reason, message: str) -> Decision:
    lease, record, now = facts.lease, facts.record, facts.now
    stops = _stopping(facts, strays(facts.pods), reason)
    fences = [TellMember(pod, "") for pod, member in waiting_members(facts.pods) if member.place]
    if lease.phase is Phase.REVOKING and not stops and all(_is_back(facts, place) for place in record.places):
        return Decision(_final_status(facts, reason, message), tuple(fences), needs_live_read=True, together=True)
    since = {"revokedAt": lease.status.get("revokedAt") or format_time(now)}
    status = lease_status.gang_status(lease, record, Phase.REVOKING, reason, message, now, **since)
    actions = (*_closing(facts, reason), *fences, *stops)
    return Decision(status, actions, now + _RETRY if stops else math.inf, together=True)


def _closing(facts: GangFacts, reason: Reason) -> Iterator[Action]:
    for each in facts.granted.values():
        if each.ledger and each.grant and not (each.grant.closing and each.ledger.inside(each.grant.id)):
            yield Close(each.node_name, each.grant, reason)
        elif each.grant and each.abandoned and not each.grant.stranded:
            yield Strand(each.node_name, each.grant)


def _stopping(facts: GangFacts, pods: list[Pod], reason: Reason) -> list[Action]:
    force_at = (facts.lease.time("revokedAt") or math.inf) + facts.settings.eviction_grace
    stop = DeletePod if facts.now >= force_at else Evict
    return [stop(pod, reason, grace_of(pod, facts.settings)) for pod in pods]


def _is_back(facts: GangFacts, place: Place) -> bool:
    """A ledger that is being rebuilt will adopt the place, unless its node is down."""
    each = facts.granted[place.id]
    if each.grant:
        return each.grant.stranded
    return not place.devices or bool(each.ledger and each.ledger.cards) or each.node is None or not each.node.ready


def _final_status(facts: GangFacts, reason: Reason, message: str) -> Json:
    lease, now = facts.lease, facts.now
    record = replace(facts.record, places=(), start_by=None)
    if lease.deleting or not waiting_members(facts.pods):
        return lease_status.gang_status(lease, record, Phase.ENDED, reason, message, now, endedAt=format_time(now))
    if reason is Reason.START_DEADLINE:
        retry_at = now + min(_FIRST_BACKOFF * 2 ** min(record.failures - 1, 10), _LONGEST_BACKOFF)
        record = replace(record, retry_at=retry_at, last_failure=f"Its last start failed: {message}"[:_MOST_TEXT])
        message = f"It queues again at {format_time(math.ceil(retry_at))}. {message}"
    return lease_status.gang_status(lease, record, Phase.PENDING, reason, message, now)
