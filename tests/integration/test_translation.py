"""Other tools' manifests, unchanged, from the API server to a running pod."""

import pytest

from gpulease.kube.api import PODS
from gpulease.kube.errors import ApiError
from gpulease.model.names import CAPPED_SLOT_RESOURCE, SLOT_RESOURCE, TRANSLATE_LABEL
from gpulease_sandbox.client import path_of

A100 = 40960
GPU, GPUMEM = "nvidia.com/gpu", "nvidia.com/gpumem"
VOLCANO = {"volcano.sh/vgpu-number": 2, "volcano.sh/vgpu-memory": 3000, "volcano.sh/vgpu-cores": 20}


def container(name, limits, **more):
    return {"name": name, "image": "none", "resources": {"limits": limits}} | more


@pytest.fixture
def submit(scene):
    namespace = scene.new_namespace({TRANSLATE_LABEL: "true"})

    def submit(limits, annotations=None, **spec):
        spec = {"containers": [container("main", limits)]} | spec
        body = scene.pod_body(namespace=namespace, annotations=annotations or {}, spec=spec)
        warnings = scene.api.request("POST", path_of(PODS, namespace), body).warnings
        return next(pod for pod in scene.find(PODS) if pod.name == body["metadata"]["name"]), warnings

    return submit


def shares(node, pod):
    """Memory and compute on each card, from the ledger."""
    (grant,) = (grant for grant in node.grants if grant["id"] == pod.grant_id)
    return [(share["memoryMiB"], share.get("compute", 0)) for share in grant["devices"]]


@pytest.mark.parametrize(
    ("limits", "annotations", "expected"),
    [
        pytest.param({GPU: 2}, {}, [(A100, 0)] * 2, id="nvidia"),
        pytest.param({GPU: 1, GPUMEM: 3000, "nvidia.com/gpucores": 30}, {}, [(3000, 30)], id="hami"),
        pytest.param({GPU: 2, "nvidia.com/gpumem-percentage": 25}, {}, [(A100 // 4, 0)] * 2, id="hami-percentage"),
        pytest.param(VOLCANO, {}, [(3000, 20)] * 2, id="volcano"),
        pytest.param({}, {"gpu-memory": "2000"}, [(2000, 0)], id="kai-memory"),
        pytest.param({}, {"gpu-fraction": "0.5", "gpu-fraction-num-devices": "2"}, [(A100 // 2, 0)] * 2, id="kai"),
        pytest.param({"aliyun.com/gpu-mem": 3}, {}, [(3072, 0)], id="gpushare"),
    ],
)
def test_a_foreign_pod_runs_with_what_it_asked_for(scene, submit, limits, annotations, expected):
    node = scene.node("40Gi", "40Gi")
    pod, warnings = submit(limits, annotations, schedulerName="their-scheduler")
    assert shares(node, pod.wait_running()) == expected
    slot = CAPPED_SLOT_RESOURCE if "gpulease.io/memory" in pod.annotations else SLOT_RESOURCE  # whole cards need no cap
    assert pod.get()["spec"]["containers"][0]["resources"]["limits"] == {slot: "1"}
    (translated,) = (warning for warning in warnings if "translated" in warning)
    assert all(key in translated for key in (*limits, *annotations))
    assert any("'their-scheduler' was replaced" in warning for warning in warnings)


def test_hami_picks_cards_by_type_and_uuid(scene, submit):
    node = scene.node(("Tesla T4", "16Gi"), ("NVIDIA A100", "40Gi"), ("NVIDIA A100", "80Gi"))
    for annotations, index in (
        ({"nvidia.com/use-gputype": "A100,V100"}, 1),
        ({"nvidia.com/nouse-gputype": "T4"}, 1),
        ({"nvidia.com/use-gpuuuid": node.uuid(2)}, 2),
        ({"nvidia.com/nouse-gpuuuid": f"{node.uuid(0)},{node.uuid(1)}"}, 2),
        ({}, 0),
    ):
        pod, _ = submit({GPU: 1, GPUMEM: 1000}, annotations)
        assert pod.wait_running().devices == {node.uuid(index): 1000}


@pytest.mark.parametrize(("init_mib", "expected"), [(1000, 6000), (9000, 10000)])
def test_containers_add_up_and_init_containers_count_at_their_peak(scene, submit, init_mib, expected):
    node = scene.node("40Gi")
    apps = [container("a", {GPUMEM: 2000}), container("b", {GPUMEM: 3000})]
    inits = [container("sidecar", {GPUMEM: 1000}, restartPolicy="Always"), container("init", {GPUMEM: init_mib})]
    pod, _ = submit({}, containers=apps, initContainers=inits)
    assert shares(node, pod.wait_running()) == [(expected, 0)]


@pytest.mark.parametrize(
    ("limits", "annotations", "name"),
    [
        ({"nvidia.com/mig-small": 1}, {}, "nvidia.com/mig-small"),
        ({GPU: 1}, {"nvidia.com/vgpu-mode": "mig"}, "nvidia.com/vgpu-mode"),
        ({}, {"gpu-fraction": "1.5"}, "gpu-fraction"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(submit, limits, annotations, name):
    with pytest.raises(ApiError, match=name):
        submit(limits, annotations)


def test_other_namespaces_are_left_alone(scene):
    spec = scene.pod(spec={"containers": [container("main", {GPU: 1})]}).get()["spec"]
    assert (spec["schedulerName"], spec["containers"][0]["resources"]["limits"]) == ("default-scheduler", {GPU: "1"})


def test_a_limit_beside_a_request_is_its_number_of_cards_in_any_namespace(scene):
    node = scene.node("40Gi", "40Gi")
    pod = scene.running_pod("1Gi", spec={"containers": [container("main", {GPU: 2})]})
    assert shares(node, pod) == [(1024, 0)] * 2


@pytest.mark.chart_values("translate.volcanoMemoryUnitMiB=10", of="webhook")
def test_unit_factors_are_chart_values(scene, submit):
    node = scene.node("40Gi")
    pod, _ = submit({"volcano.sh/vgpu-memory": 300})
    assert shares(node, pod.wait_running()) == [(3000, 0)]
