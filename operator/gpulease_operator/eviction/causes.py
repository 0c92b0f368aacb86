"""Why a holder must stop, and until when a disruption budget may keep it. Pure: one list serves every kind of lease."""

import math
from collections.abc import Iterator

from msgspec import Struct

from gpulease.model.ask import Ask
from gpulease.model.card import Health
from gpulease.model.grant import Grant, ParkState
from gpulease.model.ledger import Ledger
from gpulease.model.node import Node
from gpulease.model.nomination import Nomination
from gpulease.model.quantities import format_duration, format_mib
from gpulease.model.reasons import DISPLACED, Reason
from gpulease.model.shares import Holder
from gpulease.model.times import format_time
from gpulease.planner.moves import Kept
from gpulease.planner.victims import Standing, displacement_reason
from gpulease.rules.overuse import Offence
from gpulease.settings import Settings


class Preemptor(Struct, frozen=True):
    """The one request that may have a grant ended."""

    nomination: Nomination
    ask: Ask  # with the rank of its nomination
    standing: Standing = Standing.OWN  # what the grant is to it
    turn_is_over: bool = False  # it is a wake, to which the grant must give way although it is an equal and works


class CauseFacts(Struct, frozen=True):
    """All that can give one holder cause to stop."""

    holder: Holder
    node_name: str
    node: Node | None
    ledger: Ledger | None
    grant: Grant | None
    deadline: float | None
    preemptor: Preemptor | None  # of this grant, or of the reservation that it is inside
    revoked_at: float  # or now, if it has not been
    settings: Settings

    tolerated_outage: float = 0.0  # the seconds that its pods have asked to be left on a node that is down
    offence: Offence | None = None
    move: Kept | None = None  # that calls for its eviction now
    lease_deleted: bool = False  # a reservation's, which a finalizer keeps
    shut_out: bool = False  # a reservation that is empty, on a node that is cordoned against its pods


class Cause(Struct, frozen=True):
    """One reason to stop, and from when it applies."""

    reason: Reason
    message: str
    due_at: float = -math.inf
    force_at: float = math.inf  # from then on, a pod that cannot be evicted is deleted

    if_empty: bool = False  # it ends a reservation only while no pod is inside


def judge(facts: CauseFacts, now: float) -> tuple[Cause | None, float]:
    return most_pressing(all_causes(facts), now)


def all_causes(facts: CauseFacts) -> list[Cause]:
    return [cause for check in _CHECKS for cause in check(facts)]


def most_pressing(causes: list[Cause], now: float) -> tuple[Cause | None, float]:
    """The most pressing cause that is due, and when the next one will be."""
    due = min((cause for cause in causes if cause.due_at <= now), key=lambda cause: cause.force_at, default=None)
    return due, min((cause.due_at for cause in causes if cause.due_at > now), default=math.inf)


def ledger_shows(reason: Reason, ledger: Ledger, grant: Grant) -> bool:
    """Whether the ledger still gives this reason to end the grant. True for reasons that no ledger records."""
    if reason is Reason.DRAINED:
        return any(ledger.drain.covers(share.uuid, ledger) for share in grant.devices)
    if reason is Reason.GPU_FAILED:
        return any((card := ledger.card(share.uuid)) and card.health is Health.FAILED for share in grant.devices)
    return reason not in DISPLACED or ledger.is_victim(grant)


def _with_grace(facts: CauseFacts, reason: Reason, message: str, due_at: float = -math.inf) -> Cause:
    since = facts.revoked_at if due_at == -math.inf else due_at
    return Cause(reason, message, due_at, since + facts.settings.eviction_grace)


def _refused_by_node(facts: CauseFacts) -> Iterator[Cause]:
    for refusal in facts.ledger.refusals if facts.ledger and not facts.grant else ():
        if refusal.holder.uid == facts.holder.uid:
            yield _with_grace(facts, Reason.GRANT_LOST, f"The pod cannot run on {facts.node_name}: {refusal.message}.")


def node_lost(facts: CauseFacts) -> Iterator[Cause]:
    if facts.node is None:
        yield _with_grace(facts, Reason.NODE_LOST, f"Node {facts.node_name} was deleted.")
    elif (since := facts.node.down_since) is not None:
        message = f"Node {facts.node_name} has not been Ready since {format_time(since)}."
        yield _with_grace(
            facts, Reason.NODE_LOST, message, since + max(facts.settings.node_lost_after, facts.tolerated_outage)
        )


def _card_failed(facts: CauseFacts) -> Iterator[Cause]:
    for share in facts.grant.devices if facts.grant else ():
        if facts.ledger and (card := facts.ledger.card(share.uuid)) and card.health is Health.FAILED:
            yield _with_grace(facts, Reason.GPU_FAILED, f"GPU {card.index} of {facts.node_name} failed: {card.reason}.")


def _expired(facts: CauseFacts) -> Iterator[Cause]:
    if facts.deadline is not None:
        message = f"Its ttl ran out at {format_time(facts.deadline)}."
        yield _with_grace(facts, Reason.EXPIRED, message, facts.deadline)


def _drained(facts: CauseFacts) -> Iterator[Cause]:
    if facts.ledger and facts.grant and ledger_shows(Reason.DRAINED, facts.ledger, facts.grant):
        what = f"Node {facts.node_name}" if facts.ledger.drain.node else f"Its GPU on {facts.node_name}"
        yield Cause(Reason.DRAINED, f"{what} is being drained.", force_at=facts.ledger.drain.deadline or math.inf)

    elif facts.shut_out:
        yield Cause(Reason.DRAINED, f"Node {facts.node_name} is cordoned.", if_empty=True)


