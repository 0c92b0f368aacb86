"""Whether a lease asks for another size than its grant has, and what stands in the way."""

import math
import operator
from typing import NamedTuple

from gpulease.model import lease_status
from gpulease.model.account import Headroom
from gpulease.model.ask import Right
from gpulease.model.grant import Grant
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import LeaseStatus
from gpulease.model.ledger import Ledger
from gpulease.model.quantities import format_mib
from gpulease.model.reasons import Reason, sentence
from gpulease.model.shares import Sizes
from gpulease.rules import amending
from gpulease.rules.amending import parked_sizes, target_of, wanted_sizes
from gpulease.rules.elastic import wanted_bounds, within


class Resize(NamedTuple):
    """Where a resize stands. `reason` and `message` are those of the condition Resizing."""

    target: Sizes = ()  # unless no amendment is needed, or none can be made
    reason: str = ""
    message: str = ""


def plan_resize(lease: Lease, ledger: Ledger, grant: Grant, left: Headroom, rights: tuple[Right, ...] = ()) -> Resize:
    # What an elastic grant does by itself is no resize.
    bounds, amendment = wanted_bounds(lease, ledger, grant), grant.amendment
    if bounds and not lease.spec.resize_time:
        return Resize()
    if grant.is_off_card:
        return _while_parked(lease, ledger, grant, left)
    target = within(bounds, grant.sizes) if bounds else wanted_sizes(lease, ledger, grant)
    going = Resize(target, lease_status.RESIZE_IN_PROGRESS, f"It is being resized to {_text(target)}.")
    if amending.is_undecided(grant):
        return going._replace(target=())
    if target != grant.sizes:
        reason = amending.refusal(ledger, grant, target, left, rights)
        return _refused(grant, target, reason) if reason else going
    if bounds != grant.elastic:
        return going._replace(target=())
    if amendment and amendment.in_use:
        message = f"It is shrunk to {_text(target)}, but {_text(grant.booked)} stays booked until less is in use."
        return Resize((), "InUse", message)
    return going._replace(target=()) if amendment else Resize()


def _refused(grant: Grant, target: Sizes, reason: Reason) -> Resize:
    is_past_kueue = max(target) > (grant.admitted_mib or math.inf)
    why = f"Kueue has admitted it with {format_mib(grant.admitted_mib)}." if is_past_kueue else sentence(reason)
    return Resize(target, reason, f"It cannot grow to {_text(target)}. {why}")


def _while_parked(lease: Lease, ledger: Ledger, grant: Grant, left: Headroom) -> Resize:
    if not (lease.spec.resize_time and lease.request and grant.parking):
        return Resize()
    asked, sizes = target_of(lease.request, ledger, grant), parked_sizes(lease, ledger, grant, left)
    if sizes != grant.parking.sizes or wanted_bounds(lease, ledger, grant) != grant.elastic:
        return Resize((), lease_status.RESIZE_IN_PROGRESS, f"It is being resized to {_text(asked)}.")
    if any(map(operator.gt, asked, sizes)):
        return _refused(grant, asked, amending.refusal(ledger, grant, asked, left) or Reason.EXCEEDS_QUOTA)
    if asked != sizes and not grant.elastic:
        return Resize(
            (), "InUse", f"It is shrunk to {_text(asked)}, but wakes with the {_text(sizes)} that its copy needs."
        )
    return Resize()


def with_resizing(lease: Lease, status: LeaseStatus, resize: Resize, grant: Grant, now: float) -> LeaseStatus:
    if not (resize.reason or lease.spec.resize_time or status.condition(lease_status.RESIZING)):
        return status
    has = f"It has {_text(tuple(share.memory_mib for share in grant.entitled))} on each GPU."
    if grant.elastic:
        has = f"It has {_text(grant.elastic.certain)} on each GPU, and grows up to {_text(grant.elastic.maximum)}."
    elif lease.request and lease.request.is_elastic:
        has += " It cannot grow by itself, since it runs without the cap or its node does not offer that."
    reason, message = resize.reason or "Resized", resize.message or has
    return lease_status.with_condition(lease, status, lease_status.RESIZING, bool(resize.reason), reason, message, now)


def _text(sizes: Sizes) -> str:
    return ",".join(dict.fromkeys(map(format_mib, sizes)))
