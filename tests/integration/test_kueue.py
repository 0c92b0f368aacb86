"""Requests that are spelt as limits, and the example for Kueue. A stand-in counts as Kueue's source does."""

import json
import re
from collections import Counter

import yaml
from kubernetes.utils import parse_quantity

from gpulease.kube.api import PODS
from tests.integration.test_examples import EXAMPLES
from tests.support.scene import JOBS
from tests.support.waiting import consistently, eventually

GATE = [{"name": "kueue.x-k8s.io/admission"}]


def example(name):
    return {each["kind"]: each for each in yaml.safe_load_all((EXAMPLES / f"{name}.yaml").read_text())}


class ClusterQueue:
    def __init__(self, manifest):
        (group,) = manifest["spec"]["resourceGroups"]
        self._left = {each["name"]: parse_quantity(each["nominalQuota"]) for each in group["flavors"][0]["resources"]}
        assert list(self._left) == group["coveredResources"]
        configuration = re.search(r"```yaml\n(resources:.*?)```", (EXAMPLES / "../../docs/kueue.md").read_text(), re.S)
        self._rules = yaml.safe_load(configuration[1])["resources"]["transformations"]

    def admit(self, pod_spec):
        asked = Counter()
        for resources in (each.get("resources", {}) for each in pod_spec["containers"]):
            written = resources.get("limits", {}) | resources.get("requests", {})
            asked.update({name: parse_quantity(amount) for name, amount in written.items()})
        for rule in (each for each in self._rules if each["input"] in asked):
            amount = asked.pop(rule["input"]) * asked.get(rule["multiplyBy"], 1)
            asked.update({name: amount * parse_quantity(factor) for name, factor in rule["outputs"].items()})
        assert asked.keys() <= self._left.keys(), "Kueue would never admit it"
        if fits := all(amount <= self._left[name] for name, amount in asked.items()):
            self._left = {name: left - asked[name] for name, left in self._left.items()}
        return fits


def limits(**amounts):
    written = {f"gpulease.io/{key}": amount for key, amount in amounts.items()}
    return {"containers": [{"name": "main", "image": "none", "resources": {"limits": written}}]}


def test_the_example_queue_counts_jobs_and_plain_pods(scene):
    node, objects = scene.node("80Gi", "80Gi"), example("kueue")
    queue = ClusterQueue(objects["ClusterQueue"])
    jobs = [scene.create(JOBS, objects["Job"]) for _ in range(3)]
    pods = [
        scene.pod(spec=limits(memory="4Gi") | {"schedulingGates": GATE}, **more) for more in ({}, {"cap": True}, {})
    ]
    for job in jobs:
        if queue.admit(job.get()["spec"]["template"]["spec"]):
            job.patch({"spec": {"suspend": False}})
    for pod in pods:
        if queue.admit(pod.get()["spec"]):
            pod.patch({"spec": {"schedulingGates": None}})
    running = eventually(lambda: len(found := [e for e in scene.find(PODS) if e.phase == "Running"]) == 4 and found)
    assert sorted(list(each.devices.values()) for each in running) == [[4096], [4096], [8192, 8192], [8192, 8192]]
    assert node.booked_mib == 40 * 1024


def test_a_gated_pod_holds_no_room_and_preempts_nobody(scene):
    node = scene.node("8Gi")
    gated = scene.pod(spec=limits(gpus=1) | {"schedulingGates": GATE}, priority=100)
    eventually(lambda: gated.lease.exists)
    low = scene.running_pod("8Gi")
    scene.cluster.restart("extender-0")
    consistently(lambda: node.holders == [low.name] and not node.nominations and not low.told_to_stop, 2)
    gated.patch({"spec": {"schedulingGates": None}})
    gated.wait_running()


def test_limits_work_in_a_gang_and_when_applied_again(scene):
    scene.node("16Gi")
    for member in scene.gang(2, spec=limits(memory="4Gi")):
        assert list(member.wait_running().devices.values()) == [4096]
    manifest = json.dumps(scene.pod_body(spec=limits(memory="1.5Gi")))
    for _ in range(2):
        result = scene.cluster.kubectl("apply", "-f", "-", stdin=manifest)
        assert (result.returncode, result.stderr) == (0, "")
