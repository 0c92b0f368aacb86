"""A gang that holds nothing: gathering its members, its wait in the queue, and its grant."""

import math
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from gpulease.model import lease_status
from gpulease.model.ask import Ask
from gpulease.model.gang import MAX_MEMBERS, GangRecord, Place
from gpulease.model.grant import Grant
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import LeaseStatus
from gpulease.model.names import GANG_SIZE
from gpulease.model.pod import Pod
from gpulease.model.reasons import Reason, sentence
from gpulease.model.times import format_time
from gpulease.planner.seating import Seating
from gpulease.rules.asks import waiting_members
from gpulease_operator.decision import Decision
from gpulease_operator.gangs.facts import GangFacts, GrantGang, are_workers_alone, controller_source
from gpulease_operator.waiting.choice import Choice

# Some controllers make the PodGroup only after its first pod.
_SIZE_PATIENCE = 15.0
_RETRY, _LONGEST_LOOK = 2.0, 30.0
_REFUSALS = {
    Reason.NEVER_FITS: "Its members would not all fit, even if every node that they may use were empty.",
    Reason.NO_MATCHING_GPU: "No GPU is of a kind that some of its members can use.",
    Reason.NOT_OFFERED: "Its members ask for the cap, which too few of the GPUs that would fit them offer.",
    Reason.UNSCHEDULABLE: "There are GPUs for all of its members, but their nodes lack CPU, RAM or another resource, "
    "or the members' spread or pod affinity rules them out.",
    Reason.WAITING_FOR_MEMORY: "Waiting for GPU room for all of its members at once.",
}


def needs_findings(pods: Sequence[Pod]) -> list[str]:
    """The sources to read: none if the members say how many they are, and all are there."""
    waiting = waiting_members(pods)
    if all(0 < member.size <= len(waiting) for _, member in waiting):
        return []
    named = dict.fromkeys(source for _, member in waiting for source in member.sources)
    return [*named, *controller_source([pod for pod, _ in waiting])]


def is_a_gang(facts: GangFacts) -> bool:
    """Whether it needs a lease."""
    return bool(waiting_members(facts.pods)) and why_singly(facts) is None


def decide_wait(facts: GangFacts) -> Decision:
    """Decides for a gang that has a lease, and members that wait."""
    lease, record, turn, now, size = facts.lease, facts.record, facts.turn, facts.now, size_of(facts)
    if record.retry_at and now < record.retry_at:
        return Decision(requeue_at=record.retry_at)
    if turn and turn.is_put_off:
        return Decision(requeue_at=turn.retry_at(now))
    if turn and len(turn.seats) == size > 0:
        return _granting(facts, turn.ask, turn.seats)

    choice, priority = (turn.choice, turn.ask.priority) if turn else (Choice(), 0)
    reason, message, requeue_at = _why_it_waits(facts, size)
    reason, message = choice.explain(reason, message)
    requests = [member.request for _, member in waiting_members(facts.pods)[: size or None] if member.request]
    status = replace(
        lease_status.pending_status(
            lease, reason, f"{message} {record.last_failure}".strip(), now, priority, choice.pin
        ),
        gang=replace(record, size=size, retry_at=None),
        gpus=sum(request.gpus or 1 for request in requests),
        memory=lease_status.joined_sizes(map(lease_status.format_asked, requests)),
    )
    return Decision(status, choice.drops, requeue_at, together=True)


def size_of(facts: GangFacts) -> int:
    """Returns how many members start together, or 0 if that is not known."""
    waiting, findings = waiting_members(facts.pods), facts.findings
    stated = max(member.size for _, member in waiting) or findings.size
    if findings.partly_admitted:
        return min(stated, findings.replicas or stated)
    if stated > len(waiting) and are_workers_alone([pod for pod, _ in waiting]):
        return min(stated, findings.replicas or stated - 1)
    return stated


