"""`gpulease sandbox` as a user runs it, with a cluster of its own."""

import json
import os
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from gpulease.kube.api import LEDGERS, PODS
from gpulease.model.labels import safe_label
from gpulease.model.names import NODE_LABEL
from gpulease_sandbox.sandbox import Sandbox
from tests.support.cluster import KUBERNETES
from tests.support.waiting import eventually, eventually_equal

pytestmark = pytest.mark.slow

LONG_NAME = "n" * 251


def gpulease_sandbox(verb, root, *flags):
    argv = [sys.executable, "-m", "gpulease_cli", "sandbox", verb, f"--dir={root}", *flags]
    return subprocess.run(argv, capture_output=True, text=True)


def run_pod(sandbox, name, annotations):
    metadata = {"name": name, "namespace": "default", "annotations": annotations}
    sandbox.api.create(PODS, {"metadata": metadata, "spec": {"containers": [{"name": "main", "image": "none"}]}})
    eventually_equal(lambda: sandbox.api.get(PODS, name, "default")["status"]["phase"], "Running")
    return sandbox.api.get(PODS, name, "default")


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    root = tmp_path_factory.mktemp("a folder") / "sandbox"
    nodes = "--nodes=t4:2:3:T4:15360", f"--nodes={LONG_NAME}:1:1:L4:23034", "--nodes=cpu:1:0:none:1"
    try:
        result = gpulease_sandbox("up", root, *nodes, "--extenders=2", f"--kubernetes={KUBERNETES}")
        assert result.returncode == 0, result.stderr
        yield Sandbox(root)
    finally:
        gpulease_sandbox("down", root)


def test_all_is_ready_when_up_returns(sandbox):
    state = json.loads((sandbox.folder.root / "state.json").read_text())
    assert {"extender-0", "extender-1", "operator", "webhook"} <= state["pids"].keys()
    assert [httpx.get(f"{url}/readyz", trust_env=False).status_code for url in state["extenders"]] == [200, 200]
    cards = {
        ledger["metadata"]["name"]: [(card["model"], card["memoryMiB"]) for card in ledger["status"]["gpus"]]
        for ledger in sandbox.api.items(LEDGERS)
    }
    assert cards == {"t4-0": [("T4", 15360)] * 3, "t4-1": [("T4", 15360)] * 3, f"{LONG_NAME}-0": [("L4", 23034)]}
    assert json.loads(sandbox.kubectl("version", "-ojson").stdout)["serverVersion"]["minor"][:2] == KUBERNETES[2:]


def test_it_listens_on_loopback_only(sandbox):
    sockets = [each for pid in sandbox.state["pids"].values() for each in psutil.Process(pid).net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_a_pod_runs_on_a_node_with_the_longest_name(sandbox):
    pod = run_pod(sandbox, "on-l4", {"gpulease.io/memory": "1Gi", "gpulease.io/models": "L4"})
    assert len(pod["spec"]["nodeName"]) == 253
    selected = sandbox.api.items(PODS, labels=f"{NODE_LABEL}={safe_label(pod['spec']['nodeName'])}")
    assert [each["metadata"]["name"] for each in selected] == ["on-l4"]


def test_an_ordinary_pod_gets_the_default_scheduler(sandbox):
    assert run_pod(sandbox, "ordinary", {})["spec"]["schedulerName"] == "default-scheduler"


@pytest.mark.parametrize("part", ["extender-0", "nodes", "apiserver"])
def test_a_part_that_dies_is_restarted(sandbox, part):
    dead = sandbox.pid(part)
    os.kill(dead, signal.SIGKILL)
    eventually(lambda: sandbox.pid(part) not in (None, dead))
    sandbox.wait_ready(part)
    run_pod(sandbox, f"after-{part}", {"gpulease.io/memory": "1Gi"})


def test_a_second_up_leaves_the_first_alone(sandbox):
    pids = sandbox.state["pids"]
    result = gpulease_sandbox("up", sandbox.folder.root, f"--kubernetes={KUBERNETES}")
    assert result.returncode == 1
    assert "a sandbox is running" in result.stderr
    assert sandbox.state["pids"] == pids


def test_a_value_that_the_chart_refuses_is_named(tmp_path):
    result = gpulease_sandbox("up", tmp_path, "--set=preemption.enable=false", f"--kubernetes={KUBERNETES}")
    assert result.returncode == 1
    assert "the chart refuses these values" in result.stderr
    assert "enable" in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_down_leaves_only_the_logs(sandbox):
    """The last of this module, since it ends the cluster."""
    processes = [psutil.Process(pid) for pid in sandbox.state["pids"].values()]
    assert gpulease_sandbox("down", sandbox.folder.root).stdout.startswith("Stopped")
    assert [process for process in processes if process.is_running()] == []
    assert {path.name for path in sandbox.folder.root.iterdir()} == {"logs", "sandbox.lock"}
