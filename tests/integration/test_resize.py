"""Resizing and the cap, on simulated cards that play it."""

from functools import partial

import pytest

from gpulease.kube.errors import ApiError
from gpulease.model.names import GRANT_CAPPED_FRACTION, GRANT_MEMORY_FRACTION
from gpulease.model.times import parse_time
from tests.support.calls import LEDGER_WRITE, POD_PATCH, QUOTA_WRITE
from tests.support.cli import Cli
from tests.support.scene import at_once
from tests.support.waiting import consistently, eventually, eventually_equal

GI = 1024


def resize(lease, memory):
    lease.patch({"spec": {"memory": memory}})
    return lease


def wait_resizing(lease, reason):
    __tracebackhide__ = True
    expected = {"reason": reason, "observedGeneration": lease.get()["metadata"]["generation"]}
    return lease.wait(lambda: expected.items() <= lease.condition("Resizing").items(), f"is not {reason}")


def used_mib(lease):
    return lease.status.get("usedMiB")


def test_a_capped_pod_gets_no_more_than_its_grant_until_it_is_resized(scene, tmp_path):
    node, quota, gpulease = scene.node("40Gi"), scene.quota("36Gi", leases=1), Cli(scene, tmp_path, "edit")
    pod = scene.running_pod("30Gi", cap=True, uses="34Gi")
    eventually_equal(lambda: used_mib(pod.lease), 30 * GI)

    assert gpulease("resize", pod.name, "--memory", "36Gi") == f"Resized {pod.name}. It has 36Gi on each GPU.\n"
    eventually_equal(lambda: used_mib(pod.lease), 34 * GI)
    assert (node.booked_mib, quota.used_mib, pod.devices) == (36 * GI, 36 * GI, {node.uuid(): 36 * GI})
    assert (pod.annotations[GRANT_MEMORY_FRACTION], pod.annotations[GRANT_CAPPED_FRACTION]) == ("0.8812", "0.9791")
    assert pod.wait_event("Resized") and not pod.lease.condition("OverBudget")
    assert "larger than the namespace's GPUQuota" in gpulease.error("resize", pod.name, "--memory", "38Gi")
    assert "did you mean 38Gi" in gpulease.error("resize", pod.name, "--memory", "38")

    assert "34Gi stays booked" in gpulease("resize", pod.name, "--memory", "10Gi")
    eventually_equal(lambda: (node.booked_mib, quota.used_mib), (34 * GI, 34 * GI))
    pod.play(uses="8Gi")
    wait_resizing(pod.lease, "Resized")
    pod.lease.delete()
    assert pod.lease.wait_active().get()["spec"]["memory"] == "10Gi"
    scene.assert_books_right()
    assert node.booked_mib == 10 * GI


def test_a_growth_waits_its_turn_in_the_queue(scene):
    scene.node("16Gi")
    grower, first, second = (scene.running_pod(size) for size in ("8Gi", "4Gi", "4Gi"))
    ahead = scene.pod("4Gi", priority=scene.priority_class(10, "Never")).wait_pending("WaitingForMemory")
    wait_resizing(resize(grower.lease.wait_active(), "12Gi"), "WaitingForMemory")
    behind = scene.reservation("4Gi", priority=-10).wait_pending("WaitingForMemory")
    first.delete()
    ahead.wait_running()
    second.delete()
    wait_resizing(grower.lease, "Resized")
    assert behind.phase == "Pending"


@pytest.mark.parametrize(
    ("card", "quota", "reason"), [("20Gi", "99Gi", "WaitingForMemory"), ("80Gi", "20Gi", "WaitingForQuota")]
)
def test_of_growths_that_race_exactly_as_many_win_as_fit(cluster, scene, card, quota, reason):
    cluster.start("operator-1")
    node, _ = scene.node(card), scene.quota(quota)
    leases = [pod.lease for pod in scene.pods(3, "2Gi")] + [scene.reservation("2Gi") for _ in range(3)]
    at_once(*(partial(resize, lease.wait_active(), "6Gi") for lease in leases))
    outcomes = ["Resized"] * 2 + [reason] * 4
    eventually_equal(lambda: sorted(lease.condition("Resizing").get("reason", "") for lease in leases), outcomes)
    scene.assert_books_right()
    assert node.booked_mib == 20 * GI


