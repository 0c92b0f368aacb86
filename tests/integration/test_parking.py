"""Parking and waking, on simulated cards that play the driver."""

import pytest

from gpulease.kube.errors import ApiError
from tests.support.cli import Cli
from tests.support.waiting import consistently, eventually, eventually_equal

GI = 1024


def notebook(scene, memory="12Gi", **options):
    return scene.running_pod(memory, park=True, yield_when_idle="1s", idle=True, **options)


def order(pod, action):
    pod.lease.wait(lambda: pod.lease.condition("Parked"), "does not say whether it is parked")
    name = str(pod.lease.get()["metadata"]["generation"])
    pod.lease.patch({"spec": {"parking": {"action": action, "id": name}}})
    return pod


def held(pod):
    order(pod, "Hold").lease.wait_phase("Parked", "ParkedByHand")
    return pod


def restarts(pod):
    return pod.status["containerStatuses"][0]["restartCount"]


def test_notebooks_take_turns_on_one_card_and_none_is_stopped(scene):
    node, quota = scene.node("16Gi"), scene.quota("12Gi")
    first = notebook(scene, compute=80)
    consistently(lambda: node.booked_mib == 12 * GI, 2)  # idle, but nobody needs its room
    pods = [first, notebook(scene, compute=80), notebook(scene, compute=80)]
    for pod in pods[:2]:
        pod.lease.wait_phase("Parked", "Yielded")
    assert (first.phase, first.condition("Ready")["status"], first.lease.status["memory"]) == (
        "Running",
        "True",
        "12Gi",
    )

    for pod in pods:
        pod.play(idle=False)
        pod.lease.wait_active()
        eventually_equal(lambda: sorted(each.lease.phase for each in pods), ["Active", "Parked", "Parked"])
        pod.play(idle=True)
    assert [(pod.told_to_stop, restarts(pod)) for pod in pods] == [(False, 0)] * 3
    assert "Parking took" in first.wait_event("Parked")["message"]
    assert "after it asked to" in first.wait_event("Woken")["message"]
    scene.assert_books_right()
    assert (node.booked_mib, quota.used_mib, len(quota.charges)) == (12 * GI, 12 * GI, 3)


def test_a_preempted_job_is_parked_whole_and_goes_on_though_its_cards_are_cordoned(scene, tmp_path):
    node, gpulease = scene.node("16Gi", "24Gi"), Cli(scene, tmp_path)
    job = scene.running_pod(gpus=2, park=True)
    urgent = scene.running_pod("8Gi", priority=10, name="urgent")
    job.lease.wait_phase("Parked", "WaitingForMemory")
    assert node.booked_mib == 8 * GI and "Preempted for urgent" in job.wait_event("Parked")["message"]
    why = gpulease("why", job.name)
    assert "was parked" in why and f"{scene.namespace}/urgent has 8Gi at priority 10" in why
    assert "parked for" in (top := gpulease("top")) and "wants to wake (WaitingForMemory)" in top
    assert "PARKED" in scene.cluster.kubectl("get", "gpuleases", "-n", scene.namespace).stdout

    node.cordon()
    urgent.delete()
    job.lease.wait_active()
    assert (node.booked_mib, job.told_to_stop) == (40 * GI, False)
    scene.assert_books_right()


def test_a_waking_pod_displaces_others_as_any_request_may(scene):
    scene.node("16Gi")
    sleeper = held(scene.running_pod("12Gi", park=True, priority=10))
    lower = scene.running_pod("12Gi")
    order(sleeper, "Wake")
    lower.lease.wait_phase("Ended", "Preempted")
    sleeper.lease.wait_active()
    scene.assert_books_right()


def test_of_those_that_wake_together_exactly_as_many_win_as_fit(scene):
    node = scene.node("16Gi")
    pods = [held(scene.running_pod("6Gi", park=True)) for _ in range(5)]
    for pod in pods:
        order(pod, "Wake")
    expected = ["Granted"] * 2 + ["WaitingForMemory"] * 3
    eventually_equal(lambda: sorted(pod.lease.reason for pod in pods), expected)
    consistently(lambda: node.booked_mib == 12 * GI, 1)
    scene.assert_books_right()


