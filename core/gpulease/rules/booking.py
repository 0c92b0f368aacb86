"""Adding a grant to a ledger: the one place that decides whether a card has room."""

from collections.abc import Callable, Collection, Iterable, Sequence

from msgspec.structs import replace

from gpulease.model.account import UNLIMITED, Cost, Headroom
from gpulease.model.ask import Ask
from gpulease.model.card import Health
from gpulease.model.grant import Grant
from gpulease.model.ledger import MAX_GRANTS, Ledger, Scope
from gpulease.model.names import PARK_FEATURE
from gpulease.model.reasons import HOPELESS, Reason, Refused
from gpulease.model.request import Request
from gpulease.model.shares import Share, Shares
from gpulease.rules import placement
from gpulease.rules.elastic import bounds_of
from gpulease.rules.features import why_node_lacks, with_library
from gpulease.rules.ranking import kept_for_replacements, nominated_ahead
from gpulease.rules.room import CardRoom, Room, misfit, open_reservation, room_among, room_inside, room_of


def room_for(
    ask: Ask, ledger: Ledger, assumed: Collection[Share] = (), *, usable: bool = True, cpu_milli: int = 0
) -> Room:
    """The room that this request may use on this node."""
    if ask.wakes or ask.holds_a_call:  # a cordon keeps new pods away, and this one is there already
        ledger = replace(ledger, cordon=Scope(), empty_since=None)
    if ask.request.lease is None:
        claims = [*assumed, *nominated_ahead(ledger, ask), *kept_for_replacements(ledger, ask)]
        room = room_of(ledger, claims, usable=usable, cpu_milli=cpu_milli)
        return room_among(room, ask, ledger, cpu_milli) if ask.rights or ask.sibling_cards else room
    reservation = open_reservation(ledger, ask.holder.namespace, ask.request.lease, ask.reservation_id)
    return room_inside(ledger, reservation, assumed, usable=usable) if reservation else Room(ledger.name)


def fits_now(ask: Ask, ledger: Ledger, left: Headroom = UNLIMITED) -> bool:
    """Whether the node's cards, as they are, have room for the request within `left`."""
    return bool(placement.choose(ask.request, room_for(ask, ledger), left))


def refusal(request: Request, room: Room, left: Headroom) -> Reason:
    """Why a request is refused here. An account is named before the cards, unless the request could never fit them."""
    if left is not UNLIMITED:
        reasons = [left.refusal(Cost(mib, 1, cards)) for cards, mib in placement.possible_costs(request, room).items()]
        if reasons and None not in reasons:
            return min(filter(None, reasons), key=lambda reason: reason in HOPELESS)
        if placement.choose(request, room):
            by_quota = not placement.choose(request, room, replace(left, limit=None))
            return Reason.WAITING_FOR_QUOTA if by_quota else Reason.WAITING_FOR_TEAM_LIMIT
    return placement.why_not(request, room)


def explainer(request: Request, left: Headroom) -> Callable[[Room], Reason]:
    """`refusal` for rooms where the request does not fit. Filter explains every node, and most are of a few kinds."""
    by_kind: dict[str, Reason] = {}
    compute, named = request.compute, placement.named_uuids(request)

    def explain(room: Room) -> Reason:
        if not room.kind or room.closed_cards or compute > room.least_compute or (named and named & room.uuids):
            return refusal(request, room, left)
        if room.kind not in by_kind:
            filled = Room(room.node, (card._replace(free_mib=0) for card in room.cards))
            by_kind[room.kind] = refusal(request, filled, left)
        return by_kind[room.kind]

    return explain


def book(
    ledger: Ledger, ask: Ask, grant_id: str, now: float, left: Headroom = UNLIMITED, prefer: Shares = ()
) -> Ledger:
    """The ledger with the grant in it, on the preferred cards if they still fit. Raises Refused."""
    if ledger.grant(grant_id):
        return ledger
    if ask.replaces:
        return _taken_over(ledger, ask, grant_id, now, left)
    request, room = ask.request, room_for(ask, ledger)
    devices = placement.choose(request, room, left, {share.uuid for share in prefer})
    if not devices:
        raise Refused(refusal(request, room, left))
    grant = with_library(ledger, ask, ask.grant(grant_id, devices, now, room.reservation))
    grant = replace(grant, elastic=bounds_of(request, ledger, grant))
    return ledger.with_grant(_offering(ledger, grant))


