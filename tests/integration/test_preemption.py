"""Who is evicted for whom, and that the room reaches the preemptor."""

import pytest

from gpulease.kube.api import PODS
from tests.support.calls import EVICTION, LEDGER_WRITE
from tests.support.waiting import consistently, eventually, eventually_equal

SLOW = {"stop_delay": "1h", "spec": {"terminationGracePeriodSeconds": 600}}


def stopped(pods):
    return [pod for pod in pods if pod.told_to_stop]


def assert_nobody_is_evicted(pods, *nodes):
    consistently(lambda: not stopped(pods) and not any(node.nominations for node in nodes), 2)


def test_a_higher_priority_takes_the_place_of_a_lower_one(scene):
    node = scene.node("8Gi")
    victim = scene.running_pod("8Gi", priority=1)
    preemptor = scene.running_pod("8Gi", priority=10)
    victim.lease.wait_phase("Ended", "Preempted")
    assert preemptor.name in victim.lease.wait_event("Preempted")["message"]
    scene.assert_books_right()
    assert node.holders == [preemptor.name]


def test_a_victim_learns_no_name_from_another_namespace(scene):
    scene.node("8Gi")
    victim = scene.running_pod("8Gi")
    scene.running_pod("8Gi", priority=10, name="secret-project", namespace=scene.new_namespace())
    assert "secret" not in victim.lease.wait_phase("Ended", "Preempted").status["message"]


@pytest.mark.parametrize("kind", ["pod", "reservation"])
@pytest.mark.parametrize("case", ["equal priority", "would still not fit", "quota", "Never"])
def test_nothing_is_evicted_in_vain_or_without_right(scene, kind, case):
    node = scene.node("16Gi")
    holders = [scene.running_pod("8Gi", priority=1), scene.running_pod("8Gi", priority=10)]
    namespace = scene.new_namespace()
    memory, priority, reason = "8Gi", 10, "WaitingForMemory"
    if case == "equal priority":
        priority = 1
    elif case == "would still not fit":
        memory = "12Gi"
    elif case == "quota":
        scene.quota("8Gi", namespace=namespace)
        scene.running_pod("4Gi", namespace=namespace, priority=10, on=scene.node("4Gi"))
        reason = "WaitingForQuota"
    else:
        priority = scene.priority_class(10, "Never")
    getattr(scene, kind)(memory, priority=priority, namespace=namespace).wait_pending(reason)
    assert_nobody_is_evicted(holders, node)


@pytest.mark.parametrize("kind", ["pod", "reservation"])
@pytest.mark.parametrize("pin", ["node", "model", "none"])
def test_a_pinned_request_evicts_nothing_elsewhere(scene, kind, pin):
    cheap_node, wanted_node = scene.node(("T4", "8Gi")), scene.node(("A100", "8Gi"))
    cheap = scene.running_pod("8Gi", priority=1, on=cheap_node)
    dear = scene.running_pod("8Gi", priority=5, on=wanted_node)
    options = {"node": {"on": wanted_node}, "model": {"models": ["A100"]}, "none": {}}[pin]
    request = getattr(scene, kind)("8Gi", priority=10, **options)
    request.wait(lambda: request.node)
    assert stopped([cheap, dear]) == [cheap if pin == "none" else dear]


def test_the_victims_are_the_fewest_and_all_on_the_cards_taken(scene):
    node = scene.node("16Gi", "16Gi")
    many = [scene.running_pod("4Gi", priority=1, uuids=node.uuid(0)) for _ in range(4)]
    small = [scene.running_pod("2Gi", priority=1, uuids=node.uuid(1)) for _ in range(2)]
    large = scene.running_pod("12Gi", priority=2)
    preemptor = scene.running_pod("10Gi", priority=10)
    assert stopped([*many, *small, large]) == [large]
    assert preemptor.devices == {node.uuid(1): 10240}


def test_a_whole_card_is_cleared_where_the_quota_allows_it(scene):
    node = scene.node("80Gi", "16Gi")
    cheap = scene.running_pod("1Gi", priority=1, uuids=node.uuid(0))
    dear = scene.running_pod("1Gi", priority=5, uuids=node.uuid(1))
    namespace = scene.new_namespace()
    scene.quota("16Gi", namespace=namespace)
    scene.running_pod(gpus=1, priority=10, namespace=namespace)
    assert stopped([cheap, dear]) == [dear]


def test_the_preemptor_gets_the_room_although_small_pods_keep_arriving(scene):
    node = scene.node("16Gi")
    victims = [scene.running_pod("4Gi", priority=1, **SLOW) for _ in range(3)]
    preemptor = scene.pod("16Gi", priority=10).wait_pending("WaitingForPreemption")
    arrivals = []
    for victim in victims:
        arrivals += [scene.pod("1Gi", priority=each).wait_unschedulable("gpulease") for each in (1, 2)]
        victim.wait_told_to_stop().play(stop_delay="0s")
        victim.wait_gone()
    preemptor.wait_running()
    assert not any(pod.node for pod in arrivals)
    eventually_equal(lambda: node.nominations, [])


