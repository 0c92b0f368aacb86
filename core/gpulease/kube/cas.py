"""Compare-and-swap on an object's status. Edits that wait for the same object go out as one write."""

import asyncio
import random
from collections.abc import Callable, Sized
from typing import Generic, TypeVar

from gpulease import metrics
from gpulease.kube.cache import Cache, Versioned
from gpulease.kube.errors import Conflict, NotFound
from gpulease.model.names import Json
from gpulease.model.reasons import Refused
from gpulease.model.store import key_of

T = TypeVar("T", bound=Versioned)
Edit = Callable[[T], T]

_ATTEMPTS = 20
# While edits keep coming, the next write waits for them this many times as long as the last one took, up to a limit.
# A write costs the API server as much as several pods do, so the busier the server is, the fewer it gets.
_GATHER_FACTOR = 5
_LONGEST_GATHER = 1.0


class StatusWriter(Generic[T]):
    """The one way to change the status of a ledger or a quota: read, edit, and write if the version still holds."""

    def __init__(self, cache: Cache[T], dump: Callable[[T], Json]) -> None:
        self._cache = cache
        self._dump = dump
        self._waiting: dict[tuple[str, str | None], list[tuple[Edit[T], asyncio.Future[T]]]] = {}
        self._flushers: set[asyncio.Task[None]] = set()

    async def change(self, name: str, namespace: str | None, edit: Edit[T]) -> T:
        """Apply `edit` to the object as it is on the server, and return the result.

        `edit` runs again after each conflict. It may return its argument, or raise `Refused`; either verdict is
        checked against the server and never rests on the cache alone.
        """
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        if (name, namespace) not in self._waiting:
            self._waiting[name, namespace] = []
            flusher = asyncio.create_task(self._flush(name, namespace))
            self._flushers.add(flusher)
            flusher.add_done_callback(self._flushers.discard)
        self._waiting[name, namespace].append((edit, result))
        return await result

    async def _flush(self, name: str, namespace: str | None) -> None:
        clock = asyncio.get_running_loop().time
        try:
            while batch := self._waiting[name, namespace]:
                self._waiting[name, namespace], started = [], clock()
                outcomes: list[T | Exception]
                try:
                    outcomes = await self._write(name, namespace, [edit for edit, _ in batch])
                except Exception as error:
                    outcomes = [error] * len(batch)
                for (_, result), outcome in zip(batch, outcomes, strict=True):
                    if result.done():
                        continue
                    if isinstance(outcome, Exception):
                        result.set_exception(outcome)
                    else:
                        result.set_result(outcome)
                await _gather(self._waiting[name, namespace], clock() - started)
        finally:
            self._waiting.pop((name, namespace))

    async def _write(self, name: str, namespace: str | None, edits: list[Edit[T]]) -> list[T | Exception]:
        set_aside = key_of(namespace, name) in self._cache.set_aside  # then the cache has a stand-in at most
        base, live = None if set_aside else self._cache.get(name, namespace), False
        for attempt in range(_ATTEMPTS):
            if base is None:
                base, live = await self._cache.read(name, namespace), True
            if base is None:
                raise NotFound(404, f"{self._cache.resource.plural} {name!r} not found")
            edited, refusals = _apply(edits, base)
            if edited != base:
                try:
                    written = await self._cache.api.replace(self._cache.resource, self._dump(edited), sub="status")
                except Conflict:
                    metrics.CONFLICTS.labels(self._cache.resource.plural).inc()
                    await asyncio.sleep(random.uniform(0, 0.01 * attempt))
                else:
                    stored = self._cache.observe(written)
                    return [refusal or stored for refusal in refusals]
            elif live:
                return [refusal or base for refusal in refusals]
            base = None
        raise Conflict(409, f"{self._cache.resource.plural} {name!r} changed under {_ATTEMPTS} writes in a row")


async def _gather(waiting: Sized, write_time: float) -> None:
    """Lets more edits join the next write. Returns at once if none waits, and otherwise when no more are coming."""
    count = 0
    for _ in range(_GATHER_FACTOR):
        if len(waiting) == count:
            return
        count = len(waiting)
        await asyncio.sleep(min(write_time, _LONGEST_GATHER / _GATHER_FACTOR))


def _apply(edits: list[Edit[T]], value: T) -> tuple[T, list[Refused | None]]:
    refusals: list[Refused | None] = []
    for edit in edits:
        try:
            value = edit(value)
            refusals.append(None)
        except Refused as refusal:
            refusals.append(refusal)
    return value, refusals
