"""A queue of things to reconcile. One key is worked on by one task at a time, and a failure is tried again.

Urgent keys go at once. The others only keep leases current, so they are deferred during a burst of pods: the API
server's time is better spent on binding them.
"""

import asyncio
import heapq
import itertools
import logging
import math
import random
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from gpulease.kube.errors import ApiError, Conflict, NotFound
from gpulease.model.reasons import Refused
from gpulease.model.times import Clock

log = logging.getLogger(__name__)

K = TypeVar("K", bound=Hashable)

LONGEST_DEFERRAL = 60.0

_URGENT_WORKERS = 8
_DEFERRED_WORKERS = 6
_GATHER = 0.2  # long enough for a pod to be bound, so that its lease is written once
_FIRST_RETRY = 0.05
_LONGEST_RETRY = 5.0


class WorkQueue(Generic[K]):
    """Calls `reconcile` for a key when it is added, when its deadline comes, and with a backoff after a failure."""

    def __init__(
        self, reconcile: Callable[[K], Awaitable[float]], clock: Clock, busy: Callable[[], bool] = lambda: False
    ) -> None:
        """`reconcile` returns the time at which to call it again, or infinity."""
        self._reconcile, self._clock, self._busy = reconcile, clock, busy
        self._urgent: set[K] = set()
        self._urgent_order: asyncio.Queue[K] = asyncio.Queue()
        self._deferred: dict[K, float] = {}  # since when
        self._deferred_order: list[tuple[float, int, K]] = []
        self._has_deferred = asyncio.Event()
        self._sequence = itertools.count()
        self._running: dict[K, bool] = {}  # whether it was asked for again meanwhile
        self._timers: dict[K, tuple[float, asyncio.TimerHandle]] = {}
        self._failures: dict[K, int] = {}

    def add(self, key: K) -> None:
        if key not in self._urgent:
            self._urgent.add(key)
            self._urgent_order.put_nowait(key)

    def add_deferred(self, key: K) -> None:
        if key not in self._deferred:
            now = self._deferred[key] = self._clock()
            # Replicas take a backlog in different orders, so that they share the work and do not race for each key.
            rank = now + random.uniform(0, min(len(self._deferred) / 20, 20))
            heapq.heappush(self._deferred_order, (rank, next(self._sequence), key))
            self._has_deferred.set()

    def add_at(self, key: K, at: float) -> None:
        """The earliest time wins."""
        if at < self._timers.get(key, (math.inf,))[0]:
            self._cancel_timer(key)
            delay = max(at - self._clock(), 0) + 0.001
            self._timers[key] = at, asyncio.get_running_loop().call_later(delay, self._on_time, key)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for work in [self._work_urgent] * _URGENT_WORKERS + [self._work_deferred] * _DEFERRED_WORKERS:
                    group.create_task(work())
        finally:
            for key in list(self._timers):
                self._cancel_timer(key)

    def _on_time(self, key: K) -> None:
        del self._timers[key]
        self.add(key)

    def _cancel_timer(self, key: K) -> None:
        if timer := self._timers.pop(key, None):
            timer[1].cancel()

    async def _work_urgent(self) -> None:
        while True:
            key = await self._urgent_order.get()
            self._urgent.remove(key)
            await self._work_on(key)

    async def _work_deferred(self) -> None:
        while True:
            if not self._deferred_order:
                self._has_deferred.clear()
                await self._has_deferred.wait()
                continue
            key = self._deferred_order[0][2]
            waited = self._clock() - self._deferred[key]
            if 0 <= waited < _GATHER:
                await asyncio.sleep(_GATHER - waited + 0.001)
            elif waited < LONGEST_DEFERRAL and self._busy():
                await asyncio.sleep(_GATHER)
            else:
                heapq.heappop(self._deferred_order)
                del self._deferred[key]
                await self._work_on(key)

    async def _work_on(self, key: K) -> None:
        if key in self._running:
            self._running[key] = True
            return
        self._running[key] = False
        self._cancel_timer(key)
        try:
            self.add_at(key, await self._reconcile(key))
            self._failures.pop(key, None)
        except Exception as error:
            failures = self._failures[key] = self._failures.get(key, 0) + 1
            _report(key, error, failures)
            pause = min(_FIRST_RETRY * 2 ** min(failures - 1, 10), _LONGEST_RETRY)
            self.add_at(key, self._clock() + pause * random.uniform(0.5, 1))
        if self._running.pop(key):
            self.add(key)
        await asyncio.sleep(0)  # a long run of keys that need no I/O must not starve the watches


def _report(key: object, error: Exception, failures: int) -> None:
    if not isinstance(error, ApiError | Refused):
        log.error("reconciling %r failed", key, exc_info=error)  # a bug; one odd object must not stop the others
    elif failures == (5 if isinstance(error, Conflict | NotFound | Refused) else 1):
        log.warning("reconciling %r: %s", key, error)
