"""A watch cache of parsed objects.

It also takes what writes and live reads return, so a process sees its own writes at once. resourceVersions order the
two sources: an object never goes back in time, and a replayed event changes nothing.
"""

import asyncio
import logging
import random
from collections.abc import Callable, Iterable
from typing import Generic, Protocol, TypeVar

from gpulease.kube.api import Api, Resource, pages
from gpulease.kube.errors import ApiError, Expired, NotFound
from gpulease.model.names import Json

log = logging.getLogger(__name__)


class Versioned(Protocol):
    @property
    def version(self) -> int: ...


T = TypeVar("T", bound=Versioned)
Listener = Callable[[T | None, T | None], None]


def key_of(namespace: str | None, name: str) -> str:
    return f"{namespace}/{name}" if namespace else name


def _identify(body: Json) -> tuple[str, int]:
    metadata = body["metadata"]
    return key_of(metadata.get("namespace"), metadata["name"]), int(metadata["resourceVersion"])


class Cache(Generic[T]):
    def __init__(
        self,
        api: Api,
        resource: Resource,
        parse: Callable[[Json], T],
        *,
        labels: str = "",
        fields: str = "",
        selected: Callable[[T], bool] = lambda _: True,
    ) -> None:
        """`selected` repeats the selectors, to keep out what a live read finds and the watch would never remove."""
        self.api = api
        self.resource = resource
        self.items: dict[str, T] = {}
        self.synced = asyncio.Event()
        self._parse = parse
        self._labels, self._fields, self._selected = labels, fields, selected
        self._listeners: list[Listener[T]] = []
        self._position = 0  # every change up to this version has been applied
        self._deleted: dict[str, int] = {}  # deletions after that position, by key

    def get(self, name: str, namespace: str | None = None) -> T | None:
        return self.items.get(key_of(namespace, name))

    def values(self) -> Iterable[T]:
        return self.items.values()

    def listen(self, listener: Listener[T]) -> None:
        """Call `listener(old, new)` after each change. It must not block."""
        self._listeners.append(listener)

    def observe(self, body: Json) -> T:
        """Take an object that did not come from this cache's own watch, and return it parsed."""
        key, version = _identify(body)
        known = self.items.get(key)
        if known is not None and known.version == version:
            return known
        parsed = self._parse(body)
        if version > max(self._position, self._deleted.get(key, 0)) and (known is None or known.version < version):
            if self._selected(parsed):
                self._store(key, parsed)
            elif known is not None:
                self._store(key, None)
        return parsed

    def forget(self, body: Json) -> None:
        """Take a deletion that somebody else's watch saw. Call `relist` from time to time then."""
        key, version = _identify(body)
        self._deleted[key] = max(version, self._deleted.get(key, 0))
        self._remove(body)

    def _remove(self, body: Json) -> None:
        key, version = _identify(body)
        if (known := self.items.get(key)) is not None and known.version <= version:
            self._store(key, None)

    async def read(self, name: str, namespace: str | None = None) -> T | None:
        """A live read. None is a definite 404."""
        key = key_of(namespace, name)
        before = self.items.get(key)
        try:
            return self.observe(await self.api.get(self.resource, name, namespace))
        except NotFound:
            if before is not None and self.items.get(key) is before:
                self._store(key, None)
            return None

    async def relist(self) -> None:
        """Bring the cache up to a live list."""
        before, position = dict(self.items), self._position
        version, listed = 0, set()
        async for listing in pages(self.api, self.resource, labels=self._labels, fields=self._fields):
            version = int(listing.version)
            for body in listing.items:
                key, _ = _identify(body)
                listed.add(key)
                if version < position:  # etcd was restored from a backup
                    self._store(key, self._parse(body))
                elif version >= self._position:  # or else the watch has passed this list meanwhile
                    self._apply(body)
        # What was stored while the list was on its way may be gone too, and no later event would say so.
        for key in [key for key in self.items if key not in listed]:
            if self.items[key] is before.get(key) or self.items[key].version <= version:
                self._store(key, None)
        self._position = version if version < position else max(version, self._position)
        self._deleted = {key: at for key, at in self._deleted.items() if at > version}
        self.synced.set()

    async def run(self) -> None:
        """List, then watch for ever; a dropped watch resumes where it was."""
        listed, failures = False, 0
        while True:
            try:
                if not listed:
                    await self.relist()
                    listed = True
                await self._watch()
                failures = 0
            except Expired:
                listed = False
            except ApiError as error:
                log.log(logging.DEBUG if failures else logging.WARNING, "watch of %s: %s", self.resource.plural, error)
                failures += 1
            await asyncio.sleep(min(0.1 * 2 ** min(failures, 5), 2.0) * random.uniform(0.5, 1))

    async def _watch(self) -> None:
        events = self.api.watch(self.resource, str(self._position), labels=self._labels, fields=self._fields)
        async for kind, body in events:
            version = int(body["metadata"]["resourceVersion"])
            if version <= self._position:
                continue  # a replay, or a list has overtaken this watch
            if kind == "DELETED":
                self._remove(body)
            elif kind != "BOOKMARK":
                self._apply(body)
            self._position = version

    def _apply(self, body: Json) -> None:
        key, version = _identify(body)
        known = self.items.get(key)
        if version > (known.version if known else self._deleted.get(key, 0)):
            self._store(key, self._parse(body))

    def _store(self, key: str, new: T | None) -> None:
        old = self.items.get(key)
        if new is None:
            del self.items[key]
        else:
            self.items[key] = new
        for listener in self._listeners:
            listener(old, new)


class Index(Generic[T]):
    """A cache's objects, grouped by a value of theirs."""

    def __init__(self, cache: Cache[T], group: Callable[[T], str], member: Callable[[T], str]) -> None:
        self.groups: dict[str, dict[str, T]] = {}
        self._group, self._member = group, member
        cache.listen(self._update)

    def __getitem__(self, group: str) -> list[T]:
        return list(self.groups.get(group, {}).values())

    def _update(self, old: T | None, new: T | None) -> None:
        if old is not None:
            members = self.groups[self._group(old)]
            del members[self._member(old)]
            if not members:
                del self.groups[self._group(old)]
        if new is not None:
            self.groups.setdefault(self._group(new), {})[self._member(new)] = new
