"""Places requests, remembers whom it refused, and hands room that appears to the waiters in their turn."""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gpulease.kube.cluster import Cluster
from gpulease.model.ask import Ask
from gpulease.model.ledger import Holder
from gpulease.model.reasons import Reason, nearest
from gpulease.rules import placement
from gpulease.rules.booking import explainer
from gpulease.rules.quota import Headroom
from gpulease.rules.room import Room
from gpulease.rules.room_table import Scan
from gpulease.scheduling.nominator import Nominator
from gpulease.scheduling.rooms import Rooms
from gpulease.scheduling.waiters import EquivalenceClass, Waiter, Waiters
from gpulease.wakeup import Wakeup

# From a filter call to its bind, or from a wake-up to its filter call, behind a long queue in kube-scheduler.
ASSUMPTION_TTL = 15.0

_TICK = 1.0
# A request that was refused just now needs no second look at its reason.
_REASON_AGE = 2.0
# The pod cache may lag behind kube-scheduler's, but not by this much.
_POD_CACHE_LAG = 60.0


@dataclass(frozen=True)
class Decision:
    node: str = ""  # the best one, on which the room is now assumed
    fitting: list[str] = field(default_factory=list)  # all that would do, if they were asked for
    refusals: dict[str, Reason] = field(default_factory=dict)  # by node, if there is none
    reason: Reason | None = None


