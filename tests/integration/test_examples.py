"""Each file in manifests/examples, applied as it is. Simulated nodes pull no image and run no command."""

from collections import Counter
from pathlib import Path

import pytest
import yaml

from gpulease.kube.api import LEASES, PODS, QUOTAS, TEAMS
from gpulease.model.names import CAPPED_SLOT_RESOURCE
from tests.integration.test_parking import held
from tests.integration.test_serving import in_service
from tests.support.scene import DEPLOYMENTS, JOBS
from tests.support.waiting import consistently, eventually, eventually_equal

EXAMPLES = Path(__file__).parents[2] / "manifests" / "examples"


@pytest.fixture
def apply(scene):
    def apply(name, *edit):
        text = (EXAMPLES / f"{name}.yaml").read_text()
        assert not edit or edit[0] in text
        manifest = text.replace(*edit) if edit else text
        result = scene.cluster.kubectl("apply", "--namespace", scene.namespace, "-f", "-", stdin=manifest)
        harmless = ("of RAM was added", "matches no card")
        warnings = [each for each in result.stderr.splitlines() if not any(text in each for text in harmless)]
        assert (result.returncode, warnings) == (0, [])

    return apply


def pod_of(scene, labels, other_than=None):
    def found():
        return [pod for pod in scene.find(PODS, labels) if not other_than or pod.uid != other_than.uid]

    return eventually(found)[0]


def test_every_example_has_a_test():
    tests = Path(__file__).read_text() + Path(__file__).with_name("test_kueue.py").read_text()
    assert all(f'("{path.stem}"' in tests for path in EXAMPLES.iterdir())


def test_two_vllm_servers_share_a_card_under_the_cap(scene, apply):
    scene.node("40Gi", "40Gi")
    apply("two-vllm-servers")
    chat, code = (pod_of(scene, f"app={name}").wait_running() for name in ("chat", "code"))
    assert chat.devices.keys() == code.devices.keys()
    assert [pod.devices[uuid] for pod in (chat, code) for uuid in pod.devices] == [24576, 12288]
    for pod in (chat, code):
        (container,) = pod.get()["spec"]["containers"]
        assert CAPPED_SLOT_RESOURCE in container["resources"]["limits"]


def test_the_notebook_yields_once_idle_and_comes_back(scene, apply):
    scene.node("16Gi")
    apply("idle-notebook", "yield-when-idle: 30m", "yield-when-idle: 1s")
    notebook = pod_of(scene, "app=notebook").wait_running()
    rival = scene.pod("16Gi").wait_pending("WaitingForMemory")
    consistently(lambda: not notebook.told_to_stop, 3)
    notebook.play(idle=True)
    rival.wait_running()
    notebook.lease.wait_phase("Ended", "Yielded")
    again = pod_of(scene, "app=notebook", other_than=notebook).wait_pending("WaitingForMemory")
    rival.delete()
    again.wait_running()


def test_the_job_takes_two_whole_cards_of_its_model_and_gives_them_back(scene, apply):
    scene.node("16Gi", "16Gi", model="T4")
    node = scene.node("80Gi", "80Gi", model="NVIDIA H100 80GB HBM3")
    apply("multi-gpu-job")
    pod = pod_of(scene, "job-name=train").wait_running()
    assert pod.devices == {node.uuid(0): 81920, node.uuid(1): 81920}
    pod.play(run_for="1s")
    (job,) = scene.find(JOBS)
    job.wait(lambda: job.status.get("succeeded") and not node.grants)


def test_the_reservation_lets_a_rollout_through_a_full_card(scene, apply):
    node = scene.node("24Gi")
    apply("reservation")
    old = pod_of(scene, "app=server").wait_running()
    rival = scene.pod("8Gi").wait_pending("WaitingForMemory")
    (deployment,) = scene.find(DEPLOYMENTS)
    deployment.patch({"spec": {"template": {"metadata": {"labels": {"version": "2"}}}}})
    new = pod_of(scene, "version=2").wait_running()
    old.wait_gone()
    assert (new.devices, node.booked_mib, rival.node) == ({node.uuid(): 10240}, 20480, None)
    assert any(lease.name == "serving" and lease.renew() for lease in scene.find(LEASES))


