"""Decides when a node tests itself, books the memory for it, and puts the results into the ledger.

The test runs only while the ledger has its booking, on one card at a time. The booking is worked out afresh in every
write, from whether this process is running a test. So one that a dead plugin has left behind goes with its successor's
first write, and a ledger that was made again gets it back together with its cards.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from gpulease.model.card import SELF_TESTING, Card, SelfTest
from gpulease.model.ledger import Ledger
from gpulease.model.names import CAP_FEATURE, PARK_FEATURE
from gpulease.model.times import Clock
from gpulease.rules.room import room_of
from gpulease_device_plugin.machine import CardReading, SelfTester
from gpulease_device_plugin.selftest.history import SelfTestHistory, retry_time
from gpulease_device_plugin.usage.accounting import Readings

log = logging.getLogger(__name__)

# Enough for a CUDA context on the largest cards, and for the test's own allocations.
BOOKING_MIB = 1536


@dataclass
class _Run:
    """A test that has been started, and that the agent has not collected yet."""

    card: Card  # as it was booked
    is_first: bool  # of this driver, model and build, and so no retry
    result: SelfTest | None = None


class SelfTestSchedule:
    """In each pass the agent calls `collect`, has `applied` edit the ledger, and gives what was stored to `start`."""

    def __init__(
        self,
        tester: SelfTester,
        history: SelfTestHistory,
        clock: Clock,
        on_end: Callable[[], None],
        *,
        cap: bool,
        parking: bool,
    ) -> None:
        """`cap` says whether the node has the library at all, and `parking` whether that is turned on."""
        self._tester, self._history, self._clock, self._on_end = tester, history, clock, on_end
        self._cap, self._parking = cap, parking
        self._run: _Run | None = None

    def collect(self, ledger: Ledger) -> bool:
        """Returns whether a test has ended. The cards must then be read again, since the last reading has its use."""
        self._history.inherit(ledger.features)
        if self._run is None or self._run.result is None:
            return False
        self._history.add(self._run.result)
        self._run = None
        return True

    def features(self, ledger: Ledger) -> set[str]:
        """Which of `cap` and `park` the node offers."""
        enabled = {CAP_FEATURE, PARK_FEATURE} if self._parking else {CAP_FEATURE}
        return enabled & self._history.proven_features(ledger.cards) if self._cap else set()

    def applied(self, ledger: Ledger, readings: Readings, now: float) -> Ledger:
        """Adds the results, and the booking of a test that runs or can begin. `ledger` must have no such booking."""
        if not self._cap:
            return replace(ledger, self_tests=())
        ledger = replace(ledger, self_tests=self._history.results_for(ledger.cards))
        run = self._run or self._next_run(ledger, readings, now)
        if run is None:
            return ledger
        cards = tuple(_booked(card, run.card) if card.uuid == run.card.uuid else card for card in ledger.cards)
        closes = run.is_first and not ledger.grants
        return replace(ledger, cards=cards, closed=ledger.closed or (SELF_TESTING if closes else ""))

    def can_start(self, ledger: Ledger) -> bool:
        return self._run is None and any(card.self_test_mib for card in ledger.cards)

    def start(self, stored: Ledger, readings: Readings, tasks: asyncio.TaskGroup) -> None:
        """`stored` is the server's answer to an edit by `applied`. A cached ledger may show a booking that is gone."""
        if self.can_start(stored):
            card = next(card for card in stored.cards if card.self_test_mib)
            self._run = _Run(card, is_first=self._current_result(readings[card.uuid]) is None)
            tasks.create_task(self._test(self._run, readings[card.uuid], stored.name))

    async def _test(self, run: _Run, reading: CardReading, node: str) -> None:
        previous, build = self._current_result(reading), self._tester.build
        outcome = await self._tester.run(reading, run.card.self_test_mib, parking=self._parking)
        failure = outcome.cap_failure or outcome.park_failure
        run.result = SelfTest(
            driver=reading.driver,
            model=reading.model,
            build=build,
            tested_at=round(self._clock(), 3),
            tried_parking=self._parking,
            cap_failure=outcome.cap_failure,
            park_failure=outcome.park_failure,
            failures=(previous.failures if previous else 0) + 1 if failure else 0,
        )
        if failure:
            log.warning(
                "%s: the self-test failed on %s with driver %s: %s", node, reading.model, reading.driver, failure
            )
        else:
            log.info("%s: the self-test passed on %s with driver %s", node, reading.model, reading.driver)
        self._on_end()

    def _current_result(self, reading: CardReading) -> SelfTest | None:
        """Returns the last result, unless it is for another driver or build, or does not cover all that is on."""
        last = self._history.last(reading.model)
        if last is None or (last.driver, last.build) != (reading.driver, self._tester.build):
            return None
        return last if last.tried_parking or not self._parking else None

    def _is_due(self, reading: CardReading, now: float) -> bool:
        if (result := self._current_result(reading)) is None:
            return True
        has_failed = result.cap_failure or (result.park_failure and self._parking)
        return bool(has_failed) and now >= retry_time(result)

    def _next_run(self, ledger: Ledger, readings: Readings, now: float) -> _Run | None:
        """A closed node may have another plugin's pods on its cards, so its ledger cannot say what is free."""
        readable = (card for card in ledger.cards if card.can_be_self_tested and card.uuid in readings)
        due = {card.uuid: card for card in readable if self._is_due(readings[card.uuid], now)}
        if not due or ledger.closed:
            return None
        kept = [share for nomination in ledger.nominations for share in nomination.devices]
        waking = (grant for grant in ledger.grants if grant.parking and grant.parking.wake_at and grant.vacated)
        kept += [share for grant in waking for share in grant.entitled]
        runs = []
        for room in sorted(room_of(ledger, kept).all_cards, reverse=True):  # the emptiest first
            if (card := due.get(room.uuid)) and room.fits(mib := min(BOOKING_MIB, card.memory_mib), 0, seats=0):
                booked = replace(card, unaccounted_mib=card.unaccounted_mib + mib, self_test_mib=mib)
                runs.append(_Run(booked, is_first=self._current_result(readings[card.uuid]) is None))
        return max(runs, key=lambda run: run.is_first, default=None)


def _booked(card: Card, as_booked: Card) -> Card:
    """What the test uses is measured as unaccounted too, so the booking is a floor and is not added to that."""
    unaccounted_mib = max(card.unaccounted_mib, as_booked.unaccounted_mib)
    return replace(card, unaccounted_mib=unaccounted_mib, self_test_mib=as_booked.self_test_mib)
