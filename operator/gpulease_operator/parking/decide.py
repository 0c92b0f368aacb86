"""When a pod is parked or woken, and what its lease says of that."""

from msgspec.structs import replace

from gpulease.model import lease_status
from gpulease.model.grant import Grant, Parking, ParkState
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import LeaseStatus, Order
from gpulease.model.lease_status import AWAKE, EVICTION_BLOCKED, NOT_PARKED, ORDERED, PARKABLE, PARKED, WOKEN
from gpulease.model.names import ENABLED_LABEL
from gpulease.model.pod import Pod
from gpulease.model.reasons import DISPLACED, Reason, sentence
from gpulease.rules import amending
from gpulease.rules.amending import wanted_sizes
from gpulease.rules.parking import can_start_parking
from gpulease.rules.turns import stands_to_be_evicted
from gpulease.settings import Settings
from gpulease_operator.decision import Action
from gpulease_operator.eviction.causes import Cause
from gpulease_operator.leases.assessment import GrantFacts
from gpulease_operator.waiting.choice import Choice, DropNomination


class Park(Action, frozen=True):
    """Tell a pod's node to park it, in place of an eviction. A disruption budget may refuse."""

    pod: Pod
    grant: Grant
    reason: Reason
    message: str


class Obey(Action, frozen=True):
    """Pass an owner's order to park or wake on to the pod's node."""

    pod: Pod
    grant: Grant
    order: Order


def parking_actions(pod: Pod, lease: Lease, cause: Cause | None, granted: GrantFacts, obstacle: str) -> list[Action]:
    """Parks or wakes the pod. If a disruption budget refuses, the reconciler asks again with the obstacle."""
    grant = granted.grant
    if grant and cause and cause.reason in DISPLACED and granted.preemptor and can_start_parking(grant):
        if obstacle:
            return [DropNomination(granted.node_name, granted.preemptor.nomination, EVICTION_BLOCKED)]
        return [Park(pod, grant, cause.reason, cause.message)]
    order = pending_order(lease, grant)
    return [Obey(pod, grant, order)] if grant and order else []


def pending_order(lease: Lease, grant: Grant | None) -> Order | None:
    if (order := lease.spec.parking) is None or grant is None or grant.parking is None:
        return None
    return None if order.id in (grant.parking.order, lease.status.obeyed_order) else order


def with_parking(
    lease: Lease, status: LeaseStatus, facts: GrantFacts, choice: Choice, settings: Settings, now: float
) -> LeaseStatus:
    """`choice` is among the nominations for its waking."""
    grant = facts.grant
    if grant is None or (parking := grant.parking) is None:
        return status
    if grant.parks:
        reason, message = PARKABLE, "When it must give way, it is parked and not evicted."
    else:
        consequence = "It does not yield when idle, and a higher priority or a reclaim would evict it."
        if facts.ledger and stands_to_be_evicted(facts.ledger, grant, settings):
            consequence = "It has the room of a parked pod, and will be evicted when that one needs to wake."
        reason, message = "CannotPark", f"It cannot be parked: {parking.failure or parking.obstacle}. {consequence}"
    # A ledger that is made again knows of no order. Only a hold that is still in force is then obeyed once more.
    if lease.spec.parking and lease.spec.parking.id == parking.order and not parking.held:
        status = replace(status, obeyed_order=parking.order)
    status = lease_status.with_condition(lease, status, PARKABLE, grant.parks, reason, message, now)

    is_parked = parking.state is ParkState.PARKED
    reason = ORDERED if pending_order(lease, grant) else _last_step(parking)
    status = lease_status.with_condition(lease, status, PARKED, is_parked, reason, parking.message, now)
    if not is_parked:
        return status
    why = _why_parked(lease, grant, parking, facts)
    return lease_status.parked_status(lease, status, parking, *choice.explain(*why), now)


def _last_step(parking: Parking) -> str:
    if parking.state is not ParkState.AWAKE:
        return parking.state.value
    return WOKEN if parking.reason else NOT_PARKED if parking.message else AWAKE


def _why_parked(lease: Lease, grant: Grant, parking: Parking, facts: GrantFacts) -> tuple[Reason, str]:
    if facts.node and facts.node.labels.get(ENABLED_LABEL) != "true":
        return (
            Reason.GPUS_UNAVAILABLE,
            f"Nothing can wake it until {facts.node_name} has the label {ENABLED_LABEL} again.",
        )
    if parking.wake_at is None and grant.vacated:
        until = "It stays parked until it is woken by hand." if parking.held else "Its next CUDA call wakes it."
        return Reason(parking.reason), f"{parking.message} {until}"
    ledger = facts.ledger
    if ledger and (reason := amending.refusal(ledger, grant, wanted_sizes(lease, ledger, grant), facts.headroom)):
        return reason, f"It wants to wake on its own cards of {facts.node_name}. {sentence(reason)}"
    return Reason.WAKING, f"Its memory is being restored, once the cards of {facts.node_name} really have the room."
