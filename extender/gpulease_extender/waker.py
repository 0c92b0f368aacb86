"""Has kube-scheduler try a pod again. It takes no notice of ledgers, but it does of a change to the pod."""

import asyncio
import logging
from collections.abc import Callable

from gpulease.kube.api import PODS
from gpulease.kube.cluster import Cluster
from gpulease.kube.errors import ApiError, Conflict, NotFound
from gpulease.model.names import GRANT_WAKE
from gpulease.model.shares import Holder
from gpulease.protocol import ids

log = logging.getLogger(__name__)

_WORKERS = 8
_RETRY = 1.0
_INVALID = 422  # what a patch with another pod's UID gets


class Waker:
    """Patches an annotation of each pod that is to be woken, in the background."""

    def __init__(self, cluster: Cluster, on_gone: Callable[[str], None]) -> None:
        self._cluster, self._on_gone = cluster, on_gone
        self._queue: asyncio.Queue[Holder] = asyncio.Queue()
        self._wanted: set[str] = set()  # UIDs

    def wake(self, holder: Holder) -> None:
        if holder.uid not in self._wanted:
            self._wanted.add(holder.uid)
            self._queue.put_nowait(holder)

    def cancel(self, uid: str) -> None:
        """The pod is being tried anyway, and a patch would only disturb its bind."""
        self._wanted.discard(uid)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for _ in range(_WORKERS):
                group.create_task(self._work())

    async def _work(self) -> None:
        while True:
            holder = await self._queue.get()
            if holder.uid in self._wanted:
                self._wanted.remove(holder.uid)
                await self._patch(holder)

    async def _patch(self, holder: Holder) -> None:
        body = {"metadata": {"uid": holder.uid, "annotations": {GRANT_WAKE: ids.new_id()}}}
        try:
            self._cluster.pods.observe(await self._cluster.api.patch(PODS, holder.name, holder.namespace, body))
        except ApiError as error:
            pod = self._cluster.pod(holder)
            if isinstance(error, NotFound) or (
                pod is None and (isinstance(error, Conflict) or error.status == _INVALID)
            ):
                self._on_gone(holder.uid)
            elif pod is None or pod.waiting:
                log.warning("cannot wake %s/%s yet: %s", holder.namespace, holder.name, error)
                asyncio.get_running_loop().call_later(_RETRY, self.wake, holder)
