"""A snapshot with all that the scheduler reads, for the commands that plan moves. It takes an admin's rights."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from gpulease.kube.api import (
    BUDGETS,
    LEDGERS,
    NAMESPACES,
    NODES,
    PODS,
    QUOTAS,
    STORAGE_CLASSES,
    TEAMS,
    VOLUME_CLAIMS,
    VOLUMES,
    Api,
)
from gpulease.kube.cache import Cache
from gpulease.kube.cluster import ON_A_NODE
from gpulease.model.budgets import Budget
from gpulease.model.demands import Load
from gpulease.model.ledger import Ledger
from gpulease.model.names import Json
from gpulease.model.node import Node
from gpulease.model.pod import MANAGED_PODS, Pod
from gpulease.model.quota import Quota
from gpulease.model.store import Store
from gpulease.model.team import Namespace, Team
from gpulease.model.volumes import StorageClass, Volume, VolumeClaim
from gpulease.planner.snapshot import Snapshot
from gpulease.settings import Settings
from gpulease_cli.reading import load


async def load_snapshot(api: Api, parse_pod: Callable[[Json], Pod] = Pod.from_json) -> Snapshot:
    """It has the default settings, since only the services can read the chart's."""
    snapshot = Snapshot(Settings(), time.time)
    loads = snapshot.loads
    sources: list[tuple[Store[Any], Awaitable[Cache[Any]]]] = [
        (snapshot.nodes, load(api, NODES, Node.from_json)),
        (snapshot.ledgers, load(api, LEDGERS, Ledger.from_json)),
        (snapshot.pods, load(api, PODS, parse_pod, labels=MANAGED_PODS)),
        (snapshot.quotas, load(api, QUOTAS, Quota.from_json)),
        (snapshot.namespaces, load(api, NAMESPACES, Namespace.from_json)),
        (snapshot.teams, load(api, TEAMS, Team.from_json)),
        (snapshot.budgets, load(api, BUDGETS, Budget.from_json)),
        (loads.pods, load(api, PODS, Load.from_json, fields=ON_A_NODE)),
        (loads.claims, load(api, VOLUME_CLAIMS, VolumeClaim.from_json)),
        (loads.volumes, load(api, VOLUMES, Volume.from_json)),
        (loads.storage_classes, load(api, STORAGE_CLASSES, StorageClass.from_json)),
    ]
    caches = await asyncio.gather(*(reading for _, reading in sources))
    for (store, _), cache in zip(sources, caches, strict=True):
        store.fill(cache)
    return snapshot
