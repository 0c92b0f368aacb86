"""Reads as much of the cluster as the user may."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpulease.kube.api import LEASES, LEDGERS, NAMESPACES, NODES, PODS, PRIORITY_CLASSES, QUOTAS, Api
from gpulease.kube.cache import Cache
from gpulease.model.account import UNLIMITED
from gpulease.model.ask import Ask
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.ledger import Ledger
from gpulease.model.node import Node
from gpulease.model.pod import MANAGED_PODS, Pod
from gpulease.model.priority_class import PriorityClass
from gpulease.model.quota import Quota
from gpulease.model.reasons import Reason
from gpulease.model.request import Request
from gpulease.model.scheduler_message import explain_scheduler_message
from gpulease.model.shares import Holder
from gpulease.model.team import Namespace, Team
from gpulease.planner.queue import Queue
from gpulease.planner.snapshot import Snapshot
from gpulease.rules.amending import growth_ask, wanted_sizes
from gpulease.rules.asks import gang_ask, nodes_for, reservation_ask
from gpulease.rules.stalls import Stall, stall_of
from gpulease.settings import Settings
from gpulease_cli.reading import if_allowed, load, load_teams
from gpulease_cli.session import Session

_REASONS = {reason.value: reason for reason in Reason}


class Queued(NamedTuple):
    """A pod, a reservation, a gang, a wake or a growth that waits, with the reason last given for it."""

    holder: Holder
    request: Request | None
    priority: int
    created_at: float
    reason: str
    message: str
    ask: Ask | None  # with its rank among teams, as it will be when its turn comes
    gang: Lease | None = None  # then it stands for all of its members
    stall: Stall | None = None  # then it has its grant, and waits to wake or to grow


@dataclass
class View:
    """The caches that `top` and `why` read. One that the user may not read is None."""

    namespace: str | None  # of the leases, pods and quotas; None is all
    leases: Cache[Lease]
    unbound_pods: Cache[Pod] | None
    quotas: Cache[Quota] | None
    ledgers: Cache[Ledger] | None
    nodes: Cache[Node] | None
    classes: Cache[PriorityClass] | None

    teams: Cache[Team] | None
    namespaces: Cache[Namespace] | None

    def __post_init__(self) -> None:
        self._snapshot: Snapshot | None = None
        for cache in filter(None, self.caches):
            cache.listen(self._forget_snapshot)

    @classmethod
    async def load(cls, api: Api, namespace: str | None) -> "View":
        leases = await load(api, LEASES, Lease.from_json, namespace)
        others = await asyncio.gather(
            if_allowed(load(api, PODS, Pod.from_json, namespace, labels=MANAGED_PODS, fields="spec.nodeName=")),
            if_allowed(load(api, QUOTAS, Quota.from_json, namespace)),
            if_allowed(load(api, LEDGERS, Ledger.from_json)),
            if_allowed(load(api, NODES, Node.from_json)),
            if_allowed(load(api, PRIORITY_CLASSES, PriorityClass.from_json)),
        )
        teams = await load_teams(api)
        namespaces = await if_allowed(load(api, NAMESPACES, Namespace.from_json)) if teams else None
        return cls(namespace, leases, *others, teams, namespaces)

    @property
    def caches(self) -> list[Cache[Any] | None]:
        return [
            self.leases,
            self.unbound_pods,
            self.quotas,
            self.ledgers,
            self.nodes,
            self.classes,
            self.teams,
            self.namespaces,
        ]

    @property
    def node_map(self) -> dict[str, Node] | None:
        return self.nodes.items if self.nodes else None

    @property
    def snapshot(self) -> Snapshot:
        """What the planner would read, as far as this user may see it."""
        self._snapshot = self._snapshot or self._new_snapshot()
        return self._snapshot

    def _forget_snapshot(self, _old: object, _new: object) -> None:
        self._snapshot = None

    def _new_snapshot(self) -> Snapshot:
        snapshot = Snapshot(Settings(), time.time)
        snapshot.nodes.fill(self.nodes)
        snapshot.ledgers.fill(self.ledgers)
        snapshot.quotas.fill(self.quotas)
        snapshot.namespaces.fill(self.namespaces)
        snapshot.teams.fill(self.teams if self.ledgers else None)  # without ledgers, no team's holdings are known
        for name in snapshot.ledgers.items if self.nodes is None else ():
            snapshot.nodes.put(name, Node.presumed_usable(name))
        return snapshot

    def queue(self) -> list[Queued]:
        """Returns the waiters in the order of the scheduler's own queue, taking each to be served before the next."""
        snapshot = self._new_snapshot()
        queue, offered = Queue(snapshot), dict[str, frozenset[str]]()
        waiting = {
            queued.holder: queued
            for queued in sorted([*self._waiting(), *self._stalled()], key=lambda queued: queued.holder.name)
        }
        for queued in waiting.values():
            ask = queued.ask or Ask.of(queued.holder, Request(), queued.priority, queued.created_at)
            if (kind := "" if ask.is_gang else ask.members[0].kind) not in offered:
                offered[kind] = frozenset(nodes_for(ask, snapshot.nodes.values()))
            reason = _REASONS.get(queued.reason, Reason.SCHEDULING) if queued.ask else Reason.INVALID_REQUEST
            queue.add(ask, offered[kind], reason, UNLIMITED)
        return [waiting[ask.holder]._replace(ask=waiting[ask.holder].ask and ask) for ask in queue.forecast()]

    def _waiting(self) -> Iterator[Queued]:
        """Pods are taken from the pods themselves where possible, since their leases may lag."""
        pending = {lease.holder: lease for lease in self.leases.values() if lease.phase is Phase.PENDING}
        for holder, lease in pending.items():
            if lease.gang:
                members = self.unbound_members(lease)
                since = min((pod.created_at for pod in members), default=lease.created_at)
                whole = gang_ask(lease, members, time.time())
                priority = whole.priority if whole else lease.status.priority
                yield Queued(holder, None, priority, since, *_recorded(lease), whole, lease)
            elif lease.is_reservation or (self.unbound_pods is None and lease.reason != Reason.WAITING_FOR_GANG):
                ask = self.ask_of(lease)
                yield Queued(
                    holder, lease.request, ask.priority if ask else 0, lease.created_at, *_recorded(lease), ask
                )
        for pod in self.unbound_pods.values() if self.unbound_pods else ():
            if pod.waiting and not self._waits_with_gang(pod):
                recorded = pending.get(pod.holder)
                why = _recorded(recorded) if recorded else explain_scheduler_message(pod.scheduler_message)
                yield Queued(pod.holder, pod.request, pod.priority, pod.created_at, *why, pod.ask)

    def _stalled(self) -> Iterator[Queued]:
        for lease in self.leases.values():
            if not (lease.phase is Phase.PARKED or lease.spec.resize_time or lease.status.max_mib):
                continue
            ledger = self.ledgers.get(lease.node) if self.ledgers else None
            grant = ledger.grant(lease.grant_id) if ledger else None
            if stall := stall_of(lease, grant):
                wanted = (ledger, grant, wanted_sizes(lease, ledger, grant)) if ledger and grant else None
                ask = growth_ask(*wanted, stall.since) if wanted else None
                rank = lease.status.priority, stall.since
                yield Queued(lease.holder, lease.request, *rank, stall.reason, stall.message, ask, stall=stall)

    def _waits_with_gang(self, pod: Pod) -> bool:
        if pod.member is None:
            return False
        lease = self.leases.get(pod.member.gang, pod.namespace)
        return pod.request is None or (pod.in_gang is not None and lease is not None and lease.phase is Phase.PENDING)

    def unbound_members(self, gang: Lease) -> list[Pod]:
        pods = (pod for pod in (self.unbound_pods.values() if self.unbound_pods else ()) if pod.waiting)
        return [pod for pod in pods if pod.in_gang and (pod.namespace, pod.in_gang.gang) == (gang.namespace, gang.name)]

    def ask_of(self, lease: Lease) -> Ask | None:
        """Where the class cannot be looked up, the priority is the one that the operator has recorded."""
        if lease.is_reservation and self.classes and (ask := reservation_ask(lease, self.classes.items)):
            return ask
        recorded = lease.status.priority
        return Ask.of(lease.holder, lease.request, recorded, lease.created_at) if lease.request else None


def _recorded(lease: Lease) -> tuple[str, str]:
    return lease.reason or Reason.SCHEDULING, lease.status.message


async def widest_view(session: Session, *, everywhere: bool) -> View:
    """Loads a view of all namespaces if the user may read them and has named none."""
    if everywhere:
        return await View.load(session.api, None)
    view = None if session.namespace_given else await if_allowed(View.load(session.api, None))
    return view or await View.load(session.api, session.namespace)
