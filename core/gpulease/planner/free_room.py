"""Seats a request in the room that is free now, or says why it cannot be seated."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpulease.model.account import Cost, Headroom
from gpulease.model.ask import Ask
from gpulease.model.gang import Member
from gpulease.model.reasons import Reason, nearest
from gpulease.model.request import Request
from gpulease.planner.answers import Fits
from gpulease.planner.seating import Seat, Site, cost_of_seats, fill, seat_all
from gpulease.planner.sites import Sites
from gpulease.planner.snapshot import Snapshot
from gpulease.rules import placement

_PASSING = {Reason.EXCEEDS_QUOTA: Reason.WAITING_FOR_QUOTA, Reason.EXCEEDS_TEAM_LIMIT: Reason.WAITING_FOR_TEAM_LIMIT}


def fit(snapshot: Snapshot, ask: Ask, offered: Sequence[str], left: Headroom) -> Fits | None:
    return _fit_all(snapshot, ask, offered, left) if ask.is_gang else _fit_one(snapshot, ask, offered, left)


def why_refused(
    snapshot: Snapshot, ask: Ask, offered: Sequence[str], left: Headroom
) -> tuple[Reason, dict[str, Reason]]:
    """The reason that is nearest to success. For a request with one member, each node's reason comes with it."""
    if ask.is_gang:
        return _why_gang_is_refused(snapshot, ask, offered, left), {}
    by_node = snapshot.rooms.refusals(ask, offered, left)
    return nearest(set(by_node.values())), by_node


def any_member_fits(snapshot: Snapshot, ask: Ask, nodes: Sequence[str], left: Headroom) -> bool:
    """If no member of a gang fits on any of these nodes, a change there has not helped it."""
    lines = [[member] for member in {member.kind: member for member in ask.members}.values()]
    sites = Sites(snapshot, replace(ask, guaranteed=left.guarantee is not None))
    return any(next(fill(site, lines, left), None) for site in sites.now(nodes))


def _fit_one(snapshot: Snapshot, ask: Ask, offered: Sequence[str], left: Headroom) -> Fits | None:
    """The fast path, which the room table serves. A nominee or a replacement takes its own room, if it can."""
    request, own = (
        ask.request,
        {node: kept.devices for node, kept in snapshot.nominations.get(ask.holder.uid, {}).items()},
    )
    if ask.move:
        own = {node: move.devices for node, move in snapshot.moves.of_grant(ask.move.grant_id)}
    if left.budget_mib < (request.memory_mib or 1):
        return None
    rooms = snapshot.rooms.shortlist(ask, offered, left)
    room = placement.best(request, (room for room in rooms if room.node in own), left) if own else None
    prefer = [share.uuid for share in own[room.node]] if room else []
    if not (room := room or placement.best(request, rooms, left, ask.cpu_milli)):
        return None
    return Fits(ask, [Seat.on(room, ask.members[0], placement.choose(request, room, left, prefer))])


def _fit_all(snapshot: Snapshot, ask: Ask, offered: Sequence[str], left: Headroom) -> Fits | None:
    """Seats a gang, within its team's guarantee if possible, and away from the nodes where it last failed to start."""
    if not snapshot.loads.known:
        return None
    guaranteed = [(replace(ask, guaranteed=True), left.within_guarantee)] if left.guarantee else []
    for ranked, budget in (*guaranteed, (ask, left)):
        sites = Sites(snapshot, ranked)
        everywhere = sites.now(offered)
        preferred = [[site for site in everywhere if site.node.name not in ask.avoid]] if ask.avoid else []
        for some in (*preferred, everywhere):
            if seats := seat_all(ask.members, some, budget, snapshot.settings.gang_topology_label, sites.neighbours):
                return Fits(ranked, seats)
    return None


def _why_gang_is_refused(snapshot: Snapshot, ask: Ask, offered: Sequence[str], left: Headroom) -> Reason:
    """As for a pod, an account is named before the cards, unless the gang could never fit those."""
    sites = Sites(snapshot, ask)
    if not (ever := seat_all(ask.members, empty := sites.empty(offered))):
        if _lacks_only_features(snapshot, ask, offered):
            return Reason.NOT_OFFERED
        return Reason.NO_MATCHING_GPU if any(unmatched_requests(ask.members, empty)) else Reason.NEVER_FITS
    leases = Cost(leases=cost_of_seats(ever).leases)
    if any(
        need > limit
        for account in snapshot.accounts(ask)
        for need, limit in zip(account.measure(leases), account.limits, strict=True)
    ):
        return Reason.EXCEEDS_QUOTA
    if not seat_all(ask.members, empty, left):
        return left.refusal(cost_of_seats(ever)) or Reason.WAITING_FOR_QUOTA
    # The accounts would admit it on some cards, so it can only be the cards that are free that they refuse.
    now = sites.now(offered)
    if (seats := seat_all(ask.members, now)) and not seat_all(ask.members, now, left):
        reason = left.refusal(cost_of_seats(seats)) or Reason.WAITING_FOR_QUOTA
        return _PASSING.get(reason, reason)
    for_gpus_alone = [replace(site, free=emptied.free) for site, emptied in zip(now, empty, strict=True)]
    if not seat_all(ask.members, for_gpus_alone):
        return Reason.WAITING_FOR_MEMORY
    # There are cards enough. Where its rules about other pods keep it off those, it still waits for other cards.
    if sites.neighbours and not seat_all(ask.members, for_gpus_alone, neighbours=sites.neighbours):
        could_ever = seat_all(ask.members, empty, neighbours=sites.neighbours)
        return Reason.WAITING_FOR_MEMORY if could_ever else Reason.UNSCHEDULABLE
    return Reason.UNSCHEDULABLE


def unmatched_requests(members: Sequence[Member], sites: Sequence[Site]) -> Iterator[Request]:
    """The requests that allow none of the cards there, if there are any."""
    cards = [card for site in sites for card in site.room.cards]
    for request in dict.fromkeys(member.request for member in members) if cards else ():
        if request and not any(placement.matches(request, card) for card in cards):
            yield request


def _lacks_only_features(snapshot: Snapshot, ask: Ask, offered: Sequence[str]) -> bool:
    """Whether a gang that could never be seated could be, if no member asked for the cap."""
    if not any(member.request and member.request.needs for member in ask.members):
        return False
    members = tuple(
        replace(member, request=member.request and placement.without_needs(member.request)) for member in ask.members
    )
    return bool(seat_all(members, Sites(snapshot, replace(ask, members=members)).empty(offered)))
