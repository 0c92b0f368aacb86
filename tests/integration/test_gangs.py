"""Gangs on a real control plane: all of their members, or none."""

import pytest

from gpulease.kube.api import EVENTS, LEASES, PODS
from gpulease.kube.errors import ApiError
from gpulease.model.names import API_VERSION
from tests.support.cli import Cli
from tests.support.cluster import SPARES
from tests.support.neighbours import stand_in_crd
from tests.support.scene import at_once
from tests.support.waiting import consistently, eventually, eventually_equal

OTHERS = pytest.mark.chart_values("gangs.startDeadline=6s", "queue.starvationAfter=4s")


def running(pods):
    return [pod.wait_running() for pod in pods]


def bound(pods):
    return sum(bool(pod.node) for pod in pods)


def members(job, count):
    return eventually(lambda: len(found := job.members()) == count and found)


def test_two_jobs_with_room_for_one_run_in_turn(scene, tmp_path):
    nodes, quota = [scene.node(*["8Gi"] * 4) for _ in range(2)], scene.quota("1000Gi")
    first = scene.job(4, gpus=2)
    workers = running(members(first, 4))
    second = scene.job(4, gpus=2)
    second.gang.wait_pending("WaitingForMemory")
    assert [node.booked_mib for node in nodes] == [32768] * 2
    assert (bound(second.members()), quota.used_mib, len(quota.charges)) == (0, 65536, 4)
    second.members()[0].wait_pending("WaitingForGang")

    cli = Cli(scene, tmp_path)
    (waiter,) = cli.data("top")["queue"]
    assert (waiter["name"], waiter["request"], waiter["gang"]) == (second.gang.name, "8 whole GPUs for 4 members", True)
    assert cli.data("why", second.members()[0].name)["holder"]["name"] == second.gang.name
    assert "4 members with 2 whole GPUs" in cli("why")
    assert f"On {nodes[0].name}, 32Gi: job-1-" in cli("why", first.gang.name)
    assert "gang of 4" in cli("top") and "gang of 4" in Cli(scene, tmp_path, "edit")("top")
    assert "with its gang" in cli("why", workers[0].name)

    for pod in workers:
        pod.play(run_for="1s")
    running(second.members())
    first.gang.wait_phase("Ended")
    scene.assert_books_right()


def test_five_gangs_race_for_room_for_two(cluster, scene):
    cluster.start(*SPARES)
    for _ in range(3):
        scene.node("8Gi", "8Gi")
    gangs = at_once(*[lambda: scene.gang(3, gpus=1)] * 5)
    cluster.kill("operator")
    cluster.kill("extender-0")
    eventually_equal(lambda: sorted(map(bound, gangs)), [0, 0, 0, 3, 3])
    scene.assert_books_right()
    assert sorted(map(bound, gangs)) == [0, 0, 0, 3, 3]


def test_members_differ_and_go_where_kube_scheduler_accepts_them(scene):
    small, busy = scene.node("16Gi", "16Gi", cpu=1), scene.node("16Gi", "16Gi", cpu=8)
    tainted = scene.node("16Gi", "16Gi", taints=[{"key": "other", "effect": "NoSchedule"}])
    roomy, plain = scene.node("16Gi", "16Gi", "16Gi", cpu=8), scene.node(labels={"heads": "true"})
    scene.running_pod(cpu=7, on=busy)  # no GPU pod, and so in none of gpulease's own watches
    wanted = {"matchExpressions": [{"key": "heads", "operator": "Exists"}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [wanted]}}}
    terms = {"gang": "mixed", "gang_size": 4}
    pods = [scene.pod(gpus=1, cpu=2, **terms), scene.pod("50%", cpu=2, **terms), scene.pod("4Gi", cpu=2, **terms)]
    pods[0].gang.wait_message("3 of its 4 members")
    pods.append(scene.pod(spec={"affinity": affinity}, **terms))
    assert [pod.node for pod in running(pods)] == [roomy.name] * 3 + [plain.name]
    assert [each.grants for each in (small, busy, tainted)] == [[], [], []]
    assert not pods[3].lease.exists

    pods[0].gang.delete()
    for pod in pods:
        pod.wait_told_to_stop()
    scene.assert_books_right()


def test_a_gang_waits_for_cpu_and_starts_when_another_pod_frees_it(scene):
    hog = scene.running_pod(cpu=3, on=scene.node("16Gi", cpu=4))
    gang = scene.gang(2, "4Gi", cpu=1)
    gang[0].gang.wait_pending("Unschedulable")
    hog.delete()
    running(gang)


