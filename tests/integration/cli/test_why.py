"""Where a fix names a figure, the test follows it, so `why` and the filter must agree."""

import re

import pytest


def explanation(cli, name, reason):
    answer = cli.data("why", name)
    assert answer["reason"] == reason, answer
    return " ".join(answer["details"]), " ".join(answer["fixes"])


def test_a_shortage_is_given_in_figures_and_the_size_it_offers_is_exact(scene, gpulease):
    node = scene.node("16Gi")
    scene.running_pod("10001Mi", name="big", ttl="2h", priority=7)
    scene.pod("8Gi", name="late").wait_pending("WaitingForMemory")
    lines = gpulease("why", "late").splitlines()
    assert re.fullmatch(rf"Pod {scene.namespace}/late has waited \w+ for 8Gi: WaitingForMemory", lines[0])
    assert f"  {node.name}, GPU 0: 6383Mi of 16Gi is free, 1809Mi too little." in lines
    assert f"    Held by {scene.namespace}/big (10001Mi)." in lines
    scene.priority_class(8)
    _, fixes = explanation(gpulease, "late", "WaitingForMemory")
    assert "Ask for 6383Mi or less" in fixes and "use the PriorityClass " in fixes
    assert re.search(rf"Wait (2h|1h5\dm): it fits once {scene.namespace}/big expires", fixes)
    scene.pod("6384Mi").wait_pending("WaitingForMemory")
    scene.running_pod("6383Mi")


@pytest.mark.parametrize(
    ("request_", "reason", "detail", "fix"),
    [
        ({"memory": "24Gi"}, "NeverFits", "The largest card has 16Gi", "Ask for 16Gi or less"),
        ({"memory": "12Gi", "gpus": 2}, "NeverFits", "2 cards have 8Gi", "Ask for 8Gi or less"),
        ({"gpus": 3}, "NeverFits", "the most on one node is 2", "Ask for 2 GPUs or fewer"),
        ({"memory": "1Gi", "models": "A10"}, "NoMatchingGPU", "2 x A100", "A10 is not A100"),
        ({"memory": "1Gi", "compute": 50}, "WaitingForCompute", "30% of its compute is free", "30% compute or less"),
        ({"lease": "absent"}, "WaitingForReservation", "has no GPULease absent", "reserve absent --memory"),
    ],
)
def test_it_agrees_with_the_filter(scene, gpulease, request_, reason, detail, fix):
    scene.node("16Gi", "8Gi")
    scene.running_pod("1Gi", gpus=2, compute=70)
    pod = scene.pod(**request_).wait_pending(reason)
    details, fixes = explanation(gpulease, pod.name, reason)
    assert detail in details and fix in fixes


def test_a_quota_is_explained_to_a_member_as_to_an_admin(scene, gpulease, member):
    scene.node("80Gi")
    quota = scene.quota("10Gi", name="team")
    scene.running_pod("6Gi", name="holder").lease.wait_active()
    pod = scene.pod("8Gi").wait_pending("WaitingForQuota")
    for cli in (gpulease, member):
        details, fixes = explanation(cli, pod.name, "WaitingForQuota")
        assert "The GPUQuota team allows 10Gi, of which 6Gi is taken; this needs 8Gi." in details
        assert "4Gi or less" in fixes and "spec.memory of team to 14Gi" in fixes and "holder (6Gi)" in fixes
    quota.set(memory="14Gi")
    pod.wait_running()


def test_a_member_gets_the_reason_without_other_teams_names(scene, member):
    scene.node("8Gi")
    scene.running_pod("6Gi", name="secret", namespace=scene.new_namespace())
    pod = scene.pod("4Gi").wait_pending("WaitingForMemory")
    details, _ = explanation(member, pod.name, "WaitingForMemory")
    assert "may not read GPULedgers" in details and "secret" not in details


def test_a_cordon_and_a_taint_are_named(scene, gpulease):
    cordoned, tainted = scene.node("8Gi"), scene.node("8Gi", taints=[{"key": "mine", "effect": "NoSchedule"}])
    cordoned.cordon()
    for waiter in (scene.pod("1Gi").lease, scene.reservation("1Gi")):
        details, fixes = explanation(gpulease, waiter.wait_pending("GPUsUnavailable").name, "GPUsUnavailable")
        assert f"{cordoned.name}, GPU 0: cordoned." in details and f"uncordon {cordoned.name}" in fixes
        assert f"Let it use {tainted.name}, where it fits now but the taint mine is not tolerated." in fixes


