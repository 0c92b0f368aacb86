"""Reads as much of the cluster as the user may."""

import asyncio
from collections.abc import Iterator
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpulease.kube.api import LEASES, LEDGERS, NAMESPACES, NODES, PODS, PRIORITY_CLASSES, QUOTAS, Api
from gpulease.kube.cache import Cache
from gpulease.model.ask import Ask
from gpulease.model.lease import Lease, Phase
from gpulease.model.ledger import Holder, Ledger
from gpulease.model.ledger_format import read_ledger
from gpulease.model.node import Node
from gpulease.model.pod import MANAGED_PODS, Pod
from gpulease.model.priority_class import PriorityClass
from gpulease.model.quota import Quota
from gpulease.model.reasons import HOPELESS, Reason
from gpulease.model.request import Request
from gpulease.model.scheduler_message import explain_scheduler_message
from gpulease.model.team import Cards, Namespace, Team
from gpulease.rules import placement
from gpulease.rules.queue import in_turn, queue_key, reservation_ask
from gpulease.rules.quota import Account, Headroom, accounts, headroom
from gpulease.rules.room import room_of
from gpulease.rules.standings import Standings
from gpulease_cli.reading import if_allowed, load, load_teams
from gpulease_cli.session import Session


class Queued(NamedTuple):
    """A waiting pod or reservation, with the reason last given for it."""

    holder: Holder
    request: Request | None
    priority: int
    created_at: float
    reason: str
    message: str
    ask: Ask | None  # with its rank among teams, as it will be when its turn comes
    gang: Lease | None = None  # then it stands for all of its members


class View(Struct, frozen=True):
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

    def standings(self) -> Standings:
        """As the caches are now. Without the ledgers, nothing is known of what a team holds."""
        if self.teams is None or self.ledgers is None:
            return Standings({}, {}, {})
        return Standings(self.teams.items, self.namespaces.items if self.namespaces else {}, self.ledgers.items)

    def accounts(self, ask: Ask) -> list[Account]:
        return accounts(
            ask, self.quotas.values() if self.quotas else (), self.standings().team_of(ask.holder.namespace)
        )

    def headroom(self, ask: Ask) -> Headroom:
        return replace(headroom(self.accounts(ask)), guarantee=self.standings().spare(ask))

    def queue(self) -> list[Queued]:
        """In queue order, taking each to be served before the next."""
        standings, lines = self.standings(), dict[object, list[Queued]]()
        waiting = sorted(self._waiting(), key=lambda each: (-each.priority, each.created_at, each.holder.name))
        if not standings.active or self.ledgers is None:
            return waiting
        for each in waiting:
            lines.setdefault((each.holder.namespace, each.request), []).append(each)
        rooms = list(map(room_of, self.ledgers.values()))
        samples = {room.kind or room.node: room for room in rooms}.values()

        @cache
        def costs(request: Request) -> list[Cards]:
            among = rooms if placement.named_uuids(request) else samples
            return sorted({cards for room in among for cards in placement.possible_costs(request, room)})

        def ranked(each: Queued) -> Ask:
            ask = each.ask or Ask(each.holder, Request(), each.priority, each.created_at)
            return standings.ranked(ask, costs(ask.request))

        queue = []
        for each in in_turn(lines.values(), lambda each: queue_key(ranked(each))):
            queue.append(each._replace(ask=each.ask and ranked(each)))
            if each.ask and not (each.ask.request.lease or each.gang) and each.reason not in HOPELESS:
                spare = standings.spare(each.ask)
                inside = (cards for cards in costs(each.ask.request) if spare and spare.admits(cards))
                standings.assume(each.holder.uid, each.ask, "", next(chain(inside, costs(each.ask.request)), ()))
        return queue

    def _waiting(self) -> Iterator[Queued]:
        """Pods are taken from the pods themselves where possible, since their leases may lag."""
        pending = {lease.holder: lease for lease in self.leases.values() if lease.phase is Phase.PENDING}
        for holder, lease in pending.items():
            if lease.gang:
                since = min((pod.created_at for pod in self.unbound_members(lease)), default=lease.created_at)
                whole = Ask(holder, Request(), lease.status.get("priority", 0), since)
                yield Queued(holder, None, whole.priority, since, *_recorded(lease), whole, lease)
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
        recorded = lease.status.get("priority", 0)
        return Ask(lease.holder, lease.request, recorded, lease.created_at) if lease.request else None


def _recorded(lease: Lease) -> tuple[str, str]:
    return lease.reason or Reason.SCHEDULING, lease.status.get("message", "")


async def widest_view(session: Session, *, everywhere: bool) -> View:
    """Of all namespaces if the user may read them and has named none."""
    if everywhere:
        return await View.load(session.api, None)
    view = None if session.namespace_given else await if_allowed(View.load(session.api, None))
    return view or await View.load(session.api, session.namespace)
