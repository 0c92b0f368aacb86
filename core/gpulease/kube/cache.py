"""A watch cache of parsed objects.

It also takes what writes and live reads return, so a process sees its own writes at once. resourceVersions order the
two sources: an object never goes back in time, and a replayed event changes nothing.

Only a list or a live read can take it back. After etcd is restored from a backup, a watch that resumes from a
version which now lies in the future gets no events and no error. No restore is without an outage, so a watch that has
failed lists again.
"""

import asyncio
import contextlib
import logging
import random
from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

from gpulease.kube.api import Api, Resource, pages
from gpulease.kube.errors import ApiError, Expired, NotFound, SetAside, Throttled
from gpulease.kube.set_aside import SetAsideObject, SetAsideObjects, parse_or_set_aside, strings_in
from gpulease.model.names import Json
from gpulease.model.store import Store, key_of

log = logging.getLogger(__name__)


class Versioned(Protocol):
    """A parsed object that knows its resourceVersion."""

    @property
    def version(self) -> int: ...


T = TypeVar("T", bound=Versioned)


class Knowledge(NamedTuple, Generic[T]):
    """What a cache knew of one object at some moment."""

    entry: T | SetAsideObject | None
    position: int


def _identify(body: Json) -> tuple[str, int]:
    metadata = body["metadata"]
    return key_of(metadata.get("namespace"), metadata["name"]), int(metadata["resourceVersion"])


