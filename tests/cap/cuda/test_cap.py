"""What is counted and refused, and what the library tells of a program's work."""

import os
import subprocess
import sys
import time

import pytest

from gpulease_device_plugin.capping import cap_files
from gpulease_device_plugin.capping.limits import NO_LIMIT_MIB
from tests.cap.cuda.node import LIMIT_MIB, OUT_OF_MEMORY, TENANT, UNKNOWN_ERROR, WAYS
from tests.cap.rig import HERE, build_library

pytestmark = pytest.mark.slow

# The library tells of work once a second at most.
QUIET = 1.1


def test_the_count_is_what_the_driver_holds(node):
    tenant = node.start("start()")
    before = node.used_mib
    assert (tenant("allocate(256)"), node.used_mib) == (0, before + 256)
    assert node.used_mib * 1024 == tenant("ctypes.CDLL(None).fake_used_kib(0)")
    assert tenant("free_and_total()") == (LIMIT_MIB - node.used_mib, LIMIT_MIB)
    assert (tenant("free()"), node.used_mib) == (0, before)
    tenant.kill()
    assert node.used_mib == 0


@pytest.mark.parametrize("way", ["allocate", "allocate_from_pool", "create"])
def test_too_much_is_out_of_memory_and_the_program_goes_on(node, way):
    tenant = node.start("start()")
    assert [tenant(f"{way}({LIMIT_MIB})"), tenant(f"{way}(64)")] == [OUT_OF_MEMORY, 0]
    assert "kubectl gpulease resize pod/demo -n team" in tenant.end()


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_allocating_is_held_and_the_process_goes_on(node, way):
    node.pod.grant(400, 400)
    error, afterwards, total_mib = node.start(program=(sys.executable, "-I", "-S", HERE / "ways.py", way)).receive()
    assert (afterwards, total_mib) == (0, 400) and error in WAYS[way]
    assert 0 < node.used_mib <= 400


def test_a_pod_that_is_only_watched_sees_the_real_card(node):
    uncapped = node.start("start()", LD_PRELOAD=os.environ["LD_PRELOAD"])
    node.pod.grant(NO_LIMIT_MIB, NO_LIMIT_MIB)
    watched = node.start("start()", f"allocate({2 * LIMIT_MIB})", "allocate_managed(64)")
    assert watched("free_and_total()[1]") == uncapped("free_and_total()[1]")
    assert watched("allocate(200_000)") == OUT_OF_MEMORY and watched.end() == ""


def test_processes_share_the_limit_and_follow_a_resize(node):
    first, second = node.start("start()", "allocate(512)"), node.start("start()")
    assert second("allocate(512)") == OUT_OF_MEMORY
    first.kill()
    assert [second("allocate(512)"), second("allocate(512)")] == [0, OUT_OF_MEMORY]
    node.pod.grant(2 * LIMIT_MIB, LIMIT_MIB)
    assert second("allocate(512)") == 0


def test_cards_are_counted_apart(node):
    tenant = node.start("start(0)", "start(1)")
    first, second = node.pod.counted
    assert (tenant("allocate(256)"), node.pod.counted) == (0, [first, second + 256])


def test_managed_memory_counts_on_every_card_and_is_refused_past_the_limit(node):
    tenant = node.start("start()")
    first, second = node.pod.counted
    assert (tenant("allocate_managed(256)"), node.pod.counted) == (0, [first + 256, second + 256])
    assert (tenant("free()"), node.pod.counted) == (0, [first, second])
    assert (tenant(f"allocate_managed({LIMIT_MIB})"), node.pod.counted) == (UNKNOWN_ERROR, [first, second])
    assert [tenant("allocate_managed(64)"), tenant("allocate(64)")] == [0, 0]
    assert "out of GPU memory" in tenant.end()


def test_managed_memory_that_one_card_has_no_room_for_is_charged_to_none(node):
    node.pod.grant(LIMIT_MIB, 100)
    tenant = node.start("start()")
    before = node.pod.counted
    assert (tenant("allocate_managed(128)"), node.pod.counted) == (UNKNOWN_ERROR, before)


def test_launches_copies_and_allocations_are_work_and_waiting_is_not(node):
    def is_work(expression):
        time.sleep(QUIET)
        cap_files.drain(work)
        assert tenant(expression) == 0
        return cap_files.drain(work) > 0

    tenant = node.start("start()", "work()", "allocate_from_pool(8)", "free()", "allocate(8)")
    with cap_files.open_pipe(node.pod.folder / cap_files.WORK) as work:
        busy = "launch()", "write('a', 1)", "allocate(2)", "allocate_from_pool(1)", "create(2)"
        assert [expression for expression in busy if not is_work(expression)] == []
        resting = (
            f"__import__('time').sleep({QUIET}) or 0",
            "cuda.cuEventSynchronize(ended) or cuda.cuEventQuery(ended)",
            "0 * free_and_total()[0]",
        )
        assert [expression for expression in resting if is_work(expression)] == []


def test_work_is_told_once_a_second_at_most(node):
    tenant = node.start("start()", "work()")
    time.sleep(QUIET)
    with cap_files.open_pipe(node.pod.folder / cap_files.WORK) as work:
        began = time.monotonic()
        assert tenant("sum(launch() for _ in range(20_000))") == 0
        assert 1 <= cap_files.drain(work) <= time.monotonic() - began + 1


def test_a_life_with_every_kind_of_memory_passes_the_sanitizers(node, fake_driver, tmp_path):
    """AddressSanitizer's own library comes after the cap here, as it does in a program that was built with it."""
    build_library(node.pod.folder, "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    tenant = node.start(
        *("start()", "work()", "allocate_managed(5)", "free()", "pin(1, WRITE_COMBINED)", "cuda.cuMemFreeHost(pinned)"),
        *("create(2)", "map_created(2)", "allocate_from_pool(9)", "allocate(8)", "write('a')"),
        program=("setarch", "--addr-no-randomize", sys.executable, "-I", "-S", TENANT),
        LD_PRELOAD=f"{node.pod.library} {runtime} {fake_driver}",
        ASAN_OPTIONS="detect_leaks=0:protect_shadow_gap=0",
    )
    for expression in ("holds('a')", "free_and_total()[1] > 0"):
        node.park()
        assert node.ask_parked(tenant, expression) == (True, True)
    assert tenant.end() == ""
