"""The `Api` that the product gets: every call crosses a network that delays, drops and cuts as the seed decides."""

import asyncio
from bisect import bisect_right
from collections import Counter

from gpulease.kube.api import Listing, PatchType
from gpulease.kube.errors import ApiError, Expired, Throttled, Unavailable
from tests.simulation.loop import clock
from tests.simulation.server import Change, copy, selects

LONGEST_DELAY = 40.0  # several times the simulation's deadline for settling a grant
FAULTS = ("throttled", "dropped", "lost reply", "late write", "stalled call", "stalled reply", "crash")
WATCH_FAULTS = ("stale watch", "cut watch", "expired watch")


class Network:
    def __init__(self, server, rng, trace):
        self.server = server
        self.rng = rng
        self.trace = trace
        self.fault_rate = 0.0
        # Some seeds have only a few kinds of fault, which then come thick enough to meet each other.
        self._kinds = rng.sample((*FAULTS, *WATCH_FAULTS), rng.choice((2, 4, 10)))
        self._longest_stall = rng.choice((3.0, LONGEST_DELAY))
        self.last_call = 0.0  # lists and watches aside, which go on for ever
        self.last_fault = {}  # when a call was last disturbed, by process name
        self.injected = Counter()
        self.caller = "world"  # whose call the server is executing
        self.down = False  # for the product; users and kubelets carry on, which is the harder case
        self.cut_off = set()  # the names of processes that reach nothing
        self._watchers = {}
        # Added to every version that the product sees. It falls when etcd is restored, and calls under way then fail.
        self.version_offset = 10**9
        server.listeners.append(self._wake_watchers)

    def fault(self, kinds, weight=1.0):
        if self.rng.random() >= self.fault_rate * weight or not (kinds := [k for k in kinds if k in self._kinds]):
            return None
        kind = self.rng.choice(kinds)
        self.injected[kind] += 1
        return kind

    def restore_etcd(self):
        """Versions go back. The objects stay as they are, since the checks follow their history."""
        self.version_offset -= 10**6
        for resource in list(self._watchers):
            self._wake_watchers(Change(0, resource, None, None))

    def reaches(self, process):
        return not self.down and process.name not in self.cut_off

    def latency(self, stalled=False):
        return self.rng.uniform(0.1, self._longest_stall) if stalled else self.rng.expovariate(1 / 0.02)

    async def next_change(self, resource):
        waiter = asyncio.get_running_loop().create_future()
        self._watchers.setdefault(resource, []).append(waiter)
        await waiter

    def _wake_watchers(self, change):
        for waiter in self._watchers.pop(change.resource, ()):
            if not waiter.done():
                waiter.set_result(None)


