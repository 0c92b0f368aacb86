"""A lease that was granted: what it holds, what keeps its pod from starting, or why it ended."""

from gpulease.model import lease_status, names
from gpulease.model.grant import Grant, ParkState
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.names import Json
from gpulease.model.pod import Pod
from gpulease.model.quantities import format_mib
from gpulease.model.reasons import Reason
from gpulease.rules.stalls import stall_of
from gpulease_cli.describe import granted, holder_name, is_waking
from gpulease_cli.session import Session
from gpulease_cli.view import View
from gpulease_cli.why.explanation import Explanation
from gpulease_cli.words import listed, span

_AFTER_AN_ENDING = {
    Reason.EXPIRED: "Next time, ask for a longer ttl or renew before the end.",
    Reason.PREEMPTED: "Use a higher PriorityClass, or a controller that makes the pod again.",
    Reason.YIELDED: "Start it again when you need it, or give yield-when-idle a longer time.",
    Reason.RECLAIMED: "Stay inside your team's guarantee, or add gpulease.io/park to keep its state next time.",
    Reason.MOVED: "Nothing: its controller makes another pod, for which room is kept.",
    Reason.DRAINED: "Create it again; it goes to another card.",
    Reason.NODE_LOST: "Create it again; it goes to another node.",
    Reason.GPU_FAILED: "Create it again; it goes to another card.",
    Reason.OVER_BUDGET: "Ask for more memory, or size the program by $GPULEASE_MEMORY_MIB.",
    Reason.WAKE_FAILED: "Create it again. Its GPU state could not be brought back.",
    Reason.WAKE_DEADLINE: "Create it again; it goes to any card with room. An admin can raise parking.wakeDeadline.",
    Reason.START_DEADLINE: "Ask `why` of its gang, whose lease says which member could not start.",
    Reason.GRANT_LOST: "Create it again, and it gets a new grant.",
}


def explain_granted(session: Session, lease: Lease, pod: Json | None, view: View, now: float) -> Explanation:
    if lease.phase is Phase.ACTIVE:
        answer = _active(session, lease, view, now)
        _add_unstarted(answer, pod)
        return answer
    return _parked(session, lease, view, now) if lease.phase is Phase.PARKED else _ending(lease, now)


def _ago(moment: float | None, now: float) -> str:
    return "" if moment is None else f" {span(now - moment)} ago"


def _active(session: Session, lease: Lease, view: View, now: float) -> Explanation:
    answer = Explanation(lease.holder, lease.phase, Reason.GRANTED, f"holds {granted(lease)}")
    ledger = view.ledgers.get(lease.node) if view.ledgers else None
    for share in lease.status.devices:
        card = ledger.card(share.uuid) if ledger else None
        name = f"GPU {card.index} ({card.model}, {share.uuid})" if card else share.uuid
        use = "" if share.used_mib is None else f", {format_mib(share.used_mib)} used"
        use += f", {share.utilisation}% busy" if share.utilisation else ""
        answer.details.append(f"{name}: {format_mib(share.memory_mib)} granted{use}.")
        if card and card.utilisation > share.utilisation:
            answer.details.append(f"  With its neighbours' work, the card is {card.utilisation}% busy.")
    if stall := stall_of(lease, ledger.grant(lease.grant_id) if ledger else None):
        answer.reason = stall.reason
        answer.summary += f", and has waited {span(now - stall.since)} to grow"
        back = session.hint(f"resize {lease.holder.name} --memory {lease.status.memory}", lease.namespace)
        answer.fixes.append("Stop or park a pod on its cards, or in its quota. It cannot move to other cards.")
        answer.fixes += [f"To stop waiting: {back}"] if lease.status.is_true(lease_status.RESIZING) else []
    if lease.status.max_mib:
        certain, most = format_mib(lease.status.certain_mib), format_mib(lease.status.max_mib)
        answer.details.append(
            f"It is elastic: {certain} is certain, {lease.status.memory} is booked, and {most} is its maximum."
        )
    outer = view.leases.get(name := lease.status.reservation, lease.namespace)
    inside = f", {'with its gang' if outer and outer.gang else 'inside the reservation'} {name}" if name else ""
    answer.details.append(f"It was granted{_ago(lease.status.granted_at, now)}{inside}.")
    if since := lease_status.idle_since(lease):
        answer.details.append(f"It has done no GPU work for {span(now - since)}.")
    if lease.status.borrowed:
        answer.details.append("It is borrowed, so a team that is inside its guarantee may reclaim its room.")
    elif team := lease.status.team:
        answer.details.append(f"It is inside the guarantee of the GPUTeam {team}.")
    if lease.is_reservation:
        pods = [
            other.holder.name
            for other in view.leases.values()
            if other.has_grant and (other.namespace, other.status.reservation) == (lease.namespace, lease.name)
        ]
        answer.details.append(f"Inside it: {listed(sorted(pods), 8) or 'no pod'}.")
    if lease.deadline is not None and lease.deadline > now:
        renew = session.hint(f"renew {lease.holder.name}", lease.namespace)
        answer.details.append(f"It expires in {span(lease.deadline - now)}. To keep it: {renew}")
    elif lease.deadline is not None:
        answer.details.append(f"It expired {span(now - lease.deadline)} ago, and is about to be ended.")
    if overuse := lease.status.warning("OverBudget"):
        answer.details.append(overuse)
        answer.fixes.append(_AFTER_AN_ENDING[Reason.OVER_BUDGET])
    answer.details += filter(
        None, (lease.status.warning(kind) for kind in ("Uncapped", "CapBypassed", "Resizing", "GrowthRefused"))
    )
    for kind in (lease_status.PARKABLE, lease_status.PARKED):
        answer.details += [found.message] if (found := lease.status.condition(kind)) and found.message else []
    if blocker := lease.status.warning("EvictionBlocked"):
        answer.details.append(f"It is due to be evicted. {blocker}")
    return answer


