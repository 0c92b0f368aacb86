"""The real Machine through the real pynvml, on simulated cards. Real cards are in test_gpu.py."""

import threading
from pathlib import Path

import pytest

from gpulease.model.card import Health
from gpulease.settings import Settings
from gpulease_device_plugin.hardware.machine import NvmlMachine
from gpulease_device_plugin.hardware.xids import QUIET_PERIOD
from gpulease_device_plugin.machine import PodUse, ProbeFailed
from tests.support.nvml import DRIVER_NOT_LOADED, UNKNOWN_ERROR, Process
from tests.unit.device_plugin.stand_ins import POD_A, POD_B, until

OK, FAILED, UNKNOWN, EXCLUDED = Health.HEALTHY, Health.FAILED, Health.UNKNOWN, Health.EXCLUDED


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def machine(driver, proc, clock):
    return NvmlMachine(Settings(margin_mib=100, probe_timeout=60), proc.path, clock)


async def health(machine):
    return [card.health for card in await machine.probe()]


def threads_in_driver():
    return sum(thread.name.startswith("nvml") for thread in threading.enumerate())


async def test_capacity_is_the_total_less_reserve_and_margin(machine, driver):
    cards = await machine.probe()
    assert [(card.index, card.uuid) for card in cards] == list(enumerate(card.uuid for card in driver.cards))
    card = cards[0]
    assert (card.model, card.total_mib, card.capacity_mib) == ("NVIDIA A100-SXM4-80GB", 16384, 15884)
    assert (card.health, card.used_mib, card.pods) == (OK, 0, {})


@pytest.mark.parametrize(("parking", "capacity_mib"), [(False, 15984), (True, 15952)])
async def test_parking_keeps_a_margin_for_the_drivers_own_copying(driver, proc, parking, capacity_mib):
    machine = NvmlMachine(Settings(margin_mib=0, parking_enabled=parking, probe_timeout=60), proc.path)
    assert (await machine.probe())[0].capacity_mib == capacity_mib


async def test_instances_are_offered_where_their_gpu_may_not_be_read(driver, proc):
    with driver.changing():
        driver.cards[0].lay_out("1g.5gb", "2g.10gb")
        driver.cards[0].hidden = True
    cards = await NvmlMachine(Settings(mig_enabled=True, probe_timeout=60), proc.path).probe()
    assert [(card.health, card.instance.parent_mib) for card in cards if card.instance] == [(OK, 15 * 1024)] * 2


async def test_an_old_drivers_reserve_counts_as_used(machine, driver):
    with driver.changing():
        driver.old = True
    card = (await machine.probe())[0]
    assert (card.health, card.capacity_mib, card.used_mib) == (OK, 16284, 400)


async def test_a_lost_card_keeps_its_name_and_takes_out_no_other(machine, driver):
    before = (await machine.probe())[1]
    with driver.changing():
        driver.cards[1].lost = True
    assert await health(machine) == [OK, FAILED, OK, OK]
    lost = (await machine.probe())[1]
    assert (lost.uuid, lost.capacity_mib, lost.used_mib, lost.pods) == (before.uuid, before.capacity_mib, None, None)
    assert "lost" in lost.reason
    with driver.changing():
        driver.cards[1].lost = False
    assert await health(machine) == [OK] * 4


async def test_a_card_lost_before_the_start_is_reported_without_a_name(machine, driver):
    with driver.changing():
        driver.cards[0].lost = True
    assert [card.index for card in await machine.probe()] == [1, 2, 3]
    assert machine.nameless == {0: "NVML: GPU is lost"}


async def test_a_card_that_vanishes_fails_although_the_others_move_up(machine, driver):
    await machine.probe()
    with driver.changing():
        gone = driver.cards.pop(0)
    assert {card.uuid: card.health for card in await machine.probe()} == {
        gone.uuid: FAILED,
        **{card.uuid: OK for card in driver.cards},
    }


