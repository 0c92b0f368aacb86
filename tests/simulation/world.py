"""What all the actors of one run share: the seed's random numbers, the API server, the network and the verdict."""

import asyncio
import hashlib
import math
import random
from collections import Counter

from gpulease.settings import Settings
from tests.simulation.loop import EPOCH, Process, clock
from tests.simulation.network import Client, Network
from tests.simulation.server import Server


class World:
    def __init__(self, seed, echo=None):
        self.rng = random.Random(seed)
        self.server = Server()
        self.network = Network(self.server, self.rng, self.trace)
        self.hosts = {}  # by node name
        self.services = []
        self.unbindable = set()  # the UIDs of pods that kube-scheduler refuses for a reason of its own
        self.on_start = []  # the checks listen to these three
        self.on_growth = []
        self.on_bind_error = []
        self.seen = Counter()  # what happened, to show that a campaign reaches what it claims to
        self.failure = asyncio.get_running_loop().create_future()
        self.digest = hashlib.sha256()
        self.echo = echo
        self.skew = self.rng.choice((0, 0, 3))  # how far a process's clock may be off
        self.sign_works = self.rng.random() < 0.8
        # Chance alone seldom takes a pod through parking and waking, or a gang through its whole life.
        self.focus = {0: "park", 1: "gangs", 2: "serving", 3: "elastic", 4: "moves"}.get(seed % 6)
        self.driver_fault_rate = 0.0
        self.calm_since = math.inf
        self._own = Process("world")
        # Deadlines are short, so that a few minutes hold whole lives and the network's stalls outlast them.
        self.settings = Settings(
            settle_after=self.rng.choice((2.0, 10.0)),
            sweep_interval=self.rng.choice((3.0, 10.0)),
            preemption=self.rng.random() < 0.9,
            starvation_after=self.rng.choice((30.0, 3600.0)),
            starvation_hold=60.0,
            expiry_warning=5.0,
            eviction_grace=15.0,
            max_termination_grace=40.0,
            restore_grace=30.0,
            node_lost_after=20.0,
            lease_retention=60.0,
            ledger_retention=60.0,
            overuse_policy=self.rng.choice(("warn", "evict", "protect", "protect")),
            overuse_grace=10.0,
            serial_start_timeout=30.0,
            parking_timeout=30.0,
            wake_deadline=self.rng.choice((60.0, math.inf)),
            parking_turn=20.0,
            return_for=self.rng.choice((40.0, 86400.0, 86400.0)),
            gang_start_deadline=25.0,
        )

    @property
    def last_activity(self):
        """A read is traffic too, and so is a write that is refused or changes nothing."""
        return max(self.server.last_change, self.network.last_call)

    def trace(self, who, what):
        line = f"{clock() - EPOCH:8.3f} {who}: {what}"
        self.digest.update(line.encode())
        if self.echo:
            self.echo(line)

    def fail(self, kind, detail):
        if not self.failure.done():
            self.trace("VIOLATION", f"{kind}: {detail}")
            self.failure.set_result((kind, detail))

    def spawn(self, coroutine):
        self._own.spawn(coroutine).add_done_callback(self.report_error)

    def report_error(self, task):
        if not task.cancelled() and (error := task.exception()):
            asyncio.get_running_loop().call_exception_handler({"exception": error, "message": "a task failed"})

    async def pause(self, longest):
        """Mostly short, so that things race, and sometimes up to `longest`."""
        await asyncio.sleep(longest * self.rng.random() ** 4)


class Service:
    """A part of the product, started again with empty memory whenever it dies."""

    def __init__(self, world, name, build):
        """`build(api, clock)` returns the object to call and the coroutines to run."""
        self.name = name
        self.process = self.instance = None
        self._world, self._build = world, build
        self._offset = world.rng.uniform(-world.skew, world.skew)
        world.services.append(self)
        world.spawn(self._supervise())

    @property
    def up(self):
        return self.process is not None and self.process.alive

    def kill(self):
        if self.up:
            self.process.kill()

    async def call(self, function, timeout):
        """Runs `function(instance)` in the process, as a request would. The handler outlives a caller that gives up."""
        if not self.up:
            raise ConnectionError
        handler = self.process.spawn(function(self.instance))
        handler.add_done_callback(self._world.report_error)
        await asyncio.wait([handler], timeout=timeout)
        if not handler.done() or handler.cancelled() or handler.exception():
            raise ConnectionError
        return handler.result()

    async def _supervise(self):
        while True:
            self.process = Process(self.name)
            self.instance, loops = self._build(
                Client(self._world.network, self.process), lambda: clock() + self._offset
            )
            tasks = [self.process.spawn(loop) for loop in loops]
            for task in tasks:
                task.add_done_callback(self._world.report_error)
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if self.process.alive:
                await asyncio.sleep(0)  # an exception says more, so it goes first
                self._world.fail("crash", f"a loop of {self.name} ended")
            self._world.trace(self.name, "died")
            self._world.seen["processes killed"] += 1
            await self._world.pause(30)
