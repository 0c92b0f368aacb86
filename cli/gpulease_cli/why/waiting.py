"""Why a request waits: the cause that is nearest to success, and the nodes that it could not use."""

from gpulease.model.ask import Ask
from gpulease.model.lease_fields import Phase
from gpulease.model.lease_status import EVICTION_BLOCKED
from gpulease.model.nomination import NominationReason
from gpulease.model.quantities import format_mib
from gpulease.model.reasons import HOPELESS, REFUSALS, Reason, sentence
from gpulease.model.scheduler_message import scheduler_verdict
from gpulease.model.shares import POD, total_mib
from gpulease.rules import placement
from gpulease_cli.describe import holder_name, wish
from gpulease_cli.session import Session
from gpulease_cli.view import View
from gpulease_cli.why.case import Case
from gpulease_cli.why.causes import add_figures
from gpulease_cli.why.explanation import Explanation
from gpulease_cli.why.features import not_offered_lines
from gpulease_cli.why.line import Line
from gpulease_cli.why.survey import Survey, survey
from gpulease_cli.why.wait import Wait
from gpulease_cli.words import listed, span

_OF_SIZE = (Reason.NEVER_FITS, Reason.WAITING_FOR_MEMORY)


def explain_wait(session: Session, wait: Wait, view: View, line: Line, now: float) -> Explanation:
    wanted = f" for {wish(wait.ask.request)}" if wait.ask else ""
    answer = Explanation(wait.holder, Phase.PENDING, wait.reason, f"has waited {span(now - wait.since)}{wanted}")
    if gates := wait.gates:
        answer.reason = "SchedulingGated"
        answer.details.append(f"kube-scheduler leaves it alone while it has the scheduling gate {listed(gates)}.")
        answer.fixes.append("Wait for whoever set the gate, or remove it from spec.schedulingGates.")
    elif wait.ask is None or wait.reason == Reason.INVALID_REQUEST:
        answer.details.append(wait.message)
        answer.fixes.append("Correct the request, and create it again.")
    else:
        case = Case(session, wait.ask, view, survey(wait, wait.ask, view), now, line)
        if view.ledgers is None:
            _from_records(answer, wait, case)
        elif not _nominated(answer, wait.ask, view):
            _from_ledgers(answer, wait, case)
        if answer.reason not in (*HOPELESS, Reason.UNSCHEDULABLE, Reason.WAITING_FOR_PREEMPTION):
            answer.details += filter(None, [_standing(case), line.place_of(wait.holder)])
        if (parts := wait.ask.request.split) and not wait.ask.request.whole and answer.reason in _OF_SIZE:
            names = listed([part.container for part in parts], 8)
            answer.details.append(f"That is the sum of its containers {names}, which must fit on one card together.")
            answer.fixes.append("Put those containers in pods of their own, so that they can use different cards.")
        if wait.ask.after_yield:
            answer.details.append("It replaces a pod that has yielded, so no idle pod yields to it yet.")
            answer.fixes.append("Delete it if you need it now. The next pod counts as demand at once.")
    return answer


def _standing(case: Case) -> str:
    team = case.view.snapshot.standings.team_of(case.ask.holder.namespace)
    if team is None or case.ask.request.lease:
        return ""
    if not team.uid:
        return "Its namespace is in no GPUTeam, so it can only borrow what teams leave free."
    costs = (c for verdict in case.survey.verdicts for c in placement.possible_costs(case.ask.request, verdict.room))
    if any(map(case.survey.left.guarantees, costs)):
        return f"It is inside the guarantee of the GPUTeam {team.name}, so it may reclaim what other teams borrow."
    return f"It is beyond the guarantee of the GPUTeam {team.name}, so it would borrow."


def _from_records(answer: Explanation, wait: Wait, case: Case) -> None:
    if wait.reason in REFUSALS:
        answer.details.append(sentence(Reason(wait.reason)))
        add_figures(answer, Reason(wait.reason), case)
    else:
        _not_about_gpus(answer, wait, case.session)
    answer.details.append("(You may not read GPULedgers, so there are no figures for single cards.)")


