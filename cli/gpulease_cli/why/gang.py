"""A gang, as one thing: what it waits for or holds, and how far each member has got."""

import math
from collections import Counter

from gpulease.model.gang import GangRecord
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.names import GANG, TRANSLATE_LABEL
from gpulease.model.pod import Pod
from gpulease.model.quantities import format_mib
from gpulease.model.reasons import HOPELESS, Reason
from gpulease.model.shares import LEASE, Holder, total_mib
from gpulease.model.store import key_of
from gpulease.planner.seating import seat_all
from gpulease.planner.sites import Sites
from gpulease.rules.asks import gang_ask
from gpulease.rules.room import room_of
from gpulease_cli.describe import gang_wish, wish
from gpulease_cli.session import Session
from gpulease_cli.view import View
from gpulease_cli.why.causes import ACCOUNT_REASONS, CARDS_ARE_FULL_TOO, models_lines
from gpulease_cli.why.explanation import Explanation, GangExplanation
from gpulease_cli.why.features import not_offered_lines
from gpulease_cli.why.line import Line
from gpulease_cli.words import counted, listed, span

_MOST_LINES = 8
_SMALLER = "Ask for fewer members, or for less in each."
_FIXES = {
    Reason.MISSING_MEMBERS: (
        "Have all of its pods made at once: a Job's parallelism, a StatefulSet's podManagementPolicy: Parallel, or a "
        "LeaderWorkerSet's startupPolicy: LeaderCreated. Pods that wait for each other to be Ready cannot be a gang.",
        f"A pod without a GPU counts only if it is annotated too, or its namespace has {TRANSLATE_LABEL}=true. "
        f"Pods of several controllers need the same {GANG}.",
        "See whether its controller is refused pods, as by a ResourceQuota.",
    ),
    Reason.INVALID_REQUEST: ("Give every member the same size, and create them again.",),
    Reason.NO_MATCHING_GPU: ("Name a model that exists. Whole words match, so A10 is not A100.",),
    Reason.NEVER_FITS: (_SMALLER, "Loosen its selectors, affinity or tolerations, or add or uncordon nodes."),
    Reason.NOT_OFFERED: (
        "Remove gpulease.io/cap and gpulease.io/park from its members, and they may run uncapped.",
        "Have an admin look at the nodes' self-tests, which `doctor` shows.",
    ),
    Reason.UNSCHEDULABLE: ("Lower its members' CPU or RAM requests, or wait for other pods to leave those nodes.",),
    Reason.WAITING_FOR_MEMORY: (_SMALLER, "Give all of its members a higher PriorityClass."),
    Reason.EXCEEDS_QUOTA: (_SMALLER, "Have the GPUQuota raised. Each member with a GPU counts as a lease."),
    Reason.WAITING_FOR_QUOTA: ("Stop other pods of the namespace, or have its GPUQuota raised.",),
    Reason.EXCEEDS_TEAM_LIMIT: (_SMALLER, "Have the limit of its GPUTeam raised."),
    Reason.WAITING_FOR_TEAM_LIMIT: ("Stop other pods of its GPUTeam, or have the limit raised.",),
    Reason.START_DEADLINE: ("Mend what kept that member from its node. An admin can raise gangs.startDeadline.",),
}


def explain_gang(session: Session, holder: Holder, view: View, line: Line, now: float) -> Explanation:
    lease = view.leases.items.get(key_of(holder.namespace, holder.name))
    if lease is None or lease.gang is None or not lease.reason:
        fixes = [f"If this lasts, see the Events of its oldest pod, and check the operator: {session.hint('doctor')}"]
        return GangExplanation(holder, Phase.PENDING, Reason.SCHEDULING, "has no lease yet", [], fixes)
    unbound = view.unbound_members(lease)
    since = min((pod.created_at for pod in unbound), default=lease.created_at)
    summary = {
        Phase.PENDING: f"has waited {span(now - since)} for {gang_wish(lease)}",
        Phase.ACTIVE: f"holds {gang_wish(lease)}",
        Phase.REVOKING: "is being taken down",
    }.get(lease.phase, "has ended")
    answer = GangExplanation(lease.holder, lease.phase, lease.reason, summary, [lease.status.message])
    if lease.phase is Phase.PENDING:
        answer.details += _waiting_members(unbound) + _not_offered(unbound, view)
        answer.details += _about_cards(lease, unbound, view)
        answer.details += filter(None, [line.place_of(lease.holder)] if lease.reason not in HOPELESS else [])
    else:
        answer.details += _places(lease.gang, {pod.uid: pod for pod in unbound})
    if lease.status.borrowed:
        answer.details.append("It is borrowed, so a team that is inside its guarantee may reclaim all of its room.")
    answer.details += filter(None, [lease.status.warning("EvictionBlocked")])
    lacks_members = lease.reason == Reason.WAITING_FOR_MEMBERS and len(unbound) < lease.gang.size
    answer.fixes += _FIXES.get(Reason.MISSING_MEMBERS if lacks_members else Reason(lease.reason), ())
    return answer


def _waiting_members(pods: list[Pod]) -> list[str]:
    kinds: dict[str, list[str]] = {}
    for pod in sorted(pods, key=lambda pod: pod.name):
        kinds.setdefault(wish(pod.request) if pod.request else "no GPU", []).append(pod.name)
    return [f"{counted(len(names), 'member')} with {wanted}: {listed(names)}." for wanted, names in kinds.items()]


def _about_cards(lease: Lease, pods: list[Pod], view: View) -> list[str]:
    if view.ledgers is None or (ask := gang_ask(lease, pods, math.inf)) is None:
        return []
    if lease.reason == Reason.NO_MATCHING_GPU:
        return models_lines(view.ledgers.values())
    if lease.reason in ACCOUNT_REASONS and not seat_all(ask.members, Sites(view.snapshot, ask).now(view.ledgers.items)):
        return [CARDS_ARE_FULL_TOO]
    return []


def _not_offered(pods: list[Pod], view: View) -> list[str]:
    requests = dict.fromkeys(pod.request for pod in pods if pod.request and pod.request.needs)
    rooms = [(ledger, room_of(ledger)) for ledger in view.ledgers.values()] if view.ledgers and requests else []
    return list(dict.fromkeys(line for request in requests for line in not_offered_lines(request, rooms)))


def _places(record: GangRecord, unbound: dict[str, Pod]) -> list[str]:
    mib, names = Counter[str](), dict[str, list[str]]()
    for place in record.places:
        state = " (gone)" if not place.pod_uid else " (not bound yet)" if place.pod_uid in unbound else ""
        names.setdefault(place.node, []).append(place.pod + state)
        mib[place.node] += total_mib(place.devices)
    lines = [
        f"On {node}, {format_mib(mib[node]) if mib[node] else 'no GPU'}: {listed(on, 8)}." for node, on in names.items()
    ]
    hidden = len(lines) - _MOST_LINES
    return lines[:_MOST_LINES] + ([f"And on {counted(hidden, 'more node')}."] if hidden > 0 else [])


def gang_of(pod: Pod | None, lease: Lease | None) -> Holder | None:
    """The gang that answers for this pod or lease. A member that is bound answers for itself."""
    if lease and lease.gang:
        return lease.holder
    if pod and pod.in_gang and not pod.leaving and not (pod.node and pod.request):
        return Holder(LEASE, pod.namespace, pod.in_gang.gang, "")
    return None