def why_singly(facts: GangFacts) -> str | None:
    """Says why the waiting pods run singly, or returns None if they are to start as a gang.

    Empty if they never were one.
    """
    waiting, findings, size = waiting_members(facts.pods), facts.findings, size_of(facts)
    if not size and findings.unknown_owner:
        return f"gpulease cannot learn a gang's size from this kind of controller. For a gang, set {GANG_SIZE}."
    if not size and facts.now >= waiting[0][0].created_at + _SIZE_PATIENCE:
        return f"The size of its gang could not be learned from its PodGroup. Create that, or set {GANG_SIZE}."
    if size == 1:
        return ""
    if not size or len(waiting) >= size:
        return None
    lacks_leader = are_workers_alone([pod for pod, _ in waiting])
    if findings.replicas is not None and findings.replicas < size <= findings.rollout_replicas:
        return (
            "Its Deployment replaces a few pods at a time. To have all start together, give it the strategy Recreate."
        )
    if findings.leader_first and not lacks_leader:
        return "Its LeaderWorkerSet makes workers only once the leader is Ready. For a gang, use LeaderCreated."
    if findings.bound_leader_first and not lacks_leader:
        return "With exclusive topology, its LeaderWorkerSet makes workers only once the leader is bound."
    peers = [pod for pod in facts.pods if are_workers_alone([pod]) or not lacks_leader]
    # A Job can have many rounds, so its pods that have succeeded say nothing of those to come.
    controllers = set() if findings.of_job else {pod.controller for pod, _ in waiting} - {""}
    done = sum(pod.phase == "Succeeded" and not pod.deleting and pod.controller in controllers for pod in facts.pods)
    running = sum(pod.in_gang is None and not pod.leaving for pod in peers)
    if len(waiting) + done + running >= size or (findings.remaining is not None and findings.remaining < size):
        return "The rest of its gang runs already, or has finished."
    return None


def _why_it_waits(facts: GangFacts, size: int) -> tuple[Reason, str, float]:
    """Returns the reason, the message, and when to look again."""
    waiting, now = waiting_members(facts.pods), facts.now
    age = now - waiting[0][0].created_at
    look_at = now + min(max(age / 4, _RETRY), _LONGEST_LOOK) if needs_findings(facts.pods) else math.inf
    if len(sizes := {member.size: pod.name for pod, member in reversed(waiting) if member.size}) > 1:
        said = " and ".join(f"{claimed} on {name}" for claimed, name in sorted(sizes.items())[:4])
        return (
            Reason.INVALID_REQUEST,
            f"Its members disagree on its size: {said}. Delete those that are wrong.",
            look_at,
        )
    if size > MAX_MEMBERS:
        return Reason.INVALID_REQUEST, f"It has {size} members, and {MAX_MEMBERS} is the most. Split it.", look_at
    if not size:
        return Reason.WAITING_FOR_MEMBERS, "Waiting for its PodGroup, which says how many members it has.", look_at
    if (made := facts.findings.replicas) is not None and len(waiting) <= made < size:
        message = f"It has the size {size}, and {waiting[0][0].workload} makes only {made} at a time."
        return Reason.MISSING_MEMBERS, message, look_at
    if len(waiting) < size:
        missing_at = waiting[-1][0].created_at + facts.settings.gang_start_deadline
        if now < missing_at:
            return Reason.WAITING_FOR_MEMBERS, f"{len(waiting)} of its {size} members exist.", min(look_at, missing_at)
        return (
            Reason.MISSING_MEMBERS,
            f"Only {len(waiting)} of its {size} members exist, and no more are coming.",
            look_at,
        )
    if (turn := facts.turn) and turn.refusal:
        return turn.refusal, _REFUSALS.get(turn.refusal) or sentence(turn.refusal), min(look_at, turn.retry_at(now))
    if gates := Counter(gate for _, member in waiting for gate in member.other_gates[:1]):
        gate, count = gates.most_common(1)[0]
        return Reason.WAITING_FOR_MEMBERS, f"The scheduling gate {gate} holds {count} of its members.", look_at
    return Reason.SCHEDULING, "All of its members exist.", look_at


def _granting(facts: GangFacts, ask: Ask, seats: Seating) -> Decision:
    lease, now = facts.lease, round(facts.now, 3)
    places = tuple(
        Place(
            f"{facts.attempt_id}-{number}",
            node,
            member.shape,
            member.role,
            member.holder.name,
            member.holder.uid,
            devices,
        )
        for number, (member, node, devices, _) in enumerate(seats)
    )
    start_by = now + facts.start_deadline(len(places))
    record = replace(lease.gang or GangRecord(), size=len(places), places=places, start_by=start_by, retry_at=None)
    granted = {"grant_id": facts.attempt_id, "granted_at": now, "priority": ask.priority}
    status, grants = active_status(lease, record, now, **granted), dict[str, list[Grant]]()
    for place in (place for place in places if place.devices):
        grants.setdefault(place.node, []).append(replace(ask.grant(place.id, place.devices, now), gang=len(places)))
    return Decision(actions=(GrantGang(ask, grants, status),)) if grants else Decision(status)


def active_status(lease: Lease, record: GangRecord, now: float, **fields: object) -> LeaseStatus:
    nodes = {place.node for place in record.places}
    where = f"{len(nodes)} nodes" if len(nodes) > 1 else "".join(nodes)
    message = f"Holds places for {len(record.places)} of its {record.size} members on {where}."
    if record.start_by:
        message += f" All must be bound by {format_time(math.ceil(record.start_by))}."
    return lease_status.gang_status(lease, record, message, now, **fields)
