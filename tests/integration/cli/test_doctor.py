import json

import pytest

from gpulease.kube.api import PODS, Resource
from gpulease.model.names import NVIDIA_RESOURCE
from tests.support.scene import DEPLOYMENTS
from tests.support.waiting import eventually

CHART = "app.kubernetes.io/name"
CONFIG_MAPS = Resource("", "v1", "configmaps", True)


def faults(cli, *flags):
    result = cli.invoke("doctor", "-o", "json", *flags)
    report = json.loads(result.stdout)
    found = [(each["check"], each["message"]) for each in report["findings"] if each["status"] == "fault"]
    assert (result.exit_code, report["healthy"]) == ((1, False) if found else (0, True))
    return found


def statuses(cli):
    return {each["check"]: each["status"] for each in cli.data("doctor", "--timeout", "1m")["findings"]}


def test_a_sound_cluster_passes_every_check_and_keeps_no_test_pod(scene, gpulease):
    scene.node("16Gi")
    scene.quota("12Gi")
    scene.reservation("4Gi", name="desk").wait_active()
    pods = {scene.running_pod("2Gi", lease="desk").name, scene.running_pod("8Gi").name}
    checks = ("resources", "policies", "runtime", "webhook", "scheduler", "operator", "nodes", "books")
    assert statuses(gpulease) == dict.fromkeys(checks, "ok") | {"workloads": "skipped"}
    assert {pod.name for pod in scene.find(PODS)} == pods
    assert "3 grants and 1 quota match their holders\n\nNo fault found" in gpulease("doctor", "--read-only")


def test_a_member_checks_the_services_under_strict_pod_security_and_skips_the_rest(scene, member):
    scene.node("8Gi")
    label = ("label", "namespace", scene.namespace, "pod-security.kubernetes.io/enforce=restricted")
    assert scene.cluster.kubectl(*label).returncode == 0
    passed = {check for check, status in statuses(member).items() if status != "skipped"}
    assert passed == {"resources", "webhook", "scheduler", "operator"}


@pytest.mark.parametrize(
    ("part", "check"),
    [("webhook", "webhook"), ("scheduler", "scheduler"), ("extender-0", "scheduler"), ("operator", "operator")],
)
def test_a_part_that_is_down_is_the_one_blamed(scene, gpulease, part, check):
    scene.node("8Gi")
    scene.cluster.stop(part)
    eventually(lambda: [name for name, _ in faults(gpulease, "--timeout", "3s")] == [check])
    assert scene.find(PODS) == []


def test_faulty_nodes_are_named(scene, gpulease):
    assert faults(gpulease, "--read-only") == [("nodes", "no node has opted in")]
    clashing, failing = scene.node("8Gi"), scene.node("8Gi", "8Gi")
    absent = scene.node("8Gi", fault="no-plugin")
    failing.play(failed_cards=[1])
    eventually(lambda: failing.cards[1]["health"] == "Failed")
    scene.cluster.stop("nodes")
    clashing.patch({"status": {"allocatable": {NVIDIA_RESOURCE: "1"}}}, "status")
    messages = sorted(message for _, message in faults(gpulease, "--read-only"))
    assert messages[0] == f"{clashing.name}: it still advertises nvidia.com/gpu, so it grants nothing"
    assert messages[1].startswith(f"{failing.name}, GPU 1: failed")
    assert messages[2].startswith(f"{absent.name}: the device plugin has ")


def test_a_node_that_kubectl_has_cordoned_is_not_shown_as_open(scene, gpulease):
    node = scene.node("8Gi")
    node.patch({"spec": {"unschedulable": True}})
    findings = [each for each in gpulease.data("doctor", "--read-only")["findings"] if each["check"] == "nodes"]
    assert [(each["status"], each["message"]) for each in findings] == [
        ("warning", f"{node.name}: cordoned with kubectl")
    ]
    (shown,) = gpulease.data("top", "-A")["nodes"]
    assert shown["closed"] == "cordoned with kubectl"


def test_a_missing_runtime_class_and_a_deployment_without_ready_pods(scene, gpulease):
    scene.node("8Gi")
    deployment = scene.deployment(1, spec={"nodeSelector": {"no": "where"}})
    scene.api.patch(DEPLOYMENTS, deployment.name, scene.namespace, {"metadata": {"labels": {CHART: "gpulease"}}})
    settings = scene.api.get(CONFIG_MAPS, "gpulease", "gpulease-system")["data"]
    changed = {"settings.json": json.dumps(json.loads(settings["settings.json"]) | {"runtimeClassName": "nvidia"})}
    try:
        scene.api.patch(CONFIG_MAPS, "gpulease", "gpulease-system", {"data": changed})
        assert faults(gpulease, "--read-only") == [
            ("workloads", f"{deployment.name}: 0 of 1 pods are ready"),
            ("runtime", "GPU pods get the RuntimeClass nvidia, which does not exist"),
        ]
    finally:
        scene.api.patch(CONFIG_MAPS, "gpulease", "gpulease-system", {"data": settings})


def test_the_audit_finds_wrong_books_and_passes_once_they_are_mended(scene, gpulease):
    node, quota = scene.node("8Gi"), scene.quota("8Gi")
    pod = scene.running_pod("2Gi")
    scene.cluster.stop("operator", "nodes", "extender-0", "extender-1")
    (grant,) = node.grants
    ghost = grant | {"id": "ghost", "holder": grant["holder"] | {"name": "ghost", "uid": "1"}}
    node.ledger.patch({"status": {"grants": [ghost]}}, "status")
    assert [message for _, message in faults(gpulease, "--read-only", "--timeout", "1s")] == [
        f"{node.name} keeps 2Gi for {scene.namespace}/ghost, which has ended",
        f"{scene.namespace}/{pod.name} is on {node.name}, whose ledger has no grant for it",
        f"the GPUQuota {scene.namespace}/{quota.name} charges 2Gi for no grant ({grant['id']})",
    ]
    scene.cluster.start("operator", "nodes")
    eventually(lambda: faults(gpulease, "--read-only") == [])
