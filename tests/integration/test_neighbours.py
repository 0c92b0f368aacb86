"""DRA claims, LimitRanges, KAI's priorities, debug containers and Kueue's queues, on a real API server."""

import json
import re

import pytest
import yaml

from gpulease.kube.api import PODS, Resource
from gpulease.kube.errors import ApiError
from gpulease.model.names import TRANSLATE_LABEL
from tests.integration.test_examples import EXAMPLES
from tests.support.cli import Cli
from tests.support.cluster import KUBERNETES
from tests.support.neighbours import stand_in_crd
from tests.support.scene import JOBS
from tests.support.waiting import eventually, eventually_equal

LIMIT_RANGES = Resource("", "v1", "limitranges", True)
CONFIG_MAPS = Resource("", "v1", "configmaps", True)
TEMPLATES = Resource("resource.k8s.io", "v1", "resourceclaimtemplates", True)
KEY = "controller_manager_config.yaml"
TRANSLATING = {TRANSLATE_LABEL: "true"}
WITH_DRA = pytest.mark.skipif(KUBERNETES < "1.34", reason="DRA is off by default before Kubernetes 1.34")


def with_limits(limits):
    return {"containers": [{"name": "main", "image": "none", "resources": {"limits": limits}}]}


def claiming(scene, namespace, **exactly):
    requests = [{"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com", **exactly}}]
    metadata = {"name": "single-gpu", "namespace": namespace}
    scene.create(TEMPLATES, {"metadata": metadata, "spec": {"spec": {"devices": {"requests": requests}}}})
    container = {"name": "main", "image": "none", "resources": {"claims": [{"name": "gpu"}]}}
    spec = {"containers": [container], "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "single-gpu"}]}
    return scene.pod_body(namespace=namespace, spec=spec)


@WITH_DRA
def test_a_claim_is_translated_and_can_be_applied_again(scene):
    node = scene.node("16Gi", "80Gi", "80Gi")
    large = "device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('40Gi')) >= 0"
    body = claiming(scene, scene.new_namespace(TRANSLATING), count=2, selectors=[{"cel": {"expression": large}}])
    for _ in range(2):
        result = scene.cluster.kubectl("apply", "-f", "-", stdin=json.dumps(body))
        assert result.returncode == 0, result.stderr
    (pod,) = scene.find(PODS)
    assert set(pod.wait_running().devices) == {node.uuid(1), node.uuid(2)}


@WITH_DRA
def test_elsewhere_a_claim_is_left_alone_and_why_says_what_is_wrong(scene, tmp_path):
    scene.node("16Gi")
    pod = scene.create(PODS, claiming(scene, scene.namespace))
    assert pod.get()["spec"]["resourceClaims"]
    said = " ".join(Cli(scene, tmp_path)("why", pod.name).split())
    assert "class gpu.nvidia.com" in said and f"{TRANSLATE_LABEL}=true" in said


def test_a_limit_ranges_default_is_not_applied_again(scene):
    scene.node("16Gi", "16Gi", "16Gi")
    namespace = scene.new_namespace(TRANSLATING)
    limits = [{"type": "Container", "default": {"nvidia.com/gpu": 1}}]
    scene.create(LIMIT_RANGES, {"metadata": {"name": "gpus", "namespace": namespace}, "spec": {"limits": limits}})
    plain = scene.pod_body(namespace=namespace)
    eventually(lambda: "nvidia.com/gpu" in str(scene.api.create(PODS, plain, dry_run=True)["spec"]))

    assert len(scene.running_pod(namespace=namespace, spec=with_limits({"nvidia.com/gpu": 2})).devices) == 2
    assert len(scene.running_pod(namespace=namespace).devices) == 1


def test_kais_label_gives_the_pod_its_priority(scene):
    scene.node("16Gi")
    labels, half = {"priorityClassName": scene.priority_class(125)}, {"gpu-fraction": "0.75"}
    server = scene.running_pod(namespace=scene.new_namespace(TRANSLATING), labels=labels, annotations=half)
    assert server.get()["spec"]["priority"] == 125
    scene.pod("8Gi", priority=50).wait_pending("WaitingForMemory")


def test_a_debug_container_sees_no_card(scene):
    scene.node("16Gi")
    pod = scene.running_pod("4Gi")
    for own in ("--env=A=b", "--env=NVIDIA_VISIBLE_DEVICES=all"):
        result = scene.cluster.kubectl(
            "debug", pod.name, "-n", scene.namespace, "--image=none", "--profile=general", own
        )
        assert result.returncode == 0, result.stderr
    void = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
    variables = [container["env"] for container in pod.get()["spec"]["ephemeralContainers"]]
    assert variables == [[void, {"name": "A", "value": "b"}], [void]]


def test_a_team_says_that_its_namespace_does_not_exist(scene):
    team = scene.team(namespaces=[f"{scene.id}-2"])
    eventually_equal(lambda: team.condition("Ready")["reason"], "UnknownNamespace")
    assert scene.new_namespace() == f"{scene.id}-2"
    eventually_equal(lambda: team.condition("Ready")["status"], "True")


def test_a_job_that_would_pass_kueues_quota_is_refused_and_doctor_reads_the_configuration(scene, tmp_path):
    example = {each["kind"]: each for each in yaml.safe_load_all((EXAMPLES / "kueue.yaml").read_text())}
    kinds = {"ClusterQueue": False, "LocalQueue": True}
    for kind, namespaced in kinds.items():
        create = stand_in_crd(scene, "kueue.x-k8s.io", "v1beta2", kind, namespaced=namespaced)
        create("gpus", None, **example[kind]["spec"])
    job = example["Job"]
    scene.create(JOBS, job)
    job["spec"]["template"] = {"metadata": {"annotations": {"gpulease.io/gpus": "1"}}, "spec": scene.pod_body()["spec"]}
    with pytest.raises(ApiError, match=r"Kueue counts only limits.*gpulease\.io/gpus: 1"):
        scene.create(JOBS, job)

    def findings():
        printed = Cli(scene, tmp_path).invoke("doctor", "--read-only", "-o", "json").stdout
        return [
            (each["status"], each["message"]) for each in json.loads(printed)["findings"] if each["check"] == "kueue"
        ]

    config = scene.create(CONFIG_MAPS, {"metadata": {"name": "kueue-manager-config"}, "data": {KEY: "kind: x"}})
    scene.foreign.append(config)
    assert findings() == [("fault", "it does not multiply memory by the number of cards")]
    documented = re.search(r"```yaml\n(resources:.*?)```", (EXAMPLES / "../../docs/kueue.md").read_text(), re.S)
    config.patch({"data": {KEY: documented[1]}})
    assert findings() == [("ok", "it counts GPU memory")]
