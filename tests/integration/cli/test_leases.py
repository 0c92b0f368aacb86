"""`reserve`, `renew` and `release`, by a user who has rights in one namespace only."""

import pytest

from gpulease.kube.api import LEASES, PODS
from gpulease.kube.errors import ApiError


def test_reserve_use_renew_release(scene, member):
    node = scene.node("16Gi")
    assert f"Granted 8Gi on {node.name}." in member("reserve", "desk", "--memory", "8 gib", "--ttl", "2h", "--wait")
    (desk,) = scene.find(LEASES)
    pod = scene.running_pod(lease="desk")
    first = desk.status["expiresAt"]
    assert "Renewed desk for 2h, until " in member("renew", "desk")
    desk.wait(lambda: desk.status["expiresAt"] > first)
    assert f"Evicting {pod.name}." in member("release", "desk", "--force", "--wait")
    assert not desk.exists
    assert "Running" not in [each["status"]["phase"] for each in scene.api.items(PODS, scene.namespace)]
    scene.assert_books_right()


def test_every_option_reaches_the_spec_and_a_dry_run_creates_nothing(scene, member):
    options = "-m 50% -g 2 --compute 30 --models A100,H100 --exclude-uuids GPU-1 --policy spread --yield-when-idle 90s"
    options += " --node-selector a=b,c=d --tolerate team=ml:NoSchedule --priority-class high --dry-run"
    spec = member.data("reserve", "all", *options.split())["spec"]
    assert spec.pop("tolerations")[0] == {"key": "team", "operator": "Equal", "value": "ml", "effect": "NoSchedule"}
    assert spec == {
        "memory": "50%",
        "gpus": 2,
        "compute": 30,
        "models": ["A100", "H100"],
        "excludeUuids": ["GPU-1"],
        "policy": "spread",
        "yieldWhenIdle": "1m30s",
        "nodeSelector": {"a": "b", "c": "d"},
        "priorityClassName": "high",
    }
    assert scene.find(LEASES) == []


def test_wait_reports_the_reason_and_returns_with_the_grant(scene, member):
    scene.node("8Gi")
    holder = scene.running_pod("6Gi")
    with member.started("reserve", "desk", "-m", "4Gi", "--wait") as reserve:
        reserve.expect("WaitingForMemory")
        holder.delete()
        assert reserve.wait() == 0
    assert "Granted 4Gi" in reserve.output


def test_wait_fails_on_what_can_never_fit_and_on_a_timeout(scene, member):
    scene.node("8Gi")
    scene.running_pod("6Gi")
    assert "NeverFits" in member.error("reserve", "huge", "-m", "9Gi", "--wait")
    assert "stays in the queue" in member.error("reserve", "slow", "-m", "4Gi", "--wait", "--timeout", "1s")
    assert "exists already" in member.error("reserve", "slow", "-m", "1Gi")


def test_a_refused_renewal_says_why(scene, member):
    scene.node("8Gi")
    scene.reservation("1Gi", name="endless").wait_active()
    scene.reservation("1Gi", name="over", ttl="1s").wait_phase("Ended")
    assert member.error("renew", "endless").startswith("Error: the lease has no ttl")
    assert member.error("renew", "over").endswith("can no longer be renewed; delete it and reserve again")


def test_a_pod_is_renewed_by_its_name_and_deleted_only_on_request(scene, gpulease):
    node = scene.node("8Gi")
    pod = scene.running_pod("1Gi", ttl="1h", stop_delay="1s")
    pod.lease.wait_active()
    assert gpulease.data("renew", pod.name)["spec"]["renewTime"] == pod.lease.get()["spec"]["renewTime"]
    assert "--delete-pod" in gpulease.error("release", pod.name)
    assert not pod.told_to_stop
    assert "The memory is free." in gpulease("release", pod.name, "--delete-pod", "--wait")
    assert node.grants == []


def test_with_the_webhook_down_it_points_to_doctor(scene, member):
    scene.cluster.stop("webhook")
    assert "webhook does not answer; run `gpulease doctor`" in member.error("reserve", "desk", "-g", "1")


def test_a_sign_in_resize_means_a_change(scene, member):
    scene.node("32Gi")
    pod = scene.running_pod("10Gi", uses="1Gi")
    lease = pod.lease.wait_active()
    for change, size in (("+10%", "11Gi"), ("+4Gi", "15Gi"), ("-5Gi", "10Gi")):
        member("resize", pod.name, "--memory", change, "--wait")
        assert lease.status["memory"] == size
    assert "would leave it nothing" in member.error("resize", pod.name, "--memory", "-10Gi")
    assert "did you mean 80Gi?" in member.error("resize", pod.name, "--memory", "+80")
    with pytest.raises(ApiError, match="write the whole size"):
        lease.patch({"spec": {"memory": "+4Gi"}})
