"""Workloads on nodes of their own, so that parks, turns, growths, moves and gangs never run short of occasions."""

import contextlib
from collections import defaultdict

from gpulease.kube.api import PODS
from gpulease.kube.errors import ApiError

_IDLE, _USES = "sandbox.gpulease.io/idle", "sandbox.gpulease.io/uses"
_ROLE = "soak.gpulease.io/role"
_TAINT = "regulars"


class Regulars:
    def __init__(self, scene, rng):
        self.namespace = scene.new_namespace()
        self._scene, self._rng = scene, rng
        counts = {"serves": 1, "takes-turns": 2, "grows": 1, "gang": 1, "moves": 7}
        taints = [{"key": _TAINT, "effect": "NoSchedule"}]
        self._nodes = {
            role: [scene.node("40Gi", "40Gi", taints=taints) for _ in range(count)] for role, count in counts.items()
        }
        parks = {"park": True, "yield_when_idle": "1s"}
        self._deployments = [
            *(self._deploy(5, "24Gi", "serves", node, idle=True, **parks) for node in self._nodes["serves"]),
            *(self._deploy(4, "24Gi", "takes-turns", node, idle=True, **parks) for node in self._nodes["takes-turns"]),
            *(self._deploy(2, "8Gi", "moves", node, movable=True, policy="spread") for node in self._nodes["moves"]),
        ]

    @property
    def nodes(self):
        return [node for nodes in self._nodes.values() for node in nodes]

    def step(self, pods):
        own = defaultdict(list)
        for pod in pods:
            if pod["metadata"]["namespace"] == self.namespace and pod["status"]["phase"] in ("Pending", "Running"):
                own[pod["metadata"]["labels"][_ROLE]].append(pod)
        for act in (self._serve, self._compete, self._grow, self._gather, self._crowd):
            with contextlib.suppress(ApiError):
                act(own)

    def leave(self):
        for deployment in self._deployments:
            deployment.delete()

    def _serve(self, own):
        for pod in self._rng.sample(servers := own[self._label("serves")], min(len(servers), 1)):
            self._play(pod, {_IDLE: str(self._rng.random() < 0.6).lower()})

    def _compete(self, own):
        """Replicas get onto a full card only while the others are idle. Once all are there, they work without end."""
        for node in self._nodes["takes-turns"]:
            running = [pod for pod in own[self._label("takes-turns", node)] if pod["status"]["phase"] == "Running"]
            idle = str(len(running) < 4).lower()
            for pod in (pod for pod in running if pod["metadata"]["annotations"][_IDLE] != idle):
                self._play(pod, {_IDLE: idle})

    def _grow(self, own):
        growing = own[self._label("grows")]
        if len(growing) < 3:
            self._pod("2Gi", "grows", max_memory="24Gi", uses="1Gi", run_for="12s")
        for pod in self._rng.sample(growing, min(len(growing), 1)):
            gib = int(pod["metadata"]["annotations"][_USES].removesuffix("Gi"))
            self._play(pod, {_USES: f"{min(gib * 3 // 2 + 2, 24)}Gi"})

    def _gather(self, own):
        if len(own[self._label("gang")]) < 6:
            self._scene.gang(2, "8Gi", run_for="1s", **self._options("gang", self._nodes["gang"][0]))

    def _crowd(self, own):
        """A whole card is asked for while each card holds a movable pod. Otherwise one is deleted, to spread them."""
        for node in self._nodes["moves"]:
            movable = [pod for pod in own[self._label("moves", node)] if "deletionTimestamp" not in pod["metadata"]]
            if own[self._label("whole", node)] or [pod["status"]["phase"] for pod in movable] != ["Running"] * 2:
                continue
            if len({pod["metadata"]["annotations"]["grant.gpulease.io/devices"] for pod in movable}) == 2:
                self._pod(None, "whole", node, gpus=1, run_for="0s")
            else:
                self._scene.api.delete(PODS, movable[0]["metadata"]["name"], self.namespace)

    def _label(self, role, node=None):
        return f"{role}.{(node or self._nodes[role][0]).name}"

    def _options(self, role, node):
        spec = {"tolerations": [{"key": _TAINT}], "nodeSelector": {"kubernetes.io/hostname": node.name}}
        return {"namespace": self.namespace, "labels": {_ROLE: self._label(role, node)}, "spec": spec}

    def _deploy(self, replicas, memory, role, node, **options):
        return self._scene.deployment(replicas, memory, **self._options(role, node), **options)

    def _pod(self, memory, role, node=None, **options):
        self._scene.pod(memory, **self._options(role, node or self._nodes[role][0]), **options)

    def _play(self, pod, annotations):
        self._scene.api.patch(PODS, pod["metadata"]["name"], self.namespace, {"metadata": {"annotations": annotations}})