class Client:
    def __init__(self, network, process):
        self._network = network
        self._server = network.server
        self._process = process

    async def get(self, resource, name, namespace=None):
        self._network.last_call = clock()
        return await self._call(f"get {resource.plural} {name}", lambda: self._server.get(resource, name, namespace))

    async def list(self, resource, namespace=None, *, labels="", fields="", limit=0, page=""):
        def everything():
            return tuple(self._server.list(resource, namespace, labels, fields))

        items, version, _ = await self._call(f"list {resource.plural}", everything)
        return Listing([self._outward(each) for each in items], str(int(version) + self._network.version_offset))

    async def create(self, resource, body, *, sub=None, dry_run=False):
        what, body = f"create {sub or resource.plural} {body['metadata'].get('name', '')}", self._inward(body)
        return await self._write(what, lambda: self._server.create(resource, body, sub, dry_run))

    async def replace(self, resource, body, *, sub=None):
        what, body = f"replace {resource.plural} {body['metadata']['name']}", self._inward(body)
        return await self._write(what, lambda: self._server.replace(resource, body, sub))

    async def patch(self, resource, name, namespace, body, *, sub=None, form=PatchType.MERGE):
        what, body = f"patch {resource.plural} {name}", self._inward(body)
        return await self._write(what, lambda: self._server.patch(resource, name, namespace, body, sub, form))

    async def delete(self, resource, name, namespace=None, *, uid=None, version=None, grace=None):
        what, version = f"delete {resource.plural} {name}", version and version - self._network.version_offset
        await self._write(what, lambda: self._server.delete(resource, name, namespace, uid, version, grace))

    async def watch(self, resource, version, namespace=None, *, labels="", fields=""):
        history = self._server.history.setdefault(resource, [])
        offset = self._network.version_offset
        if int(version) - offset > self._server.version:
            await asyncio.Event().wait()  # from the future, so no event and no error
        position = bisect_right(history, int(version) - offset, key=lambda change: change.version)
        while True:
            while position == len(history) and offset == self._network.version_offset:
                await self._network.next_change(resource)
            fault = self._network.fault(WATCH_FAULTS, 0.5)
            if fault:
                self._network.trace(self._process.name, f"watch {resource.plural}: {fault}")
            await asyncio.sleep(self._network.latency(stalled=fault in ("stale watch", "expired watch")))
            if fault == "expired watch":
                raise Expired(410, "too old resource version")
            if fault == "cut watch" or not self._network.reaches(self._process):
                raise Unavailable(0, "connection reset")
            if offset != self._network.version_offset:
                raise Unavailable(0, "connection reset")
            changes, position = history[position:], len(history)
            for change in changes:
                if event := _event(change, namespace, labels, fields):
                    yield event[0], _shifted(event[1], offset)

    def _inward(self, body):
        return _shifted(copy(body), -self._network.version_offset)

    def _outward(self, body):
        return _shifted(body, self._network.version_offset)

    async def _write(self, what, execute):
        self._network.last_call = clock()
        return await self._call(what, execute, weight=1.0)

    async def _call(self, what, execute, weight=0.4):
        if not self._process.alive:
            raise asyncio.CancelledError
        network, loop = self._network, asyncio.get_running_loop()
        if not network.reaches(self._process):
            network.last_fault[self._process.name] = clock()
            await asyncio.sleep(5)
            raise Unavailable(0, "no route to host")
        fault, offset = network.fault(FAULTS, weight), network.version_offset
        if fault:
            network.last_fault[self._process.name] = clock()
            network.trace(self._process.name, f"{what}: {fault}")
        if fault in ("throttled", "dropped"):
            await asyncio.sleep(network.latency())
            raise Throttled(429, "too many requests") if fault == "throttled" else Unavailable(503, "unavailable")
        # A request that has left lands whatever becomes of its sender.
        landed = loop.create_future()
        loop.call_later(network.latency(fault in ("late write", "stalled call")), self._land, what, execute, landed)
        if fault == "late write":
            await asyncio.sleep(network.rng.uniform(0, 2))
            raise Unavailable(0, "timed out")
        result = await landed
        if fault == "crash":
            self._process.kill()
        await asyncio.sleep(network.latency(fault == "stalled reply"))
        if fault == "lost reply" or offset != network.version_offset:
            network.last_fault[self._process.name] = clock()
            raise Unavailable(0, "connection reset")
        if isinstance(result, ApiError):
            raise result
        return self._outward(copy(result))

    def _land(self, what, execute, landed):
        self._network.caller = self._process.name
        try:
            result = execute()
        except ApiError as error:
            self._network.trace(self._process.name, f"{what}: {error.status}")
            result = error
        finally:
            self._network.caller = "world"
        if not landed.done():
            landed.set_result(result)


def _shifted(body, offset):
    if isinstance(body, dict) and "resourceVersion" in body.get("metadata", ()):
        body["metadata"]["resourceVersion"] = str(int(body["metadata"]["resourceVersion"]) + offset)
    return body


def _event(change, *selector):
    before, after = selects(change.old, *selector), selects(change.new, *selector)
    if after:
        return "MODIFIED" if before else "ADDED", copy(change.new)
    if before:
        last = copy(change.old)
        last["metadata"]["resourceVersion"] = str(change.version)
        return "DELETED", last
    return None
