"""On a machine with a real NVIDIA GPU: `pytest -m gpu`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpulease.model.card import Health
from gpulease.settings import Settings
from gpulease_device_plugin.hardware.machine import NvmlMachine
from tests.unit.device_plugin.stand_ins import POD_A

ALLOCATED_MIB = 1024
CONTEXT_MIB = 1536  # more than any CUDA context takes
HOLD_MEMORY = f"""
import ctypes, sys
cuda = ctypes.CDLL("libcuda.so.1")
context, pointer = ctypes.c_void_p(), ctypes.c_uint64()
assert cuda.cuInit(0) == 0
assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert cuda.cuCtxSetCurrent(context) == 0
assert cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t({ALLOCATED_MIB} << 20)) == 0
print("holding", flush=True)
sys.stdin.read()
"""


def has_gpu():
    return shutil.which("nvidia-smi") and b"GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout


pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not has_gpu(), reason="no NVIDIA GPU")]


async def usable_cards(machine):
    cards = [card for card in await machine.probe() if card.health is not Health.EXCLUDED]
    return cards or pytest.skip("every card is in MIG mode or has unified memory")


async def test_the_probe_agrees_with_nvidia_smi():
    query = ["nvidia-smi", "--query-gpu=uuid,index,name,memory.total,memory.reserved", "--format=csv,noheader,nounits"]
    rows = {
        row[0]: row[1:] for row in (line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    }
    machine = NvmlMachine(Settings(margin_mib=100), Path("/proc"))
    assert {card.uuid for card in await machine.probe()} == rows.keys()
    for card in await usable_cards(machine):
        index, model, total, reserved = rows[card.uuid]
        assert (card.index, card.model, card.health) == (int(index), model, Health.HEALTHY)
        assert card.total_mib == pytest.approx(int(total), abs=1)
        assert card.capacity_mib == pytest.approx(int(total) - int(reserved) - 100, abs=2)


async def test_a_cuda_allocation_is_attributed_to_its_process(proc):
    """The process is real; only its cgroup is made up, to put it in a pod."""
    machine = NvmlMachine(Settings(), proc.path)
    uuid = (await usable_cards(machine))[0].uuid
    command, environment = [sys.executable, "-c", HOLD_MEMORY], {**os.environ, "CUDA_VISIBLE_DEVICES": uuid}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"holding\n"
        for each in Path("/proc").glob("[0-9]*"):
            proc.write(each.name, "0::/system.slice")
        proc.start(holder.pid, POD_A)
        (card,) = (card for card in await NvmlMachine(Settings(), proc.path).probe() if card.uuid == uuid)
    assert card.pods is not None, "the driver names processes that are not visible here; use the host's PID namespace"
    assert ALLOCATED_MIB <= card.pods[POD_A].memory_mib <= ALLOCATED_MIB + CONTEXT_MIB
    assert card.used_mib >= ALLOCATED_MIB
