"""What a decision can do to a lease and to its grants. `LeaseWriter` and `GrantEditor` apply these."""

from gpulease.model.grant import Grant
from gpulease.model.names import Json
from gpulease.model.reasons import Reason
from gpulease_operator.decision import Action


class Settle(Action, frozen=True):
    """Read the holder live, and remove the grant unless the holder is committed to it."""

    node: str
    grant: Grant

    has_heir: bool = False


class Strand(Action, frozen=True):
    """Give a grant's quota back and keep its memory booked, since its node cannot say when the processes are gone."""

    node: str
    grant: Grant


class Extend(Action, frozen=True):
    """Copy a renewal to the ledger, where it outlives the lease."""

    node: str
    grant: Grant
    expires_at: float | None


class Close(Action, frozen=True):
    """Let no new pod into a reservation, and remove it if it is empty. The pods inside then see a cause to end."""

    node: str
    grant: Grant
    reason: Reason

    if_empty: bool = False


class Reopen(Action, frozen=True):
    """Undo `Close`, since the cause has passed."""

    node: str
    grant: Grant


class MarkLease(Action, frozen=True):
    """Add labels and annotations to the lease."""

    metadata: Json


class DeleteLease(Action, frozen=True):
    """Remove a lease that ended long ago."""


class RepeatEvents(Action, frozen=True):
    """Post the lease's Events, even if its status has not changed. No Event is ever stored twice."""
