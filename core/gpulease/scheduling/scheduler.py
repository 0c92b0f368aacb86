"""Places requests, queues those that it refuses, and hands room that appears to the waiters in queue order.

`place` answers one request from the caches. `cycle` looks after all that wait. Neither grants anything: the caller
takes the node to the grant protocol, and the ledger decides.
"""

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from gpulease.kube.cluster import Cluster
from gpulease.model.account import Headroom
from gpulease.model.ask import Ask
from gpulease.model.demands import Load
from gpulease.model.reasons import Reason
from gpulease.model.shares import Holder
from gpulease.planner.answers import Fits, FitsAfter, NeverFits, Waits
from gpulease.planner.free_room import any_member_fits, fit, why_refused
from gpulease.planner.plan import plan
from gpulease.planner.queue import EquivalenceClass, Queue, Waiter
from gpulease.planner.room_table import RoomTable
from gpulease.rules.ranking import queue_key
from gpulease.scheduling.nominator import Nominator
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
# The pod cache may lag behind kube-scheduler's, but not by this much.
_POD_CACHE_LAG = 60.0


class Scheduler:
    """Serves one queue. The extender has one for pods, and the operator one for all other requests."""

    def __init__(self, cluster: Cluster, wake: Callable[[Ask], None], is_waiting: Callable[[Holder], bool]) -> None:
        """`wake(ask)` must have `place` called again, once. It must not block."""
        self.waiters = Queue(cluster)
        self.rooms = cluster.rooms
        self.nominator = Nominator(cluster, is_waiting)
        self._cluster, self._wake, self._is_waiting = cluster, wake, is_waiting
        # Where room may have appeared since waiters were last admitted. None if nothing has changed, not even a quota.
        self._changed_nodes: dict[str, None] | None = None
        self._reasons_stale = False
        self._rights_seen: dict[str, dict[str, bool]] = {}  # by node, as of the last cycle
        self._admission_due, self._cycle_due = Wakeup(), Wakeup()
        self.rooms.table, self.rooms.on_change = RoomTable(), self._room_changed
        cluster.quotas.listen(lambda _old, _new: self._room_changed())
        cluster.teams.listen(lambda _old, _new: self._room_changed())
        cluster.standings.on_new_terms.append(self._terms_changed)
        cluster.loads.pods.listen(self._load_changed)
        cluster.budgets.listen(self._cycle_due.set)

    def place(self, ask: Ask, offered: Sequence[str]) -> Fits | Waits | NeverFits:
        """Assumes the room that the planner finds, or queues the request. It does no I/O."""
        self._admit_waiters()  # first, so that a newcomer cannot take the room that they waited for
        self.rooms.forget(ask.holder.uid)
        answer = plan(self._cluster, ask, offered, displace=False, keep=False)
        assert not isinstance(answer, FitsAfter)
        if isinstance(answer, Fits):
            self._assume(answer)
            self.waiters.remove(ask.holder.uid)
        elif self._make_queue_space(ask, offered):
            known = self.waiters.get(ask.holder.uid)
            self.waiters.add(ask, offered, answer.reason, self._cluster.headroom_after_assumptions(ask))
            if known is None or known.reason is not answer.reason:
                self._cycle_due.set()
        else:
            return Waits(Reason.TOO_MANY_WAITERS, dict.fromkeys(offered, Reason.TOO_MANY_WAITERS))
        return answer

    def fitting(self, ask: Ask, offered: Sequence[str]) -> list[str]:
        with self._unassumed(ask) as left:
            return self.rooms.fitting(ask, offered, left)

    def ranks(self, ask: Ask, offered: Sequence[str]) -> dict[str, int]:
        """Ranks the nodes that fit, from 0 for the best."""
        with self._unassumed(ask) as left:
            return self.rooms.ranks(ask, offered, left)

    @contextmanager
    def _unassumed(self, ask: Ask) -> Iterator[Headroom]:
        """Takes the request's own assumption out of its way for a while, and gives what its accounts have left."""
        own = self.rooms.assumptions.get(ask.holder.uid)
        self.rooms.forget(ask.holder.uid)
        yield self._cluster.headroom_after_assumptions(ask)
        if own:
            self.rooms.assume(ask, [own.seat], own.expires_at)

    def enqueue(self, ask: Ask, offered: Sequence[str]) -> None:
        """Queues a request without answering it, as for those that were waiting before this process started."""
        if len(self.waiters) < self._cluster.settings.max_waiters:
            self.waiters.add(ask, offered, Reason.SCHEDULING, Headroom(-math.inf))
            self._room_changed()

    def forget(self, uid: str) -> None:
        self.waiters.remove(uid)
        self.rooms.forget(uid)
        self.nominator.forget(uid)

    async def cycle(self) -> None:
        # 1. Drop the assumptions that no bind came for, the waiters that have gone, and lapsed rights.
        self.rooms.forget_expired(self._cluster.clock())
        self._drop_departed_waiters()
        self._notice_lapsed_rights()
        # 2. In queue order, assume room for each waiter that fits now, and wake it.
        self._admit_waiters()
        # 3. Nominate room for those that may preempt, or that starve.
        await self.nominator.nominate(list(self.waiters.in_order()))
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

    def _assume(self, fits: Fits) -> None:
        self.rooms.assume(fits.ask, fits.seats, self._cluster.clock() + ASSUMPTION_TTL)

    def _make_queue_space(self, ask: Ask, nodes: Sequence[str]) -> bool:
        """A full queue gives up its last waiter for a request that comes before it."""
        if self.waiters.get(ask.holder.uid) or len(self.waiters) < self._cluster.settings.max_waiters:
            return True
        if not self.waiters:
            return False
        last = self.waiters.last.ask
        if self._cluster.standings.active:
            ask = self._cluster.standings.ranked(ask, self.rooms.possible_costs(ask, nodes))
            last = self.waiters.ranked(self.waiters.last)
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

    def _notice_lapsed_rights(self) -> None:
        """A right of return ends with time, or with a change to an account, while its ledger stays as it is."""
        rights, ledgers = self._cluster.rights, self._cluster.ledgers.items
        held = {node: rights.held_on(ledgers[node]) for node in sorted(rights.nodes)} if self.waiters else {}
        if changed := [node for node in held if held[node] != self._rights_seen.get(node)]:
            self._room_changed(*changed)
        self._rights_seen = held

    def _admit_waiters(self) -> None:
        if self._changed_nodes is None:
            return
        changed, self._changed_nodes = list(self._changed_nodes), None
        if self._cluster.standings.active:  # a request that has come to be guaranteed passes nominations
            changed = list({*changed, *self.rooms.with_nominations})
        nodes_to_try: dict[EquivalenceClass, list[str]] = {}
        without_room: set[EquivalenceClass] = set()
        for waiter in self.waiters.in_order(without_room):
            ask, equivalents = self._cluster.as_replacement(waiter.ask), waiter.equivalents
            is_nominee = ask.holder.uid in self._cluster.nominations or ask.move is not None
            if equivalents in without_room and not is_nominee:
                continue
            left = self._cluster.headroom_after_assumptions(ask)
            if equivalents not in nodes_to_try:
                nodes_to_try[equivalents] = _worth_trying(waiter, changed, left)
            nodes = nodes_to_try[equivalents]
            if is_nominee and left.is_bounded:  # room in an account may be kept for it alone
                nodes = equivalents.node_set.nodes
            if self._assume_if_fitting(ask, nodes, left):
                self._wake_waiter(waiter)
            else:
                equivalents.note(left)
                without_room.add(equivalents)

    def _assume_if_fitting(self, ask: Ask, nodes: Sequence[str], left: Headroom) -> bool:
        """`nodes` are those that may have changed in its favour. A gang that they help can use any others too."""
        cluster = self._cluster
        if ask.is_gang:
            nodes = list(cluster.nodes.items) if any_member_fits(cluster, ask, nodes, left) else []
        if fits := nodes and fit(cluster, ask, nodes, left):
            self._assume(fits)
        return bool(fits)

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
            # A nominee sees other rooms than its equivalents do, and one that was offered no node was told nothing.
            if ask.holder.uid in self._cluster.nominations or not equivalents.node_set.nodes:
                continue
            if equivalents not in reasons:
                reasons[equivalents] = self._reason_now(waiter)
                await asyncio.sleep(0)  # filter calls must not queue behind a long list of waiters
            if reasons[equivalents] is not waiter.reason and self.waiters.get(ask.holder.uid) is waiter:
                self._wake_waiter(waiter)

    def _reason_now(self, waiter: Waiter) -> Reason:
        left = self._cluster.headroom_after_assumptions(waiter.ask)
        return why_refused(self._cluster, waiter.ask, waiter.equivalents.node_set.nodes, left)[0]

    def _wake_waiter(self, waiter: Waiter) -> None:
        self.waiters.remove(waiter.ask.holder.uid)
        self._wake(waiter.ask)


def _worth_trying(waiter: Waiter, changed: list[str], left: Headroom) -> list[str]:
    """The nodes that changed; or all, if an account that may have stood in the way has more room now."""
    equivalents, request = waiter.equivalents, waiter.ask.request
    if equivalents.has_more(left, (request.memory_mib or math.inf) * (request.gpus or 1)):
        return equivalents.node_set.nodes
    return [node for node in changed if node in equivalents.node_set.members]
