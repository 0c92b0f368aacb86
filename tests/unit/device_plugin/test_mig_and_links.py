"""MIG instances and links, from the real pynvml on simulated cards to the ledger."""

import pytest
from msgspec.structs import replace

from gpulease.model.card import Health
from gpulease.model.ledger import Ledger
from gpulease.settings import Settings
from gpulease_device_plugin.cards.inventory import with_cards
from gpulease_device_plugin.delivery.host import CannotDeliver
from gpulease_device_plugin.hardware.machine import NvmlMachine
from tests.support.nvml import Process
from tests.unit.builders import grant

OK, FAILED, UNKNOWN, EXCLUDED = Health.HEALTHY, Health.FAILED, Health.UNKNOWN, Health.EXCLUDED


@pytest.fixture
def machine(driver, proc):
    return NvmlMachine(Settings(margin_mib=100, probe_timeout=60, mig_enabled=True), proc.path)


async def published(machine, ledger=None):
    return Ledger.from_json(Ledger.to_json(with_cards(ledger or Ledger("node"), await machine.probe())))


def of_first_gpu(ledger):
    return [card for card in ledger.cards if card.physical == ledger.cards[0].uuid]


def lay_out(driver, *profiles):
    with driver.changing():
        driver.cards[0].lay_out(*profiles)


async def test_links_are_published_by_their_closest_kind(machine, driver):
    with driver.changing():
        for card, place in zip(driver.cards, [(1, 1, 0), (1, 2, 0), (-1, 1, 0), (-1, 3, 1)], strict=True):
            card.place = place
    status = Ledger.to_json(await published(machine))["status"]
    assert [{key: each[key] for key in ("nvlink", "switch", "numa") if key in each} for each in status["gpus"]] == [
        {"nvlink": [1], "switch": [2]},
        {"nvlink": [0], "numa": [2]},
        {"switch": [0], "numa": [1]},
        {},
    ]
    assert "requires" not in status


async def test_instances_are_cards_only_when_the_chart_says_so(machine, driver, proc):
    lay_out(driver, "2g.8gb", "1g.4gb")
    ledger = await published(machine)
    parent, large, small = of_first_gpu(ledger)
    assert (parent.health, parent.memory_mib) == (EXCLUDED, 0)
    assert (large.index, large.memory_mib, large.health, small.index) == (100, 8092, OK, 101)
    assert (small.instance.parent, small.instance.profile, small.whole_mib) == (parent.uuid, "1g.4gb", 16384)
    assert Ledger.to_json(ledger)["status"]["requires"] == ["mig"]
    (alone,) = of_first_gpu(await published(NvmlMachine(Settings(), proc.path)))
    assert "mig.enabled" in alone.reason
    assert machine.device_nodes(driver.cards[2].uuid) == ["nvidia2"]
    with pytest.raises(CannotDeliver, match="has not told"):
        machine.device_nodes("GPU-other")


async def test_compute_instances_divide_the_memory_that_they_share(machine, driver):
    lay_out(driver, "1c.2g.8gb", "1c.2g.8gb")
    with driver.changing():
        driver.cards[0].instances[0].processes.append(Process(memory_mib=500))
        driver.cards[0].instances[1].other_mib = 500
    assert [(card.memory_mib, card.used_mib) for card in of_first_gpu(await published(machine))[1:]] == [
        (3996, 500),
        (3996, 0),
    ]


@pytest.mark.parametrize(
    ("fault", "health"),
    [({"lost": True}, FAILED), ({"xids": [79]}, FAILED), ({"error": 999}, UNKNOWN), ({"recovery_action": 1}, UNKNOWN)],
)
async def test_a_fault_of_the_gpu_reaches_its_instances(machine, driver, fault, health):
    lay_out(driver, "1g.4gb", "1g.4gb")
    before = await published(machine)
    with driver.changing():
        vars(driver.cards[0]).update(fault)
    after = await published(machine, before)
    assert [card.health for card in of_first_gpu(after)[1:]] == [health] * 2
    assert [card.health for card in after.cards[1:4]] == [OK] * 3


@pytest.mark.parametrize(
    ("first", "second"), [((), ("1g.4gb",)), (("1g.4gb",), ("3g.12gb",)), (("1g.4gb",), ())], ids=["on", "other", "off"]
)
async def test_a_new_layout_stays_closed_while_the_last_is_granted(machine, driver, first, second):
    def switch(profiles):
        lay_out(driver, *profiles)
        with driver.changing():
            driver.cards[0].mig = bool(profiles)

    switch(first)
    ledger = await published(machine)
    granted = of_first_gpu(ledger)[-1]
    ledger = ledger.with_grant(grant("p", 1, [granted.uuid]))
    switch(second)
    for _ in range(2):
        ledger = await published(machine, ledger)
        assert ledger.card(granted.uuid).health is FAILED
        assert ledger.card(granted.uuid).memory_mib == granted.memory_mib
        assert not any(map(ledger.accepts, of_first_gpu(ledger)))
    ledger = await published(machine, replace(ledger, grants=()))
    assert [card.health for card in of_first_gpu(ledger)] == [EXCLUDED] * len(second) + [OK]


async def test_an_instance_that_a_new_layout_keeps_stays_open(machine, driver):
    lay_out(driver, "1g.4gb", "1g.4gb")
    ledger = await published(machine)
    ledger = ledger.with_grant(grant("p", 1, [ledger.cards[-1].uuid]))
    lay_out(driver, "1g.4gb", "2g.8gb")
    assert {card.uuid[-8:]: card.health for card in of_first_gpu(await published(machine, ledger))[1:]} == {
        "0-1g.4gb": OK,
        "1-1g.4gb": FAILED,
        "1-2g.8gb": UNKNOWN,
    }
