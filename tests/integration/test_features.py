"""Who gets the cap and parking on nodes that fail their self-test, and under sandboxed runtimes."""

import pytest

from gpulease.kube.errors import ApiError
from gpulease.model import names
from gpulease_webhook.surroundings import RUNTIME_CLASSES
from tests.support.cli import Cli
from tests.support.waiting import consistently, eventually, eventually_equal

GI = 1024
PARKS_BY_DEFAULT = {"defaults": {"park": True}}


def node_that(scene, selftest, *cards):
    node = scene.node(*cards, **{"selftest": selftest} if selftest else {})
    return node.wait(lambda: node.ledger.status.get("selfTests") and not node.ledger.status.get("closed"))


def fraction(pod):
    """GPULEASE_MEMORY_FRACTION, as the kubelet would fill it in."""
    variables = {variable["name"]: variable for variable in pod.get()["spec"]["containers"][0]["env"]}
    return pod.annotations[variables["GPULEASE_MEMORY_FRACTION"]["valueFrom"]["fieldRef"]["fieldPath"].split("'")[1]]


def uses(pod, gib):
    eventually_equal(lambda: pod.lease.status.get("usedMiB"), gib * GI)


def why_uncapped(pod):
    return eventually(lambda: pod.lease.condition("Uncapped").get("message"))


@pytest.fixture
def runtime_class(scene):
    made = []

    def make(handler):
        made.append(name := f"{scene.id}-{len(made)}")
        scene.api.create(RUNTIME_CLASSES, {"metadata": {"name": name}, "handler": handler})
        return {"runtimeClassName": name}

    yield make
    for name in made:
        scene.api.delete(RUNTIME_CLASSES, name)


def test_a_pod_that_asks_waits_for_a_node_that_offers_and_why_quotes_the_self_test(scene, tmp_path):
    no_cap, no_parking = node_that(scene, "cap-fails", "8Gi"), node_that(scene, "park-fails", "16Gi")
    assert scene.running_pod("4Gi", cap=True).node == no_parking.name
    pod = scene.pod("4Gi", park=True, priority=10).wait_pending("NotOffered")
    pod.lease.wait_message("asks for the cap or for parking")

    answer = Cli(scene, tmp_path).data("why", pod.name)
    assert answer["reason"] == "NotOffered" and "Remove gpulease.io/park" in answer["fixes"][0]
    for node, subject, field in ((no_cap, "the cap", "capFailure"), (no_parking, "parking", "parkFailure")):
        failure = node.ledger.status["selfTests"][0][field]
        assert f"Not on {node.name}, because the node's self-test of {subject} failed: {failure}." in answer["details"]

    good = scene.node("80Gi")
    assert pod.wait_running().node == good.name


def test_a_gang_and_a_pod_in_a_reservation_need_the_cap_and_not_parking(scene, tmp_path):
    node_that(scene, "cap-fails", "16Gi")
    gpulease, desk = Cli(scene, tmp_path), scene.reservation("4Gi").wait_active()
    inside = scene.pod("1Gi", lease=desk.name, cap=True).wait_pending("NotOffered")
    assert "self-test of the cap failed" in gpulease("why", inside.name)
    members = scene.gang(2, "4Gi", park=True)
    members[0].gang.wait_pending("NotOffered").wait_message("ask for the cap")
    assert "self-test of the cap failed" in gpulease("why", members[0].name)

    no_parking = node_that(scene, "park-fails", "80Gi")
    assert [member.wait_running().node for member in members] == [no_parking.name] * 2


def test_a_default_runs_uncapped_and_stays_so_through_a_resize_and_an_adoption(scene, tmp_path):
    node, team = node_that(scene, "cap-fails", "16Gi"), scene.team({"guaranteed": 1}, **PARKS_BY_DEFAULT)
    pod = scene.running_pod("4Gi", namespace=team.home, uses="10Gi")
    assert "self-test of the cap failed" in why_uncapped(pod) and pod.wait_event("Uncapped")
    assert "runs without the cap" in Cli(scene, tmp_path)("why", pod.name, "-n", team.home)
    assert fraction(pod) == pod.annotations[names.GRANT_MEMORY_FRACTION] == "0.2031"
    uses(pod, 10)

    pod.lease.patch({"spec": {"memory": "8Gi"}})
    eventually_equal(lambda: fraction(pod), "0.4531")
    (before,) = node.grants
    node.ledger.delete()
    eventually(lambda: node.ledger.exists and node.grants)
    assert [(grant["library"], grant["uncapped"]) for grant in node.grants] == [("Absent", before["uncapped"])]


def test_a_pod_that_only_yields_has_the_library_and_no_limit(scene):
    node = scene.node("16Gi")
    pod = scene.running_pod("8Gi", cap=False, yield_when_idle="1s", uses="10Gi")
    assert (node.grants[0]["library"], fraction(pod)) == ("Watches", "0.4531")
    uses(pod, 10)
    pod.lease.patch({"spec": {"memory": "4Gi"}})
    eventually_equal(lambda: fraction(pod), "0.2031")
    pod.play(uses="12Gi")
    uses(pod, 12)
    assert not pod.lease.condition("Uncapped")

    pod.play(uses="4Gi", idle=True)
    scene.running_pod("16Gi")
    pod.lease.wait_phase("Ended", "Yielded")


@pytest.mark.parametrize(("terms", "library"), [({"yieldWhenIdle": "1h"}, "Watches"), ({}, "Absent")])
def test_a_pod_that_is_older_than_its_reservation_gets_the_library_if_that_yields(scene, terms, library):
    node, pod = scene.node("16Gi"), scene.pod("4Gi", lease="desk", cap=False)
    scene.reservation("8Gi", name="desk", **terms)
    pod.wait_running()
    assert [grant.get("library") for grant in node.grants] == [None, library]


@pytest.mark.parametrize("handler", ["runsc", "kata-qemu-nvidia-gpu"])
def test_a_sandboxed_pod_that_asks_is_refused(scene, runtime_class, handler):
    with pytest.raises(ApiError, match=r"cannot work under the runtime class .* remove gpulease.io/cap"):
        scene.pod("4Gi", cap=True, spec=runtime_class(handler))
    scene.pod("4Gi", cap=True, spec=runtime_class("nvidia"))


def test_a_sandboxed_pod_runs_uncapped_by_default_and_is_never_idle(scene, runtime_class):
    node, invisible = scene.node("16Gi"), {"yield_when_idle": "1s", "idle": True, "uses": "0"}
    sandboxed = scene.running_pod("4Gi", spec=runtime_class("kata"), **invisible)
    ordinary = scene.running_pod("4Gi", **invisible)
    assert "sandboxed runtime" in why_uncapped(sandboxed)
    assert (fraction(sandboxed), fraction(ordinary)) == ("0.2031", "0.8125")

    def idle():
        return [grant["holder"]["name"] for grant in node.grants if "idleSince" in grant]

    eventually_equal(idle, [ordinary.name])
    consistently(lambda: idle() == [ordinary.name], 2)


@pytest.mark.chart_values("parking.enabled=false")
def test_with_parking_off_a_pod_that_asks_for_it_is_refused(scene):
    with pytest.raises(ApiError, match=r"parking is off .* parking.enabled"):
        scene.pod("4Gi", park=True)
