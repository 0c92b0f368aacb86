"""Under each delivery: the right card, a cap that holds and follows a resize, and nothing left behind."""

import json
import shlex
import time
from functools import partial

import pytest

from e2e.harness import images, programs
from e2e.harness.cards import FAKE_DRIVER_ENV, UUIDS
from e2e.harness.cluster import eventually
from e2e.harness.nodes import KindNode
from e2e.harness.pods import container_ids
from e2e.harness.programs import CARD, capped_pod
from e2e.test_restarts import restart_kubelet, restart_plugin
from tests.cap.rig import MIB, NO_MEMORY, OK
from tests.support import nvml
from tests.support.libcuda import VERSIONS

DRIVER_DIR = "/var/lib/nvidia"


def prepare_host(node, nvml_folder):
    """What NVIDIA's installer and `nvidia-ctk cdi generate` would have left."""
    files = [f"{DRIVER_DIR}/lib64/{name}" for name in (nvml.LIBRARY, "state", f"libcuda.so.{VERSIONS[-1]}")]
    mounts = [
        {"hostPath": path, "containerPath": path.replace(DRIVER_DIR, "/usr/local/nvidia"), "options": ["ro", "bind"]}
        for path in files
    ]
    cards = [
        {"name": uuid, "containerEdits": {"deviceNodes": [{"path": f"/dev/nvidia{n}"}]}} for n, uuid in enumerate(UUIDS)
    ]
    common = {"deviceNodes": [{"path": "/dev/nvidiactl"}, {"path": "/dev/nvidia-uvm"}], "mounts": mounts}
    spec = json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": cards, "containerEdits": common})
    node.run(f"mkdir -p {DRIVER_DIR}/lib64 && cp -P {nvml_folder}/* {DRIVER_DIR}/lib64")
    node.run(f"echo {shlex.quote(spec)} > /run/cdi/nvidia.json")


@pytest.fixture(scope="module")
def reinstalled(cluster, node, session_driver):
    if isinstance(node, KindNode):
        pytest.skip("only the local node has the image with the fake kernel driver")
    prepare_host(node, session_driver.folder)
    yield cluster
    cluster.install()


@pytest.fixture(params=["env", "cdi", "devices"])
def delivery(request, reinstalled, node):
    if request.param != "env":  # the plugin must then find the host's NVML, and libcuda for a new self-test, by itself
        node.run("rm /var/lib/gpulease/selftest.json")
        reinstalled.install(
            f"--set=delivery={request.param},driverDir={DRIVER_DIR}",
            f"--set-json=devicePlugin.extraEnv={json.dumps(FAKE_DRIVER_ENV)}",
        )
    return request.param


def test_a_pod_is_held_to_its_grant_and_follows_a_resize(cluster, node, team, delivery, figure):
    shell, ask = partial(programs.shell, team), partial(programs.ask, team)

    def alloc(pod, container, handle, mib):
        return ask(pod, container, f"alloc 0 {handle} {mib * MIB}")[0]

    cluster.kubectl("label", "namespace", team.name, "pod-security.kubernetes.io/enforce=restricted")
    pods = team.run(capped_pod(team, "greedy", "2Gi", ["one", "two"]), capped_pod(team, "neighbour", "4Gi", ["one"]))
    eventually(lambda: shell("greedy", "two", "ls /work/answers"))
    if delivery != "env":
        readable = 'for each in /dev/nvidia*; do head -c1 "$each" > /dev/null && echo "$each"; done'
        assert set(shell("greedy", "one", readable)) == {"/dev/nvidiactl", "/dev/nvidia-uvm", f"/dev/nvidia{CARD}"}

    assert [alloc("greedy", "one", 100, 1500), alloc("greedy", "two", 100, 1000)] == [OK, NO_MEMORY]
    assert (alloc("neighbour", "one", 100, 4096), ask("greedy", "two", "figures 0")) == (OK, [2048 * 1024, 548 * 1024])
    assert f"kubectl gpulease resize pod/greedy -n {team.name} --memory" in team.kubectl(
        "logs", "greedy", "--container=two"
    )

    started = time.monotonic()
    resized = cluster.gpulease("resize", "pod/greedy", "-n", team.name, "--memory", "3Gi")
    figure(f"under {delivery}, `resize` returned after {time.monotonic() - started:.1f} s, its own start included")
    assert resized.returncode == 0, resized.stderr
    eventually(lambda: alloc("greedy", "two", 100, 1000) == OK)
    assert container_ids(*team.pods().values()) == container_ids(*pods.values())

    restart_plugin(cluster, node)
    cluster.await_gpulease()
    restart_kubelet(cluster, node)
    cluster.await_gpulease()
    before = container_ids(team.get("pod", "greedy"))["greedy", "one"]
    eventually(lambda: shell("greedy", "one", "kill 1; echo sent"))
    eventually(lambda: container_ids(team.get("pod", "greedy"))["greedy", "one"] != before)
    assert eventually(lambda: ask("greedy", "one", "figures 0")) == [3072 * 1024, 2072 * 1024]
    assert [alloc("greedy", "one", 100, 2100), alloc("greedy", "one", 100, 2000)] == [NO_MEMORY, OK]

    checked = cluster.gpulease("doctor", "--run", f"--image={images.DOCTOR}", "--timeout=1m", "-n", team.name, "-ojson")
    trial = [
        (each["status"], each["message"]) for each in json.loads(checked.stdout)["findings"] if each["check"] == "run"
    ]
    assert "saw its card" in trial[0][1] and trial[1] == (
        "ok",
        "a pod on node saw its cap of 256Mi as the card's size",
    ), trial

    team.kubectl("delete", "pods", "--all", "--grace-period=1")
    eventually(lambda: not node.run("find /var/lib/gpulease/*/ /run/cdi -mindepth 1 ! -name nvidia.json"))


def test_each_container_of_a_split_grant_has_its_own_cap(cluster, team):
    ask = partial(programs.ask, team)
    team.run(capped_pod(team, "pair", "4Gi", ["one", "two"], split="one=1x1Gi,two=1x3Gi"))
    assert [ask("pair", "one", f"alloc 0 {handle} {mib * MIB}")[0] for handle, mib in ((100, 1100), (101, 1000))] == [
        NO_MEMORY,
        OK,
    ]
    assert ask("pair", "two", "figures 0") == [3072 * 1024] * 2
    assert programs.shell(team, "pair", "two", "echo $GPULEASE_MEMORY_MIB") == ["3072"]
    assert cluster.gpulease("resize", "pod/pair", "-n", team.name, "--memory", "8Gi").returncode == 0
    eventually(lambda: ask("pair", "one", "figures 0") == [2048 * 1024, 1048 * 1024])
