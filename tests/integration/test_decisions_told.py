"""Each decision leaves one log line, and a pod's owner finds the Events on the pod."""

import re

from tests.support.calls import BINDING
from tests.support.waiting import eventually_equal


def decisions(cluster, part, kind, holder):
    pattern = rf"decision=(\S+) holder={kind}/{holder.namespace}/{holder.name} node=(\S+) reason=(\S+)"
    return re.findall(pattern, cluster.log(part))


def our_events(pod):
    events = (each for each in pod.events() if each["source"].get("component") == "gpulease-operator")
    return sorted((each["type"], each["reason"]) for each in events)


def test_a_preemption_from_the_first_grant_to_the_last(cluster, scene):
    node = scene.node("8Gi")
    victim = scene.running_pod("8Gi")
    preemptor = scene.running_pod("8Gi", priority=100)

    assert decisions(cluster, "extender-0", "Pod", victim) == [("grant", node.name, "Granted")]
    assert decisions(cluster, "operator", "Pod", victim) == [("eviction", node.name, "Preempted")]
    assert decisions(cluster, "extender-0", "Pod", preemptor) == [
        ("nomination", node.name, "Preemption"),
        ("grant", node.name, "Granted"),
    ]
    eventually_equal(lambda: our_events(victim), [("Warning", "Preempted")])
    eventually_equal(lambda: our_events(preemptor), [("Normal", "Nominated")])
    assert f"Preempted for {preemptor.name}" in victim.events("Preempted")[0]["message"]


def test_a_rollback_names_its_cause(cluster, proxy, scene):
    node, pod = scene.node("8Gi"), scene.unscheduled_pod("4Gi")
    proxy.refuse(BINDING)
    assert cluster.extenders[1].bind(pod, node)
    assert decisions(cluster, "extender-1", "Pod", pod) == [("rollback", node.name, "Forbidden")]


def test_a_reservation_and_its_pod_from_grant_to_expiry(cluster, scene):
    node = scene.node("8Gi")
    reservation = scene.reservation("4Gi", ttl="1s").wait_phase("Ended", "Expired")
    pod = scene.pod("4Gi", ttl="3s").wait_gone()

    told = decisions(cluster, "operator", "GPULease", reservation)
    assert told == [("grant", node.name, "Granted"), ("close", node.name, "Expired")]
    eventually_equal(lambda: our_events(pod), [("Warning", "Expired"), ("Warning", "Expiring")])