async def test_an_unexplained_error_evicts_nobody(machine, driver):
    await machine.probe()
    with driver.changing():
        for card in driver.cards:
            card.error = UNKNOWN_ERROR
    assert await health(machine) == [UNKNOWN] * 4
    with driver.changing():
        driver.cards[2].error = 0
    assert await health(machine) == [UNKNOWN, UNKNOWN, OK, UNKNOWN]


async def test_application_xids_change_nothing(machine, driver):
    await machine.probe()
    with driver.changing():
        driver.cards[0].xids += [13, 31, 32, 43, 45, 63, 68, 92, 94, 109]
    assert await health(machine) == [OK] * 4


@pytest.mark.parametrize("xid", [48, 64, 79, 95])
async def test_an_xid_that_needs_a_reset_fails_its_card_for_as_long_as_the_plugin_runs(machine, driver, clock, xid):
    await machine.probe()
    with driver.changing():
        driver.cards[2].xids += [xid, 45, 999]
    assert await health(machine) == [OK, OK, FAILED, OK]
    clock.now += 100 * QUIET_PERIOD
    card = (await machine.probe())[2]
    assert (card.health, card.reason) == (
        FAILED,
        f"the driver reported Xid {xid}; reset the card, and restart the plugin",
    )


async def test_an_unknown_xid_closes_its_card_until_it_has_been_quiet(machine, driver, clock):
    await machine.probe()
    for xid in (999, 998):
        with driver.changing():
            driver.cards[2].xids.append(xid)
        assert f"Xid {xid}" in (await machine.probe())[2].reason
        clock.now += QUIET_PERIOD - 1
        assert await health(machine) == [OK, OK, UNKNOWN, OK]
    clock.now += 2
    assert await health(machine) == [OK] * 4


async def test_an_admin_can_move_an_xid_to_another_list(driver, proc):
    machine = NvmlMachine(Settings(ignored_xids=(79,), fatal_xids=(13,)), proc.path)
    await machine.probe()
    with driver.changing():
        for card, xid in zip(driver.cards, (79, 13, 31), strict=False):
            card.xids.append(xid)
    assert await health(machine) == [OK, FAILED, UNKNOWN, OK]


async def test_a_card_that_the_driver_wants_reset_stays_out_until_it_is(machine, driver):
    with driver.changing():
        driver.cards[0].recovery_action = 1
    assert await health(machine) == [UNKNOWN, OK, OK, OK]
    with driver.changing():
        driver.cards[0].recovery_action = 0
    assert await health(machine) == [OK] * 4


async def test_a_failed_driver_says_how_to_mend_it_and_is_picked_up_again(machine, driver):
    await machine.probe()
    with driver.changing():
        driver.error = DRIVER_NOT_LOADED
    with pytest.raises(ProbeFailed, match="Driver Not Loaded; load the nvidia kernel module"):
        await machine.probe()
    with driver.changing():
        driver.error = 0
    await machine.probe()
    with driver.changing():
        driver.cards[0].xids.append(79)
    assert await health(machine) == [FAILED, OK, OK, OK]


async def test_no_card_is_a_failed_probe(machine, driver):
    with driver.changing():
        driver.cards.clear()
    with pytest.raises(ProbeFailed, match="no GPU"):
        await machine.probe()


async def test_a_hung_card_costs_one_thread_and_no_other_card(driver, proc):
    machine = NvmlMachine(Settings(probe_timeout=3), proc.path)
    await machine.probe()
    with driver.changing():
        driver.cards[3].hang = True
    for _ in range(10):
        assert await health(machine) == [OK, OK, OK, UNKNOWN]
    await until(lambda: threads_in_driver() == 1)
    with driver.changing():
        driver.cards[3].hang = False
    await until(lambda: threads_in_driver() == 0)
    assert await health(machine) == [OK] * 4


