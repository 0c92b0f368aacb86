"""The one queue: who waits, for which nodes, and in which order they are served."""

import heapq
import itertools
import math
import operator
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from gpulease.model.account import Headroom
from gpulease.model.ask import Ask
from gpulease.model.cards import Cards
from gpulease.model.reasons import HOPELESS, Reason
from gpulease.planner.snapshot import Snapshot
from gpulease.rules.accounts import is_chargeable
from gpulease.rules.ranking import queue_key

T = TypeVar("T")

# What a waiter could cost changes only with the models in the cluster.
_COSTS_LAST = 10.0


class NodeSet:
    """The nodes that a request could use. Equal sets are one object, since thousands may wait for the same nodes."""

    def __init__(self, nodes: frozenset[str]) -> None:
        self.members = nodes
        self.nodes = sorted(nodes)


@dataclass(eq=False)
class EquivalenceClass:
    """Waiters that would get the same answer. If one of them does not fit, the others are not tried."""

    node_set: NodeSet
    # The tightest that the accounts have been since all nodes were last tried.
    lowest_budget_mib: float = math.inf
    lowest_limit: tuple[float, ...] = ()
    costs: tuple[float, Collection[Cards]] = (-math.inf, ())  # until when it is good, and what it could come to

    def note(self, left: Headroom) -> None:
        self.lowest_budget_mib = min(self.lowest_budget_mib, left.budget_mib)
        if left.limit:
            self.lowest_limit = tuple(map(min, self.lowest_limit or left.limit.left, left.limit.left))

    def has_more(self, left: Headroom, most_mib: float) -> bool:
        """Whether an account that may have stood in the way has more room now. It says so once."""
        limit = left.limit.left if left.limit else ()
        if self.lowest_budget_mib < min(most_mib, left.budget_mib) or any(map(operator.lt, self.lowest_limit, limit)):
            self.lowest_budget_mib, self.lowest_limit = left.budget_mib, limit
            return True
        return False


@dataclass(slots=True)
class Waiter:
    """A request that was refused, with the reason that it was told."""

    ask: Ask
    equivalents: EquivalenceClass
    reason: Reason
    refused_at: float
    arrival: int  # creation times are whole seconds, so this orders those of one second


def in_turn(
    lines: Iterable[Sequence[T]], key: Callable[[T], Any], gives_up: Callable[[T], bool] = lambda _: False
) -> Iterator[T]:
    """Merges lines that are each in order. A key may rise meanwhile, as when its team is served.

    Once the head of a line `gives_up`, the rest of that line is passed over.
    """
    waiting = [deque(line) for line in lines if line]
    heads = [(key(line[0]), number) for number, line in enumerate(waiting)]
    heapq.heapify(heads)
    while heads:
        known, number = heapq.heappop(heads)
        line = waiting[number]
        if key(line[0]) == known:
            yield line.popleft()
        if line and not gives_up(line[0]):
            heapq.heappush(heads, (key(line[0]), number))


def _position(waiter: Waiter) -> tuple[Any, ...]:
    return queue_key(waiter.ask), waiter.arrival


class Queue:
    """Iterating gives the waiters by priority and age. `in_order` also takes account of their teams."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._by_uid: dict[str, Waiter] = {}
        self._in_order: list[Waiter] = []
        self._arrivals = itertools.count()
        self._node_sets: WeakValueDictionary[int, NodeSet] = WeakValueDictionary()
        self._classes: WeakValueDictionary[tuple[Any, ...], EquivalenceClass] = WeakValueDictionary()

    def __len__(self) -> int:
        return len(self._in_order)

    def __iter__(self) -> Iterator[Waiter]:
        return iter(self._in_order.copy())

    def get(self, uid: str) -> Waiter | None:
        return self._by_uid.get(uid)

    @property
    def last(self) -> Waiter:
        return self._in_order[-1]

    def in_order(self, without_room: Container[EquivalenceClass] = ()) -> Iterator[Waiter]:
        """A team's rank changes as its waiters are served, so each turn is decided only when it comes.

        Once a class is in `without_room`, the rest of it may be passed over.
        """
        snapshot = self._snapshot
        if not snapshot.standings.active:
            return iter(self)

        def line_of(waiter: Waiter) -> object:
            return waiter.ask.holder.uid if waiter.ask.holder.uid in snapshot.nominations else waiter.equivalents

        lines: dict[object, list[Waiter]] = {}
        for waiter in self._in_order:
            lines.setdefault(line_of(waiter), []).append(waiter)
        ranks: dict[tuple[object, int], Ask] = {}

        def key(waiter: Waiter) -> tuple[Any, ...]:
            known = line_of(waiter), snapshot.standings.assumptions_made
            if known not in ranks:
                ranks[known] = self.ranked(waiter)
            return *queue_key(ranks[known])[:-1], waiter.ask.created_at, waiter.arrival

        return in_turn(lines.values(), key, lambda waiter: waiter.equivalents in without_room)

    def ranked(self, waiter: Waiter) -> Ask:
        """Its ask, with the rank that it has among teams at this moment."""
        standings = self._snapshot.standings
        return standings.ranked(waiter.ask, self._costs(waiter)) if standings.active else waiter.ask

    def forecast(self) -> Iterator[Ask]:
        """The order in which all would be served, each with the rank that it would have by then.

        It takes each to be served before the next, and leaves that in the standings. So it needs a snapshot of its own.
        """
        standings = self._snapshot.standings
        for waiter in self.in_order():
            yield (ask := self.ranked(waiter))
            if standings.active and is_chargeable(ask) and waiter.reason not in HOPELESS:
                costs, spare = sorted(self._costs(waiter)), standings.spare(ask)
                cheapest = min(costs, key=lambda cards: not (spare and spare.admits(cards)), default=())
                standings.assume(ask.holder.uid, ask, "", cheapest)

    def _costs(self, waiter: Waiter) -> Collection[Cards]:
        equivalents, now = waiter.equivalents, self._snapshot.clock()
        if now >= equivalents.costs[0]:
            equivalents.costs = (
                now + _COSTS_LAST,
                self._snapshot.rooms.possible_costs(waiter.ask, equivalents.node_set.nodes),
            )
        return equivalents.costs[1]

    def add(self, ask: Ask, nodes: Iterable[str], reason: Reason, left: Headroom) -> None:
        node_set, now = self._node_set(frozenset(nodes)), self._snapshot.clock()
        rank = ask.priority, ask.may_preempt, ask.after_yield, ask.holds_a_call, ask.holder.namespace
        key = node_set, ask.purpose, *rank, *sorted(member.kind for member in ask.members)
        equivalents = self._classes.setdefault(key, EquivalenceClass(node_set))
        equivalents.note(left)
        known = self.remove(ask.holder.uid)
        arrival = known.arrival if known else next(self._arrivals)
        waiter = self._by_uid[ask.holder.uid] = Waiter(ask, equivalents, reason, now, arrival)
        insort(self._in_order, waiter, key=_position)

    def remove(self, uid: str) -> Waiter | None:
        if waiter := self._by_uid.pop(uid, None):
            del self._in_order[bisect_left(self._in_order, _position(waiter), key=_position)]
        return waiter

    def _node_set(self, nodes: frozenset[str]) -> NodeSet:
        node_set = self._node_sets.get(hash(nodes))
        if node_set is None or (node_set.members is not nodes and node_set.members != nodes):
            node_set = self._node_sets[hash(nodes)] = NodeSet(nodes)
        return node_set
