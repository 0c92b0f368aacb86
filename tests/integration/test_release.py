"""When a pod's memory comes back, what its lease says, and what a node does about a ledger that is wrong."""

import pytest

from gpulease.kube.api import LEASES, PODS
from tests.support.calls import matching
from tests.support.cluster import EXTENDERS
from tests.support.waiting import consistently, eventually, eventually_equal


@pytest.mark.parametrize(("exit_code", "reason"), [(0, "PodSucceeded"), (1, "PodFailed")])
def test_a_finished_pod_gives_its_memory_back(scene, exit_code, reason):
    node = scene.node("8Gi")
    quota = scene.quota("8Gi")
    pod = scene.running_pod("8Gi", exit_code=exit_code)
    waiter = scene.pod("8Gi").wait_unschedulable("gpulease")
    pod.play(run_for="0s")
    waiter.wait_running()
    pod.lease.wait_phase("Ended", reason)
    assert node.holders == [waiter.name]
    assert quota.charges == {waiter.grant_id: 8192}


def test_a_terminating_pod_keeps_its_memory(scene):
    node = scene.node("8Gi")
    pod = scene.running_pod("8Gi", stop_delay="1h", spec={"terminationGracePeriodSeconds": 3600})
    pod.delete()
    waiter = scene.pod("8Gi").wait_pending("WaitingForMemory")
    pod.lease.wait_phase("Revoking", "PodDeleted")
    consistently(lambda: node.holders == [pod.name], 3)
    pod.play(stop_delay="0s")
    waiter.wait_running()
    pod.lease.wait_phase("Ended", "PodDeleted")


def test_a_force_deleted_pod_keeps_its_memory_and_its_charge_until_its_processes_are_gone(scene):
    node = scene.node("8Gi", "8Gi")
    quota = scene.quota("8Gi")
    pod = scene.running_pod("8Gi", stop_delay="1h")
    pod.delete(grace=0)
    waiter = scene.pod("8Gi").wait_pending("WaitingForQuota")
    consistently(lambda: node.holders == [pod.name] and quota.used_mib == 8192, 3)
    node.play(kill_leftovers=True)
    waiter.wait_running()


def test_a_crash_looping_pod_keeps_its_memory(scene):
    node = scene.node("8Gi")
    pod = scene.pod("8Gi", run_for="1s", exit_code=1, spec={"restartPolicy": "Always"}).wait_bound()
    waiter = scene.pod("8Gi")
    pod.wait(lambda: any(each["restartCount"] >= 2 for each in pod.status.get("containerStatuses", ())))
    assert [grant["id"] for grant in node.grants] == [pod.grant_id]
    assert not waiter.node


def test_a_pod_that_is_slow_to_start_keeps_its_grant(cluster, scene):
    node = scene.node("8Gi", "8Gi")
    pulling = scene.pod("8Gi", start_delay="1h").wait_bound()
    loading = scene.running_pod("8Gi", ready_after="1h")
    for booked in (pulling, loading):
        booked.lease.wait_active()
    an_hour_ago = [grant | {"grantedAt": "2020-01-01T00:00:00Z"} for grant in node.grants]
    node.ledger.patch({"status": {"grants": an_hour_ago}}, sub="status")
    cluster.restart("operator", "nodes")
    consistently(lambda: node.holders == [pulling.name, loading.name], cluster.settings.settle_after + 2)
    assert not pulling.told_to_stop
    assert not loading.told_to_stop


def test_a_pod_made_again_while_everything_is_down_gets_a_new_grant(cluster, scene):
    node = scene.node("8Gi")
    quota = scene.quota("8Gi")
    first = scene.running_pod("8Gi", name="twice")
    first_id = first.grant_id
    first.lease.wait_active()
    cluster.stop(*EXTENDERS, "operator", "nodes")
    first.delete(grace=0)
    second = scene.pod("8Gi", name="twice")
    cluster.start(*EXTENDERS, "operator", "nodes")
    second.wait_running().lease.wait_active()
    first.lease.wait_phase("Ended", "PodDeleted")
    assert second.grant_id != first_id
    assert [(grant["id"], grant["holder"]["uid"]) for grant in node.grants] == [(second.grant_id, second.uid)]
    assert quota.charges == {second.grant_id: 8192}


