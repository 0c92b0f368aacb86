"""The operator's loops. Every replica runs them all: each write is conditional, so they need no leader."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from typing import Any

from gpulease.kube.api import Api
from gpulease.kube.cache import Cache
from gpulease.kube.errors import ApiError
from gpulease.model.ledger import POD, Holder
from gpulease.model.times import Clock
from gpulease.rules.amending import real_holder
from gpulease.scheduling.scheduler import Scheduler
from gpulease.settings import Settings
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.events import Events
from gpulease_operator.eviction import Evictor
from gpulease_operator.executor import Executor
from gpulease_operator.gangs import GangReconciler
from gpulease_operator.head_start import HeadStarts
from gpulease_operator.lease_writer import LeaseWriter
from gpulease_operator.ledgers import LedgerSweep
from gpulease_operator.node_marks import NodeMarks
from gpulease_operator.nominations import Nominations
from gpulease_operator.overuse import OveruseWatch
from gpulease_operator.pods import PodReconciler
from gpulease_operator.quotas import QuotaSweep, TeamSweep
from gpulease_operator.reservations import LeaseQueue, ReservationReconciler
from gpulease_operator.resizes import Resizer
from gpulease_operator.scaling import Scaling
from gpulease_operator.teams import TeamReports
from gpulease_operator.triggers import Bursts, Triggers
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
        self._scheduler = Scheduler(cluster, lambda ask: self._holders.add(real_holder(ask.holder)), self._is_queued)
        self._resizer = Resizer(cluster, self._scheduler)
        lease_writer = LeaseWriter(cluster, self._events)
        evictability = self._scheduler.nominator.planner.evictability
        evictor = Evictor(cluster, evictability)
        executor = Executor(cluster, self._scheduler.rooms, lease_writer, self._events, evictor)
        nominations = Nominations(cluster, evictability, evictor)
        self._pods = PodReconciler(cluster, executor, lease_writer, nominations)
        queue = LeaseQueue(self._scheduler, HeadStarts(cluster), nominations)
        self._reservations = ReservationReconciler(cluster, executor, queue)
        self._gangs = GangReconciler(cluster, executor, queue, lease_writer, self._events)
        self._quotas = WorkQueue(QuotaSweep(cluster).reconcile, clock)
        self._teams = WorkQueue(TeamSweep(cluster).reconcile, clock)
        self._team_reports = TeamReports(cluster, self._holders.add_deferred, busy)
        self._ledgers = WorkQueue(LedgerSweep(cluster).reconcile, clock)
        self._overuse = OveruseWatch(cluster, evictor, self._events, self._holders.add)
        self._node_marks = NodeMarks(cluster)
        self._triggers = Triggers(cluster, self._holders, self._quotas, self._teams, self._ledgers)

    async def run(self, watched_by_kopf: tuple[Cache[Any], ...] = ()) -> None:
        """The caches in `watched_by_kopf` get their events from the caller, and are only listed from here."""
        async with asyncio.TaskGroup() as group:
            for cache in self.cluster.caches:
                group.create_task(self._keep_listing(cache) if cache in watched_by_kopf else cache.run())
            await self.cluster.synced()
            self._reservations.enqueue_pending()
            loops: list[Coroutine[Any, Any, None]] = [self._scheduler.run(), self._events.run(), self._keep_sweeping()]
            queues = self._holders, self._quotas, self._teams, self._ledgers
            for loop in (
                *loops,
                self.cluster.loads.run(),
                self._team_reports.run(),
                self._overuse.run(),
                self._node_marks.run(),
                Scaling(self.cluster, self._node_marks).run(),
                *(queue.run() for queue in queues),
            ):
                group.create_task(loop)
            self.ready = True

    async def _reconcile(self, holder: Holder) -> float:
        if self.cluster.is_set_aside(holder):
            self._scheduler.forget(holder.uid)
            self._resizer.forget(holder)
            return self.cluster.clock() + self.cluster.settings.sweep_interval
        if holder.kind != POD and (not holder.uid or ((lease := self.cluster.lease(holder)) and lease.gang)):
            return await self._gangs.reconcile(holder)
        requeue_at = await (self._pods if holder.kind == POD else self._reservations).reconcile(holder)
        return min(requeue_at, await self._resizer.reconcile(holder))

    def _is_queued(self, holder: Holder) -> bool:
        return holder.uid in self._resizer.waiting or (
            holder.kind != POD and self.cluster.waiting_ask(holder) is not None
        )

    async def _keep_sweeping(self) -> None:
        """Accounts are also swept on a timer, since a charge can land after its rollback and no event says so."""
        while True:
            for _ in range(_SWEEPS_PER_RESYNC):
                for namespace in self.cluster.quotas_in.groups:
                    self._quotas.add(namespace)
                self._triggers.sweep_teams()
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
