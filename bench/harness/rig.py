"""A sandbox for one benchmark, and the measuring of its processes."""

import json
import os
import platform
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import click
import psutil
from prometheus_client.samples import Sample

from gpulease.kube.api import QUOTAS, Resource
from gpulease.kube.errors import Conflict, Unavailable
from gpulease.model.names import API_VERSION
from gpulease_sandbox import startup
from gpulease_sandbox.client import path_of
from gpulease_sandbox.plan import NodeGroup, Plan
from gpulease_sandbox.sandbox import Sandbox

NAMESPACE = "default"
CARDS_PER_NODE = 8
CARD_MIB = 81920
EXTENDER = "extender-0"

_PATIENCE = 1800
_QUIET_CORES = 0.25


def gpu_nodes(count: int) -> list[NodeGroup]:
    return [NodeGroup("a100", count, CARDS_PER_NODE, "A100-80GB", CARD_MIB)]


def progress(line: str) -> None:
    click.echo(line, err=True)


@contextmanager
def rig_for(plan: Plan) -> Iterator["Rig"]:
    root = Path(tempfile.mkdtemp(prefix="gpulease-bench-"))
    try:
        sandbox = startup.up(root, plan, tethered=True)
        try:
            rig = Rig(sandbox)
            yield rig
            rig.check_parts()
        finally:
            sandbox.down()
    except Exception:
        progress(f"The logs are in {root / 'logs'}")
        raise
    shutil.rmtree(root)


class Rig:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox, self.api = sandbox, sandbox.api
        self._stops: Counter[str] = Counter()

    def describe(self) -> str:
        version = self.api.request("GET", "/version").body["gitVersion"]
        cpuinfo = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next((line.partition(":")[2].strip() for line in cpuinfo if "model name" in line), platform.machine())
        return (
            f"Kubernetes {version}, Python {platform.python_version()}; "
            f"everything on {len(os.sched_getaffinity(0))} cores of {cpu}"
        )

    def stop(self, *parts: str) -> None:
        for part in parts:
            self.sandbox.stop(part)
            self._stops[part] += 1

    def sample_nodes(self, sampling: bool) -> None:
        """Has gpulease's kube-scheduler look at only some nodes, as Kubernetes does by default, or at all again."""
        file = self.sandbox.folder.private / "scheduler.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"percentageOfNodesToScore": 0 if sampling else 100}))
        self.stop("scheduler")
        self.sandbox.start("scheduler")
        self.wait_quiet()

    def check_parts(self) -> None:
        if died := Counter[str](self.sandbox.state["exits"]) - self._stops:
            part = next(iter(died))
            raise click.ClickException(f"{part} died during the benchmark. {self.sandbox.folder.log_tail(part)}")

    def wait(self, done: Callable[[], object], complaint: str, pause: float = 0.2) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not done():
            self.check_parts()
            if time.monotonic() > deadline:
                raise click.ClickException(f"{complaint} in {_PATIENCE} s")
            time.sleep(pause)

    def wait_quiet(self) -> None:
        """So that one measurement does not pay for what the last left to do. A large idle cluster may never be."""
        for _ in range(60):
            before = self.cpu_seconds()
            time.sleep(1)
            if (self.cpu_seconds() - before).total() < _QUIET_CORES:
                return
        progress("The cluster is still busy after a minute; measuring anyway")

    def wait_settled(self) -> None:
        """Quiet, and past the writes that trail by a probe interval: usage in ledgers, and from there in leases."""
        self.wait_quiet()
        for _ in range(10):
            before = self.requests()
            time.sleep(self.sandbox.settings.probe_interval + 2)
            if not any(" gpu" in call or " pods" in call for call in self.requests() - before if _is_write(call)):
                return
        progress("Writes do not cease; measuring anyway")

    def add_quota(self) -> None:
        """One that every grant is charged to, and that never refuses."""
        metadata = {"name": "bench", "namespace": NAMESPACE}
        body = {"apiVersion": API_VERSION, "kind": "GPUQuota", "metadata": metadata, "spec": {"memory": "100Pi"}}
        with suppress(Conflict):  # contenders share it
            self.api.create(QUOTAS, body)
        self.wait(lambda: self.api.get(QUOTAS, "bench", NAMESPACE).get("status", {}).get("swept"), "no quota was swept")

    def remove_all(self, resource: Resource, namespaces: Sequence[str] = (NAMESPACE,)) -> None:
        def gone_from(namespace: str) -> bool:
            try:
                self.api.delete_all(resource, namespace)
            except Unavailable:  # the server gives up on a long deletion, and the next one goes on from there
                return False
            return not self.api.request("GET", path_of(resource, namespace, limit="1")).body["items"]

        def gone() -> bool:
            return sum(map(gone_from, namespaces)) == len(namespaces)

        self.wait(gone, f"the {resource.plural} were not removed", pause=1)

    def cpu_seconds(self) -> Counter[str]:
        """By part. A Counter, so that two readings can be subtracted."""
        pids = self.sandbox.state["pids"]
        return Counter({part: sum(psutil.Process(pid).cpu_times()[:2]) for part, pid in pids.items()})

    @contextmanager
    def on_own_core(self, part: str) -> Iterator[None]:
        """The part and this thread share one core, and every other part is kept off it."""
        cores, pids = os.sched_getaffinity(0), self.sandbox.state["pids"]

        def pin(own: set[int], others: set[int]) -> None:
            os.sched_setaffinity(0, own)
            for name, pid in pids.items():
                for thread in psutil.Process(pid).threads():
                    with suppress(ProcessLookupError):
                        os.sched_setaffinity(thread.id, own if name == part else others)

        pin({max(cores)}, cores - {max(cores)})
        try:
            yield
        finally:
            pin(cores, cores)

    def peak_mib(self, part: str) -> float:
        """The most resident memory that the part has had since it started."""
        status = Path(f"/proc/{self.sandbox.pid(part)}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def requests(self) -> Counter[str]:
        """What the API server has answered so far, watches aside."""
        counts: Counter[str] = Counter()
        for call, sample in self._by_call("apiserver_request_total"):
            counts[call + (" (409)" if sample.labels["code"] == "409" else "")] += int(sample.value)
        return counts

    def write_seconds(self) -> Counter[str]:
        """How long the API server has taken over each kind of write so far, admission and etcd included."""
        seconds: Counter[str] = Counter()
        for call, sample in self._by_call("apiserver_request_duration_seconds_sum"):
            if _is_write(call):
                seconds.update({call: sample.value})
        return seconds

    def _by_call(self, metric: str) -> Iterator[tuple[str, Sample]]:
        """An API server metric's samples, each with a name such as `POST pods/binding`. Watches are left out."""
        for sample in self.sandbox.samples("apiserver", metric):
            verb, resource, sub = (sample.labels[key] for key in ("verb", "resource", "subresource"))
            if resource and verb != "WATCH":
                yield f"{verb} {resource}{sub and '/'}{sub}", sample


def _is_write(call: str) -> bool:
    return not call.startswith(("GET", "LIST"))