@pytest.mark.parametrize(
    "step",
    [LEDGER_WRITE, QUOTA_WRITE, POD_PATCH],
    ids=["book", "charge", "commit"],
)
def test_an_operator_that_dies_after_any_step_leaves_nothing_half_done(cluster, proxy, scene, step):
    node, _ = scene.node("16Gi"), scene.quota("16Gi")
    pod = scene.running_pod("4Gi", cap=True)
    pod.lease.wait_active()
    with proxy.stall_reply(step, by="operator") as stalled:
        resize(pod.lease, "8Gi")
        stalled.wait()
        cluster.stop("operator")
    assert node.grants[0]["amendment"]["sizesMiB"] == [4 * GI]
    cluster.start("operator")
    wait_resizing(pod.lease, "Resized")
    scene.assert_books_right()
    assert (pod.devices, node.booked_mib, "amendment" in node.grants[0]) == ({node.uuid(): 8 * GI}, 8 * GI, False)


def test_a_reservation_and_a_pod_inside_it(scene):
    node = scene.node("16Gi")
    reservation = scene.reservation("4Gi").wait_active()
    inner = scene.running_pod("3Gi", lease=reservation.name)
    wait_resizing(resize(inner.lease.wait_active(), "6Gi"), "ExceedsReservation")
    wait_resizing(resize(reservation, "50%"), "Resized")
    wait_resizing(inner.lease, "Resized")
    wait_resizing(resize(reservation, "2Gi"), "InUse")
    assert node.booked_mib == 6 * GI
    inner.delete()
    wait_resizing(reservation, "Resized")
    assert (node.booked_mib, reservation.status["memory"]) == (2 * GI, "2Gi")


def test_a_ttl_can_be_added_lengthened_removed_and_shortened(scene, tmp_path):
    node, gpulease = scene.node("8Gi"), Cli(scene, tmp_path)
    reservation = scene.reservation("4Gi").wait_active()

    def ttl_in_ledger():
        expires_at = node.grants[0].get("expiresAt")
        return expires_at and round(parse_time(expires_at) - parse_time(reservation.get()["spec"]["renewTime"]))

    for hours in (1, 8):
        assert "now ends at" in gpulease("resize", reservation.name, "--ttl", f"{hours}h")
        eventually_equal(ttl_in_ledger, hours * 3600)
    reservation.patch({"spec": {"ttl": None}})
    eventually_equal(ttl_in_ledger, None)
    reservation.patch({"spec": {"ttl": "1d"}})
    eventually(ttl_in_ledger)
    reservation.patch({"spec": {"ttl": "1s"}})
    reservation.wait_phase("Ended", "Expired")
    with pytest.raises(ApiError, match="is Ended and can no longer be changed"):
        resize(reservation, "2Gi")


def test_a_waiting_reservation_can_change_and_a_waiting_pod_cannot(scene):
    scene.node("8Gi")
    resize(scene.reservation("99Gi").wait_pending("NeverFits"), "4Gi").wait_active()
    with pytest.raises(ApiError, match="create the pod again"):
        resize(scene.pod("99Gi").wait_pending("NeverFits").lease, "4Gi")


@pytest.mark.chart_values("overuse.policy=evict", "overuse.grace=3s", of=("operator",))
def test_a_pod_that_gets_round_its_cap_is_named_and_the_overuse_policy_applies(scene):
    scene.node("16Gi")
    honest, sly = (scene.running_pod("4Gi", cap=True, uses="2Gi") for _ in range(2))
    sly.play(bypasses_cap=True)
    assert (
        "shows 2Gi for it, and the cap has counted 0Mi" in sly.lease.wait_active().wait_event("CapBypassed")["message"]
    )
    sly.lease.wait_phase("Ended", "OverBudget")
    consistently(lambda: not honest.lease.condition("CapBypassed"), 1)


def test_a_gangs_member_that_was_shrunk_grows_back(scene):
    scene.node("16Gi")
    member, _ = (pod.wait_running() for pod in scene.gang(2, "8Gi", uses="1Gi"))
    wait_resizing(resize(member.lease.wait_active(), "4Gi"), "Resized")
    assert list(member.devices.values()) == [4 * GI]
    wait_resizing(resize(member.lease, "8Gi"), "Resized")
    assert list(member.devices.values()) == [8 * GI]
    wait_resizing(resize(member.lease, "9Gi"), "ExceedsReservation")
