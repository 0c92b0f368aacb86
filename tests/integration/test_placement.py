"""Which node and card a pod gets from the real kube-scheduler, and what the extender makes of bad calls."""

import pytest

from gpulease.kube.api import PODS
from gpulease.model.labels import safe_label
from gpulease.model.names import GRANT_MEMORY_FRACTION, GRANT_NODE, NODE_LABEL
from tests.support.calls import matching
from tests.support.waiting import eventually


def test_pack_fills_a_card_and_spread_takes_an_empty_one(scene):
    scene.node("16Gi", "16Gi")
    first, second = scene.running_pod("4Gi"), scene.running_pod("4Gi")
    spread = scene.running_pod("4Gi", policy="spread")
    assert first.devices == second.devices
    assert spread.devices.keys().isdisjoint(first.devices)


def test_a_percentage_resolves_on_each_card(scene):
    node = scene.node("16Gi", "80Gi")
    pod = scene.running_pod("50%", gpus=2)
    assert pod.devices == {node.uuid(0): 8192, node.uuid(1): 40960}
    assert pod.annotations[GRANT_MEMORY_FRACTION] == "0.4531"  # of the smaller card, less the context's 768Mi


def test_whole_cards_are_shared_with_nobody(scene):
    node = scene.node("16Gi", "16Gi", "16Gi")
    scene.running_pod("1Gi", uuids=node.uuid(1))
    assert scene.running_pod(gpus=2).devices == {node.uuid(0): 16384, node.uuid(2): 16384}
    scene.pod(gpus=1).wait_pending("WaitingForMemory")


def test_models_match_whole_words(scene):
    node = scene.node(("NVIDIA A100-SXM4-80GB", "8Gi"), ("NVIDIA A10", "24Gi"))
    assert scene.running_pod("1Gi", models="a10").devices == {node.uuid(1): 1024}


