"""The operator against a stand-in for each autoscaler, on a real control plane."""

import pytest

from gpulease.kube.api import PODS
from gpulease.kube.errors import ApiError
from gpulease.model.names import PLACEHOLDER_LABEL
from tests.integration.conftest import chart_values
from tests.support.autoscaler import Autoscaler
from tests.support.waiting import consistently, eventually, eventually_equal

SHAPE = ("name=a100", "labels.pool=a100", "gpus=1", "model=A100", "memory=80Gi")


def using(kind):
    values = (f"autoscaling.autoscaler={kind}",)
    shape = (f"autoscaling.nodeShapes[0].{each}" for each in SHAPE)
    return pytest.param(kind, marks=pytest.mark.chart_values(*values, *shape, of=("operator", "webhook")))


BOTH = pytest.mark.parametrize("kind", [using("cluster-autoscaler"), using("karpenter")])
ONE = pytest.mark.parametrize("kind", [using("cluster-autoscaler")])


@pytest.fixture
def pool(kind, cluster, scene, request):
    scene.node()  # kube-scheduler refuses nothing while it knows no node
    with cluster.chart_objects(*chart_values(request.node)):
        cluster.api.delete_all(PODS, "gpulease-system")  # made again for the last test's pods, after it had ended
        yield Autoscaler(scene, kind, {"pool": "a100"}, "80Gi")
    cluster.api.delete_all(PODS, "gpulease-system")


def placeholders(scene):
    return scene.api.items(PODS, "gpulease-system", PLACEHOLDER_LABEL)


def settles_at(pool, count):
    eventually_equal(pool.decide, count)
    consistently(lambda: pool.decide() == count, 2)


@BOTH
def test_twenty_pods_make_two_cards_from_zero_and_empty_nodes_go(scene, pool):
    scene.cluster.start("operator-1")
    pods = scene.pods(20, "8Gi")
    settles_at(pool, 2)
    assert not any(each["spec"].get("nodeName") for each in placeholders(scene))

    first = pool.deliver(fault="no-plugin")
    eventually(lambda: len(placeholders(scene)) == 1 and not pool.would_remove())
    settles_at(pool, 2)
    first.play(fault=None)
    eventually(lambda: pool.decide() and len(first.grants) == 10)
    settles_at(pool, 2)
    pool.deliver()
    eventually(lambda: pool.decide() and all(pod.node for pod in pods) and not placeholders(scene))
    assert pool.decide() == 2
    eventually_equal(lambda: first.status["allocatable"].get("microsoft.com/directx"), "1")

    eventually_equal(pool.would_remove, [])
    for pod in (each for each in pods if each.node == first.name):
        pod.delete()
    eventually_equal(pool.would_remove, [first])


@BOTH
def test_a_reservation_and_a_gang_get_nodes_beside_one_with_some_room(scene, pool):
    reservation = scene.reservation("50Gi")
    eventually_equal(pool.decide, 1)
    pool.deliver()
    reservation.wait_active()
    members = scene.gang(2, "60Gi")
    settles_at(pool, 3)
    assert pool.would_remove() == []
    pool.deliver(), pool.deliver()
    eventually(lambda: pool.decide() and all(pod.node for pod in members) and not placeholders(scene))
    assert pool.decide() == 3


@BOTH
def test_those_whom_no_node_would_help_cause_none(scene, pool):
    tight, team = scene.new_namespace(), scene.team({"limit": 0.25})
    quota = scene.quota("4Gi", namespace=tight)
    scene.pod("8Gi", spec={"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]})
    scene.pod("8Gi", gang="half", gang_size=2)
    for refused in ({"namespace": tight}, {"namespace": team.home}, {"models": "T4"}, {"gpus": 2}, {"lease": "none"}):
        scene.pod("40Gi", **refused).wait_unschedulable()
    consistently(lambda: not pool.decide() and not placeholders(scene), 3)
    quota.set(memory="40Gi")
    eventually_equal(pool.decide, 1)


@ONE
def test_placeholders_go_with_the_need_across_a_crash(scene, pool):
    staying, leaving = scene.pods(2, "80Gi")
    eventually_equal(pool.decide, 2)
    kept = placeholders(scene)[0]["metadata"]
    scene.cluster.stop("operator")
    leaving.delete()
    scene.cluster.start("operator")
    eventually_equal(lambda: [each["metadata"]["uid"] for each in placeholders(scene)], [kept["uid"]])
    assert kept["ownerReferences"][0]["name"] == "gpulease-autoscaling"
    staying.delete()
    eventually_equal(lambda: placeholders(scene), [])


@ONE
def test_a_parked_pod_keeps_its_node(scene, pool):
    pod = scene.pod("80Gi", park=True, idle=True)
    eventually_equal(pool.decide, 1)
    pool.deliver()
    pod.wait_running().lease.wait_active().patch({"spec": {"parking": {"action": "Hold", "id": "1"}}})
    pod.lease.wait_phase("Parked")
    eventually_equal(pool.would_remove, [])
    consistently(lambda: pool.would_remove() == [], 2)


@ONE
def test_a_pod_that_asks_for_the_cap_gets_a_node_and_none_after_that_one_has_failed(scene, pool):
    pod = scene.pod("40Gi", cap=True)
    eventually_equal(pool.decide, 1)
    pool.deliver(selftest="cap-fails")
    scene.running_pod("8Gi")  # with a grant, the node no longer counts as starting
    pod.wait_pending("NotOffered")
    settles_at(pool, 1)
    assert not placeholders(scene)


@ONE
def test_a_selector_that_is_invalid_or_that_no_node_meets_holds_up_nobody(cluster, scene, pool):
    with pytest.raises(ApiError, match="is no label that a node could have"):
        scene.reservation("80Gi", nodeSelector={"disk": "very fast"})
    cluster.proxy.refuse(lambda call: call.verb == "create" and "floppy" in str(call.body), status=422)
    for disk in ("floppy", "floppy", "tape"):
        scene.reservation("80Gi", nodeSelector={"disk": disk})
    scene.pod("80Gi", spec={"nodeSelector": {}})
    eventually_equal(lambda: sorted(len(each["spec"]["nodeSelector"]) for each in placeholders(scene)), [1, 2])


@pytest.mark.chart_values(
    "autoscaling.autoscaler=cluster-autoscaler",
    *(f"autoscaling.nodeShapes[0].{value}" for value in SHAPE),
    "queue.starvationAfter=1s",
    of=("operator", "webhook"),
)
@pytest.mark.parametrize("kind", ["cluster-autoscaler"])
def test_the_room_that_is_kept_for_a_starving_gang_counts_as_its_own(scene, pool):
    free, taken = (scene.node("80Gi") for _ in range(2))
    scene.running_pod(gpus=1, on=taken)
    scene.gang(2, gpus=1)
    eventually(lambda: free.nominations and taken.nominations)
    settles_at(pool, 1)
