"""Runs the release on a real control plane, and keeps one of each kind of object that it writes, in `recorded/`.

Run `python -m tests.upgrade.record` once for each release. The files of earlier releases stay, and are never edited.
"""

import json
import tempfile
from pathlib import Path

from gpulease.kube.api import LEASES, LEDGERS, PODS, QUOTAS, TEAMS
from gpulease_sandbox.follower import Follower
from tests.support.calls import BINDING
from tests.support.cluster import QUICK_VALUES
from tests.support.scene import Scene, at_once
from tests.support.waiting import eventually
from tests.upgrade.release import COMMIT, RECORDED, Release

_VALUES = (*QUICK_VALUES, "queue.starvationAfter=4s", "overuse.policy=evict", "overuse.grace=3s")
_STATES = ("phase", "reason", "health", "closing", "kind", "type", "status", "swept")


def waiting(scene):
    node, namespace = scene.node("16Gi"), scene.new_namespace()
    scene.quota("8Gi", leases=2, namespace=namespace)
    scene.running_pod("6Gi", on=node, namespace=namespace, compute=60)
    scene.pod("6Gi", on=node, namespace=namespace).wait_pending("WaitingForQuota")
    scene.pod("12Gi", on=node, namespace=namespace).wait_pending("ExceedsQuota")
    scene.pod("1Gi", on=node, compute=60).wait_pending("WaitingForCompute")
    scene.pod("99Gi", on=node).wait_pending("NeverFits")
    scene.pod("1Gi", on=node, models="H100").wait_pending("NoMatchingGPU")
    scene.pod(lease="absent").wait_pending("WaitingForReservation")
    scene.reservation("1Gi", priority="absent").wait_pending("InvalidRequest")
    scene.reservation("50%", gpus=2, on=node).wait_pending("NeverFits")


def starving(scene):
    node = scene.node("8Gi")
    scene.running_pod("6Gi", on=node)
    pod = scene.pod("8Gi", on=node).wait_pending("WaitingForMemory")
    pod.wait(lambda: pod.lease.status.get("nomination"))


def endings(scene):
    node = scene.node("16Gi", "16Gi")
    scene.pod("1Gi", on=node, run_for="1s").lease.wait_phase("Ended", "PodSucceeded")
    scene.pod("1Gi", on=node, run_for="1s", exit_code=1).lease.wait_phase("Ended", "PodFailed")
    deleted = scene.running_pod("25%", on=node, gpus=2, stop_delay="2s")
    deleted.lease.wait_active()
    deleted.delete()
    deleted.lease.wait_phase("Ended", "PodDeleted")
    scene.pod("1Gi", on=node, uses="3Gi", stop_delay="1s").lease.wait_phase("Ended", "OverBudget")


def expiry(scene):
    node = scene.node("16Gi")
    reservation = scene.reservation("8Gi", on=node, ttl="8s", compute=50).wait_active()
    inner = scene.running_pod("4Gi", lease=reservation.name, stop_delay="2s", compute=20)
    reservation.renew()
    inner.lease.wait_phase("Ended", "Expired")
    reservation.wait_phase("Ended", "Expired")


def preemption(scene):
    node = scene.node("8Gi")
    idle = scene.running_pod("8Gi", on=node, yield_when_idle="1s", idle=True, stop_delay="2s")
    victim = scene.running_pod("8Gi", on=node, stop_delay="2s")
    idle.lease.wait_phase("Ended", "Yielded")
    scene.reservation("8Gi", on=node, priority=100).wait_active()
    victim.lease.wait_phase("Ended", "Preempted")


def maintenance(scene):
    node, namespace = scene.node("8Gi", "8Gi"), scene.new_namespace()
    pod = scene.running_pod("8Gi", on=node, namespace=namespace, labels={"app": "db"})
    scene.budget({"app": "db"}, protects=1, minAvailable=1, namespace=namespace)
    node.cordon(1)
    node.drain(deadline_in=4)
    pod.lease.wait_phase("Ended", "Drained")


def failures(scene):
    node, other = scene.node("8Gi"), scene.node("8Gi")
    pod = scene.running_pod("4Gi", on=node, stop_delay="1s")
    node.play(failed_cards="0")
    pod.lease.wait_phase("Ended", "GPUFailed")
    other.play(host_uses="0=2Gi")
    eventually(lambda: other.cards[0]["unaccountedMiB"])
    other.play(fault="probe-failed")
    eventually(lambda: other.ledger.status.get("closed"))


def lost_node(scene):
    node = scene.node("8Gi")
    reservation = scene.reservation("4Gi", on=node).wait_active()
    scene.running_pod(lease=reservation.name)
    scene.running_pod("4Gi", on=node)
    node.play(fault="offline")
    eventually(lambda: sum(grant.get("stranded", False) for grant in node.grants) == 3)
    reservation.wait_phase("Pending")


