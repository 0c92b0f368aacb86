"""What all pods take of each node, GPU pods or not. That is a large watch, so it starts with the first gang."""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterable

from gpulease.kube.api import PODS, Api
from gpulease.kube.cache import Cache
from gpulease.model.demands import Load, capacity
from gpulease.model.node import Node

_ON_A_NODE = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"


class Loads:
    """Also counts the members of gangs that have a place and are not bound yet."""

    def __init__(self, api: Api) -> None:
        self.pods = Cache(api, PODS, Load.from_json, fields=_ON_A_NODE)
        self.wanted = asyncio.Event()
        self._by_uid: dict[str, Load] = {}
        self._used: dict[str, Counter[str]] = {}  # by node
        self._expected: dict[str, list[Load]] = {}
        self.pods.listen(self._changed)

    async def run(self) -> None:
        await self.wanted.wait()
        await self.pods.run()

    def expect(self, key: str, loads: Iterable[Load]) -> None:
        """In place of those that were expected under this key."""
        self._expected.pop(key, None)
        if loads := list(loads):
            self._expected[key] = loads

    def expected(self) -> dict[str, list[Load]]:
        """By node."""
        found: dict[str, list[Load]] = {}
        for load in {each.uid: each for loads in self._expected.values() for each in loads}.values():
            if load.uid not in self._by_uid:
                found.setdefault(load.node, []).append(load)
        return found

    def free(self, node: Node, names: Collection[str], more: Iterable[Load], gone: Iterable[str]) -> dict[str, int]:
        """Of the named resources, with the loads in `more`, and without the pods whose UIDs are in `gone`."""
        used = self._used.get(node.name) or Counter()
        free = {name: capacity(node, name) - used[name] for name in names}
        for loads, sign in ((more, -1), (filter(None, map(self._by_uid.get, gone)), 1)):
            for name, amount in (each for load in loads for each in load.amounts if each[0] in free):
                free[name] += sign * amount
        return free

    def _changed(self, old: Load | None, new: Load | None) -> None:
        if old:
            del self._by_uid[old.uid]
            self._used[old.node] -= Counter(dict(old.amounts))
            if not self._used[old.node]:
                del self._used[old.node]
        if new:
            self._by_uid[new.uid] = new
            self._used.setdefault(new.node, Counter()).update(dict(new.amounts))