def test_a_gang_preempts_only_if_all_of_it_then_fits(scene):
    nodes = [scene.node("8Gi") for _ in range(3)]
    low, high = [scene.running_pod("8Gi", on=node) for node in nodes[:2]], scene.running_pod("8Gi", priority=100)
    too_large = scene.gang(3, "8Gi", priority=10)
    too_large[0].gang.wait_pending("WaitingForMemory")
    consistently(lambda: not any(pod.told_to_stop for pod in low), 2)
    running(scene.gang(2, "8Gi", priority=10))
    assert ([pod.lease.reason for pod in low], high.told_to_stop, bound(too_large)) == (["Preempted"] * 2, False, 0)
    scene.assert_books_right()


def test_a_gang_costs_all_its_members_and_is_preempted_whole(scene):
    for _ in range(3):
        scene.node("8Gi")
    gang = running(scene.gang(2, "8Gi", park=True))
    single = scene.running_pod("8Gi", priority=1)
    scene.running_pod("8Gi", priority=10)
    assert single.told_to_stop and not any(pod.told_to_stop for pod in gang)
    lease = gang[0].gang
    scene.running_pod("2Gi", priority=10)
    lease.wait_phase("Ended", "Preempted")
    assert [pod.lease.reason for pod in gang] == ["Preempted"] * 2
    scene.assert_books_right()


def test_a_budget_that_protects_part_of_a_gang_protects_all_of_it(scene):
    node, _ = scene.node("8Gi"), scene.node("8Gi")
    gang = running(scene.gang(2, "8Gi", labels={"app": "train"}))
    budget = scene.budget({"app": "train"}, protects=2, minAvailable=1)
    rival = scene.pod("8Gi", priority=10, on=node).wait_pending("WaitingForMemory")
    consistently(lambda: not any(pod.told_to_stop for pod in gang), 2)
    budget.delete()
    rival.wait_running()


def test_a_guaranteed_gang_reclaims_and_a_larger_one_only_borrows(scene):
    for _ in range(3):
        scene.node("8Gi")
    team = scene.team({"guaranteed": 2})
    borrowers = running(scene.pods(3, "8Gi", priority=100))
    beyond = scene.gang(3, "8Gi", namespace=team.home)
    beyond[0].gang.wait_pending("WaitingForMemory")
    inside = running(scene.gang(2, "8Gi", namespace=team.home))
    assert (sorted(pod.lease.reason for pod in borrowers), bound(beyond)) == (["Granted", "Reclaimed", "Reclaimed"], 0)
    assert (inside[0].gang.status["team"], inside[0].gang.status.get("borrowed")) == (team.name, None)


def test_a_replacement_gets_its_predecessors_place_and_further_pods_run_alone(scene):
    node = scene.node("8Gi", "8Gi", "8Gi")
    first, second = running(scene.gang(2, "8Gi"))
    terms, devices, lease = {"gang": "gang-1", "gang_size": 2}, second.devices, first.gang
    extra = scene.running_pod("4Gi", **terms)
    assert "runs already" in extra.wait_event("RunsAlone")["message"]
    extra.delete()
    extra.wait_gone()
    second.delete()
    second.wait_gone()
    filler, rival = scene.running_pod("8Gi"), scene.pod("8Gi").wait_pending("WaitingForMemory")
    assert scene.running_pod("8Gi", **terms).devices == devices
    assert (rival.node, lease.phase, filler.node) == (None, "Active", node.name)


def test_the_last_few_pods_of_a_job_run_alone(scene):
    scene.node("8Gi", "8Gi", "8Gi")
    job = scene.job(3, "8Gi", run_for="1s", job={"completions": 4})
    job.wait(lambda: job.status.get("succeeded") == 4)
    scene.assert_books_right()


def test_a_gang_outlives_its_ledger_and_goes_whole_with_a_lost_node(scene):
    nodes = [scene.node("8Gi") for _ in range(2)]
    gang = running(scene.gang(2, "8Gi"))
    lease, before = gang[0].gang, nodes[0].holders
    nodes[0].ledger.delete()
    eventually_equal(lambda: nodes[0].holders, before)
    consistently(lambda: lease.phase == "Active" and not any(pod.told_to_stop for pod in gang), 1)
    nodes[0].play(fault="offline")
    lease.wait_phase("Ended", "NodeLost")
    assert all(pod.told_to_stop for pod in gang) and nodes[1].grants == []


