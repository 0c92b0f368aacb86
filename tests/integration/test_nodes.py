"""Cordon and drain, lost nodes and failed cards."""

import pytest

from gpulease.kube.api import NODES, PODS
from tests.support.calls import LEDGER_WRITE
from tests.support.waiting import consistently, eventually, eventually_equal


def test_a_cordon_stops_new_grants_and_nothing_else(scene):
    node = scene.node("16Gi", "16Gi")
    holder = scene.running_pod("4Gi", uuids=node.uuid(0))
    node.cordon(0)
    assert scene.running_pod("4Gi").devices == {node.uuid(1): 4096}
    node.cordon()
    waiter = scene.pod("4Gi").wait_pending("GPUsUnavailable")
    node.uncordon()
    waiter.wait_running()
    assert not holder.told_to_stop


def test_a_drain_of_one_card_moves_its_holders(scene):
    node = scene.node("16Gi", "16Gi")
    scene.deployment(1, "4Gi")
    (moved,) = eventually(lambda: scene.find(PODS))
    assert moved.wait_running().devices == {node.uuid(0): 4096}
    reservation = scene.reservation("4Gi", uuids=[node.uuid(0)]).wait_active()
    inner = scene.running_pod(lease=reservation.name)
    stays = scene.running_pod("4Gi", uuids=node.uuid(1))
    node.drain(0)
    for lease in (moved.lease, inner.lease):
        lease.wait_phase("Ended", "Drained")
    reservation.wait_pending("GPUsUnavailable")
    eventually_equal(lambda: [grant["devices"][0]["uuid"] for grant in node.grants], [node.uuid(1)] * 2)
    assert not stays.told_to_stop


@pytest.mark.parametrize("how", ["gpulease", "kubectl"])
def test_a_reservation_moves_off_a_drained_node_and_its_deployment_follows(cluster, scene, how):
    first = scene.node("8Gi")
    reservation = scene.reservation("8Gi").wait_active()
    scene.deployment(1, lease=reservation.name)
    (pod,) = eventually(lambda: scene.find(PODS))
    pod.wait_running()
    second = scene.node("8Gi")
    if how == "gpulease":
        first.drain()
    else:
        assert cluster.kubectl("cordon", first.name).returncode == 0
        consistently(lambda: reservation.phase == "Active" and not pod.told_to_stop, 1)
        assert cluster.kubectl("drain", first.name).returncode == 0
    eventually_equal(lambda: [(each.node, each.phase) for each in scene.find(PODS)], [(second.name, "Running")])
    assert (reservation.node, first.grants) == (second.name, [])


@pytest.mark.parametrize("inside", [False, True], ids=["pod", "reservation"])
def test_a_blocked_drain_says_what_blocks_it_and_can_be_cancelled(scene, inside):
    node = scene.node("8Gi")
    reservation = scene.reservation("8Gi").wait_active() if inside else None
    pod = scene.running_pod("4Gi", labels={"app": "db"}, **({"lease": reservation.name} if inside else {}))
    leases = [pod.lease, *filter(None, [reservation])]
    budget = scene.budget({"app": "db"}, protects=1, minAvailable=1)
    node.drain()
    for lease in leases:
        assert budget.name in lease.wait_event("EvictionBlocked")["message"]
        assert (lease.phase, lease.reason) == ("Revoking", "Drained")
    consistently(lambda: not pod.told_to_stop, 3)
    assert sorted(event["reason"] for event in pod.lease.events()) == ["Drained", "EvictionBlocked"]
    node.uncordon()
    for lease in leases:
        assert lease.wait_active().condition("EvictionBlocked")["status"] == "False"
    budget.delete()
    scene.running_pod("4Gi", **({"lease": reservation.name} if inside else {}))
    consistently(lambda: not pod.told_to_stop, 3)


def test_a_late_close_does_not_take_the_grant_of_a_reprieved_reservation(cluster, proxy, scene):
    node = scene.node("8Gi")
    reservation = scene.reservation("8Gi").wait_active()
    grant_id = reservation.status["grantId"]
    with proxy.stall(LEDGER_WRITE, by="operator", times=1) as late_close:
        node.drain()
        late_close.wait()
        node.uncordon()
        cluster.start("operator-1")
        reservation.wait_event("Reprieved")
    consistently(lambda: [grant["id"] for grant in node.grants] == [grant_id] and reservation.phase == "Active")


