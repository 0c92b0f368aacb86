"""`gpulease device-plugin` as a process, without an API server."""

import asyncio
import json
import os
import socket
import subprocess
import sys

import grpc
import pytest

from tests.support.nvml import DRIVER_NOT_LOADED, Process
from tests.unit.device_plugin.stand_ins import POD_A, until

COMMAND = [sys.executable, "-c", "from gpulease_device_plugin.main import command; command()"]


@pytest.fixture
def environment(driver):
    return {**os.environ, "LD_LIBRARY_PATH": str(driver.folder), "NODE_NAME": "", "KUBECONFIG": os.devnull}


@pytest.fixture
def plugin(environment, proc):
    def run(*arguments):
        command = [*COMMAND, "--proc", proc.path, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    return run


@pytest.fixture
def dead_cluster(tmp_path):
    with socket.socket() as never_listens:
        never_listens.bind(("127.0.0.1", 0))
        config = {
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{never_listens.getsockname()[1]}"}}],
            "users": [{"name": "u", "user": {}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "c",
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        yield tmp_path / "kubeconfig"


def test_probe_prints_cards_pods_and_reasons(plugin, driver, proc):
    proc.start(100, POD_A)
    with driver.changing():
        driver.cards[0].processes = [Process(100, 2048, utilisation=40)]
        driver.cards[1].mig = True
        driver.cards[2].lost = True
    done = plugin("--probe")
    assert (done.returncode, done.stderr) == (0, "")
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert f"0 {driver.cards[0].uuid} NVIDIA A100-SXM4-80GB 16384Mi 15728Mi 2048Mi Healthy" in lines
    assert f"0 {POD_A} 2048Mi busy" in lines
    assert "GPU 1: MIG mode is on" in done.stdout
    assert "GPU 2: NVML: GPU is lost" in lines


def test_probe_without_a_driver_says_so_in_one_line(plugin, driver):
    with driver.changing():
        driver.error = DRIVER_NOT_LOADED
    done = plugin("--probe")
    assert (done.returncode, done.stderr) == (1, "Error: NVML: Driver Not Loaded; load the nvidia kernel module\n")


def test_missing_arguments_are_named(plugin, tmp_path):
    assert "--node-name" in plugin().stderr.splitlines()[-1]
    assert "--kubelet-dir" in plugin("--node-name", "a", "--kubelet-dir", tmp_path).stderr.splitlines()[-1]


def test_no_web_framework_is_loaded():
    script = "import sys, gpulease_device_plugin.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"fastapi", "uvicorn", "kopf"} & set(loaded)


async def test_with_the_api_down_and_the_driver_hung_it_registers_refuses_starts_and_stops(
    environment, driver, proc, kubelet, dead_cluster, tmp_path
):
    (left_by_a_kill := tmp_path / "state-dir" / "selftest-abc").mkdir(parents=True)
    with driver.changing():
        driver.hang = True
    arguments = ["--kubeconfig", dead_cluster, "--kubelet-dir", kubelet.root, "--proc", proc.path]
    arguments += ["--state-dir", left_by_a_kill.parent]
    process = await asyncio.create_subprocess_exec(
        *COMMAND, *arguments, "--node-name", "a", "--health-port", "0", env=environment
    )
    try:
        await until(lambda: len(kubelet.devices) == 256)
        assert not left_by_a_kill.exists()
        kubelet.pods["team", "pod"] = ["slot-0"]
        with pytest.raises(grpc.aio.AioRpcError, match="FAILED_PRECONDITION"):
            await kubelet.call("PreStartContainer", devices_ids=["slot-0"])
        process.terminate()
        assert await process.wait() == 0
        await until(lambda: not kubelet.devices)
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