def test_what_cannot_start_says_so(scene):
    scene.node("8Gi", "8Gi")
    scene.gang(3, "8Gi")[0].gang.wait_pending("NeverFits").wait_event("NeverFits")
    odd = [scene.pod("1Gi", gang="odd", gang_size=size) for size in (2, 3)]
    assert f"2 on {odd[0].name} and 3 on {odd[1].name}" in odd[0].gang.wait_pending("InvalidRequest").status["message"]
    scene.quota(leases=1)
    scene.gang(2, "1Gi")[0].gang.wait_pending("ExceedsQuota")
    with pytest.raises(ApiError, match="512 members at most"):
        scene.pod("1Gi", gang="huge", gang_size=513)
    with pytest.raises(ApiError, match="only the gpulease operator creates a gang's lease"):
        body = {"apiVersion": API_VERSION, "kind": "GPULease", "metadata": {"name": "mine"}, "spec": {"gang": True}}
        scene.create(LEASES, body)


def test_a_pod_that_kueue_gates_is_left_to_kueue(scene):
    node = scene.node("8Gi")
    gang = scene.gang(2, "4Gi", spec={"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]})
    gang[0].gang.wait_message("kueue.x-k8s.io/admission holds 2")
    assert node.grants == []
    for pod in gang:
        pod.patch({"spec": {"schedulingGates": [{"name": "gpulease.io/gang"}]}})
    running(gang)


def test_a_volcano_job_runs_singly_unless_other_markers_are_read(scene):
    scene.node("8Gi")
    resources = {"limits": {"volcano.sh/vgpu-number": "1", "volcano.sh/vgpu-memory": "1024"}}
    options = {"namespace": scene.new_namespace({"gpulease.io/translate": "true"})}
    options["spec"] = {"containers": [{"name": "main", "image": "none", "resources": resources}]}
    scene.running_pod(annotations={"scheduling.k8s.io/group-name": "absent"}, **options)


@OTHERS
def test_a_member_that_cannot_be_bound_takes_the_gang_down_and_it_starts_again(scene):
    nodes = [scene.node("8Gi") for _ in range(2)]
    terms, volumes = (
        {"gang": "late", "gang_size": 2},
        [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    )
    good, bad = scene.pod("8Gi", **terms), scene.pod("8Gi", spec={"volumes": volumes}, **terms)
    good.wait_running()
    said = bad.gang.wait_pending("StartDeadline").status["message"]
    assert f"{bad.name} was not bound" in said and 'persistentvolumeclaim "data" not found' in said
    assert (good.lease.reason, [node.grants for node in nodes]) == ("StartDeadline", [[], []])
    lease = bad.gang
    again = scene.pod("8Gi", **terms)
    bad.delete()
    running([again, scene.pod("8Gi", **terms)])
    lease.wait(lambda: lease.status["gang"].keys() == {"size", "places"})


@OTHERS
def test_a_gang_that_is_bound_one_by_one_has_longer_and_blames_the_member_whose_turn_it_was(scene):
    zone = "topology.kubernetes.io/zone"
    for name in ("east", "west"):
        scene.node("8Gi", labels={zone: name})
    spec = {
        "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": zone, "whenUnsatisfiable": "DoNotSchedule"}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "absent"}}],
    }
    status = scene.gang(2, "8Gi", spec=spec)[0].gang.wait_pending("StartDeadline").status
    assert "within 8s" in status["message"] and 'persistentvolumeclaim "absent" not found' in status["message"]
    assert len(status["gang"]["avoid"]) == 1


@OTHERS
def test_too_few_members_is_said(scene, tmp_path):
    pod = scene.pod("1Gi", gang="few", gang_size=2)
    assert pod.gang.wait_pending("MissingMembers").wait_event("MissingMembers")["type"] == "Warning"
    assert "podManagementPolicy: Parallel" in Cli(scene, tmp_path)("why", pod.name)


@OTHERS
def test_small_pods_use_the_room_until_the_gang_starves(scene):
    nodes = [scene.node("8Gi") for _ in range(2)]
    holder = scene.running_pod("8Gi")
    gang = scene.gang(2, "8Gi")
    gang[0].gang.wait_pending("WaitingForMemory")
    eventually(lambda: all(node.nominations for node in nodes))
    late = scene.pod("1Gi").wait_pending("WaitingForMemory")
    holder.delete()
    running(gang)
    assert late.node is None


