"""Renews one Lease of Kubernetes' own kind, by which `top` and the page can tell that some operator runs.

It is no lock: every replica renews the same one.
"""

import asyncio
import contextlib
import math
from datetime import UTC, datetime

from gpulease.kube.api import HEARTBEATS
from gpulease.kube.errors import ApiError, NotFound
from gpulease.model.names import HEARTBEAT_NAME
from gpulease_operator.cluster import OperatorCluster

_MISSED_BEATS = 3


async def keep_beating(cluster: OperatorCluster) -> None:
    api, interval, namespace = cluster.api, cluster.settings.sweep_interval, cluster.settings.own_namespace
    while True:
        renewed_at = datetime.fromtimestamp(cluster.clock(), UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"renewTime": renewed_at, "leaseDurationSeconds": math.ceil(_MISSED_BEATS * interval)}
        with contextlib.suppress(ApiError):
            try:
                await api.patch(HEARTBEATS, HEARTBEAT_NAME, namespace, {"spec": spec})
            except NotFound:
                metadata = {"name": HEARTBEAT_NAME, "namespace": namespace}
                await api.create(HEARTBEATS, {"metadata": metadata, "spec": spec})
        await asyncio.sleep(interval)
