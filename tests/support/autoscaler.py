"""Stands in for Cluster Autoscaler or Karpenter, with one pool. It decides as their source does, and calls no extender.

Both take the pods whose PodScheduled condition says Unschedulable, drop those that fit a present or a coming node by
kube-scheduler's own rules, and pack the rest on new nodes. It knows only what the tests' pods need of those rules.
"""

import copy

from gpulease.kube.api import NODES, PODS
from gpulease.model.demands import Demands
from gpulease.model.labels import selects
from gpulease.model.node import Node

HOSTNAME = "kubernetes.io/hostname"
KEEPS = {
    "cluster-autoscaler": "cluster-autoscaler.kubernetes.io/scale-down-disabled",
    "karpenter": "karpenter.sh/do-not-disrupt",
}


class Autoscaler:
    def __init__(self, scene, kind, labels, *cards):
        self._scene, self._kind, self._labels, self._cards = scene, kind, labels, cards
        self.ordered, self.nodes = 0, []

    def decide(self):
        """One pass. Returns how many nodes it has ever ordered."""
        live = [each for each in self._scene.api.items(NODES) if self._labels.items() <= _labels(each).items()]
        coming = [self._template(live, number) for number in range(self.ordered - len(self.nodes))]
        bins = [(node, []) for node in (*live, *coming)]
        for pod in filter(self._acts_on, self._scene.api.items(PODS)):
            if not (found := next((each for each in bins if _fits(pod, *each)), None)):
                if not _fits(pod, *(found := (self._template(live, len(bins)), []))):
                    continue
                bins.append(found)
                self.ordered += 1
            found[1].append(pod)
        return self.ordered

    def deliver(self, **play):
        """One of the nodes that were ordered registers."""
        assert len(self.nodes) < self.ordered
        self.nodes.append(self._scene.node(*self._cards, labels=self._labels, **play))
        return self.nodes[-1]

    def would_remove(self):
        """To it, any GPU pod fits in another node's spare slots, so only the annotation keeps a node."""
        return [each for each in self.nodes if each.get()["metadata"]["annotations"].get(KEEPS[self._kind]) != "true"]

    def _acts_on(self, pod):
        waits = any(each.get("reason") == "Unschedulable" for each in pod["status"].get("conditions", ()))
        if self._kind == "karpenter":  # it ignores a pod that selects on the hostname
            return waits and HOSTNAME not in str(Demands.from_json(pod).terms)
        return waits and "cluster-autoscaler.kubernetes.io/pod-scale-up-delay" not in pod["metadata"].get(
            "annotations", ()
        )

    def _template(self, live, number):
        """Cluster Autoscaler copies a live node. Karpenter knows only the pool, whose machines have no slots."""
        metadata = {"resourceVersion": "1", "labels": self._labels | self._scene.selector}
        node = {"metadata": metadata, "status": {"allocatable": {}}}
        if self._kind == "cluster-autoscaler":
            node = copy.deepcopy(live[0]) if live else node | {"status": {"allocatable": {"gpulease.io/slot": "256"}}}
        node["metadata"]["name"] = _labels(node)[HOSTNAME] = f"template-{number}"
        return node


def _labels(body):
    return body["metadata"].get("labels", {})


def _fits(pod, node, others):
    wanted = (name for each in pod["spec"]["containers"] for name in each["resources"].get("requests", ()))
    if any("/" in name and name not in node["status"]["allocatable"] for name in wanted):
        return False
    apart = pod["spec"].get("affinity", {}).get("podAntiAffinity", {})
    terms = apart.get("requiredDuringSchedulingIgnoredDuringExecution", ())
    repelled = any(selects(term["labelSelector"], _labels(other)) for term in terms for other in others)
    return not repelled and Demands.from_json(pod).accept(Node.from_json(node))