def _parked(session: Session, lease: Lease, view: View, now: float) -> Explanation:
    answer = Explanation(lease.holder, lease.phase, lease.reason, f"was parked{_ago(lease.status.parked_at, now)}")
    answer.details += [lease.status.message, f"When it wakes, it gets {granted(lease)} back."]
    if not is_waking(lease):
        answer.fixes.append(f"To wake it now: {session.hint(f'wake {lease.holder.name}', lease.namespace)}")
        return answer
    ledger = view.ledgers.get(lease.node) if view.ledgers else None
    grant, cards = ledger.grant(lease.grant_id) if ledger else None, {share.uuid for share in lease.status.devices}
    if lease.status.wake_at:
        answer.details.append(f"It has wanted to wake for {span(now - lease.status.wake_at)}.")
    if ledger and grant:
        for other in ledger.outer_grants if grant.vacated else ():
            if mib := sum(share.memory_mib for share in other.devices if share.uuid in cards):
                own = view.namespace is None or other.holder.namespace == lease.namespace
                who = holder_name(other.holder) if own else "a holder of another namespace"
                answer.details.append(f"On its cards, {who} has {format_mib(mib)} at priority {other.priority}.")
    if lease.reason == Reason.WAITING_FOR_QUOTA:
        answer.fixes.append("Stop or park another pod of the namespace, or have its GPUQuota raised.")
    elif lease.reason not in (Reason.WAKING, Reason.WAITING_FOR_PREEMPTION):
        if ledger and grant and any(_takes_turns(other, grant) for other in ledger.grants):
            answer.fixes.append("Wait: a pod of its own rank that parks gives way once its turn is over.")
        answer.fixes.append("Stop or park a pod on its cards. It cannot move to others with its state.")
    return answer


def _takes_turns(holder: Grant, sleeper: Grant) -> bool:
    is_equal = holder.priority == sleeper.priority and holder.shares_a_card_with(sleeper)
    return is_equal and holder.parks and holder.park_state is ParkState.AWAKE


def _ending(lease: Lease, now: float) -> Explanation:
    if lease.phase is Phase.REVOKING:
        summary = f"was told to stop{_ago(lease.status.revoked_at, now)}"
    else:
        summary = f"lost its lease{_ago(lease.status.ended_at, now)}"
        if lease.reason not in _AFTER_AN_ENDING:
            summary = f"ended{_ago(lease.status.ended_at, now)}"
    answer = Explanation(lease.holder, lease.phase, lease.reason, summary)
    answer.details += filter(None, [lease.status.message, lease.status.warning("EvictionBlocked")])
    granted_at, ended_at = lease.status.granted_at, lease.status.ended_at
    if lease.phase is Phase.REVOKING:
        answer.details.append(f"It keeps {granted(lease)} until its processes are gone.")
    elif granted_at and ended_at:
        answer.details.append(f"It held {granted(lease)} for {span(ended_at - granted_at)}.")
    if peak := lease.peak_mib:
        answer.details.append(f"The most that it was seen to use on a card is {format_mib(peak)}.")
    if lease.reason == Reason.EXPIRED and lease.spec.ttl:
        answer.details.append(f"Its ttl was {lease.spec.ttl}.")
    if lease.reason in _AFTER_AN_ENDING:
        answer.fixes.append(_AFTER_AN_ENDING[Reason(lease.reason)])
    return answer


def explain_unrecorded(session: Session, body: Json) -> Explanation:
    """A pod that has stopped waiting, where its lease does not say so yet or is gone."""
    pod, notes = Pod.from_json(body), body["metadata"].get("annotations") or {}
    if pod.leaving:
        reason = {"Succeeded": Reason.POD_SUCCEEDED, "Failed": Reason.POD_FAILED}.get(pod.phase, Reason.POD_DELETED)
        return Explanation(pod.holder, Phase.ENDED, reason, "has ended")
    sizes = " + ".join(format_mib(int(mib)) for mib in notes.get(names.GRANT_MEMORY_MIB, "0").split(","))
    answer = Explanation(pod.holder, Phase.ACTIVE, Reason.GRANTED, f"holds {sizes} on {pod.node}")
    if not pod.grant_id:
        answer = Explanation(pod.holder, Phase.PENDING, Reason.GRANT_LOST, f"was put on {pod.node} without a grant")
    answer.details.append(f"Its lease is not up to date. If that lasts, check the operator: {session.hint('doctor')}")
    _add_unstarted(answer, body)
    return answer


def _add_unstarted(answer: Explanation, pod: Json | None) -> None:
    """A pod can be Pending with its grant: at the start gate, or while its image is pulled."""
    status = (pod or {}).get("status") or {}
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    for container in containers:
        if waiting := container.get("state", {}).get("waiting"):
            said = ": ".join(filter(None, (waiting.get("reason"), waiting.get("message"))))
            answer.details.append(f"The container {container['name']} is not running. The kubelet says: {said}")
    if status.get("phase") == "Pending" and not containers:
        answer.details.append("The node's kubelet has not started it yet.")
