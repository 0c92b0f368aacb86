"""As much of the cluster as the user may read."""

import asyncio
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpulease.kube.api import LEASES, LEDGERS, NODES, PODS, PRIORITY_CLASSES, QUOTAS, Api
from gpulease.kube.cache import Cache
from gpulease.model.lease import Lease, Phase
from gpulease.model.ledger import Holder, Ledger
from gpulease.model.ledger_format import read_ledger
from gpulease.model.names import Json
from gpulease.model.node import Node
from gpulease.model.pod import MANAGED_PODS, Pod
from gpulease.model.quota import Quota
from gpulease.model.reasons import Reason, explain_scheduler_message
from gpulease.model.request import Request
from gpulease_cli.reading import if_allowed, load


class PriorityClass(NamedTuple):
    version: int
    value: int
    default: bool

    @classmethod
    def from_json(cls, body: Json) -> "PriorityClass":
        return cls(int(body["metadata"]["resourceVersion"]), body["value"], body.get("globalDefault", False))


class Queued(NamedTuple):
    holder: Holder
    request: Request | None
    priority: int
    since: float
    reason: str
    message: str


@dataclass(frozen=True)
class View:
    """None is what the user may not read."""

    namespace: str | None  # of the leases, pods and quotas; None is all
    leases: Cache[Lease]
    unbound_pods: Cache[Pod] | None
    quotas: Cache[Quota] | None
    ledgers: Cache[Ledger] | None
    nodes: Cache[Node] | None
    classes: Cache[PriorityClass] | None

    @classmethod
    async def load(cls, api: Api, namespace: str | None) -> "View":
        leases = await load(api, LEASES, Lease.from_json, namespace)
        others = await asyncio.gather(
            if_allowed(load(api, PODS, Pod.from_json, namespace, labels=MANAGED_PODS, fields="spec.nodeName=")),
            if_allowed(load(api, QUOTAS, Quota.from_json, namespace)),
            if_allowed(load(api, LEDGERS, read_ledger)),
            if_allowed(load(api, NODES, Node.from_json)),
            if_allowed(load(api, PRIORITY_CLASSES, PriorityClass.from_json)),
        )
        return cls(namespace, leases, *others)

    @property
    def caches(self) -> list[Cache[Any] | None]:
        return [self.leases, self.unbound_pods, self.quotas, self.ledgers, self.nodes]

    @property
    def node_map(self) -> dict[str, Node] | None:
        return self.nodes.items if self.nodes else None

    def quotas_in(self, namespace: str) -> list[Quota]:
        return [quota for quota in self.quotas.values() if quota.namespace == namespace] if self.quotas else []

    def queue(self) -> list[Queued]:
        """In turn. Pods are taken from the pods themselves where possible, since their leases trail them."""
        pending = {lease.holder: lease for lease in self.leases.values() if lease.phase is Phase.PENDING}
        queue = [
            Queued(holder, lease.request, self.priority_of(lease), lease.created_at, *_recorded(lease))
            for holder, lease in pending.items()
            if lease.is_reservation or self.unbound_pods is None
        ]
        for pod in self.unbound_pods.values() if self.unbound_pods else ():
            if pod.waiting:
                lease = pending.get(pod.holder)
                why = _recorded(lease) if lease else explain_scheduler_message(pod.scheduler_message)
                queue.append(Queued(pod.holder, pod.request, pod.priority, pod.created_at, *why))
        return sorted(queue, key=lambda each: (-each.priority, each.since, each.holder.name))

    def priority_of(self, lease: Lease) -> int:
        if self.classes is None or not lease.is_reservation:
            return 0
        if name := lease.spec.get("priorityClassName"):
            return chosen.value if (chosen := self.classes.get(name)) else 0
        return min((each.value for each in self.classes.values() if each.default), default=0)


def _recorded(lease: Lease) -> tuple[str, str]:
    return lease.reason or Reason.SCHEDULING, lease.status.get("message", "")