def bound_by_hand(scene):
    node, pod = scene.node("8Gi"), scene.unscheduled_pod("4Gi")
    binding = {"metadata": {"namespace": pod.namespace, "name": pod.name}, "target": {"name": node.name}}
    scene.api.create(PODS, binding, sub="binding")
    pod.lease.wait_phase("Ended", "GrantLost")


def fenced(scene):
    node, pod = scene.node("8Gi"), scene.unscheduled_pod("4Gi")
    scene.cluster.proxy.refuse(BINDING, by="extender-1")
    assert scene.cluster.extenders[1].bind(pod, node)


def parking(scene):
    node = scene.node("8Gi")
    first = scene.running_pod("8Gi", on=node, park=True, yield_when_idle="1s", idle=True)
    second = scene.running_pod("8Gi", on=node, park=True, yield_when_idle="1s")
    first.lease.wait_phase("Parked", "Yielded")
    first.play(idle=False)
    first.lease.wait_phase("Parked", "WaitingForMemory")
    second.lease.patch({"spec": {"parking": {"action": "Hold", "id": "1"}}})
    first.lease.wait_active()


def resizing(scene):
    pod = scene.running_pod("4Gi", on=scene.node("8Gi"), cap=True, uses="4Gi")
    for memory, reason in (("6Gi", "Resized"), ("2Gi", "InUse")):
        pod.lease.wait_active().patch({"spec": {"memory": memory}})
        pod.lease.wait(lambda reason=reason: pod.lease.condition("Resizing").get("reason") == reason)


def gangs(scene):
    node = scene.node("8Gi", "8Gi")
    members = [member.wait_running() for member in scene.gang(2, "8Gi", on=node, stop_delay="1s")]
    lease = members[0].gang
    scene.running_pod("8Gi", on=node, priority=100)
    lease.wait_phase("Ended")


def teams(scene):
    """It comes last, since a team makes a borrower of every other namespace."""
    node, team = scene.node("8Gi", model="L4"), scene.team({"models": ["L4"], "guaranteed": 1, "limit": 1})
    borrower = scene.running_pod("8Gi", on=node, stop_delay="1s")
    borrower.lease.wait(lambda: borrower.lease.status.get("borrowed"))
    scene.running_pod("8Gi", on=node, namespace=team.home)
    scene.pod("8Gi", on=node, namespace=team.home).wait_pending("WaitingForTeamLimit")


STORIES = (
    parking,
    resizing,
    gangs,
    waiting,
    starving,
    endings,
    expiry,
    preemption,
    maintenance,
    failures,
    lost_node,
    bound_by_hand,
    fenced,
)


def shape(value, path=""):
    """Which fields an object has, and which states they name."""
    if isinstance(value, dict):
        fields = {"id": 0} if path.endswith(".charges") and value else value
        return {path}.union(*(shape(each, f"{path}.{key}") for key, each in fields.items()))
    if isinstance(value, list):
        return {path}.union(*(shape(each, path) for each in value))
    return {f"{path}={value}" if path.rpartition(".")[2] in _STATES else path}


def state_of(resource, body):
    if resource == PODS:
        metadata = body["metadata"]
        ours = (key for key in metadata["annotations"] if not key.startswith("sandbox."))
        return frozenset(
            {*ours, body["status"]["phase"], *({"deletionTimestamp", "nodeName"} & {*metadata, *body["spec"]})}
        )
    return frozenset(shape(body.get("status") or {}) | set(body["spec"]))


def main():
    kept = {resource: {} for resource in (LEDGERS, LEASES, QUOTAS, TEAMS, PODS)}

    def keep(resource):
        def on_change(_, new):
            if new:
                new["metadata"].pop("managedFields", None)
                kept[resource].setdefault(state_of(resource, new), new)

        return on_change

    with tempfile.TemporaryDirectory() as folder:
        cluster = Release(Path(folder) / "release").install(Path(folder) / "cluster", _VALUES)
        try:
            scene = Scene(cluster)
            followers = [Follower(cluster.api, resource, keep(resource)) for resource in kept]
            at_once(*(lambda story=story: story(scene) for story in STORIES))
            teams(scene)
            for follower in followers:
                follower.stop()
        finally:
            cluster.close()
    (RECORDED / COMMIT).mkdir(parents=True, exist_ok=True)
    for resource, objects in kept.items():
        lines = (json.dumps(body, sort_keys=True, separators=(",", ":")) + "\n" for body in objects.values())
        (RECORDED / COMMIT / f"{resource.plural}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
