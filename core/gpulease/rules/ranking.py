"""Which of two requests is ahead, in the queue and among the nominations of one node."""

from gpulease.model.ask import Ask
from gpulease.model.ledger import Ledger
from gpulease.model.nomination import Nomination, NominationReason
from gpulease.model.shares import Share


def queue_key(ask: Ask) -> tuple[bool, int, float, float]:
    """Lower goes first: the guaranteed, then by priority, then the team that borrows least, then by age."""
    return not ask.guaranteed, -ask.priority, ask.borrowing, ask.created_at


def is_served(nomination: Nomination, ledger: Ledger) -> bool:
    """Whether its holder has booked the room. A wake's nomination is instead removed by its booking."""
    return nomination.nominee.uid in ledger.holder_uids


def nominations_ahead(ledger: Ledger, ask: Ask) -> list[Nomination]:
    """The nominations whose room a request must leave alone. A nominee has the rank that its own was written with.

    Among equal ranks, a nominee gives way only to earlier nominations; otherwise two could block each other.
    """
    uid, ahead, passed_own = ask.holder.uid, [], False
    for_room = [kept for kept in ledger.nominations if kept.reason is not NominationReason.QUOTA]
    guaranteed = ask.guaranteed or any(kept.guaranteed for kept in for_room if kept.holder.uid == uid)
    for kept in for_room:
        if kept.holder.uid == uid:
            passed_own = True
        elif (
            ask.wakes
            and _only_starves_to_start(kept)
            and (kept.guaranteed, kept.priority) <= (guaranteed, ask.priority)
        ):
            continue  # a pod that returns comes before an equal that has yet to start
        elif not is_served(kept, ledger) and (kept.guaranteed, kept.priority) >= (
            guaranteed,
            ask.priority + passed_own,
        ):
            ahead.append(kept)
    return ahead


def _only_starves_to_start(nomination: Nomination) -> bool:
    return nomination.reason is NominationReason.STARVATION and not nomination.grows


def nominated_ahead(ledger: Ledger, ask: Ask) -> list[Share]:
    """The room that is kept against this request.

    No ledger books CPU or RAM, so a nomination that needs those keeps every card from pods that would start.
    """
    if not ledger.nominations:
        return []
    ahead = nominations_ahead(ledger, ask)
    if not ask.grows and any(kept.keeps_node for kept in ahead):
        return [Share(card.uuid, card.memory_mib) for card in ledger.cards]
    return [share for kept in ahead for share in kept.devices]


def with_room_kept(ledger: Ledger, ask: Ask) -> tuple[Nomination, ...] | None:
    """The nominations that stay if this request starves here, or None if it must wait for one of them.

    A node keeps room for one request at a time, but each wake has only its own cards to go to, and waits only for the
    nominations on those. A request replaces those that starve behind it in the queue.
    """
    own_place = not ask.guaranteed, -ask.priority, ask.created_at
    staying = []
    for kept in ledger.nominations:
        shares_a_card = any(share.uuid in ask.request.uuids for share in kept.devices)
        place = not kept.guaranteed, -kept.priority, kept.waiting_since or kept.created_at
        is_ahead = place <= own_place or (kept.grows and not ask.wakes and place[:2] == own_place[:2])
        if ask.wakes and (not shares_a_card or (_only_starves_to_start(kept) and place[:2] >= own_place[:2])):
            staying.append(kept)
        elif kept.reason is not NominationReason.STARVATION or is_ahead:
            return None
    return tuple(staying)


def kept_for_replacements(ledger: Ledger, ask: Ask) -> list[Share]:
    """A replacement's room is kept against any rank, since its pod has been promised it."""
    own = ask.move.grant_id if ask.move else ""
    return [share for move in ledger.open_moves if move.grant_id != own for share in move.devices]