async def test_a_hung_driver_costs_one_thread_and_hides_no_pod(driver, proc):
    machine = NvmlMachine(Settings(probe_timeout=3), proc.path)
    proc.start(100, POD_A)
    with driver.changing():
        driver.hang = True
    for _ in range(10):
        with pytest.raises(ProbeFailed, match="no answer within 3 s"):
            await machine.probe()
    await until(lambda: threads_in_driver() == 1)
    assert await machine.live_pods() == {POD_A}
    with driver.changing():
        driver.hang = False
    await until(lambda: threads_in_driver() == 0)
    assert await health(machine) == [OK] * 4


async def test_a_mig_card_is_left_out_with_its_reason(machine, driver):
    with driver.changing():
        driver.cards[0].mig, driver.cards[1].mig = True, False
    mig, capable, *_ = await machine.probe()
    assert (mig.health, mig.capacity_mib, capable.health) == (EXCLUDED, 0, OK)
    assert "MIG" in mig.reason


async def test_unified_memory_needs_a_size(machine, driver, proc):
    with driver.changing():
        driver.cards[0].unified = True
        driver.cards[0].processes = [Process(memory_mib=700)]
    unsized = (await machine.probe())[0]
    assert (unsized.health, unsized.capacity_mib) == (EXCLUDED, 0)
    assert "unifiedMemoryMiB" in unsized.reason
    sized, ordinary, *_ = await NvmlMachine(Settings(unified_memory_mib=960), proc.path).probe()
    assert (sized.health, sized.capacity_mib, sized.used_mib, ordinary.total_mib) == (OK, 960, 700, 16384)
    machine_mib = int(Path("/proc/meminfo").read_text().split()[1]) // 1024
    assert sized.total_mib == machine_mib, "programs multiply their fraction by all of the machine's memory"


USES = {
    "a pod's processes add up, and one at work makes it busy": (
        [Process(100, 1000), Process(101, 24, utilisation=3, kind="graphics"), Process(200, 512)],
        {POD_A: PodUse(1024, True, 3), POD_B: PodUse(512, False)},
    ),
    "a host process is no pod's": ([Process(1, 9000, utilisation=99)], {}),
    "a process listed twice counts once": (
        [Process(100, 1000), Process(100, 1000, kind="graphics")],
        {POD_A: PodUse(1000, False)},
    ),
    "one unknown size makes the pod's unknown": (
        [Process(100, 1000), Process(101, None)],
        {POD_A: PodUse(None, False)},
    ),
    "work through MPS cannot be seen": ([Process(100, 1000, 50, kind="mps")], {POD_A: PodUse(1000, None)}),
    "an invisible process could be anyone's": ([Process(100, 1000), Process(999, 1000)], None),
}


@pytest.mark.parametrize(("processes", "expected"), USES.values(), ids=USES)
async def test_use_by_pod(machine, driver, proc, processes, expected):
    for pid, pod in ((100, POD_A), (101, POD_A), (200, POD_B)):
        proc.start(pid, pod)
    with driver.changing():
        driver.cards[0].processes = processes
    first, second, *_ = await machine.probe()
    assert (first.pods, second.pods) == (expected, {})


async def test_used_memory_includes_what_no_pod_owns(machine, driver):
    with driver.changing():
        driver.cards[0].processes, driver.cards[0].other_mib = [Process(1, 9000)], 50
    assert (await machine.probe())[0].used_mib == 9050


async def test_without_samples_a_pod_is_not_idle(machine, driver, proc):
    proc.start(100, POD_A)
    with driver.changing():
        driver.cards[0].processes, driver.cards[0].samples = [Process(100, 1000)], False
    assert (await machine.probe())[0].pods == {POD_A: PodUse(1000, None)}


async def test_without_host_pids_nothing_is_known_of_pods(machine, proc):
    proc.write(1, "0::/")
    card = (await machine.probe())[0]
    assert (card.health, card.pods) == (OK, None)
    with pytest.raises(ProbeFailed, match="hostPID"):
        await machine.live_pods()