def test_a_drain_deletes_at_its_deadline(scene):
    node = scene.node("8Gi")
    pod = scene.running_pod("4Gi", labels={"app": "db"})
    scene.budget({"app": "db"}, protects=1, minAvailable=1)
    node.drain(deadline_in=3600)
    assert "will be deleted at" in pod.lease.wait_event("EvictionBlocked")["message"]
    node.drain(deadline_in=1)
    pod.lease.wait_phase("Ended", "Drained")


@pytest.mark.parametrize("fate", ["offline", "deleted"])
def test_a_lost_node_gives_back_quota_and_keeps_its_books(scene, fate):
    node = scene.node("16Gi")
    quota = scene.quota("16Gi")
    pod = scene.running_pod("8Gi", stop_delay="1h", spec={"terminationGracePeriodSeconds": 3600})
    reservation = scene.reservation("8Gi").wait_active()
    inner = scene.running_pod(lease=reservation.name, stop_delay="1h", spec={"terminationGracePeriodSeconds": 3600})
    body = node.get()
    node.play(fault="offline")
    if fate == "deleted":
        node.wait(lambda: node.condition("Ready")["status"] != "True")
        node.delete()
    for each in (pod, inner):
        each.wait_told_to_stop().lease.wait_phase("Revoking", "NodeLost")
    reservation.wait_phase("Pending")
    eventually_equal(lambda: quota.used_mib, 0)
    assert node.booked_mib == 16384

    if fate == "deleted":
        metadata = {key: body["metadata"][key] for key in ("name", "labels", "annotations")}
        node = scene.create(NODES, {"metadata": metadata, "status": body["status"]})
    else:
        node.play(fault=None)
    newcomer = scene.pod("8Gi").wait_pending("WaitingForMemory")
    reservation.wait_pending("WaitingForMemory")
    for each in (pod, inner):
        each.delete(grace=0)
    consistently(lambda: not newcomer.node and quota.used_mib == 0)
    node.play(kill_leftovers=True)
    newcomer.wait_running()
    reservation.wait_active()
    scene.assert_books_right()


def test_the_reservation_of_a_lost_node_moves_to_another(scene):
    lost = scene.node("8Gi")
    scene.quota("8Gi")
    reservation = scene.reservation("8Gi").wait_active()
    scene.deployment(1, lease=reservation.name)
    eventually(lambda: len(lost.grants) == 2)
    spare = scene.node("8Gi")
    lost.play(fault="offline")
    eventually(lambda: len(spare.grants) == 2)
    assert reservation.node == spare.name
    reservation.wait_event("NodeLost")


def test_a_failed_card_loses_its_holders_and_the_others_keep_theirs(scene):
    node = scene.node("8Gi", "16Gi")
    victim = scene.running_pod("4Gi")
    reservation = scene.reservation("4Gi").wait_active()
    neighbour = scene.running_pod("8Gi")
    node.play(failed_cards=[0])
    victim.lease.wait_phase("Ended", "GPUFailed")
    reservation.wait(lambda: [each["uuid"] for each in reservation.status.get("devices", ())] == [node.uuid(1)])
    assert not neighbour.told_to_stop
    waiter = scene.pod("8Gi").wait_pending("WaitingForMemory")
    node.play(failed_cards=None)
    waiter.wait_running()


@pytest.mark.chart_values("leases.nodeLostAfter=1h", of="operator")
def test_a_node_that_is_briefly_away_loses_nobody_unless_it_is_drained(scene):
    node = scene.node("8Gi", "8Gi")
    quota = scene.quota("16Gi")
    drained, stays = (scene.running_pod("8Gi", uuids=node.uuid(index)) for index in (0, 1))
    node.play(fault="offline")
    node.wait(lambda: node.condition("Ready")["status"] != "True")
    node.drain(0)
    drained.wait_told_to_stop().lease.wait_phase("Revoking", "Drained")
    eventually_equal(lambda: quota.charges, {stays.grant_id: 8192})
    assert node.holders == [drained.name, stays.name]
    node.play(fault=None)
    drained.lease.wait_phase("Ended", "Drained")
    assert not stays.told_to_stop
