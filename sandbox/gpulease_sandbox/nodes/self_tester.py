"""The self-test of a simulated node. It takes no time, and fails as the node's annotation says."""

import time

from gpulease.model.card import SelfTest
from gpulease_device_plugin.machine import CardReading, SelfTestOutcome
from gpulease_device_plugin.selftest.history import SelfTestHistory
from gpulease_sandbox.nodes.description import CAP_FAILS, PARK_FAILS
from gpulease_sandbox.nodes.machine import DRIVER, SimulatedMachine

_BUILD = "simulated"
_PAST_THE_LIMIT = "the simulated driver let an allocation pass the limit"
_OUTCOMES = {
    "": SelfTestOutcome(),
    CAP_FAILS: SelfTestOutcome(_PAST_THE_LIMIT, _PAST_THE_LIMIT),
    PARK_FAILS: SelfTestOutcome(park_failure="the simulated driver refused to checkpoint the program"),
}


class SimulatedSelfTester:
    """The `SelfTester` of a `SimulatedMachine`."""

    def __init__(self, machine: SimulatedMachine) -> None:
        self._machine = machine

    @property
    def build(self) -> str:
        """A change of the annotation plays a new build, so that a running node tests itself again."""
        failure = self._machine.description.self_test
        return f"{_BUILD}-{failure}" if failure else _BUILD

    async def run(self, card: CardReading, memory_mib: int, *, parking: bool) -> SelfTestOutcome:
        outcome = _OUTCOMES[self._machine.description.self_test]
        return outcome if parking or outcome.cap_failure else SelfTestOutcome()


def first_history(machine: SimulatedMachine, *, parking: bool) -> SelfTestHistory:
    """A node that will pass starts as if it had. That spares each of thousands of nodes a write to its ledger."""
    description, now = machine.description, round(time.time(), 3)
    passed = (SelfTest(DRIVER, card.model, _BUILD, now, parking) for card in description.cards)
    return SelfTestHistory(None, () if description.self_test else passed)
