"""Places requests, queues those that it refuses, and hands room that appears to the waiters in queue order.

`place` answers one request from the caches. `cycle` looks after all that wait. Neither grants anything: the caller
takes the node to the grant protocol, and the ledger decides.
"""

import asyncio
import math
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from msgspec import Struct

from gpulease.kube.cluster import Cluster
from gpulease.model.ask import Ask
from gpulease.model.demands import Load
from gpulease.model.ledger import Holder
from gpulease.model.reasons import Reason, nearest
from gpulease.rules import placement
from gpulease.rules.booking import explainer
from gpulease.rules.queue import in_turn, queue_key
from gpulease.rules.quota import UNLIMITED, Headroom
from gpulease.rules.room import Room
from gpulease.rules.room_table import Scan
from gpulease.scheduling.gangs import GangPlanner, Seated
from gpulease.scheduling.nominator import Nominator
from gpulease.scheduling.rooms import Rooms
from gpulease.scheduling.waiters import EquivalenceClass, Waiter, Waiters
from gpulease.wakeup import Wakeup

# From a filter call to its bind, or from a wake-up to its filter call, behind a long queue in kube-scheduler.
ASSUMPTION_TTL = 15.0

_TICK = 1.0
# After a cycle the scheduler rests this many times as long as it has worked, so that filter calls keep the core.
_REST_FACTOR = 3
_SHORTEST_REST, _LONGEST_REST = 0.02, 5.0
# Each new waiter calls for a cycle over all of them, so a growing queue would otherwise get that whole share.
_REST_PER_WAITER = 0.0002
# The reason of a request that was refused just now is not checked again yet.
_REASON_AGE = 2.0
# What a waiter could cost changes only with the models in the cluster.
_COSTS_LAST = 10.0
# The pod cache may lag behind kube-scheduler's, but not by this much.
_POD_CACHE_LAG = 60.0


class Placement(Struct, frozen=True):
    """The answer to one request: a node, or the reasons why there is none."""

    node: str = ""  # the best one, on which the room is now assumed
    fitting: list[str] = []  # all that would do, if they were asked for
    refusals: dict[str, Reason] = {}  # by node, if there is none
    reason: Reason | None = None
    seated: Seated | None = None  # in place of a node, for a gang


