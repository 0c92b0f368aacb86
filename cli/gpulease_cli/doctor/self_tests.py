"""What each node's self-test of the cap and parking has found, as its ledger tells it."""

from collections.abc import Iterator

from gpulease.model.card import SelfTest
from gpulease.model.ledger import Ledger
from gpulease.model.times import format_time
from gpulease_cli.doctor.finding import Finding, Status

_RUN_IT = "run `gpulease device-plugin --selftest` in the gpulease-device-plugin pod on that node for a full report"
_WHY_UNTESTED = "it waits for free room on such a card, and needs a current device plugin with the cap's library"


def passes(ledger: Ledger) -> Iterator[Finding]:
    for result in ledger.self_tests:
        if not result.failure:
            tried = "the cap and parking" if result.tried_parking else "the cap"
            message = f"{ledger.name}: the self-test of {tried} passed {_where_and_when(result)}"
            yield Finding("nodes", Status.OK, message)


def warnings(ledger: Ledger) -> Iterator[Finding]:
    """Neither is a fault, since the node still takes the pods that do not ask for what it lacks."""
    for result in ledger.self_tests:
        if result.failure:
            failed = "the cap" if result.cap_failure else "parking"
            message = f"{ledger.name}: the self-test of {failed} failed {_where_and_when(result)}: {result.failure}"
            yield Finding("nodes", Status.WARNING, message, _RUN_IT)
    testable = {card.model for card in ledger.cards if card.can_be_self_tested}
    for model in sorted(testable - {result.model for result in ledger.self_tests}):
        message = f"{ledger.name}: the self-test has not run on {model} yet"
        yield Finding("nodes", Status.WARNING, message, _WHY_UNTESTED)


def _where_and_when(result: SelfTest) -> str:
    return f"on {result.model} with driver {result.driver}, at {format_time(int(result.tested_at))}"
