"""The operator's loops. Every replica runs them all: each write is conditional, so they need no leader."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from typing import Any

from gpulease.kube.api import Api
from gpulease.kube.cache import Cache
from gpulease.kube.errors import ApiError
from gpulease.model.shares import POD, Holder
from gpulease.model.times import Clock
from gpulease.settings import Settings
from gpulease_operator.accounts.sweep import AccountSweep
from gpulease_operator.accounts.team_reporter import TeamReports
from gpulease_operator.autoscaling.node_marks import NodeMarks
from gpulease_operator.autoscaling.scaler import Scaling
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.events import Events
from gpulease_operator.eviction.evictor import Evictor
from gpulease_operator.eviction.overuse import OveruseWatch
from gpulease_operator.executor import Executor
from gpulease_operator.gangs.reconciler import GangReconciler
from gpulease_operator.leases.grant_editor import GrantEditor
from gpulease_operator.leases.reconciler import Tools
from gpulease_operator.leases.writer import LeaseWriter
from gpulease_operator.moves.emptying import NodeEmptier
from gpulease_operator.moves.reconciler import MoveReconciler
from gpulease_operator.nodes.ledger_sweep import LedgerSweep
from gpulease_operator.parking.ahead import ParkingAhead
from gpulease_operator.parking.orders import ParkingOrders
from gpulease_operator.parking.serving import ServingLabels
from gpulease_operator.pods.reconciler import PodReconciler
from gpulease_operator.reservations.reconciler import ReservationReconciler
from gpulease_operator.resizing.resizer import Resizer
from gpulease_operator.triggers import Bursts, Triggers
from gpulease_operator.waiting.nominations import Nominations
from gpulease_operator.waiting.turns import Turns
from gpulease_operator.work import WorkQueue

log = logging.getLogger(__name__)

# Changes and stored deadlines drive the work. In case one was missed, everything is reconciled every so many sweeps.
_SWEEPS_PER_RESYNC = 10
# The pause after a slow list has a limit, since lists are slow just when watches lose events.
_MOST_SWEEPS_PER_LIST = 5


_LIST_RETRY = 1.0


class Operator:
    """Joins the caches, the work queues and the reconcilers."""

    def __init__(self, api: Api, settings: Settings, clock: Clock = time.time) -> None:
        cluster = self.cluster = OperatorCluster(api, settings, clock)
        self.ready = False
        self._events = Events(api, clock)
        busy = Bursts(cluster).in_progress
        self._holders: WorkQueue[Holder] = WorkQueue(self._reconcile, clock, busy)
        writer = LeaseWriter(cluster, self._events)
        executor = Executor(writer.write)
        writer.serve(executor)
        evictor = Evictor(cluster, executor)
        GrantEditor(cluster, executor)
        ParkingOrders(cluster, executor, evictor)
        self._turns = Turns(cluster, Nominations(cluster, executor, evictor), self._holders.add)

        tools = Tools(cluster, executor, self._turns, writer, self._events)
        self._pods, self._reservations, self._gangs = (
            PodReconciler(tools),
            ReservationReconciler(tools),
            GangReconciler(tools),
        )
        self._resizer = Resizer(cluster, self._turns)
        self._accounts = WorkQueue(AccountSweep(cluster).reconcile, clock)
        self._team_reports = TeamReports(cluster, self._holders.add_deferred, busy)
        self._ledgers = WorkQueue(LedgerSweep(cluster).reconcile, clock)
        self._overuse = OveruseWatch(cluster, evictor, self._events, self._holders.add)
        self._node_marks = NodeMarks(cluster)
        self._moves, self._emptier = MoveReconciler(cluster, evictor), NodeEmptier(cluster)
        self._parking_ahead, self._serving_labels = ParkingAhead(cluster), ServingLabels(cluster, busy)
        self._triggers = Triggers(cluster, self._holders, self._accounts, self._ledgers)

    @property
    def watched_by_kopf(self) -> tuple[Cache[Any], ...]:
        """These get their events from kopf's handlers, and are only listed from here."""
        return self.cluster.leases.others, self.cluster.quotas, self.cluster.teams

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for cache in self.cluster.caches:
                group.create_task(self._keep_listing(cache) if cache in self.watched_by_kopf else cache.run())
            await self.cluster.synced()
            self._turns.enqueue_pending()
            loops: list[Coroutine[Any, Any, None]] = [self._turns.run(), self._events.run(), self._keep_sweeping()]
            queues = self._holders, self._accounts, self._ledgers
            for loop in (
                *loops,
                self.cluster.watch_loads(),
                self._team_reports.run(),
                self._overuse.run(),
                self._node_marks.run(),
                self._moves.run(),
                self._emptier.run(),
                self._parking_ahead.run(),
                self._serving_labels.run(),
                Scaling(self.cluster, self._node_marks).run(),
                *(queue.run() for queue in queues),
            ):
                group.create_task(loop)
            self.ready = True

    async def _reconcile(self, holder: Holder) -> float:
        if self.cluster.is_set_aside(holder):
            self._turns.forget(holder.uid)
            return self.cluster.clock() + self.cluster.settings.sweep_interval
        if holder.kind != POD and (not holder.uid or ((lease := self.cluster.lease(holder)) and lease.gang)):
            return await self._gangs.reconcile(holder)
        requeue_at = await (self._pods if holder.kind == POD else self._reservations).reconcile(holder)
        return min(requeue_at, await self._resizer.reconcile(holder))

    async def _keep_sweeping(self) -> None:
        """Accounts are also swept on a timer, since a charge can land after its rollback and no event says so."""
        while True:
            for _ in range(_SWEEPS_PER_RESYNC):
                self._triggers.sweep_accounts()
                await asyncio.sleep(self.cluster.settings.sweep_interval)
            self._triggers.resync()

    async def _keep_listing(self, cache: Cache[Any]) -> None:
        """kopf reports no deletion that falls into a gap of its watch. A long list is repeated less often."""
        while True:
            started = self.cluster.clock()
            try:
                await cache.relist()
                interval = self.cluster.settings.sweep_interval
                pause = min(max(interval, 20 * (self.cluster.clock() - started)), _MOST_SWEEPS_PER_LIST * interval)
            except ApiError as error:
                log.warning("list of %s: %s", cache.resource.plural, error)
                cache.current, pause = False, 0
            until = self.cluster.clock() + pause
            await asyncio.sleep(_LIST_RETRY)
            while cache.current and self.cluster.clock() < until:
                await asyncio.sleep(_LIST_RETRY)
