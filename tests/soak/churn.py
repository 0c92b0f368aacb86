"""Users who ask for more than the cluster has. Whatever they make ends by itself, so the queue must drain."""

import contextlib
import time
from collections import Counter

from gpulease.kube.api import LEASES, PODS
from gpulease.kube.errors import ApiError
from gpulease.model.times import parse_time

_PODS = 25  # for each namespace, so that the queue at one's quota does not throttle the others
_RESERVATIONS = 3
_INSIDE = "gpulease.io/lease"
_GANG = "gpulease.io/gang"
_IDLE = "sandbox.gpulease.io/idle"
_PATIENCE = 15  # seconds


class Churn:
    def __init__(self, scene, namespaces, rng):
        self.done = Counter()
        self._scene, self._api, self._namespaces, self._rng = scene, scene.api, namespaces, rng
        self._priorities = [None, None, None, scene.priority_class(10), scene.priority_class(100)]

    def step(self, pods, leases):
        """Users meet the faults too, and shrug."""
        rng = self._rng
        reservations = [each for each in leases if not each["spec"].keys() & {"podRef", "gang"}]
        with contextlib.suppress(ApiError):
            self.tidy(pods, leases)
            if len(reservations) < _RESERVATIONS:
                self._reserve()
            for namespace in self._namespaces:
                if sum(pod["metadata"]["namespace"] == namespace for pod in pods) < _PODS:
                    self._submit(namespace, reservations)
            pods, leases = (
                [each for each in part if each["metadata"]["namespace"] in self._namespaces] for part in (pods, leases)
            )
            if pods and rng.random() < 0.1:
                self._delete(PODS, rng.choice(pods), grace=rng.choice([None, 0]))
                self.done["pods deleted early"] += 1
            if leases and rng.random() < 0.3:
                self._resize(rng.choice(leases))
            if reservations and rng.random() < 0.01:
                self._delete(LEASES, rng.choice(reservations))
                self.done["reservations deleted early"] += 1

    def tidy(self, pods, leases):
        """Delete what has ended, and pods that wait for a reservation or a member that has. Wake idle pods."""
        living, members = set(), Counter(pod["metadata"]["annotations"].get(_GANG) for pod in pods)
        for lease in leases:
            if lease.get("status", {}).get("phase") != "Ended":
                living.add(lease["metadata"]["name"])
            elif "podRef" not in lease["spec"]:
                self._delete(LEASES, lease)
        for pod in pods:
            notes, status = pod["metadata"]["annotations"], pod["status"]
            orphaned = _INSIDE in notes and notes[_INSIDE] not in living
            if _GANG in notes and members[notes[_GANG]] < int(notes[f"{_GANG}-size"]):
                orphaned = _is_long_ago(pod["metadata"]["creationTimestamp"])
            if (orphaned and not pod["spec"].get("nodeName")) or status["phase"] in ("Succeeded", "Failed"):
                self._delete(PODS, pod)
            elif notes.get(_IDLE) == "true" and "startTime" in status and _is_long_ago(status["startTime"]):
                self._patch(PODS, pod, {"metadata": {"annotations": {_IDLE: "false"}}})

    def _resize(self, lease):
        """Once only, so that the auditor knows the size even where its watch has a gap."""
        status, spec = lease.get("status", {}), lease["spec"]
        if status.get("phase") in ("Active", "Parked") and lease["metadata"]["generation"] == 1 and "memory" in spec:
            self._patch(LEASES, lease, {"spec": {"memory": self._rng.choice(["7Gi", "11Gi", "22Gi"])}})
            self.done["resizes asked for"] += 1

    def _reserve(self):
        rng = self._rng
        options = {"namespace": rng.choice(self._namespaces), "priority": rng.choice(self._priorities)}
        self._scene.reservation("16Gi", ttl=f"{rng.randint(5, 20)}s", **options)
        self.done["reservations made"] += 1

    def _submit(self, namespace, reservations):
        rng = self._rng
        options = {"namespace": namespace, "priority": rng.choice(self._priorities)}
        options |= {"run_for": f"{rng.randint(1, 10)}s", "stop_delay": rng.choice(["1s", "3s"])}
        options |= rng.choice([{}] * 5 + [{"gpus": 2}, {"ttl": "3s"}, {"exit_code": 1}, {"policy": "spread"}])
        memory = rng.choice(["2Gi", "5Gi", "8Gi", "13Gi", "20Gi", "25%", "60%"])
        ours = [each["metadata"]["name"] for each in reservations if each["metadata"]["namespace"] == namespace]
        if ours and rng.random() < 0.15:
            memory, options = "6Gi", options | {"lease": rng.choice(ours), "gpus": 1}
        elif rng.random() < 0.1:
            self._scene.gang(2, memory, **options | {"gpus": 1})
            self.done["gangs made"] += 1
            return
        elif rng.random() < 0.2:
            options |= {"park": True, "yield_when_idle": "1s", "idle": True, "run_for": f"{_PATIENCE + 5}s"}
        elif rng.random() < 0.2:
            options["uses"] = "40Gi"  # the cap holds it to its grant
        self._scene.pod(memory, **options)
        self.done["pods made"] += 1

    def _patch(self, resource, body, patch):
        with contextlib.suppress(ApiError):
            self._api.patch(resource, body["metadata"]["name"], body["metadata"]["namespace"], patch)

    def _delete(self, resource, body, grace=None):
        with contextlib.suppress(ApiError):
            self._api.delete(resource, body["metadata"]["name"], body["metadata"]["namespace"], grace)


def _is_long_ago(timestamp):
    return time.time() - parse_time(timestamp) > _PATIENCE
