"""Model servers that park, under Kubernetes' own Deployments, EndpointSlices and disruption budgets."""

import pytest

from gpulease.kube.api import PODS, Resource
from gpulease.kube.errors import ApiError
from tests.integration.test_parking import held, notebook, order
from tests.support.cli import Cli
from tests.support.scene import DEPLOYMENTS
from tests.support.waiting import consistently, eventually, eventually_equal

SERVICES = Resource("", "v1", "services", True)
SLICES = Resource("discovery.k8s.io", "v1", "endpointslices", True)
SERVER = {"park": True, "yield_when_idle": "1s", "idle": True}


def replicas_of(scene, deployment, count):
    def running():
        pods = [pod for pod in scene.find(PODS, f"app={deployment.name}") if not pod.told_to_stop]
        return len(pods) == count and all(pod.phase == "Running" for pod in pods) and pods

    return eventually(running)


def service_for(scene, app):
    """Returns a function that lists the pods which would get its traffic."""
    spec = {"selector": {"app": app, "gpulease.io/serving": "true"}, "ports": [{"port": 80}], "clusterIP": "None"}
    scene.create(SERVICES, {"metadata": {"name": app}, "spec": spec})
    return lambda: in_service(scene, app)


def in_service(scene, name):
    slices = scene.api.items(SLICES, scene.namespace, f"kubernetes.io/service-name={name}")
    endpoints = (endpoint for found in slices for endpoint in found.get("endpoints") or ())
    return sorted(endpoint["targetRef"]["name"] for endpoint in endpoints if endpoint["conditions"]["ready"])


def park(pod):
    order(pod, "Park").lease.wait_phase("Parked")


def test_a_parked_pod_keeps_its_card_from_an_equal_that_does_not_park(scene, tmp_path):
    scene.node("16Gi")
    server = notebook(scene)
    park(server)
    squatter = scene.pod("8Gi").wait_pending("WaitingForMemory")
    why = Cli(scene, tmp_path)("why", squatter.name)
    assert "right of return of" in why and 'gpulease.io/park: "true"' in why and "Ask for 4Gi or less" in why
    scene.running_pod("4Gi")
    server.play(idle=False)
    server.lease.wait_active()
    held(server)
    squatter.wait_running()


def test_traffic_goes_to_the_replica_that_is_awake_and_a_scale_down_keeps_it(scene):
    scene.node("80Gi", "16Gi")
    deployment = scene.deployment(2, "12Gi", **SERVER)
    first, second = replicas_of(scene, deployment, 2)
    assert first.devices.keys() != second.devices.keys()
    serving = service_for(scene, deployment.name)
    eventually_equal(serving, sorted([first.name, second.name]))
    park(first)
    eventually_equal(serving, [second.name])
    held(second)
    eventually_equal(serving, [first.name])
    order(second, "Wake").lease.wait_active()
    eventually_equal(serving, [second.name])
    deployment.patch({"spec": {"replicas": 1}})
    first.wait_gone()
    assert not second.told_to_stop


def test_a_budget_keeps_the_last_replica_that_can_answer_from_anybodys_eviction(scene):
    scene.node("16Gi", "16Gi")
    deployment = scene.deployment(2, "12Gi", **SERVER)
    first, second = replicas_of(scene, deployment, 2)
    scene.budget({"app": deployment.name}, protects=2, minAvailable=1)

    def evict(pod):
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace},
        }
        return scene.api.create(PODS, body, sub="eviction", dry_run=True)

    park(first)
    assert evict(second), "the parked one could answer"
    scene.running_pod("16Gi", priority=10)
    with pytest.raises(ApiError, match="counting its pods that are parked") as refusal:
        evict(second)
    assert refusal.value.status == 429 and evict(first)
    rival = scene.pod("16Gi", priority=10).wait_pending("WaitingForMemory")
    consistently(lambda: second.lease.phase == "Active" and not rival.node, 2)


def test_a_rollout_that_never_comes_up_does_not_keep_the_healthy_replica_parked(scene):
    scene.node("16Gi")
    deployment = scene.deployment(1, "12Gi", **SERVER)
    (healthy,) = replicas_of(scene, deployment, 1)
    serving = service_for(scene, deployment.name)
    stuck = {"annotations": {"sandbox.gpulease.io/start-delay": "1h"}, "labels": {"version": "2"}}
    deployment.patch({"spec": {"template": {"metadata": stuck}}})
    healthy.lease.wait_phase("Parked", "Yielded")
    (bad,) = scene.find(PODS, "version=2")
    bad.wait_bound()
    eventually_equal(serving, [healthy.name])
    healthy.play(idle=False)
    healthy.lease.wait_active()
    assert bad.lease.phase == "Parked"


def test_a_workload_may_not_select_by_the_label(scene):
    labels = {"app": "a", "gpulease.io/serving": "true"}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": "none"}]}}
    expression = {"key": "gpulease.io/serving", "operator": "Exists"}
    for selector in ({"matchLabels": labels}, {"matchExpressions": [expression]}):
        with pytest.raises(ApiError, match="each park would orphan a pod"):
            scene.create(DEPLOYMENTS, {"metadata": {"name": "a"}, "spec": {"selector": selector, "template": template}})


@pytest.mark.chart_values("parking.turn=2s", of=("operator",))
def test_two_busy_pods_take_turns_and_one_that_cannot_park_gives_the_room_back(scene):
    scene.node("16Gi")
    first = notebook(scene)
    second = scene.running_pod("12Gi", park=True)
    first.play(idle=False)
    assert "Its turn is over" in second.wait_event("Parked")["message"]
    second.wait_event("Woken")
    second.delete()
    first.lease.wait_active()
    first.play(idle=True)
    sly = scene.running_pod("12Gi", park=True)
    sly.play(bypasses_cap=True)
    assert "will be evicted when that one needs to wake" in sly.wait_event("CannotPark")["message"]
    first.play(idle=False)
    sly.lease.wait_phase("Ended", "Preempted")
    first.lease.wait_active()
    scene.assert_books_right()
