"""The plugin's mover and its helper, when something goes wrong on the way."""

import asyncio
import io
import os
import signal
import subprocess
import tarfile

import psutil
import pytest

from gpulease_device_plugin.capping import cap_files
from gpulease_device_plugin.machine import Mode, ProcessState, Step
from gpulease_device_plugin.parking.helpers import Helpers
from gpulease_device_plugin.parking.mover import MoveFailed
from tests.cap.cuda.node import CARD_MIB, LIMIT_MIB, OUT_OF_MEMORY
from tests.cap.rig import SOURCE, build_library
from tests.support.libcuda import LIBCUDA, TOO_OLD_TO_PARK, fetch_libcuda
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def holding(node, mib=8, **env):
    return node.start("start()", f"allocate({mib})", "write('mine')", **env)


def are_whole(*tenants):
    return all(tenant("holds('mine')") is True for tenant in tenants)


def test_a_refusal_is_undone_for_all_processes(node):
    tenants = [holding(node), holding(node, FAKE_FAULT="checkpoint-fails"), holding(node)]
    before = node.used_mib
    with pytest.raises(MoveFailed, match="Checkpoint with error"):
        node.park()
    assert node.restore() and are_whole(*tenants) and node.used_mib == before


def test_a_call_that_hangs_is_given_up_and_undone(node):
    tenant = holding(node, FAKE_FAULT="checkpoint-is-slow")
    assert not node.obstacle()
    node.restart(parking_timeout=1)
    with pytest.raises(MoveFailed, match=r"longer than parking\.timeout"):
        node.park()
    node.restart()
    assert node.restore() and are_whole(tenant)


@pytest.mark.parametrize("state_of_newer_driver", [4, 5])
def test_a_state_between_the_known_ones_is_waited_out(node, monkeypatch, state_of_newer_driver):
    tenant, call, answers = holding(node), node.helpers.call, [state_of_newer_driver] * 2
    node.park()

    async def still_copying_at_first(name, pid):
        return answers.pop() if name == "GetState" and answers else await call(name, pid)

    monkeypatch.setattr(node.helpers, "call", still_copying_at_first)
    assert node.restore() and are_whole(tenant) and not answers


def test_parking_goes_on_when_the_helper_dies_in_a_call(node):
    tenant = holding(node, FAKE_FAULT="checkpoint-is-slow")

    async def park_and_kill():
        parking = asyncio.create_task(node.mover.park(node.grant))
        await asyncio.to_thread(eventually, lambda: node.checkpointer.mode("id") is Mode.PARKING)
        await asyncio.sleep(1)
        for child in psutil.Process().children():
            if any(word.endswith("helper.py") for word in child.cmdline()):
                os.kill(child.pid, signal.SIGKILL)
        await parking

    node.run(park_and_kill())
    assert node.used_mib == 0 and node.restore() and are_whole(tenant)


@pytest.mark.parametrize("finish", ["park", "restore"])
def test_a_new_plugin_finishes_or_undoes_whatever_it_finds(node, finish):
    tenants = [holding(node), holding(node)]
    before, steps = node.used_mib, [(step, tenant) for step in Step for tenant in tenants]
    for count in range(len(steps) + 1):
        for step, tenant in steps[:count]:
            node.checkpointer.set_mode("id", Mode.PARKING if step in (Step.LOCK, Step.CHECKPOINT) else Mode.RESTORING)
            node.run(node.checkpointer.step(step, tenant.process.pid))
        node.restart()
        if finish == "park":
            node.park()
            assert node.used_mib == 0
        assert node.restore() and node.used_mib == before and are_whole(*tenants)


def test_nothing_is_restored_until_the_card_really_has_the_room(node):
    tenant = holding(node)
    node.park()
    node.others_mib = CARD_MIB - LIMIT_MIB + 1
    assert not node.restore()
    assert node.run(node.checkpointer.state(tenant.process.pid)) is ProcessState.CHECKPOINTED
    node.others_mib -= 1
    assert node.restore()


def test_a_restore_that_fails_is_final_and_a_process_that_has_died_is_no_failure(node):
    dying, large = holding(node), holding(node, 200)
    node.park()
    dying.kill()
    node.pod.grant(100, 100)
    with pytest.raises(MoveFailed, match="Restore with error 2"):
        node.restore()
    node.pod.grant(LIMIT_MIB, LIMIT_MIB)
    with pytest.raises(MoveFailed):
        node.restore()
    large.kill()
    assert node.restore()


def test_an_old_or_missing_driver_is_named(node):
    reasons = {"older than 580": str(fetch_libcuda(TOO_OLD_TO_PARK) / LIBCUDA), "cannot load libcuda": "libcuda.so.0"}
    for reason, path in reasons.items():
        node.helpers = Helpers(path.__str__)
        node.restart()
        assert reason in node.obstacle()


def test_a_pod_with_the_library_of_release_5ffce4e_is_still_served(node, tmp_path):
    """Its CUDA processes could not be parked safely. A pod without one was parked, and must wake."""
    archive = subprocess.check_output(["git", "archive", "5ffce4e", "."], cwd=SOURCE)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(tmp_path / "release", filter="data")
    build_library(node.pod.folder, '-DFOLDER="pod"', source=tmp_path / "release")
    for name in (cap_files.WORK, cap_files.WAKES):
        (node.pod.folder / name).unlink()

    node.park()
    tenant = node.start()
    tenant.send("start()")
    assert node.hears_sign(within=20) and node.restore() and tenant.receive() == 0
    assert [tenant(f"allocate({LIMIT_MIB})"), tenant("allocate(256)")] == [OUT_OF_MEMORY, 0]
    assert node.checkpointer.processes("id") == {tenant.process.pid: sum(node.pod.counted)} and node.used_mib > 256
    assert "earlier version of the cap" in node.obstacle()
