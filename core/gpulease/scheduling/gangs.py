"""Seats a gang, or says why it cannot be seated. `Scheduler` calls it when the gang's turn has come."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from gpulease.kube.cluster import Cluster
from gpulease.model.ask import Ask
from gpulease.model.demands import Load
from gpulease.model.ledger import total_mib
from gpulease.model.quota import Quota
from gpulease.model.reasons import Reason
from gpulease.model.team import added
from gpulease.rules.placement import without_needs
from gpulease.rules.quota import Headroom
from gpulease.rules.seating import Seating, fill, seat_all
from gpulease.scheduling.gang_sites import Sites
from gpulease.scheduling.rooms import Rooms


class Seated(NamedTuple):
    """A gang's seats. `ask` has the rank at which it was given them."""

    ask: Ask
    seats: Seating


class GangPlanner:
    """It assumes the room of the seats that it finds, and writes nothing."""

    def __init__(self, cluster: Cluster, rooms: Rooms) -> None:
        self._cluster, self._rooms = cluster, rooms

    def could_use(self, ask: Ask, nodes: Iterable[str], left: Headroom) -> bool:
        """Whether any one member fits on any of these nodes. If none does, they have not helped it."""
        lines = [[member] for member in {each.kind: each for each in ask.members}.values()]
        sites = Sites(self._cluster, self._rooms, replace(ask, guaranteed=left.guarantee is not None), nodes)
        return any(next(fill(site, lines, left), None) for site in sites.now())

    def assume(self, ask: Ask, left: Headroom, expires_at: float) -> Seated | None:
        if not self._cluster.loads.pods.synced.is_set() or (seated := self._seat(ask, left)) is None:
            return None
        self._rooms.assume_parts(ask, [(each.node, each.devices) for each in seated.seats], expires_at)
        loads = (Load(0, each.member.holder.uid, each.node, each.member.demands.amounts) for each in seated.seats)
        self._cluster.loads.expect(ask.holder.uid, loads)
        return seated

    def refusal(self, ask: Ask, left: Headroom) -> Reason:
        """As for a pod, an account is named before the cards, unless the gang could never fit them."""
        sites = Sites(self._cluster, self._rooms, ask)
        if not (ever := seat_all(ask.members, empty := sites.empty())):
            return Reason.NOT_OFFERED if self._lacks_only_features(ask) else Reason.NEVER_FITS
        leases = sum(member.request is not None for member in ask.members)
        if any(isinstance(each, Quota) and leases > each.leases for each in self._cluster.accounts(ask)):
            return Reason.EXCEEDS_QUOTA
        # If the accounts would admit it on some cards, what stands in its way is on the cards that are free.
        unaffordable = seat_all(ask.members, sites.now()) if seat_all(ask.members, empty, left) else ever
        if unaffordable:
            mib, cards = sum(total_mib(each.devices) for each in unaffordable), added(e.cards for e in unaffordable)
            reason = left.refusal(mib, cards) or Reason.WAITING_FOR_QUOTA
            return reason if unaffordable is ever else _PASSING.get(reason, reason)
        return Reason.UNSCHEDULABLE if seat_all(ask.members, sites.for_gpus_alone()) else Reason.WAITING_FOR_MEMORY

    def _lacks_only_features(self, ask: Ask) -> bool:
        """For a gang that could never be seated: whether it could if no member asked for the cap."""
        if not any(member.request and member.request.needs for member in ask.members):
            return False
        members = tuple(
            replace(member, request=member.request and without_needs(member.request)) for member in ask.members
        )
        return bool(seat_all(members, Sites(self._cluster, self._rooms, replace(ask, members=members)).empty()))

    def _seat(self, ask: Ask, left: Headroom) -> Seated | None:
        """Within its team's guarantee if it can be, and away from the nodes where it last failed to start."""
        tries = [(replace(ask, guaranteed=True), left.within_guarantee)] if left.guarantee else []
        for ranked, budget in (*tries, (ask, left)):
            sites = Sites(self._cluster, self._rooms, ranked).now()
            others = [[site for site in sites if site.node.name not in ask.avoid]] if ask.avoid else []
            for some in (*others, sites):
                if seats := seat_all(ask.members, some, budget, self._cluster.settings.gang_topology_label):
                    return Seated(ranked, seats)
        return None


_PASSING = {Reason.EXCEEDS_QUOTA: Reason.WAITING_FOR_QUOTA, Reason.EXCEEDS_TEAM_LIMIT: Reason.WAITING_FOR_TEAM_LIMIT}
