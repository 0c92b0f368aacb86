"""What the extender and the operator both watch, and their one way to write ledgers and accounts."""

import asyncio
import contextlib
from collections.abc import Callable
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
from gpulease.kube.cas import StatusWriter
from gpulease.kube.errors import NotFound
from gpulease.model.account import Account, AccountKey
from gpulease.model.budgets import Budget
from gpulease.model.demands import Load
from gpulease.model.ledger import Ledger
from gpulease.model.node import Node
from gpulease.model.pod import MANAGED_PODS, Pod, same_pod
from gpulease.model.quota import Quota
from gpulease.model.shares import Holder
from gpulease.model.team import Namespace, Team
from gpulease.model.times import Clock
from gpulease.model.volumes import StorageClass, Volume, VolumeClaim
from gpulease.planner.loads import Loads
from gpulease.planner.snapshot import Snapshot, Stores
from gpulease.settings import Settings

ON_A_NODE = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"


class Cluster(Snapshot):
    """A snapshot that watches keep current."""

    nodes: Cache[Node]
    ledgers: Cache[Ledger]
    pods: Cache[Pod]
    quotas: Cache[Quota]
    teams: Cache[Team]
    budgets: Cache[Budget]

    def __init__(self, api: Api, settings: Settings, clock: Clock) -> None:
        self.api = api
        self._loads_needed = asyncio.Event()
        self._load_caches = (
            Cache(api, PODS, Load.from_json, fields=ON_A_NODE),
            Cache(api, VOLUME_CLAIMS, VolumeClaim.from_json),
            Cache(api, VOLUMES, Volume.from_json),
            Cache(api, STORAGE_CLASSES, StorageClass.from_json),
        )
        caches = (
            Cache(api, NODES, Node.from_json),
            Cache(api, LEDGERS, Ledger.from_json),
            Cache(api, PODS, Pod.from_json, labels=MANAGED_PODS, selected=lambda pod: pod.managed),
            Cache(api, QUOTAS, Quota.from_json, stand_in=Quota.stand_in),
            Cache(api, TEAMS, Team.from_json, stand_in=Team.stand_in),
            Cache(api, NAMESPACES, Namespace.from_json),
            Cache(api, BUDGETS, Budget.from_json),
        )
        super().__init__(settings, clock, Stores(*caches, Loads(*self._load_caches, on_need=self._loads_needed.set)))
        self.caches: list[Cache[Any]] = list(caches)
        self.ledger_writer = StatusWriter(self.ledgers, Ledger.to_json)
        self._quota_writer = StatusWriter(self.quotas, Quota.to_json)
        self._team_writer = StatusWriter(self.teams, Team.to_json)

    @property
    def ready(self) -> bool:
        return all(cache.complete for cache in self.caches)

    @property
    def current(self) -> bool:
        return all(cache.current for cache in self.caches)

    async def synced(self) -> None:
        for cache in self.caches:
            await cache.synced.wait()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for cache in self.caches:
                group.create_task(cache.run())
            group.create_task(self.watch_loads())

    async def watch_loads(self) -> None:
        """Waits until a request needs them."""
        await self._loads_needed.wait()
        async with asyncio.TaskGroup() as group:
            for cache in self._load_caches:
                group.create_task(cache.run())

    async def read_pod(self, holder: Holder) -> Pod | None:
        return same_pod(await self.pods.read(holder.name, holder.namespace), holder)

    def cache_of(self, account: AccountKey) -> Cache[Any]:
        return self.quotas if account.namespace else self.teams

    async def change_account(self, account: Account, edit: Callable[[Any], Any]) -> None:
        """An account that has been deleted needs no change."""
        writer: StatusWriter[Any] = self._quota_writer if account.namespace else self._team_writer
        with contextlib.suppress(NotFound):
            await writer.change(account.name, account.namespace or None, edit)
