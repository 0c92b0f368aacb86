"""Objects that come back from a backup, with new UIDs and no status."""

import pytest

from gpulease.kube.api import LEASES
from gpulease.model.names import NO_BACKUP_LABEL
from tests.integration.test_tenants import STRICT
from tests.support.waiting import consistently, eventually, eventually_equal


def backup_of(handle):
    body = handle.get()
    kept = {
        key: value for key, value in body["metadata"].items() if key in ("namespace", "name", "labels", "annotations")
    }
    return {key: body[key] for key in ("apiVersion", "kind", "spec")} | {"metadata": kept}


def is_left_out(handle):
    return handle.get()["metadata"].get("labels", {}).get(NO_BACKUP_LABEL) == "true"


def test_what_is_derived_is_left_out_of_backups(cluster, scene):
    node = scene.node("8Gi")
    lease, reservation = scene.running_pod("4Gi").lease.wait_active(), scene.reservation("4Gi").wait_active()
    assert list(map(is_left_out, (node.ledger, lease, reservation))) == [True, True, False]
    lease.patch({"metadata": {"labels": {NO_BACKUP_LABEL: None}}})
    eventually(lambda: is_left_out(lease))


def test_an_ended_reservation_stays_ended(scene):
    scene.node("8Gi")
    ended = scene.reservation("8Gi", ttl="1s", priority=1000).wait_phase("Ended", "Expired")
    ended.wait(lambda: is_left_out(ended))
    pod, backup = scene.running_pod("8Gi"), backup_of(ended)
    ended.delete()
    scene.create(LEASES, backup).wait_phase("Ended", "Expired")
    assert not pod.told_to_stop


@pytest.mark.parametrize("order", ["the ledger survives", "the ledger is back first", "the reservation is back first"])
def test_pods_run_on_inside_a_restored_reservation(cluster, scene, order):
    node, quota = scene.node("16Gi", "8Gi"), scene.quota("8Gi")
    reservation = scene.reservation("8Gi", policy="spread").wait_active()
    pods, backup = [scene.running_pod("3Gi", lease=reservation.name) for _ in range(2)], backup_of(reservation)
    scene.node("80Gi")  # where a new reservation would rather go

    cluster.stop("operator")
    scene.api.delete_all(LEASES, scene.namespace)
    if order == "the reservation is back first":
        node.play(fault="no-plugin")
    if order != "the ledger survives":
        node.ledger.delete()
    if order == "the ledger is back first":
        eventually_equal(lambda: len(node.grants), 3)
        cluster.start("operator")
        pods[0].lease.wait_active()
    restored = scene.create(LEASES, backup)
    cluster.start("operator")
    if order == "the reservation is back first":
        consistently(lambda: restored.phase != "Active", 1)
        node.play(fault=None)

    assert restored.wait_active().node == node.name
    assert scene.running_pod("2Gi", lease=restored.name).devices == {node.uuid(0): 2048}
    scene.pod("1Gi", lease=restored.name).wait_pending("WaitingForMemory")
    scene.assert_books_right()
    assert quota.used_mib == 8192 and not any(pod.told_to_stop for pod in pods)


@STRICT
def test_pods_whose_reservation_does_not_come_back_are_evicted_in_the_end(cluster, scene):
    node = scene.node("8Gi")
    reservation = scene.reservation("8Gi").wait_active()
    pod = scene.running_pod("4Gi", lease=reservation.name)
    cluster.stop("operator")
    reservation.delete()
    node.ledger.delete()
    cluster.start("operator")
    assert "was lost" in pod.lease.wait_phase("Ended", "GrantLost").status["message"]
    eventually_equal(lambda: node.grants, [])
