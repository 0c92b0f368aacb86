"""The library on a real NVIDIA GPU: `pytest -m gpu`. It needs a C compiler, and PyTorch for some tests."""

import importlib.util
import subprocess
import sys

import pynvml
import pytest

from gpulease_device_plugin.machine import CardReading, PodUse
from tests.cap.cuda.node import OUT_OF_MEMORY, WAYS, Node, node_around
from tests.cap.cuda.test_every_call import assert_each_call_returns_or_wakes
from tests.cap.cuda.test_pytorch import ALLOCATORS, assert_it_is_capped_parked_and_woken, start_pytorch
from tests.cap.rig import HERE, Pod
from tests.unit.device_plugin.test_gpu import pytestmark as pytestmark

LIMIT_MIB = 4096
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")


class RealNode(Node):
    """NVML is the real one, and the first card has nobody else on it."""

    def __init__(self, pod, run):
        super().__init__(pod, run)
        self._handle = pynvml.nvmlDeviceGetHandleByUUID(pod.uuids[0])
        self._used_before = self._on_card_mib()

    async def probe(self):
        own = sum(process.usedGpuMemory >> 20 for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle))
        total = pynvml.nvmlDeviceGetMemoryInfo(self._handle).total >> 20
        pods = {"uid": PodUse(own, None)} if own else {}
        return [CardReading(self.pod.uuids[0], 0, "", total, total, used_mib=self._on_card_mib(), pods=pods)]

    def take(self, way):
        return self.start(program=(sys.executable, HERE / "ways.py", way))

    def assert_held_and_counted(self, *, exactly=True):
        taken = self._on_card_mib() - self._used_before
        assert 0 < self.used_mib <= LIMIT_MIB and taken <= self.used_mib + 64
        assert not exactly or taken >= self.used_mib - 64

    def _on_card_mib(self):
        return pynvml.nvmlDeviceGetMemoryInfo(self._handle).used >> 20


@pytest.fixture
def node(library, tmp_path, monkeypatch):
    pynvml.nvmlInit()
    uuid = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(0))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", uuid)
    pod = Pod(tmp_path, library, None, [uuid])
    pod.grant(LIMIT_MIB)
    with node_around(pod, RealNode) as node:
        yield node


def test_the_node_passes_its_self_test(library, tmp_path):
    options = "--selftest", f"--cap-library={library}", f"--state-dir={tmp_path}"
    assert subprocess.run([sys.executable, "-m", "gpulease_cli", "device-plugin", *options]).returncode == 0


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_allocating_is_held_and_the_process_goes_on(node, way):
    error, afterwards, total_mib = node.take(way).receive()
    assert (afterwards, total_mib) == (0, LIMIT_MIB) and error in WAYS[way]
    node.assert_held_and_counted(exactly=way != "managed")


def test_processes_share_the_limit_and_a_killed_one_gives_all_back(node):
    assert [process.receive()[0] for process in [node.take("plain") for _ in range(4)]] == [OUT_OF_MEMORY] * 4
    node.assert_held_and_counted()
    node.pod.close()
    assert node.used_mib == 0


def test_nvidia_smi_shows_the_grant(node):
    query = "nvidia-smi", f"--id={node.pod.uuids[0]}", "--query-gpu=memory.total", "--format=csv,noheader,nounits"
    assert node.start(program=query).receive() == LIMIT_MIB


def test_managed_memory_is_known_to_stand_in_the_way_of_parking(node):
    node.take("managed").receive()
    assert "managed memory" in node.obstacle()


@pytest.mark.timeout(900)
def test_each_call_in_a_parked_process_returns_or_wakes_it(node):
    assert_each_call_returns_or_wakes(node)


@needs_torch
@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_pytorch_is_capped_parked_and_woken(node, allocator):
    assert_it_is_capped_parked_and_woken(node, start_pytorch(node, allocator, sys.executable), LIMIT_MIB)
    node.assert_held_and_counted()


@needs_torch
def test_a_training_loop_computes_what_it_would_have_without_parking(node):
    undisturbed, parked = (start_pytorch(node, ALLOCATORS[0], sys.executable) for _ in range(2))
    first, second = undisturbed("train()"), undisturbed("train()")
    undisturbed.kill()
    assert parked("train()") == first != second
    node.park()
    assert node.ask_parked(parked, "train()") == (second, True)