def _deleted(facts: CauseFacts) -> Iterator[Cause]:
    if facts.lease_deleted:
        yield _with_grace(facts, Reason.RELEASED, "It was deleted.")


def _reservation_closing(facts: CauseFacts) -> Iterator[Cause]:
    outer = facts.ledger.grant(facts.grant.reservation) if facts.ledger and facts.grant else None
    if facts.ledger is None or outer is None or not outer.closing:
        return
    reason = next((reason for reason in Reason if reason == outer.closing), Reason.RELEASED)
    message = f"Its reservation {outer.holder.name} is ending ({reason})."
    if outer.gang:
        yield _with_grace(facts, reason, f"Its gang {outer.holder.name} is being taken down ({reason}).")
    elif outer.orphaned:
        message = f"Its reservation {outer.holder.name} was lost, and none of that name has taken it over."
        yield _with_grace(facts, reason, message, outer.granted_at + facts.settings.restore_grace)
        if facts.preemptor:
            yield Cause(Reason.PREEMPTED, f"Its reservation {outer.holder.name} is ending ({Reason.PREEMPTED}).")
    elif reason is Reason.DRAINED:
        if ledger_shows(reason, facts.ledger, outer):
            yield Cause(reason, message, force_at=facts.ledger.drain.deadline or math.inf)
    elif reason in DISPLACED:
        if facts.preemptor:
            yield Cause(reason, message)
    else:
        yield _with_grace(facts, reason, message)


def bypass(grant: Grant) -> str:
    """Getting round the library is no offence where that only watches for work, and has no limit to hold."""
    return grant.bypass if grant.is_capped else ""


def _over_budget(facts: CauseFacts) -> Iterator[Cause]:
    grant, settings = facts.grant, facts.settings
    if offence := facts.offence:
        due_at = max(offence.certain_at(settings.probe_interval), facts.revoked_at)
        yield _with_grace(facts, Reason.OVER_BUDGET, offence.message, due_at)
    if grant and settings.overuse_policy == "evict":
        for since, message in ((grant.over_since, overuse(grant)), (grant.bypassed_since, bypass(grant))):
            if since is not None and message:
                yield _with_grace(facts, Reason.OVER_BUDGET, message, since + settings.overuse_grace)


def _cannot_wake(facts: CauseFacts) -> Iterator[Cause]:
    """Such a pod does no work, so no disruption budget keeps it."""
    parking, settings = facts.grant.parking if facts.grant else None, facts.settings
    if parking is None or parking.state is ParkState.AWAKE:
        return
    if parking.state is ParkState.LOST:
        yield Cause(Reason.WAKE_FAILED, f"Its GPU state is lost: {parking.failure}.", force_at=-math.inf)
    elif parking.wake_at is not None and settings.wake_deadline < math.inf:
        due_at, waited = parking.wake_at + settings.wake_deadline, format_duration(settings.wake_deadline)
        yield Cause(Reason.WAKE_DEADLINE, f"It has waited {waited} to wake on {facts.node_name}.", due_at, due_at)


def _preempted(facts: CauseFacts) -> Iterator[Cause]:
    grant, rival = facts.grant, facts.preemptor
    if grant is None or rival is None or grant.reservation or grant.vacated or grant.id in rival.nomination.moved:
        return
    who, priority = _name_for(rival.ask.holder, grant.holder), rival.ask.priority
    reason = displacement_reason(rival.ask, grant, rival.standing, turn_is_over=rival.turn_is_over)
    if reason is Reason.PREEMPTED and priority == grant.priority:
        why = "Its turn is over" if grant.parks else "It cannot be parked, and has taken the room of a parked pod"
        yield Cause(reason, f"{why}: {who} waits to wake.")
    elif reason is Reason.RECLAIMED:
        yield Cause(reason, "Reclaimed: it had borrowed its room, which another team is guaranteed.")
    elif reason is Reason.PREEMPTED:
        yield Cause(reason, f"Preempted for {who}, of priority {priority} against {grant.priority}.")
    elif reason:
        yield Cause(reason, f"Yielded to {who}, having been idle since {format_time(int(grant.idle_since or 0))}.")


def _moved(facts: CauseFacts) -> Iterator[Cause]:
    if facts.move:
        node, move = facts.move
        if move.waiter is None:
            why = f"to empty {move.source}"
        else:
            why = "since it could not wake" if move.waiter == move.pod else f"for {_name_for(move.waiter, move.pod)}"
        yield Cause(Reason.MOVED, f"Moved {why}. Room is kept for its replacement on {node}.")


def _name_for(rival: Holder, reader: Holder) -> str:
    """Another namespace's names are not for this lease's owner to read."""
    return rival.name if rival.namespace == reader.namespace else "a request of another namespace"


_CHECKS = (
    _deleted,
    _refused_by_node,
    node_lost,
    _card_failed,
    _expired,
    _drained,
    _reservation_closing,
    _over_budget,
    _cannot_wake,
    _moved,
    _preempted,
)


def overuse(grant: Grant) -> str:
    """Says how much more the pod uses than it was granted, or nothing."""
    if grant.over_since is None:
        return ""
    for share in grant.devices:
        if (share.used_mib or 0) > share.memory_mib:
            used, granted = format_mib(share.used_mib or 0), format_mib(share.memory_mib)
            return f"It uses {used} of a GPU on which it was granted {granted}; ask for more, or use less."
    return "It uses GPU memory beyond its grant; ask for more, or keep to the cards in GPULEASE_DEVICES."
