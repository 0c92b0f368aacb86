"""Real containers are parked and woken through the product's library and helper, with NVIDIA's real libcuda."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from e2e.harness import programs
from e2e.harness.cards import GRANTABLE_MIB, TOTAL_MIB, UUIDS
from e2e.harness.cluster import PLUGIN, SYSTEM, eventually, throughout
from e2e.harness.nodes import KindNode
from e2e.harness.pods import container_ids
from e2e.harness.programs import CARD, CUDA_PROGRAM
from e2e.test_restarts import restart_plugin
from tests.cap.cuda.node import OUT_OF_MEMORY, UNKNOWN_ERROR

# The copies are real, so the card is small.
CARD_MIB = 1024
QUICK_PROBES = "--set=devicePlugin.probeInterval=1s"
HELD_MIB = "ctypes.CDLL(None).fake_used_kib(0) >> 10"


@pytest.fixture(scope="module")
def parking(cluster, node):
    if isinstance(node, KindNode):
        pytest.skip("only the local node has the image with the fake kernel driver")
    cluster.install(QUICK_PROBES)
    yield
    cluster.install()


@pytest.fixture
def team(parking, cluster, driver, team):
    with driver.changing():
        driver.cards[CARD].total_mib = CARD_MIB + TOTAL_MIB - GRANTABLE_MIB
    eventually(lambda: cluster.cards()[UUIDS[CARD]]["memoryMiB"] == CARD_MIB)
    cluster.kubectl("label", "namespace", team.name, "pod-security.kubernetes.io/enforce=restricted")
    return team


def notebook(team, name, containers=("one",)):
    terms = {"park": "true", "yield-when-idle": "4s"}
    return programs.capped_pod(team, name, "800Mi", containers, {"limits": {"memory": "1Gi"}}, CUDA_PROGRAM, **terms)


def phases(team):
    leases = team.get("gpuleases")["items"]
    return {lease["spec"]["podRef"]["name"]: lease.get("status", {}).get("phase") for lease in leases}


def test_the_node_passes_its_self_test(cluster, parking):
    status = cluster.ledger()["status"]
    assert {"cap", "park"} <= set(status["features"]), status["selfTests"]
    assert "self-test" in cluster.doctor().stdout

    command = "gpulease", "device-plugin", "--selftest", "--cgroups=/host/cgroups"
    report = cluster.kubectl("exec", PLUGIN, f"--namespace={SYSTEM}", "--", *command)
    assert report.strip().endswith("The cap works. Parking works.")


def test_three_pods_that_each_need_most_of_a_card_take_turns_on_it(cluster, team):
    def ask(name, expression):
        return programs.evaluate(team, name, "one", expression)

    def await_only_awake(awake):
        eventually(lambda: phases(team) == {name: "Active" if name == awake else "Parked" for name in pods})
        assert [name for name in pods if ask(name, HELD_MIB)] == [awake]

    pods = {}
    for name in ("first", "second", "third"):
        pods |= team.run(notebook(team, name))
        assert ask(name, f"start() or work() or allocate(600) or write({name!r}, 64)") == 0
        await_only_awake(name)

    for name in pods:
        assert ask(name, f"holds({name!r}, 64)") is True
    for call in ("free()", "allocate(600)", "launch()"):
        for name in pods:
            eventually(lambda name=name: phases(team)[name] == "Parked")
            assert (ask(name, "synchronize()"), ask(name, HELD_MIB)) == (0, 0), "it returns, and needs no wake"
            assert ask(name, call) == 0
            await_only_awake(name)

    assert [ask("first", "allocate(200)"), ask("first", "allocate_managed(200)")] == [OUT_OF_MEMORY, UNKNOWN_ERROR]
    assert ask("first", "allocate(50) or launch() or synchronize()") == 0
    assert container_ids(*team.pods().values()) == container_ids(*pods.values())


def test_a_pod_that_only_copies_keeps_its_card_until_it_stops(team):
    """NVML shows no work for it, as on a real card."""
    copy_each_second = "sum(write('a', 1) or __import__('time').sleep(1) or 0 for _ in range(20))"
    team.run(notebook(team, "copier"))
    assert programs.evaluate(team, "copier", "one", "start() or allocate(8)") == 0
    with ThreadPoolExecutor() as pool:
        copying = pool.submit(programs.evaluate, team, "copier", "one", copy_each_second)
        eventually(lambda: "range(20)" in " ".join(programs.shell(team, "copier", "one", "cat /work/commands")))
        eventually(lambda: "idleSince" not in team.get("gpuledgers")["items"][0]["status"]["grants"][0])
        team.create(notebook(team, "waiter"))
        throughout(lambda: copying.done() or phases(team)["copier"] == "Active", 12)
        assert copying.result() == 0
    team.await_running("waiter")
    eventually(lambda: phases(team) == {"copier": "Parked", "waiter": "Active"})


def test_parked_pods_outlast_the_plugin_and_helm_neither_loses_one_nor_leaves_it_hanging(cluster, node, team):
    ask = partial(programs.evaluate, team)
    pods = team.run(notebook(team, "first", ["one", "two"]))
    assert [ask("first", name, f"start() or allocate(128) or write({name!r})") for name in ("one", "two")] == [0, 0]
    pods |= team.run(notebook(team, "second"))
    eventually(lambda: phases(team) == {"first": "Parked", "second": "Active"})
    assert ask("second", "one", "start() or allocate(200)") == 0

    restart_plugin(cluster, node)
    cluster.await_gpulease()
    assert ask("first", "two", "holds('two')") is True
    eventually(lambda: phases(team) == {"first": "Active", "second": "Parked"})
    assert ask("first", "one", HELD_MIB) > 128 and ask("second", "one", HELD_MIB) == 0
    assert container_ids(*team.pods().values()) == container_ids(*pods.values())

    assert cluster.gpulease("park", "first", "--hold", "-n", team.name).returncode == 0
    with pytest.raises(AssertionError, match="gpulease-uninstall"):
        cluster.install(QUICK_PROBES, "--set=parking.enabled=false")  # there is room for only one of them
    assert container_ids(*team.pods().values()) == container_ids(*pods.values())

    team.kubectl("delete", "pod", "second", "--grace-period=1", "--timeout=2m")
    assert cluster.gpulease("park", "first", "--hold", "-n", team.name).returncode == 0
    cluster.helm("uninstall", "gpulease", "--wait")
    assert ask("first", "one", "holds('one')") is True
    cluster.install(QUICK_PROBES)
