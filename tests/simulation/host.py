"""A GPU node: its cards and processes, a stand-in kubelet, and the real node agent."""

import asyncio
import contextlib
import itertools
from collections import Counter
from dataclasses import dataclass, field

from gpulease.kube.api import NODES, PODS, PatchType
from gpulease.model.card import Health
from gpulease.model.times import format_time
from gpulease_device_plugin.agent import NodeAgent
from gpulease_device_plugin.capping.limits import first_mode, limits_of, maxima_of
from gpulease_device_plugin.grants.gate import GateClosed
from gpulease_device_plugin.machine import CardReading, Mode, Need, PodUse, ProbeFailed, Use
from gpulease_device_plugin.watch import NodeWatch
from tests.simulation import books
from tests.simulation.driver import LOCKED, RUNNING, Driver
from tests.simulation.loop import clock
from tests.simulation.self_tests import Tester
from tests.simulation.world import Service

KUBELET_TIMEOUT = 30
PATIENCE = 30  # of a held allocation


@dataclass
class Sandbox:
    """A pod's processes. It is there from before the start gate until the last of them has gone."""

    pod: dict
    grant_id: str = ""  # set once the container runs
    uses: dict = field(default_factory=dict)
    busy: bool = True

    limits: dict | None = None  # if it is capped
    part: int = 1  # it wants its limit divided by this

    mode: Mode = Mode.AWAKE
    states: dict = field(default_factory=dict)  # of its processes that have allocated, by pid
    calling: bool = False  # it is idle, but for one CUDA call
    maxima: dict = field(default_factory=dict)  # if it is elastic
    need: Need | None = None  # of its held allocation
    held_until: float = 0.0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def held(self):
        """What of `uses` is on the cards."""
        on_card = sum(state in (RUNNING, LOCKED) for state in self.states.values())
        return {uuid: mib * on_card // len(self.states) for uuid, mib in self.uses.items()} if on_card else {}


class Host:
    available = True

    def __init__(self, world, name, model, sizes):
        self.name, self.model = name, model
        self.sizes = {f"GPU-{name}-{index}": size for index, size in enumerate(sizes)}
        self.sandboxes = {}  # by pod UID
        self.failed_cards = set()
        self.stray_use = {}  # MiB beyond any grant, by card and then pod UID; None is a process of the host
        self.probe_fails = False
        self.online = True
        self._world, self._server = world, world.server
        self._deleted = {}
        self._pids = itertools.count(1)
        self.driver = Driver(world, self)
        self.tester = Tester(world, self)
        world.hosts[name] = self
        world.server.listeners.append(self._notice)
        self.report(ready=True)
        self.agent = Service(world, f"agent-{name}", self._build_agent)

    async def probe(self):
        readings = [self._reading(index, uuid) for index, uuid in enumerate(self.sizes)]
        return await self._answer(readings)

    async def live_pods(self):
        return await self._answer(set(self.sandboxes))

    def use(self, grant_id, highest):
        return None if (counted := self.counted(grant_id)) is None else Use(counted, counted)

    def need(self, grant_id):
        return next((sandbox.need for sandbox in self.sandboxes.values() if sandbox.grant_id == grant_id), None)

    async def wait_for_hold(self, grant_id):
        await asyncio.sleep(1)

    def answer(self, grant_id, need, refusal):
        for sandbox in (sandbox for sandbox in self.sandboxes.values() if sandbox.grant_id == grant_id):
            sandbox.held_until = 0 if refusal else clock() + PATIENCE
            self._world.seen["growths refused"] += bool(refusal)

    async def change_use(self, sandbox, uuid, mib):
        """An elastic pod allocates or frees, as the cap's library would let it."""
        if sandbox.need or not sandbox.states:
            return
        sandbox.calling |= sandbox.mode is not Mode.AWAKE
        sandbox.held_until, began = clock() + PATIENCE, clock()
        while sandbox.mode is Mode.AWAKE or sandbox.need:
            if mib <= sandbox.limits[uuid] and set(sandbox.states.values()) == {RUNNING}:
                self._world.seen["held allocations served"] += sandbox.need is not None
                sandbox.uses[uuid] = mib
                for listener in self._world.on_growth:
                    listener(self, sandbox)
                break
            if (
                clock() > sandbox.held_until
                or mib > sandbox.maxima.get(uuid, 0)
                or books.uid(sandbox.pod) not in self.sandboxes
            ):
                break
            sandbox.need = Need(uuid, mib)
            await asyncio.sleep(0.5)
        if sandbox.held_until and clock() > sandbox.held_until and began > self._world.calm_since:
            self._world.fail("held without an answer", f"{books.name(sandbox.pod)} waited for {mib} MiB of {uuid}")
        sandbox.need = None

    def set_limits(self, grant_id, limits, maxima):
        for sandbox in self.sandboxes.values():
            if sandbox.grant_id == grant_id and sandbox.limits is not None:
                sandbox.maxima = maxima
            if sandbox.grant_id == grant_id and sandbox.limits not in (None, limits):
                sandbox.limits = limits
                self._world.trace(self.name, f"the cap of {grant_id} is {limits}")
                if not maxima:
                    self._world.spawn(self._follow_limit(sandbox))

    def refusals(self, grant_id):
        return 0

    def has_worked(self, grant_id):
        capped = (each for each in self.sandboxes.values() if each.grant_id == grant_id and each.limits is not None)
        return next((sandbox.busy and bool(sandbox.held) for sandbox in capped), None)

    def counted(self, grant_id):
        capped = (each for each in self.sandboxes.values() if each.grant_id == grant_id and each.limits is not None)
        return next((dict(each.held) for each in capped), None)

    async def _follow_limit(self, sandbox):
        """It takes what a higher limit allows, and may or may not give up what a lower one does not."""
        await self._world.pause(20)
        while sandbox.mode is not Mode.AWAKE and books.uid(sandbox.pod) in self.sandboxes:
            await asyncio.sleep(1)
        if self.sandboxes.get(books.uid(sandbox.pod)) is sandbox:
            keeps = self._world.rng.random() < 0.3
            before = sandbox.uses
            sandbox.uses = {
                uuid: max(mib // sandbox.part, before[uuid] * keeps) for uuid, mib in sandbox.limits.items()
            }
            for listener in self._world.on_growth if any(sandbox.uses[uuid] > before[uuid] for uuid in before) else ():
                listener(self, sandbox)

    def allocate(self, sandbox):
        """A new container's first allocations. In a parked pod they wait."""
        if not sandbox.states and sandbox.mode is Mode.AWAKE:
            sandbox.states = {next(self._pids): RUNNING for _ in range(self._world.rng.randint(1, 3))}
            for listener in self._world.on_growth if sandbox.limits else ():
                listener(self, sandbox)

    def in_use(self, uuid):
        return self._uses_of(uuid).total()

    def used(self):
        return sum((Counter(sandbox.held) for sandbox in self.sandboxes.values()), Counter(self.tester.held))

    def report(self, ready):
        if self._server.find(NODES, self.name) is None:
            labels = {"host": self.name, "gpulease.io/enabled": "true"}
            self._server.create(NODES, {"kind": "Node", "metadata": {"name": self.name, "labels": labels}})
        condition = {"type": "Ready", "status": str(ready), "lastTransitionTime": format_time(int(clock()))}
        state = {"allocatable": {"gpulease.io/slot": "256", "cpu": "8", "pods": "110"}, "conditions": [condition]}
        self._server.patch(NODES, self.name, None, {"status": state}, "status")

    def set_online(self, online):
        """Offline, processes live on, and neither the kubelet nor the agent hears or says anything."""
        self.online = online
        (self._world.network.cut_off.discard if online else self._world.network.cut_off.add)(self.agent.name)

    def _build_agent(self, api, own_clock):
        watch = NodeWatch(api, self.name)
        machine = self, self, self.driver, self.tester, self.tester.history
        agent = NodeAgent(watch, self.name, *machine, self._world.settings, own_clock)
        return agent, [watch.run(), agent.run()]

    async def _answer(self, result):
        await asyncio.sleep(self._world.network.latency())
        if self.probe_fails:
            raise ProbeFailed("the driver does not answer")
        return result

    def _reading(self, index, uuid):
        size = self.sizes[uuid]
        if uuid in self.failed_cards:
            return CardReading(uuid, index, self.model, size, size, Health.FAILED, "Xid 79", None, None)
        uses = self._uses_of(uuid)
        pods = {uid: PodUse(mib, self.sandboxes[uid].busy) for uid, mib in uses.items() if uid}
        return CardReading(uuid, index, self.model, size, size, used_mib=uses.total(), pods=pods)

    def _uses_of(self, uuid):
        uses = Counter({uid: each.held[uuid] for uid, each in self.sandboxes.items() if uuid in each.held})
        uses.update({uid: mib for uid, mib in self.stray_use.get(uuid, {}).items() if uid is None or uid in uses})
        if uuid in self.tester.held:
            uses[None] += self.tester.held[uuid]
        return uses

    def _notice(self, change):
        pod = change.new or change.old
        if change.resource != PODS or pod["spec"].get("nodeName") != self.name:
            return
        if change.new and not (change.old and change.old["spec"].get("nodeName")):
            self._deleted[books.uid(pod)] = asyncio.Event()
            self._world.spawn(self._run_pod(pod))
        elif change.new is None or "deletionTimestamp" in pod["metadata"]:
            self._deleted[books.uid(pod)].set()

    async def _run_pod(self, pod):
        world, deleted = self._world, self._deleted[books.uid(pod)]
        await world.pause(3)
        await self._contact()
        phase = "Failed"
        if not books.needs_gpu(pod):
            await self._set_status(pod, "Running", ready=True)
            await self._told_to_stop(deleted)
        elif not deleted.is_set() or world.rng.random() < 0.5:  # the kubelet's view lags too
            self.sandboxes[books.uid(pod)] = sandbox = Sandbox(pod)
            work = asyncio.create_task(self._work(sandbox))
            stop = asyncio.create_task(self._told_to_stop(deleted))
            await asyncio.wait([work, stop], return_when=asyncio.FIRST_COMPLETED)
            phase = work.result() if work.done() else phase
            work.cancel()
            stop.cancel()
            await world.pause(30)  # it may ignore SIGTERM
            del self.sandboxes[books.uid(pod)]
            world.trace(self.name, f"the processes of {books.name(pod)} ({books.uid(pod)}) are gone")
        await self._set_status(pod, phase, ready=False)
        await self._told_to_stop(deleted)
        if self._stored(pod):
            self._server.delete(PODS, pod["metadata"]["name"], pod["metadata"]["namespace"], grace=0)

    async def _work(self, sandbox):
        world, pod = self._world, sandbox.pod
        await world.pause(60)  # the image pull
        while not await self._admitted(sandbox):
            await asyncio.sleep(10)
        world.trace(self.name, f"{books.name(pod)} ({books.uid(pod)}) starts under {sandbox.grant_id}")
        for listener in world.on_start:
            listener(self, sandbox)
        await self._set_status(pod, "Running", ready=False)
        await world.pause(10)
        await self._set_status(pod, "Running", ready=True)
        idler = pod["metadata"]["labels"]["app"] == "idler"
        server = pod["metadata"]["labels"]["app"] == "server"
        sandbox.busy = server or (not idler and world.rng.random() < 0.5)
        if idler or server or world.rng.random() < 0.5:
            await asyncio.Event().wait()  # a server
        await asyncio.sleep(world.rng.uniform(0, 60))
        while sandbox.mode is not Mode.AWAKE and sandbox.busy:
            await asyncio.sleep(1)
        return world.rng.choice(("Succeeded", "Failed"))

    async def _admitted(self, sandbox):
        pod, rng = sandbox.pod, self._world.rng

        async def ask(agent):
            with contextlib.suppress(GateClosed):
                grant = await agent.gate.admit(pod["metadata"]["namespace"], pod["metadata"]["name"])
                limits, sandbox.mode = limits_of(grant), first_mode(grant)
                sandbox.grant_id, sandbox.part = books.note(pod, "id"), rng.choice((1, 1, 2))
                sandbox.uses = {uuid: mib // sandbox.part for uuid, mib in limits.items()}
                sandbox.maxima = maxima_of(grant)
                has_library = grant.elastic or grant.parking or grant.yield_after or rng.random() < 0.7
                sandbox.limits = limits if has_library else None
                self.allocate(sandbox)
                return True

        with contextlib.suppress(ConnectionError):
            return await self.agent.call(ask, KUBELET_TIMEOUT)

    async def _told_to_stop(self, deleted):
        await deleted.wait()
        await self._world.pause(3)
        await self._contact()

    async def _contact(self):
        while not self.online:
            await asyncio.sleep(1)

    async def _set_status(self, pod, phase, ready):
        await self._contact()
        if self._stored(pod):
            state = {"phase": phase, "conditions": [{"type": "Ready", "status": str(ready)}]}
            name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
            if not books.finished(self._server.get(PODS, name, namespace)):
                self._server.patch(PODS, name, namespace, {"status": state}, "status", PatchType.STRATEGIC)

    def _stored(self, pod):
        stored = self._server.find(PODS, pod["metadata"]["name"], pod["metadata"]["namespace"])
        return stored is not None and books.uid(stored) == books.uid(pod)
