"""Real containers are parked and woken through the product's library and helper, on a stand-in libcuda."""

import shutil
from functools import partial

import pytest

from e2e.harness import programs
from e2e.harness.cluster import eventually
from e2e.harness.nodes import KindNode
from e2e.harness.pods import container_ids
from e2e.test_restarts import restart_plugin
from tests.cap.rig import LIBCUDA, MIB


@pytest.fixture
def parking(cluster, node, folder, session_driver):
    if isinstance(node, KindNode):
        pytest.skip("only the local node has the stand-in kernel driver's image")
    shutil.copy(folder / "stand-ins" / LIBCUDA, session_driver.folder)
    cluster.install("--set=parking.enabled=true,devicePlugin.probeInterval=1s")
    yield
    cluster.install()


def test_two_notebooks_take_turns_and_an_uninstall_leaves_none_hanging(cluster, node, parking, team):
    """They contend for the card's compute, so that the copies can be small."""
    ask = partial(programs.ask, team)

    def notebook(name, containers):
        terms = {"park": "true", "yield-when-idle": "4s", "compute": "60"}
        return programs.capped_pod(team, name, "256Mi", containers, {"limits": {"memory": "48Mi"}}, **terms)

    def phases():
        leases = team.get("gpuleases")["items"]
        return {lease["spec"]["podRef"]["name"]: lease.get("status", {}).get("phase") for lease in leases}

    cluster.kubectl("label", "namespace", team.name, "pod-security.kubernetes.io/enforce=restricted")
    pods = team.run(notebook("first", ["one", "two"]))
    assert [ask("first", each, f"cuda-alloc {128 * MIB}") for each in ("one", "two")] == [[0], [0]]
    pods |= team.run(notebook("second", ["one"]))
    eventually(lambda: phases() == {"first": "Parked", "second": "Active"})
    assert ask("first", "one", "truth") == [0], "its memory has left the card, and its CPU code runs on"
    assert ask("second", "one", f"cuda-alloc {200 * MIB}") == [0]

    restart_plugin(cluster, node)
    cluster.await_gpulease()
    assert ask("first", "two", "cuda-call") == [0]
    eventually(lambda: phases() == {"first": "Active", "second": "Parked"})
    assert [ask("first", "one", "truth"), ask("second", "one", "truth")] == [[128 * 1024], [0]]
    assert ask("first", "one", f"cuda-alloc {MIB}") == [2], "it is capped as before"
    assert container_ids(*team.pods().values()) == container_ids(*pods.values())

    assert cluster.gpulease("park", "first", "--hold", "-n", team.name).returncode == 0
    team.kubectl("delete", "pod", "second", "--grace-period=3600", "--timeout=2m")
    cluster.helm("uninstall", "gpulease", "--wait")
    assert [ask("first", "one", "cuda-call"), ask("first", "one", "truth")] == [[0], [128 * 1024]]
    cluster.install()
