"""What a reservation does in each phase.

To end one, it is closed in the ledger. That has the pods inside it evicted through their own leases, and it is removed
once it is empty.
"""

from collections.abc import Mapping
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from gpulease.model import lease_status
from gpulease.model.ask import Ask
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import LeaseStatus, Phase
from gpulease.model.names import ENDED_ANNOTATION, NO_BACKUP_LABEL
from gpulease.model.reasons import Reason, sentence
from gpulease.planner.seating import Seat
from gpulease.settings import Settings
from gpulease_operator.decision import Action, Decision
from gpulease_operator.eviction.causes import Cause
from gpulease_operator.leases.actions import Close, MarkLease, Reopen, Strand
from gpulease_operator.leases.assessment import Assessment, GrantFacts, assess, extension
from gpulease_operator.leases.lifecycle import Lifecycle
from gpulease_operator.waiting.choice import Choice
from gpulease_operator.waiting.turn import Turn

# A reservation that loses its grant for one of these has done nothing wrong, so it queues again.
_BACK_TO_PENDING = (Reason.NODE_LOST, Reason.GPU_FAILED, Reason.GRANT_LOST, Reason.DRAINED)


_ADOPTION_RETRY = 1.0


class GrantReservation(Action, frozen=True):
    """Run the grant protocol for a reservation, on the seat that is assumed for it."""

    ask: Ask
    seat: Seat


class ReservationFacts(Struct, frozen=True):
    """One reservation. It has `granted` and `obstacles` while it holds a grant, and the other fields while it waits."""

    lease: Lease
    settings: Settings
    now: float
    granted: GrantFacts | None = None
    obstacles: Mapping[str, str] = {}  # by name: why a pod inside it cannot be evicted
    choice: Choice = Choice()  # among the nominations for its growth
    turn: Turn | None = None  # None if its request or its class is invalid
    class_objection: str = ""
    excludes_gpu_nodes: bool = False  # by its nodeSelector, or by taints
    awaits_adoption: bool = False  # pods run under its name on a node whose ledger is being rebuilt


def decide_reservation(facts: ReservationFacts) -> Decision:
    return _ReservationLifecycle(facts).decide()


class _ReservationLifecycle(Lifecycle):
    def __init__(self, facts: ReservationFacts) -> None:
        super().__init__(facts.lease, facts.settings, facts.now)
        self._facts = facts

    def withdrawal(self) -> Cause | None:
        if self.lease.deleting:
            return Cause(Reason.RELEASED, "It was deleted.")
        if self.lease.ended_as:
            reason = next((known for known in Reason if known == self.lease.ended_as), Reason.RELEASED)
            message = f"It is a copy of one that had ended. To reserve again, create it without {ENDED_ANNOTATION}."
            return Cause(reason, message)
        return None

    def waiting(self) -> Decision:
        lease, turn, now = self.lease, self._facts.turn, self.now
        if self._facts.awaits_adoption:
            return Decision(requeue_at=now + _ADOPTION_RETRY)
        if turn is None:
            message = lease.request_error or self._facts.class_objection
            return Decision(lease_status.pending_status(lease, Reason.INVALID_REQUEST, message, now))
        if turn.seats:
            return Decision(actions=(GrantReservation(turn.ask, turn.seats[0]),))
        # Another replica's queue may have taken one that ours is too full for, so a reason that is there stays.
        if turn.refusal is None or (turn.refusal is Reason.TOO_MANY_WAITERS and lease.reason):
            return Decision(None, turn.choice.drops, turn.retry_at(now))
        reason, message = turn.choice.explain(*self._why_it_waits(turn.refusal))
        status = lease_status.pending_status(lease, reason, message, now, turn.ask.priority, turn.choice.pin)
        return Decision(status, turn.choice.drops, turn.retry_at(now))

    def _why_it_waits(self, refusal: Reason) -> tuple[Reason, str]:
        if refusal is not Reason.NO_GPUS:
            return refusal, sentence(refusal)
        if self._facts.excludes_gpu_nodes:
            return Reason.UNSCHEDULABLE, "No GPU node matches its nodeSelector and has only taints that it tolerates."
        return Reason.NO_GPUS, "No node has published any GPUs."

    def cause(self) -> Cause | None:
        cause, ledger = self._assessed.cause, self._granted.ledger
        # A ledger without cards is being rebuilt, and will adopt the grant.
        if self._granted.grant or not (cause or (ledger and ledger.cards)):
            return cause
        lost = Cause(Reason.GRANT_LOST, f"The ledger of {self.lease.node} no longer holds its grant.")
        return self.recorded_cause or cause or lost

    def holding(self) -> Decision:
        ledger, grant, requeue_at = self._granted.ledger, self._granted.grant, self._assessed.requeue_at
        is_reprieve = self.lease.phase is Phase.REVOKING
        # It is reprieved only once the ledger has no nomination against it.
        if ledger is None or grant is None or (is_reprieve and ledger.is_victim(grant)):
            return Decision(requeue_at=requeue_at, needs_live_read=True)
        choice = self._facts.choice
        status = replace(self.blocked_by(self._assessed.status, ""), nomination=choice.pin)
        reopening = (Reopen(ledger.name, grant),) if grant.closing else ()
        actions = (*reopening, *extension(status, self._granted), *choice.drops)
        return Decision(
            status, actions, min(requeue_at, choice.requeue_at), needs_live_read=is_reprieve or bool(reopening)
        )

    def is_room_back(self, cause: Cause) -> bool:
        """A cause is recorded before the end, so that its Event is posted. A stranded grant stays with its node."""
        if (grant := self._granted.grant) is None:
            return self.lease.phase is Phase.REVOKING or self._assessed.cause is None
        is_left_behind = self._granted.abandoned and grant.stranded and not self._next_step(cause)
        return is_left_behind and cause.reason in _BACK_TO_PENDING and self.lease.phase is Phase.REVOKING

    def stopping(self, cause: Cause) -> Decision:
        held = self._assessed.status if self._granted.grant else self.lease.status
        obstacles = " ".join(f"Pod {name}: {message}" for name, message in self._facts.obstacles.items())
        status = self.blocked_by(self.revoking(held, cause), obstacles)
        return Decision(status, self._next_step(cause), self._assessed.requeue_at, needs_live_read=True)

    def _next_step(self, cause: Cause) -> tuple[Action, ...]:
        """Each step changes the ledger, and the next decision takes the next step."""
        ledger, grant = self._granted.ledger, self._granted.grant
        if ledger is None or grant is None:
            return ()
        if grant.closing != cause.reason or not ledger.inside(grant.id):
            return (Close(ledger.name, grant, cause.reason, cause.if_empty),)
        return (Strand(ledger.name, grant),) if self._granted.abandoned and not grant.stranded else ()

    def queued_again(self, cause: Cause) -> LeaseStatus | None:
        if cause.reason not in _BACK_TO_PENDING:
            return None
        return lease_status.pending_status(self.lease, cause.reason, cause.message, self.now)

    def ended(self, status: LeaseStatus) -> Decision:
        """It stays until its owner deletes it. A backup restores it without a status, and it must not queue again."""
        if self.lease.ended_as or self.lease.deleting:
            return Decision(status)
        marks = {"labels": {NO_BACKUP_LABEL: "true"}, "annotations": {ENDED_ANNOTATION: status.reason}}
        return Decision(status, (MarkLease(marks),))

    @property
    def _granted(self) -> GrantFacts:
        assert self._facts.granted is not None
        return self._facts.granted

    @cached_property
    def _assessed(self) -> Assessment:
        return assess(self.lease, self._granted, self.settings, self.now)
