"""Pods that park, on simulated cards and a simulated clock. Every decision is the product's planner's.

Copying takes the time that one H100 was measured to take outside gpulease. The node's part is played here: it marks a
pod as idle at its next probe, and reports each park and restore.
"""

import heapq
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from gpulease.model.account import UNLIMITED
from gpulease.model.ask import Ask
from gpulease.model.card import Card
from gpulease.model.grant import Grant, ParkState
from gpulease.model.ledger import Ledger
from gpulease.model.names import REQUEST_PREFIX
from gpulease.model.node import Node
from gpulease.model.parsing import request_from_annotations
from gpulease.model.reasons import Reason
from gpulease.model.shares import POD, Holder, Share, Sizes, total_mib
from gpulease.planner.answers import Fits, FitsAfter, Waits
from gpulease.planner.nominations import nominations_for
from gpulease.planner.parking_ahead import next_look, to_park_ahead
from gpulease.planner.plan import plan
from gpulease.planner.snapshot import Snapshot
from gpulease.rules import amending, elastic, parking
from gpulease.rules.asks import wake_ask
from gpulease.rules.booking import book
from gpulease.rules.features import OFFERABLE
from gpulease.rules.ranking import queue_key
from gpulease.settings import Settings
from gpulease_device_plugin.usage.peaks import TRIM_AFTER
from gpulease_operator.resizing.growth import why_refused, with_room_ahead

GIB = 1024
CARD_MIB = 80 * GIB
_FIXED_COPY_SECONDS, _PARK_SECONDS_A_GIB, _RESTORE_SECONDS_A_GIB = 0.3, 0.55, 0.22
# gpulease's own share of a wake, which `bench.wake` measures, rounded up. It is added to each restore.
_OWN_SECONDS = 0.4
_RETRY = 1.0  # as the scheduler's cycle


@dataclass
class Tenant:
    """One pod. It works on all of its calls side by side, and on none while it is parked."""

    name: str
    mib: int
    node: str = ""
    work_left: float = 0.0  # while it is not on its card
    busy_until: float = 0.0
    calls: list[tuple[float, float]] = field(default_factory=list)  # that wait: since when, and their length
    max_mib: int = 0  # if it is elastic
    held_mib: int = 0  # from the driver, by an elastic one
    wanted_mib: int = 0  # by its calls that wait
    on_done: Callable[[], None] = lambda: None

    @property
    def copy_mib(self) -> int:
        """A fixed grant is taken to be full."""
        return self.held_mib if self.max_mib else self.mib


