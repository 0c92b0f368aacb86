"""The planner's entry point. It looks for free room, then for victims, and then for room to keep."""

from collections.abc import Sequence

from gpulease.model.ask import Ask, Purpose
from gpulease.model.reasons import HOPELESS, Reason
from gpulease.planner.answers import Answer, NeverFits, Steps, Waits
from gpulease.planner.free_room import fit, why_refused
from gpulease.planner.giving_way import make_room
from gpulease.planner.snapshot import Snapshot
from gpulease.planner.starving import room_to_keep
from gpulease.rules.asks import may_have_room_made

# At its team's limit for one model, a request may be short of room on another.
_CAN_STARVE = (Reason.WAITING_FOR_MEMORY, Reason.WAITING_FOR_COMPUTE, Reason.WAITING_FOR_TEAM_LIMIT)


def plan(snapshot: Snapshot, ask: Ask, offered: Sequence[str], *, displace: bool = True, keep: bool = True) -> Answer:
    """`offered` are the nodes on which all but the GPUs would do. For a gang, the planner checks that itself.

    A caller that would not act on victims, or on room to keep, turns that search off.
    """
    steps = plan_in_steps(snapshot, ask, offered, displace=displace, keep=keep)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        answer: Answer = end.value
        return answer


def plan_in_steps(
    snapshot: Snapshot, ask: Ask, offered: Sequence[str], *, displace: bool, keep: bool, refused: Reason | None = None
) -> Steps[Answer]:
    """The same, with pauses. A queue passes the reason that it has on record, since it has looked for free room."""
    ask, by_node = snapshot.as_replacement(ask), dict[str, Reason]()
    if refused is None:
        left = snapshot.headroom_after_assumptions(ask)
        if fits := fit(snapshot, ask, offered, left):
            return fits
        refused, by_node = why_refused(snapshot, ask, offered, left)
    if displace and may_have_room_made(ask) and (made := (yield from make_room(snapshot, ask, offered, refused))):
        return made
    if refused in HOPELESS:
        return NeverFits(refused, by_node)
    starves = keep and refused in _CAN_STARVE and is_starving(snapshot, ask)
    return Waits(refused, by_node, (yield from room_to_keep(snapshot, ask, offered)) if starves else None)


def is_starving(snapshot: Snapshot, ask: Ask) -> bool:
    """Neither a growth nor the replacement of a pod that has yielded starves, since others need that room more."""
    patience = snapshot.settings.parking_turn if ask.wakes else snapshot.settings.starvation_after
    has_waited = snapshot.clock() >= ask.created_at + patience
    return has_waited and not (ask.after_yield or ask.purpose is Purpose.GROW) and may_have_room_made(ask)
