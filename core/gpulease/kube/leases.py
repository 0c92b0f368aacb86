"""The leases, which two watches share between them.

Reservations and gangs are few, and kopf watches them. Pods' records come by the thousand in a burst, and kopf starts a
task for each object, so those have the light watch of `Cache`. The API server tells the two apart by a label.
"""

from collections.abc import Collection

from gpulease.kube.api import LEASES, Api
from gpulease.kube.cache import Cache
from gpulease.kube.errors import NotFound
from gpulease.model.lease import Lease
from gpulease.model.names import POD_LABEL, Json
from gpulease.model.store import Store, key_of

NOT_OF_A_POD = f"!{POD_LABEL}"


class LeaseCache(Store[Lease]):
    """Both caches as one store. A relabelled lease is in both for a moment, and the newer version counts."""

    def __init__(self, api: Api) -> None:
        super().__init__()
        self.api = api
        self.of_pods = Cache(api, LEASES, Lease.from_json, labels=POD_LABEL)
        self.others = Cache(api, LEASES, Lease.from_json, labels=NOT_OF_A_POD)
        self._parts = self.of_pods, self.others
        for part in self._parts:
            part.listen(self._part_changed)

    def observe(self, body: Json) -> Lease:
        """Takes in a lease that a call has returned, as `Cache.observe` does."""
        return self._part_for(body).observe(body)

    async def read(self, name: str, namespace: str) -> Lease | None:
        """A live read. None is a definite 404."""
        key = key_of(namespace, name)
        before = {part: part.knowledge_of(key) for part in self._parts}
        try:
            body = await self.api.get(LEASES, name, namespace)
        except NotFound:
            for part, known in before.items():
                part.remove_if_still(key, known.entry)
            return None
        part = self._part_for(body)
        return part.observe_live(body, before[part])

    def is_set_aside(self, key: str) -> bool:
        return any(key in part.set_aside for part in self._parts)

    def is_mentioned_by_set_aside(self, text: str) -> bool:
        return any(text in part.set_aside.mentioned for part in self._parts)

    @property
    def mentioned_by_set_aside(self) -> Collection[str]:
        return self.of_pods.set_aside.mentioned.keys() | self.others.set_aside.mentioned.keys()

    def _part_for(self, body: Json) -> Cache[Lease]:
        return self.of_pods if POD_LABEL in (body["metadata"].get("labels") or {}) else self.others

    def _part_changed(self, old: Lease | None, new: Lease | None) -> None:
        if changed := new or old:
            key = key_of(changed.namespace, changed.name)
            versions = filter(None, (part.items.get(key) for part in self._parts))
            newest = max(versions, key=lambda lease: lease.version, default=None)
            if newest is not self.items.get(key):
                self.put(key, newest)
