"""The plugin's mover, its helper and the cap's library together, on real processes and a stand-in libcuda."""

import asyncio
import os
import select
import signal
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from gpulease.model.ledger import POD, Grant, Holder, Parking, Share
from gpulease.settings import Settings
from gpulease_device_plugin import cap_files
from gpulease_device_plugin.cap_files import Flag
from gpulease_device_plugin.machine import CardReading, Mode, PodUse, ProcessState, Step
from gpulease_device_plugin.parking.checkpointer import CudaCheckpointer
from gpulease_device_plugin.parking.helpers import Helpers
from gpulease_device_plugin.parking.mover import MoveFailed, Mover
from tests.cap.rig import LIBCUDA, MIB, OK, UUIDS
from tests.support.waiting import consistently, eventually

GRANT = Grant("id", Holder(POD, "team", "demo", "uid"), (Share(UUIDS[0], 64),), parking=Parking())


class Node:
    """NVML shows what the cap has counted, and `others_mib`."""

    def __init__(self, pod, libcuda, run):
        self.pod, self.run, self.others_mib = pod, run, 0
        self.helpers = Helpers(lambda: str(libcuda))
        self.restart()

    def restart(self, **settings):
        settings = replace(Settings(parking_timeout=20), **settings)
        folders = Path("/proc"), Path("/sys/fs/cgroup")
        self.checkpointer = CudaCheckpointer(lambda _: [self.pod.folder], self.helpers, *folders, settings)
        self.mover = Mover(self.checkpointer, self, settings)

    async def probe(self):
        (own,) = self.pod.counted
        pods = {"uid": PodUse(own, False)} if own else {}
        return [CardReading(UUIDS[0], 0, "H100", 100, 100, used_mib=own + self.others_mib, pods=pods)]

    def park(self):
        self.run(self.mover.park(GRANT))

    def restore(self):
        return self.run(self.mover.restore(GRANT, lambda: True))

    def obstacle(self):
        return self.run(self.mover.obstacle(GRANT))

    @property
    def call_waits(self):
        return cap_files.is_up(self.pod.folder, Flag.A_CALL_WAITS)


@pytest.fixture
def node(pod, built):
    pod.grant(64)
    with asyncio.Runner() as runner:
        node = Node(pod, built[1].with_name(LIBCUDA), runner.run)
        yield node
        runner.run(node.helpers.close())


def holding(pod, mib, **env):
    program = pod.start(**env)
    assert program("cuda-alloc", mib * MIB) == [0]
    return program


def has_answered(program):
    return bool(select.select([program.process.stdout], [], [], 0)[0])


def test_a_full_pod_is_parked_whole_and_its_waiting_calls_return_once_it_is_restored(pod, node):
    programs = [holding(pod, 40), holding(pod, 24)]
    node.park()
    assert pod.counted == [0] and programs[0]("truth")[0] == 0, "its CPU code runs on"
    consistently(lambda: not node.call_waits, 0.3)  # libcuda's own thread waits, and is no sign

    programs[0].send("cuda-call")
    node.run(asyncio.wait_for(node.checkpointer.wait_for_call("id"), 20))
    assert not has_answered(programs[0])
    assert node.restore() and programs[0].receive() == [0]
    assert (pod.counted, node.call_waits) == ([64], False)
    assert programs[1]("cuda-alloc", MIB) == [2], "the slack is gone again"


def test_a_new_process_waits_and_gets_nothing_until_the_parked_ones_have_theirs(pod, node):
    old = holding(pod, 60)
    node.park()
    new = pod.start()
    new.send("alloc", 0, 100, 30 * MIB)
    eventually(lambda: node.call_waits)
    node.checkpointer.set_mode("id", Mode.RESTORING)
    consistently(lambda: not has_answered(new), 0.3)
    assert node.restore()
    assert new.receive()[0] != OK and (new.alloc(100, 4), old("cuda-call")) == (OK, [0])


