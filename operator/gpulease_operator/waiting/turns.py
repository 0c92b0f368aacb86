"""The operator's queue. It does for all other requests what kube-scheduler and the extender do for pods."""

from collections.abc import Callable

from msgspec.structs import replace

from gpulease.model.ask import Ask
from gpulease.model.lease import Lease
from gpulease.model.shares import POD, Holder
from gpulease.planner.answers import Fits
from gpulease.rules.asks import nodes_for
from gpulease.rules.ranking import queue_key
from gpulease.scheduling.scheduler import Scheduler
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.waiting.head_start import HeadStarts
from gpulease_operator.waiting.nominations import Nominations
from gpulease_operator.waiting.turn import Turn


class Turns:
    """Joins the scheduler, the pods' head start and the nominations."""

    def __init__(self, cluster: OperatorCluster, nominations: Nominations, wake: Callable[[Holder], None]) -> None:
        self.nominations = nominations
        self._cluster, self._head_starts = cluster, HeadStarts(cluster)
        self._scheduler = Scheduler(cluster, lambda ask: wake(ask.holder), self._is_waiting)
        self._refused: set[str] = set()  # holder UIDs

    async def run(self) -> None:
        await self._scheduler.run()

    def enqueue_pending(self) -> None:
        """Queues all waiters at start-up, so that they are served in queue order and not as they are reconciled."""
        pending = (lease for lease in self._cluster.leases.values() if lease.is_reservation and lease.waiting)
        asks = [(ask, lease.version) for lease in pending if (ask := self._cluster.waiting_ask(lease.holder))]
        for ask, _ in sorted(asks, key=lambda pair: (queue_key(pair[0]), pair[1])):
            if ask.is_gang:
                self._cluster.loads.need()
            self._scheduler.enqueue(ask, self.offered(ask))

    def offered(self, ask: Ask) -> list[str]:
        if ask.grows:
            return [booking.node for booking in filter(None, [self._cluster.committed_booking(ask.holder)])]
        return nodes_for(ask, self._cluster.nodes.values())

    def take(self, ask: Ask, *, has_waited: bool = False) -> Turn:
        """Its seats stay assumed until `leave` is called. Without seats, it is queued."""
        uid = ask.holder.uid
        if ask.is_gang and not self._cluster.loads.need():
            return Turn(ask)
        has_waited |= uid in self._refused
        answer = self._scheduler.place(ask, self.offered(ask))
        if not isinstance(answer, Fits):
            self._refused.add(uid)
            self._head_starts.forget(uid)
            return Turn(ask, refusal=answer.reason)
        nodes = sorted({seat.node for seat in answer.seats if seat.devices}) if has_waited else []
        is_owed = any(self._head_starts.is_owed(ask, node) for node in nodes)
        return Turn(ask) if is_owed else Turn(answer.ask, answer.seats)

    async def with_choice(self, turn: Turn, lease: Lease) -> Turn:
        """Adds to a refusal the nomination that stands."""
        return replace(turn, choice=await self.nominations.choose(turn.ask, lease)) if turn.refusal else turn

    def leave(self, uid: str) -> None:
        """Gives up its place in the queue and its assumed room, as while an attempt to grant it is under way."""
        self._scheduler.forget(uid)

    def forget(self, uid: str) -> None:
        self._refused.discard(uid)
        for memory in (self._scheduler, self._head_starts, self.nominations):
            memory.forget(uid)

    def _is_waiting(self, holder: Holder) -> bool:
        ask = self._cluster.waiting_ask(holder)
        return ask is not None and (holder.kind != POD or ask.grows)
