"""Ordering a pod to park or wake, and following what comes of it."""

import contextlib
from collections.abc import Callable

from gpulease.kube.api import LEASES, PODS
from gpulease.kube.errors import Conflict, NotFound
from gpulease.model.conditions import Condition
from gpulease.model.grant import ParkState
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Action, Phase
from gpulease.model.lease_status import NOT_PARKED, ORDERED, PARKED
from gpulease.model.names import Json
from gpulease.model.reasons import Reason
from gpulease.model.stored import encode
from gpulease.protocol import ids
from gpulease_cli.describe import holder_name, is_waking
from gpulease_cli.reading import check_readable, load, named, until
from gpulease_cli.renew_release import lease_of
from gpulease_cli.session import Failure, Session
from gpulease_cli.words import counted, listed, span

_ANSWER_TIMEOUT = 30


async def park(session: Session, name: str, *, hold: bool, timeout: int) -> None:
    def is_over(lease: Lease, step: Condition) -> bool:
        if step.reason == NOT_PARKED:
            raise Failure(f"{lease.holder.name} keeps its room. {step.message}")
        return step.reason != ParkState.PARKING

    lease = await _follow(session, name, Action.HOLD if hold else Action.PARK, is_over, timeout)
    if lease.phase is Phase.PARKED and not is_waking(lease):
        session.terminal.say((f"Parked {lease.holder.name}.", "green"), f" {lease.status.message}")
    else:
        session.terminal.say(
            (f"Parked {lease.holder.name}, but it has GPU work to do, and so wakes again.", "yellow"),
            " To keep it parked, add --hold.",
        )


async def wake(session: Session, name: str, *, wait: bool, timeout: int) -> None:
    def is_over(lease: Lease, step: Condition) -> bool:
        if lease.phase is Phase.PARKED:
            return not wait and lease.reason not in (Reason.WAKING, Reason.WAITING_FOR_PREEMPTION)
        return step.reason != ParkState.PARKING

    lease = await _follow(session, name, Action.WAKE, is_over, timeout)
    if lease.phase is Phase.PARKED:
        session.terminal.say((f"{lease.holder.name} waits.", "yellow"), f" {lease.status.message}")
    else:
        session.terminal.say((f"{lease.holder.name} is awake.", "green"))


async def wake_all(session: Session, *, everywhere: bool, delete: bool, timeout: int) -> None:
    leases = await load(session.api, LEASES, Lease.from_json, None if everywhere else session.namespace)

    def parked() -> list[Lease]:
        check_readable(leases)
        return [lease for lease in leases.values() if _is_parked(lease)]

    ordered = parked()
    for lease in ordered:
        with contextlib.suppress(NotFound, Conflict):
            await _order(session, lease, Action.WAKE)
    # Waking one can park another, and that one is not told to wake, or they would only swap.
    uids = {lease.uid for lease in ordered}
    await until(lambda: not any(lease.uid in uids for lease in parked()), leases, timeout=timeout)
    rest = parked()
    names = [holder_name(lease.holder) for lease in rest]
    session.terminal.say(f"Woke {counted(len(uids - {lease.uid for lease in rest}), 'pod')}.")
    if rest and not delete:
        advice = f"`{session.hint('why NAME')}` says why, and --delete-the-rest gives them up"
        raise Failure(f"still parked: {listed(names, 8)}; {advice}")
    for lease in rest:
        with contextlib.suppress(NotFound, Conflict):
            await session.api.delete(PODS, lease.holder.name, lease.namespace, uid=lease.holder.uid)
            session.terminal.say(f"Deleted the pod {holder_name(lease.holder)}, which had no room to wake.")
    session.terminal.result({"deletedPods": names})


def _last_step(lease: Lease) -> Condition:
    return lease.status.condition(PARKED) or Condition(PARKED, "False")


def _is_parked(lease: Lease) -> bool:
    step = _last_step(lease)
    return lease.phase is Phase.PARKED or (lease.phase is Phase.ACTIVE and step.reason == ParkState.PARKING)


async def _order(session: Session, lease: Lease, action: Action) -> Json:
    patch = {"metadata": {"uid": lease.uid}, "spec": {"parking": {"action": action.value, "id": ids.new_id()}}}
    return await session.api.patch(LEASES, lease.name, lease.namespace, patch)


async def _follow(
    session: Session, name: str, action: Action, is_over: Callable[[Lease, Condition], bool], timeout: int
) -> Lease:
    lease = await lease_of(session, name)
    who = lease.holder.name
    if lease.is_reservation:
        raise Failure(f"{who} is a reservation, and only a pod can be parked; resize or release it instead")
    if lease.phase not in (Phase.ACTIVE, Phase.PARKED):
        raise Failure(f"the lease of {who} is {lease.phase}; see `{session.hint(f'why {who}', lease.namespace)}`")
    if lease.status.condition(PARKED) is None:
        raise Failure(f'{who} has not offered to be parked; create it with the annotation gpulease.io/park: "true"')
    body = await _order(session, lease, action)
    ordered = Lease.from_json(body)
    leases = await load(session.api, LEASES, Lease.from_json, lease.namespace, fields=named(lease.name))

    def is_answered() -> bool:
        nonlocal lease
        check_readable(leases)
        found = leases.get(ordered.name, ordered.namespace)
        if found is None or found.uid != ordered.uid or found.phase not in (Phase.ACTIVE, Phase.PARKED):
            raise Failure(f"{who} has lost its grant; see `{session.hint(f'why {who}', ordered.namespace)}`")
        lease, step = found, _last_step(found)
        return step.observed_generation >= ordered.generation and step.reason != ORDERED

    def is_done() -> bool:
        return is_answered() and is_over(lease, _last_step(lease))

    if not await until(is_answered, leases, timeout=min(timeout or _ANSWER_TIMEOUT, _ANSWER_TIMEOUT)):
        raise Failure(f"the operator has not taken the order up yet; see `{session.hint('doctor')}`")
    if not await until(is_done, leases, timeout=timeout):
        raise Failure(f"after {span(timeout)}, that is not done yet; it goes on without this command")
    session.terminal.result({**body, "status": encode(lease.status)})
    return lease
