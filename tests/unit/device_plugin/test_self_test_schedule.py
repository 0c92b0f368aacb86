"""When a node tests itself, and what follows. The test itself is a stand-in, and crashes are in the simulation."""

import asyncio

import pytest
from msgspec.structs import replace

from gpulease.model.card import SELF_TESTING, Health, Instance
from gpulease.model.grant import Parking, ParkState
from gpulease.model.ledger import Ledger
from gpulease.rules.booking import fits_now
from gpulease_device_plugin.machine import CardReading, SelfTestOutcome
from gpulease_device_plugin.selftest.history import SelfTestHistory
from gpulease_device_plugin.selftest.schedule import SelfTestSchedule
from tests.unit.builders import GI, ask, cleared, grant, ledger, nomination

CAP_FAILS, PARK_FAILS = SelfTestOutcome("it got past", "it got past"), SelfTestOutcome(park_failure="it was lost")
BOTH = {"cap", "park"}


class Plugin:
    """One process of the plugin, with a clock that the test sets. It is its own `SelfTester`."""

    def __init__(self, path=None, *, driver="590", build="one", parking=True, cap=True):
        self.driver, self.build, self.now = driver, build, 1000.0
        self.outcomes, self.tested = {}, []  # by model, and each test's card
        history = SelfTestHistory(path)
        self.schedule = SelfTestSchedule(self, history, lambda: self.now, lambda: None, cap=cap, parking=parking)

    async def run(self, card, memory_mib, *, parking):
        self.tested.append(card.uuid)
        return self.outcomes.get(card.model, SelfTestOutcome())

    def readings(self, books):
        return {card.uuid: CardReading(card.uuid, 0, card.model, 0, 0, driver=self.driver) for card in books.cards}

    def edit(self, books):
        self.schedule.collect(books)
        books = replace(books.without_self_test_booking(), features=tuple(self.schedule.features(books)))
        opened = replace(books, closed=books.closed.replace(SELF_TESTING, ""))
        return self.schedule.applied(opened, self.readings(books), self.now)

    def settle(self, books):
        """Runs every test that can run now, and returns the ledger after the last."""

        async def test(stored):
            async with asyncio.TaskGroup() as tasks:
                self.schedule.start(stored, self.readings(stored), tasks)

        while self.schedule.can_start(books := self.edit(books)):
            asyncio.run(test(books))
        return books


def with_card(books, index, **changes):
    return replace(
        books, cards=tuple(replace(card, **changes) if card.index == index else card for card in books.cards)
    )


def parked(**wish):
    return grant("parked", 0, parking=Parking(ParkState.PARKED, sizes=(15 * GI,), **wish))


BOOKINGS = {
    "an empty node": (ledger([16]), {"a": 1536}, True),
    "a card smaller than the test": (ledger([1]), {"a": 1024}, True),
    "a busy node": (ledger([16], grant("p", 14.5)), {"a": 1536}, False),
    "the emptiest card": (ledger([16, 16], grant("p", 4)), {"b": 1536}, False),
    "a full node": (ledger([16], grant("p", 15)), {}, False),
    "room that is kept for a waiter": (ledger([16], grant("p", 8), nominations=(nomination("w", 7),)), {}, False),
    "room that a parked pod has left": (ledger([16], parked()), {"a": 1536}, False),
    "room that a parked pod wants back": (ledger([16], parked(wake_at=1.0)), {}, False),
    "an empty node that a host process fills": (with_card(ledger([16]), 0, unaccounted_mib=15 * GI), {}, False),
    "a failed card": (with_card(ledger([16]), 0, health=Health.FAILED), {}, False),
    "an excluded card": (with_card(ledger([16]), 0, health=Health.EXCLUDED), {}, False),
    "a MIG instance": (with_card(ledger([16]), 0, instance=Instance("gpu", "1g.10gb", 80 * GI)), {}, False),
    "a node that another plugin serves": (ledger([16], closed="a rival"), {}, False),
}


@pytest.mark.parametrize(("books", "booked", "closes"), BOOKINGS.values(), ids=BOOKINGS)
def test_where_the_test_books(books, booked, closes):
    books = Plugin().edit(books)
    assert {card.uuid: card.self_test_mib for card in books.cards if card.self_test_mib} == booked
    assert (books.closed == SELF_TESTING, books.features) == (closes, ())


def test_the_booking_keeps_grants_out_and_costs_no_victim():
    books = Plugin().edit(ledger([16], grant("low", 8)))
    assert (fits_now(ask(6.5), books), fits_now(ask(8), books)) == (True, False)
    assert cleared(ask(8, priority=10), books).victims == ()


