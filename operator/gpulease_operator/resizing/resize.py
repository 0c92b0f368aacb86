"""Whether a lease asks for another size than its grant has, and what stands in the way."""

from typing import NamedTuple

from gpulease.model import lease_status
from gpulease.model.account import Headroom
from gpulease.model.ask import Right
from gpulease.model.grant import Grant
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import LeaseStatus
from gpulease.model.ledger import Ledger
from gpulease.model.quantities import format_mib
from gpulease.model.reasons import sentence
from gpulease.model.shares import Sizes
from gpulease.rules import amending
from gpulease.rules.amending import wanted_sizes


class Resize(NamedTuple):
    """Where a resize stands. `reason` and `message` are those of the condition Resizing."""

    target: Sizes = ()  # unless no amendment is needed, or none can be made
    reason: str = ""
    message: str = ""


def plan_resize(lease: Lease, ledger: Ledger, grant: Grant, left: Headroom, rights: tuple[Right, ...] = ()) -> Resize:
    target, amendment = wanted_sizes(lease, ledger, grant), grant.amendment
    going = Resize(target, lease_status.RESIZE_IN_PROGRESS, f"It is being resized to {_text(target)}.")
    if amending.is_undecided(grant):
        return going._replace(target=())
    if target != grant.sizes:
        reason = amending.refusal(ledger, grant, target, left, rights)
        return Resize(target, reason, f"It cannot grow to {_text(target)}. {sentence(reason)}") if reason else going
    if amendment and amendment.in_use:
        message = f"It is shrunk to {_text(target)}, but {_text(grant.booked)} stays booked until less is in use."
        return Resize((), "InUse", message)
    return going._replace(target=()) if amendment else Resize()


def with_resizing(lease: Lease, status: LeaseStatus, resize: Resize, grant: Grant, now: float) -> LeaseStatus:
    if not (resize.reason or lease.spec.resize_time or status.condition(lease_status.RESIZING)):
        return status
    reason, message = resize.reason or "Resized", resize.message or f"It has {_text(grant.sizes)} on each GPU."
    return lease_status.with_condition(lease, status, lease_status.RESIZING, bool(resize.reason), reason, message, now)


def _text(sizes: Sizes) -> str:
    return ",".join(dict.fromkeys(map(format_mib, sizes)))
