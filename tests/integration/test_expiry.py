"""TTLs and renewals. The services run in a time zone far from UTC, with an odd offset."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpulease.kube.api import LEASES, Resource
from gpulease.kube.errors import ApiError
from gpulease.model.times import parse_time
from tests.support.calls import BINDING, LEASE_WRITE
from tests.support.waiting import consistently, eventually, eventually_equal


def deadline(lease):
    return parse_time(lease.status["expiresAt"])


def sleep_until(moment):
    time.sleep(max(moment - time.time(), 0))


@pytest.fixture(params=["pod", "reservation"])
def hold(request, scene):
    """Makes an Active lease of either kind."""
    if request.param == "pod":
        return lambda **options: scene.pod("8Gi", **options).lease.wait_active()
    return lambda **options: scene.reservation("8Gi", **options).wait_active()


def test_a_lease_warns_once_and_then_expires(scene, hold):
    scene.node("8Gi")
    lease = hold(ttl="5s")
    rival = scene.pod("8Gi")
    lease.wait_phase("Ended", "Expired")
    rival.wait_running()
    status = lease.status
    assert deadline(lease) - parse_time(status["grantedAt"]) == pytest.approx(5, abs=0.01)
    assert abs(deadline(lease) - time.time()) < 600
    assert parse_time(status["revokedAt"]) >= deadline(lease)
    lease.wait_event("Expired")
    assert sorted(each["reason"] for each in lease.events() if each["type"] == "Warning") == ["Expired", "Expiring"]


def test_a_late_renewal_is_refused_even_with_the_operator_stopped(cluster, scene, hold):
    scene.node("8Gi")
    lease = hold(ttl="5s")
    cluster.stop("operator")
    rival = scene.pod("8Gi")
    sleep_until(deadline(lease) + 0.05)
    assert lease.phase == "Active"
    with pytest.raises(ApiError, match="expired"):
        lease.renew()
    cluster.start("operator")
    rival.wait_running()
    lease.wait_phase("Ended", "Expired")


def test_a_renewal_that_was_accepted_beats_an_operator_that_has_not_seen_it(proxy, scene, hold):
    node = scene.node("8Gi")
    lease = hold(ttl="10s")
    old = deadline(lease)
    lease.wait(lambda: lease.condition("Expiring"))
    proxy.freeze_watches("gpuleases", by="operator")
    proxy.refuse(lambda call: call.verb == "list" and call.resource == "gpuleases", by="operator", status=500)
    proxy.forget_calls()
    lease.renew()
    sleep_until(old)
    eventually(lambda: deadline(lease) > old)
    assert 409 in [call.status for call in proxy.calls(LEASE_WRITE)]
    assert lease.phase == "Active"
    assert not lease.events("Expired")
    eventually_equal(lambda: parse_time(node.grants[0]["expiresAt"]), deadline(lease))


def test_a_renewal_outlives_the_deletion_of_a_pods_lease(scene):
    node = scene.node("8Gi")
    lease = scene.running_pod("8Gi", ttl="1h").lease.wait_active()
    old = deadline(lease)
    lease.renew()
    eventually(lambda: parse_time(node.grants[0]["expiresAt"]) > old)
    renewed = deadline(lease)
    lease.delete()
    assert deadline(lease.wait_active()) == renewed


def test_an_expired_pod_keeps_its_memory_until_it_has_stopped(scene):
    node = scene.node("8Gi")
    pod = scene.running_pod("8Gi", ttl="3s", stop_delay="1h")
    pod.wait_told_to_stop().lease.wait_phase("Revoking", "Expired")
    consistently(lambda: node.holders == [pod.name])


def test_a_pod_expires_although_its_namespace_allows_it_no_lease(scene):
    scene.node("8Gi")
    hard = {"count/gpuleases.gpulease.io": "0"}
    limit = scene.create(
        Resource("", "v1", "resourcequotas", True), {"metadata": {"name": "x"}, "spec": {"hard": hard}}
    )
    limit.patch({"status": {"hard": hard, "used": hard}}, sub="status")
    scene.pod("8Gi", ttl="2s").wait_gone()
    assert not scene.find(LEASES)


def test_a_pod_that_binds_as_its_reservation_expires_does_not_run_on_uncharged(cluster, proxy, scene):
    node = scene.node("8Gi")
    quota = scene.quota("8Gi")
    pod = scene.unscheduled_pod(lease="brief", stop_delay="1h")
    reservation = scene.reservation("8Gi", name="brief", ttl="4s").wait_active()
    # Settling the attempt would be the other safe outcome. This test is about the late commit.
    proxy.refuse(lambda call: call.verb == "patch", by="operator", status=500)
    with ThreadPoolExecutor(1) as pool, proxy.stall(BINDING) as stall:
        reply = pool.submit(cluster.extenders[0].bind, pod, node)
        stall.wait()
        reservation.wait_phase("Revoking", "Expired")
    assert reply.result() == ""
    pod.wait_told_to_stop()
    consistently(lambda: not pod.exists or quota.used_mib == 8192)
    if pod.exists:
        pod.play(stop_delay="0s")
    reservation.wait_phase("Ended", "Expired")
    eventually_equal(lambda: (node.grants, quota.charges), ([], {}))


def test_nothing_binds_into_an_expired_reservation_while_the_operator_is_down(cluster, scene):
    node = scene.node("8Gi")
    pod = scene.unscheduled_pod(lease="brief")
    reservation = scene.reservation("8Gi", name="brief", ttl="4s").wait_active()
    cluster.stop("operator")
    sleep_until(deadline(reservation))
    assert "reservation is not active" in cluster.extenders[0].bind(pod, node)


@pytest.mark.chart_values("leases.evictionGrace=4s", of="operator")
def test_expiry_honours_a_disruption_budget_for_a_while_and_then_deletes(scene):
    scene.node("8Gi")
    budget = scene.budget({"app": "db"}, protects=0, minAvailable=1)
    pod = scene.running_pod("8Gi", ttl="4s", labels={"app": "db"})
    assert budget.name in pod.lease.wait_event("EvictionBlocked")["message"]
    pod.lease.wait_phase("Ended", "Expired")
    assert parse_time(pod.lease.status["endedAt"]) >= deadline(pod.lease) + 4
