"""For each reason to wait: the figures behind it, and what would end it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from gpulease.model.account import Cost
from gpulease.model.card import Health
from gpulease.model.cards import CARD, format_cards
from gpulease.model.lease_fields import Phase
from gpulease.model.ledger import MAX_GRANTS, Ledger
from gpulease.model.links import Link
from gpulease.model.names import ENABLED_LABEL, REQUEST_PREFIX
from gpulease.model.quantities import format_mib
from gpulease.model.quota import MAX_CHARGES, Quota
from gpulease.model.reasons import Reason
from gpulease.model.shares import total_mib
from gpulease.rules import placement
from gpulease_cli.describe import card_trouble, granted, shares_by_node
from gpulease_cli.why.case import MOST_NODES, Case
from gpulease_cli.why.explanation import Explanation
from gpulease_cli.why.features import how_to_do_without
from gpulease_cli.why.shortage import explain_shortage
from gpulease_cli.why.survey import Survey
from gpulease_cli.words import counted, listed

ACCOUNT_REASONS = (
    Reason.WAITING_FOR_QUOTA,
    Reason.EXCEEDS_QUOTA,
    Reason.WAITING_FOR_TEAM_LIMIT,
    Reason.EXCEEDS_TEAM_LIMIT,
)
CARDS_ARE_FULL_TOO = "Besides, the cards have no room for it now. It needs room in both."


def add_figures(answer: Explanation, reason: Reason, case: Case) -> None:
    if explain := _CAUSES.get(reason):
        explain(answer, reason, case)
    if reason in ACCOUNT_REASONS:
        _add_full_cards(answer, case)
    elif reason in (Reason.NO_MATCHING_GPU, Reason.NEVER_FITS, Reason.WAITING_FOR_MEMORY):
        _add_instances(answer, case)


def models_lines(ledgers: Iterable[Ledger]) -> list[str]:
    models = Counter(card.model for ledger in ledgers for card in ledger.cards if card.health is not Health.EXCLUDED)
    return [f"The cards are {listed([f'{n} x {model}' for model, n in models.most_common()], 8)}."] if models else []


def _add_full_cards(answer: Explanation, case: Case) -> None:
    """The planner names an account before the cards, and more room in the account alone would not help."""
    request = case.ask.request
    if not case.survey.verdicts or any(placement.choose(request, verdict.room) for verdict in case.survey.verdicts):
        return
    verdicts = [verdict._replace(reason=placement.why_not(request, verdict.room)) for verdict in case.survey.verdicts]
    for_cards = case._replace(survey=Survey(case.survey.left, verdicts))
    answer.details.append(CARDS_ARE_FULL_TOO)
    if reason := for_cards.survey.reason:
        of_account, answer.fixes = answer.fixes, []
        add_figures(answer, reason, for_cards)
        # Only the cards' own advice names a size that both they and the account have room for.
        answer.fixes = [fix for fix in of_account if not fix.startswith("Ask for")] + answer.fixes


def _add_instances(answer: Explanation, case: Case) -> None:
    """MIG instances look like free GPUs, and take only some requests."""
    request, verdicts = case.ask.request, case.survey.verdicts
    cards = (card for verdict in verdicts for card in verdict.room.cards if card.free_mib > 0)
    free = [card for card in cards if card.instance and not placement.takes_instance(request, card.instance.profile)]
    if largest := max(free, key=lambda card: card.free_mib, default=None):
        assert largest.instance is not None
        answer.details.append(
            f"There is room on {counted(len(free), 'MIG instance')}. Those take a request that names their profile, or "
            "one for an amount of memory on one card with no compute."
        )
        answer.fixes.insert(
            0,
            f"If {format_mib(largest.free_mib)} of an instance will do, ask for that amount, or for "
            f"{REQUEST_PREFIX}models: {largest.instance.profile}",
        )
    for ledger in (verdict.ledger for verdict in verdicts[:MOST_NODES]):
        unused = (card for card in ledger.cards if card.health is Health.EXCLUDED)
        if not any(card.instance for card in ledger.cards) and (card := next(unused, None)):
            answer.details.append(f"{ledger.name}, GPU {card.index} takes no pods: {card.reason}.")


def _quota(answer: Explanation, reason: Reason, case: Case) -> None:
    request, namespace = case.ask.request, case.ask.holder.namespace
    sizes = (placement.smallest_mib(request, verdict.room) for verdict in case.survey.verdicts)
    need = min(filter(None, sizes), default=(request.memory_mib or 0) * (request.gpus or 1))
    for quota in (account for account in case.view.snapshot.accounts(case.ask) if isinstance(account, Quota)):
        name, left = f"The GPUQuota {quota.name}", quota.headroom
        if not quota.swept:
            answer.details.append(f"{name} is new, and admits nothing until the operator has counted what is held.")
            answer.fixes.append(f"If this lasts, check the operator: {case.session.hint('doctor')}")
        if left.leases < 1:
            answer.details.append(f"{name} allows {counted(quota.leases, 'lease')}, and has {len(quota.charges)}.")
            answer.fixes.append(f"Have an admin raise spec.leases of {quota.name} to {len(quota.charges) + 1}.")
        if quota.memory_mib < math.inf and (not need or quota.used_mib + need > quota.memory_mib):
            limit, used = format_mib(int(quota.memory_mib)), format_mib(quota.used_mib)
            needs = f"; this needs {format_mib(need)}" if need else ""
            answer.details.append(f"{name} allows {limit}, of which {used} is taken{needs}.")
            enough = f" to {format_mib(quota.used_mib + need)}" if need else ""
            answer.fixes.append(f"Have an admin raise spec.memory of {quota.name}{enough}.")
        if left.refusal(Cost(need, 1)) is Reason.WAITING_FOR_QUOTA and not quota.preempt_within and _outranks_own(case):
            gain = "so that idle holders and lower priorities give way"
            answer.fixes.append(f"Have an admin set spec.preemptWithin on {quota.name}, {gain}.")
    budget = case.survey.left.budget_mib
    if (request.gpus or 1) <= budget < math.inf:
        per_card = format_mib(int(budget) // (request.gpus or 1))
        answer.fixes.insert(
            0, f"Ask for {per_card} or less{' per GPU' if request.gpus else ''}: the quota has that left."
        )
    charged = [
        lease
        for lease in case.view.leases.values()
        if lease.namespace == namespace
        and lease.has_grant
        and lease.phase is not Phase.PARKED
        and not lease.status.reservation
    ]
    if charged and reason is Reason.WAITING_FOR_QUOTA:
        sized = sorted(
            ((total_mib(share for _, share in shares_by_node(lease)), lease.holder.name) for lease in charged),
            reverse=True,
        )
        holders = listed([f"{name} ({format_mib(mib)})" for mib, name in sized])
        answer.fixes.append(f"End other leases of the namespace. It has {holders}.")


def _outranks_own(case: Case) -> bool:
    """A user who may not read ledgers cannot tell which holders are idle now, only which have offered to yield."""
    own = (
        lease for lease in case.view.leases.values() if lease.namespace == case.ask.holder.namespace and lease.has_grant
    )
    return any(lease.status.priority + (not lease.spec.yield_when_idle) <= case.ask.priority for lease in own)


def _team_limit(answer: Explanation, reason: Reason, case: Case) -> None:
    team = case.view.snapshot.standings.team_of(case.ask.holder.namespace)
    if team is None or not team.has_limit:
        answer.fixes.append("End other leases of the team, or have an admin raise the limit of its GPUTeam.")
        return
    rooms = (verdict.room for verdict in case.survey.refused_for(reason))
    needs = [team.by_entry(cards) for room in rooms for cards in placement.possible_costs(case.ask.request, room)]
    if not team.swept:
        answer.details.append(f"The limit of {team.name} is new, and admits nothing until the operator has counted.")
    for at, (entry, held) in enumerate(zip(team.entries, team.used, strict=True)):
        if (need := min((need[at] for need in needs if need[at]), default=0)) and held + need > entry.limit:
            most, has, wants = map(format_cards, (entry.limit, held, need))
            answer.details.append(
                f"{team.name} may have {most} cards ({entry.title}) and has {has}; this needs {wants}."
            )
            answer.fixes.append(f"Have an admin raise that limit to {math.ceil((held + need) * 100 / CARD) / 100:g}.")
    if reason is Reason.WAITING_FOR_TEAM_LIMIT:
        answer.fixes.append("End other leases of the team. Those that are idle or have a lower priority give way.")


def _unavailable(answer: Explanation, reason: Reason, case: Case) -> None:
    verdicts = case.survey.refused_for(reason)
    for verdict in verdicts[:MOST_NODES]:
        ledger, causes = verdict.ledger, dict[str, list[str]]()
        for closed in verdict.room.closed_cards:
            if placement.fits_when_empty(case.ask.request, closed) and (card := ledger.card(closed.uuid)):
                cause = card_trouble(ledger, card) or verdict.trouble or "its reservation is ending"
                causes.setdefault(cause, []).append(str(card.index))
        answer.details += [f"{ledger.name}, GPU {listed(cards, 8)}: {cause}." for cause, cards in causes.items()]
        if causes.keys() & {"cordoned", "draining", "drained"}:
            answer.fixes.append(f"Have an admin open it again: {case.session.hint(f'uncordon {ledger.name}')}")
    if len(verdicts) > MOST_NODES:
        answer.details.append(f"The same on {counted(len(verdicts) - MOST_NODES, 'more node')}.")
    answer.fixes = answer.fixes or [f"Have an admin look at the nodes: {case.session.hint('doctor')}"]


def _never_fits(answer: Explanation, reason: Reason, case: Case) -> None:
    request, count = case.ask.request, case.ask.request.gpus or 1
    sizes = [
        sorted(card.size_mib for card in room.all_cards if placement.allows(request, card))[::-1]
        for room in (verdict.room for verdict in case.survey.verdicts)
    ]
    most, unlinked = max(map(len, sizes), default=0), replace(request, link=Link.NONE)
    if request.link and any(placement.possible_costs(unlinked, verdict.room) for verdict in case.survey.verdicts):
        answer.details.append(f"No node has {count} such cards of which each pair has the link {request.link}.")
        answer.fixes.append("Remove gpulease.io/link, and it gets the best-connected cards that are free.")
    elif largest := max((mib[count - 1] for mib in sizes if len(mib) >= count), default=0):
        cards = "The largest card has" if count == 1 else f"On the best node, {count} cards have"
        answer.details.append(f"{cards} {format_mib(largest)} to grant.")
        answer.fixes.append(f"Ask for {format_mib(largest)} or less. The memory is per GPU, so more needs more gpus.")
    elif most:
        answer.details.append(f"All cards must be on one node, and the most on one node is {most}.")
        answer.fixes.append(f"Ask for {counted(most, 'GPU')} or fewer.")
    else:
        answer.fixes.append("Ask for less memory per GPU, or for fewer GPUs.")


def _no_match(answer: Explanation, reason: Reason, case: Case) -> None:
    answer.details += models_lines(verdict.ledger for verdict in case.survey.verdicts)
    request = case.ask.request
    if request.models or request.exclude_models:
        answer.fixes.append("Name a model that exists. Whole words match, so A10 is not A100.")
    if request.card_memory:
        answer.fixes.append("Lower gpulease.io/card-memory. It is compared with the total that nvidia-smi shows.")
    if request.uuids or request.exclude_uuids:
        answer.fixes.append(f"Name a card that exists; `{case.session.hint('top -o yaml')}` lists the UUIDs.")


def _not_offered(answer: Explanation, reason: Reason, case: Case) -> None:
    answer.fixes.append(how_to_do_without(case.ask.request))
    if case.ask.request.lease:
        answer.fixes.append("Make the reservation again, with a nodeSelector or models that keep it off these cards.")
    answer.fixes.append(f"Have an admin look at the nodes' self-tests: {case.session.hint('doctor')}")


def _no_gpus(answer: Explanation, reason: Reason, case: Case) -> None:
    answer.fixes.append(
        f"Have an admin label the GPU nodes {ENABLED_LABEL}=true, and run {case.session.hint('doctor')}"
    )


def _reservation(answer: Explanation, reason: Reason, case: Case) -> None:
    name, namespace = case.ask.request.lease or "", case.ask.holder.namespace
    lease = case.view.leases.get(name, namespace)
    if lease is None:
        answer.details.append(f"The namespace {namespace} has no GPULease {name}.")
        answer.fixes.append(f"Make it: {case.session.hint(f'reserve {name} --memory SIZE', namespace)}")
    elif not lease.is_reservation:
        answer.details.append(f"{name} is the lease of the pod {lease.holder.name}, and not a reservation.")
        answer.fixes.append("Name a GPULease that you made yourself.")
    elif lease.phase is not Phase.ACTIVE:
        answer.details.append(f"The reservation {name} is {lease.phase} ({lease.reason}).")
        answer.fixes.append(f"See {case.session.hint(f'why lease/{name}', namespace)}")
    else:
        compute = max((share.compute for share in lease.status.devices), default=0)
        with_compute = f", with {compute}% compute" if case.ask.request.compute else ""
        answer.details.append(f"The reservation {name} holds {granted(lease)}{with_compute}.")
        if reason is Reason.EXCEEDS_RESERVATION:
            answer.fixes.append("Ask for no more than that, or make a larger reservation.")
        else:
            answer.fixes.append(f"Let the pod run on {lease.node}.")


def _at_a_limit(answer: Explanation, reason: Reason, case: Case) -> None:
    limits = {
        Reason.TOO_MANY_GRANTS: f"A node holds at most {MAX_GRANTS} grants. Ask for fewer, larger shares.",
        Reason.TOO_MANY_CHARGES: f"A quota tracks at most {MAX_CHARGES} leases. Use more namespaces, or reservations.",
        Reason.TOO_MANY_WAITERS: "Have an admin raise the chart value queue.maxWaiters.",
    }
    answer.fixes.append(limits[reason])


_CAUSES: dict[Reason, Callable[[Explanation, Reason, Case], None]] = {
    Reason.WAITING_FOR_MEMORY: explain_shortage,
    Reason.WAITING_FOR_COMPUTE: explain_shortage,
    Reason.WAITING_FOR_QUOTA: _quota,
    Reason.EXCEEDS_QUOTA: _quota,
    Reason.WAITING_FOR_TEAM_LIMIT: _team_limit,
    Reason.EXCEEDS_TEAM_LIMIT: _team_limit,
    Reason.GPUS_UNAVAILABLE: _unavailable,
    Reason.NEVER_FITS: _never_fits,
    Reason.NO_MATCHING_GPU: _no_match,
    Reason.NOT_OFFERED: _not_offered,
    Reason.NO_GPUS: _no_gpus,
    Reason.WAITING_FOR_RESERVATION: _reservation,
    Reason.EXCEEDS_RESERVATION: _reservation,
    Reason.TOO_MANY_GRANTS: _at_a_limit,
    Reason.TOO_MANY_CHARGES: _at_a_limit,
    Reason.TOO_MANY_WAITERS: _at_a_limit,
}
