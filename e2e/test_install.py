"""The chart as installed with its defaults."""

import time

from e2e.harness.cards import GRANTABLE_MIB, UUIDS
from e2e.harness.cluster import PLUGIN, SYSTEM


def test_the_ledger_lists_the_cards_less_reserve_and_margin(cluster):
    cards = cluster.cards()
    assert {uuid: card["memoryMiB"] for uuid, card in cards.items()} == dict.fromkeys(UUIDS, GRANTABLE_MIB)
    assert {card["health"] for card in cards.values()} == {"Healthy"}


def test_the_node_has_tested_the_cap_and_parking_before_it_offers_them(cluster):
    status = cluster.ledger()["status"]
    (result,) = status["selfTests"]
    assert (status["features"], result["model"], result["triedParking"]) == (
        ["cap", "park", "elastic"],
        "Tesla T4",
        True,
    ), result


def test_helm_test_passes(cluster):
    assert "ok: the operator has recorded its lease" in cluster.helm("test", "gpulease", "--logs")


def test_the_doctor_finds_no_fault(cluster, team):
    team.run(team.pod("holder", memory="1Gi"))
    diagnosis = cluster.doctor()
    assert diagnosis.returncode == 0, diagnosis.stdout + diagnosis.stderr


def test_the_probe_runs_in_the_pod_of_the_plugin(cluster):
    table = cluster.kubectl("exec", PLUGIN, f"--namespace={SYSTEM}", "--", "gpulease", "device-plugin", "--probe")
    assert [line.split()[1] for line in table.splitlines()[1:]] == UUIDS


def test_the_idle_plugin_is_small(cluster, node, figure):
    (pod,) = cluster.components("device-plugin")
    (pid,) = (each for each in node.processes_of(pod) if "device-plugin" in node.run(f"cat /proc/{each}/cmdline"))

    def cpu_seconds():
        user, system = node.run(f"cat /proc/{pid}/stat").rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / int(node.run("getconf CLK_TCK"))

    before, start = cpu_seconds(), time.monotonic()
    time.sleep(60)  # as long as a watch lasts
    share = (cpu_seconds() - before) / (time.monotonic() - start)
    resident_mib = int(node.run(f"grep VmRSS /proc/{pid}/status").split()[1]) / 1024

    figure(f"the idle plugin holds {resident_mib:.0f} MiB and uses {share:.2%} of a core")
    assert resident_mib < 120
    assert share < 0.01
