"""The default policy on overuse: an excess is left alone until it is in somebody's way."""

import pytest

from gpulease.kube.api import PODS
from tests.support.waiting import consistently, eventually, eventually_equal

GI = 1024


def greedy(scene, memory, uses, **options):
    return scene.running_pod(memory, cap=False, uses=uses, **options)


def without_grant(scene, node, uses, **options):
    """As a pod does that sets NVIDIA_VISIBLE_DEVICES itself."""
    return scene.running_pod(uses=uses, spec={"nodeName": node.name}, **options)


def test_an_excess_in_free_room_is_shown_and_left_alone(scene):
    node = scene.node("16Gi")
    pod, stray = greedy(scene, "4Gi", "2Gi"), without_grant(scene, node, "2Gi")
    eventually_equal(lambda: pod.lease.status.get("usedMiB"), 2 * GI)
    pod.play(uses="10Gi")
    assert "uses 10Gi" in pod.lease.wait_event("OverBudget")["message"]
    assert (pod.lease.status["usedMiB"], node.cards[0]["unaccountedMiB"]) == (10 * GI, 8 * GI)

    scene.running_pod("4Gi")
    scene.pod("12Gi").wait_pending("WaitingForMemory")  # it would not fit without the excess either
    consistently(lambda: not (pod.told_to_stop or stray.told_to_stop), 4)
    pod.play(uses="4Gi")
    pod.lease.wait(lambda: pod.lease.condition("OverBudget")["status"] == "False")


def test_only_the_offender_that_takes_booked_memory_is_evicted(scene):
    scene.node("16Gi")
    neighbour = scene.running_pod("8Gi", uses="1Gi")
    modest, offender = greedy(scene, "2Gi", "3Gi"), greedy(scene, "2Gi", "2Gi", priority=100)
    offender.play(uses="8Gi")
    assert "booked for another" in offender.lease.wait_phase("Ended", "OverBudget").status["message"]
    consistently(lambda: not (neighbour.told_to_stop or modest.told_to_stop), 3)


@pytest.mark.parametrize("waiter", ["pod", "pod that never preempts", "reservation", "gang", "growth"])
def test_the_offender_is_evicted_for_a_waiter_that_would_fit_without_its_excess(scene, waiter):
    node = scene.node("16Gi")
    neighbour, offender = scene.running_pod("2Gi"), greedy(scene, "4Gi", "12Gi", priority=100)
    eventually_equal(lambda: node.cards[0]["unaccountedMiB"], 8 * GI)
    if waiter == "growth":
        neighbour.lease.wait_active().patch({"spec": {"memory": "8Gi"}})
        eventually_equal(lambda: neighbour.lease.status["memory"], "8Gi")
    elif waiter == "reservation":
        scene.reservation("8Gi").wait_active()
    elif waiter == "gang":
        for member in scene.gang(2, "4Gi"):
            member.wait_running()
    else:
        scene.running_pod("8Gi", priority=scene.priority_class(1, "Never") if "never" in waiter else None)
    assert "would fit without it" in offender.lease.wait_phase("Ended", "OverBudget").status["message"]
    assert not neighbour.told_to_stop
    scene.assert_books_right()


def test_a_pod_without_a_grant_counts_as_granted_nothing_unless_it_is_exempt(scene):
    node, other = scene.node("16Gi"), scene.node("16Gi")
    stray = without_grant(scene, node, "10Gi")
    exempt = without_grant(scene, other, "10Gi", namespace="kube-system", name=scene.id)
    try:
        eventually(lambda: all(each.cards[0]["unaccountedMiB"] for each in (node, other)))
        scene.pod("8Gi", on=other).wait_pending("WaitingForMemory")
        scene.running_pod("8Gi", on=node)
        assert "without a grant" in stray.wait_event("OverBudget")["message"]
        assert stray.told_to_stop and not exempt.told_to_stop
    finally:
        scene.api.delete(PODS, exempt.name, exempt.namespace, 0)


@pytest.mark.chart_values("overuse.policy=warn", of="nodes")
def test_under_warn_a_waiter_waits_for_the_excess(scene):
    node = scene.node("16Gi")
    pod = greedy(scene, "4Gi", "10Gi")
    eventually_equal(lambda: node.cards[0]["unaccountedMiB"], 6 * GI)
    waiter = scene.pod("8Gi").wait_pending("WaitingForMemory")
    consistently(lambda: not pod.told_to_stop, 4)
    pod.play(uses="4Gi")
    waiter.wait_running()
