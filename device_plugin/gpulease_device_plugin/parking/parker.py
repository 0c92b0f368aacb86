"""Brings each pod that has offered to park into the state that the ledger gives it, and reports how that went.

A pod is to be parked while its grant is Parking or books nothing, and awake otherwise. That holds whatever came
before, so a restart, a rebuilt ledger and the undoing of a failure need no path of their own.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from gpulease.decision_log import log_decision
from gpulease.model.grant import Grant, ParkState
from gpulease.model.ledger import Ledger
from gpulease.model.pod import Pod, same_pod
from gpulease.model.times import Clock
from gpulease.rules import parking
from gpulease.rules.booking import parking_obstacle
from gpulease.service import running
from gpulease.settings import Settings
from gpulease.wakeup import Wakeup
from gpulease_device_plugin import metrics
from gpulease_device_plugin.machine import Caps, Checkpointer, Machine, Mode, ProbeFailed
from gpulease_device_plugin.parking.mover import MoveFailed, Mover
from gpulease_device_plugin.watch import NodeWatch

log = logging.getLogger(__name__)

Report = Callable[[Ledger], Ledger]

_RETRY = 1.0
# A parked pod that is deleted hangs in its first CUDA call. It has this long from then on to stop by itself.
_TIME_TO_STOP = 2.0
# Whatever concerns a parked pod wakes its task, so this is only a safety net.
_LISTEN_AFRESH = 600.0


@dataclass
class _Watched:
    """One grant that is being looked after."""

    changed: Wakeup = field(default_factory=Wakeup)
    seen: tuple[Grant, Pod | None] | None = None  # when its task was last told of a change
    report: Report | None = None  # until the agent has written it
    examine_at: float = -math.inf
    restore_by: float = math.inf


class Parker:
    """Has a task for each such grant, so that a slow copy holds up nothing else. The agent writes the reports."""

    def __init__(
        self,
        watch: NodeWatch,
        node: str,
        machine: Machine,
        caps: Caps,
        checkpointer: Checkpointer,
        settings: Settings,
        clock: Clock,
        on_report: Callable[[], None],
    ) -> None:
        self._watch, self._node, self._caps, self._checkpointer = watch, node, caps, checkpointer
        self._settings, self._clock, self._on_report = settings, clock, on_report
        self._mover = Mover(checkpointer, machine, settings)
        self._watched: dict[str, _Watched] = {}  # by grant id

    def follow(self, ledger: Ledger, tasks: asyncio.TaskGroup) -> None:
        """Only a task whose own grant or pod has changed is woken, so that parked pods cost nothing."""
        grants = {grant.id: grant for grant in ledger.grants if grant.parking}
        for grant_id in (grant_id for grant_id in grants if grant_id not in self._watched):
            self._watched[grant_id] = _Watched()
            tasks.create_task(self._look_after(grant_id))
        for grant_id, watched in self._watched.items():
            seen = (grant, self._pod_of(grant)) if (grant := grants.get(grant_id)) else None
            if seen is None or seen != watched.seen:
                watched.seen = seen
                watched.changed.set()

    def reports(self) -> list[Report]:
        return [watched.report for watched in self._watched.values() if watched.report]

    def written(self, reports: list[Report]) -> None:
        for watched in self._watched.values():
            if watched.report in reports:
                watched.report = None
                watched.changed.set()

    def as_found(self, grant: Grant) -> Grant:
        """Returns the grant in the state that this node has it in, for adoption.

        A pod's annotations do not say that it is parked. Raises ProbeFailed.
        """
        is_parked = grant.parking and self._checkpointer.mode(grant.id) is Mode.PARKED
        return parking.as_parked(grant, self._now()) if is_parked else grant

    async def _look_after(self, grant_id: str) -> None:
        watched = self._watched[grant_id]
        while (ledger := self._watch.ledgers.get(self._node)) and (grant := ledger.grant(grant_id)):
            try:
                await self._tend(ledger, grant, watched)
            except ProbeFailed as error:
                log.warning("%s: %s", grant.holder, error)
                await asyncio.sleep(self._settings.probe_interval)
        del self._watched[grant_id]

    async def _tend(self, ledger: Ledger, grant: Grant, watched: _Watched) -> None:
        """Does the next thing that is due, or waits for one."""
        mode, state = self._checkpointer.mode(grant.id), grant.park_state
        pod = self._pod_of(grant)
        if pod and pod.deleting and mode not in (None, Mode.AWAKE):
            await self._end_when_stuck(grant, watched)
        elif watched.report or state is ParkState.LOST or (pod and pod.leaving):
            await watched.changed.wait(self._settings.probe_interval)
        elif state is ParkState.PARKING or (grant.vacated and mode not in (None, Mode.PARKED)):
            await self._park(grant, watched)
        elif grant.vacated:
            await self._listen(grant, watched)
        elif state is ParkState.PARKED or mode not in (None, Mode.AWAKE):
            await self._wake(grant, watched)
        elif self._clock() >= watched.examine_at:
            await self._examine(ledger, grant, watched)
        else:
            await watched.changed.wait(watched.examine_at - self._clock())

    async def _end_when_stuck(self, grant: Grant, watched: _Watched) -> None:
        """Until a call of its waits, a parked pod that is being deleted may use its grace period as any other does."""

        async def kill_at_a_call() -> None:
            await self._checkpointer.wait_for_call(grant.id)
            await asyncio.sleep(_TIME_TO_STOP)
            for pid in self._checkpointer.processes(grant.id):
                self._checkpointer.kill(pid)

        async with running(kill_at_a_call()):
            await watched.changed.wait(max(self._settings.probe_interval, 2 * _TIME_TO_STOP))

    async def _examine(self, ledger: Ledger, grant: Grant, watched: _Watched) -> None:
        watched.examine_at = self._clock() + self._settings.probe_interval
        obstacle = parking_obstacle(ledger, grant) or await self._mover.obstacle(grant)
        if grant.parking and obstacle != grant.parking.obstacle:
            self._report(watched, partial(parking.with_obstacle, seen=grant, obstacle=obstacle))

    async def _park(self, grant: Grant, watched: _Watched) -> None:
        began, watched.restore_by = self._clock(), math.inf
        needed_mib = copied_mib = None

        def measure() -> None:
            nonlocal needed_mib, copied_mib
            use = self._caps.use(grant.id, highest=False)
            copied_mib, needed_mib = use or ({}, {})

        try:
            await self._mover.park(grant, measure)
        except MoveFailed as failure:
            self._record(grant, "park", began, str(failure))
            self._report(watched, self._failure_report(grant, str(failure)))
            # Once the mode is PARKED, an earlier plugin's report of success may still be on its way, and free the room.
            if not grant.vacated and self._checkpointer.mode(grant.id) is not Mode.PARKED:
                with contextlib.suppress(MoveFailed):  # `_wake` meets that again, and reports it
                    await self._mover.restore(grant, lambda: self._has_booking(grant.id))
        else:
            self._record(grant, "park", began)
            if not grant.vacated:
                self._report(
                    watched,
                    partial(
                        parking.parked,
                        seen=grant,
                        now=self._now(),
                        copy_seconds=self._clock() - began,
                        needed_mib=needed_mib,
                        copied_mib=copied_mib,
                    ),
                )

    def _failure_report(self, grant: Grant, failure: str) -> Report:
        if grant.vacated:
            return partial(parking.lost, seen=grant, failure=failure, now=self._now())
        if grant.elastic and self._caps.need(grant.id):
            return partial(parking.interrupted, seen=grant, now=self._now())
        return partial(parking.not_parked, seen=grant, failure=failure, now=self._now())

    async def _listen(self, grant: Grant, watched: _Watched) -> None:
        async def report_a_call() -> None:
            if not parking.is_stalled(grant):
                await self._checkpointer.wait_for_call(grant.id)
                self._report(watched, partial(parking.wants_to_wake, seen=grant, now=self._now()))

        async with running(report_a_call()):
            await watched.changed.wait(_LISTEN_AFRESH)

    async def _wake(self, grant: Grant, watched: _Watched) -> None:
        began = self._clock()
        watched.restore_by = min(watched.restore_by, began + self._settings.wake_deadline)
        try:
            if not await self._mover.restore(grant, lambda: self._has_booking(grant.id)):
                if self._clock() >= watched.restore_by:
                    raise MoveFailed("its cards never really had the room to restore it")
                await asyncio.sleep(_RETRY)
                return
        except MoveFailed as failure:
            self._record(grant, "wake", began, str(failure))
            self._report(watched, partial(parking.lost, seen=grant, failure=str(failure), now=self._now()))
            return
        watched.restore_by = math.inf
        self._record(grant, "wake", began)
        if grant.parking and grant.park_state is ParkState.PARKED:
            metrics.WAKE_SECONDS.observe(max(self._clock() - (grant.parking.wake_at or began), 0))
            self._report(watched, partial(parking.woken, seen=grant, restore_began=began, now=self._now()))

    def _pod_of(self, grant: Grant) -> Pod | None:
        return same_pod(self._watch.pods.get(grant.holder.name, grant.holder.namespace), grant.holder)

    def _has_booking(self, grant_id: str) -> bool:
        ledger = self._watch.ledgers.get(self._node)
        return ledger is not None and (grant := ledger.grant(grant_id)) is not None and not grant.vacated

    def _report(self, watched: _Watched, report: Report) -> None:
        watched.report = report
        self._on_report()

    def _record(self, grant: Grant, move: str, began: float, failure: str = "") -> None:
        seconds, result = self._clock() - began, "failed" if failure else "done"
        metrics.MOVE_SECONDS.labels(move, result).observe(seconds)
        log_decision(move, grant.holder, self._node, result.title(), seconds=f"{seconds:.2f}", message=failure)

    def _now(self) -> float:
        return round(self._clock(), 3)
