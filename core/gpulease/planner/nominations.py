"""A plan as the nominations that store it, and whether a stored nomination can still succeed."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from gpulease.model.account import Cost, Headroom
from gpulease.model.ask import Ask
from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger
from gpulease.model.move import Move
from gpulease.model.nomination import Nomination, NominationReason, as_stored_nominee
from gpulease.model.shares import Shares
from gpulease.planner.answers import Fits, FitsAfter
from gpulease.planner.seating import by_node
from gpulease.planner.victims import Evictability, gone_in_time, room_without
from gpulease.rules.accounts import is_charged, refund_for
from gpulease.rules.asks import may_have_room_made
from gpulease.rules.booking import cards_for, fits_now, has_room
from gpulease.rules.ranking import with_room_kept
from gpulease.rules.room import misfit, room_of


def nominations_for(answer: Fits | FitsAfter, nomination_id: str, now: float) -> dict[str, Nomination]:
    """Returns the nominations that record an answer, by node.

    A `Fits` is the room to keep for a request that starves.
    """
    ask = answer.ask
    rooms = {
        node: tuple(share for seat in seats for share in seat.devices) for node, seats in by_node(answer.seats).items()
    }
    rooms = {node: devices for node, devices in rooms.items() if devices}
    nominee, parts = as_stored_nominee(ask.holder, grows=ask.grows), len(rooms) if ask.is_gang else 0
    shared = Nomination(nomination_id, nominee, (), ask.priority, now, guaranteed=ask.guaranteed, parts=parts)
    if isinstance(answer, Fits):
        shared = replace(shared, reason=NominationReason.STARVATION, waiting_since=round(ask.created_at, 3))
        return {node: replace(shared, devices=devices) for node, devices in rooms.items()}
    victims = {node: tuple(grant.id for grant in grants) for node, grants in answer.victims.items()}
    if answer.in_account:
        ((target, devices),) = rooms.items()
        shared = replace(shared, reason=NominationReason.QUOTA, target=target, devices=devices)
        return {node: replace(shared, victims=ids) for node, ids in victims.items()}
    return {
        node: replace(
            shared,
            devices=devices,
            victims=victims[node],
            moved=tuple(victim for victim in victims[node] if victim in answer.moved),
            keeps_node=node in answer.short_of_resources,
        )
        for node, devices in rooms.items()
    }


def with_move(ledger: Ledger, move: Move, replacement: Ask) -> Ledger:
    """Changes nothing unless the room is still free on this ledger, and none is kept here for that pod yet."""
    is_first = all(other.grant_id != move.grant_id for other in ledger.moves)
    return (
        replace(ledger, moves=(*ledger.moves, move))
        if is_first and has_room(replacement, ledger, move.devices)
        else ledger
    )


def with_nomination(ledger: Ledger, nomination: Nomination, ask: Ask, evictability: Evictability) -> Ledger:
    """Changes nothing unless the plan still holds on this ledger, and its request evicts nobody here yet."""
    uid = ask.holder.uid
    if any(kept.holder.uid == uid and has_victims_left(kept, ledger) for kept in ledger.nominations):
        return ledger
    if nomination.reason is NominationReason.STARVATION:
        staying = with_room_kept(ledger, ask)
        return ledger if staying is None else replace(ledger, nominations=(*staying, nomination))
    others = (kept for kept in ledger.nominations if kept.holder.uid != uid)
    nominated = replace(ledger, nominations=(*others, nomination))
    return nominated if can_succeed(nomination, ask, nominated, evictability) else ledger


def is_for(nomination: Nomination, ask: Ask) -> bool:
    """A holder's request to start and its request for more under its grant are two."""
    return nomination.grows == ask.grows and may_have_room_made(ask)


def has_victims_left(nomination: Nomination, ledger: Ledger) -> bool:
    """While it has, its request gets no other nomination."""
    return nomination.reason is not NominationReason.STARVATION and not is_spent(nomination, ledger)


def is_spent(nomination: Nomination, ledger: Ledger) -> bool:
    """One for room in an account has nothing left to do once its victims have given way. More may follow elsewhere."""
    return nomination.reason is NominationReason.QUOTA and not _victims_still_hold(nomination, ledger)


def _victims_still_hold(nomination: Nomination, ledger: Ledger) -> bool:
    return any(grant and grant.memory_mib for grant in map(ledger.grant, nomination.victims))


def accounts_allow(ask: Ask, ledger: Ledger, devices: Shares, ending: Iterable[Grant], left: Headroom) -> bool:
    """Whether its accounts will admit the request once the grants in `ending`, which are still charged, have gone."""
    return after_ending(left, ask, ledger, ending).refusal(Cost.of(ledger, devices)) is None


def after_ending(left: Headroom, ask: Ask, ledger: Ledger, ending: Iterable[Grant]) -> Headroom:
    for grant in filter(is_charged, ending):
        left = left.less_of(-refund_for(grant, ledger), grant.holder.namespace, ask.holder.namespace)
    return left


def as_nominee(ask: Ask, nomination: Nomination) -> Ask:
    """It keeps the rank that the nomination was written with, unless it has turned out that it may not reclaim."""
    return replace(ask, guaranteed=nomination.guaranteed and not ask.after_yield)


def nominee_fits(nomination: Nomination, ask: Ask, ledger: Ledger, target: Ledger | None, left: Headroom) -> bool:
    """Whether the room is there, so that nobody more need stop. A larger card counts only if the quotas allow it.

    `target` is the ledger of the nomination's devices. No ledger shows CPU or RAM, so victims that hold those must go.
    """
    if nomination.reason is NominationReason.QUOTA:
        return target is not None and accounts_allow(ask, target, nomination.devices, (), left)
    if nomination.keeps_node and _victims_still_hold(nomination, ledger):
        return False
    if nomination.parts:
        return has_room(ask, ledger, nomination.devices)
    cost = Cost.of(ledger, nomination.devices)
    limit = left.limit and left.limit.at_least(cost.cards)
    return fits_now(ask, ledger, Headroom(max(left.budget_mib, cost.memory_mib), limit=limit))


def is_still_offered(nomination: Nomination, ask: Ask, target: Ledger) -> bool:
    """Whether its cards, which are in `target`, have kept the features that the request needs."""
    usable = {card.uuid for card in cards_for(ask, room_of(target).all_cards)}
    return all(share.uuid in usable for share in nomination.devices)


def can_succeed(nomination: Nomination, ask: Ask, ledger: Ledger, evictability: Evictability) -> bool:
    if nomination.reason is NominationReason.STARVATION:
        return not ask.after_yield and _fits_without(nomination, ask, ledger, gone_in_time(ask, ledger, evictability))
    staying = (
        grant for grant in map(ledger.grant, nomination.victims) if grant and grant.id not in evictability.leaving
    )
    # One that was to be moved has been promised that, and is not preempted for lack of its replacement's room.
    if not all(
        evictability.can_end(ask, grant) and (grant.id not in nomination.moved or grant.id in evictability.moving)
        for grant in staying
    ):
        return False
    gone = {*evictability.leaving, *nomination.victims}
    return nomination.reason is NominationReason.QUOTA or _fits_without(nomination, ask, ledger, gone)


def _fits_without(nomination: Nomination, ask: Ask, ledger: Ledger, gone: Collection[str]) -> bool:
    return misfit(room_without(ask, ledger, gone).cards, nomination.devices) is None
