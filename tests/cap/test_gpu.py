"""The library on a real NVIDIA GPU: `pytest -m gpu`. It needs a C compiler, and PyTorch for the last test."""

import importlib.util
import os
import subprocess
import sys

import pynvml
import pytest

from gpulease_device_plugin import cap_files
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


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
@pytest.mark.parametrize("allocator", ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_pytorch_runs_out_of_memory_in_the_usual_way(card, allocator):
    tensors, total, size_mib = answer(card.start("-c", FILL_WITH_TORCH, PYTORCH_CUDA_ALLOC_CONF=allocator))
    assert (8 <= tensors < 16, total, size_mib) == (True, 10, LIMIT_MIB)
    card.assert_held_and_counted()