class Scheduler:
    def __init__(self, cluster: Cluster, wake: Callable[[Ask], None], is_waiting: Callable[[Holder], bool]) -> None:
        """`wake(ask)` must have `place` called again, once. It must not block."""
        self.waiters = Waiters()
        self.rooms = Rooms(cluster, self._room_changed)
        self.nominator = Nominator(cluster, self.rooms, is_waiting)
        self._cluster, self._wake, self._is_waiting = cluster, wake, is_waiting
        self._changed_nodes: dict[str, None] = {}
        self._due = False
        self._reasons_stale = False
        self._serving = Wakeup()
        self._reviewing = Wakeup()
        cluster.quotas.listen(self._something_changed)
        cluster.budgets.listen(self._reviewing.set)

    def place(self, ask: Ask, offered: Sequence[str], *, all_fitting: bool = False) -> Decision:
        """No I/O. Waiters are served first, so that a newcomer cannot take the room that they waited for."""
        uid, now = ask.holder.uid, self._cluster.clock()
        self._serve()
        self.rooms.forget(uid)
        left = self.rooms.headroom(ask)
        scan = self.rooms.scan(ask, offered, left.budget_mib)
        slow_path = self.rooms.of(ask, scan.slow_path)
        if node := self._assume_best(ask, [*self.rooms.of(ask, filter(None, [scan.best])), *slow_path], left):
            self.waiters.remove(uid)
            if not all_fitting:
                return Decision(node)
            score = placement.scorer(ask.request, left.budget_mib)
            return Decision(node, [*scan.fitting, *(room.node for room in slow_path if score(room) is not None)])
        refusals = self._refusals(ask, scan, left)
        reason, known = nearest(set(refusals.values())), self.waiters.get(uid)
        if known is None and not self._make_queue_space(ask):
            return Decision(refusals=dict.fromkeys(offered, Reason.TOO_MANY_WAITERS), reason=Reason.TOO_MANY_WAITERS)
        self.waiters.add(ask, offered, reason, left.budget_mib, now)
        if known is None or known.reason is not reason:
            self._reviewing.set()
        return Decision(refusals=refusals, reason=reason)

    def enqueue(self, ask: Ask, offered: Sequence[str]) -> None:
        """Give a request its turn without an answer, as for those that were waiting before this process started."""
        if len(self.waiters) < self._cluster.settings.max_waiters:
            self.waiters.add(ask, offered, Reason.SCHEDULING, -math.inf, self._cluster.clock())
            self._something_changed()

    def forget(self, uid: str) -> None:
        self.waiters.remove(uid)
        self.rooms.forget(uid)
        self.nominator.forget(uid)

    async def run(self) -> None:
        await self._cluster.synced()
        self.rooms.refresh()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._keep_serving())
            group.create_task(self._keep_reviewing())

    def _refusals(self, ask: Ask, scan: Scan, left: Headroom) -> dict[str, Reason]:
        explain, samples = explainer(ask.request, left), scan.samples
        by_kind = dict(zip(samples, map(explain, self.rooms.of(ask, samples.values())), strict=True))
        refusals = dict(zip(scan.nodes, map(by_kind.__getitem__, scan.kinds.tolist()), strict=True))
        refusals.update((room.node, explain(room)) for room in self.rooms.of(ask, scan.slow_path))
        return refusals

    def _make_queue_space(self, ask: Ask) -> bool:
        if len(self.waiters) < self._cluster.settings.max_waiters:
            return True
        if not self.waiters or self.waiters.last.ask.priority >= ask.priority:
            return False
        self._wake_waiter(self.waiters.last)
        return True

    def _assume_best(self, ask: Ask, rooms: list[Room], left: Headroom) -> str:
        """A nominee takes the room that was made for it, if it can."""
        request, own = ask.request, self._cluster.nominations.get(ask.holder.uid)
        budget_mib = left.budget_mib
        room = placement.best(request, (room for room in rooms if room.node in own), budget_mib) if own else None
        prefer = [share.uuid for share in own[room.node].devices] if own and room else []
        if not (room := room or placement.best(request, rooms, budget_mib, ask.cpu_milli)):
            return ""
        devices = placement.choose(request, room, budget_mib, prefer)
        self.rooms.assume(ask, room.node, devices, self._cluster.clock() + ASSUMPTION_TTL)
        return room.node

    def _room_changed(self, node: str) -> None:
        self._serving.set()  # also without waiters, so that the next filter call finds the room worked out
        if self.waiters:
            self._changed_nodes[node] = None
            self._something_changed()

    def _something_changed(self, *_: object) -> None:
        if self.waiters:
            self._due = self._reasons_stale = True
            self._serving.set()
            self._reviewing.set()

    async def _keep_serving(self) -> None:
        while True:
            await self._serving.wait(_TICK)
            self.rooms.forget_expired(self._cluster.clock())
            self.rooms.refresh()
            self._serve()

    def _serve(self) -> None:
        if not self._due:
            return
        changed, self._changed_nodes, self._due = list(self._changed_nodes), {}, False
        nodes_to_try: dict[EquivalenceClass, list[str]] = {}
        full: set[EquivalenceClass] = set()
        for waiter in self.waiters:
            ask, equivalents = waiter.ask, waiter.equivalents
            if equivalents in full and ask.holder.uid not in self._cluster.nominations:
                continue
            left = self.rooms.headroom(ask)
            if equivalents not in nodes_to_try:
                nodes_to_try[equivalents] = _worth_trying(waiter, changed, left)
            affordable = left.budget_mib >= (ask.request.memory_mib or 1)
            if affordable and self._assume_best(ask, self.rooms.of(ask, nodes_to_try[equivalents]), left):
                self._wake_waiter(waiter)
            else:
                equivalents.lowest_budget_mib = min(equivalents.lowest_budget_mib, left.budget_mib)
                full.add(equivalents)

    def _wake_waiter(self, waiter: Waiter) -> None:
        self.waiters.remove(waiter.ask.holder.uid)
        self._wake(waiter.ask)

    async def _keep_reviewing(self) -> None:
        """The slow work for waiters. It rests three times as long as it has worked."""
        while True:
            await self._reviewing.wait(_TICK)
            if self.waiters:
                started = self._cluster.clock()
                self._serve()
                await self.nominator.consider(list(self.waiters))
                await self._review_reasons()
                await asyncio.sleep(min(max(3 * (self._cluster.clock() - started), 0.02), 5.0))

    async def _review_reasons(self) -> None:
        """Wake those whose stated reason no longer holds, so that they are told the true one."""
        stale, self._reasons_stale = self._reasons_stale, False
        reasons: dict[EquivalenceClass, Reason] = {}
        now = self._cluster.clock()
        for waiter in self.waiters:
            ask, age = waiter.ask, now - waiter.refused_at
            if self.waiters.get(ask.holder.uid) is not waiter:
                continue
            if age > _POD_CACHE_LAG and not self._is_waiting(ask.holder):
                self.forget(ask.holder.uid)
            elif stale and age < _REASON_AGE:
                self._reasons_stale = True
            elif stale:
                if waiter.equivalents not in reasons:
                    explain = explainer(ask.request, self.rooms.headroom(ask))
                    reasons[waiter.equivalents] = nearest(
                        set(map(explain, self.rooms.of(ask, waiter.equivalents.node_set.nodes)))
                    )
                    await asyncio.sleep(0)
                own_view = ask.holder.uid in self._cluster.nominations
                changed = reasons[waiter.equivalents] is not waiter.reason and not own_view
                if changed and self.waiters.get(ask.holder.uid) is waiter:
                    self._wake_waiter(waiter)


def _worth_trying(waiter: Waiter, changed: list[str], left: Headroom) -> list[str]:
    """The nodes that changed; or all, if a quota that may have stood in the way has more room now."""
    equivalents, request = waiter.equivalents, waiter.ask.request
    most_mib = (request.memory_mib or math.inf) * (request.gpus or 1)
    if equivalents.lowest_budget_mib < min(most_mib, left.budget_mib):
        equivalents.lowest_budget_mib = left.budget_mib
        return equivalents.node_set.nodes
    return [node for node in changed if node in equivalents.node_set.members]
