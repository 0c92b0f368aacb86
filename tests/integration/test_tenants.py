"""A tenant with `edit` in one namespace neither stops gpulease nor gets round its limits."""

import time

import pytest

from gpulease.kube.api import LEASES, RESOURCE_QUOTAS
from gpulease.kube.errors import ApiError
from gpulease.model.names import CAPPED_SLOT_RESOURCE, GRANT_REVOKED_AT, SLOT_RESOURCE
from gpulease.model.times import parse_time
from tests.support.waiting import consistently, eventually, eventually_equal

# One restart of the operator serves all the tests that need other values.
STRICT = pytest.mark.chart_values("leases.evictionGrace=6s", "leases.restoreGrace=6s", of=("operator",))
A_YEAR = 365 * 86400


def test_deeply_nested_objects_stop_nothing(cluster, scene):
    node = scene.node("16Gi")
    pod, reservation = scene.running_pod("4Gi"), scene.reservation("4Gi").wait_active()
    budget = scene.budget({"app": "none"}, protects=0, minAvailable=0)
    for handle, depth in ((pod, 1100), (budget, 1100), (reservation, 1000), (pod.lease.wait_active(), 3000)):
        assert handle.nest_managed_fields(depth)["metadata"]["managedFields"][0]["manager"] == "deep"
    scene.running_pod("4Gi").lease.wait_active()

    cluster.restart("operator", "extender-0")
    scene.reservation("4Gi").wait_active()
    waiter = scene.pod("4Gi").wait_pending("WaitingForMemory")
    waiter.nest_managed_fields(1100)  # kube-scheduler sends it to the extender like that
    pod.delete()
    waiter.wait_running()
    assert reservation.name in node.holders


def test_a_reservation_may_use_only_a_class_that_a_pod_could(scene):
    scene.node("8Gi")
    holder, high = scene.running_pod("8Gi"), scene.priority_class(1000)
    scope = {"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": [high]}]}
    spec = {"hard": {"pods": "0"}, "scopeSelector": scope}
    ban = scene.create(RESOURCE_QUOTAS, {"metadata": {"name": "no-high"}, "spec": spec})
    ban.wait(lambda: ban.status)
    banned, critical = (scene.reservation("8Gi", priority=each) for each in (high, "system-node-critical"))
    assert "ResourceQuota no-high" in banned.wait_pending("InvalidRequest").status["message"]
    critical.wait_pending("InvalidRequest")
    consistently(lambda: not holder.told_to_stop, 1)
    ban.delete()
    banned.wait_active()
    assert critical.reason == "InvalidRequest"


@pytest.mark.parametrize("kind", ["containers", "initContainers"])
def test_a_slot_without_a_request_is_refused(scene, kind):
    greedy = {"name": "greedy", "image": "none", "resources": {"limits": {SLOT_RESOURCE: "256"}}}
    with pytest.raises(ApiError, match="asks for no GPU; remove that limit"):
        scene.pod(spec={kind: [greedy]})
    admitted = scene.pod("1Gi", spec={kind: [greedy]}).get()["spec"]
    containers = [*admitted["containers"], *admitted.get("initContainers", ())]
    limits = [limit for container in containers for limit in container["resources"].get("limits", {}).items()]
    assert limits == [(CAPPED_SLOT_RESOURCE, "1")]


def grace_of(pod):
    return pod.get()["metadata"].get("deletionGracePeriodSeconds")


def test_an_eviction_gives_a_pod_its_own_grace(cluster, scene):
    scene.node("8Gi")
    pods = [scene.pod("2Gi", ttl="2s", stop_delay="1h", spec={"terminationGracePeriodSeconds": s}) for s in (45, 3600)]
    eventually_equal(lambda: list(map(grace_of, pods)), [45, cluster.settings.max_termination_grace])


def test_a_pod_that_deletes_itself_slowly_is_not_waited_for(cluster, scene):
    slow_node = scene.node("8Gi")
    slow = scene.running_pod("8Gi", stop_delay="1h", priority=1000)
    slow.delete(grace=A_YEAR)
    scene.node("8Gi")
    victim = scene.running_pod("8Gi")
    assert scene.running_pod("8Gi", priority=1000).node != slow_node.name
    assert victim.told_to_stop and grace_of(slow) == A_YEAR
    scene.pod("8Gi", priority=2000, on=slow_node)
    eventually_equal(lambda: grace_of(slow), cluster.settings.max_termination_grace)


@STRICT
def test_deleting_a_pods_lease_does_not_restart_its_grace(cluster, scene):
    scene.node("8Gi")
    reservation = scene.reservation("8Gi").wait_active()
    pod = scene.running_pod(lease=reservation.name, labels={"app": "db"})
    scene.budget({"app": "db"}, protects=1, minAvailable=1)
    reservation.delete()
    revoked_at = parse_time(eventually(lambda: pod.annotations.get(GRANT_REVOKED_AT)))

    def stopped_though_its_lease_goes():
        scene.api.delete_all(LEASES, scene.namespace)
        return pod.told_to_stop

    eventually(stopped_though_its_lease_goes)
    assert time.time() >= revoked_at + cluster.settings.eviction_grace


@STRICT
def test_a_reservation_that_is_deleted_in_a_blocked_drain_still_ends(scene):
    node = scene.node("8Gi")
    reservation = scene.reservation("8Gi").wait_active()
    pod = scene.running_pod(lease=reservation.name, labels={"app": "db"})
    scene.budget({"app": "db"}, protects=1, minAvailable=1)
    node.drain()
    pod.lease.wait_event("EvictionBlocked")
    reservation.delete()
    node.uncordon()
    pod.lease.wait_phase("Ended", "Released")
    eventually_equal(lambda: node.grants, [])


def test_a_finalizer_keeps_no_deleted_reservation_alive(scene):
    node = scene.node("8Gi")
    active = scene.reservation("8Gi").wait_active()
    pod, waiting = scene.running_pod(lease=active.name), scene.reservation("8Gi").wait_pending("WaitingForMemory")
    for reservation in (waiting, active):
        reservation.patch({"metadata": {"finalizers": ["example.com/keep"]}})
        reservation.delete()
        reservation.wait_phase("Ended", "Released")
        reservation.patch({"metadata": {"finalizers": None}})
    assert pod.told_to_stop and node.grants == []