def test_a_pod_that_is_leaving_anyway_spares_everybody_else(scene):
    nodes = scene.node("8Gi"), scene.node("8Gi")
    leaving = scene.running_pod("8Gi", priority=10, on=nodes[0], **SLOW)
    low = scene.running_pod("8Gi", priority=1)
    leaving.delete()
    leaving.lease.wait_phase("Revoking")
    preemptor = scene.pod("8Gi", priority=10).wait_pending("WaitingForPreemption")
    leaving.play(stop_delay="0s")
    preemptor.wait_running()
    assert not low.told_to_stop


def test_a_still_higher_priority_takes_over_the_room_and_the_first_looks_elsewhere(scene):
    nodes = scene.node("8Gi"), scene.node("8Gi")
    first_victim = scene.running_pod("8Gi", priority=1, on=nodes[0], **SLOW)
    second_victim = scene.running_pod("8Gi", priority=2)
    high = scene.pod("8Gi", priority=10)
    first_victim.wait_told_to_stop()
    higher = scene.pod("8Gi", priority=20, on=nodes[0])
    assert high.wait_running().node == nodes[1].name
    assert second_victim.told_to_stop
    first_victim.play(stop_delay="0s")
    higher.wait_running()


@pytest.mark.parametrize("moment", ["finishes by itself", "has not started"])
def test_a_victim_is_released_exactly_once(proxy, scene, moment):
    node = scene.node("12Gi")
    quota = scene.quota("12Gi")
    bystander = scene.running_pod("4Gi", priority=10)
    victim = scene.pod("8Gi", start_delay="1h" if moment == "has not started" else "0s").wait_bound()
    with proxy.stall(EVICTION, skip=1) as stall:  # the first is the dry run
        preemptor = scene.pod("8Gi", priority=10)
        stall.wait()
        if moment == "finishes by itself":
            victim.wait_running().play(run_for="0s")
            victim.wait_phase("Succeeded")
    preemptor.wait_running()
    victim.lease.wait_phase("Ended", "Preempted")
    scene.assert_books_right()
    assert node.holders == [bystander.name, preemptor.name]
    assert quota.charges == {bystander.grant_id: 4096, preemptor.grant_id: 8192}


@pytest.mark.parametrize("kind", ["pod", "reservation"])
def test_a_deleted_waiter_is_never_granted_and_its_nomination_goes(scene, kind):
    node = scene.node("8Gi")
    victim = scene.running_pod("8Gi", **SLOW)
    waiter = getattr(scene, kind)("8Gi", priority=10)
    waiter.wait_pending("WaitingForPreemption")
    victim.wait_told_to_stop()
    waiter.delete()
    eventually_equal(lambda: node.nominations, [])
    victim.play(stop_delay="0s")
    scene.running_pod("8Gi")
    grants = [grant for ledger in scene.ledger_history for grant in ledger.get("status", {}).get("grants", ())]
    assert waiter.uid not in {grant["holder"]["uid"] for grant in grants}


@pytest.mark.parametrize(
    ("part", "after"), [("extender-0", LEDGER_WRITE), ("operator", EVICTION)], ids=["extender", "operator"]
)
def test_a_restart_in_mid_preemption_loses_no_waiter_and_doubles_no_victim(cluster, proxy, scene, part, after):
    nodes = [scene.node("8Gi") for _ in range(2)]
    holders = [scene.running_pod("8Gi", on=node, **SLOW) for node in nodes]
    last_write = proxy.stall_reply(after, by=part, times=1, skip=after is EVICTION)
    preemptor = scene.pod("8Gi", priority=10)
    last_write.wait()
    cluster.restart(part)
    (victim,) = eventually(lambda: stopped(holders))
    consistently(lambda: stopped(holders) == [victim], 3)
    victim.play(stop_delay="0s")
    preemptor.wait_running()
    assert stopped(holders) == [victim]
    assert len(victim.lease.events("Preempted")) == 1


def test_of_two_nominations_for_one_request_only_one_evicts(cluster, scene):
    nodes = [scene.node("8Gi") for _ in range(2)]
    holders = [scene.running_pod("8Gi", on=node, **SLOW) for node in nodes]
    preemptor = scene.unscheduled_pod("8Gi", priority=10)
    cluster.stop("operator")
    for index, node in enumerate(nodes):
        nomination = {
            "id": f"made-by-extender-{index}",
            "holder": {"kind": "Pod", "namespace": preemptor.namespace, "name": preemptor.name, "uid": preemptor.uid},
            "devices": [{"uuid": node.uuid(), "memoryMiB": 8192}],
            "priority": 10,
            "createdAt": preemptor.get()["metadata"]["creationTimestamp"],
            "reason": "Preemption",
            "victims": [holders[index].grant_id],
        }
        node.ledger.patch({"status": {"nominations": [nomination]}}, sub="status")
    cluster.start("operator", "operator-1")
    eventually(lambda: stopped(holders) and sum(len(node.nominations) for node in nodes) == 1)
    consistently(lambda: len(stopped(holders)) == 1)


