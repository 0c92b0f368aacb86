"""Who was refused, and on which nodes, in queue order."""

import itertools
import math
import operator
from bisect import bisect_left, insort
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from gpulease.model.ask import Ask
from gpulease.model.reasons import Reason
from gpulease.model.team import Cards
from gpulease.rules.queue import queue_key
from gpulease.rules.quota import Headroom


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


def _position(waiter: Waiter) -> tuple[Any, ...]:
    return queue_key(waiter.ask), waiter.arrival


class Waiters:
    """The queue, by priority and age. Where there are teams, `Scheduler` merges it anew by their ranks."""

    def __init__(self) -> None:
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

    def add(self, ask: Ask, nodes: Iterable[str], reason: Reason, left: Headroom, now: float) -> None:
        node_set = self._node_set(frozenset(nodes))
        key: tuple[Any, ...] = (
            node_set,
            ask.request,
            ask.priority,
            ask.may_preempt,
            ask.after_yield,
            ask.grows,
            ask.wakes,
        )
        key += (ask.holder.namespace, *sorted(member.kind for member in ask.members))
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
        if node_set is None or node_set.members != nodes:
            node_set = self._node_sets[hash(nodes)] = NodeSet(nodes)
        return node_set
