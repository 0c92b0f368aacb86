"""With the chart's defaults, a pod ends only for a cause that somebody chose, and no tenant can put such an end off."""

import contextlib
import itertools

import pytest

from gpulease.kube.api import PODS
from gpulease.kube.errors import ApiError
from gpulease.model.names import ENABLED_LABEL, GRANT_YIELDS, KEEP_ANNOTATIONS
from gpulease.model.times import parse_time
from tests.integration.test_parking import held, notebook, order
from tests.support.calls import LEASE_WRITE
from tests.support.cli import Cli
from tests.support.waiting import consistently, eventually, eventually_equal

AN_HOUR_UNREACHABLE = {
    "tolerations": [
        {
            "key": "node.kubernetes.io/unreachable",
            "operator": "Exists",
            "effect": "NoExecute",
            "tolerationSeconds": 3600,
        }
    ]
}


@pytest.mark.parametrize("known", ["before", "only once it is tried"])
def test_an_idle_pod_that_cannot_be_parked_does_not_yield(scene, known):
    scene.node("16Gi", **{"selftest": "park-fails"} if known == "before" else {})
    if known == "before":
        team = scene.team({"guaranteed": 1}, namespaces=[scene.namespace], defaults={"park": True})
        eventually(lambda: team.exists and "gpulease.io/park" in _admitted(scene, "1Gi"))
        pod = scene.running_pod("12Gi", yield_when_idle="1s", idle=True)
    else:
        pod = notebook(scene, park_fails=True)
    waiter = scene.pod("12Gi", park=known != "before")  # an equal that cannot park may not take a notebook's room
    assert "It does not yield" in pod.lease.wait_event("CannotPark")["message"]
    waiter.wait_pending("WaitingForMemory")
    consistently(lambda: not pod.told_to_stop, 4)
    scene.running_pod("12Gi", priority=10)
    pod.lease.wait_phase("Ended", "Preempted")


def test_a_parked_pod_outlasts_its_nodes_label(scene):
    node = scene.node("16Gi")
    pod = held(scene.running_pod("12Gi", park=True))
    node.patch({"metadata": {"labels": {ENABLED_LABEL: None}}})
    pod.lease.wait_message(f"has the label {ENABLED_LABEL} again")
    node.patch({"metadata": {"labels": {ENABLED_LABEL: "true"}}})
    order(pod, "Wake").lease.wait_active()


def test_a_long_grace_period_is_honoured_even_when_parked_and_a_longer_one_is_refused(scene):
    node, grace = scene.node("16Gi"), {"terminationGracePeriodSeconds": 1800}
    pods = [
        scene.running_pod("4Gi", stop_delay="1h", spec=grace),
        held(scene.running_pod("4Gi", park=True, idle=True, stop_delay="1h", spec=grace)),
    ]
    node.drain()
    for pod in pods:
        assert pod.wait_told_to_stop().get()["metadata"]["deletionGracePeriodSeconds"] == 1800
    consistently(lambda: all(pod.exists for pod in pods), 4)
    with pytest.raises(ApiError, match="write 3600 or less"):
        scene.pod("1Gi", spec={"terminationGracePeriodSeconds": 3601})


def test_a_toleration_of_an_outage_is_honoured_also_in_a_reservation_and_a_gang(scene):
    node = scene.node("16Gi")
    reservation = scene.reservation("4Gi").wait_active()
    patient = [
        scene.running_pod("1Gi", spec=AN_HOUR_UNREACHABLE),
        scene.running_pod("1Gi", spec=AN_HOUR_UNREACHABLE, lease=reservation.name),
        *(member.wait_running() for member in scene.gang(2, "1Gi", spec=AN_HOUR_UNREACHABLE)),
    ]
    ordinary = scene.running_pod("1Gi")
    node.play(fault="offline")
    ordinary.wait_told_to_stop()
    consistently(lambda: not any(pod.told_to_stop for pod in patient) and reservation.phase == "Active", 3)


