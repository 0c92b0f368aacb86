"""The values that the guides give for other tools, as the pods that each tool makes of them."""

import re
from pathlib import Path

import pytest
import yaml

from gpulease.kube.api import PODS
from gpulease.model.names import SLOT_RESOURCES

PAGE = "".join(
    (Path(__file__).parents[2] / f"docs/{name}.md").read_text() for name in ("notebooks", "serving", "training")
)


def jupyterhub(values):
    (profile,) = values["singleuser"]["profileList"]
    return profile["kubespawner_override"]["extra_annotations"], [{"name": "notebook"}]


def kserve(service):
    predictor = service["spec"]["predictor"]
    server = {"name": "kserve-container", "resources": predictor["model"]["resources"]}
    return predictor["annotations"], [server, {"name": "queue-proxy"}, {"name": "agent"}]


def kuberay(spec):
    template = spec["workerGroupSpecs"][0]["template"]
    return template["metadata"]["annotations"], template["spec"]["containers"]


def production_stack(values):
    (model,) = values["servingEngineSpec"]["modelSpec"]
    assert values["servingEngineSpec"]["runtimeClassName"] == "", "the chart's default names a class that may not exist"
    return model["podAnnotations"], [{"name": "vllm", "resources": {"limits": {"nvidia.com/gpu": model["requestGPU"]}}}]


@pytest.mark.parametrize(
    ("title", "tool", "gib"),
    [("JupyterHub", jupyterhub, 4), ("KServe", kserve, 16), ("KubeRay", kuberay, 20), ("vLLM", production_stack, 24)],
)
def test_the_tools_pod_runs_with_its_share(scene, title, tool, gib):
    scene.node("40Gi")
    annotations, containers = tool(yaml.safe_load(re.search(rf"## {title}.*?```yaml(.*?)```", PAGE, re.DOTALL)[1]))
    body = scene.pod_body(
        annotations=annotations, spec={"containers": [{"image": "none"} | each for each in containers]}
    )
    pod = scene.create(PODS, body).wait_running()
    assert list(pod.devices.values()) == [gib * 1024]
    limits = [each.get("resources", {}).get("limits", {}) for each in pod.get()["spec"]["containers"]]
    assert [bool(each.keys() & set(SLOT_RESOURCES)) for each in limits] == [True] + [False] * (len(limits) - 1)
