"""Reads as much of the cluster as the user may."""

import asyncio
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpulease.kube.api import LEASES, LEDGERS, NODES, PODS, PRIORITY_CLASSES, QUOTAS, Api
from gpulease.kube.cache import Cache
from gpulease.model.ask import Ask
from gpulease.model.lease import Lease, Phase
from gpulease.model.ledger import Holder, Ledger
from gpulease.model.ledger_format import read_ledger
from gpulease.model.node import Node
from gpulease.model.pod import MANAGED_PODS, Pod
from gpulease.model.priority_class import PriorityClass
from gpulease.model.quota import Quota
from gpulease.model.reasons import Reason
from gpulease.model.request import Request
from gpulease.model.scheduler_message import explain_scheduler_message
from gpulease.rules.queue import queue_key, reservation_ask
from gpulease.rules.quota import accounts
from gpulease_cli.reading import if_allowed, load


class Queued(NamedTuple):
    """A waiting pod or reservation, with the reason last given for it."""

    holder: Holder
    request: Request | None
    priority: int
    created_at: float
    reason: str
    message: str


@dataclass(frozen=True)
class View:
    """The caches that `top` and `why` read. One that the user may not read is None."""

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

    def accounts(self, ask: Ask) -> list[Quota]:
        return accounts(ask, self.quotas.values() if self.quotas else ())

    def queue(self) -> list[Queued]:
        """In queue order. Pods are taken from the pods themselves where possible, since their leases may lag."""
        pending = {lease.holder: lease for lease in self.leases.values() if lease.phase is Phase.PENDING}
        queue = [
            Queued(holder, lease.request, self._priority_of(lease), lease.created_at, *_recorded(lease))
            for holder, lease in pending.items()
            if lease.is_reservation or self.unbound_pods is None
        ]
        for pod in self.unbound_pods.values() if self.unbound_pods else ():
            if pod.waiting:
                lease = pending.get(pod.holder)
                why = _recorded(lease) if lease else explain_scheduler_message(pod.scheduler_message)
                queue.append(Queued(pod.holder, pod.request, pod.priority, pod.created_at, *why))
        return sorted(queue, key=lambda each: (queue_key(each), each.holder.name))

    def ask_of(self, lease: Lease) -> Ask | None:
        """Where the class cannot be looked up, the priority is the one that the operator has recorded."""
        if lease.is_reservation and self.classes and (ask := reservation_ask(lease, self.classes.items)):
            return ask
        recorded = lease.status.get("priority", 0)
        return Ask(lease.holder, lease.request, recorded, lease.created_at) if lease.request else None

    def _priority_of(self, lease: Lease) -> int:
        return ask.priority if (ask := self.ask_of(lease)) else 0


def _recorded(lease: Lease) -> tuple[str, str]:
    return lease.reason or Reason.SCHEDULING, lease.status.get("message", "")
