"""Binds that race. kube-scheduler leaves the pods alone, so the test decides which extender binds which, and when."""

from functools import partial

import pytest

from tests.support.calls import LEDGER_WRITE, QUOTA_WRITE, WRITE
from tests.support.cluster import EXTENDERS
from tests.support.scene import at_once
from tests.support.waiting import consistently


def race(cluster, pods, nodes):
    """Through both extenders, neither of which saw a filter call. Returns the pods that were bound."""
    binds = [partial(cluster.extenders[i % 2].bind, pod, nodes[i // 2 % len(nodes)]) for i, pod in enumerate(pods)]
    errors = at_once(*binds)
    assert [bool(pod.node) for pod in pods] == [not error for error in errors], errors
    return [pod for pod in pods if pod.node]


@pytest.mark.parametrize("rivals", [2, 20])
def test_one_wins_a_card_with_room_for_one(cluster, scene, rivals):
    node = scene.node("8Gi")
    (winner,) = race(cluster, scene.unscheduled_pods(rivals, "6Gi"), [node])
    assert node.holders == [winner.name]
    scene.assert_books_right()


def test_the_loser_of_two_writes_from_one_version_decides_again(cluster, proxy, scene):
    node = scene.node("8Gi")
    pods = scene.unscheduled_pods(2, "6Gi")
    stall = proxy.stall(LEDGER_WRITE, by="extender", times=2)

    def let_both_land():
        stall.wait(2)
        return stall.lift()

    winners, statuses = at_once(lambda: race(cluster, pods, [node]), let_both_land)
    assert sorted(statuses) == [200, 409]
    assert len(winners) == 1


@pytest.mark.parametrize("limits", [[{"memory": "8Gi"}], [{"leases": 1}], [{"memory": "8Gi"}, {"leases": 1}]])
def test_one_wins_a_quota_with_room_for_one(cluster, scene, limits):
    nodes = [scene.node("80Gi", "80Gi") for _ in range(2)]
    quotas = [scene.quota(**limit) for limit in limits]
    (winner,) = race(cluster, scene.unscheduled_pods(20, "6Gi"), nodes)
    scene.assert_books_right()
    assert [quota.charges for quota in quotas] == [{winner.grant_id: 6144}] * len(limits)


def test_all_win_where_there_is_room_for_all(cluster, scene):
    node = scene.node("60Gi", "60Gi")
    quota = scene.quota("120Gi")
    assert len(race(cluster, scene.unscheduled_pods(20, "6Gi"), [node])) == 20
    assert node.booked_mib == quota.used_mib == 120 * 1024


def test_one_of_twenty_runs_through_kube_scheduler(scene):
    node = scene.node("8Gi")
    pods = scene.pods(20, "6Gi")
    node.wait(lambda: sum(pod.phase == "Running" for pod in pods) == 1)
    for pod in pods:
        if not pod.node:
            pod.wait_pending("WaitingForMemory")
    assert sum(bool(pod.node) for pod in pods) == 1


def test_a_pod_bound_to_two_nodes_at_once_keeps_one_grant(cluster, scene):
    nodes = scene.node("8Gi"), scene.node("8Gi")
    quota = scene.quota("16Gi")
    pod = scene.unscheduled_pod("6Gi")
    errors = at_once(*(partial(each.bind, pod, node) for each, node in zip(cluster.extenders, nodes, strict=True)))
    assert sorted(map(bool, errors)) == [False, True]
    scene.assert_books_right()
    assert quota.charges == {pod.grant_id: 6144}


def test_a_repeated_bind_grants_nothing_more(cluster, scene):
    node = scene.node("16Gi")
    pod = scene.unscheduled_pod("6Gi")
    assert [extender.bind(pod, node) for extender in cluster.extenders * 2] == [""] * 4
    assert node.holders == [pod.name]


@pytest.mark.parametrize(("memory", "text"), [("12Gi", "GPUQuota"), ("20Gi", "can never fit")])
def test_a_request_that_does_not_fit_leaves_no_trace(cluster, proxy, scene, memory, text):
    node = scene.node("16Gi")
    quota = scene.quota("8Gi")
    pod = scene.unscheduled_pod(memory)
    versions = [each.get()["metadata"]["resourceVersion"] for each in (node.ledger, quota, pod)]
    proxy.forget_calls()
    assert text in cluster.extenders[1].bind(pod, node)
    assert text in cluster.extenders[1].filter(pod, node)["FailedAndUnresolvableNodes"][node.name]
    assert not proxy.calls(WRITE, by="extender")
    assert versions == [each.get()["metadata"]["resourceVersion"] for each in (node.ledger, quota, pod)]


def test_replayed_events_charge_and_free_nothing_twice(cluster, proxy, scene):
    node = scene.node("16Gi")
    quota = scene.quota("16Gi")
    gone, stays = scene.running_pod("8Gi"), scene.running_pod("4Gi")
    gone.delete()
    gone.lease.wait_phase("Ended")
    heir = scene.running_pod("8Gi")
    proxy.forget_calls()
    proxy.replay_watches(by=(*EXTENDERS, "operator", "nodes"))
    proxy.expire_watches(by=(*EXTENDERS, "operator", "nodes"))
    consistently(lambda: node.holders == [stays.name, heir.name] and quota.used_mib == 12288, 3)
    assert not proxy.calls(QUOTA_WRITE)
    scene.pod("8Gi").wait_unschedulable("gpulease")
    scene.running_pod("4Gi")
