"""What the explanation of a wait draws on."""

from typing import NamedTuple

from gpulease.model.ask import Ask
from gpulease_cli.session import Session
from gpulease_cli.view import View
from gpulease_cli.why.line import Line
from gpulease_cli.why.survey import Survey

# How many nodes get lines of their own.
MOST_NODES = 3


class Case(NamedTuple):
    """One waiting request, and how every node would answer it."""

    session: Session
    ask: Ask
    view: View
    survey: Survey
    now: float
    line: Line
