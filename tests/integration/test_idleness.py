"""Who gives way for being idle. The rules themselves have tables in tests/unit/device_plugin/test_idleness.py."""

import pytest

from gpulease_sandbox.nodes.description import PREFIX
from tests.support.waiting import consistently, eventually

CRASHES = {"run_for": "1s", "exit_code": 1, "spec": {"restartPolicy": "Always"}}


def playing(key):
    return {"annotations": {PREFIX + key: "true"}}


def has_yielded(node):
    return any("idleSince" in grant for grant in node.grants)


@pytest.mark.parametrize("cap", [True, False])
def test_a_pod_that_only_copies_keeps_its_room_until_it_stops(scene, cap):
    node = scene.node("16Gi")
    copier = scene.running_pod("12Gi", yield_when_idle="1s", cap=cap, **playing("only-copies"))
    waiter = scene.pod("12Gi").wait_pending("WaitingForMemory")
    consistently(lambda: not has_yielded(node), 4)
    copier.play(idle=True)
    copier.lease.wait_phase("Ended", "Yielded")
    waiter.wait_running()


def test_a_pod_that_gets_round_the_library_never_yields(scene):
    node = scene.node("16Gi")
    pod = scene.running_pod("12Gi", yield_when_idle="1s", **playing("bypasses-cap"))
    eventually(lambda: "capBypassed" in node.grants[0])
    pod.play(idle=True)
    consistently(lambda: not has_yielded(node), 4)
    pod.play(bypasses_cap=None)
    eventually(lambda: has_yielded(node))


@pytest.mark.parametrize("failing", [CRASHES, playing("pull-fails")], ids=["it crashes", "its image is missing"])
def test_a_pod_that_backs_off_yields(scene, failing):
    scene.node("16Gi")
    broken = scene.pod("12Gi", yield_when_idle="8s", **failing).wait_bound()
    waiter = scene.pod("12Gi")
    broken.lease.wait_phase("Ended", "Yielded")
    waiter.wait_running()


def test_a_pod_that_was_parked_while_its_image_was_missing_starts_once_it_has_that(scene):
    scene.node("16Gi")
    broken = scene.pod("12Gi", yield_when_idle="1s", park=True, **playing("pull-fails")).wait_bound()
    other = scene.running_pod("12Gi", park=True)
    broken.lease.wait_phase("Parked", "Yielded")
    other.delete()
    broken.play(pull_fails=None)
    broken.lease.wait_active()
    assert not broken.wait_running().told_to_stop


def test_a_pod_whose_image_comes_after_all_stops_being_idle(scene):
    node = scene.node("16Gi")
    pod = scene.pod("12Gi", yield_when_idle="1s", ready_after="1h", **playing("pull-fails")).wait_bound()
    eventually(lambda: has_yielded(node))
    pod.play(pull_fails=None)
    eventually(lambda: not has_yielded(node))
