"""What the lease of a pod that has offered to be parked says of that."""

from gpulease.model import lease_status
from gpulease.model.lease import Lease, Order
from gpulease.model.lease_status import AWAKE, NOT_PARKED, ORDERED, PARKABLE, PARKED, WOKEN
from gpulease.model.ledger import Grant, Parking, ParkState
from gpulease.model.names import ENABLED_LABEL, Json
from gpulease.model.reasons import Reason, sentence
from gpulease.rules import amending
from gpulease_operator.decide.assessment import GrantFacts
from gpulease_operator.decide.nomination import Choice
from gpulease_operator.decide.resize import wanted_sizes


def pending_order(lease: Lease, grant: Grant | None) -> Order | None:
    if (order := lease.order) is None or grant is None or grant.parking is None:
        return None
    return None if order.id in (grant.parking.order, lease.status.get("obeyedOrder")) else order


def with_parking(lease: Lease, status: Json, facts: GrantFacts, choice: Choice, now: float) -> Json:
    """`choice` is among the nominations for its waking."""
    grant = facts.grant
    if grant is None or (parking := grant.parking) is None:
        return status
    if grant.parks:
        reason, message = PARKABLE, "When it must give way, it is parked and not evicted."
    else:
        consequence = "It does not yield when idle, and a higher priority or a reclaim would evict it."
        reason, message = "CannotPark", f"It cannot be parked: {parking.failure or parking.obstacle}. {consequence}"
    # A ledger that is made again knows of no order. Only a hold that is still in force is then obeyed once more.
    if lease.order and lease.order.id == parking.order and not parking.held:
        status = {**status, "obeyedOrder": parking.order}
    status = lease_status.with_condition(lease, status, PARKABLE, grant.parks, reason, message, now)

    is_parked = parking.state is ParkState.PARKED
    reason = ORDERED if pending_order(lease, grant) else _last_step(parking)
    status = lease_status.with_condition(lease, status, PARKED, is_parked, reason, parking.message, now)
    if not is_parked:
        return status
    pinned = {**status, "nomination": choice.pin} if choice.pin else status
    why = _why_parked(lease, grant, parking, facts)
    return lease_status.parked_status(lease, pinned, parking.since or now, *choice.explain(*why), now)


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
