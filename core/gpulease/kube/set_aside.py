"""Objects that this build cannot read. Each costs only itself: nothing is granted or freed there, and all else goes on.

A cache leaves such an object out of its items, where it looks as if it were gone. So whoever would free something
because an object is missing must read it live, which raises `SetAside`, or ask `SetAsideObjects`.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from msgspec import Struct

from gpulease import metrics
from gpulease.kube.api import Resource
from gpulease.kube.errors import SetAside
from gpulease.model.names import Json
from gpulease.model.stored import Unreadable

log = logging.getLogger(__name__)

T = TypeVar("T")


def parse_or_set_aside(resource: Resource, parse: Callable[[Json], T], body: Json) -> T:
    try:
        return parse(body)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        name = "/".join(filter(None, (body["metadata"].get("namespace"), body["metadata"]["name"])))
        why = str(error) if isinstance(error, Unreadable) else f"cannot be read ({error!a})"
        raise SetAside(f"{resource.plural} {name} {why}") from error


def strings_in(body: Json) -> frozenset[str]:
    """Its UID and every text in its spec and status. Whatever its format, it names others by UID, name or grant id."""
    found, pending = set(), [body["metadata"].get("uid"), body.get("spec"), body.get("status")]
    while pending:
        match value := pending.pop():
            case str():
                found.add(value)
            case dict():
                pending += (*value, *value.values())
            case list():
                pending += value
    return frozenset(found)


class SetAsideObject(Struct, frozen=True):
    """What is kept of one version of such an object."""

    version: int
    message: str
    strings: frozenset[str]
    stand_in: Any  # what the cache shows in its place, if anything


class SetAsideObjects:
    """Keeps track of the objects in one cache that this version cannot read.

    Each is logged once, and counted in a metric.
    """

    def __init__(self, resource: Resource) -> None:
        self.by_key: dict[str, SetAsideObject] = {}
        self.mentioned: Counter[str] = Counter()  # how many of them have this text
        self._resource = resource
        self._gauge = metrics.SET_ASIDE.labels(resource.plural)

    def __contains__(self, key: str) -> bool:
        return key in self.by_key

    def messages(self) -> Iterator[str]:
        return (entry.message for entry in self.by_key.values())

    def put(self, key: str, new: SetAsideObject) -> None:
        old = self._pop(key)
        self.by_key[key] = new
        self.mentioned.update(new.strings)
        self._gauge.inc(old is None)
        if old is None or old.message != new.message:
            log.warning("set aside: %s", new.message)

    def discard(self, key: str) -> None:
        if self._pop(key):
            self._gauge.dec()
            log.info("no longer set aside: %s %s", self._resource.plural, key)

    def _pop(self, key: str) -> SetAsideObject | None:
        old = self.by_key.pop(key, None)
        for text in old.strings if old else ():
            self.mentioned[text] -= 1
            if not self.mentioned[text]:
                del self.mentioned[text]
        return old
