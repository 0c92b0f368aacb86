"""Gangs whose controller makes fewer pods than the gang's size says, or makes them in several Jobs.

The pods of a LeaderWorkerSet and of a JobSet have the labels that those controllers' sources give them.
"""

import pytest

from gpulease.kube.api import PODS, Resource
from tests.support.cli import Cli
from tests.support.neighbours import stand_in_crd
from tests.support.waiting import eventually, eventually_equal

STATEFUL_SETS = Resource("apps", "v1", "statefulsets", True)
LWS, JOB_SET = "leaderworkerset.sigs.k8s.io/", "jobset.sigs.k8s.io/"


def running(scene, labels=""):
    return [pod for pod in scene.find(PODS, labels) if pod.phase == "Running" and not pod.told_to_stop]


def template(scene, memory, **options):
    pod = scene.pod_body(memory, **options)
    return {"metadata": {key: pod["metadata"][key] for key in ("labels", "annotations")}, "spec": pod["spec"]}


@pytest.mark.parametrize("cards", [4, 8], ids=["on full cards", "with room to spare"])
@pytest.mark.parametrize("name", [{}, {"gang": "servers"}], ids=["unnamed", "named"])
def test_the_rollout_of_a_deployment_that_is_a_gang_completes(scene, cards, name):
    scene.node(*["8Gi"] * cards)
    deployment = scene.deployment(4, "8Gi", gang_size=4, **name)
    eventually_equal(lambda: len(running(scene)), 4)

    deployment.patch({"spec": {"template": {"metadata": {"labels": {"version": "2"}}}}})
    eventually_equal(lambda: len(running(scene, "version=2")), 4)
    assert "StartDeadline" not in scene.describe()


def test_a_gang_that_is_scaled_down_gives_up_the_place_and_goes_on(scene):
    node = scene.node("8Gi", "8Gi", "8Gi")
    deployment = scene.deployment(3, "8Gi", gang_size=3)
    eventually_equal(lambda: len(running(scene)), 3)

    deployment.patch({"spec": {"replicas": 2}})
    eventually_equal(lambda: node.booked_mib, 2 * 8192)
    assert len(running(scene)) == 2


def test_a_job_that_kueue_has_admitted_in_part_is_a_gang_of_that_size(scene):
    scene.node("8Gi", "8Gi")
    blocker = scene.running_pod("8Gi")
    partial = {"kueue.x-k8s.io/job-min-parallelism": "2"}
    job = scene.job(2, "8Gi", gang_size=4, owner=partial)
    job.gang.wait_pending("WaitingForMemory")
    assert not any(pod.node for pod in job.members())

    blocker.delete()
    eventually_equal(lambda: len(running(scene, f"job-name={job.name}")), 2)


def test_the_workers_of_a_leader_without_a_gpu_start_together(scene):
    scene.node("8Gi", "8Gi")
    blocker = scene.running_pod("8Gi")
    labels = {LWS + "name": "llama", LWS + "group-index": "0", LWS + "group-key": "k"}
    workers = template(scene, "8Gi", labels=labels | {LWS + "worker-index": "1"}, annotations={LWS + "size": "3"})
    workers["spec"]["restartPolicy"] = "Always"
    spec = {"replicas": 2, "podManagementPolicy": "Parallel", "selector": {"matchLabels": labels}, "template": workers}
    scene.create(STATEFUL_SETS, {"metadata": {"name": "llama-0"}, "spec": spec})
    eventually(lambda: scene.find(PODS, LWS + "name"))[0].gang.wait_pending("WaitingForMemory")
    assert not running(scene, LWS + "name")

    blocker.delete()
    eventually_equal(lambda: len(running(scene, LWS + "name")), 2)


def test_a_job_set_is_one_gang(scene):
    node = scene.node("8Gi", "8Gi", "8Gi", "8Gi")
    blocker = scene.running_pod("8Gi")
    job = {"template": {"spec": {"parallelism": 2, "completions": 2, "template": template(scene, "8Gi", gang_size=2)}}}
    create = stand_in_crd(scene, "jobset.x-k8s.io", "v1alpha2", "JobSet")
    create("train", None, replicatedJobs=[job | {"name": name} for name in "ab"])
    marks = {JOB_SET + "jobset-name": "train", JOB_SET + "restart-attempt": "0"}
    first, second = (scene.job(2, "8Gi", labels=marks | {JOB_SET + "replicatedjob-name": name}) for name in "ab")
    assert first.gang.wait_pending("WaitingForMemory").name == second.gang.name
    assert node.holders == [blocker.name]

    blocker.delete()
    eventually_equal(lambda: len(running(scene, JOB_SET + "jobset-name")), 4)


def test_why_and_doctor_name_a_volcano_job_that_no_scheduler_lets_in(scene, tmp_path):
    create = stand_in_crd(scene, "batch.volcano.sh", "v1alpha1", "Job")
    create("train", None, tasks=[{"replicas": 2, "template": template(scene, "8Gi")}])
    create("no-gpu", None, tasks=[{"replicas": 2, "template": {"spec": {"containers": [{"name": "main"}]}}}])
    gpulease = Cli(scene, tmp_path)
    for said in (gpulease("why"), gpulease("why", "vcjob/train"), gpulease.invoke("doctor", "--read-only").stdout):
        assert "Volcano's own scheduler" in " ".join(said.split()) and "no-gpu" not in said
