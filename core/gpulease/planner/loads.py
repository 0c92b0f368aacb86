"""What all pods take of each node, GPU pods or not, and where their volumes can be used.

Those are large watches, so a service starts them only once a request has needed them.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from gpulease.model.demands import Load, capacity
from gpulease.model.names import Json
from gpulease.model.node import Node
from gpulease.model.store import Store
from gpulease.model.volumes import StorageClass, Volume, VolumeClaim


class Loads:
    """It also counts the members of gangs that have a place and are not bound yet."""

    def __init__(
        self,
        pods: Store[Load],
        claims: Store[VolumeClaim],
        volumes: Store[Volume],
        storage_classes: Store[StorageClass],
        on_need: Callable[[], None] = lambda: None,
    ) -> None:
        self.pods, self.claims, self.volumes, self.storage_classes = pods, claims, volumes, storage_classes
        self._on_need = on_need
        self._by_uid: dict[str, Load] = {}
        self._with_anti_affinity: dict[str, Load] = {}  # by UID
        self._used: dict[str, Counter[str]] = {}  # by node
        self._expected: dict[str, list[Load]] = {}
        pods.listen(self._changed)

    @property
    def known(self) -> bool:
        return self.pods.complete and self.claims.complete and self.volumes.complete and self.storage_classes.complete

    def need(self) -> bool:
        """Has the loads watched from now on. Returns whether they are known yet."""
        self._on_need()
        return self.known

    def expect(self, key: str, loads: Iterable[Load]) -> None:
        """These take the place of those that were expected under this key."""
        self._expected.pop(key, None)
        if loads := list(loads):
            self._expected[key] = loads

    def expected(self) -> dict[str, list[Load]]:
        """The expected pods that are not bound yet, by node."""
        found: dict[str, list[Load]] = {}
        for load in {load.uid: load for loads in self._expected.values() for load in loads}.values():
            if load.uid not in self._by_uid:
                found.setdefault(load.node, []).append(load)
        return found

    def all(self, expected: Mapping[str, Sequence[Load]]) -> Iterator[Load]:
        yield from self._by_uid.values()
        yield from (load for loads in expected.values() for load in loads)

    def with_anti_affinity(self, expected: Mapping[str, Sequence[Load]]) -> Iterator[Load]:
        yield from self._with_anti_affinity.values()
        yield from (load for loads in expected.values() for load in loads if load.anti_affinities)

    def amount(self, uid: str, resource: str) -> int:
        return dict(load.amounts).get(resource, 0) if (load := self._by_uid.get(uid)) else 0

    def free(self, node: Node, names: Collection[str], more: Iterable[Load], gone: Iterable[str]) -> dict[str, int]:
        """Returns what is free of the named resources, with the loads in `more` and without the pods in `gone`."""
        used = self._used.get(node.name) or Counter()
        free = {name: capacity(node, name) - used[name] for name in names}
        for loads, sign in ((more, -1), (filter(None, map(self._by_uid.get, gone)), 1)):
            for name, amount in (pair for load in loads for pair in load.amounts if pair[0] in free):
                free[name] += sign * amount
        return free

    def volume_terms(self, namespace: str, claim_name: str) -> Sequence[Json] | None:
        """The node affinity that a claim brings, which is empty if any node will do. None until that can be known."""
        if (claim := self.claims.get(claim_name, namespace)) is None:
            return None
        if claim.volume:
            return volume.terms if (volume := self.volumes.get(claim.volume)) else None
        storage_class = self.storage_classes.get(claim.storage_class)
        return storage_class.terms if storage_class and storage_class.waits_for_pod else None

    def _changed(self, old: Load | None, new: Load | None) -> None:
        if old:
            del self._by_uid[old.uid]
            self._with_anti_affinity.pop(old.uid, None)
            self._used[old.node] -= Counter(dict(old.amounts))
            if not self._used[old.node]:
                del self._used[old.node]
        if new:
            self._by_uid[new.uid] = new
            if new.anti_affinities:
                self._with_anti_affinity[new.uid] = new
            self._used.setdefault(new.node, Counter()).update(dict(new.amounts))
