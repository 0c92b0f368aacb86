"""Real PyTorch with each of its allocators, through the cap, a park and a wake. `make test-pytorch` runs these."""

import os
from pathlib import Path

import pytest

from tests.cap.cuda.node import LIMIT_MIB
from tests.support import nvml

PYTHON = os.environ.get("GPULEASE_TEST_PYTORCH")
ALLOCATORS = "backend:native", "expandable_segments:True", "backend:cudaMallocAsync"

pytestmark = [pytest.mark.pytorch, pytest.mark.skipif(not PYTHON, reason="run `make test-pytorch`")]


def start_pytorch(node, allocator, python=PYTHON):
    return node.start(program=(python, Path(__file__).with_name("torch_tenant.py")), PYTORCH_CUDA_ALLOC_CONF=allocator)


def assert_it_is_capped_parked_and_woken(node, tenant, limit_mib):
    assert tenant("keep_sample()") is None and tenant("torch.cuda.mem_get_info()[1] >> 20") == limit_mib
    room_mib = limit_mib - node.used_mib
    assert room_mib // 64 - 2 <= tenant("fill()") <= room_mib // 64 + 1 and node.used_mib <= limit_mib
    elapsed = tenant("began.elapsed_time(ended)")

    if "a part of an allocation that failed" in node.obstacle():  # only cudaMallocAsync's pool keeps one
        assert tenant("torch.cuda.synchronize() or torch.cuda.empty_cache()") is None
    assert not node.obstacle()
    node.park()
    assert node.used_mib == 0 and not node.hears_sign(within=1)
    for expression, value in {"torch.cuda.synchronize()": None, "began.elapsed_time(ended)": elapsed}.items():
        assert node.ask_parked(tenant, expression) == (value, False)
    assert node.ask_parked(tenant, "has_sample()") == (True, True)

    calls = {
        "release()": None,
        "torch.cuda.mem_get_info()[1] >> 20": limit_mib,
        "held.append(torch.empty(1 << 24, device='cuda'))": None,
        "on_card.add(1) is None": False,
        "capture()": None,
        "graph.replay()": None,
    }
    for expression, value in calls.items():
        node.park()
        assert node.ask_parked(tenant, expression) == (value, True), expression
    assert tenant("has_sample()") is True


@pytest.fixture(autouse=True)
def with_nvml(node, tmp_path, monkeypatch):
    """PyTorch needs one for expandable segments."""
    driver = nvml.Driver(nvml.build(tmp_path / "nvml"), nvml.cards(2))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver.folder), prepend=":")


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_pytorch_is_capped_parked_and_woken(node, allocator):
    assert_it_is_capped_parked_and_woken(node, start_pytorch(node, allocator), LIMIT_MIB)


def test_a_training_loop_is_parked_and_goes_on(node):
    tenant = start_pytorch(node, ALLOCATORS[0])
    weights = tenant("train()")
    node.park()
    assert node.ask_parked(tenant, "train()") == (weights, True), "no kernel runs, so they stay as they were copied"
