"""What to clear out of the ledgers for one holder: attempts that never committed, and nominations it does not need."""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct

from gpulease.model.ask import Ask
from gpulease.model.grant import REVOCABLE, Grant
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.nomination import Nomination
from gpulease.model.pod import Pod
from gpulease.model.shares import POD
from gpulease.planner.nominations import is_for
from gpulease_operator.decision import Action, Decision
from gpulease_operator.leases.actions import Settle, Strand
from gpulease_operator.waiting.choice import DropNomination


class BookedGrant(Struct, frozen=True):
    """One grant of the holder, committed or not."""

    node: str
    grant: Grant
    occupied: bool = False  # a reservation with grants inside it
    abandoned: bool = False  # its node is down, and all of its pods have been told to stop


class LeftoverFacts(Struct, frozen=True):
    """Everything that the ledgers have for one holder."""

    holder: Pod | Lease | None  # None if it is gone
    ask: Ask | None  # what it waits for
    grants: Sequence[BookedGrant]
    nominations: Mapping[str, Nomination]  # by node
    settle_after: float
    now: float

    has_heir: bool = False  # the holder is a lease that is gone, and a new one waits under its name


def decide_leftovers(facts: LeftoverFacts) -> Decision:
    """A `requeue_at` means that an attempt may still be under way."""
    actions: list[Action] = []
    requeue_at = math.inf
    for booked in facts.grants:
        settle_at = _settle_time(booked, facts)
        if facts.now >= settle_at:
            actions.append(Settle(booked.node, booked.grant, facts.has_heir))
        elif _is_to_be_stranded(booked, facts.holder):
            actions.append(Strand(booked.node, booked.grant))
        else:
            requeue_at = min(requeue_at, settle_at)
    for node, nomination in facts.nominations.items():
        if facts.ask is None or not is_for(nomination, facts.ask):
            actions.append(DropNomination(node, nomination, "NotWaiting"))
    return Decision(actions=tuple(actions), requeue_at=requeue_at)


def _settle_time(booked: BookedGrant, facts: LeftoverFacts) -> float:
    holder, grant = facts.holder, booked.grant
    if holder is not None and holder.committed(grant.id):
        return math.inf
    if grant.holder.kind == POD:
        if not isinstance(holder, Pod) or holder.finished:
            return math.inf  # only its node can tell when its processes are gone
        may_commit = not holder.node
    elif booked.occupied and (grant.orphaned or grant.closing not in ("", *REVOCABLE)):
        return math.inf  # its pods go first
    else:
        may_commit = isinstance(holder, Lease) and holder.phase is Phase.PENDING and not grant.closing
    return grant.granted_at + facts.settle_after if may_commit else -math.inf


def _is_to_be_stranded(booked: BookedGrant, holder: Pod | Lease | None) -> bool:
    grant = booked.grant
    if not booked.abandoned or grant.stranded:
        return False
    if grant.holder.kind == POD:
        return isinstance(holder, Pod) and holder.committed(grant.id) and not holder.finished
    # While its lease is committed to it, the reservation's own decision takes care of it.
    return bool(grant.closing) and not (holder and holder.committed(grant.id))
