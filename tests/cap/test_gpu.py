"""The library on a real NVIDIA GPU: `pytest -m gpu`. It needs a C compiler, and PyTorch for some tests."""

import asyncio
import contextlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pynvml
import pytest

from gpulease.model.ledger import POD, Grant, Holder, Parking, Share
from gpulease.settings import Settings
from gpulease_device_plugin import cap_files
from gpulease_device_plugin.machine import CardReading, PodUse
from gpulease_device_plugin.parking.checkpointer import CudaCheckpointer
from gpulease_device_plugin.parking.helpers import Helpers
from gpulease_device_plugin.parking.mover import Mover
from tests.cap.rig import HERE, build_library
from tests.unit.device_plugin.test_gpu import pytestmark as pytestmark

LIMIT_MIB = 4096
OUT_OF_MEMORY = 2
WAYS = ("plain", "pitched", "async", "array", "mipmap", "virtual", "graph", "stack", "heap", "managed")
FILL_WITH_TORCH = """
import sys, torch
held = []
try:
    for _ in range(32):
        held.append(torch.ones(1 << 26, device="cuda"))
except torch.OutOfMemoryError:
    held.pop()
print(len(held), int(held[0][:10].sum()), torch.cuda.mem_get_info()[1] >> 20, flush=True)
sys.stdin.read()
"""


TRAIN_WITH_TORCH = """
import sys, torch
torch.manual_seed(0)
model, data = torch.nn.Linear(2048, 2048).cuda(), torch.randn(256, 2048, device="cuda")
optimizer = torch.optim.SGD(model.parameters(), 0.01)
while True:
    for _ in range(20):
        optimizer.zero_grad()
        model(data).pow(2).mean().backward()
        optimizer.step()
    print(model.weight.view(torch.int32).sum().item(), flush=True)
    sys.stdin.readline()
"""
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")


class Card:
    def __init__(self, folder):
        pynvml.nvmlInit()
        self.handle = pynvml.nvmlDeviceGetHandleByIndex(0)
        self.uuid, self.folder, self._running = pynvml.nvmlDeviceGetUUID(self.handle), folder / "pod", []
        self.env = os.environ | {
            "LD_PRELOAD": str(build_library(folder, pod_folder=self.folder)),
            "CUDA_VISIBLE_DEVICES": self.uuid,
        }
        cap_files.create(self.folder, "id", "pod/test", {self.uuid: LIMIT_MIB})
        self._used_before = self._used_mib()

    def start(self, *arguments, **env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._running.append(subprocess.Popen([sys.executable, *arguments], env=self.env | env, text=True, **pipes))
        return self._running[-1]

    def assert_held_and_counted(self, *, exactly=True):
        counted, taken = cap_files.counted_mib(self.folder)[self.uuid], self._used_mib() - self._used_before
        assert 0 < counted <= LIMIT_MIB and taken <= counted + 64
        assert not exactly or taken >= counted - 64

    async def probe(self):
        """The plugin's reading of the card, with our processes as the one pod."""
        ours = {each.pid for each in self._running}
        own = [
            each.usedGpuMemory >> 20
            for each in pynvml.nvmlDeviceGetComputeRunningProcesses(self.handle)
            if each.pid in ours
        ]
        total = pynvml.nvmlDeviceGetMemoryInfo(self.handle).total >> 20
        pods = {"uid": PodUse(sum(own), None)} if own else {}
        return [CardReading(self.uuid, 0, "", total, total, used_mib=self._used_mib(), pods=pods)]

    @contextlib.contextmanager
    def parking(self):
        """Yields what runs a coroutine, the checkpointer, the mover and the grant."""
        helpers, settings = Helpers(lambda: "libcuda.so.1"), Settings()
        checkpointer = CudaCheckpointer(
            lambda _: [self.folder], helpers, Path("/proc"), Path("/sys/fs/cgroup"), settings
        )
        grant = Grant("id", Holder(POD, "team", "test", "uid"), (Share(self.uuid, LIMIT_MIB),), parking=Parking())
        with asyncio.Runner() as runner:
            try:
                yield runner.run, checkpointer, Mover(checkpointer, self, settings), grant
            finally:
                runner.run(helpers.close())

    def kill_all(self):
        while self._running:
            self._running[-1].kill()
            self._running.pop().communicate()

    def _used_mib(self):
        return pynvml.nvmlDeviceGetMemoryInfo(self.handle).used >> 20


@pytest.fixture
def card(tmp_path):
    card = Card(tmp_path)
    yield card
    card.kill_all()


def answer(process):
    return [int(word) for word in process.stdout.readline().split()]


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_allocating_is_held_and_the_process_goes_on(card, way):
    error, afterwards, total_mib = answer(card.start(HERE / "ways.py", way))
    assert (afterwards, total_mib) == (0, LIMIT_MIB)
    assert error == OUT_OF_MEMORY or (way == "heap" and error)
    card.assert_held_and_counted(exactly=way != "managed")


def test_processes_share_the_limit_and_a_killed_one_gives_all_back(card):
    errors = [answer(each)[0] for each in [card.start(HERE / "ways.py", "plain") for _ in range(4)]]
    assert errors == [OUT_OF_MEMORY] * 4
    card.assert_held_and_counted()
    card.kill_all()
    assert cap_files.counted_mib(card.folder) == {card.uuid: 0}


def test_nvidia_smi_shows_the_grant(card):
    query = ["nvidia-smi", f"--id={card.uuid}", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    assert int(subprocess.check_output(query, env=card.env)) == LIMIT_MIB


@needs_torch
@pytest.mark.parametrize("allocator", ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_pytorch_runs_out_of_memory_in_the_usual_way(card, allocator):
    tensors, total, size_mib = answer(card.start("-c", FILL_WITH_TORCH, PYTORCH_CUDA_ALLOC_CONF=allocator))
    assert (8 <= tensors < 16, total, size_mib) == (True, 10, LIMIT_MIB)
    card.assert_held_and_counted()


@needs_torch
def test_pytorch_is_parked_asks_to_wake_and_computes_what_it_would_have(card):
    def next_round(process):
        print(file=process.stdin, flush=True)
        return process

    undisturbed = card.start("-c", TRAIN_WITH_TORCH)
    expected = [answer(undisturbed), answer(next_round(undisturbed))]
    card.kill_all()

    process = card.start("-c", TRAIN_WITH_TORCH)
    assert answer(process) == expected[0] != expected[1]
    with card.parking() as (run, checkpointer, mover, grant):
        run(mover.park(grant))
        with pytest.raises(TimeoutError):
            run(asyncio.wait_for(checkpointer.wait_for_call("id"), 3))
        next_round(process)
        run(asyncio.wait_for(checkpointer.wait_for_call("id"), 10))
        assert run(mover.restore(grant, lambda: True))
    assert answer(process) == expected[1]
    card.assert_held_and_counted()


def test_managed_memory_is_known_to_stand_in_the_way_of_parking(card):
    answer(card.start(HERE / "ways.py", "managed"))
    with card.parking() as (run, _, mover, grant):
        assert "managed memory" in run(mover.obstacle(grant))
