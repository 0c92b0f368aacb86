"""Each write of the grant protocol fails, loses its reply, comes late, or is its extender's last."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpulease.model.names import GRANT_FENCE
from tests.support.calls import BINDING, GRANT_PATCH, LEDGER_WRITE, POD_READ, QUOTA_WRITE
from tests.support.waiting import consistently, eventually, eventually_equal

WRITES = {"ledger": LEDGER_WRITE, "quota": QUOTA_WRITE, "annotations": GRANT_PATCH, "binding": BINDING}
each_write = pytest.mark.parametrize("write", WRITES)


@pytest.fixture
def node(scene):
    return scene.node("8Gi")


@pytest.fixture
def quota(scene):
    return scene.quota("8Gi")


@pytest.fixture
def background():
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit


def assert_holds_alone(pod, node, quota):
    pod.wait_running()
    eventually_equal(lambda: [grant["id"] for grant in node.grants], [pod.grant_id])
    eventually_equal(lambda: quota.charges, {pod.grant_id: 6144})


@each_write
@pytest.mark.parametrize("status", [403, 500])
def test_a_failed_write_is_rolled_back_by_the_extender_itself(cluster, proxy, scene, node, quota, write, status):
    pod = scene.unscheduled_pod("6Gi")
    # The operator may read, but not clean up.
    proxy.refuse(lambda call: LEDGER_WRITE(call) or QUOTA_WRITE(call), by="operator")
    with proxy.refuse(WRITES[write], by="extender", status=status):
        assert cluster.extenders[0].bind(pod, node)
    assert (node.grants, quota.charges, pod.node, pod.grant_id) == ([], {}, None, None)


@each_write
def test_a_pod_runs_once_a_refusal_is_lifted(proxy, scene, node, quota, write):
    with proxy.refuse(WRITES[write], by="extender") as refusal:
        pod = scene.pod("6Gi")
        refusal.wait(2)
        assert not pod.node
    assert_holds_alone(pod, node, quota)


@each_write
def test_a_lost_reply_leaks_nothing(proxy, scene, node, quota, write):
    lost = proxy.lose_reply(WRITES[write], by="extender", times=1)
    pod = scene.pod("6Gi")
    lost.wait()
    assert_holds_alone(pod, node, quota)


def test_a_binding_whose_reply_was_lost_keeps_its_grant(cluster, proxy, scene, node, quota):
    pod = scene.unscheduled_pod("6Gi")
    proxy.lose_reply(BINDING)
    assert cluster.extenders[0].bind(pod, node) == ""
    assert [grant["id"] for grant in node.grants] == [pod.grant_id]
    assert quota.charges == {pod.grant_id: 6144}


def test_a_grant_stays_while_its_pod_cannot_be_read(cluster, proxy, scene, node, quota, background):
    pod = scene.unscheduled_pod("6Gi")
    with proxy.stall(BINDING) as late:
        reply = background(cluster.extenders[0].bind, pod, node)
        late.wait()
        proxy.refuse(POD_READ, status=500).wait(2)
        assert node.holders == [pod.name]
    assert reply.result() == ""
    assert_holds_alone(pod, node, quota)


@each_write
def test_an_extender_killed_after_a_write_leaks_nothing(cluster, proxy, scene, node, quota, write):
    last_write = proxy.stall_reply(WRITES[write], by="extender", times=1)
    pod = scene.pod("6Gi")
    last_write.wait()
    eventually(lambda: node.grants and (write != "binding" or pod.node))
    first_id = node.grants[0]["id"]
    cluster.stop("extender-0")
    if write != "binding":
        eventually_equal(lambda: (node.grants, quota.charges, pod.grant_id), ([], {}, None))
    cluster.start("extender-0")
    assert_holds_alone(pod, node, quota)
    assert (pod.grant_id == first_id) == (write == "binding")


@pytest.mark.parametrize("write", ["quota", "annotations", "binding"])
def test_a_stalled_attempt_cannot_bind_after_it_was_settled(cluster, proxy, scene, node, quota, background, write):
    pod = scene.unscheduled_pod("6Gi")
    stall = proxy.stall(WRITES[write], by="extender-1", times=1)
    reply = background(cluster.extenders[1].bind, pod, node)
    stall.wait()
    pod.wait(lambda: GRANT_FENCE in pod.annotations and not node.grants, "was not settled")
    rival = scene.running_pod("6Gi")
    stall.lift()
    assert reply.result()
    consistently(lambda: not pod.node, 1)
    assert_holds_alone(rival, node, quota)


def test_a_ledger_write_that_lands_after_its_senders_death_is_swept(cluster, proxy, scene, node, background):
    pod = scene.unscheduled_pod("6Gi")
    stall = proxy.stall(LEDGER_WRITE, by="extender-1")
    background(cluster.extenders[1].bind, pod, node)
    stall.wait()
    cluster.stop("extender-1")
    assert stall.lift() == [200]
    assert node.holders == [pod.name]
    eventually_equal(lambda: node.grants, [])


def test_a_charge_without_a_grant_is_swept(quota):
    quota.patch({"status": {"charges": {"0123456789abcdef": 4096}, "usedMiB": 4096}}, sub="status")
    eventually_equal(lambda: (quota.charges, quota.used_mib), ({}, 0))


def test_a_grant_without_a_charge_is_swept(scene, node, quota):
    pod = scene.running_pod("6Gi")
    quota.patch({"status": {"charges": None, "usedMiB": 0}}, sub="status")
    assert_holds_alone(pod, node, quota)


def test_a_pod_that_changes_under_an_attempt_gets_a_fresh_one(cluster, proxy, scene, node, quota, background):
    pod = scene.unscheduled_pod("6Gi")
    with proxy.stall(BINDING, times=1) as stall:
        reply = background(cluster.extenders[0].bind, pod, node)
        stall.wait()
        first_id = pod.grant_id
        pod.patch({"metadata": {"labels": {"edited": "meanwhile"}}})
    assert reply.result() == ""
    assert pod.grant_id != first_id
    assert_holds_alone(pod, node, quota)


def test_sigterm_lets_a_bind_finish(cluster, proxy, scene, node, quota, background):
    pod = scene.unscheduled_pod("6Gi")
    cluster.stop("operator")
    with proxy.stall(GRANT_PATCH, times=1) as stall:
        reply = background(cluster.extenders[1].bind, pod, node)
        stall.wait()
        cluster.sandbox.send_signal("extender-1", signal.SIGTERM)
        consistently(lambda: not reply.done(), 1)
    assert reply.result() == ""
    assert_holds_alone(pod, node, quota)
