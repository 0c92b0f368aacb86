"""As much of the cluster as the user may read."""

import asyncio
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpulease.kube.api import LEASES, LEDGERS, NODES, PRIORITY_CLASSES, QUOTAS, Api
from gpulease.kube.cache import Cache
from gpulease.rules.lease import Lease
from gpulease.rules.ledger import Ledger
from gpulease.rules.ledger_format import read_ledger
from gpulease.rules.names import Json
from gpulease.rules.node import Node
from gpulease.rules.quota import Quota
from gpulease_cli.reading import if_allowed, load


class PriorityClass(NamedTuple):
    version: int
    value: int
    default: bool

    @classmethod
    def from_json(cls, body: Json) -> "PriorityClass":
        return cls(int(body["metadata"]["resourceVersion"]), body["value"], body.get("globalDefault", False))


@dataclass(frozen=True)
class View:
    """None is what the user may not read."""

    namespace: str | None  # of the leases and quotas; None is all
    leases: Cache[Lease]
    quotas: Cache[Quota] | None
    ledgers: Cache[Ledger] | None
    nodes: Cache[Node] | None
    classes: Cache[PriorityClass] | None

    @classmethod
    async def load(cls, api: Api, namespace: str | None) -> "View":
        leases = await load(api, LEASES, Lease.from_json, namespace)
        others = await asyncio.gather(
            if_allowed(load(api, QUOTAS, Quota.from_json, namespace)),
            if_allowed(load(api, LEDGERS, read_ledger)),
            if_allowed(load(api, NODES, Node.from_json)),
            if_allowed(load(api, PRIORITY_CLASSES, PriorityClass.from_json)),
        )
        return cls(namespace, leases, *others)

    @property
    def caches(self) -> list[Cache[Any] | None]:
        return [self.leases, self.quotas, self.ledgers, self.nodes]

    @property
    def node_map(self) -> dict[str, Node] | None:
        return self.nodes.items if self.nodes else None

    def quotas_in(self, namespace: str) -> list[Quota]:
        return [quota for quota in self.quotas.values() if quota.namespace == namespace] if self.quotas else []

    def priority_of(self, lease: Lease) -> int:
        if "priority" in lease.status or self.classes is None:
            return int(lease.status.get("priority", 0))
        if name := lease.spec.get("priorityClassName"):
            return chosen.value if (chosen := self.classes.get(name)) else 0
        return min((each.value for each in self.classes.values() if each.default), default=0)
