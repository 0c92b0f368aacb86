"""Guarantees, limits, borrowing and the fair queue, on a real control plane."""

from collections import Counter

import pytest

from gpulease.kube.api import PODS
from gpulease.kube.errors import ApiError
from tests.support.cli import Cli
from tests.support.scene import at_once
from tests.support.waiting import consistently, eventually, eventually_equal


def report(team):
    return tuple(team.status[key] for key in ("guaranteed", "used", "borrowed", "waiting"))


def borrowed(pod):
    return pod.lease.wait_active().status.get("borrowed", False)


def test_idle_cards_are_borrowed_and_reclaimed_whatever_the_priority(scene, tmp_path):
    scene.node("16Gi", "16Gi")
    gpulease, second = Cli(scene, tmp_path), scene.new_namespace({"team": scene.id})
    owners = scene.team({"models": ["A100"], "guaranteed": 1.5}, namespaceSelector={"matchLabels": {"team": scene.id}})
    guests = scene.team({"guaranteed": 0.5})
    kept = scene.running_pod("8Gi", namespace=guests.home, priority=100)
    parks = scene.running_pod("8Gi", namespace=guests.home, priority=100, park=True, policy="pack")
    whole = scene.running_pod(gpus=1, namespace=guests.home, priority=100, stop_delay="2s")
    eventually_equal(lambda: [borrowed(pod) for pod in (kept, parks, whole)], [False, True, True])
    eventually_equal(lambda: report(guests), ("0.5", "2", "1.5", 0))
    assert "It is borrowed" in gpulease("why", whole.name, "-n", guests.home)

    first = scene.pod(gpus=1, namespace=owners.home)
    whole.lease.wait_phase("Revoking", "Reclaimed")
    replacement = scene.pod(gpus=1, namespace=guests.home, priority=100)
    first.wait_running()
    scene.running_pod("8Gi", namespace=second)
    assert "Reclaimed" in parks.wait_event("Parked")["message"]
    replacement.wait_pending("WaitingForMemory")
    scene.pod("8Gi", namespace=second, priority=0).wait_pending("WaitingForMemory")
    consistently(lambda: not any(pod.told_to_stop for pod in (kept, parks, first)), 2)

    eventually_equal(lambda: report(owners), ("1.5 A100", "1.5 A100", "0", 1))
    assert "1.5 A100" in scene.cluster.kubectl("get", "gputeams").stdout
    teams = {team["name"]: [each["name"] for each in team["holders"]] for team in gpulease.data("top", "-A")["teams"]}
    assert teams[guests.name] == [kept.name, parks.name] and owners.name in gpulease("top", "-A")
    why = gpulease("why", replacement.name, "-n", guests.home)
    assert "beyond the guarantee" in why and "PriorityClass" not in why
    scene.assert_books_right()


def test_reclaim_frees_only_cards_that_the_request_can_use_and_a_budget_forbids_it(scene):
    near, far = scene.node("16Gi"), scene.node("16Gi")
    team = scene.team({"guaranteed": 2})
    protected = scene.running_pod(gpus=1, on=near, labels={"app": "web"})
    elsewhere = scene.running_pod(gpus=1, on=far)
    budget = scene.budget({"app": "web"}, protects=1, minAvailable=1)
    pod = scene.pod(gpus=1, on=near, namespace=team.home).wait_pending("WaitingForMemory")
    consistently(lambda: not (protected.told_to_stop or elsewhere.told_to_stop), 2)
    budget.delete()
    pod.wait_running()
    assert protected.told_to_stop and not elsewhere.told_to_stop


