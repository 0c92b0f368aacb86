"""Follows each kind of advice as it is printed. The promised thing must happen, and nothing else may stop."""

import re
import shlex

import pytest

from gpulease.kube.api import PODS
from tests.support.waiting import eventually, eventually_equal

pytestmark = pytest.mark.chart_values("devicePlugin.idleAfter=2s", of="nodes")


def advice(gpulease, workload, steps):
    """Waits until the report has that many steps for the workload."""

    def found():
        rows = gpulease.data("report", "--min-age=0s")["workloads"]
        return next(
            (row["advice"] for row in rows if row["workload"] == workload and len(row["advice"]) == steps), None
        )

    return eventually(found, what=lambda: gpulease("report", "--min-age=0s"))


def run(gpulease, command):
    return gpulease(*shlex.split(command)[1:])


def edit_template(deployment, step):
    """Does what the step says, and no more."""
    size = re.match(r"In its pod template, ask for gpulease.io/memory: (\w+)\.", step)[1]
    spec = {"template": {"metadata": {"annotations": {"gpulease.io/memory": size}}}}
    if "maxSurge: 0 and maxUnavailable: 1" in step:
        spec["strategy"] = {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
    deployment.patch({"spec": spec})


def sizes(scene, deployment):
    pods = (pod for pod in scene.find(PODS, f"app={deployment.name}") if not pod.told_to_stop)
    return [sum(pod.devices.values()) if pod.phase == "Running" else None for pod in pods]


def test_a_reservation_shrinks_after_its_pods_and_leaves_room_for_all(scene, member):
    node = scene.node("32Gi")
    scene.reservation("16Gi", name="desk").wait_active()
    app = scene.deployment(2, "8Gi", lease="desk", uses="2Gi")
    eventually_equal(
        lambda: [pod.lease.exists and pod.lease.status.get("peakMiB") for pod in scene.find(PODS)], [2048] * 2
    )
    pods_first, _, shrink = advice(member, "Reservation/desk", 3)

    run(member, shrink)  # too early, which must not pass for memory given back
    assert member.data("report", "--min-age=0s")["heldMiB"] == node.booked_mib == 16384
    assert member.data("top")["nodes"][0]["gpus"][0]["bookedMiB"] == 16384
    run(member, "gpulease resize lease/desk --memory 16Gi")

    edit_template(app, pods_first)
    eventually_equal(lambda: sizes(scene, app), [3072, 3072])
    run(member, shrink)
    eventually_equal(lambda: node.booked_mib, 6144)
    (restarted := scene.find(PODS)[0]).delete()
    eventually(lambda: not restarted.exists and sizes(scene, app) == [3072, 3072])


def test_an_idle_reservation_is_released_only_when_it_is_empty(scene, member):
    node = scene.node("16Gi")
    scene.reservation("8Gi", name="desk").wait_active()
    pod = scene.running_pod("8Gi", lease="desk", idle=True)
    (step,) = advice(member, "Reservation/desk", 1)
    assert step.startswith(f"Stop {pod.name}") and "would evict" in step

    pod.delete()
    eventually(lambda: "release lease/desk" in advice(member, "Reservation/desk", 1)[0])
    run(member, advice(member, "Reservation/desk", 1)[0])
    eventually_equal(lambda: node.booked_mib, 0)


def test_a_rollout_on_full_cards_completes(scene, gpulease):
    scene.node("16Gi")
    app = scene.deployment(2, "8Gi", uses="4Gi")
    eventually_equal(lambda: sizes(scene, app), [8192, 8192])
    edit_template(app, advice(gpulease, f"Deployment/{app.name}", 1)[0])
    eventually_equal(lambda: sizes(scene, app), [5120, 5120])


def test_no_size_is_below_the_peak_of_a_younger_replica(scene, gpulease):
    scene.node("80Gi")
    app = scene.deployment(1, "16Gi", uses="2Gi")
    (step,) = advice(gpulease, f"Deployment/{app.name}", 1)
    assert step == "In its pod template, ask for gpulease.io/memory: 3Gi."
    (old,) = scene.find(PODS)
    app.patch({"spec": {"replicas": 2}})
    (young,) = eventually(lambda: [pod for pod in scene.find(PODS) if pod.name != old.name])
    young.wait_running().play(uses="8Gi")
    eventually(lambda: young.lease.exists and young.lease.status.get("peakMiB") == 8192)
    young.delete()
    assert "memory: 10Gi" in advice(gpulease, f"Deployment/{app.name}", 1)[0]


def test_a_notebook_is_resized_and_parked_and_wakes_at_the_smaller_size(scene, member):
    node = scene.node("16Gi")
    pod = scene.running_pod("12Gi", name="notebook", uses="2Gi", park=True, idle=True)
    for step in advice(member, "Pod/notebook", 2):
        run(member, step)
    eventually_equal(lambda: node.booked_mib, 0)
    pod.play(idle=False)
    eventually_equal(lambda: node.booked_mib, 3072)
    assert not pod.told_to_stop


def test_a_job_and_a_split_pod_get_no_command_that_would_fail(scene, member):
    scene.node("80Gi")
    job = scene.job(2, "16Gi", uses="2Gi")
    containers = [{"name": name, "image": "none"} for name in "ab"]
    scene.running_pod("16Gi", name="two", split="a=1x4Gi,b=1x12Gi", uses="4Gi", spec={"containers": containers})
    assert advice(member, f"Job/{job.name}", 1) == ["For its next run, ask for gpulease.io/memory: 3Gi."]
    assert advice(member, "Pod/two", 1)[0].startswith("When it is next created, lower the containers' parts")
