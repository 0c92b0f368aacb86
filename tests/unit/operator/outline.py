"""A decision in a form that fits a table's row."""

from gpulease.model.ask import Ask
from gpulease.model.request import Request
from gpulease_operator.eviction.causes import Preemptor


def outline(decision):
    """The phase and reason that it writes, or None, and the names of its actions."""
    status = decision.status and f"{decision.status.phase} {decision.status.reason}"
    return status, [type(action).__name__ for action in decision.actions]


def preemptor(nomination):
    return Preemptor(nomination, Ask.of(nomination.holder, Request(), nomination.priority))
