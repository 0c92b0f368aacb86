"""One simulated computer. It outlives its Node object, as a real one does, and so do its processes."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from msgspec import Struct

from gpulease.kube.api import Api
from gpulease.model.grant import Grant
from gpulease.settings import Settings
from gpulease_device_plugin.agent import NodeAgent
from gpulease_device_plugin.grants.gate import GateClosed
from gpulease_device_plugin.selftest.history import SelfTestHistory
from gpulease_device_plugin.watch import NodeWatch
from gpulease_sandbox.nodes.checkpointer import SimulatedCheckpointer
from gpulease_sandbox.nodes.description import NO_PLUGIN
from gpulease_sandbox.nodes.machine import SimulatedMachine
from gpulease_sandbox.nodes.retry import until_answered
from gpulease_sandbox.nodes.self_tester import SimulatedSelfTester, first_history

T = TypeVar("T")


class Shared(Struct, frozen=True):
    """What all hosts have in common."""

    api: Api  # the kubelet's; the agents write through `watch`, with the plugin's rights
    watch: NodeWatch
    settings: Settings
    tasks: asyncio.TaskGroup


class Host:
    """One simulated node, with the real node agent running on it."""

    def __init__(self, name: str, shared: Shared) -> None:
        self.name = name
        self.shared = shared
        self.machine = SimulatedMachine(name, with_instances=shared.settings.mig_enabled)
        self.online = asyncio.Event()
        self._agent: NodeAgent | None = None
        self._self_test_history: SelfTestHistory | None = None  # it outlives the agent, as a file would
        self._agent_tasks: set[asyncio.Task[Any]] = set()

    def connect(self, *, online: bool) -> None:
        """Connects the node or cuts it off. Its agent then stops without a chance to close its ledger."""
        (self.online.set if online else self.online.clear)()
        description = self.machine.description
        wanted = online and bool(description.cards) and description.fault != NO_PLUGIN
        if wanted and self._agent is None:
            machine, shared = self.machine, self.shared
            if self._self_test_history is None:
                self._self_test_history = first_history(machine, parking=shared.settings.parking_enabled)
            self._agent = NodeAgent(
                shared.watch,
                self.name,
                machine,
                machine,
                SimulatedCheckpointer(machine),
                SimulatedSelfTester(machine),
                self._self_test_history,
                shared.settings,
            )
            self._adopt(self.shared.tasks.create_task(self._agent.run()))
        elif not wanted:
            self._agent = None
            for task in self._agent_tasks:
                task.cancel()
        self.probe_soon()

    def probe_soon(self) -> None:
        if self._agent:
            self._agent.probe_soon()

    async def admit(self, namespace: str, name: str) -> Grant:
        """Pass the start gate, or raise GateClosed."""
        await self.online.wait()
        if self._agent is None:
            raise GateClosed("the device plugin is not running")
        asking = self._adopt(asyncio.create_task(self._agent.gate.admit(namespace, name)))
        try:
            await asyncio.wait([asking])
        finally:
            asking.cancel()
        if asking.cancelled():
            raise GateClosed("the device plugin went away")
        return asking.result()

    async def call(self, attempt: Callable[[], Awaitable[None]]) -> None:
        """Make an API call, but not while this host is offline."""

        async def once_online() -> None:
            await self.online.wait()
            await attempt()

        await until_answered(once_online)

    def _adopt(self, task: asyncio.Task[T]) -> asyncio.Task[T]:
        self._agent_tasks.add(task)
        task.add_done_callback(self._agent_tasks.discard)
        return task