def test_a_lease_tells_who_holds_what_and_comes_back_if_deleted(scene):
    node = scene.node("16Gi", "16Gi")
    pod = scene.running_pod("6Gi", gpus=2)
    lease = pod.lease.wait_active()
    assert lease.get()["spec"] == {"memory": "6Gi", "gpus": 2, "podRef": {"name": pod.name, "uid": pod.uid}}
    assert (lease.node, lease.status["gpus"], lease.status["memory"]) == (node.name, 2, "6Gi")
    assert {each["uuid"]: each["memoryMiB"] for each in lease.status["devices"]} == pod.devices
    lease.delete()
    lease.wait_active()
    assert not pod.told_to_stop
    assert len(scene.find(LEASES)) == 1


def test_a_pod_that_goes_before_it_has_a_lease_still_gets_one(proxy, scene):
    scene.node("8Gi")
    with proxy.refuse(matching("create", "gpuleases"), status=500) as refusal:
        pod = scene.running_pod("8Gi")
        refusal.wait()
        pod.delete()
        pod.wait_gone()
    pod.lease.wait_phase("Ended", "PodDeleted")


def test_a_deleted_ledger_is_rebuilt_with_its_holders(scene):
    node = scene.node("16Gi")
    quota = scene.quota("16Gi")
    reservation = scene.reservation("8Gi").wait_active()
    pods = scene.running_pod("8Gi"), scene.running_pod("4Gi", lease=reservation.name)
    waiter = scene.pod("4Gi", namespace=scene.new_namespace()).wait_pending("WaitingForMemory")
    before, old_uid = {grant["id"] for grant in node.grants}, node.ledger.get()["metadata"]["uid"]
    node.ledger.delete()
    eventually(lambda: node.cards)
    rebuilt = [each for each in scene.ledger_history if each["metadata"]["uid"] != old_uid and each.get("status")]
    assert all({grant["id"] for grant in each["status"]["grants"]} == before for each in rebuilt)
    consistently(lambda: quota.used_mib == 16384 and reservation.phase == "Active" and not waiter.node, 3)
    assert not any(pod.told_to_stop for pod in pods)
    scene.assert_books_right()


def test_a_pod_bound_past_the_extender_never_starts_and_is_evicted(scene):
    node = scene.node("8Gi")
    pod = scene.unscheduled_pod("4Gi")
    binding = {"metadata": {"namespace": pod.namespace, "name": pod.name}, "target": {"name": node.name}}
    scene.api.create(PODS, binding, sub="binding")
    pod.lease.wait_phase("Ended", "GrantLost")
    assert "bound without a grant" in pod.lease.status["message"]
    eventually(lambda: not node.ledger.status.get("refusals"))


def test_a_failed_probe_frees_nothing_and_stops_nobody(scene):
    node = scene.node("8Gi")
    stays, leaves = scene.running_pod("4Gi"), scene.running_pod("4Gi")
    node.play(fault="probe-failed")
    eventually(lambda: "probe" in node.ledger.status.get("closed", ""))
    leaves.delete()
    leaves.wait_gone()
    consistently(lambda: len(node.grants) == 2 and not stays.told_to_stop)
    node.play(fault=None)
    eventually_equal(lambda: node.holders, [stays.name])


@pytest.mark.chart_values("leases.retention=2s", "leases.ledgerRetention=2s", of="operator")
def test_an_ended_lease_and_the_ledger_of_a_deleted_node_go_in_time(scene):
    node = scene.node("8Gi")
    pod = scene.running_pod("4Gi")
    reservation = scene.reservation("4Gi", ttl="1s")
    pod.lease.wait_active()
    pod.play(run_for="0s")
    reservation.wait_phase("Ended", "Expired")
    pod.lease.wait_gone()
    node.delete()
    node.ledger.wait_gone()
    consistently(lambda: reservation.exists and not pod.lease.exists, 3)
