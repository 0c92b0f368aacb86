"""Restarts and upgrades leave the workloads running and the books right."""

import re
import shutil
import tempfile
from pathlib import Path

import pytest

from e2e.harness.cards import UUIDS
from e2e.harness.cluster import CHART, SYSTEM, eventually
from e2e.harness.pods import container_ids, grant_of, quota


def metric(cluster, path, name):
    return float(re.search(f"^{name} (.+)", cluster.kubectl("get", f"--raw={path}"), re.MULTILINE)[1])


def restart_plugin(cluster, node):
    (old,) = cluster.components("device-plugin")
    cluster.kubectl("delete", "pod", old["metadata"]["name"], f"--namespace={SYSTEM}")
    eventually(lambda: cluster.components("device-plugin"))


def restart_kubelet(cluster, node):
    (plugin,) = cluster.components("device-plugin")
    port = f"/api/v1/namespaces/{SYSTEM}/pods/{plugin['metadata']['name']}:9404/proxy"

    def registrations():
        return metric(cluster, f"{port}/metrics", "gpulease_plugin_registrations_total")

    before = registrations()
    node.restart("kubelet")
    eventually(lambda: registrations() > before and cluster.kubectl("get", f"--raw={port}/readyz"))


def restart_api_server(cluster, node):
    def started_at():
        return metric(cluster, "/metrics", "process_start_time_seconds")

    before = started_at()
    node.restart("kube-apiserver")
    eventually(lambda: started_at() > before + 1 and cluster.kubectl("get", "--raw=/readyz"))


def delete_ledger(cluster, node):
    old = cluster.ledger()["metadata"]
    cluster.kubectl("delete", "gpuledger", old["name"], "--wait=false")
    eventually(lambda: cluster.ledger()["metadata"]["uid"] != old["uid"])


def upgrade(cluster, node):
    """To a chart with another CRD column. A changed setting also replaces every gpulease pod."""
    (plugin,) = cluster.components("device-plugin")
    with tempfile.TemporaryDirectory() as folder:
        newer = shutil.copytree(CHART, Path(folder, "gpulease"))
        crd = newer / "files/crds/gpuledgers.yaml"
        crd.write_text(crd.read_text().replace("- name: Grants", "- name: Newer"))
        cluster.helm("upgrade", "gpulease", newer, "--reset-then-reuse-values", "--set=leases.retention=2h", "--wait")

    assert "NEWER" in cluster.kubectl("get", "gpuledgers")
    assert plugin["metadata"]["uid"] not in {pod["metadata"]["uid"] for pod in cluster.components("device-plugin")}


@pytest.mark.parametrize("disturb", [restart_plugin, restart_kubelet, restart_api_server, delete_ledger, upgrade])
def test_workloads_and_books_survive(cluster, node, team, disturb):
    with_init = {"initContainers": [team.container("extra", then="true")]}
    with_sidecar = {"initContainers": [team.container("extra", restartPolicy="Always")]}
    team.create(quota("64Gi"))
    before = team.run(
        team.pod("full", memory="16Gi", uuids=UUIDS[0]),
        team.pod("with-init", with_init, memory="3Gi", containers="main,extra", uuids=UUIDS[1]),
        team.pod("with-sidecar", with_sidecar, memory="1Gi", containers="main,extra", uuids=UUIDS[1]),
    )
    containers = container_ids(*before.values())
    processes = {name: node.processes_of(pod) for name, pod in before.items()}

    disturb(cluster, node)
    cluster.await_gpulease()

    team.create(team.pod("no-room", memory="1Gi", uuids=UUIDS[0]))
    after = team.run(team.pod("newcomer", memory="2Gi")) | team.await_running(*before)
    team.await_refusal("no-room")
    assert container_ids(*(after[name] for name in before)) == containers
    assert all(processes[name] <= node.processes_of(pod) for name, pod in before.items())
    assert all(grant_of(after[name]) == grant_of(pod) for name, pod in before.items())
    eventually(lambda: cluster.books() == {name: grant_of(pod) for name, pod in after.items()})
    eventually(lambda: team.get("gpuquota", "team")["status"]["usedMiB"] == (16 + 3 + 1 + 2) * 1024)


def test_no_pod_is_bound_while_the_plugin_cannot_reach_the_kubelet(cluster, node, team):
    with node.frozen("kubelet"):
        node.run("rm /var/lib/kubelet/device-plugins/gpulease.sock")  # as a starting kubelet does
        eventually(lambda: "not registered with the kubelet" in cluster.ledger()["status"].get("closed", ""))
        team.create(team.pod("patient", memory="1Gi"))
        team.await_refusal("patient")

    pod = team.await_running("patient")["patient"]
    assert cluster.books() == {"patient": grant_of(pod)}


def test_a_container_passes_the_gate_again_while_the_api_server_is_away(cluster, node, team):
    pod = team.run(team.pod("worker", memory="1Gi"))["worker"]

    def workers():
        command_line = "cat /proc/{}/cmdline 2>/dev/null || true".format
        return {pid for pid in node.processes_of(pod) if "GPULEASE_DEVICES" in node.run(command_line(pid))}

    (first,) = eventually(workers)
    with node.frozen("kube-apiserver"):
        node.run(f"kill -KILL {first}")
        eventually(lambda: workers() - {first})

    cluster.await_gpulease()
    assert cluster.books() == {"worker": grant_of(pod)}