def test_the_quota_holds_back_its_own_team_only(scene, apply):
    scene.node("80Gi", "80Gi", "80Gi")
    apply("team-quota")
    first = scene.running_pod("80Gi")
    second = scene.pod("48Gi").wait_pending("WaitingForQuota")
    scene.running_pod("80Gi", namespace=scene.new_namespace())
    first.delete()
    second.wait_running()
    assert scene.find(QUOTAS)[0].used_mib == 48 * 1024


def test_ten_notebooks_share_one_card(scene, apply):
    node = scene.node("24Gi")
    apply("parked-notebooks", "yield-when-idle: 2m", 'yield-when-idle: 1s\n        sandbox.gpulease.io/idle: "true"')
    eventually(lambda: Counter(lease.phase for lease in scene.find(LEASES)) == {"Parked": 9, "Active": 1}, timeout=120)
    assert [pod.phase for pod in scene.find(PODS)] == ["Running"] * 10 and node.booked_mib == 20480


def test_the_job_is_parked_for_an_urgent_pod_and_goes_on(scene, apply):
    scene.node("40Gi")
    apply("parked-job")
    job = pod_of(scene, "app=finetune").wait_running()
    assert job.get()["spec"]["containers"][0]["resources"]["requests"]["memory"] == "38Gi"
    urgent = scene.running_pod("20Gi", priority=10)
    job.lease.wait_phase("Parked")
    urgent.delete()
    job.lease.wait_active()


def test_the_teams_have_their_guarantees(scene, apply):
    scene.node(*["80Gi"] * 8)
    scene.node(*["24Gi"] * 8, model="L4")
    apply("teams", "research, research-dev", f"{scene.new_namespace()}, {scene.new_namespace()}")

    def said():
        statuses = (team.get("status", {}) for team in scene.api.items(TEAMS))
        return [(each.get("guaranteed"), [c["reason"] for c in each.get("conditions", ())]) for each in statuses]

    eventually_equal(said, [("4 A100, 0.5 other", ["Ready"]), ("4 A100, 6 L4", ["Ready"])])


def test_the_ring_starts_with_all_of_its_workers(scene, apply):
    nodes = [scene.node(*["80Gi"] * 4) for _ in range(2)]
    apply("gang-job")
    eventually_equal(lambda: [pod.phase for pod in scene.find(PODS)], ["Running"] * 4)
    assert [node.booked_mib for node in nodes] == [4 * 81920] * 2
    assert pod_of(scene, "job-name=ring").gang.status["gang"]["size"] == 4


def spec_in(name):
    """For an example whose controller is not here, so that the test makes its pods."""
    return yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())["spec"]


def make_pod(scene, template, name, **metadata):
    return scene.create(
        PODS, {"metadata": {"name": name, **template["metadata"], **metadata}, "spec": template["spec"]}
    )


def test_the_master_waits_for_its_workers(scene):
    scene.node("80Gi", "80Gi")
    master, workers = spec_in("gang-pytorchjob")["pytorchReplicaSpecs"].values()
    owner = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "name": "finetune", "uid": "1", "controller": True}
    pods = [make_pod(scene, master["template"], "master", ownerReferences=[owner])]
    pods[0].gang.wait_message("1 of its 4 members")
    pods += [make_pod(scene, workers["template"], f"w{n}", ownerReferences=[owner]) for n in range(workers["replicas"])]
    assert len({uuid for pod in pods for uuid in pod.wait_running().devices}) == 2


def test_each_copy_of_the_model_starts_whole(scene):
    scene.node(*["80Gi"] * 12)
    template = spec_in("gang-leaderworkerset")["leaderWorkerTemplate"]["workerTemplate"]
    labels = {key: {"leaderworkerset.sigs.k8s.io/group-key": key} for key in "ab"}
    pods = [make_pod(scene, template, name, labels=labels[name[0]]) for name in ("a0", "b0", "a1")]
    assert [len(pod.wait_running().devices) for pod in pods[::2]] == [4, 4]
    make_pod(scene, template, "b1", labels=labels["b"]).gang.wait_pending("WaitingForMemory")


def test_a_service_sends_traffic_to_the_model_server_that_is_awake(scene, apply):
    scene.node("80Gi", "80Gi")
    apply("parked-model-server")
    eventually_equal(lambda: len(in_service(scene, "chat")), 2)
    asleep, awake = scene.find(PODS, "app=chat")
    held(asleep)
    eventually_equal(lambda: in_service(scene, "chat"), [awake.name])
