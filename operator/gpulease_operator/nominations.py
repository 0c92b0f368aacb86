"""Reads a waiting request's nominations, and has one chosen. `decide.nomination` has the rule."""

from msgspec.structs import replace

from gpulease.model.ask import Ask
from gpulease.model.lease import Lease
from gpulease.model.ledger import Nomination
from gpulease.model.pod import Pod
from gpulease.rules.nomination import as_nominee
from gpulease.rules.parking import disrupts
from gpulease.scheduling.evictability import EvictabilityIndex
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.decide.decision import DropNomination
from gpulease_operator.decide.nomination import Candidate, Choice, NominationFacts, choose
from gpulease_operator.eviction import Evictor


class Nominations:
    """Writes nothing. It remembers since when each nominee's room has been there."""

    def __init__(self, cluster: OperatorCluster, evictability: EvictabilityIndex, evictor: Evictor) -> None:
        self._cluster, self._evictability, self._evictor = cluster, evictability, evictor
        self._fits_since: dict[str, tuple[str, float]] = {}  # by holder UID

    async def choose(self, ask: Ask, lease: Lease) -> Choice:
        cluster, uid, pin = self._cluster, ask.holder.uid, lease.status.get("nomination") or {}
        if pin and all(each.id != pin["id"] for each in cluster.nominations.get(uid, {}).values()):
            await cluster.ledgers.read(pin["node"])  # another replica may have pinned one that we have not seen
        own = cluster.nominations.get(uid, {})
        if not own or not lease.is_stored:  # without a lease to pin it in, a nomination could never evict
            self.forget(uid)
            return Choice(drops=tuple(DropNomination(node, each, "NoLease") for node, each in own.items()))
        facts = NominationFacts(
            ask=ask,
            candidates=[self._candidate(ask, node, nomination) for node, nomination in own.items()],
            pinned_id=pin.get("id", ""),
            booked=bool(cluster.bookings_of(ask.holder)),
            headroom=cluster.headroom(ask),
            settings=cluster.settings,
            now=cluster.clock(),
            fits_since=self._fits_since.get(uid),
        )
        choice = choose(facts)
        # Evicting some victims is pointless if another cannot be evicted, so a new pin is tried out first.
        while (chosen := choice.nomination) and choice.pinned and chosen.id != facts.pinned_id:
            parts = [each for each in facts.candidates if each.nomination.id == chosen.id]
            if not await self._is_blocked(parts):
                break
            facts = replace(facts, blocked=(*facts.blocked, chosen.id))
            choice = choose(facts)
        self.forget(uid)
        if choice.fits_since:
            self._fits_since[uid] = choice.fits_since
        return choice

    def forget(self, uid: str) -> None:
        self._fits_since.pop(uid, None)

    def _candidate(self, ask: Ask, node: str, nomination: Nomination) -> Candidate:
        ledger = self._cluster.ledgers.items[node]
        ask, target = as_nominee(ask, nomination), self._cluster.ledgers.get(nomination.target)
        return Candidate(nomination, ledger, self._cluster.usable(node), self._evictability.of(ledger, ask), target)

    async def _is_blocked(self, parts: list[Candidate]) -> bool:
        pods: dict[str, Pod] = {}  # by UID, since each place of a gang brings all of its members
        for part in parts:
            if (ledger := self._cluster.ledgers.get(part.ledger.name)) is None:
                return True
            for grant in filter(None, map(ledger.grant, part.nomination.victims)):
                if any(self._cluster.is_set_aside(each.holder) for each in (grant, *ledger.inside(grant.id))):
                    return True
                pods |= {pod.uid: pod for pod in self._evictability.pods_under(ledger, grant) if disrupts(grant)}
        for pod in pods.values():
            if pod.node and not pod.leaving and await self._evictor.obstacle_to(pod):
                return True
        return False