def test_the_booking_is_stored_where_an_older_plugin_takes_it_away():
    stored = Ledger.to_json(Plugin().edit(ledger([16])))
    (card,) = stored["status"]["gpus"]
    assert (card["unaccountedMiB"], Ledger.from_json(stored).cards[0].self_test_mib) == (1536, 1536)
    card["unaccountedMiB"] = 0
    assert Ledger.from_json(stored).without_self_test_booking().cards[0].unaccounted_mib == 0


@pytest.mark.parametrize(
    ("outcome", "features"), [(SelfTestOutcome(), BOTH), (PARK_FAILS, {"cap"}), (CAP_FAILS, set())]
)
def test_each_model_is_tested_once_and_the_worst_result_decides(outcome, features):
    plugin = Plugin()
    plugin.outcomes["T4"] = outcome
    books = plugin.settle(with_card(ledger([16, 16, 16]), 0, model="T4"))
    assert (len(plugin.tested), set(books.features), books.closed) == (2, features, "")
    assert [(result.model, result.failure) for result in books.self_tests] == [
        ("A100", ""),
        ("T4", outcome.park_failure),
    ]
    assert not any(card.unaccounted_mib for card in books.cards)
    assert Ledger.from_json(Ledger.to_json(books)).self_tests == books.self_tests
    assert set(plugin.settle(with_card(books, 0, health=Health.UNKNOWN)).features) == features


@pytest.mark.parametrize(
    ("before", "now", "meanwhile", "tests_again"),
    [
        ({}, {}, BOTH, False),
        ({}, {"driver": "595"}, BOTH, True),
        ({}, {"build": "two"}, BOTH, True),
        ({"parking": False}, {}, {"cap"}, True),
        ({}, {"parking": False}, {"cap"}, False),
        ({}, {"cap": False, "build": "two"}, set(), False),
    ],
)
def test_a_result_outlasts_the_plugin_and_the_ledger_and_stands_until_the_next(
    tmp_path, before, now, meanwhile, tests_again
):
    Plugin(tmp_path / "file", **before).settle(ledger([16]))
    plugin = Plugin(tmp_path / "file", **now)
    assert set(plugin.settle(ledger([16], grant("p", 16))).features) == meanwhile
    assert (plugin.edit(ledger([16])).closed == SELF_TESTING) == tests_again


@pytest.mark.parametrize(
    "content", [b"", b"\xff", b"[]", b'{"results": [{"model": "A100"}], "inherited": []}', b'{"results": 3}']
)
def test_a_damaged_file_means_untested_and_is_replaced(tmp_path, content):
    (path := tmp_path / "file").write_bytes(content)
    for tested in (["a"], []):
        plugin = Plugin(path)
        assert (set(plugin.settle(ledger([16])).features), plugin.tested) == (BOTH, tested)


def test_a_file_that_cannot_be_written_stops_nothing(tmp_path):
    assert set(Plugin(tmp_path / "no such folder" / "file").settle(ledger([16])).features) == BOTH


@pytest.mark.parametrize("had", [BOTH, {"cap"}, set()])
def test_a_full_node_of_the_last_release_keeps_its_features_until_it_is_tested(tmp_path, had):
    full = ledger([16], grant("p", 16))
    assert set(Plugin(tmp_path / "file").settle(replace(full, features=(*had, "resize"))).features) == had
    successor = Plugin(tmp_path / "file")
    assert set(successor.settle(full).features) == had  # in a ledger that was made again
    successor.outcomes["A100"] = PARK_FAILS
    assert successor.settle(ledger([16])).features == ("cap",)


def test_a_failure_is_tried_again_ever_more_seldom_and_with_the_node_open():
    plugin = Plugin()
    plugin.outcomes["A100"] = PARK_FAILS
    books = plugin.settle(ledger([16]))
    for minutes in (2, 4, 8, 16, 32, 64, 128, 256, 360, 360):
        plugin.now += 60 * minutes - 1
        assert plugin.edit(books) == books
        plugin.now += 1
        retrying = plugin.edit(books)
        assert (retrying.cards[0].self_test_mib, retrying.closed, retrying.features) == (1536, "", ("cap",))
        books = plugin.settle(books)
    plugin.outcomes.clear()
    plugin.now += 6 * 3600
    books = plugin.settle(books)
    assert (set(books.features), books.self_tests[0].failures) == (BOTH, 0)