def test_a_disruption_budget_steers_preemption_to_other_victims(scene):
    scene.node("8Gi", "8Gi")
    protected = scene.running_pod("8Gi", priority=1, labels={"app": "db"})
    other = scene.running_pod("8Gi", priority=5)
    budget = scene.budget({"app": "db"}, protects=1, minAvailable=1)
    scene.running_pod("8Gi", priority=10)
    assert stopped([protected, other]) == [other]
    second = scene.pod("8Gi", priority=10).wait_pending("WaitingForMemory")
    consistently(lambda: not protected.told_to_stop)
    budget.delete()
    second.wait_running()


def test_a_victim_that_cannot_be_evicted_after_all_keeps_its_lease(proxy, scene):
    node = scene.node("8Gi")
    victim = scene.running_pod("8Gi", labels={"app": "db"})
    with proxy.stall(EVICTION, skip=1) as stall:
        preemptor = scene.pod("8Gi", priority=10)
        stall.wait()
        scene.budget({"app": "db"}, protects=1, minAvailable=1)
    victim.lease.wait_event("Reprieved")
    preemptor.wait_pending("WaitingForMemory")
    assert (victim.lease.phase, node.nominations, victim.told_to_stop) == ("Active", [], False)


def test_a_reservation_is_preempted_as_a_whole(scene):
    node = scene.node("8Gi")
    reservation = scene.reservation("8Gi", priority=1).wait_active()
    inner = [scene.running_pod("2Gi", lease=reservation.name) for _ in range(2)]
    preemptor = scene.running_pod("4Gi", priority=10)
    for lease in (reservation, *(pod.lease for pod in inner)):
        lease.wait_phase("Ended", "Preempted")
    assert node.holders == [preemptor.name]


def test_kube_scheduler_preempts_for_cpu_only_where_the_gpu_would_do(cluster, scene):
    hopeless, helpful = scene.node("8Gi", cpu=2), scene.node("8Gi", cpu=2)
    scene.running_pod("8Gi", priority=20, on=hopeless)
    spared = scene.running_pod(priority=1, cpu=2, on=hopeless)
    victim = scene.running_pod("8Gi", priority=5, cpu=2, on=helpful)
    parked = scene.unscheduled_pod("8Gi", priority=10)
    assert cluster.extenders[1].preempt(parked, {hopeless: [spared], helpful: [victim]}) == {helpful.name}
    assert scene.running_pod("8Gi", priority=10, cpu=2).node == helpful.name
    assert stopped([spared, victim]) == [victim]


def test_an_idle_lease_yields_to_an_equal_the_least_recently_used_first(scene):
    node = scene.node("8Gi", "8Gi", "8Gi", "8Gi")
    busy = scene.running_pod("8Gi", priority=5, yield_when_idle="1s")
    keeps = scene.running_pod("8Gi", priority=5, idle=True)
    idle = [scene.running_pod("8Gi", priority=5, yield_when_idle="1s") for _ in range(2)]
    for count, pod in enumerate(idle, 1):
        pod.play(idle=True)
        eventually_equal(lambda: sum("idleSince" in grant for grant in node.grants), count)
    lower = scene.pod("8Gi", priority=1).wait_pending("WaitingForMemory")
    assert_nobody_is_evicted([busy, keeps, *idle], node)
    lower.delete()
    scene.running_pod("8Gi", priority=5)
    assert stopped([busy, keeps, *idle]) == [idle[0]]
    idle[0].lease.wait_phase("Ended", "Yielded")
    idle[1].play(idle=False)
    eventually(lambda: not any("idleSince" in grant for grant in node.grants))
    scene.pod("8Gi", priority=5).wait_pending("WaitingForMemory")
    assert_nobody_is_evicted([busy, keeps, idle[1]], node)


def test_an_empty_reservation_can_yield(scene):
    scene.node("8Gi")
    reservation = scene.reservation("8Gi", yieldWhenIdle="1s").wait_active()
    scene.running_pod("8Gi")
    reservation.wait_phase("Ended", "Yielded")


@pytest.mark.chart_values("preemption.enabled=false", of=("extender-0", "operator"))
def test_nothing_is_evicted_with_preemption_off(scene):
    node = scene.node("8Gi")
    holder = scene.running_pod("8Gi", priority=1)
    scene.pod("8Gi", priority=10).wait_pending("WaitingForMemory")
    scene.reservation("8Gi", priority=10).wait_pending("WaitingForMemory")
    assert_nobody_is_evicted([holder], node)


@pytest.mark.chart_values("queue.starvationAfter=3s", of=("extender-0", "operator"))
def test_small_pods_cannot_starve_a_large_request(scene):
    node = scene.node("8Gi")
    small = [scene.running_pod("4Gi") for _ in range(2)]
    large = scene.pod("8Gi")
    large.lease.wait(lambda: "Room is kept" in large.lease.status.get("message", ""))
    assert [(each["reason"], each["victims"]) for each in node.nominations] == [("Starvation", [])]
    for pod in small:
        scene.pod("4Gi").wait_unschedulable("gpulease")
        pod.delete()
        pod.wait_gone()
    large.wait_running()
    assert [pod.name for pod in scene.find(PODS) if pod.node] == [large.name]
