"""Decides what becomes of an allocation that waits for its grant to grow: how much it gets, or why it gets nothing."""

from collections import Counter

from gpulease.model.ask import Ask
from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger
from gpulease.model.quantities import format_mib
from gpulease.model.reasons import Reason
from gpulease.model.shares import Sizes
from gpulease.planner.answers import Fits, FitsAfter
from gpulease.planner.plan import plan
from gpulease.planner.snapshot import Snapshot
from gpulease.rules.amending import refusal
from gpulease.rules.elastic import steps_ahead
from gpulease.rules.ranking import nominations_ahead

_MOST_NAMED = 3


def why_refused(snapshot: Snapshot, ask: Ask, ledger: Ledger, grant: Grant, need: Sizes) -> str:
    """The rest of the line that the program prints, or nothing while room is there or on its way."""
    if not snapshot.standings.keeps_guarantees(ledger, grant, need):
        return "that would pass its team's guarantee, and make a guaranteed pod a borrower."
    answer = plan(snapshot, ask, [ledger.name], keep=False)
    if isinstance(answer, Fits | FitsAfter):
        return ""
    if answer.reason in (Reason.WAITING_FOR_QUOTA, Reason.EXCEEDS_QUOTA, Reason.TOO_MANY_CHARGES):
        return "the namespace's GPUQuota has no room for it."
    if answer.reason in (Reason.WAITING_FOR_TEAM_LIMIT, Reason.EXCEEDS_TEAM_LIMIT):
        return "the limit of the namespace's GPUTeam leaves no room for it."
    if answer.reason is Reason.GPUS_UNAVAILABLE:
        return "its card is being drained, is unhealthy, or is closed."
    return _full(snapshot, ask, ledger, grant)


def _full(snapshot: Snapshot, ask: Ask, ledger: Ledger, grant: Grant) -> str:
    """Another namespace's names are not for this pod's owner to read."""
    outer, held = ledger.grant(grant.reservation), Counter[str]()
    with_rights = {right.holder for right in snapshot.rights.against(ask, ledger)}
    for other in ledger.inside(outer.id) if outer else ledger.outer_grants:
        who = other.holder.name if other.holder.namespace == grant.holder.namespace else "another namespace"
        is_away = other.is_off_card and other.holder in with_rights
        shares = other.entitled if is_away else other.devices
        if other.id != grant.id:
            held[f"{who} (parked)" if is_away else who] += sum(
                share.memory_mib for share in shares if share.uuid in ask.request.uuids
            )
    for kept in () if outer else nominations_ahead(ledger, ask):
        held["a request that waits"] += sum(
            share.memory_mib for share in kept.devices if share.uuid in ask.request.uuids
        )
    where = (
        "its card"
        if outer is None
        else "its place in the gang"
        if outer.gang
        else f"its reservation {outer.holder.name}"
    )
    holders = ", ".join(f"{who} has {format_mib(mib)}" for who, mib in (+held).most_common(_MOST_NAMED))
    return f"{where} is full: {holders}." if holders else f"{where} has no more room."


def with_room_ahead(snapshot: Snapshot, ask: Ask, ledger: Ledger, grant: Grant, need: Sizes) -> Sizes:
    """What is booked ahead of need takes only room that is free, so nobody is parked for it."""
    left, rights = snapshot.headroom(ask), snapshot.rights.against(ask, ledger)

    def is_free(sizes: Sizes) -> bool:
        return not refusal(ledger, grant, sizes, left, rights) and snapshot.standings.keeps_guarantees(
            ledger, grant, sizes
        )

    return next(filter(is_free, steps_ahead(grant, need)), need)