class Replay:
    """Each card is a node of its own, which changes nothing for pods of one card."""

    def __init__(self, count: int, yield_after: int | None, *, parks_ahead: bool = True) -> None:
        self.now = 0.0
        self.waits: list[float] = []  # of every call
        self.most_parked_mib = self.parks = self.allocations = self.refusals = 0
        self._yield_after, self._parks_ahead = yield_after, parks_ahead
        self._snapshot = Snapshot(Settings(), lambda: self.now)
        self._tenants: dict[str, Tenant] = {}
        self._unplaced: list[Tenant] = []
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        self._looks: dict[str, float] = {}  # by node, when it is next looked at
        for name in map(str, range(count)):
            self._snapshot.nodes.put(name, Node.presumed_usable(name))
            self._store(Ledger(name, cards=(Card(name, 0, "H100", CARD_MIB),), features=OFFERABLE))

    def at(self, time: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._numbers), event))

    def play(self, until: float) -> None:
        while self._events and self._events[0][0] <= until:
            self.now, _, event = heapq.heappop(self._events)
            event()
        self.waits += [until - since for tenant in self._tenants.values() for since, _ in tenant.calls]

    def create(self, tenant: Tenant) -> None:
        self._tenants[tenant.name] = tenant
        self._unplaced.append(tenant)
        self._place()

    def delete(self, tenant: Tenant) -> None:
        del self._tenants[tenant.name]
        self._store(self._ledger(tenant.node).without(tenant.name))
        self._look(tenant.node)
        self._place()

    def free(self, tenant: Tenant, down_to_mib: int) -> None:
        """It gives memory back to the driver. A parked pod would first have to wake, and is left as it is."""

        def trim() -> None:
            if tenant.name in self._tenants:
                grant = self._grant(tenant)
                asked = elastic.trimmed(self._ledger(tenant.node), grant, {tenant.node: tenant.held_mib})
                if asked is not self._ledger(tenant.node) and not asked.is_victim(grant):
                    self._resize(tenant, amending.wanted_sizes(None, asked, asked.grant(grant.id) or grant))
                    self._look(tenant.node)
                    self._place()

        if tenant.max_mib and self._grant(tenant).park_state is ParkState.AWAKE:
            tenant.held_mib = min(tenant.held_mib, down_to_mib)
            self.at(self.now + TRIM_AFTER + self._snapshot.settings.probe_interval, trim)

    def call(self, tenant: Tenant, seconds: float, needs_mib: int = 0) -> None:
        tenant.wanted_mib = needs_mib
        tenant.calls.append((self.now, seconds))
        if not tenant.node:
            return
        grant = self._grant(tenant)
        if grant.park_state is ParkState.AWAKE:
            self._work(tenant)
        elif grant.is_off_card:
            self._store(parking.wants_to_wake(self._ledger(tenant.node), grant, self.now))
            self._look(tenant.node)

    def _allocate(self, tenant: Tenant) -> bool:
        """Returns False while the allocation is held. One that is refused leaves the pod with what it had."""
        if not tenant.max_mib or tenant.wanted_mib <= tenant.held_mib:
            return True
        if tenant.wanted_mib > self._grant(tenant).memory_mib:
            self._store(
                elastic.held(self._ledger(tenant.node), tenant.name, tenant.node, tenant.wanted_mib, self.now).changed(
                    tenant.name, idle_since=None
                )
            )
            ledger, grant, need = self._ledger(tenant.node), self._grant(tenant), (tenant.wanted_mib,)
            ask = amending.growth_ask(ledger, grant, need, self.now)
            assert ask is not None
            if why_refused(self._snapshot, ask, ledger, grant, need):
                self._store(elastic.withdrawn(self._without_nomination(tenant.node, ask), grant))
                self.refusals, tenant.wanted_mib = self.refusals + 1, tenant.held_mib
            elif self._seat(ask, [tenant.node]):
                self._resize(tenant, with_room_ahead(self._snapshot, ask, ledger, grant, need))
            else:
                self.at(self.now + _RETRY, partial(self._work, tenant))
                return False
        self.allocations, tenant.held_mib = self.allocations + 1, tenant.wanted_mib
        self.free(tenant, tenant.held_mib)  # what was booked ahead goes back
        return True

    def _resize(self, tenant: Tenant, sizes: Sizes) -> None:
        ledger = amending.begun(self._ledger(tenant.node), self._grant(tenant), sizes, "resize", self.now, UNLIMITED)
        self._store(amending.decided(ledger, tenant.name, "resize", committed=True))
        self._store(amending.lowered(self._ledger(tenant.node), self._grant(tenant), {}))

    def _work(self, tenant: Tenant) -> None:
        if not self._allocate(tenant):
            return
        self.waits += [self.now - since for since, _ in tenant.calls]
        longest = max([tenant.work_left, *(seconds for _, seconds in tenant.calls)])
        tenant.busy_until, tenant.work_left, tenant.calls = max(tenant.busy_until, self.now + longest), 0.0, []
        if (grant := self._grant(tenant)).parking and grant.idle_since is not None:
            resumed = parking.resumed(grant.parking, self.now)
            self._store(self._ledger(tenant.node).changed(grant.id, idle_since=None, parking=resumed))
        if longest:
            self.at(tenant.busy_until, partial(self._finish, tenant, tenant.busy_until))
        if self._yield_after is not None:
            noticed_at = tenant.busy_until + self._yield_after + self._snapshot.settings.probe_interval
            self.at(noticed_at, partial(self._mark_idle, tenant, tenant.busy_until))

    def _finish(self, tenant: Tenant, busy_until: float) -> None:
        if tenant.busy_until == busy_until and tenant.name in self._tenants:
            tenant.on_done()

    def _mark_idle(self, tenant: Tenant, since: float) -> None:
        if (
            tenant.name in self._tenants
            and tenant.busy_until == since
            and self._grant(tenant).park_state is ParkState.AWAKE
        ):
            self._store(self._ledger(tenant.node).changed(tenant.name, idle_since=since))
            self._look(tenant.node)
            self._place()

    def _place(self) -> None:
        without_room = set[int]()  # sizes
        for tenant in self._unplaced.copy():
            if tenant.mib in without_room and tenant.name not in self._snapshot.nominations:
                continue
            terms = {"memory": f"{tenant.mib}Mi"}
            terms |= {"park": "true", "yield-when-idle": f"{self._yield_after}s"} if self._yield_after else {}
            terms |= {"max-memory": f"{tenant.max_mib}Mi"} if tenant.max_mib else {}
            request = request_from_annotations({REQUEST_PREFIX + key: value for key, value in terms.items()})
            ask = Ask.of(Holder(POD, "bench", tenant.name, tenant.name), request, 0, self.now)
            if node := self._seat(ask, list(self._snapshot.ledgers.items)):
                booked = book(self._ledger(node), ask, tenant.name, self.now).without_nomination(ask.holder.uid)
                self._store(booked.changed(tenant.name, devices=(Share(node, tenant.mib, used_mib=tenant.mib),)))
                self._unplaced.remove(tenant)
                tenant.node = node
                self._work(tenant)
            elif tenant.name not in self._snapshot.nominations:
                without_room.add(tenant.mib)

    def _seat(self, ask: Ask, nodes: list[str]) -> str:
        """Returns the node on which the request fits now. Otherwise it has room made or kept, as the services would."""
        own = self._snapshot.nominations.get(ask.holder.uid, {})
        is_under_way = any(kept.victims for kept in own.values())
        answer = plan(self._snapshot, ask, nodes, displace=not is_under_way, keep=ask.wakes and not own)
        if isinstance(answer, Fits):
            for node in own.keys() - {answer.seats[0].node}:
                self._store(self._without_nomination(node, ask))
            return answer.seats[0].node
        made = answer if isinstance(answer, FitsAfter) else answer.keep if isinstance(answer, Waits) else None
        for node, nomination in nominations_for(made, ask.holder.uid, self.now).items() if made else ():
            ledger = self._without_nomination(node, ask)
            self._store(replace(ledger, nominations=(*ledger.nominations, nomination)))
            for victim in nomination.victims:
                self._park(self._tenants[victim])
        return ""

    def _look(self, node: str) -> None:
        """Serves the node's wakes, the oldest first, and then parks ahead."""
        waking = (grant for grant in self._ledger(node).grants if grant.is_off_card)
        asks = [
            wake_ask(self._ledger(node), grant, at)
            for grant in waking
            if (at := grant.parking and grant.parking.wake_at)
        ]
        for ask in sorted(asks, key=queue_key):
            if self._seat(ask, [node]):
                self._restore(self._tenants[ask.holder.name])
        for grant in list(to_park_ahead(self._snapshot, self._ledger(node))) if self._parks_ahead else ():
            self._park(self._tenants[grant.id])
        due = self.now + _RETRY if asks else next_look(self._ledger(node), self.now) if self._parks_ahead else math.inf
        self._looks[node] = due
        if due < math.inf:
            self.at(due, lambda: self._look(node) if self._looks[node] == due else None)

    def _park(self, tenant: Tenant) -> None:
        grant, seconds = self._grant(tenant), _FIXED_COPY_SECONDS + _PARK_SECONDS_A_GIB * tenant.copy_mib / GIB
        if grant.park_state is not ParkState.AWAKE:  # it is being restored, and is parked after that
            self.at(self.now + _RETRY, partial(self._park, tenant))
            return
        self._store(
            parking.start_parking(self._ledger(tenant.node), grant, str(self.parks), Reason.YIELDED, "", self.now)
        )
        tenant.work_left, tenant.busy_until = max(tenant.busy_until - self.now, 0.0), 0.0
        self.parks += 1

        def report() -> None:
            if tenant.name not in self._tenants:
                return
            self._store(
                parking.parked(
                    self._ledger(tenant.node), self._grant(tenant), self.now, seconds, {tenant.node: tenant.copy_mib}
                )
            )
            if tenant.calls:
                self._store(parking.wants_to_wake(self._ledger(tenant.node), self._grant(tenant), self.now))
            ledgers = self._snapshot.ledgers.values()
            away = (grant for ledger in ledgers for grant in ledger.grants if grant.park_state is not ParkState.AWAKE)
            self.most_parked_mib = max(self.most_parked_mib, sum(total_mib(grant.entitled) for grant in away))
            self._look(tenant.node)
            self._place()

        self.at(self.now + seconds, report)

    def _restore(self, tenant: Tenant) -> None:
        grant, began = self._grant(tenant), self.now + _OWN_SECONDS
        self._resize(tenant, (total_mib(grant.entitled),))

        def report() -> None:
            self._store(parking.woken(self._ledger(tenant.node), self._grant(tenant), began, self.now))
            self._work(tenant)
            self._look(tenant.node)

        self.at(began + _FIXED_COPY_SECONDS + _RESTORE_SECONDS_A_GIB * tenant.copy_mib / GIB, report)

    def _without_nomination(self, node: str, ask: Ask) -> Ledger:
        return self._ledger(node).without_nomination(ask.holder.uid)

    def _ledger(self, node: str) -> Ledger:
        return self._snapshot.ledgers.items[node]

    def _grant(self, tenant: Tenant) -> Grant:
        grant = self._ledger(tenant.node).grant(tenant.name)
        assert grant is not None
        return grant

    def _store(self, ledger: Ledger) -> None:
        self._snapshot.ledgers.put(ledger.name, ledger)
