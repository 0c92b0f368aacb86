"""A gang that holds nothing: gathering its members, its wait in the queue, and its grant."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpulease.model import lease_status
from gpulease.model.ask import Ask
from gpulease.model.gang import ALONE, MAX_MEMBERS, GangRecord, Member, Place
from gpulease.model.lease import Lease, Phase
from gpulease.model.ledger import Grant
from gpulease.model.names import GANG_SIZE, Json
from gpulease.model.pod import Pod
from gpulease.model.quantities import format_mib
from gpulease.model.reasons import Reason, sentence
from gpulease.model.request import Request
from gpulease.model.times import format_time
from gpulease.rules.seating import Seating
from gpulease.settings import Settings
from gpulease_operator.decide.decision import Decision, DeleteLease, Evict, GrantGang, TellMember
from gpulease_operator.decide.nomination import Choice
from gpulease_operator.decide.pod import grace_of

# Some controllers make the PodGroup only after its first pod.
_SIZE_PATIENCE = 15.0
_RETRY, _LONGEST_LOOK = 2.0, 30.0
_HEAD_START_RETRY, _QUEUE_FULL_RETRY = 0.2, 60.0
_WORKER_INDEX = "leaderworkerset.sigs.k8s.io/worker-index"
_REFUSALS = {
    Reason.NEVER_FITS: "Its members would not all fit, even if every node that they may use were empty.",
    Reason.NOT_OFFERED: "Its members ask for the cap, which too few of the GPUs that would fit them offer.",
    Reason.UNSCHEDULABLE: "There are GPUs for all of its members, and their nodes lack CPU, RAM or another resource.",
    Reason.WAITING_FOR_MEMORY: "Waiting for GPU room for all of its members at once.",
}


class Findings(Struct, frozen=True):
    """What the objects that its members name say of a gang."""

    size: int = 0
    of_job: bool = False
    remaining: int | None = None  # of a Job's completions, once some have succeeded
    leader_first: bool = False
    bound_leader_first: bool = False

    unknown_owner: bool = False  # of a kind that another scheduler may know the size of


class WaitFacts(Struct, frozen=True):
    """A gang whose lease is Pending, has ended or does not exist, and what the scheduler has just answered."""

    lease: Lease
    pods: Sequence[Pod]
    settings: Settings
    now: float
    findings: Findings = msgspec.field(default_factory=Findings)
    ask: Ask | None = None  # once it is in the queue
    seats: Seating = ()
    attempt_id: str = ""
    refusal: Reason | None = None
    pod_goes_first: bool = False
    choice: Choice = msgspec.field(default_factory=Choice)


def waiting_members(pods: Sequence[Pod]) -> list[tuple[Pod, Member]]:
    """Those that can still be given a place, the oldest first. Without its gate, only the extender holds a pod back."""
    found = ((pod, each) for pod in pods if (each := pod.in_gang) and pod.waiting and (each.gated or each.request))
    return sorted(found, key=lambda each: (each[0].created_at, each[0].name))


def gang_ask(lease: Lease, pods: Sequence[Pod], now: float) -> Ask | None:
    """None until it is complete. It ranks as the least of its members, and has waited as long as the oldest."""
    record, waiting = lease.gang or GangRecord(), waiting_members(pods)
    sizes = {member.size for _, member in waiting if member.size} or {record.size}
    chosen = [(pod, member) for pod, member in waiting if not member.other_gates][: min(sizes)]
    if len(sizes) > 1 or not 1 < len(chosen) == min(sizes) <= MAX_MEMBERS or now < (record.retry_at or 0):
        return None
    priority, may_preempt = min(pod.priority for pod, _ in chosen), all(pod.may_preempt for pod, _ in chosen)
    members = tuple(member for _, member in chosen)
    return Ask(
        lease.holder, Request(), priority, chosen[0][0].created_at, may_preempt, members=members, avoid=record.avoid
    )


def strays(pods: Sequence[Pod], places: Sequence[Place] = ()) -> list[Pod]:
    """Members without a GPU that are through their gate and have no place. No ledger stops those."""
    seated = {(place.pod_uid, place.id) for place in places}
    loose = (pod for pod in pods if pod.in_gang and not (pod.request or pod.in_gang.gated or pod.leaving))
    return [pod for pod in loose if pod.in_gang and (pod.uid, pod.in_gang.place) not in seated]


def needs_findings(pods: Sequence[Pod]) -> list[str]:
    """The sources to read: none if the members say how many they are, and all are there."""
    members = [member for _, member in waiting_members(pods)]
    complete = all(0 < member.size <= len(members) for member in members)
    return [] if complete else list(dict.fromkeys(source for member in members for source in member.sources))


def decide(facts: WaitFacts) -> Decision:
    decision = _decide(facts)
    if evictions := tuple(Evict(pod, Reason.RELEASED, grace_of(pod, facts.settings)) for pod in strays(facts.pods)):
        return replace(decision, actions=(*evictions, *decision.actions), requeue_at=facts.now + _RETRY)
    return decision


def is_a_gang(facts: WaitFacts) -> bool:
    """Whether it needs a lease."""
    return bool(waiting_members(facts.pods)) and _why_singly(facts) is None


def _decide(facts: WaitFacts) -> Decision:
    lease, now, waiting = facts.lease, facts.now, waiting_members(facts.pods)
    record = lease.gang or GangRecord()
    if waiting and (why := _why_singly(facts)) is not None:
        return Decision(actions=tuple(TellMember(pod, ALONE, note=why) for pod, _ in waiting), together=True)
    if lease.phase is Phase.ENDED:
        delete_at = now if waiting else (lease.time("endedAt") or now) + facts.settings.lease_retention
        if lease.deleting or now < delete_at:
            return Decision(requeue_at=math.inf if lease.deleting else delete_at)
        return Decision(actions=(DeleteLease(),))
    if not lease.is_stored:
        return Decision()
    if lease.deleting or not waiting:
        message = f"None of its members waits any more. {record.last_failure}".strip()
        ended = lease_status.gang_status(
            lease, record, Phase.ENDED, Reason.RELEASED, message, now, endedAt=format_time(now)
        )
        return Decision(ended)
    if record.retry_at and now < record.retry_at:
        return Decision(requeue_at=record.retry_at)
    if facts.pod_goes_first:
        return Decision(requeue_at=now + _HEAD_START_RETRY)
    if facts.ask and len(facts.seats) == _size(facts) > 0:
        return _granting(facts, facts.ask)
    record, choice = replace(record, size=_size(facts), retry_at=None), facts.choice
    reason, message, requeue_at = _why_it_waits(facts, record.size)
    reason, message = choice.explain(reason, message)
    requests = [member.request for _, member in waiting[: record.size or None] if member.request]
    fields = {"gpus": sum(each.gpus or 1 for each in requests), "memory": _joined(map(_asked, requests))}
    fields |= {"priority": (facts.ask and facts.ask.priority) or None, "nomination": choice.pin}
    message = f"{message} {record.last_failure}".strip()
    status = lease_status.gang_status(lease, record, Phase.PENDING, reason, message, now, **fields)
    return Decision(status, choice.drops, min(requeue_at, choice.requeue_at), together=True)


def _size(facts: WaitFacts) -> int:
    """0 if it is not known."""
    return max(member.size for _, member in waiting_members(facts.pods)) or facts.findings.size


def _why_singly(facts: WaitFacts) -> str | None:
    """None if the waiting pods are to start as a gang. Empty if they never were one."""
    waiting, findings, size = waiting_members(facts.pods), facts.findings, _size(facts)
    if not size and findings.unknown_owner:
        return f"gpulease cannot learn a gang's size from this kind of controller. For a gang, set {GANG_SIZE}."
    if not size and facts.now >= waiting[0][0].created_at + _SIZE_PATIENCE:
        return f"The size of its gang could not be learned from its PodGroup. Create that, or set {GANG_SIZE}."
    if size == 1:
        return ""
    if not size or len(waiting) >= size:
        return None
    if findings.leader_first:
        return "Its LeaderWorkerSet makes workers only once the leader is Ready. For a gang, use LeaderCreated."
    if findings.bound_leader_first:
        return "With exclusive topology, its LeaderWorkerSet makes workers only once the leader is bound."
    # A leader is made before its workers, so one that is not among them has never been through admission.
    if (indexes := {pod.labels.get(_WORKER_INDEX) for pod in facts.pods}) and not indexes & {None, "0"}:
        return f"Its leader asks for no GPU, and is not in the gang. For a gang, give the leader {GANG_SIZE}."
    # A Job can have many rounds, so its pods that have succeeded say nothing of those to come.
    controllers = set() if findings.of_job else {pod.controller for pod, _ in waiting} - {""}
    done = sum(pod.phase == "Succeeded" and not pod.deleting and pod.controller in controllers for pod in facts.pods)
    running = sum(pod.in_gang is None and not pod.leaving for pod in facts.pods)
    if len(waiting) + done + running >= size or (findings.remaining is not None and findings.remaining < size):
        return "The rest of its gang runs already, or has finished."
    return None


def _why_it_waits(facts: WaitFacts, size: int) -> tuple[Reason, str, float]:
    """And when to look again."""
    waiting, now = waiting_members(facts.pods), facts.now
    age = now - waiting[0][0].created_at
    look_at = now + min(max(age / 4, _RETRY), _LONGEST_LOOK) if needs_findings(facts.pods) else math.inf
    if len(sizes := {member.size: pod.name for pod, member in reversed(waiting) if member.size}) > 1:
        said = " and ".join(f"{each} on {name}" for each, name in sorted(sizes.items())[:4])
        return (
            Reason.INVALID_REQUEST,
            f"Its members disagree on its size: {said}. Delete those that are wrong.",
            look_at,
        )
    if size > MAX_MEMBERS:
        return Reason.INVALID_REQUEST, f"It has {size} members, and {MAX_MEMBERS} is the most. Split it.", look_at
    if not size:
        return Reason.WAITING_FOR_MEMBERS, "Waiting for its PodGroup, which says how many members it has.", look_at
    if len(waiting) < size:
        missing_at = waiting[-1][0].created_at + facts.settings.gang_start_deadline
        if now < missing_at:
            return Reason.WAITING_FOR_MEMBERS, f"{len(waiting)} of its {size} members exist.", min(look_at, missing_at)
        return (
            Reason.MISSING_MEMBERS,
            f"Only {len(waiting)} of its {size} members exist, and no more are coming.",
            look_at,
        )
    if facts.refusal:
        retry_at = now + _QUEUE_FULL_RETRY if facts.refusal is Reason.TOO_MANY_WAITERS else math.inf
        return facts.refusal, _REFUSALS.get(facts.refusal) or sentence(facts.refusal), min(look_at, retry_at)
    if gates := Counter(gate for _, member in waiting for gate in member.other_gates[:1]):
        gate, count = gates.most_common(1)[0]
        return Reason.WAITING_FOR_MEMBERS, f"The scheduling gate {gate} holds {count} of its members.", look_at
    return Reason.SCHEDULING, "All of its members exist.", look_at


def _granting(facts: WaitFacts, ask: Ask) -> Decision:
    lease, now = facts.lease, round(facts.now, 3)
    places = tuple(
        Place(
            f"{facts.attempt_id}-{number}",
            node,
            devices,
            member.shape,
            member.role,
            member.holder.name,
            member.holder.uid,
        )
        for number, (member, node, devices, _) in enumerate(facts.seats)
    )
    start_by = now + facts.settings.gang_start_deadline
    record = replace(lease.gang or GangRecord(), size=len(places), places=places, start_by=start_by, retry_at=None)
    granted = {"grantId": facts.attempt_id, "grantedAt": format_time(now), "priority": ask.priority or None}
    status, grants = active_status(lease, record, now, **granted), dict[str, list[Grant]]()
    for place in (each for each in places if each.devices):
        grants.setdefault(place.node, []).append(replace(ask.grant(place.id, place.devices, now), gang=len(places)))
    return Decision(actions=(GrantGang(ask, grants, status),)) if grants else Decision(status)


def active_status(lease: Lease, record: GangRecord, now: float, **fields: object) -> Json:
    shares, nodes = [share for each in record.places for share in each.devices], {each.node for each in record.places}
    where = f"{len(nodes)} nodes" if len(nodes) > 1 else "".join(nodes)
    message = f"Holds places for {len(record.places)} of its {record.size} members on {where}."
    if record.start_by:
        message += f" All must be bound by {format_time(math.ceil(record.start_by))}."
    fields |= {"gpus": len(shares), "memory": _joined(format_mib(share.memory_mib) for share in shares)}
    return lease_status.gang_status(lease, record, Phase.ACTIVE, Reason.GRANTED, message, now, **fields)


def _asked(request: Request) -> str:
    if request.memory_mib is not None:
        return format_mib(request.memory_mib)
    return "all" if request.whole else f"{request.memory_percent:g}%"


def _joined(sizes: Iterable[str]) -> str:
    return ",".join(sorted(set(sizes))[:4])
