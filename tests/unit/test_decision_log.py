"""The form of a decision's log line. That each decision writes one is in tests/integration."""

import logging

from gpulease.decision_log import log_decision
from tests.unit.builders import holder


def test_a_message_cannot_forge_a_log_line(caplog):
    with caplog.at_level(logging.INFO):
        log_decision("rollback", holder("p"), "node", "Forbidden", inside="", message='no\ndecision=grant "x"')
    expected = r'decision=rollback holder=Pod/team/p node=node reason=Forbidden message="no\ndecision=grant \"x\""'
    assert caplog.messages == [expected]