def test_preferred_node_affinity_beats_packing(scene):
    fuller, preferred = scene.node("16Gi"), scene.node("16Gi", labels={"zone": "near"})
    scene.running_pod("8Gi", on=fuller)

    def preferring(zone):
        term = {"weight": 1, "preference": {"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]}}
        return {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}}

    assert scene.running_pod("1Gi").node == fuller.name
    assert scene.running_pod("1Gi", spec=preferring("near")).node == preferred.name
    assert scene.running_pod("1Gi", spec=preferring("nowhere")).node == fuller.name


def test_a_prefer_no_schedule_taint_beats_packing(scene):
    tainted = scene.node("16Gi", taints=[{"key": "spot", "effect": "PreferNoSchedule"}])
    other = scene.node("16Gi")
    scene.running_pod("8Gi", on=tainted)
    assert scene.running_pod("1Gi").node == other.name


def test_a_copy_of_a_running_pod_gets_a_grant_of_its_own(scene):
    node = scene.node("16Gi")
    original = scene.running_pod("8Gi")
    body = original.get()
    metadata = {"name": "copy", **{key: body["metadata"][key] for key in ("namespace", "labels", "annotations")}}
    del body["spec"]["nodeName"]
    copy = scene.create(PODS, {"metadata": metadata, "spec": body["spec"]}).wait_running()
    assert copy.grant_id != original.grant_id
    assert node.holders == ["copy", original.name]


def test_a_long_node_name_gets_a_label_that_selects_its_pods(scene):
    names = [f"{scene.id}.{'a' * 60}.{'b' * 60}.{ending}" for ending in ("one", "two")]
    nodes = [scene.node("8Gi", name=name) for name in names]
    pods = [scene.running_pod("8Gi", on=node, name=f"{'p' * 250}-{i}") for i, node in enumerate(nodes)]
    for name, pod in zip(names, pods, strict=True):
        assert [found.name for found in scene.find(PODS, f"{NODE_LABEL}={safe_label(name)}")] == [pod.name]
        assert pod.annotations[GRANT_NODE] == pod.lease.wait_active().node == name


@pytest.mark.parametrize("state", ["no inventory", "failed probe", "full", "cordoned", "used by the host"])
def test_a_node_that_is_not_known_to_have_room_admits_nothing(cluster, scene, state):
    node = scene.node("8Gi", fault="probe-failed" if state == "no inventory" else None)
    if state == "failed probe":
        node.play(fault="probe-failed")
    elif state == "full":
        scene.running_pod("8Gi")
    elif state == "cordoned":
        node.cordon(0)
    elif state == "used by the host":
        node.play(host_uses="0=6Gi")
    pod = scene.unscheduled_pod("4Gi")
    eventually(lambda: cluster.extenders[1].filter(pod, node)["NodeNames"] == [])
    assert cluster.extenders[1].bind(pod, node).startswith("gpulease: ")
    assert not pod.node
    assert pod.name not in node.holders


def test_filter_assumes_the_room_that_it_promised(cluster, scene):
    node = scene.node("8Gi")
    first, second = scene.unscheduled_pods(2, "6Gi")
    extender = cluster.extenders[1]
    assert [extender.filter(pod, node)["NodeNames"] for pod in (first, first, second)] == [[node.name], [node.name], []]
    first.delete()
    eventually(lambda: extender.filter(second, node)["NodeNames"], timeout=10)  # well before the assumption would lapse


def test_filter_answers_whole_nodes_with_whole_nodes(cluster, scene):
    small, large = scene.node("4Gi"), scene.node("8Gi")
    arguments = {"Pod": scene.unscheduled_pod("6Gi").get(), "Nodes": {"items": [small.get(), large.get()]}}
    reply = cluster.extenders[1].post("filter", json=arguments).json()
    assert [each["metadata"]["name"] for each in reply["Nodes"]["items"]] == [large.name]


def test_an_extender_is_not_ready_until_its_caches_are(cluster, proxy, scene):
    node = scene.node("8Gi")
    pod = scene.unscheduled_pod("6Gi")
    with proxy.refuse(matching("list", "gpuquotas"), by="extender-1", status=500) as refusal:
        cluster.kill("extender-1")
        refusal.wait(4)
        assert "still reading" in cluster.extenders[1].filter(pod, node)["Error"]
        assert "still reading" in cluster.extenders[1].bind(pod, node)
        with pytest.raises(OSError, match="503"):
            cluster.sandbox.read_url(cluster.sandbox.part("extender-1").ready)
    cluster.start("extender-1")
    assert cluster.extenders[1].bind(pod, node) == ""


def test_an_extender_that_is_still_listing_pods_binds_only_what_fits(cluster, proxy, scene):
    node = scene.node("8Gi")
    first, second = scene.unscheduled_pod("6Gi"), scene.unscheduled_pod("6Gi")
    with proxy.refuse(matching("list", "pods"), by="extender-1", status=500):
        cluster.kill("extender-1")
        cluster.start("extender-1")
        assert cluster.extenders[1].bind(first, node) == ""
        assert "waiting for free GPU memory" in cluster.extenders[1].bind(second, node)
    scene.assert_books_right()


POD = {
    "metadata": {"namespace": "a", "name": "b", "uid": "c", "annotations": {"gpulease.io/memory": "1Gi"}},
    "spec": {},
}


@pytest.mark.parametrize(
    ("verb", "request_", "status", "text"),
    [
        ("filter", {"content": b"{"}, 400, "not JSON"),
        ("filter", {"content": b"[]"}, 400, "JSON object"),
        ("filter", {"content": b"[" * 100_000}, 400, "not JSON"),
        ("filter", {"content": b" " * (5 << 20)}, 413, "larger than"),
        ("bind", {"content": b" " * (1 << 20)}, 413, "larger than"),
        ("filter", {"json": {"NodeNames": []}}, 400, "Pod must be"),
        ("filter", {"json": {"Pod": {"metadata": 5, "spec": []}, "NodeNames": []}}, 400, "Pod must be"),
        ("filter", {"json": {"Pod": POD}}, 400, "send NodeNames"),
        ("prioritize", {"json": {"Pod": POD, "NodeNames": [{}]}}, 400, "list of names"),
        ("bind", {"json": {"PodName": "b"}}, 400, "must be a name"),
        ("preempt", {"json": {"Pod": POD, "NodeNameToMetaVictims": {"n": 5}}}, 400, "NodeNameToMetaVictims"),
    ],
)
def test_a_bad_call_gets_a_clear_refusal(cluster, verb, request_, status, text):
    response = cluster.extenders[1].post(verb, **request_)
    assert (response.status_code, text in response.text) == (status, True), response.text
