"""A stand-in kube-scheduler beside a real extender.

It has no five-minute flush of parked pods, so a wake-up that the extender loses shows as a stuck waiter.
"""

import asyncio
import contextlib
from collections import Counter

from gpulease.kube.api import NODES, PODS
from gpulease_extender.extender import Extender
from tests.simulation import books
from tests.simulation.loop import clock
from tests.simulation.server import copy
from tests.simulation.world import Service

BIND_TIMEOUT = 10
LONGEST_BACKOFF = 10


def offered_nodes(server, selector):
    """What the in-tree filters pass."""
    return [
        books.name(node)
        for node in server.all(NODES)
        if books.is_ready(node)
        and not books.is_cordoned(node)
        and (selector or {}).items() <= node["metadata"]["labels"].items()
    ]


class Scheduler:
    def __init__(self, world, name):
        self._world, self._server = world, world.server
        self._requeue = {}  # by the UID of each unbound pod
        # From Kubernetes 1.32, any change of a bound pod retries every pod that an extender refused.
        self._eager = world.rng.random() < 0.3
        self._lag = world.rng.choice((0.01, 2))
        self._extender = Service(world, name, self._build_extender)
        world.server.listeners.append(self._notice)

    def _build_extender(self, api, own_clock):
        extender = Extender(api, self._world.settings, own_clock)
        return extender, [extender.run()]

    def _notice(self, change):
        body = change.new or change.old
        if change.resource == PODS and change.old is None:
            self._requeue[books.uid(body)] = asyncio.Event()
            self._world.spawn(self._schedule(body))
        elif change.resource == PODS and books.uid(body) in self._requeue:
            annotated = change.old["metadata"].get("annotations") != body["metadata"].get("annotations")
            annotated |= change.old["spec"] != body["spec"]
            if change.new is None or annotated or body["spec"].get("nodeName"):
                self._requeue[books.uid(body)].set()
        elif change.resource == NODES or (change.resource == PODS and self._eager):
            for event in self._requeue.values():
                event.set()

    async def _schedule(self, pod):
        uid, backoff = books.uid(pod), 1
        requeue = self._requeue[uid]
        while True:
            requeue.clear()
            if (pod := self._unbound(pod)) is None:
                del self._requeue[uid]
                return
            await self._world.pause(self._lag)  # what the scheduler sends may be out of date
            try:
                parked = not await self._attempt(pod)
            except ConnectionError:
                await asyncio.sleep(backoff)
                backoff = min(2 * backoff, LONGEST_BACKOFF)
            else:
                if parked:
                    await requeue.wait()

    def _unbound(self, pod):
        stored = self._server.find(PODS, pod["metadata"]["name"], pod["metadata"]["namespace"])
        if stored and books.uid(stored) == books.uid(pod) and not stored["spec"].get("nodeName"):
            return stored
        return None

    async def _attempt(self, pod):
        """Whether the pod was bound. An error of either verb is a ConnectionError."""
        if pod["spec"].get("schedulingGates"):
            return False
        offered = offered_nodes(self._server, pod["spec"].get("nodeSelector"))
        if affinity := pod["spec"].get("affinity"):
            (term,) = affinity["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
            offered = [node for node in offered if node in term["matchFields"][0]["values"]]
        if books.uid(pod) in self._world.unbindable:
            self._explain(pod, "pod has unbound immediate PersistentVolumeClaims")
            raise ConnectionError
        if offered and not books.needs_gpu(pod):
            if self._unbound(pod):
                metadata = {key: pod["metadata"][key] for key in ("namespace", "name", "uid")}
                self._server.create(PODS, {"metadata": metadata, "target": {"name": offered[0]}}, "binding")
            return True
        if not offered:
            self._explain(pod, "node(s) didn't match Pod's node affinity/selector")
            return False

        async def filtered(extender):
            if not extender.ready:
                return {"Error": "not ready"}
            return extender.filter({"Pod": copy(pod), "Nodes": None, "NodeNames": list(offered)})

        reply = await self._extender.call(filtered, BIND_TIMEOUT)
        if reply.get("Error"):
            raise ConnectionError
        if not reply.get("NodeNames"):
            texts = Counter(
                {**(reply.get("FailedNodes") or {}), **(reply.get("FailedAndUnresolvableNodes") or {})}.values()
            )
            self._explain(pod, ", ".join(f"{count} {text}" for text, count in sorted(texts.items())))
            return False
        if not set(reply["NodeNames"]) <= set(offered):
            self._world.fail("bad reply", f"filter named {reply['NodeNames']} of {offered}")
        await self._world.pause(self._lag)
        metadata, node = pod["metadata"], self._world.rng.choice(reply["NodeNames"])
        args = {
            "PodName": metadata["name"],
            "PodNamespace": metadata["namespace"],
            "PodUID": metadata["uid"],
            "Node": node,
        }
        started = clock()
        with contextlib.suppress(ConnectionError):
            if not (await self._extender.call(lambda extender: extender.bind(args), BIND_TIMEOUT)).get("Error"):
                if self._unbound(pod):
                    self._world.fail("bad reply", f"bind succeeded, and {books.name(pod)} is unbound")
                return True
            for listener in self._world.on_bind_error:
                listener(self._extender.name, pod, started)
        self._explain(pod, "binding rejected")
        raise ConnectionError

    def _explain(self, pod, why):
        """This moves the pod's version, as it does under attempts that are still running."""
        if self._unbound(pod):
            condition = {"type": "PodScheduled", "status": "False", "message": f"0 nodes are available: {why}."}
            patch = {"status": {"conditions": [condition]}}
            self._server.patch(PODS, pod["metadata"]["name"], pod["metadata"]["namespace"], patch, "status")
