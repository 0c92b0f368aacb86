"""What is charged to an account."""

from gpulease.model.account import Cost
from gpulease.model.ask import Ask
from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger


def is_chargeable(ask: Ask) -> bool:
    """A pod inside a reservation is not, since the reservation has been charged for that room."""
    return ask.request.lease is None


def is_charged(grant: Grant) -> bool:
    """Whether it counts against its namespace's accounts while its holder lives."""
    return not grant.reservation and not grant.stranded


def refund_for(grant: Grant, ledger: Ledger) -> Cost:
    """What its accounts get back when it gives way. A pod that is parked keeps its lease."""
    return Cost.of(ledger, grant.devices, leases=int(not grant.parks))