def test_by_hand(scene, tmp_path):
    node, gpulease = scene.node("16Gi"), Cli(scene, tmp_path, "edit")
    pod, plain = scene.running_pod("8Gi", park=True, idle=True, ttl="1h"), scene.running_pod("1Gi")
    for each in (pod, plain):
        each.lease.wait_active()
    assert "Its next CUDA call wakes it" in gpulease("park", pod.name) and node.booked_mib == GI
    assert "8Gi parked for" in gpulease("top") and f"wake {pod.name}" in gpulease("why", pod.name)
    assert "Renewed" in gpulease("renew", pod.name)
    assert "Resized" in gpulease("resize", pod.name, "--memory", "9Gi") and node.booked_mib == GI
    assert gpulease("wake", pod.name) == f"{pod.name} is awake.\n" and node.booked_mib == 10 * GI

    pod.play(idle=False)
    assert "until it is woken by hand" in gpulease("park", pod.name, "--hold")
    rival = scene.running_pod("12Gi")
    assert "Waiting for free GPU memory" in gpulease("wake", pod.name)
    assert "still parked" in gpulease.error("wake", "--all", "--timeout=1s")
    assert "Deleted the pod" in gpulease("wake", "--all", "--timeout=1s", "--delete-the-rest")
    assert pod.wait_gone() and not rival.told_to_stop

    assert "has not offered to be parked" in gpulease.error("park", plain.name)
    reservation = scene.reservation("1Gi").wait_active()
    assert "only a pod can be parked" in gpulease.error("park", reservation.name)
    with pytest.raises(ApiError, match="only a pod can be parked"):
        reservation.patch({"spec": {"parking": {"action": "Park", "id": "1"}}})


def test_a_pod_that_cannot_be_parked_is_evicted_for_a_higher_priority(scene, tmp_path):
    node, gpulease = scene.node("16Gi"), Cli(scene, tmp_path)
    pod = scene.running_pod("12Gi", park=True, park_fails=True)
    pod.lease.wait_active()
    assert "refuses to checkpoint" in gpulease.error("park", pod.name) and node.booked_mib == 12 * GI
    assert "It cannot be parked" in gpulease("why", pod.name)
    pod.delete()

    victim = scene.running_pod("12Gi", park=True, park_fails=True)
    scene.running_pod("12Gi", priority=10)
    victim.lease.wait_phase("Ended", "Preempted")


def test_the_lease_says_why_not_before_it_matters(scene):
    scene.node("16Gi")
    sly = scene.running_pod("4Gi", park=True)
    sly.play(bypasses_cap=True)
    inner = scene.running_pod("1Gi", park=True, lease=scene.reservation("4Gi").wait_active().name)
    assert "gets round the cap" in sly.wait_event("CannotPark")["message"]
    assert "inside a reservation" in inner.wait_event("CannotPark")["message"]


@pytest.mark.parametrize("end", ["PodDeleted", "Expired", "Drained"])
def test_a_parked_pod_whose_call_waits_goes_at_once_and_needs_no_room(scene, end):
    node = scene.node("16Gi")
    pod = held(scene.running_pod("12Gi", park=True, stop_delay="1h", spec={"terminationGracePeriodSeconds": 3600}))
    scene.running_pod("16Gi")
    if end == "PodDeleted":
        pod.delete()
    elif end == "Expired":
        pod.lease.patch({"spec": {"ttl": "1s"}})
    else:
        node.drain()
    pod.wait_gone().lease.wait_phase("Ended", end)


def test_a_budget_protects_busy_pods_and_counts_those_that_are_parked(scene):
    node = scene.node("8Gi", "8Gi", "8Gi")
    busy = [scene.running_pod("8Gi", park=True, labels={"app": "web"}) for _ in range(2)]
    idle = notebook(scene, "8Gi", labels={"app": "web"})
    scene.budget({"app": "web"}, protects=3, minAvailable=1)
    eventually(lambda: any("idleSince" in grant for grant in node.grants))
    for _ in range(2):
        scene.running_pod("8Gi", priority=10)
    scene.pod("8Gi", priority=10).wait_pending("WaitingForMemory")
    eventually_equal(lambda: sorted(pod.lease.phase for pod in (idle, *busy)), ["Active", "Parked", "Parked"])
    consistently(lambda: [pod.lease.phase for pod in busy].count("Active") == 1, 2)

    (awake,) = (pod for pod in busy if pod.lease.phase == "Active")
    assert "counting its pods that are parked" in order(awake, "Hold").wait_event("NotParked")["message"]


def test_a_rebuilt_ledger_keeps_a_parked_pod_off_the_room_that_another_has_taken(scene):
    node = scene.node("16Gi")
    parked = scene.running_pod("12Gi", park=True)
    urgent = scene.running_pod("12Gi", priority=10)
    node.ledger.delete()
    eventually(lambda: node.ledger.exists and node.holders == [parked.name, urgent.name])
    assert node.booked_mib == 12 * GI and not urgent.told_to_stop
    urgent.delete()
    parked.lease.wait_active()
    scene.assert_books_right()


@pytest.mark.chart_values("parking.wakeDeadline=2s", of=("operator",))
def test_none_waits_past_the_wake_deadline(scene):
    scene.node("16Gi")
    pod = scene.running_pod("12Gi", park=True, labels={"app": "web"})
    scene.running_pod("12Gi", priority=10)
    scene.budget({"app": "web"}, protects=1, minAvailable=1)
    pod.wait_gone().lease.wait_phase("Ended", "WakeDeadline")
