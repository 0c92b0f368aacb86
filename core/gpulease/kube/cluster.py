"""What the extender and the operator both watch, and their one way to write ledgers and quotas."""

import asyncio
from typing import Any

from gpulease.kube.api import BUDGETS, LEDGERS, NODES, PODS, QUOTAS, Api
from gpulease.kube.cache import Cache, Index
from gpulease.kube.cas import StatusWriter
from gpulease.model.ask import Ask
from gpulease.model.budgets import Budget
from gpulease.model.ledger import Holder, Ledger, Nomination
from gpulease.model.ledger_format import read_ledger, write_ledger
from gpulease.model.node import Node
from gpulease.model.pod import MANAGED_PODS, Pod, same_pod
from gpulease.model.quota import Quota
from gpulease.model.times import Clock
from gpulease.rules.quota import Headroom, accounts, headroom
from gpulease.settings import Settings


class Cluster:
    """A process's picture of the cluster: its watch caches, their indexes, the settings and the clock."""

    def __init__(self, api: Api, settings: Settings, clock: Clock) -> None:
        self.api, self.settings, self.clock = api, settings, clock
        self.pods = Cache(api, PODS, Pod.from_json, labels=MANAGED_PODS, selected=lambda pod: pod.managed)
        self.nodes = Cache(api, NODES, Node.from_json)
        self.ledgers = Cache(api, LEDGERS, read_ledger)
        self.quotas = Cache(api, QUOTAS, Quota.from_json, stand_in=Quota.stand_in)
        self.budgets = Cache(api, BUDGETS, Budget.from_json)
        self.caches: list[Cache[Any]] = [self.pods, self.nodes, self.ledgers, self.quotas, self.budgets]
        self.ledger_writer = StatusWriter(self.ledgers, write_ledger)
        self.quota_writer = StatusWriter(self.quotas, Quota.to_json)
        self.quotas_in = Index(self.quotas, lambda quota: quota.namespace, lambda quota: quota.name)
        self.budgets_in = Index(self.budgets, lambda budget: budget.namespace, lambda budget: budget.name)
        self.nominations: dict[str, dict[str, Nomination]] = {}  # by holder UID, then node
        self.ledgers.listen(self._index_nominations)

    @property
    def ready(self) -> bool:
        return all(cache.synced.is_set() for cache in self.caches)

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

    def pod(self, holder: Holder) -> Pod | None:
        return same_pod(self.pods.get(holder.name, holder.namespace), holder)

    async def read_pod(self, holder: Holder) -> Pod | None:
        return same_pod(await self.pods.read(holder.name, holder.namespace), holder)

    def usable(self, node: str) -> bool:
        known = self.nodes.get(node)
        return known is not None and known.usable

    def accounts(self, ask: Ask) -> list[Quota]:
        return accounts(ask, self.quotas_in[ask.holder.namespace])

    def headroom(self, ask: Ask) -> Headroom:
        return headroom(self.accounts(ask))

    def _index_nominations(self, old: Ledger | None, new: Ledger | None) -> None:
        if old:
            for uid in {nomination.holder.uid for nomination in old.nominations}:
                del self.nominations[uid][old.name]
                if not self.nominations[uid]:
                    del self.nominations[uid]
        if new:
            for nomination in new.nominations:
                self.nominations.setdefault(nomination.holder.uid, {})[new.name] = nomination