def test_a_drain_counts_a_parked_replica_as_down(scene, tmp_path):
    drained, other, web = scene.node("8Gi"), scene.node("8Gi"), {"app": "web"}
    awake = scene.running_pod("8Gi", on=drained, labels=web)
    parked = held(scene.running_pod("8Gi", on=other, labels=web, park=True))
    scene.budget(web, protects=2, minAvailable=1)
    assert "counting its pods that are parked" in Cli(scene, tmp_path)("drain", drained.name, "--dry-run")
    drained.drain()
    assert "counting its pods that are parked" in awake.lease.wait_event("EvictionBlocked")["message"]
    order(parked, "Wake")
    awake.lease.wait_phase("Ended", "Drained")


def test_drain_and_release_stop_bare_pods_only_with_force(scene, tmp_path):
    node, gpulease = scene.node("16Gi"), Cli(scene, tmp_path)
    reservation = scene.reservation("4Gi").wait_active()
    inner, bare = scene.running_pod(lease=reservation.name), scene.running_pod("4Gi")
    scene.deployment(1, "4Gi")
    (replica,) = (pod.wait_running() for pod in eventually(lambda: scene.find(PODS, "app")))

    refusal = gpulease.error("drain", node.name)
    assert [pod.name in refusal for pod in (inner, bare, replica)] == [True, True, False] and "--force" in refusal
    assert inner.name in gpulease.error("release", reservation.name)
    assert reservation.phase == "Active" and "drain" not in node.ledger.get()["spec"]

    gpulease("release", reservation.name, "--force", "--wait")
    gpulease("drain", node.name, "--force")
    assert all(pod.told_to_stop for pod in (inner, bare, replica))


def test_two_idle_deployments_with_room_for_one_take_turns_ever_more_slowly(scene):
    scene.node("8Gi")
    for _ in range(2):
        scene.deployment(1, "8Gi", yield_when_idle="2s", idle=True)

    def third_replacement():
        pods = scene.api.items(PODS, scene.namespace)
        return [pod for pod in pods if pod["metadata"]["annotations"].get(GRANT_YIELDS) == "3"]

    (body, *_) = eventually(third_replacement)
    (pod,) = (pod for pod in scene.find(PODS) if pod.uid == body["metadata"]["uid"])
    granted_at = pod.wait_running().lease.wait_active().status["grantedAt"]
    assert parse_time(granted_at) >= parse_time(body["metadata"]["creationTimestamp"]) + 8


def test_none_declines_a_teams_ttl_unless_it_has_a_longest_one(scene):
    team = scene.team({"guaranteed": 1}, namespaces=[scene.namespace], defaults={"ttl": "1h"})
    eventually_equal(lambda: _admitted(scene, "1Gi").get("gpulease.io/ttl"), "1h")
    scene.node("16Gi")
    leases = scene.running_pod("1Gi", ttl="none").lease, scene.reservation("1Gi", ttl="none")
    assert [lease.wait_active().status.get("expiresAt") for lease in leases] == [None, None]

    team.patch({"spec": {"maxTtl": "2h"}})

    def refusal():
        try:
            _admitted(scene, "1Gi", ttl="none")
        except ApiError as error:
            return error.message

    assert "2h at most" in eventually(refusal)


def test_a_node_with_a_grant_is_kept_from_both_autoscalers_and_counts_as_ready(scene):
    node = scene.node("16Gi")

    def marks():
        return [node.get()["metadata"]["annotations"].get(key) for key in KEEP_ANNOTATIONS.values()]

    eventually_equal(lambda: node.status["allocatable"].get("microsoft.com/directx"), "1")
    assert marks() == [None, None]
    reservation = scene.reservation("1Gi")
    eventually_equal(marks, ["true", "true"])
    reservation.delete()
    eventually_equal(marks, [None, None])


