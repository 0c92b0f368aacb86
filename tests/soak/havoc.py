"""The faults, one after another. Each is over when its method returns, though a killed part may still be starting."""

import contextlib
import time
from collections import Counter

from gpulease.kube.api import LEASES, PODS
from gpulease.kube.errors import ApiError
from gpulease.model.names import POD_LABEL
from tests.support.calls import WRITE
from tests.support.objects import Handle
from tests.support.proxy import EVERYONE
from tests.support.waiting import eventually

# Never killed, so that their memory can be judged over the whole run.
SPARED = ("extender-1", "operator-1")


class Havoc:
    def __init__(self, cluster, nodes, rng):
        self.done = Counter()
        self.lost_node = nodes[0]
        self._cluster, self._proxy, self._nodes, self._rng = cluster, cluster.proxy, nodes, rng
        self._deck = []

    def step(self):
        """Dealt from a shuffled deck, so that a few minutes meet every kind."""
        if not self._deck:
            parts = (
                "extender-0",
                "extender-0",
                "operator",
                "operator",
                "scheduler",
                "webhook",
                "nodes",
                "apiserver",
                "etcd",
            )
            self._deck = [(f"kill -9 {part}", self._kill, part) for part in parts] + [
                ("spells of 429", self._refuse, 429),
                ("spells of 500", self._refuse, 500),
                ("spells of 503", self._refuse, 503),
                ("spells of lost replies", self._disturb_writes, self._proxy.lose_reply),
                ("spells of late writes", self._disturb_writes, self._proxy.stall),
                ("spells of late replies", self._disturb_writes, self._proxy.stall_reply),
                ("watches cut", self._proxy.cut_watches, None, EVERYONE),
                ("watches expired", self._proxy.expire_watches, None, ("extender", "operator", "nodes")),
                ("watches frozen", self._freeze),
                ("nodes drained", self._drain),
                ("nodes cut off", self._cut_off),
                ("nodes cordoned with kubectl", self._cordon),
                ("objects nested too deep", self._nest),
                ("pods' leases deleted", self._delete_leases),
            ]
            self._rng.shuffle(self._deck)
        name, act, *arguments = self._deck.pop()
        act(*arguments)
        self.done[name] += 1

    def _kill(self, part):
        self._cluster.kill(part)
        if part in ("apiserver", "etcd"):
            self._cluster.start(part, "apiserver")

    def _refuse(self, status):
        with self._proxy.refuse(lambda _: self._rng.random() < 0.3, by=EVERYONE, status=status):
            self._pause()

    def _disturb_writes(self, fault):
        with fault(lambda call: WRITE(call) and self._rng.random() < 0.2, by=("extender", "operator", "nodes")):
            self._pause()

    def _freeze(self):
        with self._proxy.freeze_watches(by=self._rng.choice(["extender-0", "extender-1", "operator-1", "nodes"])):
            self._pause()

    def _drain(self):
        node = self._rng.choice(self._nodes)
        _insist(node.drain)
        self._pause()
        _insist(node.uncordon)

    def _cordon(self):
        node = self._rng.choice(self._nodes)
        _insist(lambda: node.patch({"spec": {"unschedulable": True}}))
        self._pause()
        _insist(lambda: node.patch({"spec": {"unschedulable": None}}))

    def _nest(self):
        for resource in (PODS, LEASES):
            for handle in self._some(resource):
                with contextlib.suppress(ApiError):
                    handle.nest_managed_fields(1100)

    def _delete_leases(self):
        for handle in self._some(LEASES, POD_LABEL):
            with contextlib.suppress(ApiError):
                handle.delete()

    def _some(self, resource, labels=""):
        api = self._cluster.api
        (found,) = eventually(lambda: [api.items(resource, labels=labels)])
        return [Handle(api, resource, each["metadata"]) for each in self._rng.sample(found, min(len(found), 3))]

    def _cut_off(self):
        _insist(lambda: self.lost_node.play(fault="offline"))
        self._pause()
        _insist(lambda: self.lost_node.play(fault=None))

    def _pause(self):
        """On either side of settleAfter and nodeLostAfter."""
        time.sleep(self._rng.uniform(2, 7))


def _insist(action):
    def done():
        try:
            action()
        except ApiError as error:
            raise AssertionError(error) from error
        return True

    eventually(done)
