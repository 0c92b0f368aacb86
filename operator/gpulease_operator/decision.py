"""What a reconcile decides. Deciding is pure: a reconciler reads the facts, and `Executor` applies the result."""

import math

from msgspec import Struct

from gpulease.model.lease_fields import LeaseStatus


class Action(Struct, frozen=True):
    """One write. Each subject declares its own, beside the code that applies them."""


class Decision(Struct, frozen=True):
    """The status is written first, and only if the lease is still as it was judged. The actions follow in order."""

    status: LeaseStatus | None = None  # None leaves the lease alone
    actions: tuple[Action, ...] = ()
    requeue_at: float = math.inf
    # It takes a grant away or gives one back, so a cache is not good enough: read the facts live and decide again.
    needs_live_read: bool = False
    together: bool = False  # the actions are independent, and may all go at once
