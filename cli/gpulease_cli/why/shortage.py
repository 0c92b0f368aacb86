"""A request that would fit if others left: how near it comes, who is in the way, and what would get it in."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from gpulease.model.ask import Ask
from gpulease.model.grant import Grant
from gpulease.model.ledger import Scope
from gpulease.model.names import REQUEST_PREFIX
from gpulease.model.quantities import format_mib
from gpulease.model.reasons import Reason
from gpulease.model.shares import POD
from gpulease.planner.answers import Fits, FitsAfter
from gpulease.planner.plan import plan
from gpulease.rules import booking, placement
from gpulease.rules.ranking import kept_for_replacements, nominations_ahead
from gpulease.rules.room import CardRoom
from gpulease_cli.describe import holder_name
from gpulease_cli.why.case import MOST_NODES, Case
from gpulease_cli.why.explanation import Explanation
from gpulease_cli.why.survey import Verdict
from gpulease_cli.words import counted, listed, span

DO_NOTHING = "Do nothing: it starts by itself when room comes free."


class _Candidate(NamedTuple):
    """A node on which the request would fit if others left."""

    missing_mib: int
    verdict: Verdict
    cards: list[CardRoom]  # those on which it comes nearest


def explain_shortage(answer: Explanation, reason: Reason, case: Case) -> None:
    request = case.ask.request
    candidates = list(_candidates(case.survey.refused_for(reason), case))
    if not candidates:
        answer.fixes.append("Ask for less. Otherwise it starts by itself when room comes free.")
        return
    candidates.sort(key=lambda candidate: candidate.missing_mib)
    for candidate in candidates[:MOST_NODES]:
        for card in [card for card in candidate.cards if any(placement.shortfall(request, card))][:2]:
            answer.details += _card_lines(candidate.verdict, card, case)
    if len(candidates) > MOST_NODES:
        answer.details.append(f"It is no nearer on {counted(len(candidates) - MOST_NODES, 'other node')}.")
    if reason is Reason.WAITING_FOR_COMPUTE:
        most = max(min(card.free_compute for card in candidate.cards) for candidate in candidates)
        answer.fixes.append(f"Ask for {most}% compute or less." if most > 0 else "Ask for no compute.")
    elif (most := max(_largest_fit(candidate.verdict, case) for candidate in candidates)) > 0:
        answer.fixes.append(f"Ask for {format_mib(most)} or less{' per GPU' if request.gpus else ''}: that fits now.")
    if soonest := case.line.estimate(case.ask, (candidate.verdict.ledger for candidate in candidates), case.now):
        wait, last = span(soonest[0] - case.now), holder_name(soonest[1])
        answer.fixes.append(f"Wait {wait}: it fits once {last} expires, unless renewed.")
    if not request.lease:
        answer.fixes += [*_parking_fix(case), *_priority_fix(candidates, case)]
    closed = [verdict.ledger.name for verdict in case.survey.verdicts if _fits_if_uncordoned(verdict, case)]
    if closed:
        answer.fixes.append(f"Have an admin uncordon {listed(closed)}, where it would fit.")
    answer.fixes.append(DO_NOTHING)


def _candidates(verdicts: list[Verdict], case: Case) -> Iterator[_Candidate]:
    for verdict in verdicts:
        if nearest := placement.nearest_cards(case.ask.request, verdict.room):
            yield _Candidate(nearest[0], verdict, nearest[1])


def _largest_fit(verdict: Verdict, case: Case) -> int:
    """The most memory per card with which the same request would be granted here."""
    request, budget = case.ask.request, case.survey.left
    sizes = {card.free.least(card.left_by_rights).memory_mib for card in verdict.room.cards}
    for mib in sorted((mib for mib in sizes if mib > 0), reverse=True):
        if placement.choose(replace(request, memory_mib=mib, memory_percent=None), verdict.room, budget):
            return mib
    return 0


def _rivals(verdict: Verdict) -> tuple[Grant, ...]:
    reservation = verdict.room.reservation
    return verdict.ledger.inside(reservation) if reservation else verdict.ledger.outer_grants


def _card_lines(verdict: Verdict, card: CardRoom, case: Case) -> Iterator[str]:
    ledger, request = verdict.ledger, case.ask.request
    free, need = max(0, card.free_mib), placement.need_mib(request, card)
    place = f"{ledger.name}, GPU {card.index}" + (f", inside {request.lease}" if request.lease else "")
    if not any(placement.shortfall(request, card._replace(left_by_rights=None))):
        yield f"{place} has the room now, but not once its parked pods wake."
    elif need > free:
        room = f"{format_mib(free)} of {format_mib(card.size_mib)}" if free else f"none of {format_mib(card.size_mib)}"
        yield f"{place}: {room} is free, {format_mib(need - free)} too little."
    else:
        yield f"{place}: {max(0, card.free_compute)}% of its compute is free, and {request.compute}% is needed."
    shares = [(share, grant) for grant in _rivals(verdict) for share in grant.devices if share.uuid == card.uuid]
    shares.sort(key=lambda candidate: -candidate[0].memory_mib)
    if holders := [
        f"{holder_name(grant.holder)} ({format_mib(share.memory_mib)})" for share, grant in shares if share.memory_mib
    ]:
        yield f"  Held by {listed(holders)}."
    if request.lease:
        return
    if card.left_by_rights and any(placement.shortfall(request, card._replace(free_mib=card.size_mib))):
        rights = case.view.snapshot.rights.against(case.ask, ledger)
        sleepers = [
            holder_name(right.holder) for right in rights if any(share.uuid == card.uuid for share in right.shares)
        ]
        left = format_mib(max(card.left_by_rights.memory_mib, 0))
        yield f"  The right of return of {listed(sleepers)} leaves {left} to a request that would not give way."
    if (stored := ledger.card(card.uuid)) and stored.unaccounted_mib:
        yield f"  {format_mib(stored.unaccounted_mib)} is in use without a grant, by host processes or overuse."
    if kept_mib := sum(
        share.memory_mib for share in kept_for_replacements(ledger, case.ask) if share.uuid == card.uuid
    ):
        yield f"  {format_mib(kept_mib)} is kept for the replacement of a pod that is being moved."
    for nomination in nominations_ahead(ledger, case.ask):
        for share in (share for share in nomination.devices if share.uuid == card.uuid):
            yield f"  {format_mib(share.memory_mib)} is kept for {holder_name(nomination.holder)}, which is ahead."


def _parking_fix(case: Case) -> list[str]:
    """Asks the planner whether only parked pods' rights of return keep out a pod that does not park."""
    ask, snapshot = case.ask, case.view.snapshot
    nodes = [verdict.ledger.name for verdict in case.survey.verdicts]

    def gets_in(asking: Ask) -> bool:
        return isinstance(plan(snapshot, asking, nodes, keep=False), Fits | FitsAfter)

    if ask.holder.kind != POD or gets_in(ask) or not gets_in(ask.with_request(replace(ask.request, park=True))):
        return []
    return [f'Add the annotation {REQUEST_PREFIX}park: "true". It then takes turns with the pods that park there.']


