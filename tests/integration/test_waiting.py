"""Waiters: why they wait, who goes first, and that they start without kube-scheduler's five-minute retry."""

import time

import pytest

from gpulease.model.names import GRANT_WAKE
from tests.support.calls import matching
from tests.support.cluster import EXTENDERS
from tests.support.waiting import consistently, eventually


def test_a_waiter_starts_when_room_is_freed_long_after_the_pod_went(scene):
    node = scene.node("8Gi")
    holder = scene.running_pod("8Gi", stop_delay="1h")
    holder.delete(grace=0)
    waiter = scene.pod("8Gi").wait_pending("WaitingForMemory")
    node.play(kill_leftovers=True)
    waiter.wait_running()


def test_a_waiter_starts_when_a_reservation_is_released(scene):
    scene.node("8Gi")
    reservation = scene.reservation("8Gi").wait_active()
    waiter = scene.pod("8Gi").wait_pending("WaitingForMemory")
    reservation.delete()
    assert GRANT_WAKE in waiter.wait_running().annotations


@pytest.mark.parametrize("relief", ["raised", "deleted"])
def test_a_waiter_starts_when_its_quota_gives_way(scene, relief):
    scene.node("80Gi")
    quota = scene.quota("8Gi")
    scene.running_pod("8Gi")
    waiter = scene.pod("8Gi").wait_pending("WaitingForQuota")
    quota.set(memory="16Gi") if relief == "raised" else quota.delete()
    waiter.wait_running()


def test_a_waiter_starts_when_a_node_publishes_its_cards(scene):
    scene.node("8Gi")
    waiter = scene.pod("16Gi").wait_pending("NeverFits")
    joining = scene.node("16Gi", fault="probe-failed")
    waiter.wait_unschedulable("published no GPUs")
    joining.play(fault=None)
    assert waiter.wait_running().node == joining.name


def test_a_waiter_starts_when_a_node_joins(scene):
    waiter = scene.pod("16Gi").wait_unschedulable()
    joining = scene.node("16Gi")
    assert waiter.wait_running().node == joining.name


def test_waiters_go_by_priority_and_then_age(scene):
    scene.node("8Gi")
    holder = scene.reservation("8Gi", priority=100).wait_active()
    never = {priority: scene.priority_class(priority, "Never") for priority in (1, 5)}
    older, newer, higher = (scene.pod("8Gi", priority=never[p]).wait_pending("WaitingForMemory") for p in (1, 1, 5))
    for next_up in (higher, older, newer):
        holder.delete()
        holder = next_up.wait_running()


def test_only_the_waiters_that_fit_are_woken(scene):
    scene.node("8Gi")
    reservation = scene.reservation("8Gi").wait_active()
    waiters = [scene.pod("4Gi").wait_pending("WaitingForMemory") for _ in range(4)]
    reservation.delete()
    for waiter in waiters[:2]:
        waiter.wait_running()
    consistently(lambda: not any(GRANT_WAKE in waiter.annotations for waiter in waiters[2:]))


def test_a_restarted_extender_loses_no_waiter(cluster, scene):
    scene.node("8Gi")
    reservation = scene.reservation("8Gi").wait_active()
    waiter = scene.pod("8Gi").wait_pending("WaitingForMemory")
    cluster.stop(*EXTENDERS)
    reservation.delete()
    cluster.start("extender-0")
    waiter.wait_running()


def test_a_waiting_pod_causes_no_steady_traffic(cluster, proxy, scene):
    scene.node("8Gi")
    scene.quota("80Gi")
    holder = scene.running_pod("8Gi")
    scene.pod("8Gi").wait_pending("WaitingForMemory")
    scene.reservation("8Gi").wait_pending("WaitingForMemory")
    eventually(lambda: holder.lease.status.get("usedMiB"))

    def filters():
        return cluster.metric("extender-0", "gpulease_verb_duration_seconds_count", verb="filter")

    def is_quiet():
        # The sweeps' lists go on whether or not anybody waits, and so does kube-scheduler's own Lease.
        proxy.forget_calls()
        before = filters()
        time.sleep(5)
        calls = [call for call in proxy.calls(matching("get create update patch delete")) if call.resource != "leases"]
        assert (calls, filters()) == ([], before)
        return True

    eventually(is_quiet, timeout=20)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"memory": "8Gi"}, "WaitingForMemory"),
        ({"memory": "1Gi", "compute": 50}, "WaitingForCompute"),
        ({"memory": "17Gi"}, "NeverFits"),
        ({"memory": "1Gi", "gpus": 2}, "NeverFits"),
        ({"memory": "1Gi", "models": "A10"}, "NoMatchingGPU"),
        ({"lease": "missing"}, "WaitingForReservation"),
        ({"memory": "1Gi", "cpu": 100_000}, "Unschedulable"),
    ],
)
def test_a_lease_says_why_it_waits(scene, options, reason):
    scene.node("16Gi")
    scene.running_pod("12Gi", compute=60)
    lease = scene.pod(**options).wait_pending(reason).lease
    assert ("Insufficient cpu" in lease.status["message"]) == (reason == "Unschedulable")


def test_the_reason_follows_the_cluster(scene):
    node = scene.node("8Gi")
    scene.running_pod("8Gi")
    quota = scene.quota("4Gi")
    waiter = scene.pod("8Gi").wait_pending("ExceedsQuota")
    quota.set(memory="8Gi")
    waiter.wait_pending("WaitingForQuota")
    quota.set(memory="16Gi")
    waiter.wait_pending("WaitingForMemory")
    node.cordon()
    waiter.wait_pending("GPUsUnavailable")


@pytest.mark.parametrize("limit", [{"memory": 0}, {"leases": 0}])
def test_a_quota_of_zero_allows_nothing(scene, limit):
    scene.node("8Gi")
    scene.quota(**limit)
    scene.pod("1Gi").wait_pending("ExceedsQuota")


def test_a_new_quota_admits_nothing_until_it_has_counted_the_older_grants(cluster, scene):
    scene.node("80Gi")
    older = scene.running_pod("8Gi")
    cluster.stop("operator")
    quota = scene.quota("12Gi", wait=False)
    too_large, small = (scene.pod(memory).wait_unschedulable("GPUQuota") for memory in ("8Gi", "4Gi"))
    cluster.start("operator")
    small.wait_running()
    too_large.wait_pending("WaitingForQuota")
    assert quota.charges == {older.grant_id: 8192, small.grant_id: 4096}


@pytest.mark.chart_values("queue.maxWaiters=2", of="extender-0")
def test_beyond_the_limit_on_waiters_the_lowest_priority_is_told_so(scene):
    scene.node("8Gi")
    scene.running_pod("8Gi", priority=100)
    waiters = [scene.pod("8Gi").wait_pending("WaitingForMemory") for _ in range(2)]
    scene.pod("8Gi").wait_pending("TooManyWaiters")
    scene.pod("8Gi", priority=5).wait_pending("WaitingForMemory")
    waiters[1].wait_pending("TooManyWaiters")
