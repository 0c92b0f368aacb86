"""What a node's self-test does to its ledger and to pods. The simulated test takes no time."""

import pytest

from gpulease.model.card import SELF_TESTING
from gpulease_sandbox.nodes.description import PREFIX
from tests.integration.test_autoscaling import ONE, pool  # noqa: F401
from tests.support.cli import Cli
from tests.support.waiting import consistently, eventually, eventually_equal


def offers(node):
    return {"cap", "park"} & set(node.ledger.status.get("features", ()))


def failure(node):
    (result,) = node.ledger.status["selfTests"]
    return result.get("parkFailure")


def node_findings(gpulease):
    return [found for found in gpulease.data("doctor", "--read-only")["findings"] if "self-test" in found["message"]]


@pytest.mark.parametrize(
    ("played", "features", "subject"), [("cap-fails", set(), "the cap"), ("park-fails", {"cap"}, "parking")]
)
def test_a_new_node_is_closed_until_it_is_tested_and_offers_only_what_passed(
    scene, tmp_path, played, features, subject
):
    scene.node()  # kube-scheduler refuses nothing while it knows no node
    waiter = scene.pod("16Gi", cap=False).wait_unschedulable()
    node = scene.node("16Gi", selftest=played)
    waiter.wait_running()
    first = next(version["status"] for version in scene.ledger_history if "status" in version)
    assert (first["closed"], first["gpus"][0]["selfTestMiB"], first.get("features")) == (SELF_TESTING, 1536, None)
    assert offers(node) == features
    (finding,) = node_findings(Cli(scene, tmp_path))
    assert f"{node.name}: the self-test of {subject} failed on A100" in finding["message"]
    assert failure(node) in finding["message"] and "gpulease device-plugin --selftest" in finding["fix"]
    eventually_equal(lambda: scene.cluster.metric("operator", "gpulease_self_test_failed", node=node.name), 1)

    node.ledger.delete()
    eventually(lambda: node.grants)
    assert (offers(node), bool(failure(node)), node.ledger.status.get("closed")) == (features, True, None)


def test_a_full_node_waits_for_room_and_its_last_result_stands(scene, tmp_path):
    node = scene.node("16Gi")
    staying, leaving = scene.running_pod("12Gi"), scene.running_pod("3Gi")
    node.play(selftest="cap-fails")
    consistently(lambda: offers(node) == {"cap", "park"}, 3)
    leaving.delete()
    eventually_equal(lambda: offers(node), set())
    node.play(selftest=None)
    eventually_equal(lambda: offers(node), {"cap", "park"})
    assert (node.cards[0]["unaccountedMiB"], staying.told_to_stop) == (0, False)
    assert not any(version.get("status", {}).get("closed") for version in scene.ledger_history)
    (finding,) = node_findings(Cli(scene, tmp_path))
    assert finding["message"].startswith(f"{node.name}: the self-test of the cap and parking passed on A100")


def test_a_parked_pod_wakes_on_a_node_that_has_since_failed(scene):
    node = scene.node("16Gi")
    notebook = scene.running_pod("12Gi", park=True, yield_when_idle="1s", idle=True)
    # One that is preempted at work asks to wake at once, and the self-test would leave it all of the free room.
    eventually(lambda: "idleSince" in node.grants[0])
    other = scene.running_pod("12Gi", priority=10)
    node.play(selftest="cap-fails")
    eventually_equal(lambda: offers(node), set())
    other.delete()
    notebook.play(idle=False)
    notebook.lease.wait_active()
    eventually(lambda: failure(node) in notebook.lease.condition("Parkable")["message"])


@ONE
def test_a_waiter_neither_gives_up_nor_calls_for_a_node_and_a_dead_plugins_booking_goes(scene, pool):  # noqa: F811
    node = scene.node("16Gi")
    scene.cluster.stop("nodes")
    card = node.cards[0] | {"unaccountedMiB": 1536, "selfTestMiB": 1536}
    status = {"closed": SELF_TESTING, "features": ["resize", "gang"], "selfTests": None, "gpus": [card]}
    node.ledger.patch({"status": status}, "status")
    waiter = scene.pod("16Gi", park=True).wait_pending("GPUsUnavailable")
    consistently(lambda: pool.decide() == 0, 4)
    scene.cluster.start("nodes")
    waiter.wait_running()


def test_a_mistyped_failure_is_reported(scene):
    scene.node("16Gi").play(selftest="fails")
    eventually(lambda: f"{PREFIX}selftest is 'fails'; write cap-fails or park-fails" in scene.cluster.log("nodes"))
