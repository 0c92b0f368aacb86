"""Objects as a later build would write them, on the real API server: unknown fields stay, and the rest is set aside."""

import pytest

from gpulease.kube.api import LEASES, LEDGERS, QUOTAS
from gpulease.kube.errors import ApiError, Conflict
from tests.support.calls import WRITE
from tests.support.cli import Cli
from tests.support.waiting import consistently, eventually, eventually_equal
from tests.upgrade.recordings import recorded, with_unknown_fields

LATER = {"status": {"requires": ["later"]}}
UPGRADED = {"status": {"requires": None}}


def wait_set_aside(cluster, resource, count, *parts):
    for part in parts:
        eventually_equal(lambda part=part: cluster.metric(part, "gpulease_set_aside_objects", resource=resource), count)
        assert not count or f"set aside: {resource} " in cluster.log(part)


def add_unknown_fields(handle):
    def write():
        body = handle.get()
        try:
            return handle.api.replace(handle.resource, body | {"status": with_unknown_fields(body["status"])}, "status")
        except Conflict:
            return None

    return eventually(write)["status"]


def test_unknown_fields_outlast_every_writer(scene):
    node, quota = scene.node("16Gi"), scene.quota("16Gi")
    pod = scene.running_pod("4Gi", ttl="1h", uses="1Gi")
    lease = pod.lease.wait_active()
    ledger_was, quota_was, lease_was = map(add_unknown_fields, (node.ledger, quota, lease))

    scene.running_pod("4Gi")  # the extender writes the ledger and the quota
    pod.play(uses="3Gi")  # the plugin writes the ledger
    lease.renew()  # the operator writes the lease and the ledger
    eventually(lambda: node.grants[0]["expiresAt"] > ledger_was["grants"][0]["expiresAt"])
    eventually_equal(lambda: lease.status["devices"][0].get("usedMiB"), 3072)

    def unknown_of_ledger(status):
        grant = status["grants"][0]
        return [each["later"] for each in (status, status["gpus"][0], grant, grant["holder"], grant["devices"][0])]

    def unknown_of_lease(status):
        return [each["later"] for each in (status, status["devices"][0], status["conditions"][0])]

    assert unknown_of_ledger(node.ledger.status) == unknown_of_ledger(ledger_was)
    pod.delete()
    assert unknown_of_lease(lease.wait_phase("Ended").status) == unknown_of_lease(lease_was)
    eventually_equal(lambda: quota.used_mib, 4096)
    assert quota.status["later"] == quota_was["later"]


def test_nothing_is_granted_or_freed_on_a_ledger_that_is_set_aside(cluster, proxy, scene, tmp_path):
    odd, plain, quota = scene.node("16Gi"), scene.node("4Gi"), scene.quota("32Gi")
    leaves, stays = scene.running_pod("4Gi", on=odd), scene.running_pod("4Gi", on=odd)
    reservation = scene.reservation("4Gi", on=odd).wait_active()
    leaves.lease.wait_active()
    odd.ledger.patch(LATER, sub="status")
    wait_set_aside(cluster, "gpuledgers", 1, "extender-0", "operator", "nodes")
    grants, charges = odd.grants, quota.charges

    leaves.delete()
    reservation.delete()
    waiter, new_quota = scene.pod("4Gi", on=odd).wait_unschedulable(), scene.quota("32Gi", wait=False)
    scene.running_pod("4Gi", namespace=scene.new_namespace()).lease.wait_active()
    assert len(plain.grants) == 1
    leaves.wait_gone()
    proxy.forget_calls()
    consistently(lambda: (odd.grants, quota.charges, leaves.lease.phase) == (grants, charges, "Active"), 3)
    assert not [call for call in proxy.calls(WRITE) if call.name == odd.name]
    assert not (waiter.node or stays.told_to_stop or new_quota.status)
    command = Cli(scene, tmp_path)
    assert f"{odd.name} requires the feature 'later'" in command.invoke("top").stderr
    assert "requires the feature 'later'" in command.error("cordon", odd.name)

    odd.ledger.patch(UPGRADED, sub="status")
    wait_set_aside(cluster, "gpuledgers", 0, "extender-0", "operator", "nodes")
    waiter.wait_running()
    leaves.lease.wait_phase("Ended", "PodDeleted")
    scene.assert_books_right()


def test_a_quota_that_is_set_aside_closes_its_namespace_only(cluster, scene):
    scene.node("16Gi")
    quota = scene.quota("16Gi")
    quota.patch(LATER, sub="status")
    wait_set_aside(cluster, "gpuquotas", 1, "extender-0", "operator")
    waiter = scene.pod("4Gi").wait_pending("WaitingForQuota")
    scene.running_pod("4Gi", namespace=scene.new_namespace())
    assert (waiter.node, quota.charges) == (None, {})
    quota.delete()
    waiter.wait_running()


def test_a_lease_that_is_set_aside_keeps_its_grant_and_its_pod(cluster, scene):
    node = scene.node("8Gi")
    pod = scene.running_pod("4Gi", ttl="1h")
    leases = pod.lease.wait_active(), scene.reservation("4Gi").wait_active()
    for lease in leases:
        lease.patch({"status": {"reason": "Later"}}, sub="status")
    wait_set_aside(cluster, "gpuleases", 2, "operator")
    with pytest.raises(ApiError, match="Invalid enum value 'Later'"):
        pod.lease.renew()

    node.drain()
    other = scene.node("8Gi")
    scene.reservation("4Gi", on=other).wait_active()
    consistently(lambda: len(node.grants) == 2 and not pod.told_to_stop, 1)
    assert [each.reason for each in leases] == ["Later", "Later"]

    for lease in leases:
        lease.patch({"status": {"reason": "Granted"}}, sub="status")
    pod.lease.wait_phase("Ended", "Drained")
    eventually_equal(lambda: node.grants, [])


def test_the_crds_take_all_that_a_release_stored_as_it_is(cluster, scene):
    """In a dry run on an object of the test's own, so that the operator sees none of it."""
    own = {LEDGERS: scene.node("8Gi").ledger, LEASES: scene.reservation("99Gi"), QUOTAS: scene.quota("1Gi")}
    for resource, handle in own.items():
        path = resource.path(handle.namespace, handle.name, "status") + "?dryRun=All"
        for status in filter(None, (body.get("status") for body in recorded(resource))):
            patch = [{"op": "add", "path": "/status", "value": status}]
            assert scene.api.request("PATCH", path, patch, "application/json-patch+json").body["status"] == status
