"""Keeps one node's ledger true to its machine: cards, usage, adoption, parking, release."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Set as AbstractSet

from msgspec.structs import replace

from gpulease.kube.api import LEDGERS
from gpulease.kube.errors import ApiError, Conflict
from gpulease.model.grant import ParkState
from gpulease.model.ledger import Ledger
from gpulease.model.names import API_VERSION, CAP_FEATURE, ELASTIC_FEATURE, NO_BACKUP_LABEL
from gpulease.model.shares import POD
from gpulease.model.times import Clock
from gpulease.rules.features import OFFERABLE
from gpulease.settings import Settings
from gpulease.wakeup import Wakeup
from gpulease_device_plugin.capping.limits import Capping
from gpulease_device_plugin.cards.inventory import with_cards
from gpulease_device_plugin.cards.rivals import rival_on
from gpulease_device_plugin.elastic.holds import Holds
from gpulease_device_plugin.grants.adoption import Claims, holds_grant, needs_grant, read_claims, with_adopted
from gpulease_device_plugin.grants.gate import Gate
from gpulease_device_plugin.grants.release import Departures
from gpulease_device_plugin.machine import Caps, Checkpointer, Machine, ProbeFailed, SelfTester
from gpulease_device_plugin.parking.parker import Parker, Report
from gpulease_device_plugin.selftest.history import SelfTestHistory
from gpulease_device_plugin.selftest.schedule import SelfTestSchedule
from gpulease_device_plugin.usage.accounting import Readings, answerable_pods, with_figures, with_verdicts
from gpulease_device_plugin.usage.idleness import Calls, Idleness
from gpulease_device_plugin.usage.peaks import Peaks
from gpulease_device_plugin.usage.utilisation import Utilisation
from gpulease_device_plugin.watch import NodeWatch

log = logging.getLogger(__name__)

STOPPED = "the device plugin has stopped"
UNREGISTERED = "the device plugin is not registered with the kubelet; check that the kubelet is running"

_RETRY = 1.0
# A burst changes the pods and the ledger many times a second. This pause lets one pass serve for many changes.
_REST = 0.05
_QUICKEST_PROBES = 0.5
# Usage is not written while grants keep arriving, so as not to race with binds. It waits this many probes at most.
_FIGURE_DELAY = 6


class NodeAgent:
    """The device plugin's loop. It probes the machine, and writes to the ledger what has changed."""

    def __init__(
        self,
        watch: NodeWatch,
        node: str,
        machine: Machine,
        caps: Caps,
        checkpointer: Checkpointer,
        self_tester: SelfTester,
        self_test_history: SelfTestHistory,
        settings: Settings,
        clock: Clock = time.time,
    ) -> None:
        self.gate = Gate(watch, node, settings, clock)
        self.ready = False
        self._watch, self._node, self._machine, self._settings, self._clock = watch, node, machine, settings, clock
        self._wakeup = Wakeup()
        self._departures = Departures(watch, machine)
        self._idleness = Idleness(settings.idle_after)
        self._utilisation = Utilisation()
        self._caps, self._capping = caps, Capping(caps)
        self._peaks, self._holds = Peaks(caps), Holds(watch, node, caps, clock)
        self._parker = Parker(watch, node, machine, caps, checkpointer, settings, clock, self._wakeup.set)
        self._self_tests = SelfTestSchedule(
            self_tester,
            self_test_history,
            clock,
            self._wakeup.set,
            cap=caps.available,
            parking=settings.parking_enabled,
        )
        self._readings: Readings = {}
        self._probe_error = ""
        self._registered = True
        self._probed_at = self._next_probe = -math.inf
        self._last_unchanged: tuple[Ledger, Readings] | None = None  # the last pair that called for no write
        self._figures_due = math.inf
        self._written_at = -math.inf

    def probe_soon(self) -> None:
        self._next_probe = min(self._next_probe, self._probed_at + _QUICKEST_PROBES)
        self._wakeup.set()

    def set_registered(self, registered: bool) -> None:
        """Closes the ledger while unregistered, since the kubelet would fail the GPU pods bound meanwhile for good."""
        self._registered = registered
        self._wakeup.set()

    async def run(self) -> None:
        self._watch.listeners[self._node] = self._wakeup.set
        await self._watch.synced()
        await self._watch.dra_known.wait()
        async with asyncio.TaskGroup() as tasks:
            await self._keep_reconciling(tasks)

    async def _keep_reconciling(self, tasks: asyncio.TaskGroup) -> None:
        last_error = ""
        while True:
            try:
                await self._reconcile(tasks)
            except (ApiError, ProbeFailed) as error:
                log.log(logging.DEBUG if str(error) == last_error else logging.WARNING, "%s: %s", self._node, error)
                last_error, pause = str(error), _RETRY
            else:
                last_error, now = "", self._clock()
                pause = min(self._next_probe - now, self._departures.poll_interval(now))
            await asyncio.sleep(_REST)
            await self._wakeup.wait(min(pause, self._settings.probe_interval) - _REST)

    async def close(self) -> None:
        """Stop new grants. Call it once `run` has ended."""
        blind = Idleness(self._settings.idle_after)  # nobody yields while nobody watches
        await self._watch.ledger_writer.change(
            self._node, None, lambda ledger: blind.marked(replace(ledger.without_self_test_booking(), closed=STOPPED))
        )

    async def _reconcile(self, tasks: asyncio.TaskGroup) -> None:
        if self._node in self._watch.ledgers.set_aside:
            # Being Ready lets a rollout go on to the build that can read it.
            self.ready, self._next_probe = True, self._clock() + self._settings.probe_interval
            return
        ledger = self._watch.ledgers.get(self._node) or await self._create_ledger()
        if ledger is None:
            self._next_probe = self._clock() + self._settings.probe_interval
            return
        shrinking = self._capping.follow(ledger)
        self._holds.follow(ledger, tasks)
        released = await self._released(ledger)
        self._parker.follow(ledger, tasks)
        reports = self._parker.reports()
        tested = self._self_tests.collect(ledger)
        # A reading from before a release, before parking or during a self-test would show that memory as unaccounted.
        memory_has_moved = shrinking or tested or bool(reports) or bool(released and not self._probe_error)
        probing = memory_has_moved or self._clock() >= self._next_probe
        if probing:
            await self._probe(ledger)
        if self._probe_error:
            released = set()
        claims = await self._claims(ledger)
        closed = rival_on(self._watch, self._node) or self._probe_error or ("" if self._registered else UNREGISTERED)
        readings_changed = probing and (
            self._last_unchanged != (ledger, self._readings)
            or self._peaks.with_peaks(self._peaks.with_trims(self._idleness.marked(ledger))) is not ledger
            or self._utilisation.applied(ledger) is not ledger
        )
        offered = self._with_offer(ledger.without_self_test_booking(), closed, self._clock())
        outdated = offered != ledger or self._self_tests.can_start(ledger) or self._has_stale_refusals(ledger)
        if (
            readings_changed
            or claims
            or released
            or reports
            or outdated
            or (probing and self._capping.applied(ledger, 0) != ledger)
        ):
            try:
                await self._write(ledger, closed, released, claims, reports, tasks)
            except ApiError:
                self._next_probe = min(self._next_probe, self._clock() + _RETRY)
                raise
        self.ready = True

    async def _write(
        self,
        seen: Ledger,
        closed: str,
        released: AbstractSet[str],
        claims: Claims | None,
        reports: list[Report],
        tasks: asyncio.TaskGroup,
    ) -> None:
        readings, now = self._readings, self._clock()
        if claims:
            claims = replace(claims, pods=[(pod, grant and self._parker.as_found(grant)) for pod, grant in claims.pods])

        def without_figures(ledger: Ledger) -> Ledger:
            here = {pod.uid for pod in self._watch.pods_on[self._node] if needs_grant(pod)}
            ledger = replace(
                ledger.without_self_test_booking(),
                grants=tuple(grant for grant in ledger.grants if grant.id not in released),
                refusals=tuple(refusal for refusal in ledger.refusals if refusal.holder.uid in here),
            )
            if not self._probe_error:
                ledger = with_cards(ledger, list(readings.values()))
            if claims:
                ledger = with_adopted(ledger, claims, now)
            ledger = self._peaks.with_trims(self._capping.applied(ledger, now))
            for report in reports:
                ledger = report(ledger)
            answerable = answerable_pods(ledger, self._watch.pods_on[self._node], self._settings)
            return self._with_offer(
                self._idleness.marked(with_verdicts(ledger, readings, now, answerable)), closed, now
            )

        def edit(ledger: Ledger) -> Ledger:
            # A ledger that was made again must get its cards and its adopted grants in one write: the next pass's.
            return self._with_figures(without_figures(ledger), readings) if ledger.uid == seen.uid else ledger

        if without_figures(seen) != seen or self._self_tests.can_start(seen) or self._figures_are_due(seen, now):
            stored = await self._watch.ledger_writer.change(self._node, None, edit)
            self._written_at, self._figures_due = now, math.inf
            if stored.uid == seen.uid:
                self._self_tests.start(stored, readings, tasks)
        elif self._figures_due == math.inf:
            self._last_unchanged = seen, readings

        self._parker.written(reports)

    def _with_figures(self, ledger: Ledger, readings: Readings) -> Ledger:
        return self._utilisation.applied(self._peaks.with_peaks(with_figures(ledger, readings)))

    def _with_offer(self, ledger: Ledger, closed: str, now: float) -> Ledger:
        """Sets whether the node is open, what it can do, and the self-tests that this rests on."""
        offered = self._self_tests.features(ledger)
        # Elastic memory needs nothing but the cap. It is named so that no such pod goes to an older plugin.
        features = tuple(name for name in OFFERABLE if (CAP_FEATURE if name == ELASTIC_FEATURE else name) in offered)
        return self._self_tests.applied(replace(ledger, closed=closed, features=features), self._readings, now)

    def _figures_are_due(self, ledger: Ledger, now: float) -> bool:
        if self._with_figures(ledger, self._readings) == ledger:
            self._figures_due = math.inf
            return False
        interval = self._settings.probe_interval
        self._figures_due = min(self._figures_due, now + _FIGURE_DELAY * interval)
        last_change = max([self._written_at, *(grant.granted_at for grant in ledger.grants)])
        return now >= min(self._figures_due, last_change + interval)

    async def _create_ledger(self) -> Ledger | None:
        if self._watch.nodes.get(self._node) is None:
            return None  # the operator would only delete it again
        metadata = {"name": self._node, "labels": {NO_BACKUP_LABEL: "true"}}
        body = {"apiVersion": API_VERSION, "kind": "GPULedger", "metadata": metadata, "spec": {}}
        self._next_probe = -math.inf
        with contextlib.suppress(Conflict):
            return self._watch.ledgers.observe(await self._watch.api.create(LEDGERS, body))
        return await self._watch.ledgers.read(self._node)

    async def _released(self, ledger: Ledger) -> set[str]:
        try:
            return await self._departures.released(ledger, self._clock())
        except (ProbeFailed, ApiError) as error:
            log.warning("%s: freeing nothing: %s", self._node, error)
            return set()

    async def _probe(self, ledger: Ledger) -> None:
        self._probed_at = self._clock()
        self._next_probe = self._probed_at + self._settings.probe_interval
        counts = self._capping.count()
        try:
            self._readings = {reading.uuid: reading for reading in await self._machine.probe()}
            self._probe_error = ""
        except ProbeFailed as error:
            self._readings, self._probe_error = {}, f"the probe of the GPUs failed: {error}"
        self._capping.compare(counts, self._readings)
        self._capping.count_refusals()
        self._utilisation.record(ledger, self._readings)
        self._peaks.record(ledger, self._clock())
        pods = self._watch.pods_on.groups.get(self._node, {})
        self._idleness.record(ledger, self._readings, pods, self._calls(ledger), self._clock())

    def _calls(self, ledger: Ledger) -> Calls:
        """Asks nothing about a parked pod, since a node may have hundreds."""
        calls = {}
        for grant in ledger.grants:
            if grant.holder.kind == POD and grant.park_state is not ParkState.PARKED:
                try:
                    if (has_worked := self._caps.has_worked(grant.id)) is not None:
                        calls[grant.id] = has_worked or grant.holds_a_call
                except ProbeFailed:
                    calls[grant.id] = True  # unknown is never idle
        return calls

    async def _claims(self, ledger: Ledger) -> Claims | None:
        if not self._readings:
            return None
        if not ledger.cards:
            return await read_claims(self._watch.api, self._node, reservations=True)
        if self._lacks_a_pod(ledger) and (live := await self._watch.ledgers.read(self._node)):
            return (
                await read_claims(self._watch.api, self._node, reservations=False) if self._lacks_a_pod(live) else None
            )
        return None

    def _lacks_a_pod(self, ledger: Ledger) -> bool:
        refused = {refusal.holder.uid for refusal in ledger.refusals}
        pods = self._watch.pods_on[self._node]
        return any(needs_grant(pod) and pod.uid not in refused and not holds_grant(pod, ledger) for pod in pods)

    def _has_stale_refusals(self, ledger: Ledger) -> bool:
        here = self._watch.pods_on.groups.get(self._node, {})
        return any(refusal.holder.uid not in here for refusal in ledger.refusals)