class Cache(Store[T]):
    """The objects of one resource, by `key_of`. Those that cannot be parsed are in `set_aside` instead."""

    def __init__(
        self,
        api: Api,
        resource: Resource,
        parse: Callable[[Json], T],
        *,
        labels: str = "",
        fields: str = "",
        selected: Callable[[T], bool] = lambda _: True,
        stand_in: Callable[[Json], T | None] = lambda _: None,
    ) -> None:
        """`selected` repeats the selectors, to keep out what a live read finds and the watch would never remove.

        `stand_in` makes an item for an object that is set aside, where having none would be the unsafe side.
        """
        super().__init__()
        self.api = api
        self.resource = resource
        self.set_aside = SetAsideObjects(resource)
        self.synced = asyncio.Event()  # it has been listed once
        self.current = False  # it has been listed since its watch last failed
        self._parse, self._stand_in = parse, stand_in
        self.labels, self._fields, self._selected = labels, fields, selected
        self._position = 0  # every change up to this version has been applied
        self._deleted: dict[str, int] = {}  # deletions after that position, by key

    def observe(self, body: Json) -> T:
        """Takes an object that did not come from this cache's own watch. Returns it parsed, or raises SetAside."""
        key, version = _identify(body)
        known = self.entry(key)
        entry = known if known is not None and known.version == version else self._parsed(body)
        if version > max(self._position, self._deleted.get(key, 0), known.version if known else 0):
            self._store_if_selected(key, entry)
        if isinstance(entry, SetAsideObject):
            raise SetAside(entry.message)
        return entry

    def take_event(self, kind: str | None, body: Json) -> None:
        """Takes an event of somebody else's watch. That may miss deletions, so call `relist` from time to time."""
        if kind == "DELETED":
            key, version = _identify(body)
            self._deleted[key] = max(version, self._deleted.get(key, 0))
            self._remove(body)
        else:
            with contextlib.suppress(SetAside):
                self.observe(body)

    async def read(self, name: str, namespace: str | None = None) -> T | None:
        """A live read. None is a definite 404."""
        key = key_of(namespace, name)
        before = self.knowledge_of(key)
        try:
            return self.observe_live(await self.api.get(self.resource, name, namespace), before)
        except NotFound:
            self.remove_if_still(key, before.entry)
            return None

    def knowledge_of(self, key: str) -> Knowledge[T]:
        return Knowledge(self.entry(key), self._position)

    def observe_live(self, body: Json, before: Knowledge[T]) -> T:
        """Takes the answer to a live read, given what was known when that began.

        If the cache should have had this version by then, or had a later one, etcd was restored and the watch has not
        failed yet. The answer then wins, since a holder may be ended on what the cache says next.
        """
        key, version = _identify(body)
        known_version = before.entry.version if before.entry else 0
        was_restored = version != known_version and version <= max(before.position, known_version)
        if was_restored and self.entry(key) is before.entry:
            self._store_if_selected(key, self._parsed(body))
        return self.observe(body)

    async def relist(self) -> None:
        """Brings the cache up to a live list."""
        before, deleted, position = self._entries(), dict(self._deleted), self._position
        version, listed = 0, set()
        async for listing in pages(self.api, self.resource, labels=self.labels, fields=self._fields):
            version = int(listing.version)
            for body in listing.items:
                key, listed_version = _identify(body)
                listed.add(key)
                # What was known before the list began cannot be newer than the list, unless etcd was restored.
                unchanged = self.entry(key) is before.get(key) and self._deleted.get(key) == deleted.get(key)
                known_version = before[key].version if key in before else deleted.get(key, 0)
                if unchanged and (listed_version < known_version or version < position == self._position):
                    self._store(key, self._parsed(body))
                elif version >= self._position:  # or else the watch has passed this list meanwhile
                    self._apply(body)
        # What was stored while the list was on its way may be gone too, and no later event would say so.
        for key, entry in self._entries().items():
            if key not in listed and (entry is before.get(key) or entry.version <= version):
                self._store(key, None)
        self._position = version if self._position == position else max(version, self._position)
        self._deleted = {key: at for key, at in self._deleted.items() if at > version and at != deleted.get(key)}
        self.current = self.complete = True
        self.synced.set()

    async def run(self, *, optional: bool = False) -> None:
        """List, then watch for ever. If the resource is `optional`, return once the API server does not serve it."""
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
                if optional and isinstance(error, NotFound):
                    for key in self._entries():
                        self._store(key, None)
                    return
                if not isinstance(error, Throttled):
                    listed = self.current = False
                log.log(logging.DEBUG if failures else logging.WARNING, "watch of %s: %s", self.resource.plural, error)
                failures += 1
            await asyncio.sleep(min(0.1 * 2 ** min(failures, 5), 2.0) * random.uniform(0.5, 1))

    async def _watch(self) -> None:
        events = self.api.watch(self.resource, str(self._position), labels=self.labels, fields=self._fields)
        async for kind, body in events:
            version = int(body["metadata"]["resourceVersion"])
            if version <= self._position:
                continue  # a replay, or a list has overtaken this watch
            if kind == "DELETED":
                self._remove(body)
            elif kind != "BOOKMARK":
                self._apply(body)
            self._position = version

    def remove_if_still(self, key: str, entry: T | SetAsideObject | None) -> None:
        """Forgets an object after a 404, unless the cache has seen it change since before that read.

        Anything that has come since is a new object.
        """
        if self.entry(key) is entry:
            self._store(key, None)

    def entry(self, key: str) -> T | SetAsideObject | None:
        return self.set_aside.by_key.get(key) or self.items.get(key)

    def _entries(self) -> dict[str, T | SetAsideObject]:
        return {**self.items, **self.set_aside.by_key}

    def _parsed(self, body: Json) -> T | SetAsideObject:
        try:
            return parse_or_set_aside(self.resource, self._parse, body)
        except SetAside as error:
            return SetAsideObject(_identify(body)[1], error.message, strings_in(body), self._stand_in(body))

    def _apply(self, body: Json) -> None:
        key, version = _identify(body)
        known = self.entry(key)
        if version > (known.version if known else self._deleted.get(key, 0)):
            self._store(key, self._parsed(body))

    def _remove(self, body: Json) -> None:
        key, version = _identify(body)
        if (known := self.entry(key)) is not None and known.version <= version:
            self._store(key, None)

    def _store_if_selected(self, key: str, entry: T | SetAsideObject) -> None:
        self._store(key, entry if isinstance(entry, SetAsideObject) or self._selected(entry) else None)

    def _store(self, key: str, entry: T | SetAsideObject | None) -> None:
        if isinstance(entry, SetAsideObject):
            self.set_aside.put(key, entry)
        else:
            self.set_aside.discard(key)
        self.put(key, entry.stand_in if isinstance(entry, SetAsideObject) else entry)
