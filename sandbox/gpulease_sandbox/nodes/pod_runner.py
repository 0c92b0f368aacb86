"""The life of one pod on a simulated host, in the order that a real kubelet keeps.

The pod's sandbox exists before the start gate is asked. Its processes are gone before a final phase is written, and
its object is removed last.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable

from gpulease.kube.api import PODS
from gpulease.model.grant import Grant
from gpulease.model.grant_annotations import from_annotations
from gpulease.model.names import CAPPED_SLOT_RESOURCE, GRANT_DEVICES, GRANT_MEMORY_MIB, SLOT_RESOURCES, Json
from gpulease.model.times import parse_time
from gpulease_device_plugin.capping.limits import first_mode, limits_of, maxima_of
from gpulease_device_plugin.grants.gate import GateClosed
from gpulease_device_plugin.machine import Mode
from gpulease_sandbox.nodes import pod_status
from gpulease_sandbox.nodes.host import Host
from gpulease_sandbox.nodes.machine import Processes
from gpulease_sandbox.nodes.workload import Workload

log = logging.getLogger(__name__)

_GATE_RETRY = 1.0
_MAX_CRASH_BACKOFF = 30.0
_TERMINATED = 143


class PodRunner:
    """Plays one pod's life, from its start to its stop."""

    def __init__(self, host: Host, pod: Json) -> None:
        self._host = host
        self._pod = pod
        self._uid, self._namespace, self._name = (pod["metadata"][key] for key in ("uid", "namespace", "name"))
        self._gone = self._stopping = self._killed = False
        self._mistake = ""
        self._changed = asyncio.Event()
        self._processes = Processes(granted_mib=_granted_mib(pod), on_kill=self._sigkill)
        self._reported: pod_status.Report | None = None
        self._restarts, self._since = 0, time.time()
        self._resume()
        self._task = host.shared.tasks.create_task(self._play())
        self.update(pod)

    def update(self, pod: Json | None) -> None:
        """Take the pod as the host now sees it. None means that its object is gone."""
        if pod is None:
            self._gone = True
        elif _version(pod) >= _version(self._pod):
            is_resized, self._pod = _resources(pod) != _resources(self._pod), pod
            if is_resized and (report := self._reported):
                self._reported = None
                self._host.shared.tasks.create_task(self._report(report))
            self._read_workload()
            if (granted := _granted_mib(pod)) != self._processes.granted_mib:
                self._processes.granted_mib = granted
                self._host.probe_soon()
        if (self._gone or self._deleting or self._finished) and not self._stopping:
            self._stopping = True
            self._task.cancel()
            self._task = self._host.shared.tasks.create_task(self._stop())
        self._changed.set()

    def kill(self) -> None:
        self._task.cancel()
        self._exit()

    @property
    def _deleting(self) -> bool:
        return "deletionTimestamp" in self._pod["metadata"]

    @property
    def _finished(self) -> bool:
        return self._pod["status"].get("phase") in ("Succeeded", "Failed")

    @property
    def _workload(self) -> Workload:
        return self._processes.workload

    @property
    def _end(self) -> float:
        return self._since + self._workload.run_for

    def _sigkill(self) -> None:
        self._killed = True
        self._changed.set()

    def _resume(self) -> None:
        """After a restart of the simulation, what the status shows as running is running."""
        if self._finished:
            return
        self._host.machine.processes[self._uid] = self._processes
        for container in self._pod["status"].get("containerStatuses", ())[:1]:
            self._restarts = container["restartCount"]
            if started := container.get("state", {}).get("running", {}).get("startedAt"):
                self._processes.running, self._since = True, parse_time(started)
                if grant := from_annotations(self._pod):
                    self._load_library(grant)

    def _read_workload(self) -> None:
        try:
            workload, self._mistake = Workload.of(self._pod), ""
        except ValueError as error:
            self._mistake = str(error)
            log.warning("%s/%s: %s", self._namespace, self._name, error)
            return
        if workload != self._workload:
            if workload.uses != self._workload.uses:
                self._processes.allocate()
            self._processes.workload = workload
            self._processes.changed.set()
            self._host.probe_soon()

    async def _play(self) -> None:
        if self._workload.pull_fails and not (self._processes.running or self._restarts):
            await self._report(pod_status.waiting("ImagePullBackOff", "the image cannot be pulled"))
            await self._sleep_until(lambda: math.inf if self._workload.pull_fails else 0)
            self._since = time.time()
        if self._workload.start_delay and not (self._processes.running or self._restarts):
            await self._report(pod_status.waiting("ContainerCreating", "pulling the image"))
            await self._sleep_until(lambda: self._since + self._workload.start_delay)
        while True:
            if not self._processes.running:
                await self._start()
            await self._run()
            policy = self._pod["spec"].get("restartPolicy")
            if policy == "Never" or (policy == "OnFailure" and not self._workload.exit_code):
                break
            await self._back_off()
        self._exit()
        await self._report(pod_status.ended(self._workload.exit_code, self._restarts))

    async def _start(self) -> None:
        while refusal := self._mistake or await self._ask_gate():
            await self._report(pod_status.waiting("CreateContainerConfigError", refusal, self._restarts))
            await asyncio.sleep(_GATE_RETRY)
        self._processes.start()
        self._since = time.time()
        self._host.probe_soon()

    async def _ask_gate(self) -> str:
        try:
            if _slots_of(self._pod):
                grant = await self._host.admit(self._namespace, self._name)
                if not self._processes.capped_under:
                    self._processes.mode = first_mode(grant)
                self._load_library(grant)
        except GateClosed as closed:
            return str(closed)
        return ""

    def _load_library(self, grant: Grant) -> None:
        if CAPPED_SLOT_RESOURCE in _slots_of(self._pod) and grant.allows_library:
            self._processes.capped_under = grant.id
            self._processes.limits, self._processes.held_mib = limits_of(grant), {}
            self._processes.maxima = maxima_of(grant)

    async def _run(self) -> None:
        if time.time() < self._since + self._workload.ready_after:
            await self._report(pod_status.running(self._since, False, self._restarts))
            await self._sleep_until(lambda: self._since + min(self._workload.ready_after, self._workload.run_for))
        if self._workload.ready_after <= self._workload.run_for:
            await self._report(pod_status.running(self._since, True, self._restarts))
        await self._sleep_until(lambda: self._end)
        while self._processes.mode is not Mode.AWAKE:
            await asyncio.sleep(_GATE_RETRY)  # it cannot finish its work while it is parked

    async def _back_off(self) -> None:
        self._processes.running = False
        self._restarts += 1
        self._host.probe_soon()
        await self._report(pod_status.waiting("CrashLoopBackOff", "the container exited", self._restarts))
        await asyncio.sleep(min(2.0 * self._restarts, _MAX_CRASH_BACKOFF))

    async def _stop(self) -> None:
        told = time.time()
        if self._processes.running:
            await self._sleep_until(lambda: 0 if self._killed else min(told + self._workload.stop_delay, self._end))
        self._exit()
        ran_to_its_end = self._processes.running and time.time() >= self._end
        await self._report(
            pod_status.ended(self._workload.exit_code if ran_to_its_end else _TERMINATED, self._restarts)
        )
        await self._sleep_until(lambda: 0 if self._gone or self._deleting else math.inf)
        await self._host.call(self._delete)

    def _exit(self) -> None:
        if self._host.machine.processes.pop(self._uid, None):
            self._host.probe_soon()

    async def _sleep_until(self, moment: Callable[[], float]) -> None:
        """The moment is worked out again whenever the pod changes."""
        while (left := moment() - time.time()) > 0:
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if left == math.inf else left):
                    await self._changed.wait()

    async def _report(self, report: pod_status.Report) -> None:
        async def write() -> None:
            if not (self._gone or self._finished) and self._reported == report:
                seen = {"resourceVersion": self._pod["metadata"]["resourceVersion"]}
                patch = {"metadata": seen, "status": report.status(self._pod)}
                written = await self._host.shared.api.patch(PODS, self._name, self._namespace, patch, sub="status")
                self._pod = max(self._pod, written, key=_version)

        if report != self._reported:
            self._reported = report
            await self._host.call(write)

    async def _delete(self) -> None:
        if not self._gone:
            await self._host.shared.api.delete(PODS, self._name, self._namespace, uid=self._uid, grace=0)


def _version(pod: Json) -> int:
    return int(pod["metadata"]["resourceVersion"])


def _resources(pod: Json) -> list[Json | None]:
    return [container.get("resources") for container in pod["spec"]["containers"]]


def _slots_of(pod: Json) -> set[str]:
    containers = [*pod["spec"]["containers"], *pod["spec"].get("initContainers", ())]
    return {
        name
        for container in containers
        for name in container.get("resources", {}).get("limits", ())
        if name in SLOT_RESOURCES
    }


def _granted_mib(pod: Json) -> dict[str, int]:
    annotations = pod["metadata"].get("annotations") or {}
    uuids, amounts = (annotations.get(key, "").split(",") for key in (GRANT_DEVICES, GRANT_MEMORY_MIB))
    return {uuid: int(amount) for uuid, amount in zip(uuids, amounts, strict=False) if amount.isdecimal()}