def _priority_fix(candidates: list[_Candidate], case: Case) -> list[str]:
    """Asks the planner whether holders would give way to it as it is, and then under each PriorityClass."""
    ask, nodes = case.ask, [candidate.verdict.ledger.name for candidate in candidates]

    def displaces(priority: int) -> bool:
        urgent = replace(ask, priority=priority, may_preempt=True)
        return isinstance(plan(case.view.snapshot, urgent, nodes, keep=False), FitsAfter)

    if displaces(ask.priority):
        if not ask.may_preempt:
            return ["Use a PriorityClass without preemptionPolicy: Never; the holders have a lower priority."]
        return [
            "It outranks the holders. If none is evicted, preemption is off or a PodDisruptionBudget protects them."
        ]
    classes = case.view.classes.items if case.view.classes else {}
    for name, known in sorted(classes.items(), key=lambda item: (item[1].value, item[0])):
        if (
            known.value > ask.priority
            and known.may_preempt
            and not name.startswith("system-")
            and displaces(known.value)
        ):
            return [f"If it is more urgent than the holders, use the PriorityClass {name}."]
    return []


def _fits_if_uncordoned(verdict: Verdict, case: Case) -> bool:
    opened = replace(verdict.ledger, cordon=Scope(), drain=Scope())
    if verdict.trouble or opened == verdict.ledger:
        return False
    return booking.fits_now(case.ask, opened, case.survey.left)
