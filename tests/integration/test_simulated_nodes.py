"""The stand-in kubelet plays what the annotations say. These pods ask for no GPU, so gpulease has no part in it."""

import json

import pytest

from gpulease.kube.api import VOLUME_CLAIMS
from gpulease.model.names import SLOT_RESOURCE
from tests.support.cluster import KUBERNETES
from tests.support.waiting import consistently, eventually, eventually_equal


def test_a_pod_ends_as_it_is_told_to(scene):
    scene.node("8Gi")
    succeeding, failing = scene.pod(run_for="1s"), scene.pod(run_for="1s", exit_code=3)
    looping = scene.pod(run_for="1s", exit_code=3, spec={"restartPolicy": "Always"})
    succeeding.wait_phase("Succeeded")
    assert failing.wait_phase("Failed").status["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 3
    eventually(lambda: looping.wait_running().status["containerStatuses"][0]["restartCount"])


def test_a_pod_starts_and_stops_only_after_its_delays(scene):
    scene.node("8Gi")
    pod = scene.pod(start_delay="1h", stop_delay="1h").wait_bound()
    consistently(lambda: pod.phase == "Pending", 1)
    pod.play(start_delay=None)
    pod.wait_running().delete()
    consistently(lambda: pod.exists, 1)
    pod.play(stop_delay=None)
    pod.wait_gone()


def test_an_offline_node_stops_nothing_until_it_returns(scene):
    node = scene.node("8Gi")
    pod = scene.running_pod()
    node.play(fault="offline")
    eventually_equal(lambda: node.condition("Ready")["status"], "Unknown")
    pod.delete()
    consistently(lambda: pod.exists, 1)
    node.play(fault=None)
    pod.wait_gone()
    eventually(lambda: node.condition("Ready")["status"] == "True" and not node.get()["spec"].get("taints"))


def test_faults_of_the_cards_reach_the_ledger(scene):
    node = scene.node("8Gi", "8Gi")
    node.play(failed_cards=[1], host_uses="0=6Gi")
    eventually_equal(lambda: [card["health"] for card in node.cards], ["Healthy", "Failed"])
    eventually(lambda: node.cards[0]["unaccountedMiB"] >= 6144)
    node.play(fault="probe-failed")
    eventually(lambda: "probe" in node.ledger.status.get("closed", ""))


def test_a_mistyped_annotation_shows_in_the_pods_status(scene):
    scene.node("8Gi")
    pod = scene.pod(run_for="soon")
    (container,) = eventually(lambda: pod.status.get("containerStatuses"))
    assert "sandbox.gpulease.io/run-for" in container["state"]["waiting"]["message"]


def test_a_volume_binds_where_its_first_pod_runs_and_keeps_the_next_there(scene):
    first, _ = scene.node("8Gi"), scene.node("8Gi")
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    scene.create(VOLUME_CLAIMS, {"metadata": {"name": "data"}, "spec": claim})
    volumes = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}
    holder = scene.running_pod("8Gi", on=first, spec=volumes)
    follower = scene.pod("8Gi", spec=volumes).wait_unschedulable()
    holder.delete()
    assert follower.wait_running().node == first.name


@pytest.mark.skipif(KUBERNETES < "1.33", reason="in-place resizing is off by default before Kubernetes 1.33")
def test_cpu_that_a_pod_gives_up_in_place_goes_to_a_waiter(scene):
    scene.node("8Gi", cpu=4)
    pod = scene.running_pod("1Gi", cpu=3)
    waiter = scene.pod("1Gi", cpu=2).wait_unschedulable()
    resized = json.dumps({"spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": "1"}}}]}})
    scene.cluster.kubectl("patch", "pod", pod.name, "-n", scene.namespace, "--subresource=resize", "-p", resized)
    waiter.wait_running()
    assert pod.status["containerStatuses"][0]["resources"]["requests"]["cpu"] == "1"


def test_a_node_without_its_plugin_offers_no_slots(scene):
    node = scene.node("8Gi")
    node.play(fault="no-plugin")
    eventually_equal(lambda: node.status["allocatable"][SLOT_RESOURCE], "0")
    pod = scene.pod("1Gi").wait_unschedulable()
    node.play(fault=None)
    pod.wait_running()
