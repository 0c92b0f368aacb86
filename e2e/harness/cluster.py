"""A cluster from pytest-kubernetes, in the words that the tests use."""

import contextlib
import json
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial

from tools.build_image import ROOT

CHART = ROOT / "charts/gpulease"
SYSTEM = "gpulease-system"
WORKLOADS = ("deploy/gpulease-webhook", "deploy/gpulease-scheduler", "deploy/gpulease-operator")
PLUGIN = "daemonset/gpulease-device-plugin"


def eventually(check, seconds=180):
    """Poll until `check` returns something true, and return that. kubectl may fail meanwhile."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            result = check()
            assert result, f"still false after {seconds} s"
            return result
        except (AssertionError, RuntimeError):
            if time.monotonic() > deadline:
                raise
        time.sleep(1)


def throughout(check, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert check()
        time.sleep(1)


class Cluster:
    def __init__(self, manager, values_file):
        self._manager = manager
        self._values_file = values_file

    def kubectl(self, *arguments):
        """Raises RuntimeError with kubectl's message. pytest-kubernetes runs this through a shell."""
        return self._manager.kubectl([shlex.quote(str(each)) for each in arguments], as_dict=False, timeout=360)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def send(self, verb, *objects, options=()):
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump({"apiVersion": "v1", "kind": "List", "items": objects}, file)
            file.flush()
            return self.kubectl(verb, f"--filename={file.name}", *options)

    def helm(self, *arguments):
        command = ["helm", f"--kubeconfig={self._manager.kubeconfig}", f"--namespace={SYSTEM}", *arguments]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def install(self, *options):
        self.helm(
            "upgrade", "--install", "gpulease", CHART, "--create-namespace", f"--values={self._values_file}", *options
        )
        self.await_gpulease()
        # A webhook that is shutting down still answers on its open connections, with the earlier values.
        eventually(lambda: not any("deletionTimestamp" in each["metadata"] for each in self._own_pods()))

    def _own_pods(self):
        return self.get("pods", f"--namespace={SYSTEM}")["items"]

    def await_gpulease(self):
        for workload in (*WORKLOADS, PLUGIN):
            eventually(partial(self._has_rolled_out, workload), seconds=300)
        eventually(self._admits_gpu_pods)
        eventually(lambda: self.node()["status"]["allocatable"].get("gpulease.io/slot", "0") != "0")
        eventually(self._ledger_is_open)

    def _ledger_is_open(self):
        status = self.ledger()["status"]
        assert not status.get("closed"), status["closed"]
        return status.get("gpus")

    def _has_rolled_out(self, workload):
        restarts = self.kubectl("get", "pods", f"--namespace={SYSTEM}", "--output=jsonpath={..restartCount}")
        if any(int(count) >= 3 for count in restarts.split()):
            raise ChildProcessError("a container keeps crashing")
        return self.kubectl("rollout", "status", workload, f"--namespace={SYSTEM}", "--timeout=15s")

    @contextlib.contextmanager
    def without(self, component):
        scale = ["scale", f"deploy/gpulease-{component}", f"--namespace={SYSTEM}"]
        self.kubectl(*scale, "--replicas=0")
        try:
            eventually(lambda: not self.components(component))
            yield
        finally:
            self.kubectl(*scale, "--replicas=2")
            self.await_gpulease()

    def doctor(self):
        return self.gpulease("doctor")

    def gpulease(self, *arguments):
        command = [sys.executable, "-m", "gpulease_cli", *arguments, f"--kubeconfig={self._manager.kubeconfig}"]
        return subprocess.run(command, capture_output=True, text=True)

    def _admits_gpu_pods(self):
        probe = ["run", "probe", "--image=none", "--annotations=gpulease.io/memory=1Gi", "--dry-run=server"]
        return "gpulease.io/managed" in self.kubectl(*probe, "--output=json")

    def components(self, name):
        selector = f"--selector=app.kubernetes.io/component={name}"
        return self.get("pods", f"--namespace={SYSTEM}", selector)["items"]

    def node(self):
        (node,) = self.get("nodes")["items"]
        return node

    def ledger(self):
        ledgers = self.get("gpuledgers")["items"]
        assert len(ledgers) == 1
        return {"status": {}} | ledgers[0]

    def cards(self):
        return {card["uuid"]: card for card in self.ledger()["status"].get("gpus", [])}

    def books(self):
        """The ledger's grants as {holder's name: {uuid: MiB}}, checked for overbooking and doubles."""
        status = self.ledger()["status"]
        grants = status.get("grants", [])
        books = {
            grant["holder"]["name"]: {device["uuid"]: device["memoryMiB"] for device in grant["devices"]}
            for grant in grants
        }
        assert len(books) == len(grants), f"a holder has two grants: {grants}"
        booked = sum(map(Counter, books.values()), Counter())
        for card in status.get("gpus", []):
            assert booked[card["uuid"]] <= card["memoryMiB"], f"overbooked: {status}"
        return books

    def report(self):
        """What to look at after a failure."""
        ours = f"--namespace={SYSTEM}", "--selector=app.kubernetes.io/name=gpulease"
        commands = [
            ("get", "pods,gpuleases", "--all-namespaces"),
            ("get", "gpuledgers", "--output=jsonpath={..status}"),
            ("get", "events", "--all-namespaces", "--field-selector=type=Warning,reason!=Unhealthy"),
            ("logs", *ours, "--all-containers", "--prefix", "--tail=25", "--ignore-errors"),
        ]
        return "\n".join(self._output_or_error(command) for command in commands)

    def _output_or_error(self, command):
        try:
            return self.kubectl(*command)
        except RuntimeError as error:
            return str(error)
