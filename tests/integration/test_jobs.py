"""What Kubernetes' own Job controller makes of the pods that gpulease ends."""

import json

import pytest

from gpulease.kube.api import PODS
from gpulease.model.names import INTERRUPTED_CONDITION, TRANSLATE_LABEL
from gpulease_webhook.jobs import has_our_policy
from tests.support.scene import JOBS
from tests.support.waiting import eventually, eventually_equal


def job_body(scene, memory="8Gi", *, job=None, **options):
    pod = scene.pod_body(memory, **options)
    template = {"metadata": {key: pod["metadata"][key] for key in ("labels", "annotations")}, "spec": pod["spec"]}
    spec = {"backoffLimit": 0, "template": template} | (job or {})
    metadata = {"name": "train", "namespace": pod["metadata"]["namespace"]}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def next_pod(scene, *earlier):
    known = {pod.uid for pod in earlier}
    return eventually(lambda: [pod for pod in scene.find(PODS, "job-name=train") if pod.uid not in known])[0]


def kubectl(scene, body, *command):
    result = scene.cluster.kubectl(*command, "-f", "-", stdin=json.dumps(body))
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.mark.parametrize("cause", ["Reclaimed", "Preempted", "Drained", "GPUFailed"])
def test_an_interruption_is_no_failure(scene, cause):
    node = scene.node("8Gi")
    team = scene.team({"guaranteed": 1}) if cause == "Reclaimed" else None
    job = scene.create(JOBS, job_body(scene))
    pod = next_pod(scene).wait_running()
    if cause == "Drained":
        node.drain()
    elif cause == "GPUFailed":
        node.play(failed_cards="0")
    else:
        scene.running_pod("8Gi", **{"namespace": team.home} if team else {"priority": 10})
    pod.lease.wait_phase("Ended", cause)
    next_pod(scene, pod)
    assert (job.status.get("failed"), job.condition("Failed")) == (None, {})


@pytest.mark.parametrize("cause", ["Expired", "OverBudget"])
def test_an_ending_that_is_the_pods_own_fault_counts(scene, cause):
    scene.node("16Gi")
    scene.running_pod("8Gi", uses="1Gi")
    job = scene.create(JOBS, job_body(scene, **{"ttl": "2s"} if cause == "Expired" else {"cap": False, "uses": "12Gi"}))
    next_pod(scene).lease.wait_phase("Ended", cause)
    eventually_equal(lambda: job.condition("Failed").get("reason"), "BackoffLimitExceeded")


def test_a_pod_on_a_lost_node_is_replaced_and_its_memory_stays_booked(scene):
    lost = scene.node("8Gi")
    job = scene.create(JOBS, job_body(scene))
    pod, spare = next_pod(scene).wait_running(), scene.node("8Gi")
    lost.play(fault="offline")
    assert next_pod(scene, pod).wait_running().node == spare.name
    assert (job.status.get("failed"), lost.holders, pod.lease.reason) == (None, [pod.name], "NodeLost")
    lost.play(fault=None)
    scene.assert_books_right()


def test_a_pod_that_is_reprieved_answers_for_its_own_failure_again(scene):
    node = scene.node("8Gi")
    job = scene.create(JOBS, job_body(scene, labels={"app": "train"}, exit_code=1))
    pod = next_pod(scene).wait_running()
    scene.budget({"app": "train"}, protects=1, minAvailable=1)
    node.drain()
    pod.lease.wait_event("EvictionBlocked")
    node.uncordon()
    eventually_equal(lambda: pod.condition(INTERRUPTED_CONDITION)["status"], "False")
    pod.play(run_for="1s")
    eventually(lambda: job.condition("Failed"))


@pytest.mark.parametrize("again", [("apply",), ("apply", "--server-side"), ("create", "--save-config=false")])
def test_a_manifest_can_be_applied_again(scene, again):
    body = job_body(scene, job={"suspend": True, "podReplacementPolicy": "TerminatingOrFailed"} if again[1:] else {})
    kubectl(scene, body, *again)
    body["metadata"]["labels"] = {"run": "2"}
    if "create" in again:  # a controller that writes the whole spec back, without the fields that it does not know
        stored = scene.api.get(JOBS, "train", scene.namespace)
        kubectl(
            scene,
            body | {"spec": body["spec"] | {key: stored["spec"][key] for key in ("selector", "template")}},
            "replace",
        )
    else:
        kubectl(scene, body, *again)
    stored = scene.api.get(JOBS, "train", scene.namespace)
    assert (has_our_policy(stored["spec"]), stored["spec"]["podReplacementPolicy"]) == (True, "Failed")
    assert stored["metadata"]["labels"]["run"] == "2"


OWN_POLICY = {"rules": [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [42]}}]}


@pytest.mark.parametrize(
    ("written", "fix"),
    [
        ({"spec": {"restartPolicy": "OnFailure"}}, "restartPolicy: Never"),
        ({"job": {"podFailurePolicy": OWN_POLICY}}, f"ignore the condition {INTERRUPTED_CONDITION}"),
        ({"job": {"podReplacementPolicy": "TerminatingOrFailed"}}, "allows no podFailurePolicy"),
    ],
)
def test_a_job_that_cannot_have_the_policy_is_made_with_a_warning(scene, written, fix):
    body = job_body(scene, **written)
    assert fix in kubectl(scene, body, "apply")
    assert not has_our_policy(scene.api.get(JOBS, "train", scene.namespace)["spec"])


def test_only_jobs_with_gpu_pods_get_the_policy_and_none_is_ever_blocked(cluster, scene):
    def policy(memory=None, **options):
        return has_our_policy(scene.api.create(JOBS, job_body(scene, memory, **options), dry_run=True)["spec"])

    foreign = {"containers": [{"name": "main", "image": "none", "resources": {"limits": {"nvidia.com/gpu": "1"}}}]}
    translating = scene.new_namespace({TRANSLATE_LABEL: "true"})
    assert [policy(), policy(spec=foreign), policy(spec=foreign, namespace=translating)] == [False, False, True]
    cluster.stop("webhook")
    assert not policy("8Gi")
