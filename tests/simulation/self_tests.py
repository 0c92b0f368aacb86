"""A node's self-test as the agent meets it, and what must hold of its booking and its results."""

import asyncio
from collections import Counter

from gpulease.kube.api import LEDGERS
from gpulease_device_plugin.machine import SelfTestOutcome
from gpulease_device_plugin.selftest.history import SelfTestHistory
from tests.simulation import books, serving
from tests.simulation.books import status

FAILURES = (SelfTestOutcome("it got past", "it got past"), SelfTestOutcome(park_failure="it was not restored"))


class Tester:
    """The host's `SelfTester`. Its program takes all that it may, and dies with the plugin."""

    def __init__(self, world, host):
        self._world, self._host = world, host
        self.history = SelfTestHistory(None)  # it outlives the agent, as its file does
        self.build = "build-0"
        self.held = {}  # MiB, by card
        world.server.listeners.append(self._check_write)

    async def run(self, card, memory_mib, *, parking):
        world, host = self._world, self._host
        ledger = world.server.find(LEDGERS, host.name)
        world.seen["self-tests on a busy node" if books.grants(ledger) else "self-tests on an empty node"] += 1
        world.trace(host.name, f"the self-test takes {memory_mib} MiB of {card.uuid}")
        if self.held:
            world.fail("self-test doubled", host.name)
        # An admin may have deleted the ledger while the answer to the booking was on its way.
        if books.cards(ledger) and _booked(ledger, card.uuid) < memory_mib:
            world.fail("self-test without a booking", card.uuid)
        self.held = {card.uuid: memory_mib}
        try:
            if world.rng.random() < world.driver_fault_rate:
                asyncio.get_running_loop().call_later(world.rng.uniform(0, 2), host.agent.kill)
            await asyncio.sleep(1)
            await world.pause(20)
        except asyncio.CancelledError:
            world.seen["self-tests cut short"] += 1
            raise
        finally:
            self.held = {}
        fails = world.rng.random() < world.driver_fault_rate / 2
        world.seen["self-tests failed"] += fails
        return world.rng.choice(FAILURES) if fails else SelfTestOutcome()

    def complaints(self):
        """Once calm: no booking is left, what has passed is offered, and only a lack of room puts a test off."""
        ledger = self._world.server.find(LEDGERS, self._host.name)
        if any(_booked(ledger, uuid) for uuid in self._host.sizes):
            yield "leaked self-test booking", str(books.cards(ledger))
        if _proven(ledger) - set(offered := status(ledger).get("features", ())):
            yield "feature withheld", f"{self._host.name} offers {offered} after {_result(ledger)}"
        waking = (grant for grant in books.grants(ledger).values() if "wakeAt" in grant.get("parking", ()))
        kept = sum((serving.entitled(grant)[0] for grant in waking), Counter())
        has_room = any(_free(ledger, uuid) - kept[uuid] >= 1536 for uuid in self._host.sizes)
        if _result(ledger).get("build") != self.build and has_room:
            yield "never self-tested", f"{self._host.name} has room, and the result {_result(ledger)}"

    def _check_write(self, change):
        new, fail = change.new, self._world.fail
        if change.resource != LEDGERS or new is None or books.name(new) != self._host.name or not books.cards(new):
            return
        if unproven := {"cap", "park"} & set(status(new).get("features", ())) - _proven(new):
            fail("offered unproven", f"{unproven} on {self._host.name}, whose self-test is {_result(new)}")
        for uuid in books.cards(new):
            if _booked(new, uuid) < self.held.get(uuid, 0):
                fail("self-test freed early", uuid)
            if _booked(new, uuid) and not _booked(change.old, uuid) and not self.held and _free(new, uuid) < 0:
                fail("overbooked", f"the self-test takes memory of {uuid} that is granted, kept or in use")


def _result(ledger):
    """A host's cards are of one model."""
    (result,) = status(ledger).get("selfTests") or [{}]
    return result


def _proven(ledger):
    result = _result(ledger)
    return {feature for feature in ("cap", "park") if result and f"{feature}Failure" not in result}


def _free(ledger, uuid):
    card = books.cards(ledger)[uuid]
    kept = sum(books.devices(nomination).get(uuid, 0) for nomination in status(ledger).get("nominations", ()))
    return card["memoryMiB"] - card["unaccountedMiB"] - books.taken(ledger)[uuid] - kept


def _booked(ledger, uuid):
    """Only what is in unaccountedMiB keeps grants away."""
    card = books.cards(ledger).get(uuid, {})
    return min(card.get("selfTestMiB", 0), card.get("unaccountedMiB", 0))