def test_under_a_race_exactly_as_many_win_as_the_limit_allows(cluster, scene):
    nodes = [scene.node("16Gi", "16Gi") for _ in range(2)]
    team = scene.team({"limit": 1.25})
    pods = scene.unscheduled_pods(12, "4Gi", namespace=team.home)
    binds = [
        lambda at=at, pod=pod: cluster.extenders[at % 2].bind(pod, nodes[at // 2 % 2]) for at, pod in enumerate(pods)
    ]
    assert at_once(*binds).count("") == 5
    scene.assert_books_right()
    eventually_equal(lambda: sorted(team.status["charges"]), sorted(pod.grant_id for pod in pods if pod.node))


def test_a_limit_is_by_model_holds_for_a_growth_and_stands_beside_a_quota(scene, tmp_path):
    scene.node("80Gi", "80Gi")
    scene.node("24Gi", model="L4")
    team = scene.team({"models": ["A100"], "guaranteed": 0.5, "limit": 0.5})
    scene.quota("70Gi", namespace=team.home)
    first = scene.running_pod("20Gi", namespace=team.home)
    second = scene.running_pod("20Gi", namespace=team.home)
    third = scene.running_pod("20Gi", namespace=team.home)
    assert first.node == second.node != third.node, "its guarantee first, and then what the limit leaves"
    scene.pod("20Gi", namespace=team.home).wait_pending("WaitingForQuota").delete()
    third.delete()
    scene.pod("60Gi", namespace=team.home).wait_pending("ExceedsTeamLimit")
    waiter = scene.pod("8Gi", models="A100", namespace=team.home).wait_pending("WaitingForTeamLimit")
    assert "raise that limit to 0.6" in Cli(scene, tmp_path)("why", waiter.name, "-n", team.home)

    first.lease.wait_active().patch({"spec": {"memory": "28Gi"}})
    eventually_equal(lambda: first.lease.condition("Resizing").get("reason"), "WaitingForTeamLimit")
    team.patch({"spec": {"gpus": [{"models": ["A100"], "limit": 0.7}]}})
    waiter.wait_running()
    eventually_equal(lambda: sum(each["A100"] for each in team.status["charges"].values()), 700_000)


def test_without_a_team_the_smallest_model_that_serves_is_taken(scene):
    scene.node("80Gi", "80Gi")
    small = scene.node("24Gi", "24Gi", "24Gi", "24Gi", model="L4")
    scene.quota("160Gi")
    assert {scene.running_pod(gpus=1).node for _ in range(4)} == {small.name}


def test_one_teams_sweep_does_not_keep_another_waiting(scene, tmp_path):
    scene.node("8Gi", "8Gi")
    sweepers, others = scene.team(), scene.team()
    running = [scene.running_pod(gpus=1, namespace=sweepers.home, ttl=ttl) for ttl in ("1h", "2h")]
    sweep = [pod.wait_pending("WaitingForMemory") for pod in scene.pods(6, gpus=1, namespace=sweepers.home)]
    late = scene.pod(gpus=1, namespace=others.home).wait_pending("WaitingForMemory")
    gpulease = Cli(scene, tmp_path)
    assert "number 1 of 7 in the queue." in gpulease("why", late.name, "-n", others.home)
    second = gpulease.data("top", "-A")["queue"][1]["name"]
    why = gpulease("why", second, "-n", sweepers.home)
    assert "Ahead of it: 1 of a team that borrows less." in why and f"/{running[1].name} expires" in why

    consistently(lambda: not any(pod.told_to_stop for pod in running), 1)  # fairness alone evicts nobody
    running[0].delete()
    late.wait_running()
    assert not any(pod.node for pod in sweep)


def test_an_idle_holder_yields_to_its_own_full_quota_only_if_that_opts_in(scene, tmp_path):
    scene.node("80Gi", "80Gi", "80Gi")
    quota = scene.quota("160Gi")
    idle = [scene.running_pod(gpus=1, yield_when_idle="1s", idle=True) for _ in range(2)]
    pod = scene.pod("20Gi").wait_pending("WaitingForQuota")
    assert "spec.preemptWithin" in Cli(scene, tmp_path, "view")("why", pod.name)
    consistently(lambda: not any(each.told_to_stop for each in idle), 3)
    quota.set(preemptWithin=True)
    pod.wait_running()
    eventually_equal(lambda: Counter(each.lease.reason for each in idle), {"Yielded": 1, "Granted": 1})
    scene.assert_books_right()


def test_lower_priorities_on_other_nodes_give_way_under_a_full_limit_and_no_more_than_needed(scene):
    small, large = [scene.node("16Gi") for _ in range(3)], scene.node("16Gi", "16Gi")
    team = scene.team({"limit": 3})
    lower = [scene.running_pod(gpus=1, on=node, namespace=team.home, stop_delay="1s") for node in small]
    hopeless = scene.pod(gpus=2, on=small[0], namespace=team.home, priority=10).wait_pending("NeverFits")
    reservation = scene.reservation(gpus=2, on=large, namespace=team.home, priority=10)
    eventually(lambda: any(pod.told_to_stop for pod in lower))
    replacement = scene.pod(gpus=1, namespace=team.home)
    reservation.wait_active()
    eventually_equal(lambda: Counter(pod.lease.reason for pod in lower), {"Preempted": 2, "Granted": 1})
    assert not replacement.wait_pending("WaitingForTeamLimit").node and not hopeless.node
    scene.assert_books_right()


def test_defaults_and_the_longest_ttl(scene):
    scene.node("16Gi")
    defaults = {"ttl": "8h", "yieldWhenIdle": "30m", "park": True}
    scene.team(namespaces=[scene.namespace], defaults=defaults, maxTtl="7d")

    def admitted(**request):
        written = scene.api.create(PODS, scene.pod_body("1Gi", **request), dry_run=True)["metadata"]["annotations"]
        return [written.get(f"gpulease.io/{key}") for key in ("ttl", "yield-when-idle", "park")]

    eventually_equal(admitted, ["8h", "30m", "true"])
    assert admitted(ttl="7d", yield_when_idle="1h", cap=False) == ["7d", "1h", None]
    assert admitted(lease="desk") == [None] * 3
    reservation = scene.reservation("1Gi").wait_active()
    assert (reservation.get()["spec"]["ttl"], reservation.get()["spec"]["yieldWhenIdle"]) == ("8h", "30m")
    changes = [lambda ttl=ttl: reservation.patch({"spec": {"ttl": ttl}}) for ttl in ("8d", None)]
    for too_long in (lambda: admitted(ttl="8d"), lambda: scene.reservation("1Gi", ttl="8d"), *changes):
        with pytest.raises(ApiError, match="allows a ttl of 7d at most"):
            too_long()


def test_terms_that_cannot_hold_are_refused_or_named(scene, tmp_path):
    scene.node("16Gi", "16Gi")
    with pytest.raises(ApiError, match="guaranteed is above limit"):
        scene.team({"guaranteed": 2, "limit": 1.5})
    with pytest.raises(ApiError, match="did you mean 7s, 7m or 7h"):
        scene.team(maxTtl="7")
    first = scene.team({"guaranteed": 1}, name=f"{scene.id}-a")
    teams = {
        "Ready": first,
        "NamespaceConflict": scene.team(namespaces=[first.home], name=f"{scene.id}-b"),
        "UnknownModel": scene.team({"models": ["A10"], "guaranteed": 1}),
    }
    eventually_equal(lambda: [team.condition("Ready")["reason"] for team in teams.values()], list(teams))
    assert f"{first.name} has the namespace {first.home}" in teams["NamespaceConflict"].condition("Ready")["message"]
    assert "has UnknownModel" in Cli(scene, tmp_path).invoke("doctor").stdout
    scene.team({"models": ["a100"], "guaranteed": 1.5})
    eventually(lambda: "guaranteed 2.5 cards of A100, and there are 2" in first.condition("Ready")["message"])


def test_a_victims_guaranteed_replacement_leaves_the_room_to_its_teams_higher_priority(scene):
    scene.node("8Gi", "8Gi")
    home = scene.team({"guaranteed": 1}).home
    victim = scene.running_pod("8Gi", namespace=home, stop_delay="3s")
    large = scene.pod(gpus=2, namespace=home, priority=10)
    victim.wait_told_to_stop()
    replacement = scene.pod("8Gi", namespace=home)
    large.wait_running()
    assert (replacement.told_to_stop, replacement.node) == (False, None)


def test_a_reclaim_takes_the_smaller_card_where_the_quota_refuses_the_larger(scene):
    scene.node("16Gi", "8Gi")
    borrower, home = scene.running_pod("8Gi", priority=10), scene.team({"guaranteed": 1}).home
    scene.node("16Gi")  # here it could only ever exceed the quota
    scene.quota("8Gi", namespace=home)
    assert list(scene.running_pod(gpus=1, namespace=home).devices.values()) == [8192]
    assert borrower.lease.reason == "Reclaimed"


def test_an_owner_reclaims_a_card_and_the_cpus_that_it_needs(scene):
    scene.node("8Gi", cpu=64)
    owner = scene.team({"guaranteed": 1})
    borrower = scene.running_pod(gpus=1, cpu=60)
    scene.running_pod(gpus=1, cpu=8, namespace=owner.home)
    borrower.lease.wait_phase("Ended", "Reclaimed")
