"""Simulated MIG instances and links, from the node to a pod's grant."""

import json

import pytest

from gpulease.model.names import TRANSLATE_LABEL
from gpulease_sandbox.nodes.description import CardSpec
from tests.support.cli import Cli
from tests.support.waiting import eventually, eventually_equal

MIG = pytest.mark.chart_values("mig.enabled=true", of=("nodes",))


def sliced(*profiles):
    return CardSpec("A100", 40 * 1024, profiles)


def profiles(node, pod):
    return [card["mig"]["profile"] for card in node.cards if card["uuid"] in pod.devices]


def test_a_pod_waits_for_cards_that_share_nvlink(scene, tmp_path):
    node = scene.node(*(CardSpec("A100", 8192, nvlink=index // 2, numa=0) for index in range(4)))
    first, second = (scene.running_pod(gpus=1, uuids=node.uuid(index)) for index in (0, 2))
    linked = scene.pod(gpus=2, link="nvlink").wait_pending("WaitingForMemory")
    hopeless = scene.pod(gpus=3, link="NVLink").wait_pending("NeverFits")
    assert "Remove gpulease.io/link" in Cli(scene, tmp_path)("why", hopeless.name)
    second.delete()
    assert list(linked.wait_running().devices) == [node.uuid(2), node.uuid(3)]
    reservation = scene.reservation(gpus=2, link="nvlink").wait_pending("WaitingForMemory")
    first.delete()
    reservation.wait_active()


@MIG
def test_instances_are_granted_whole_or_shared(scene):
    node, translating = scene.node(sliced("1g.10gb", "3g.20gb")), scene.new_namespace({TRANSLATE_LABEL: "true"})
    scene.pod(gpus=1).wait_pending("NoMatchingGPU")
    container = {"name": "main", "image": "none", "resources": {"limits": {"nvidia.com/mig-1g.10gb": 1}}}
    whole = scene.running_pod(namespace=translating, spec={"containers": [container]})
    scene.pod("8Gi", cap=True).wait_pending("NotOffered")
    parks_by_default = scene.team({"guaranteed": 0}, defaults={"park": True}).home
    shared = [scene.running_pod("8Gi", namespace=parks_by_default) for _ in range(2)]
    assert [profiles(node, pod) for pod in (whole, *shared)] == [["1g.10gb"], ["3g.20gb"], ["3g.20gb"]]
    lease = shared[0].lease.wait_message("the cap is off")
    assert "MIG instance" in eventually(lambda: lease.condition("Parkable").get("message"))
    assert "MIG instance" in lease.condition("Uncapped")["message"]
    assert shared[0].annotations["grant.gpulease.io/capped-memory-fraction"] == "0.3625"
    scene.pod("20Gi", priority=10).wait_running()
    assert all(pod.told_to_stop for pod in shared)


@MIG
def test_maintenance_of_the_gpu_reaches_its_instances(scene, tmp_path):
    node, cli = scene.node(sliced("1g.10gb", "1g.10gb")), Cli(scene, tmp_path)
    cli("cordon", node.name, "--gpu", "0")
    pods = [scene.pod("10Gi").wait_pending("GPUsUnavailable") for _ in range(2)]
    cli("uncordon", node.name, "--gpu", "101")
    assert list(pods[0].wait_running().devices) == [node.cards[2]["uuid"]] and not pods[1].node
    node.drain(0)
    pods[0].lease.wait_phase("Ended", "Drained")
    node.uncordon()
    pods[1].wait_running()
    node.play(failed_cards="0")
    pods[1].lease.wait_phase("Ended", "GPUFailed")


@MIG
def test_a_new_layout_opens_once_the_holders_of_the_last_have_gone(scene):
    node = scene.node(sliced("1g.10gb"))
    old, new = scene.running_pod("8Gi", stop_delay="3s"), scene.pod("40Gi")
    node.play(cards=json.dumps([sliced("7g.40gb").to_json()]))
    eventually_equal(lambda: sorted(card["health"] for card in node.cards), ["Excluded", "Failed", "Unknown"])
    new.wait_running()
    old.lease.wait_phase("Ended", "GPUFailed")
    assert max(len(each.get("status", {}).get("grants", ())) for each in scene.ledger_history) == 1