@OTHERS
@pytest.mark.parametrize(
    ("group", "version", "marker"),
    [
        ("scheduling.x-k8s.io", "v1alpha1", {"labels": {"scheduling.x-k8s.io/pod-group": "train"}}),
        ("scheduling.volcano.sh", "v1beta1", {"annotations": {"scheduling.k8s.io/group-name": "train"}}),
        ("scheduling.run.ai", "v2alpha2", {"annotations": {"pod-group-name": "train"}}),
    ],
)
def test_a_pod_group_is_a_gang_with_its_head(scene, group, version, marker):
    scene.node("8Gi")
    namespace, create = (
        scene.new_namespace({"gpulease.io/translate": "true"}),
        stand_in_crd(scene, group, version, "PodGroup"),
    )
    create("train", namespace, minMember=3)
    workers = scene.pods(2, "4Gi", namespace=namespace, **marker)
    workers[0].gang.wait_message("2 of its 3")
    running([*workers, scene.pod(namespace=namespace, spec={"schedulerName": "volcano"}, **marker)])


@OTHERS
def test_a_leader_worker_set_is_a_gang_unless_it_could_never_be_whole(scene):
    scene.node("8Gi")
    create, prefix = (
        stand_in_crd(scene, "leaderworkerset.x-k8s.io", "v1", "LeaderWorkerSet"),
        "leaderworkerset.sigs.k8s.io/",
    )

    def member(name, **terms):
        create(name, None, **terms)
        labels = {prefix + "name": name, prefix + "group-key": name, prefix + "worker-index": "0"}
        return scene.pod("1Gi", labels=labels, annotations={prefix + "size": "2"})

    member("together", startupPolicy="LeaderCreated").gang.wait_pending("WaitingForMembers")
    for pod, cause in (
        (member("in-turn", startupPolicy="LeaderReady"), "LeaderCreated"),
        (member("exclusive", annotations={prefix + "exclusive-topology": "rack"}), "exclusive topology"),
    ):
        assert cause in pod.wait_running().wait_event("RunsAlone")["message"]


@OTHERS
def test_a_size_on_the_owner_counts_and_one_that_cannot_be_learned_is_warned_of(scene):
    scene.node("8Gi")
    unknown = scene.pod("1Gi", annotations={"scheduling.volcano.sh/group-name": "absent"})
    job = scene.job(2, "1Gi", spec={"schedulerName": "kai-scheduler"}, owner={"kai.scheduler/batch-min-member": "3"})
    job.gang.wait_message("makes only 2")
    assert "could not be learned" in unknown.wait_running().wait_event("RunsAlone")["message"]
    owner = {"apiVersion": "kubeflow.org/v1", "kind": "TFJob", "name": "tf", "uid": "1", "controller": True}
    body = scene.pod_body("1Gi", spec={"schedulerName": "kai-scheduler"})
    body["metadata"]["ownerReferences"] = [owner]
    assert "kind of controller" in scene.create(PODS, body).wait_running().wait_event("RunsAlone")["message"]


def test_a_gang_with_a_required_spread_starts_at_its_first_try(scene):
    zone = "topology.kubernetes.io/zone"
    east, west = scene.node(*["8Gi"] * 8, labels={zone: "east"}), scene.node(*["8Gi"] * 4, labels={zone: "west"})
    selector = {"matchLabels": {"app": "spread"}}
    rule = {"maxSkew": 1, "topologyKey": zone, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": selector}
    terms = {
        "gang": "spread",
        "gang_size": 8,
        "labels": {"app": "spread"},
        "spec": {"topologySpreadConstraints": [rule]},
    }
    # The larger members are seated first, so in the order of their creation two in a row go to one zone.
    pods = running([scene.pod(memory, **terms) for memory in ["8Gi", "7Gi"] * 4])
    assert sorted(pod.node for pod in pods) == [east.name] * 4 + [west.name] * 4
    events = scene.api.items(EVENTS, scene.namespace)
    assert "StartDeadline" not in {event["reason"] for event in events}
    assert [event["message"] for event in events if "topology spread" in event["message"]] == []


def test_why_and_top_give_a_gang_the_place_that_the_scheduler_does(scene, tmp_path):
    """The team is guaranteed one card, so its gang of two borrows, and comes after a younger request that does not."""
    scene.node("8Gi", "8Gi")
    scene.team({"guaranteed": 1}, namespaces=[scene.namespace])
    other = scene.team({"guaranteed": 1})
    never = {"priority": scene.priority_class(0, "Never")}
    holder = scene.running_pod(gpus=2, namespace=scene.new_namespace())
    member, _ = scene.gang(2, gpus=1, **never)
    member.gang.wait_pending("WaitingForMemory")
    younger = scene.pod(gpus=1, namespace=other.home, **never).wait_pending("WaitingForMemory")

    cli = Cli(scene, tmp_path)
    assert [waiter["name"] for waiter in cli.data("top", "-A")["queue"]] == [younger.name, member.gang.name]
    assert "number 2 of 2 in the queue" in " ".join(cli("why", member.name).split())
    holder.delete()
    younger.wait_running()
    assert not member.node
