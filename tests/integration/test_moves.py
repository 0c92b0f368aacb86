"""Pods that their real controllers replace elsewhere, so that a waiter can run or a node is empty."""

import pytest

from gpulease.kube.api import PODS
from gpulease.kube.errors import ApiError
from tests.integration.test_serving import replicas_of
from tests.support.cli import Cli
from tests.support.scene import JOBS
from tests.support.waiting import consistently, eventually


def scattered(scene, **options):
    """Two nodes of one card each, with a replica on either."""
    nodes = scene.node("16Gi"), scene.node("16Gi")
    deployment = scene.deployment(2, "6Gi", policy="spread", **options)
    assert len({pod.node for pod in replicas_of(scene, deployment, 2)}) == 2
    return nodes, deployment


def test_a_replica_is_moved_for_a_whole_card_within_a_full_quota(scene):
    scene.quota("12Gi")
    nodes, deployment = scattered(scene, movable=True, stop_delay="1s")
    before = replicas_of(scene, deployment, 2)
    large = scene.pod(gpus=1, namespace=scene.new_namespace()).wait_running()
    (moved,) = (pod for pod in before if pod.told_to_stop)
    (other,) = (node for node in nodes if node.name != large.node)
    assert {pod.node for pod in replicas_of(scene, deployment, 2)} == {other.name}
    message = moved.wait_event("Moved")["message"]
    assert "for a request of another namespace" in message and f"replacement on {other.name}" in message
    eventually(lambda: "moves" not in other.ledger.status)
    assert sum("movedAt" in grant for grant in other.grants) == 1
    scene.assert_books_right()


def test_why_names_the_pods_to_move_and_a_budget_keeps_them(scene, tmp_path):
    _, deployment = scattered(scene)
    large = scene.pod(gpus=1).wait_pending("WaitingForMemory")
    assert f"It would fit after moving {scene.namespace}/{deployment.name}" in Cli(scene, tmp_path)("why", large.name)
    large.delete()
    deployment.delete()
    eventually(lambda: not scene.find(PODS))
    deployment = scene.deployment(2, "6Gi", policy="spread", movable=True)
    pods = replicas_of(scene, deployment, 2)
    budget = scene.budget({"app": deployment.name}, protects=2, minAvailable=2)
    large = scene.pod(gpus=1).wait_pending("WaitingForMemory")
    consistently(lambda: not any(pod.told_to_stop for pod in pods), 2)
    budget.delete()
    large.wait_running()


def test_a_jobs_move_is_not_its_failure(scene):
    for _ in range(2):
        scene.node("16Gi")
    scene.running_pod("10Gi")
    template = scene.pod_body("6Gi", movable=True, policy="spread")
    spec = {
        "backoffLimit": 0,
        "template": {"metadata": {"annotations": template["metadata"]["annotations"]}, "spec": template["spec"]},
    }
    job = scene.create(JOBS, {"metadata": {"name": "train"}, "spec": spec})
    first = eventually(lambda: scene.find(PODS, "job-name=train"))[0].wait_running()
    scene.pod(gpus=1).wait_running()
    eventually(lambda: [pod for pod in scene.find(PODS, "job-name=train") if pod.uid != first.uid])[0].wait_running()
    assert not job.status.get("failed")


def test_defrag_shows_its_moves_and_makes_them(scene, tmp_path):
    nodes, deployment = scattered(scene, movable=True)
    pinned = scene.running_pod("16Gi", on=scene.node("16Gi"))
    gpulease = Cli(scene, tmp_path)
    shown = gpulease("defrag")
    assert f"{nodes[0].name} can be emptied by 1 move" in shown and f"{pinned.name}: it has no controller" in shown
    assert all(node.grants for node in nodes)
    assert f"Emptied {nodes[0].name}." in gpulease("defrag", "--apply")
    assert {pod.node for pod in replicas_of(scene, deployment, 2)} == {nodes[1].name}
    assert "emptySince" not in nodes[0].ledger.get()["spec"] and "No node can be emptied" in gpulease("defrag")


def test_a_teams_default_covers_replicas_alone_and_a_bare_pod_is_refused(scene):
    team = scene.team({"guaranteed": 1}, namespaces=[scene.namespace], defaults={"movable": True})
    scene.node("16Gi")
    (replica,) = replicas_of(scene, scene.deployment(1, "1Gi"), 1)
    assert replica.annotations["gpulease.io/movable"] == "true"
    assert "gpulease.io/movable" not in scene.pod("1Gi", namespace=team.home).annotations
    with pytest.raises(ApiError, match="needs a controller"):
        scene.pod("1Gi", movable=True)
