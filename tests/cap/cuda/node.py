"""The plugin's own mover, checkpointer and helper, around one pod of real CUDA processes."""

import ast
import asyncio
import contextlib
import os
import select
import sys
from pathlib import Path

from msgspec.structs import replace

from gpulease.model.grant import Grant, Parking
from gpulease.model.shares import POD, Holder, Share
from gpulease.settings import Settings
from gpulease_device_plugin.capping import cap_files
from gpulease_device_plugin.machine import CardReading, PodUse
from gpulease_device_plugin.parking.checkpointer import CudaCheckpointer
from gpulease_device_plugin.parking.helpers import Helpers
from gpulease_device_plugin.parking.mover import Mover
from tests.cap.rig import Process
from tests.support.libcuda import LIBCUDA

TENANT = Path(__file__).with_name("tenant.py")
LIMIT_MIB, CARD_MIB = 1024, 2048
OUT_OF_MEMORY, OUT_OF_RESOURCES, UNKNOWN_ERROR = 2, 701, 999
# Those of ways.py, with the errors that the cap may stop each with.
WAYS = dict.fromkeys(("plain", "pitched", "async", "array", "mipmap", "virtual", "graph", "stack"), (OUT_OF_MEMORY,))
WAYS |= {"heap": (OUT_OF_MEMORY, OUT_OF_RESOURCES), "managed": (UNKNOWN_ERROR,)}
# Seconds. Only a test that fails uses them up.
PATIENCE = 60


class Tenant(Process):
    """tenant.py, or another program that answers as it does."""

    def has_answered(self, within=0):
        return bool(select.select([self.process.stdout], [], [], within)[0])

    def receive(self):
        assert self.has_answered(PATIENCE), "it does not answer"
        return ast.literal_eval(self.receive_line())

    def __call__(self, expression):
        self.send(expression)
        return self.receive()


class Node:
    """NVML shows what the cap has counted, and `others_mib`. The self-test checks that count against the driver's."""

    def __init__(self, pod, run):
        self.pod, self.run, self.others_mib = pod, run, 0
        self.grant = Grant(
            "id", Holder(POD, "team", "demo", "uid"), (Share(pod.uuids[0], LIMIT_MIB),), parking=Parking()
        )
        self.helpers = Helpers(lambda: LIBCUDA)
        self.restart()

    def restart(self, **settings):
        self.checkpointer = CudaCheckpointer(
            lambda _: [self.pod.folder], self.helpers, Path("/proc"), Path("/sys/fs/cgroup")
        )
        self.mover = Mover(self.checkpointer, self, replace(Settings(parking_timeout=PATIENCE), **settings))

    def start(self, *first, program=(sys.executable, "-I", "-S", TENANT), **env):
        """Starts a process in the pod, and has it evaluate `first`, each of which must give 0."""
        preload = f"{self.pod.library} {os.environ.get('LD_PRELOAD', '')}"
        tenant = self.pod.run(Tenant, program, **{"LD_PRELOAD": preload} | env)
        assert {expression: tenant(expression) for expression in first} == dict.fromkeys(first, 0)
        return tenant

    async def probe(self):
        own = self.used_mib
        pods = {"uid": PodUse(own, False)} if own else {}
        return [
            CardReading(self.pod.uuids[0], 0, "H100", CARD_MIB, CARD_MIB, used_mib=own + self.others_mib, pods=pods)
        ]

    @property
    def used_mib(self):
        return self.pod.counted[0]

    def park(self):
        self.run(self.mover.park(self.grant))

    def restore(self):
        return self.run(self.mover.restore(self.grant, lambda: True))

    def obstacle(self):
        return self.run(self.mover.obstacle(self.grant))

    def hears_sign(self, within=PATIENCE):
        with contextlib.suppress(TimeoutError):
            self.run(asyncio.wait_for(self.checkpointer.wait_for_call("id"), within))
            return True
        return False

    def ask_parked(self, tenant, expression):
        """Returns its value, and whether it gave the sign and was woken for it."""
        tenant.send(expression)
        for _ in range(PATIENCE * 100):
            if tenant.has_answered(0.01):
                return tenant.receive(), False
            if cap_files.is_up(self.pod.folder, cap_files.Flag.A_CALL_WAITS):
                assert self.restore()
                return tenant.receive(), True
        raise AssertionError(f"{expression} hangs, and gives no sign to wake")


@contextlib.contextmanager
def node_around(pod, kind=Node):
    with asyncio.Runner() as runner:
        node = kind(pod, runner.run)
        try:
            yield node
        finally:
            pod.close()
            runner.run(node.helpers.aclose())


def environment(libcuda, fake_driver, uuids):
    """For the pod's processes and the plugin's helper alike."""
    return {
        "LD_LIBRARY_PATH": str(libcuda),
        "LD_PRELOAD": str(fake_driver),
        "FAKE_CARDS": ",".join(uuids),
        "CUDA_CACHE_DISABLE": "1",
    }