class Scheduler:
    """One queue of requests. The extender has one for pods, and the operator one for reservations."""

    def __init__(self, cluster: Cluster, wake: Callable[[Ask], None], is_waiting: Callable[[Holder], bool]) -> None:
        """`wake(ask)` must have `place` called again, once. It must not block."""
        self.waiters = Waiters()
        self.rooms = Rooms(cluster, self._room_changed)
        self.nominator = Nominator(cluster, self.rooms, is_waiting)
        self._gangs = GangPlanner(cluster, self.rooms)
        self._cluster, self._wake, self._is_waiting = cluster, wake, is_waiting
        # Where room may have appeared since waiters were last admitted. None if nothing has changed, not even a quota.
        self._changed_nodes: dict[str, None] | None = None
        self._reasons_stale = False
        self._admission_due, self._cycle_due = Wakeup(), Wakeup()
        cluster.quotas.listen(lambda _old, _new: self._room_changed())
        cluster.teams.listen(lambda _old, _new: self._room_changed())
        cluster.team_watch.on_new_terms.append(self._terms_changed)
        cluster.loads.pods.listen(self._load_changed)
        cluster.budgets.listen(self._cycle_due.set)

    def place(self, ask: Ask, offered: Sequence[str], *, all_fitting: bool = False) -> Placement:
        """Assumes room on the best of the offered nodes, or queues the request. No I/O."""
        self._admit_waiters()  # first, so that a newcomer cannot take the room that they waited for
        self.rooms.forget(ask.holder.uid)
        left = self.rooms.headroom(ask)
        if ask.members:
            return self._place_gang(ask, offered, left)
        scan = self.rooms.scan(ask, offered, left)
        shortlist = self.rooms.of(ask, scan.shortlist)
        if not (node := self._assume_best(ask, shortlist, left)):
            return self._refuse(ask, scan, left)
        self.waiters.remove(ask.holder.uid)
        if not all_fitting:
            return Placement(node)
        others = (room.node for room in shortlist if placement.choose(ask.request, room, left))
        return Placement(node, list(dict.fromkeys([*scan.fitting, *others])))

    def enqueue(self, ask: Ask, offered: Sequence[str]) -> None:
        """Queues a request without answering it, as for those that were waiting before this process started."""
        if len(self.waiters) < self._cluster.settings.max_waiters:
            self.waiters.add(ask, offered, Reason.SCHEDULING, Headroom(-math.inf), self._cluster.clock())
            self._room_changed()

    def forget(self, uid: str) -> None:
        self.waiters.remove(uid)
        self.rooms.forget(uid)
        self.nominator.forget(uid)

    async def cycle(self) -> None:
        # 1. Drop the assumptions that no bind came for, and the waiters that have gone.
        self.rooms.forget_expired(self._cluster.clock())
        self._drop_departed_waiters()
        # 2. In queue order, assume room for each waiter that fits now, and wake it.
        self._admit_waiters()
        # 3. Nominate room for those that may preempt, or that starve.
        await self.nominator.nominate(list(self._in_order()))
        # 4. Wake those that now wait for another reason than they were told.
        await self._wake_outdated()

    async def run(self) -> None:
        await self._cluster.synced()
        self.rooms.refresh()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._keep_cycling())
            group.create_task(self._keep_admitting())

    async def _keep_cycling(self) -> None:
        while True:
            await self._cycle_due.wait(_TICK)
            started = self._cluster.clock()
            await self.cycle()
            worked = self._cluster.clock() - started
            rest = max(_REST_FACTOR * worked, _REST_PER_WAITER * len(self.waiters), _SHORTEST_REST)
            await asyncio.sleep(min(rest, _LONGEST_REST))

    async def _keep_admitting(self) -> None:
        """Step 2 again, at every change, since a cycle may be resting or waiting for the API server."""
        while True:
            await self._admission_due.wait(_TICK)
            self.rooms.refresh()  # also without waiters, so that the next filter call finds the rooms worked out
            self._admit_waiters()

    def _room_changed(self, *nodes: str) -> None:
        self._admission_due.set()
        if self.waiters:
            if self._changed_nodes is None:
                self._changed_nodes = {}
            self._changed_nodes.update(dict.fromkeys(nodes))
            self._reasons_stale = True
            self._cycle_due.set()

    def _load_changed(self, old: Load | None, new: Load | None) -> None:
        if old and (new is None or new.amounts != old.amounts):
            self._room_changed(old.node)

    def _terms_changed(self) -> None:
        for waiter in self.waiters:
            waiter.equivalents.lowest_budget_mib, waiter.equivalents.lowest_limit = -math.inf, ()
        self._room_changed()

    def _in_order(self, without_room: Container[EquivalenceClass] = ()) -> Iterator[Waiter]:
        """A team's rank changes as its waiters are served, so each turn is decided only when it comes."""
        if not self._cluster.standings.active:
            return iter(self.waiters)
        lines: dict[object, list[Waiter]] = {}
        for waiter in self.waiters:
            uid = waiter.ask.holder.uid
            lines.setdefault(uid if uid in self._cluster.nominations else waiter.equivalents, []).append(waiter)
        ranks: dict[tuple[object, int], Ask] = {}

        def key(waiter: Waiter) -> tuple[Any, ...]:
            uid = waiter.ask.holder.uid
            known = uid if uid in self._cluster.nominations else waiter.equivalents, len(self.rooms.assumptions)
            if known not in ranks:
                ranks[known] = self._ranked(waiter)
            return *queue_key(ranks[known])[:-1], waiter.ask.created_at, waiter.arrival

        return in_turn(lines.values(), key, lambda waiter: waiter.equivalents in without_room)

    def _ranked(self, waiter: Waiter) -> Ask:
        equivalents, now = waiter.equivalents, self._cluster.clock()
        if now >= equivalents.costs[0]:
            equivalents.costs = now + _COSTS_LAST, self.rooms.possible_costs(waiter.ask, equivalents.node_set.nodes)
        return self._cluster.standings.ranked(waiter.ask, equivalents.costs[1])

    def _assume_best(self, ask: Ask, rooms: list[Room], left: Headroom) -> str:
        """Returns the node, or nothing. A nominee takes the room that was made for it, if it can."""
        request, own = ask.request, self._cluster.nominations.get(ask.holder.uid)
        room = placement.best(request, (room for room in rooms if room.node in own), left) if own else None
        prefer = [share.uuid for share in own[room.node].devices] if own and room else []
        if not (room := room or placement.best(request, rooms, left, ask.cpu_milli)):
            return ""
        devices = placement.choose(request, room, left, prefer)
        self.rooms.assume(ask, room.node, devices, self._cluster.clock() + ASSUMPTION_TTL)
        return room.node

    def _refuse(self, ask: Ask, scan: Scan, left: Headroom) -> Placement:
        if not self._make_queue_space(ask, scan.nodes):
            reason = Reason.TOO_MANY_WAITERS
            return Placement(refusals=dict.fromkeys(scan.nodes, reason), reason=reason)
        refusals = self.rooms.refusals(ask, scan, left)
        return Placement(refusals=refusals, reason=self._queue(ask, scan.nodes, nearest(set(refusals.values())), left))

    def _place_gang(self, ask: Ask, nodes: Sequence[str], left: Headroom) -> Placement:
        if seated := self._gangs.assume(ask, left, self._cluster.clock() + ASSUMPTION_TTL):
            self.waiters.remove(ask.holder.uid)
            return Placement(seated=seated)
        if not self._make_queue_space(ask, nodes):
            return Placement(reason=Reason.TOO_MANY_WAITERS)
        return Placement(reason=self._queue(ask, nodes, self._gangs.refusal(ask, left), left))

    def _queue(self, ask: Ask, nodes: Sequence[str], reason: Reason, left: Headroom) -> Reason:
        known = self.waiters.get(ask.holder.uid)
        self.waiters.add(ask, nodes, reason, left, self._cluster.clock())
        if known is None or known.reason is not reason:
            self._cycle_due.set()
        return reason

    def _make_queue_space(self, ask: Ask, nodes: Sequence[str]) -> bool:
        """A full queue gives up its last waiter for a request that comes before it."""
        if self.waiters.get(ask.holder.uid) or len(self.waiters) < self._cluster.settings.max_waiters:
            return True
        if not self.waiters:
            return False
        last = self.waiters.last.ask
        if self._cluster.standings.active:
            ask = self._cluster.standings.ranked(ask, self.rooms.possible_costs(ask, nodes))
            last = self._ranked(self.waiters.last)
        if queue_key(last) <= queue_key(ask):
            return False
        self._wake_waiter(self.waiters.last)
        return True

    def _drop_departed_waiters(self) -> None:
        """A pod can be deleted before our cache has shown it, and then no event says that it has gone."""
        seen_by_now = self._cluster.clock() - _POD_CACHE_LAG
        for waiter in self.waiters:
            if waiter.refused_at < seen_by_now and not self._is_waiting(waiter.ask.holder):
                self.forget(waiter.ask.holder.uid)

    def _admit_waiters(self) -> None:
        if self._changed_nodes is None:
            return
        changed, self._changed_nodes = list(self._changed_nodes), None
        if self._cluster.standings.active:  # a request that has come to be guaranteed passes nominations
            changed = list({*changed, *self.rooms.with_nominations})
        nodes_to_try: dict[EquivalenceClass, list[str]] = {}
        without_room: set[EquivalenceClass] = set()
        for waiter in self._in_order(without_room):
            ask, equivalents = waiter.ask, waiter.equivalents
            is_nominee = ask.holder.uid in self._cluster.nominations
            if equivalents in without_room and not is_nominee:
                continue
            left = self.rooms.headroom(ask)
            if equivalents not in nodes_to_try:
                nodes_to_try[equivalents] = _worth_trying(waiter, changed, left)
            nodes = nodes_to_try[equivalents]
            if is_nominee and left is not UNLIMITED:  # room in an account may be kept for it alone
                nodes = equivalents.node_set.nodes
            if self._assume_if_fitting(ask, nodes, left):
                self._wake_waiter(waiter)
            else:
                equivalents.note(left)
                without_room.add(equivalents)

    def _assume_if_fitting(self, ask: Ask, nodes: Sequence[str], left: Headroom) -> bool:
        if ask.members:
            expires_at = self._cluster.clock() + ASSUMPTION_TTL
            return self._gangs.could_use(ask, nodes, left) and bool(self._gangs.assume(ask, left, expires_at))
        affordable = left.budget_mib >= (ask.request.memory_mib or 1)
        return affordable and bool(self._assume_best(ask, self.rooms.shortlist(ask, nodes, left), left))

    async def _wake_outdated(self) -> None:
        if not self._reasons_stale:
            return
        self._reasons_stale, now = False, self._cluster.clock()
        reasons: dict[EquivalenceClass, Reason] = {}
        for waiter in self.waiters:
            ask, equivalents = waiter.ask, waiter.equivalents
            if now - waiter.refused_at < _REASON_AGE:
                self._reasons_stale = True
                continue
            if ask.holder.uid in self._cluster.nominations:
                continue  # it sees other rooms than its equivalents do
            if equivalents not in reasons:
                reasons[equivalents] = self._reason_now(waiter)
                await asyncio.sleep(0)  # filter calls must not queue behind a long list of waiters
            if reasons[equivalents] is not waiter.reason and self.waiters.get(ask.holder.uid) is waiter:
                self._wake_waiter(waiter)

    def _reason_now(self, waiter: Waiter) -> Reason:
        if waiter.ask.members:
            return self._gangs.refusal(waiter.ask, self.rooms.headroom(waiter.ask))
        explain = explainer(waiter.ask.request, self.rooms.headroom(waiter.ask))
        return nearest(set(map(explain, self.rooms.of(waiter.ask, waiter.equivalents.node_set.nodes))))

    def _wake_waiter(self, waiter: Waiter) -> None:
        self.waiters.remove(waiter.ask.holder.uid)
        self._wake(waiter.ask)


def _worth_trying(waiter: Waiter, changed: list[str], left: Headroom) -> list[str]:
    """The nodes that changed; or all, if an account that may have stood in the way has more room now."""
    equivalents, request = waiter.equivalents, waiter.ask.request
    if equivalents.has_more(left, (request.memory_mib or math.inf) * (request.gpus or 1)):
        return equivalents.node_set.nodes
    return [node for node in changed if node in equivalents.node_set.members]