def test_a_cause_outside_gpulease_is_not_blamed_on_gpus(scene, gpulease):
    node = scene.node("8Gi", cpu=1, labels={"rack": "3"})
    details, _ = explanation(gpulease, scene.pod("1Gi", cpu=2).wait_unschedulable().name, "Unschedulable")
    assert f"There is GPU room on {node.name}." in details and "Insufficient cpu" in details

    terms = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "rack", "operator": "Gt", "values": ["3"]}]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
    pod = scene.pod("1Gi", spec={"affinity": affinity}).wait_unschedulable()
    assert "the node affinity does not match" in explanation(gpulease, pod.name, "Unschedulable")[0]

    gated = scene.pod("1Gi", spec={"schedulingGates": [{"name": "queue"}]})
    assert "scheduling gate queue" in explanation(gpulease, gated.name, "SchedulingGated")[0]
    assert "gpulease.io/memory" in explanation(gpulease, scene.pod().name, "NotManaged")[1]


def test_with_the_scheduler_and_operator_down_it_points_to_doctor(scene, gpulease):
    scene.node("8Gi")
    scene.cluster.stop("scheduler", "operator")
    assert "gpulease doctor" in explanation(gpulease, scene.pod("1Gi").name, "Scheduling")[1]


def test_both_sides_of_a_preemption(scene, gpulease):
    node = scene.node("8Gi")
    victim = scene.running_pod("8Gi", name="victim", stop_delay="1h", spec={"terminationGracePeriodSeconds": 3600})
    urgent = scene.pod("8Gi", priority=10)
    victim.lease.wait_phase("Revoking", "Preempted")
    assert "victim (8Gi, priority 0)" in explanation(gpulease, urgent.name, "WaitingForPreemption")[0]
    assert f"It keeps 8Gi on {node.name} until" in explanation(gpulease, "victim", "Preempted")[0]
    victim.play(stop_delay="0")
    victim.wait_gone().lease.wait_phase("Ended")
    details, fixes = explanation(gpulease, "pod/victim", "Preempted")
    assert f"It held 8Gi on {node.name} for" in details and "higher PriorityClass" in fixes


def test_a_running_pod_over_its_grant_and_an_expired_reservation(scene, member):
    scene.node("16Gi")
    lease = scene.running_pod("2Gi", name="greedy", cap=False, uses="3Gi").lease
    lease.wait(lambda: lease.condition("OverBudget").get("status") == "True" and lease.status.get("usedMiB"))
    details, fixes = explanation(member, "greedy", "Granted")
    assert "2Gi granted, 3Gi used" in details and "Ask for more memory" in fixes
    short = scene.reservation("1Gi", ttl="1s").wait_phase("Ended")
    assert "Its ttl was 1s." in explanation(member, short.name, "Expired")[0]


def test_a_pod_at_the_start_gate_has_its_grant_and_names_whom_it_waits_for(scene, member):
    scene.node("16Gi")
    scene.running_pod("2Gi", name="loading", serial_start=True, ready_after="1h")
    pod = scene.pod("2Gi", serial_start=True)
    pod.wait(lambda: "serial-start" in str(pod.status))
    assert re.search("serial-start: waiting for .*loading", explanation(member, pod.name, "Granted")[0])


def test_a_pod_too_large_for_its_reservation(scene, gpulease):
    node = scene.node("16Gi")
    scene.reservation("4Gi", name="desk").wait_active()
    pod = scene.pod("6Gi", lease="desk").wait_pending("ExceedsReservation")
    assert f"desk holds 4Gi on {node.name}" in explanation(gpulease, pod.name, "ExceedsReservation")[0]


def test_finding_what_to_explain(scene, gpulease):
    scene.node("8Gi")
    assert gpulease("why") == f"Nothing waits for a GPU in the namespace {scene.namespace}.\n"
    scene.pod("9Gi", name="trainer").wait_pending("NeverFits")
    far = scene.pod("9Gi", name=f"far-{scene.id}", namespace=scene.new_namespace()).wait_pending("NeverFits")
    assert [each["holder"]["name"] for each in gpulease.data("why")] == ["trainer"]
    assert gpulease.data("why", far.name, "-A")["holder"]["namespace"] == far.namespace
    assert "did you mean trainer?" in gpulease.error("why", "trianer")
    assert "a namespace goes after -n" in gpulease.error("why", "team/trainer")
    for odd in ("a,b=c", "..", "\x1b[2J", "x" * 300):
        assert "is not a name" in gpulease.error("why", odd)
