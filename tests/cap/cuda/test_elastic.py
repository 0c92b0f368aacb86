"""Real CUDA calls that are held while their pod's grant grows, and the peaks that the library tells."""

import time

import pytest

from gpulease_device_plugin.capping import cap_files
from tests.cap.cuda.node import LIMIT_MIB, OUT_OF_MEMORY, PATIENCE

pytestmark = pytest.mark.slow
MOST_MIB = 4096


def grant(node, limit_mib=LIMIT_MIB):
    uuids = node.pod.uuids[:2]
    cap_files.set_limits(node.pod.folder, dict.fromkeys(uuids, limit_mib), dict.fromkeys(uuids, MOST_MIB))


def await_need(node):
    for _ in range(PATIENCE * 100):
        if needs := cap_files.needs_kib(node.pod.folder):
            return next(iter(needs.items()))
        time.sleep(0.01)
    raise AssertionError("no allocation is held")


@pytest.mark.parametrize(
    "call", ["allocate(1500)", "allocate_from_pool(1500)", "create(1500)", "allocate_managed(1500)"]
)
def test_an_allocation_waits_until_the_grant_has_grown(node, call):
    grant(node)
    tenant = node.start("start()")
    assert tenant("free_and_total()") == (MOST_MIB - node.used_mib, MOST_MIB)
    tenant.send(call)
    assert await_need(node)[1] > LIMIT_MIB << 10 and not tenant.has_answered(0.1) and node.used_mib <= LIMIT_MIB
    grant(node, MOST_MIB)
    assert tenant.receive() == 0 and not cap_files.needs_kib(node.pod.folder)


def test_a_refusal_ends_only_the_larger_need_and_says_why(node):
    grant(node)
    small, large = node.start("start()"), node.start("start()")
    large.send("allocate(3000)")
    uuid, large_kib = await_need(node)
    small.send("allocate(1200)")
    while await_need(node)[1] == large_kib:
        time.sleep(0.01)
    while not large.has_answered(0.3):  # libcuda may try again, and the plugin answers each try
        cap_files.refuse(node.pod.folder, uuid, large_kib, "its card is full: chat has 70Gi.")
    assert large.receive() == OUT_OF_MEMORY and not small.has_answered(0.1)
    grant(node, 2048)
    assert small.receive() == 0
    assert "cannot grow for 3000 MiB more: its card is full: chat has 70Gi.\n" in large.end()


def test_without_an_answer_it_gives_up_and_its_next_tries_are_not_held(node):
    grant(node)
    tenant = node.start("start()")
    assert tenant("[allocate(3000) for _ in range(3)]") == [OUT_OF_MEMORY] * 3
    assert "has not answered in 30 s" in tenant.end()


def test_past_the_maximum_it_is_refused_at_once(node):
    grant(node)
    tenant = node.start("start()")
    assert tenant(f"allocate({MOST_MIB})") == OUT_OF_MEMORY
    assert "maximum of 4096 MiB. To raise it: kubectl gpulease resize pod/demo -n team --max-memory" in tenant.end()


@pytest.mark.parametrize("ending", ["free()", None], ids=["it frees", "it exits"])
def test_a_peak_between_two_probes_is_told(node, ending):
    with cap_files.open_pipe(node.pod.folder / cap_files.HIGHS) as pipe:
        node.start("start()", "allocate(100)")
        tenant = node.start("start()", "allocate(300)")
        peak_mib = node.used_mib
        assert tenant(ending) == 0 if ending else tenant.end() == ""
        assert node.used_mib <= peak_mib - 300
        assert cap_files.highs_mib(node.pod.folder, pipe)[node.pod.uuids[0]] == peak_mib