def getting_in_first(proxy, write):
    """The worst tenant: it writes just before each write of the operator's to a lease's status."""

    def try_to_write():
        with contextlib.suppress(ApiError):
            write()

    return proxy.precede(LEASE_WRITE, try_to_write, by="operator")


@pytest.mark.parametrize("cause", ["Preempted", "Expired", "Drained"])
@pytest.mark.parametrize("holder", ["pod", "reservation", "gang"])
def test_no_write_to_a_lease_puts_off_its_end(proxy, scene, holder, cause):
    node, numbers = scene.node("8Gi"), itertools.count()
    terms = {"ttl": "4s"} if cause == "Expired" else {}
    if holder == "gang":
        pod, _ = (member.wait_running() for member in scene.gang(2, "4Gi", **terms))
        lease = pod.gang
    elif holder == "reservation":
        lease = scene.reservation("8Gi", **terms).wait_active()
        pod = scene.pod(lease=lease.name).wait_bound()
    else:
        pod = scene.running_pod("8Gi", **terms)
        lease = pod.lease.wait_active()
    with getting_in_first(proxy, lambda: lease.patch({"metadata": {"labels": {"n": str(next(numbers))}}})):
        if cause == "Drained":
            node.drain()
        elif cause == "Preempted":
            scene.pod("8Gi", priority=10)
        pod.wait_told_to_stop()
    assert next(numbers)


@pytest.mark.parametrize("trick", ["renews", "resizes", "deletes the lease"])
def test_no_other_loop_of_a_tenants_holds_off_a_preemption(proxy, scene, trick):
    scene.node("8Gi")
    pod, sizes = scene.running_pod("8Gi", ttl="1h", park=trick == "resizes", uses="1Gi"), itertools.cycle("78")
    lease = pod.lease.wait_active()
    write = {
        "renews": lease.renew,
        "resizes": lambda: lease.patch({"spec": {"memory": f"{next(sizes)}Gi"}}),
        "deletes the lease": lease.delete,
    }[trick]
    with getting_in_first(proxy, write):
        write()
        scene.running_pod("8Gi", priority=10)


def test_a_ledger_that_is_made_again_wakes_nobody_and_plays_no_old_order(scene):
    node = scene.node("16Gi")
    asleep, woken = (order(scene.running_pod("4Gi", park=True, idle=True), "Park") for _ in range(2))
    on_hold = held(scene.running_pod("4Gi", park=True))
    for pod in (asleep, woken):
        pod.lease.wait_phase("Parked")
    woken.play(idle=False)
    woken.lease.wait_active()
    woken.play(idle=True)
    before = node.ledger.get()["metadata"]["uid"]
    node.ledger.delete()
    eventually(lambda: node.ledger.get()["metadata"]["uid"] != before and len(node.grants) == 3)
    eventually(lambda: any(grant["parking"].get("held") for grant in node.grants))
    consistently(lambda: [pod.lease.phase for pod in (asleep, woken, on_hold)] == ["Parked", "Active", "Parked"], 4)


@pytest.mark.parametrize("ttl", ["3d", "none"])
def test_a_lease_and_a_ledger_that_are_made_again_keep_a_changed_ttl(cluster, scene, ttl):
    node, pod = scene.node("16Gi"), scene.running_pod("4Gi", ttl="1h")
    first_deadline = pod.lease.wait_active().status["expiresAt"]
    pod.lease.patch({"spec": {"ttl": ttl}})
    eventually(lambda: node.grants[0].get("expiresAt") != first_deadline)
    deadline = node.grants[0].get("expiresAt")
    node.ledger.delete()
    pod.lease.delete()
    eventually(lambda: pod.lease.status.get("grantId"))
    assert (pod.lease.get()["spec"]["ttl"], pod.lease.status.get("expiresAt")) == (ttl, deadline)


def _admitted(scene, memory, **options):
    return scene.api.create(PODS, scene.pod_body(memory, **options), dry_run=True)["metadata"]["annotations"]
