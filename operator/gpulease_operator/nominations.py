"""Which one of a request's nominations stands. Its lease names that one, and only that one may evict."""

import contextlib
import math
from dataclasses import dataclass, replace

from gpulease.kube.errors import NotFound
from gpulease.model.ask import Ask
from gpulease.model.lease import Lease
from gpulease.model.ledger import Holder, Ledger, Nomination, NominationReason
from gpulease.model.names import Json
from gpulease.model.reasons import Reason
from gpulease.rules.booking import fits_now
from gpulease.rules.nomination import can_succeed, quota_allows
from gpulease.scheduling.evictability import EvictabilityIndex
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.eviction import evict

# Its maker's caches may be ahead of ours.
_CACHE_LAG = 2.0
# The room is there, and the nominee does not come for it: something else keeps it from this node.
_UNCLAIMED_TIMEOUT = 30.0
_RECHECK = 5.0


@dataclass(frozen=True)
class Choice:
    nomination: Nomination | None = None
    node: str = ""
    pinned: bool = False
    requeue_at: float = math.inf
    rejected: tuple[tuple[str, Nomination], ...] = ()  # with their nodes

    @property
    def pin(self) -> Json | None:
        return {"id": self.nomination.id, "node": self.node} if self.nomination and self.pinned else None

    def explain(self, reason: Reason, message: str) -> tuple[Reason, str]:
        if self.nomination is None or not self.pinned:
            return reason, message
        if self.nomination.reason is NominationReason.STARVATION:
            return reason, f"{message} Room is kept for it on {self.node} as it comes free."
        return Reason.WAITING_FOR_PREEMPTION, f"Waiting for holders on {self.node} to stop; their room is kept for it."


class Nominations:
    def __init__(self, cluster: OperatorCluster, evictability_index: EvictabilityIndex) -> None:
        self._cluster, self._evictability_index = cluster, evictability_index
        self._fits_since: dict[str, tuple[str, float]] = {}  # a nomination's id and the time, by holder UID

    async def choose(self, ask: Ask, lease: Lease) -> Choice:
        cluster, pin = self._cluster, lease.status.get("nomination") or {}
        if pin and all(each.id != pin["id"] for each in self._of(ask.holder).values()):
            await cluster.ledgers.read(pin["node"])  # another replica may have pinned one that we have not seen

        def rank(item: tuple[str, Nomination]) -> tuple[bool, bool, float, str]:
            each = item[1]
            return each.reason is NominationReason.STARVATION, each.id != pin.get("id"), each.created_at, each.id

        candidates = sorted(self._of(ask.holder).items(), key=rank)
        for node, nomination in candidates:
            ledger = cluster.ledgers.get(node)
            if ledger and (choice := await self._judge(ask, nomination, ledger, nomination.id == pin.get("id"))):
                return replace(choice, rejected=tuple(each for each in candidates if each[0] != node))
        self._fits_since.pop(ask.holder.uid, None)
        return Choice(rejected=tuple(candidates))

    async def drop_rejected(self, choice: Choice) -> None:
        """Call it once the lease names the choice, so that two replicas cannot each drop the other's."""
        for node, nomination in choice.rejected:
            await self.lapse(node, nomination)

    async def drop_all(self, holder: Holder) -> None:
        self._fits_since.pop(holder.uid, None)
        await self.drop_rejected(Choice(rejected=tuple(self._of(holder).items())))

    async def lapse(self, node: str, nomination: Nomination) -> None:
        with contextlib.suppress(NotFound):
            await self._cluster.ledger_writer.change(
                node, None, lambda ledger: ledger.without_nomination(nomination.id)
            )

    def _of(self, holder: Holder) -> dict[str, Nomination]:
        return dict(self._cluster.nominations.get(holder.uid, {}))

    async def _judge(self, ask: Ask, nomination: Nomination, ledger: Ledger, pinned: bool) -> Choice | None:
        now, uid = self._cluster.clock(), ask.holder.uid
        if self._cluster.bookings_of(ask.holder) or (self._cluster.usable(ledger.name) and fits_now(ask, ledger)):
            if self._fits_since.get(uid, ("",))[0] != nomination.id:
                self._fits_since[uid] = nomination.id, now
            lapses_at = self._fits_since[uid][1] + _UNCLAIMED_TIMEOUT
            return Choice(nomination, ledger.name, pinned, lapses_at) if now < lapses_at else None
        self._fits_since.pop(uid, None)
        if not self._can_succeed(ask, nomination, ledger, pinned):
            young = abs(now - nomination.created_at) < _CACHE_LAG
            return Choice(nomination, ledger.name, False, now + 0.1) if young else None
        if not pinned and await self._is_blocked(nomination, ledger):
            return None
        return Choice(nomination, ledger.name, True, now + _RECHECK)

    def _can_succeed(self, ask: Ask, nomination: Nomination, ledger: Ledger, pinned: bool) -> bool:
        cluster, evictability = self._cluster, self._evictability_index.of(ledger, ask)
        if not cluster.usable(ledger.name) or not can_succeed(nomination, ask, ledger, evictability):
            return False
        left = cluster.headroom(ask)
        if nomination.reason is NominationReason.STARVATION:
            fresh = cluster.clock() < nomination.created_at + cluster.settings.starvation_hold
            return fresh and quota_allows(ask, nomination.devices, (), left)
        # Once victims are leaving, grants and charges go one after the other, and the sum is off for a moment.
        ending = (grant for grant in ledger.outer_grants if grant.id in (*nomination.victims, *evictability.leaving))
        return cluster.settings.preemption and (pinned or quota_allows(ask, nomination.devices, ending, left))

    async def _is_blocked(self, nomination: Nomination, ledger: Ledger) -> bool:
        """Evicting some victims is pointless if another cannot be evicted."""
        for grant in filter(None, map(ledger.grant, nomination.victims)):
            for pod in self._evictability_index.pods_under(ledger, grant):
                if pod.node and not pod.leaving and await evict(self._cluster.api, pod, dry_run=True):
                    return True
        return False
