"""Reading the cluster with the user's own rights, which may end at one namespace."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, TypeVar, cast

from gpulease.kube.api import HEARTBEATS, LEASES, TEAMS, Api, Resource
from gpulease.kube.cache import Cache, T
from gpulease.kube.errors import ApiError, Forbidden, NotFound
from gpulease.model.names import HEARTBEAT_NAME, Json
from gpulease.model.team import Team
from gpulease.model.times import parse_time
from gpulease_cli.session import UPGRADE, Failure, Session, explained, is_unknown_resource
from gpulease_cli.words import listed

R = TypeVar("R")
_PING_SECONDS, _PING_TIMEOUT, _CLOCK_MARGIN = 3, 10, 120


class _InNamespace:
    """Narrows the lists and watches of a cache."""

    def __init__(self, api: Api, namespace: str) -> None:
        self._api, self._namespace = api, namespace

    def list(self, resource: Resource, **options: Any) -> Any:
        return self._api.list(resource, self._namespace, **options)

    def watch(self, resource: Resource, version: str, **options: Any) -> Any:
        return self._api.watch(resource, version, self._namespace, **options)


async def load(
    api: Api,
    resource: Resource,
    parse: Callable[[Json], T],
    namespace: str | None = None,
    *,
    labels: str = "",
    fields: str = "",
) -> Cache[T]:
    """A list, which `changes` can keep current."""
    source = cast(Api, _InNamespace(api, namespace)) if namespace else api
    cache = Cache(source, resource, parse, labels=labels, fields=fields)
    await cache.relist()
    return cache


def check_readable(cache: Cache[Any] | None) -> None:
    """Fails a command that would take an object that is set aside for one that is gone."""
    for message in cache.set_aside.messages() if cache else ():
        raise Failure(f"{message}; {UPGRADE}")


def warn_of_set_aside(session: Session, *caches: Cache[Any] | None) -> None:
    """What is shown leaves these objects out, so say so."""
    messages = [message for cache in caches if cache for message in cache.set_aside.messages()]
    if messages:
        others = f", and {len(messages) - 1} more" if len(messages) > 1 else ""
        session.terminal.warn(f"left out: {messages[0]}{others}; {UPGRADE}")


async def if_allowed(reading: Awaitable[R]) -> R | None:
    try:
        return await reading
    except Forbidden:
        return None


async def load_teams(api: Api) -> Cache[Team] | None:
    return await if_allowed(load(api, TEAMS, Team.from_json))


async def find(api: Api, resource: Resource, name: str, namespace: str | None = None) -> Json | None:
    try:
        return await api.get(resource, name, namespace)
    except NotFound as error:
        if is_unknown_resource(error):
            raise
        return None


def named(name: str) -> str:
    """The field selector for one object. Only for a name that the API server gave."""
    return f"metadata.name={name}"


@contextlib.asynccontextmanager
async def changes(*caches: Cache[Any] | None) -> AsyncIterator[asyncio.Event]:
    """Watches the lists. The event is set whenever one of them changes."""
    changed = asyncio.Event()
    present = [cache for cache in caches if cache is not None]
    for cache in present:
        cache.listen(lambda _old, _new: changed.set())
    watches = [asyncio.create_task(cache.run()) for cache in present]
    try:
        yield changed
    finally:
        for watch in watches:
            watch.cancel()
        await asyncio.gather(*watches, return_exceptions=True)


class Contact:
    """Notices an outage, since a broken watch or a dead operator looks like a quiet cluster."""

    def __init__(self, session: Session, namespace: str | None, caches: Iterable[Cache[Any] | None]) -> None:
        self._api, self._namespace, self._caches, self._error = session.api, namespace, list(filter(None, caches)), ""
        self._heartbeat, self._beat_at = "", time.monotonic()

    @property
    def outage(self) -> str:
        """Describes what is out of date, or nothing while all is current."""
        behind = [cache.resource.plural for cache in self._caches if not cache.current]
        return self._error or (f"the watch of {listed(behind)} has broken off" if behind else "")

    async def run(self) -> None:
        while True:
            try:
                self._error = await asyncio.wait_for(self._check(), _PING_TIMEOUT)
            except ApiError as error:
                self._error = explained(error)
            except TimeoutError:
                self._error = "the API server does not answer, or cannot read its storage"
            await asyncio.sleep(_PING_SECONDS)

    async def _check(self) -> str:
        """Unlike a call for its version, a list needs the API server's storage."""
        await self._api.list(LEASES, self._namespace, limit=1)
        listing = await if_allowed(self._api.list(HEARTBEATS, fields=named(HEARTBEAT_NAME)))
        beats = [body["spec"] for body in listing.items if "renewTime" in body["spec"]] if listing else []
        if (beat := max(beats, key=lambda spec: spec["renewTime"], default=None)) is None:
            return ""
        # Clocks differ, so the time that it names counts only for the first look, and with a wide margin.
        if beat["renewTime"] != self._heartbeat:
            age = 0 if self._heartbeat else max(time.time() - parse_time(beat["renewTime"]) - _CLOCK_MARGIN, 0)
            self._heartbeat, self._beat_at = beat["renewTime"], time.monotonic() - age
        is_dead = time.monotonic() - self._beat_at > beat.get("leaseDurationSeconds", math.inf)
        return "no gpulease operator runs, so leases are not kept current" if is_dead else ""


async def until(done: Callable[[], bool], *caches: Cache[Any] | None, timeout: float) -> bool:
    """Asks `done` after every change. False when the time is up; a timeout of 0 is none."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout or None), changes(*caches) as changed:
            while not done():
                await changed.wait()
                changed.clear()
            return True
    return False
