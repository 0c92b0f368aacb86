"""Copies each ended lease into its namespace's GPUHistory. Nothing is decided on that record."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Sequence

from gpulease.kube.api import HISTORIES, pages
from gpulease.kube.errors import ApiError, Conflict, NotFound, Throttled, Unavailable
from gpulease.model import history
from gpulease.model.history import Ending, History
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.names import API_VERSION, NO_BACKUP_LABEL, Json
from gpulease.model.stored import Unreadable, decode, encode
from gpulease_operator.cluster import OperatorCluster

log = logging.getLogger(__name__)

# etcd keeps every version of an object for some minutes, so a namespace's endings are gathered into few writes.
_SWEEPS_PER_WRITE = 2
_PRUNE_INTERVAL = 3600.0


class EndingRecorder:
    """After a restart it sees again every ended lease that is still kept, so a crash loses none of those."""

    def __init__(self, cluster: OperatorCluster) -> None:
        self._cluster = cluster
        self._unwritten: dict[str, list[Ending]] = {}  # by namespace
        cluster.leases.listen(self._lease_changed)

    async def run(self) -> None:
        pruned_at = -math.inf
        while True:
            await asyncio.sleep(_SWEEPS_PER_WRITE * self._cluster.settings.sweep_interval)
            if self._cluster.clock() >= pruned_at + _PRUNE_INTERVAL:
                with contextlib.suppress(ApiError):
                    async for page in pages(self._cluster.api, HISTORIES):
                        for body in page.items:
                            self._unwritten.setdefault(body["metadata"]["namespace"], [])
                    pruned_at = self._cluster.clock()
            for namespace in list(self._unwritten):
                await self._flush(namespace)

    def _lease_changed(self, old: Lease | None, new: Lease | None) -> None:
        if new and new.phase is Phase.ENDED and not (old and old.phase is Phase.ENDED):
            self._unwritten.setdefault(new.namespace, []).append(Ending.of(new))

    async def _flush(self, namespace: str) -> None:
        endings = self._unwritten.pop(namespace)
        try:
            await self._write(namespace, endings)
        except (Conflict, Unavailable, Throttled):
            bounded = History().with_endings(endings, self._cluster.clock())
            self._unwritten.setdefault(namespace, []).extend(bounded.endings)
        except (ApiError, Unreadable) as error:  # as in a namespace that is being deleted
            log.info("the endings of %s are not recorded: %s", namespace, error)

    async def _write(self, namespace: str, endings: Sequence[Ending]) -> None:
        api = self._cluster.api
        metadata: Json = {"name": history.NAME, "namespace": namespace, "labels": {NO_BACKUP_LABEL: "true"}}
        body: Json = {"apiVersion": API_VERSION, "kind": history.KIND.name, "metadata": metadata}
        with contextlib.suppress(NotFound):
            body = await api.get(HISTORIES, history.NAME, namespace)
        stored, version = decode(History, body.get("spec")), body["metadata"].get("resourceVersion")
        if (merged := stored.with_endings(endings, self._cluster.clock())) == stored:
            return
        if not version:
            await api.create(HISTORIES, body | {"spec": encode(merged)})
        elif merged.endings:
            await api.replace(HISTORIES, body | {"spec": encode(merged)})
        else:
            await api.delete(HISTORIES, history.NAME, namespace, version=int(version))
