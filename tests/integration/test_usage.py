"""What pods do on their cards: overuse, and loading one at a time."""

import pytest

from tests.support.waiting import consistently, eventually


def test_a_serial_pod_loads_alone_on_its_card(scene):
    node = scene.node("16Gi", "16Gi")

    def at_the_gate(card, **options):
        pod = scene.pod("2Gi", uuids=node.uuid(card), ready_after="1h", **options).wait_bound()
        consistently(lambda: pod.phase == "Pending", 1.5)
        return pod

    loading = [scene.running_pod("2Gi", uuids=node.uuid(0), ready_after="1h") for _ in range(2)]
    serial = at_the_gate(0, serial_start=True)
    later = at_the_gate(0)
    scene.running_pod("2Gi", uuids=node.uuid(1), serial_start=True)
    for pod in loading:
        pod.play(ready_after="0s")
    serial.wait_running()
    consistently(lambda: later.phase == "Pending", 1.5)
    serial.play(ready_after="0s")
    later.wait_running()


@pytest.mark.chart_values("serialStart.default=true", "serialStart.timeout=5s", of="nodes")
def test_a_pod_that_never_gets_ready_holds_up_others_only_until_the_timeout(scene):
    scene.node("16Gi")
    stuck = scene.running_pod("2Gi", ready_after="1h")
    next_up = scene.pod("2Gi").wait_bound()
    consistently(lambda: next_up.phase == "Pending", 1)
    next_up.wait_running()
    assert stuck.condition("Ready")["status"] == "False"


@pytest.mark.chart_values("overuse.policy=evict", "overuse.grace=3s", of="operator")
def test_the_offender_is_evicted_and_never_its_neighbour(scene):
    node = scene.node("16Gi")
    reservation = scene.reservation("8Gi").wait_active()
    neighbours = scene.running_pod("4Gi"), scene.running_pod("2Gi", lease=reservation.name)
    offenders = (
        scene.running_pod("2Gi", cap=False, uses="3Gi"),
        scene.running_pod("2Gi", cap=False, uses="3Gi", lease=reservation.name),
    )
    for offender in offenders:
        offender.lease.wait_phase("Ended", "OverBudget")
    assert not any(pod.told_to_stop for pod in neighbours)
    assert reservation.phase == "Active"
    eventually(lambda: node.cards[0]["unaccountedMiB"] == 0)
