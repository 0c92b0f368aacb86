"""Keeps one node's ledger true to its machine: cards, usage, adoption, parking, release. One loop makes every write."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Set as AbstractSet
from dataclasses import replace

from gpulease.kube.api import LEDGERS
from gpulease.kube.errors import ApiError, Conflict
from gpulease.model.ledger import Ledger
from gpulease.model.names import API_VERSION, CAP_FEATURE, GANG_FEATURE, NO_BACKUP_LABEL, PARK_FEATURE, RESIZE_FEATURE
from gpulease.model.times import Clock
from gpulease.settings import Settings
from gpulease.wakeup import Wakeup
from gpulease_device_plugin.adoption import Claims, holds_grant, needs_grant, read_claims, with_adopted
from gpulease_device_plugin.capping import Capping
from gpulease_device_plugin.gate import Gate
from gpulease_device_plugin.idleness import Idleness
from gpulease_device_plugin.inventory import with_cards
from gpulease_device_plugin.machine import Caps, Checkpointer, Machine, ProbeFailed
from gpulease_device_plugin.parking.parker import Parker, Report
from gpulease_device_plugin.release import Departures
from gpulease_device_plugin.usage import Readings, with_figures, with_verdicts
from gpulease_device_plugin.watch import DRA_DRIVER, NodeWatch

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
        settings: Settings,
        clock: Clock = time.time,
    ) -> None:
        self.gate = Gate(watch, node, settings, clock)
        self.ready = False
        self._watch, self._node, self._machine, self._settings, self._clock = watch, node, machine, settings, clock
        self._wakeup = Wakeup()
        self._departures = Departures(watch, machine)
        self._idleness = Idleness(settings.idle_after)
        self._capping = Capping(caps)
        self._parker = Parker(watch, node, machine, checkpointer, settings, clock, self._wakeup.set)
        parks = caps.available and settings.parking_enabled
        able = {CAP_FEATURE: caps.available, RESIZE_FEATURE: True, PARK_FEATURE: parks, GANG_FEATURE: True}
        self._features = tuple(feature for feature, has in able.items() if has)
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
            self._node, None, lambda ledger: blind.marked(replace(ledger, closed=STOPPED))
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
        released = await self._released(ledger)
        self._parker.follow(ledger, tasks)
        reports = self._parker.reports()
        # A reading from before a release, or before parking, would show the pod's memory as unaccounted.
        probing = (
            shrinking or bool(reports) or self._clock() >= self._next_probe or bool(released and not self._probe_error)
        )
        if probing:
            await self._probe(ledger)
        if self._probe_error:
            released = set()
        claims = await self._claims(ledger)
        closed = self._why_closed()
        readings_changed = probing and (
            self._last_unchanged != (ledger, self._readings) or self._idleness.marked(ledger) is not ledger
        )
        outdated = (closed, self._features) != (ledger.closed, ledger.features) or self._has_stale_refusals(ledger)
        if (
            readings_changed
            or claims
            or released
            or reports
            or outdated
            or (probing and self._capping.applied(ledger, 0) != ledger)
        ):
            try:
                await self._write(ledger, closed, released, claims, reports)
            except ApiError:
                self._next_probe = min(self._next_probe, self._clock() + _RETRY)
                raise
        self.ready = True

    async def _write(
        self, seen: Ledger, closed: str, released: AbstractSet[str], claims: Claims | None, reports: list[Report]
    ) -> None:
        readings, now = self._readings, self._clock()
        if claims:
            claims = replace(claims, pods=[(pod, grant and self._parker.as_found(grant)) for pod, grant in claims.pods])

        def without_figures(ledger: Ledger) -> Ledger:
            here = {pod.uid for pod in self._watch.pods_on[self._node] if needs_grant(pod)}
            ledger = replace(
                ledger,
                closed=closed,
                features=self._features,
                grants=tuple(grant for grant in ledger.grants if grant.id not in released),
                refusals=tuple(refusal for refusal in ledger.refusals if refusal.holder.uid in here),
            )
            if not self._probe_error:
                ledger = with_cards(ledger, list(readings.values()))
            if claims:
                ledger = with_adopted(ledger, claims, now)
            ledger = self._capping.applied(ledger, now)
            for report in reports:
                ledger = report(ledger)
            return self._idleness.marked(with_verdicts(ledger, readings, now))

        def edit(ledger: Ledger) -> Ledger:
            # A ledger that was made again must get its cards and its adopted grants in one write: the next pass's.
            return with_figures(without_figures(ledger), readings) if ledger.uid == seen.uid else ledger

        if without_figures(seen) != seen or self._figures_are_due(seen, now):
            await self._watch.ledger_writer.change(self._node, None, edit)
            self._written_at, self._figures_due = now, math.inf
        elif self._figures_due == math.inf:
            self._last_unchanged = seen, readings

        self._parker.written(reports)

    def _figures_are_due(self, ledger: Ledger, now: float) -> bool:
        if with_figures(ledger, self._readings) == ledger:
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
        ready_pods = {pod.uid for pod in self._watch.pods_on[self._node] if pod.ready}
        self._idleness.record(ledger, self._readings, ready_pods, self._clock())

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

    def _why_closed(self) -> str:
        if node := self._watch.nodes.get(self._node):
            if node.rival_resource:
                return f"the node still advertises {node.rival_resource}; stop the device plugin that offers it"
            # A kubelet ignores a limit on a resource that it never had, and that must not let a user close the node.
            running = (pod for pod in self._watch.pods_on[self._node] if pod.admitted and not pod.finished)
            holders = (
                (pod, name) for pod in running for name in pod.rival_resources if name in node.rival_resources_known
            )
            if first := min((f"{pod.namespace}/{pod.name} still holds {name}" for pod, name in holders), default=""):
                return f"pod {first}; wait for it to end, or delete it"
        if self._watch.has_dra_driver(self._node):
            return f"the DRA driver {DRA_DRIVER} offers this node's GPUs too; take it off the node"
        return self._probe_error or ("" if self._registered else UNREGISTERED)
