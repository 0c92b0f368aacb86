"""A request that is spelt as a container's limits."""

import pytest

from tests.unit.test_webhook_pods import Refused, admitted, container, pod, request_of, seeing, sidecar, with_slot

MEMORY, GPUS = "gpulease.io/memory", "gpulease.io/gpus"


@pytest.mark.parametrize(
    ("limits", "annotations", "meant"),
    [
        ({MEMORY: "8Gi"}, {}, {"memory": "8Gi"}),
        ({MEMORY: "1536Mi", GPUS: "2"}, {}, {"memory": "1536Mi", "gpus": "2"}),
        ({GPUS: "2"}, {}, {"gpus": "2"}),
        ({MEMORY: "8G"}, {}, {"memory": "7630Mi"}),
        ({MEMORY: "8589934592"}, {}, {"memory": "8Gi"}),
        ({MEMORY: "8Gi"}, {GPUS: "2"}, {"memory": "8Gi", "gpus": "2"}),
        ({GPUS: "2"}, {MEMORY: "50%"}, {"memory": "50%", "gpus": "2"}),
        ({MEMORY: "8Gi"}, {MEMORY: "8192Mi"}, {"memory": "8192Mi"}),
        ({MEMORY: "8Gi", "nvidia.com/gpu": "2"}, {}, {"memory": "8Gi", "gpus": "2"}),
    ],
)
def test_limits_mean_what_the_annotations_do_and_stay(limits, annotations, meant):
    result, _ = admitted(pod(annotations, container("proxy"), container("main", limits)))
    assert request_of(result) == meant | {"containers": "main"}
    assert with_slot(result) == ["main"]
    assert limits.keys() - {"nvidia.com/gpu"} < result["spec"]["containers"][1]["resources"]["limits"].keys()
    assert admitted(result) == (result, [])


def test_a_bare_number_is_mib_with_a_warning():
    result, (warning,) = admitted(pod(None, container("main", {MEMORY: "8k"})))
    assert request_of(result)["memory"] == "8000Mi" and "as bytes in Kueue" in warning


@pytest.mark.parametrize("limits", [{MEMORY: "0"}, {GPUS: "0"}, {MEMORY: "8Gi", GPUS: "0"}])
def test_a_limit_of_zero_asks_for_nothing(limits):
    result, _ = admitted(pod(None, container("main", limits)))
    assert not result["metadata"] and set(result["spec"]["containers"][0]["resources"]["limits"].values()) == {"0"}


def test_each_container_gets_its_own_part_and_an_init_container_loses_its_limit():
    own = {MEMORY: "2Gi"}
    sent = pod(None, container("a", own), container("b", {MEMORY: "6Gi"}), initContainers=[container("init", own)])
    result, _ = admitted(sent)
    assert request_of(result) == {"memory": "8Gi", "gpus": "1", "containers": "init,a,b", "split": "a=1x2Gi,b=1x6Gi"}
    assert seeing(result) == ["init", "a", "b"] and result["spec"]["initContainers"][0]["resources"]["limits"] == {}
    assert admitted(result) == (result, [])


@pytest.mark.parametrize(
    ("sent", "advice"),
    [
        (pod(None, container("a", {"gpulease.io/compute": "50"})), "is not a resource"),
        (pod(None, container("a", {MEMORY: "8m"})), "has a fraction"),
        (pod(None, container("a", {GPUS: "500m"})), "not a whole number"),
        (pod(None, container("a", {MEMORY: "2Ti"})), "1 TiB"),
        (pod({MEMORY: "4Gi"}, container("a", {MEMORY: "8Gi"})), "keep one"),
        (pod(None, container("a", {MEMORY: "8Gi"}), container("b", {GPUS: "1"})), "in the same way"),
        (pod(None, initContainers=[container("init", {GPUS: "1"})]), "cannot size the pod"),
        (pod(None, container("a", {GPUS: "1"}), initContainers=[sidecar("b", {GPUS: "1"})]), "cannot size the pod"),
    ],
)
def test_limits_that_cannot_hold_are_refused(sent, advice):
    with pytest.raises(Refused, match=advice):
        admitted(sent)
