"""Reads a waiting request's nominations, has one chosen, and drops the others. `choice` has the rule."""

import contextlib

from msgspec.structs import replace

from gpulease.decision_log import log_decision
from gpulease.kube.errors import NotFound
from gpulease.model.ask import Ask
from gpulease.model.lease import Lease
from gpulease.model.ledger import Ledger
from gpulease.model.nomination import Nomination
from gpulease.model.pod import Pod
from gpulease.planner.nominations import as_nominee, is_for
from gpulease.rules.parking import disrupts
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.eviction.evictor import Evictor
from gpulease_operator.executor import Executor
from gpulease_operator.waiting.choice import (
    Candidate,
    Choice,
    DemoteNomination,
    DropNomination,
    NominationFacts,
    choose,
)


class Nominations:
    """It remembers since when each nominee's room has been there."""

    def __init__(self, cluster: OperatorCluster, executor: Executor, evictor: Evictor) -> None:
        self._cluster, self._evictor = cluster, evictor
        executor.on(DropNomination, self._drop)
        executor.on(DemoteNomination, self._demote)
        self._fits_since: dict[str, tuple[str, float]] = {}  # by holder UID

    async def choose(self, ask: Ask, lease: Lease) -> Choice:
        cluster, uid, pin = self._cluster, ask.holder.uid, lease.status.nomination
        if pin and all(nomination.id != pin.id for nomination in cluster.nominations.get(uid, {}).values()):
            await cluster.ledgers.read(pin.node)  # another replica may have pinned one that we have not seen
        own = {node: kept for node, kept in cluster.nominations.get(uid, {}).items() if is_for(kept, ask)}
        if not own or not lease.is_stored:  # without a lease to pin it in, a nomination could never evict
            self.forget(uid)
            return Choice(drops=tuple(DropNomination(node, nomination, "NoLease") for node, nomination in own.items()))
        facts = NominationFacts(
            ask=ask,
            candidates=[self._candidate(ask, node, nomination) for node, nomination in own.items()],
            pinned_id=pin.id if pin else "",
            booked=cluster.is_being_granted(ask),
            headroom=cluster.headroom(ask),
            settings=cluster.settings,
            now=cluster.clock(),
            fits_since=self._fits_since.get(uid),
        )
        choice = choose(facts)
        # Evicting some victims is pointless if another cannot be evicted, so a new pin is tried out first.
        while (chosen := choice.nomination) and choice.pinned and chosen.id != facts.pinned_id:
            parts = [candidate for candidate in facts.candidates if candidate.nomination.id == chosen.id]
            if not await self._is_blocked(ask, parts):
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
        cluster, ask = self._cluster, as_nominee(ask, nomination)
        ledger, target = cluster.ledgers.items[node], cluster.ledgers.get(nomination.target)
        keepable = cluster.headroom_for_keeping(ask, cluster.headroom(ask), nomination)
        evictability = cluster.holders.evictability(ledger, ask)
        rights = cluster.rights.against(ask, ledger)
        return Candidate(nomination, ledger, cluster.usable(node), evictability, target, keepable, rights)

    async def _is_blocked(self, ask: Ask, parts: list[Candidate]) -> bool:
        pods: dict[str, Pod] = {}  # by UID, since each place of a gang brings all of its members
        for part in parts:
            if (ledger := self._cluster.ledgers.get(part.ledger.name)) is None:
                return True
            for grant in filter(None, map(ledger.grant, part.nomination.victims)):
                if any(self._cluster.is_set_aside(inner.holder) for inner in (grant, *ledger.inside(grant.id))):
                    return True
                if disrupts(grant, part.evictability.reason(as_nominee(ask, part.nomination), grant)):
                    pods |= {pod.uid: pod for pod in self._cluster.holders.pods_under(ledger, grant)}
        for pod in pods.values():
            if pod.node and not pod.leaving and await self._evictor.obstacle_to(pod):
                return True
        return False

    async def _drop(self, lease: Lease, action: DropNomination) -> None:
        nomination = action.nomination
        with contextlib.suppress(NotFound):
            await self._cluster.ledger_writer.change(
                action.node, None, lambda ledger: ledger.without_nomination(nomination.id)
            )
        log_decision("drop-nomination", nomination.holder, action.node, action.reason, id=nomination.id)

    async def _demote(self, lease: Lease, action: DemoteNomination) -> None:
        def demote(ledger: Ledger) -> Ledger:
            own = action.nomination.id
            nominations = (replace(kept, guaranteed=False) if kept.id == own else kept for kept in ledger.nominations)
            return replace(ledger, nominations=tuple(nominations))

        await self._cluster.ledger_writer.change(action.node, None, demote)