def book_places(ledger: Ledger, ask: Ask, places: Sequence[Grant]) -> Ledger:
    """The ledger with all of a gang's places on this node, exactly as they are. Raises Refused."""
    if ledger.grant(places[0].id):
        return ledger
    if len(ledger.grants) + 2 * len(places) > MAX_GRANTS:  # each will have a pod's grant inside it
        raise Refused(Reason.TOO_MANY_GRANTS)
    # Of two attempts for one gang, the second stops at the first node that they share.
    if ask.holder.uid in ledger.holder_uids or not has_room(
        ask, ledger, [s for place in places for s in place.devices]
    ):
        raise Refused(Reason.WAITING_FOR_MEMORY)
    return replace(ledger, grants=(*ledger.grants, *places))


def has_room(ask: Ask, ledger: Ledger, devices: Collection[Share]) -> bool:
    return misfit(cards_for(ask, room_for(ask, ledger).cards), devices) is None


def cards_for(ask: Ask, cards: Iterable[CardRoom]) -> list[CardRoom]:
    """Returns the cards that offer what it needs, since a node can lose a feature after shares were chosen.

    A gang's shares do not say whose they are, so there a card must do for one of the members.
    """
    requests = {member.request for member in ask.members if member.request}
    return [card for card in cards if any(placement.offers_needs(request, card) for request in requests)]


def parking_obstacle(ledger: Ledger, grant: Grant) -> str:
    """What the ledger alone shows to be in the way of parking. The node finds the rest."""
    if (outer := ledger.grant(grant.reservation)) and outer.gang:
        return "it is in a gang, whose other members would wait for it"
    if grant.reservation:
        return "it runs inside a reservation, which would keep the room"
    if grant.on_instance:
        return "it runs on a MIG instance, which the driver cannot checkpoint"
    if PARK_FEATURE not in ledger.features:
        return why_node_lacks(ledger, PARK_FEATURE)
    if grant.uncapped:
        return f"it was started without the cap, because {grant.uncapped}"
    if any(card and card.health is Health.EXCLUDED for card in (ledger.card(share.uuid) for share in grant.devices)):
        return "its card is in MIG mode, or is not shared for another reason"
    if any((card := ledger.card(share.uuid)) and card.memory_mib < share.memory_mib for share in grant.entitled):
        return "its card can now grant less than it holds, so it could not wake"
    if grant.amendment and grant.amendment.in_use:
        return "it uses more than it was shrunk to, and its cap would not let it be restored"
    return "a program in it gets round the cap" if grant.bypass else ""


def _offering(ledger: Ledger, grant: Grant) -> Grant:
    parking = grant.parking and replace(grant.parking, obstacle=parking_obstacle(ledger, grant))
    return replace(grant, parking=parking)


def can_take_over(ask: Ask, ledger: Ledger, left: Headroom) -> bool:
    try:
        _taken_over(ledger, ask, "trial", 0, left)
    except Refused:
        return False
    return True


def _taken_over(ledger: Ledger, ask: Ask, grant_id: str, now: float, left: Headroom) -> Ledger:
    """The reservation takes the place of an orphaned one, if all the pods inside that fit in it."""
    orphan, inner = ledger.grant(ask.replaces), ledger.inside(ask.replaces)
    if orphan is None or not orphan.orphaned:
        raise Refused(Reason.WAITING_FOR_MEMORY)
    others = replace(
        ledger, grants=tuple(grant for grant in ledger.grants if grant is not orphan and grant not in inner)
    )
    taken = [share for pod_grant in inner for share in pod_grant.devices]
    booked = book(others, replace(ask, replaces=""), grant_id, now, left, tuple(taken))
    if misfit(room_inside(booked, booked.grants[-1]).cards, taken, already_there=True):
        raise Refused(Reason.WAITING_FOR_MEMORY)
    return replace(booked, grants=(*booked.grants, *(replace(grant, reservation=grant_id) for grant in inner)))
