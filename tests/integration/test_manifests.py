"""Manifests as people write and apply them, beside the cluster's other admission steps."""

import json
import re
import subprocess

import pytest

from gpulease.kube.api import PODS, QUOTAS, RESOURCE_QUOTAS, TEAMS, Resource
from gpulease.kube.errors import ApiError
from gpulease.model.names import API_VERSION, TRANSLATE_LABEL
from gpulease_sandbox.client import path_of
from tests.integration.test_translation import GPU, GPUMEM, container
from tests.support.cli import Cli, grant_role
from tests.support.cluster import KUBERNETES
from tests.support.injector import injecting
from tests.support.scene import DEPLOYMENTS
from tests.support.waiting import eventually, eventually_equal

LIMIT_RANGES = Resource("", "v1", "limitranges", True)
OWN = {"tolerations": [{"key": "mine", "operator": "Exists"}]}
WITH_VARIABLES = {"env": [{"name": "A", "value": "1"}, {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}


@pytest.fixture
def translating(scene):
    scene.namespace = scene.new_namespace({TRANSLATE_LABEL: "true"})


def apply(scene, body, *flags):
    return scene.cluster.kubectl("apply", "-n", scene.namespace, *flags, "-f", "-", stdin=json.dumps(body))


def limited(scene, limits, **options):
    return scene.pod(spec={"containers": [container("main", limits)]}, **options)


def variables(pod, name):
    """As the kubelet would resolve them."""
    (found,) = (each for each in pod.get()["spec"]["containers"] if each["name"] == name)
    written = pod.annotations
    return {
        each["name"]: each.get("value") or written[each["valueFrom"]["fieldRef"]["fieldPath"].split("'")[1]]
        for each in found.get("env", ())
    }


def bare_pods(scene):
    hami = [container("main", {GPU: 1, GPUMEM: 1000}, **WITH_VARIABLES), container("side", {GPUMEM: 500})]
    return [
        scene.pod_body("1Gi", spec=OWN),
        scene.pod_body("1Gi", park=True, spec={"containers": [container("main", {"memory": "1Gi"})]}),
        scene.pod_body(spec={"containers": hami, "schedulerName": "hami-scheduler", **OWN}),
        scene.pod_body(annotations={"gpu-fraction": "0.1"}, spec={"schedulerName": "kai-scheduler"}),
        scene.pod_body(spec={"schedulerName": "kai-scheduler", "containers": [container("main", {GPU: 0, GPUMEM: 9})]}),
    ]


@pytest.mark.parametrize("flags", [(), ("--server-side",)])
def test_an_unchanged_pod_can_be_applied_again(scene, translating, flags):
    scene.node("40Gi")
    listing = {"apiVersion": "v1", "kind": "List", "items": bare_pods(scene)}
    assert apply(scene, listing, *flags).returncode == 0
    before = [pod.wait_running().get()["spec"] for pod in scene.find(PODS)]
    again = apply(scene, listing, *flags)
    assert (again.returncode, [pod.get()["spec"] for pod in scene.find(PODS)]) == (0, before), again.stderr

    listing["items"][2]["spec"]["containers"][0]["resources"]["limits"][GPUMEM] = 2000
    assert "gpulease.io/memory" in apply(scene, listing, *flags).stderr


def test_helm_upgrades_a_chart_of_bare_pods(scene, translating, tmp_path):
    scene.node("40Gi")
    (tmp_path / "templates").mkdir()
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: pods, version: 1.0.0}")
    (tmp_path / "templates/pods.yaml").write_text("\n---\n".join(map(json.dumps, bare_pods(scene))))
    argv = [scene.cluster.sandbox.folder.bin / "helm", "upgrade", "--install", "pods", tmp_path, "-n", scene.namespace]
    for _ in range(2):
        result = subprocess.run([*argv, "--kubeconfig", scene.cluster.kubeconfig], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert len([pod.wait_running() for pod in scene.find(PODS)]) == 5


def test_a_limit_range_admits_pods_within_it_and_holds_the_others(scene, translating):
    scene.node("8Gi", "8Gi", "8Gi")
    limits = [{"type": "Container", "max": {GPU: "2"}, "default": {GPU: "0"}}]
    scene.create(LIMIT_RANGES, {"metadata": {"name": "two"}, "spec": {"limits": limits}})

    def refusal():
        body = scene.pod_body(spec={"containers": [container("main", {GPU: 3})]})
        try:
            scene.api.create(PODS, body, dry_run=True)
        except ApiError as error:
            return error.message
        return ""

    eventually(lambda: "the LimitRange two allows a container 2" in refusal())
    assert len(limited(scene, {GPU: 2}).wait_running().devices) == 2
    assert len(scene.running_pod("1Gi").devices) == 1
    assert variables(scene.running_pod(), "main") == {"NVIDIA_VISIBLE_DEVICES": "void"}


def test_an_injected_sidecar_does_not_take_the_gpu(scene):
    scene.node("8Gi")
    with injecting(scene, {"name": "gke-gcsfuse-sidecar", "image": "none"}):
        pod = scene.running_pod("1Gi")
        scene.deployment(1, "1Gi")
        made = eventually(lambda: scene.find(PODS, "app"))[0].wait_running()
    for each in (pod, made):
        assert variables(each, "gke-gcsfuse-sidecar") == {"NVIDIA_VISIBLE_DEVICES": "void"}
        assert variables(each, "main")["GPULEASE_MEMORY_MIB"] == "1024"


def test_doctor_names_a_resource_quota_that_no_longer_holds(scene, translating, tmp_path):
    scene.node("8Gi")
    quota = scene.create(RESOURCE_QUOTAS, {"metadata": {"name": "one"}, "spec": {"hard": {f"requests.{GPU}": "1"}}})

    def findings():
        report = json.loads(Cli(scene, tmp_path).invoke("doctor", "--read-only", "-o", "json").stdout)
        return [each for each in report["findings"] if each["check"] == "quotas"]

    try:
        (finding,) = findings()
        assert finding["status"] == "fault" and f"{scene.namespace}/one" in finding["message"]
        assert scene.create(QUOTAS, json.loads(finding["fix"].split("'")[1])).get()["spec"] == {"memory": "8Gi"}
        assert findings() == []
    finally:
        quota.delete()


@pytest.mark.skipif(KUBERNETES < "1.31", reason="an older kubectl always keeps the annotations")
def test_a_debug_copy_runs_or_is_told_how(scene):
    scene.node("8Gi")
    debug = (
        "debug",
        "-n",
        scene.namespace,
        scene.running_pod("1Gi").name,
        "--copy-to=copy",
        "--image=none",
        "--profile=general",
    )
    assert "--keep-annotations" in scene.cluster.kubectl(*debug).stderr
    assert scene.cluster.kubectl(*debug, "--keep-annotations").returncode == 0
    copy = next(pod for pod in scene.find(PODS) if pod.name == "copy")
    assert "GPULEASE_DEVICES" in variables(copy.wait_running(), "main")


def test_each_container_has_its_own_cards_or_its_own_share(scene, translating, tmp_path):
    node = scene.node("8Gi", "8Gi", "8Gi", "8Gi")
    whole = scene.running_pod(spec={"containers": [container("a", {GPU: 1}), container("b", {GPU: 2})]})
    seen = [variables(whole, name)["NVIDIA_VISIBLE_DEVICES"] for name in "ab"]
    assert seen == [node.uuid(0), f"{node.uuid(1)},{node.uuid(2)}"]
    shares = scene.running_pod(spec={"containers": [container("a", {GPUMEM: 1024}), container("b", {GPUMEM: 3072})]})
    assert [variables(shares, name)["GPULEASE_MEMORY_MIB"] for name in "ab"] == ["1024", "3072"]
    shares.lease.wait_active().patch({"spec": {"memory": "8Gi"}})
    eventually_equal(lambda: [variables(shares, name)["GPULEASE_MEMORY_MIB"] for name in "ab"], ["2048", "6144"])
    large = scene.pod(spec={"containers": [container(name, {GPUMEM: 5000}) for name in "ab"]}).wait_pending("NeverFits")
    assert "the sum of its containers a and b" in Cli(scene, tmp_path)("why", large.name)


@pytest.mark.parametrize("key", ["hami.io/node-scheduler-policy", "gpulease.io/node-policy"])
def test_replicas_spread_over_nodes_of_any_size(scene, translating, key):
    nodes = [scene.node(*["40Gi"] * cards) for cards in (8, 2, 1, 1)]
    scene.deployment(4, annotations={key: "spread"}, spec={"containers": [container("main", {GPUMEM: 1000})]})
    eventually_equal(lambda: [len(node.grants) for node in nodes], [1] * 4)


def test_a_model_as_hami_prints_it_is_excluded_and_an_unknown_one_is_warned_of(scene, translating):
    node = scene.node(("NVIDIA T1000 8GB", "8Gi"), ("Tesla T4", "16Gi"))
    excluded = {"nvidia.com/nouse-gputype": "NVIDIA-NVIDIA T1000 8GB,T400"}
    body = scene.pod_body(annotations=excluded, spec={"containers": [container("main", {GPUMEM: 1000})]})

    def unknown():
        return re.findall("the model '(.*?)' matches no card", apply(scene, body, "--dry-run=server").stderr)

    eventually_equal(unknown, ["T400"])
    assert list(scene.create(PODS, body).wait_running().devices) == [node.uuid(1)]


def test_other_spellings_run(scene, translating):
    scene.node("8Gi")
    assert list(limited(scene, {"volcano.sh/gpu-memory": 1024}).wait_running().devices.values()) == [1024]
    assert scene.running_pod(spec={"schedulerName": "kai-scheduler"}).devices == {}


@pytest.mark.parametrize(("written", "mib"), [("160GB", 152588), ("160 Gi", 163840), ("160gi", 163840), (1600, 1600)])
def test_a_quota_is_read_as_a_pod_is(scene, written, mib):
    body = {"apiVersion": API_VERSION, "kind": "GPUQuota", "metadata": {"name": "q"}, "spec": {"memory": written}}
    result = apply(scene, body)
    assert (result.returncode, "Gi for" in result.stderr) == (0, written in ("160GB", 1600))
    limit = {"namespace": scene.namespace}
    eventually_equal(lambda: scene.cluster.metric("operator", "gpulease_quota_limit_bytes", **limit), mib << 20)


def test_a_teams_durations_are_read_as_a_pods_are(scene):
    home = scene.team(maxTtl="1.5 H").home
    eventually(lambda: scene.pod("1Gi", namespace=home).annotations.get("gpulease.io/ttl") == "1h30m")
    with pytest.raises(ApiError, match=r"spec\.maxTtl: '8' has no unit"):
        scene.create(
            TEAMS,
            {
                "apiVersion": API_VERSION,
                "kind": "GPUTeam",
                "metadata": {"name": "t"},
                "spec": {"namespaces": ["x"], "maxTtl": "8"},
            },
        )


@pytest.mark.parametrize(
    ("annotations", "warning"),
    [
        ({"gpulease.io/memory": "8GB"}, "8Gi"),
        ({"gpulease/memory": "8Gi"}, "did you mean gpulease.io/memory?"),
        ({"GPULease.io/memory": "8Gi"}, "did you mean gpulease.io/memory?"),
        ({"gpu-lease.io/gpus": "1"}, "did you mean gpulease.io/gpus?"),
    ],
)
def test_a_doubtful_pod_is_warned_of(scene, annotations, warning):
    (said,) = scene.api.request(
        "POST", path_of(PODS, scene.namespace), scene.pod_body(annotations=annotations)
    ).warnings
    assert warning in said


def workload(kind, template, **metadata):
    restarts = "Never" if "Job" in kind else "Always"
    template = {
        "metadata": template["metadata"] | {"labels": {"app": "x"}},
        "spec": template["spec"] | {"restartPolicy": restarts},
    }
    spec = {"template": template} | {"Job": {}, "CronJob": {}, "ReplicationController": {"selector": {"app": "x"}}}.get(
        kind, {"selector": {"matchLabels": {"app": "x"}}}
    )
    spec = {"schedule": "@daily", "jobTemplate": {"spec": spec}} if kind == "CronJob" else spec
    version = "batch/v1" if "Job" in kind else "v1" if kind == "ReplicationController" else "apps/v1"
    return {"apiVersion": version, "kind": kind, "metadata": {"name": "chat", **metadata}, "spec": spec}


def test_every_kind_of_workload_is_warned_of_and_never_blocked(scene, translating):
    def template(memory=None, **options):
        body = scene.pod_body(memory, **options)
        return {"metadata": {"annotations": body["metadata"]["annotations"]}, "spec": body["spec"]}

    cases = {
        "its pods will be refused: gpulease.io/memory: '8' has no unit": (template("8"), {}),
        "is not on the pods": (template(), {"annotations": {"gpulease.io/memory": "8Gi"}}),
        "translated nvidia.com/gpumem": (template(spec={"containers": [container("main", {GPUMEM: 1000})]}), {}),
        "did you mean gpulease.io/memory": (template(annotations={"gpulease/memory": "8Gi"}), {}),
    }
    for kind in ("Deployment", "ReplicaSet", "StatefulSet", "DaemonSet", "Job", "CronJob", "ReplicationController"):
        for text, (pod, metadata) in cases.items():
            body = workload(kind, pod, **metadata)
            group, _, version = body["apiVersion"].rpartition("/")
            path = path_of(Resource(group, version, f"{kind.lower()}s", True), scene.namespace, dryRun="All")
            assert text in " ".join(scene.api.request("POST", path, body).warnings), kind
    assert apply(scene, workload("Deployment", template("8Gi")), "--dry-run=server").stderr == ""
    scene.cluster.stop("webhook")
    assert apply(scene, workload("Deployment", template("8")), "--dry-run=server").returncode == 0


def test_why_names_a_rollout_that_waits_for_itself(scene, tmp_path):
    scene.node("8Gi")
    cli, app = Cli(scene, tmp_path), scene.deployment(1, "6Gi")
    app.wait(lambda: app.status.get("availableReplicas"))
    app.patch({"spec": {"template": {"metadata": {"labels": {"version": "2"}}}}})
    (new,) = eventually(lambda: scene.find(PODS, "version=2"))
    new.wait_pending("WaitingForMemory")
    said = cli("why", f"deploy/{app.name}")
    assert "deadlock" in said and "maxSurge: 0" in said and "Do nothing" not in said
    app.patch({"spec": {"strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}}})
    new.wait_running().lease.wait_active()
    assert "holds 6Gi" in cli("why", f"deployments.apps/{app.name}")


def test_why_tells_of_refused_pods_until_they_are_made(scene, tmp_path):
    cli, app = Cli(scene, tmp_path, "edit"), scene.deployment(1, "8")
    eventually(lambda: "PodsRefused" in cli("why"))
    for said in (cli("why"), cli("why", f"deploy/{app.name}")):
        assert f"Deployment {scene.namespace}/{app.name} is refused its pods" in said and "did you mean 8Gi?" in said
    scene.api.patch(DEPLOYMENTS, app.name, scene.namespace, {"spec": {"replicas": 0}})
    eventually(lambda: "Nothing waits" in cli("why"))


def test_why_groups_a_sweep(scene, tmp_path):
    scene.node("8Gi")
    scene.running_pod("8Gi")
    cli = Cli(scene, tmp_path)
    pods = [pod.wait_pending("WaitingForMemory") for pod in scene.pods(12, "4Gi")]
    said = cli("why")
    assert (said.count("has waited"), "The same goes for 11 more" in said, len(cli.data("why"))) == (1, True, len(pods))
    job = scene.job(2, "4Gi")
    job.gang.wait_pending("WaitingForMemory")
    assert cli("why", f"job/{job.name}").count("has waited") == 1
    assert "there is no Job absent" in cli.error("why", "job/absent")


def test_an_ended_lease_shows_its_peak(scene, tmp_path):
    scene.node("8Gi")
    pod = scene.running_pod("8Gi", uses="5Gi")
    pod.lease.wait(lambda: pod.lease.status.get("usedMiB") == 5120)
    pod.play(uses="1Gi")
    pod.lease.wait(lambda: pod.lease.status.get("usedMiB") == 1024)
    pod.delete()
    pod.lease.wait_phase("Ended")
    assert "seen to use on a card is 5Gi" in Cli(scene, tmp_path)("why", pod.name)


def test_a_dry_run_foresees_budgets_and_the_homeless_and_as_impersonates(scene, tmp_path):
    node = scene.node("16Gi")
    pods = [scene.running_pod("6Gi", labels={"app": "web"}), scene.running_pod("4Gi")]
    scene.node("8Gi")
    budget, cli = scene.budget({"app": "web"}, protects=1, minAvailable=1), Cli(scene, tmp_path)
    foreseen = {
        each["holder"]["name"]: each["notes"][0] for each in cli.data("drain", node.name, "--dry-run")["foreseen"]
    }
    assert foreseen == {
        pods[0].name: f"blocked: PodDisruptionBudget {budget.name} allows no more",
        pods[1].name: "nowhere to go",
    }
    assert "nowhere to go" in cli("drain", node.name, "--dry-run")
    user = grant_role(scene, "view")
    assert cli.data("--as", user, "top")["namespace"] == scene.namespace
    assert cli.data("top", "--as", "x", "--as-group", "a", "--as-group", "system:masters").get("namespace") is None
