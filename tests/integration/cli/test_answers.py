"""`why`, `top`, `doctor` and the metrics give the true cause, and hide nothing that matters."""

import re
import shlex

import pytest

from gpulease.kube.api import HISTORIES, PODS
from gpulease_sandbox.nodes.description import CardSpec
from tests.support.waiting import consistently, eventually, eventually_equal


def said(cli, *arguments):
    return " ".join(cli(*arguments).split())


def test_a_full_quota_and_full_cards_are_both_named(scene, gpulease):
    scene.node("16Gi")
    scene.quota("12Gi")
    scene.running_pod("8Gi")
    pod = scene.pod("6Gi").wait_pending("WaitingForQuota")
    assert "room in both" not in said(gpulease, "why", pod.name)

    scene.running_pod("6Gi", name="other", namespace=scene.new_namespace())
    text = said(gpulease, "why", pod.name)
    assert "raise spec.memory" in text and "room in both" in text and "other (6Gi)" in text
    scene.running_pod(re.search(r"Ask for (\w+) or less", text)[1])


def test_a_gang_is_told_of_a_model_that_no_node_has_and_of_a_job_that_is_too_small(scene, gpulease):
    scene.node("16Gi")
    member = scene.gang(2, "1Gi", models="H200")[0]
    member.gang.wait_pending("NoMatchingGPU")
    text = said(gpulease, "why", member.name)
    assert "The cards are 1 x A100" in text and "Name a model that exists" in text

    job = scene.job(2, "1Gi", gang_size=4)
    job.gang.wait_pending("MissingMembers")
    text = said(gpulease, "why", f"job/{job.name}")
    assert "makes only 2 at a time" in text and "parallelism" in text


@pytest.mark.chart_values("mig.enabled=true")
def test_free_mig_instances_are_named_with_what_would_fit_them(scene, gpulease):
    scene.node(CardSpec("A100", 81920, mig=("1g.10gb", "2g.20gb")))
    pod = scene.pod(gpus=1).wait_pending("NoMatchingGPU")
    text = said(gpulease, "why", pod.name)
    assert "room on 2 MIG instances" in text
    scene.running_pod(gpus=1, models=re.search(r"gpulease.io/models: (\S+)", text)[1])


def test_a_wake_and_a_growth_that_wait_are_in_the_queue_and_the_metrics(cluster, scene, gpulease, member):
    scene.node("16Gi")
    notebook = scene.running_pod("8Gi", name="notebook", park=True, idle=True)
    notebook.lease.wait_active()
    gpulease("park", "notebook")
    scene.running_pod("12Gi", name="urgent", priority=10)
    scene.running_pod("2Gi", name="small", priority=10).lease.wait_active()
    notebook.play(idle=False)
    gpulease("resize", "small", "--memory", "6Gi")

    for cli in (gpulease, member):
        eventually_equal(
            lambda cli=cli: [(each["name"], each["waitsTo"], each["reason"]) for each in cli.data("top")["queue"]],
            [("small", "grow", "WaitingForMemory"), ("notebook", "wake", "WaitingForMemory")],
        )
        text = said(cli, "why")
        assert "It has wanted to wake for" in text and "to grow: WaitingForMemory" in text
    for purpose in ("wake", "grow"):
        labels = {"namespace": scene.namespace, "purpose": purpose}
        assert cluster.metric("operator", "gpulease_stalled_leases", **labels) == 1
        assert cluster.metric("operator", "gpulease_longest_stall_seconds", **labels) > 0

    gpulease(*shlex.split(re.search(r"To stop waiting: gpulease (.*)", gpulease("why", "small"))[1]))
    eventually_equal(lambda: [each["name"] for each in gpulease.data("top")["queue"]], ["notebook"])


def test_why_explains_a_workload_whose_pods_and_leases_are_gone(scene, member):
    scene.node("16Gi")
    job = scene.deployment(1, "12Gi", uses="5Gi")
    (pod,) = eventually(lambda: scene.find(PODS))
    eventually(lambda: pod.lease.exists and pod.lease.status.get("peakMiB"))
    scene.running_pod("12Gi", name="urgent", priority=10)
    pod.lease.wait_phase("Ended", "Preempted")
    job.delete()
    eventually(lambda: pod.name in str(scene.api.items(HISTORIES, scene.namespace)))
    pod.lease.delete()

    for name in (f"deploy/{job.name}", pod.name):
        text = said(member, "why", name)
        assert "Preempted" in text and "for urgent" in text and "use on a card is 5Gi" in text


def test_utilisation_shows_the_noisy_neighbour_and_causes_no_steady_write(scene, gpulease, member):
    node = scene.node("16Gi")
    scene.running_pod("4Gi", name="quiet", utilisation=8)
    noisy = scene.running_pod("4Gi", name="noisy", utilisation=72)

    def shown(cli):
        return {each["name"]: each.get("utilisation") for each in cli.data("top")["nodes"][0]["gpus"][0]["holders"]}

    eventually_equal(lambda: shown(member), {"quiet": 10, "noisy": 70})
    assert shown(gpulease) == shown(member) and "70% busy" in gpulease("top")
    eventually(lambda: "With its neighbours' work" in gpulease("why", "quiet"))
    before = node.grants
    noisy.play(utilisation=80)
    consistently(lambda: node.grants == before, 3)


def test_a_tenant_sees_the_use_of_gang_members_and_is_not_shown_an_empty_cluster(scene, member):
    scene.node("16Gi")
    text = said(member, "top")
    assert "holds no GPU memory" in text and "0 GPUs" not in text
    scene.gang(2, "4Gi", uses="3Gi")
    eventually(lambda: "8Gi booked, 6Gi used" in said(member, "top"))


def test_doctor_names_the_pod_that_overuses(scene, gpulease):
    node = scene.node("16Gi")
    scene.running_pod("8Gi", name="large")
    scene.running_pod("2Gi", name="greedy", cap=False, uses="5Gi")
    eventually(lambda: node.cards[0]["unaccountedMiB"])
    text = " ".join(gpulease.invoke("doctor", "--read-only").stdout.split())
    assert "/greedy (3Gi)" in text and "/large" not in text