def test_a_refusal_is_undone_for_all_processes(pod, node):
    programs = [holding(pod, 10), holding(pod, 10, STAND_IN_CHECKPOINT="refuses"), holding(pod, 10)]
    with pytest.raises(MoveFailed, match="Checkpoint with error 801"):
        node.park()
    assert node.restore()
    assert [each("cuda-call") for each in programs] == [[0]] * 3 and pod.counted == [30]


def test_a_call_that_hangs_is_given_up_and_undone(pod, node):
    program = holding(pod, 10, STAND_IN_CHECKPOINT="slow")
    assert not node.obstacle()
    node.restart(parking_timeout=1)
    with pytest.raises(MoveFailed, match=r"longer than parking\.timeout"):
        node.park()
    node.restart()
    assert node.restore() and program("cuda-call") == [0] and pod.counted == [10]


def test_parking_goes_on_when_the_helper_dies_in_a_call(pod, node):
    program = holding(pod, 10, STAND_IN_CHECKPOINT="slow")

    async def park_and_kill():
        parking = asyncio.create_task(node.mover.park(GRANT))
        await asyncio.to_thread(eventually, lambda: node.checkpointer.mode("id") is Mode.PARKING)
        await asyncio.sleep(0.5)
        for child in psutil.Process().children():
            if any(word.endswith("helper.py") for word in child.cmdline()):
                os.kill(child.pid, signal.SIGKILL)
        await parking

    node.run(park_and_kill())
    assert pod.counted == [0] and node.restore() and program("cuda-call") == [0]


@pytest.mark.parametrize("steps", range(9))
@pytest.mark.parametrize("finish", ["park", "restore"])
def test_a_new_plugin_finishes_or_undoes_whatever_it_finds(pod, node, steps, finish):
    programs = [holding(pod, 20), holding(pod, 20)]
    for step, program in [(step, each) for step in Step for each in programs][:steps]:
        node.checkpointer.set_mode("id", Mode.PARKING if step in (Step.LOCK, Step.CHECKPOINT) else Mode.RESTORING)
        node.run(node.checkpointer.step(step, program.process.pid))
    if finish == "park":
        node.park()
        assert pod.counted == [0]
    assert node.restore() and pod.counted == [40]
    assert [each("cuda-call") for each in programs] == [[0], [0]]


def test_nothing_is_restored_until_the_card_really_has_the_room(pod, node):
    program = holding(pod, 10)
    node.park()
    node.others_mib = 37
    assert not node.restore()
    assert node.run(node.checkpointer.state(program.process.pid)) is ProcessState.CHECKPOINTED
    node.others_mib = 36
    assert node.restore()


def test_a_restore_that_fails_is_final_and_a_process_that_has_died_is_no_failure(pod, node):
    dying, large = holding(pod, 10), holding(pod, 50)
    node.park()
    dying.kill()
    pod.grant(8)
    with pytest.raises(MoveFailed, match="Restore with error 2"):
        node.restore()
    pod.grant(64)
    with pytest.raises(MoveFailed, match="failed to restore"):
        node.restore()
    large.kill()
    assert node.restore()


def test_what_the_driver_cannot_park_is_known_beforehand(pod, node):
    program = pod.start()
    assert program.alloc(100, 2) == OK and program("dup", 0, 101, 100) == [OK] and not node.obstacle()
    _, address = program("manage", 2 * MIB)
    assert "managed memory" in node.obstacle()
    program("unmap", 2 * MIB, address)
    assert not node.obstacle()

    for command in (("dup", 1, 101, 100), ("export",)):
        sharing = pod.start()
        assert sharing.alloc(100, 2) == OK
        sharing(*command)
        with pytest.raises(MoveFailed, match="shares GPU memory"):
            node.park()
        sharing.end()
        assert not node.obstacle() and node.checkpointer.mode("id") is Mode.AWAKE


def test_an_old_or_missing_driver_is_named(node, monkeypatch):
    monkeypatch.setenv("STAND_IN_CUDA_VERSION", "12080")
    assert node.obstacle() == "the node's driver is older than 580"
    node.helpers = Helpers(lambda: "libcuda.so.0")
    node.restart()
    assert "cannot load libcuda" in node.obstacle()
