"""What a reconcile can decide to do. `Executor` does it."""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct

from gpulease.model.ask import Ask
from gpulease.model.lease import Order
from gpulease.model.ledger import Grant, Nomination
from gpulease.model.names import Json
from gpulease.model.pod import Pod
from gpulease.model.reasons import Reason


class GrantReservation(Struct, frozen=True):
    """Run the grant protocol for a reservation, on the node where its room is assumed."""

    ask: Ask
    node: str


class GrantGang(Struct, frozen=True):
    """Run the grant protocol for all of a gang's places. `status` commits them."""

    ask: Ask
    places: Mapping[str, Sequence[Grant]]  # by node
    status: Json


class TellMember(Struct, frozen=True):
    """Write a member's place on its pod and lift its gate. With no place, fence it instead."""

    pod: Pod
    place: str
    node: str = ""  # to pin it to, since it will not reach the extender
    note: str = ""  # why it is let go to run alone


class Settle(Struct, frozen=True):
    """Read the holder live, and remove the grant unless the holder is committed to it."""

    node: str
    grant: Grant

    has_heir: bool = False


class Strand(Struct, frozen=True):
    """Give a grant's quota back and keep its memory booked, since its node cannot say when the processes are gone."""

    node: str
    grant: Grant


class Extend(Struct, frozen=True):
    """Copy a renewal to the ledger, where it outlives the lease."""

    node: str
    grant: Grant
    expires_at: float | None


class Close(Struct, frozen=True):
    """Let no new pod into a reservation, and remove it if it is empty. The pods inside then see a cause to end."""

    node: str
    grant: Grant
    reason: Reason

    if_empty: bool = False


class Reopen(Struct, frozen=True):
    """Undo `Close`, since the cause has passed."""

    node: str
    grant: Grant


class DropNomination(Struct, frozen=True):
    """Give up the room that was kept for a request."""

    node: str
    nomination: Nomination
    reason: str


class Evict(Struct, frozen=True):
    """Ask the API server to evict a pod. A disruption budget may refuse."""

    pod: Pod
    reason: Reason

    grace: int


class Park(Struct, frozen=True):
    """Tell a pod's node to park it, in place of an eviction. A disruption budget may refuse."""

    pod: Pod
    grant: Grant
    reason: Reason
    message: str


class Obey(Struct, frozen=True):
    """Pass an owner's order to park or wake on to the pod's node."""

    pod: Pod
    grant: Grant
    order: Order


class DeletePod(Struct, frozen=True):
    """Stop a pod in spite of its disruption budget. It still gets its grace period."""

    pod: Pod
    reason: Reason

    grace: int


class FailPod(Struct, frozen=True):
    """Mark a Job's pod on a lost node as Failed, since the Job makes no other until then. Its memory stays booked."""

    pod: Pod
    reason: Reason


class ClearInterruption(Struct, frozen=True):
    """Withdraw the condition that was put on a pod for an eviction, so that a failure of its own counts again."""

    pod: Pod


class AnnotatePod(Struct, frozen=True):
    """Record on a pod what must outlast its lease. None removes a key."""

    pod: Pod
    annotations: Json


class MarkLease(Struct, frozen=True):
    """Add labels and annotations to the lease."""

    metadata: Json


class DeleteLease(Struct, frozen=True):
    """Remove the lease of a pod that ended long ago."""


class RepeatEvents(Struct, frozen=True):
    """Post the lease's Events, even if its status has not changed. No Event is ever stored twice."""


Action = (
    GrantReservation
    | GrantGang
    | TellMember
    | Settle
    | Strand
    | Extend
    | Close
    | Reopen
    | DropNomination
    | Evict
    | Park
    | Obey
    | DeletePod
    | FailPod
    | ClearInterruption
    | AnnotatePod
    | MarkLease
    | DeleteLease
    | RepeatEvents
)


class Decision(Struct, frozen=True):
    """The status is written first, and only if the lease is still as it was judged. The actions follow in order."""

    status: Json | None = None  # None leaves the lease alone
    actions: tuple[Action, ...] = ()
    requeue_at: float = math.inf
    # It takes a grant away or gives one back, so a cache is not good enough: read the facts live and decide again.
    needs_live_read: bool = False
    together: bool = False  # the actions are independent, and may all go at once
