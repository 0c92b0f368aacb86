"""User-made leases: their queue, the pods inside them, and their deletion."""

import pytest

from gpulease.kube.api import PRIORITY_CLASSES
from tests.support.calls import LEASE_WRITE
from tests.support.waiting import consistently, eventually_equal


def test_a_reservation_keeps_its_memory_while_pods_come_and_go(scene):
    node = scene.node("8Gi")
    reservation = scene.reservation("8Gi").wait_active()
    rival = scene.pod("8Gi").wait_pending("WaitingForMemory")
    for _ in range(2):
        inner = scene.running_pod(lease=reservation.name)
        assert inner.devices == {node.uuid(): 8192}
        inner.delete()
        inner.lease.wait_phase("Ended")
    assert node.holders == [reservation.name]
    assert not rival.node
    assert [event["reason"] for event in reservation.events()] == ["Granted"]


def test_pods_inside_must_fit_there(scene):
    node = scene.node("80Gi")
    reservation = scene.reservation("8Gi").wait_active()
    first, _ = (scene.running_pod("4Gi", lease=reservation.name) for _ in range(2))
    third = scene.pod("4Gi", lease=reservation.name).wait_pending("WaitingForMemory")
    scene.pod("9Gi", lease=reservation.name).wait_pending("ExceedsReservation")
    scene.pod("1Gi", lease=reservation.name, namespace=scene.new_namespace()).wait_pending("WaitingForReservation")
    first.delete()
    third.wait_running()
    assert node.booked_mib == 8192


def test_a_reservation_that_fills_its_quota_can_run_its_pod(scene):
    scene.node("80Gi")
    quota = scene.quota("8Gi", leases=1)
    pod = scene.pod(lease="later").wait_pending("WaitingForReservation")
    reservation = scene.reservation("8Gi", name="later").wait_active()
    pod.wait_running()
    consistently(lambda: quota.charges == {reservation.status["grantId"]: 8192}, 3)
    scene.reservation("1Gi").wait_pending("WaitingForQuota")


@pytest.mark.parametrize("operator", ["running", "restarted"])
def test_reservations_queue_by_priority_and_then_age(cluster, scene, operator):
    scene.node("8Gi")
    holder = scene.reservation("8Gi", priority=100).wait_active()
    never = {priority: scene.priority_class(priority, "Never") for priority in (1, 5)}
    older, newer, higher = (
        scene.reservation("8Gi", priority=never[each]).wait_pending("WaitingForMemory") for each in (1, 1, 5)
    )
    for next_up in (higher, older, newer):
        if operator == "restarted":
            cluster.stop("operator")
        holder.delete()
        cluster.start("operator")
        holder = next_up.wait_active()


def test_a_pod_of_higher_priority_goes_before_a_reservation(scene):
    scene.node("8Gi")
    holder = scene.reservation("8Gi", priority=100).wait_active()
    reservation = scene.reservation("8Gi").wait_pending("WaitingForMemory")
    pod = scene.pod("8Gi", priority=scene.priority_class(5, "Never")).wait_pending("WaitingForMemory")
    holder.delete()
    pod.wait_running().delete()
    reservation.wait_active()


def test_a_reservation_is_not_kept_waiting_by_a_pod_that_cannot_use_its_node(scene):
    node, other = scene.node("8Gi"), scene.node("8Gi")
    holder, _ = (scene.reservation("8Gi", priority=100, on=each).wait_active() for each in (node, other))
    reservation = scene.reservation("8Gi").wait_pending("WaitingForMemory")
    scene.pod("8Gi", priority=5, on=other).wait_pending("WaitingForMemory")
    holder.delete()
    reservation.wait_active()


def test_a_reservation_honours_its_selector_and_tolerations(scene):
    scene.node("8Gi")
    tainted = scene.node("16Gi", taints=[{"key": "team", "value": "a", "effect": "NoSchedule"}])
    scene.reservation("4Gi", on=tainted).wait_pending("Unschedulable")
    tolerant = scene.reservation("4Gi", on=tainted, tolerations=[{"key": "team", "value": "a"}])
    assert tolerant.wait_active().node == tainted.name
    elsewhere = scene.reservation("4Gi", nodeSelector={"pool": "new"}).wait_pending("Unschedulable")
    tainted.patch({"metadata": {"labels": {"pool": "new"}}, "spec": {"taints": []}})
    elsewhere.wait_active()


def test_a_reservation_waits_for_its_priority_class(scene):
    scene.node("8Gi")
    reservation = scene.reservation("4Gi", priority=scene.id).wait_pending("InvalidRequest")
    scene.create(PRIORITY_CLASSES, {"metadata": {"name": scene.id, "labels": scene.selector}, "value": 7})
    assert reservation.wait_active().status["priority"] == 7


def test_a_deleted_reservation_is_emptied_before_its_memory_comes_back(scene):
    node = scene.node("8Gi")
    reservation = scene.reservation("8Gi").wait_active()
    inner = scene.running_pod("2Gi", lease=reservation.name, stop_delay="1h")
    rival = scene.pod("4Gi").wait_pending("WaitingForMemory")
    reservation.delete()
    inner.wait_told_to_stop().lease.wait_phase("Revoking", "Released")
    consistently(lambda: node.booked_mib == 8192 and not rival.node)
    inner.play(stop_delay="0s")
    rival.wait_running()
    scene.assert_books_right()


def test_a_reservation_made_again_while_the_operator_is_down_is_another_one(cluster, scene):
    node = scene.node("16Gi")
    first = scene.reservation("8Gi", name="twice").wait_active()
    cluster.stop("operator")
    first.delete()
    second = scene.reservation("4Gi", name="twice")
    cluster.start("operator")
    second.wait_active()
    eventually_equal(lambda: [grant["holder"]["uid"] for grant in node.grants], [second.uid])


def test_a_stalled_grant_of_a_reservation_is_fenced_off(cluster, proxy, scene):
    node = scene.node("16Gi")
    quota = scene.quota("16Gi")
    stall = proxy.stall(LEASE_WRITE, by="operator", times=1)
    reservation = scene.reservation("8Gi")
    stall.wait()
    (first,) = node.grants
    cluster.restart("operator")
    reservation.wait_active()
    assert stall.lift() == [409]
    assert reservation.status["grantId"] != first["id"]
    scene.assert_books_right()
    assert quota.used_mib == node.booked_mib == 8192


def test_two_operators_grant_each_reservation_once(cluster, scene):
    cluster.start("operator-1")
    node = scene.node("40Gi")
    reservations = [scene.reservation("8Gi") for _ in range(8)]
    eventually_equal(lambda: sorted(str(each.phase) for each in reservations), ["Active"] * 5 + ["Pending"] * 3)
    scene.assert_books_right()
    assert node.booked_mib == 40 * 1024