def _from_ledgers(answer: Explanation, wait: Wait, case: Case) -> None:
    found, reason = case.survey, case.survey.reason
    if reason is None:
        answer.details.append(
            f"There is GPU room on {listed([verdict.ledger.name for verdict in found.refused_for(None)])}."
        )
        _not_about_gpus(answer, wait, case.session)
        return
    if found.verdicts or not found.ruled_out:
        answer.reason = reason
        answer.details.append(sentence(reason) if found.verdicts else "No node has published a GPU.")
        add_figures(answer, reason, case)
        rooms = ((verdict.ledger, verdict.room) for verdict in found.verdicts)
        answer.details += not_offered_lines(case.ask.request, rooms)
        if wait.reason == Reason.UNSCHEDULABLE and wait.scheduler_message:
            answer.details.append(f"Besides, kube-scheduler says: {wait.message}")
    else:
        answer.reason = Reason.UNSCHEDULABLE
        answer.details.append("It may run on none of the GPU nodes.")
    _add_ruled_out(answer, found)


def _not_about_gpus(answer: Explanation, wait: Wait, session: Session) -> None:
    """There is room, or nothing says that there is none."""
    if wait.reason == Reason.WAITING_FOR_PREEMPTION and not answer.details:
        answer.details.append(wait.message)
    elif wait.reason == Reason.UNSCHEDULABLE or "Insufficient" in wait.scheduler_message:
        answer.reason = Reason.UNSCHEDULABLE
        said = scheduler_verdict(wait.scheduler_message) or wait.message
        answer.details.append(f"kube-scheduler says: {said}" if wait.holder.kind == POD else said)
        answer.fixes.append("Change what that names: CPU or RAM requests, selectors, tolerations or volumes.")
    else:
        part = "scheduler" if wait.holder.kind == POD else "operator"
        answer.reason = Reason.SCHEDULING
        answer.details.append(f"The {part} has not got to it yet, or others in the queue are ahead of it.")
        answer.fixes.append(f"If this lasts, check the {part}: {session.hint('doctor')}")


def _add_ruled_out(answer: Explanation, found: Survey) -> None:
    for cause, verdicts in found.ruled_out.items():
        answer.details.append(f"Not on {listed([verdict.ledger.name for verdict in verdicts])}: {cause}.")
        if roomy := [verdict.ledger.name for verdict in verdicts if verdict.reason is None]:
            answer.fixes.append(f"Let it use {listed(roomy)}, where it fits now but {cause}.")


def _nominated(answer: Explanation, ask: Ask, view: View) -> bool:
    """Adds the room that is kept for it. True if a preemption is the whole story."""
    leases = {lease.holder: lease for lease in view.leases.values()}
    for ledger in view.ledgers.values() if view.ledgers else ():
        for nomination in (nomination for nomination in ledger.nominations if nomination.holder.uid == ask.holder.uid):
            room = f"{format_mib(total_mib(nomination.devices))} on {ledger.name}"
            if nomination.reason is NominationReason.STARVATION:
                answer.details.append(f"It has waited long, so {room} is kept for it as it comes free.")
                return False
            answer.reason = Reason.WAITING_FOR_PREEMPTION
            if nomination.target:
                room = "Room in its quota or under its team's limit"
            answer.details.append(f"{room} is kept for it, and is its own once these have stopped:")
            for victim in filter(None, map(ledger.grant, nomination.victims)):
                blocker = own.status.warning(EVICTION_BLOCKED) if (own := leases.get(victim.holder)) else ""
                held = f"{format_mib(victim.memory_mib)}, priority {victim.priority}"
                held += ", being moved" if victim.id in nomination.moved else ""
                answer.details.append(f"  {holder_name(victim.holder)} ({held}) {blocker}".rstrip())
            return True
    return False
