"""Changing a lease's memory or ttl, and following what the operator makes of it."""

import math
import time
from typing import NamedTuple

from gpulease.kube.api import LEASES
from gpulease.model import lease_status
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.names import Json
from gpulease.model.parsing import NO_LIMIT
from gpulease.model.quantities import Memory, format_mib, parse_memory
from gpulease.model.reasons import HOPELESS
from gpulease.model.request import InvalidRequest
from gpulease.model.times import format_time
from gpulease_cli.reading import check_readable, load, named, until
from gpulease_cli.renew_release import lease_of
from gpulease_cli.session import Failure, Session
from gpulease_cli.words import span

# Without --wait, the operator has this long to say what it makes of the change.
_ANSWER_TIMEOUT = 30


class Change(NamedTuple):
    """A `--memory` with a sign. A percentage is of what the holder has."""

    sign: int
    amount: Memory

    def applied_to(self, mib: int) -> int:
        return mib + self.sign * (self.amount.mib or math.ceil(mib * (self.amount.percent or 0) / 100))


def parse_change(typed: str) -> Change | None:
    """Parses a change such as +2Gi, or returns None if it has no sign."""
    sign, amount = typed.strip()[:1], typed.strip()[1:]
    try:
        return Change(int(f"{sign}1"), parse_memory(amount).checked()) if sign in ("+", "-") else None
    except InvalidRequest as error:
        raise Failure(f"--memory: {error}") from error


def parse_maximum(typed: str) -> str | None:
    """Returns None, which removes the field in a patch, for `none`."""
    if typed.strip().lower() == NO_LIMIT:
        return None
    try:
        most = parse_memory(typed.strip()).checked()
    except InvalidRequest as error:
        raise Failure(f"--max-memory: {error}") from error
    return format_mib(most.mib) if most.mib else f"{most.percent:g}%"


def changed_size(lease: Lease, change: Change) -> str:
    """It starts from what is granted, since an earlier resize may have asked for what it could never get."""
    granted: set[int | None] = {share.memory_mib for share in lease.status.devices} if lease.has_grant else set()
    granted = {lease.status.certain_mib} if lease.status.certain_mib else granted
    sizes = granted or {lease.request.memory_mib if lease.request else None}
    if len(sizes) > 1 or (mib := sizes.pop()) is None:
        raise Failure(f"{lease.holder.name} has no one size to change; give the whole size, such as --memory 12Gi")
    if (changed := change.applied_to(mib)) <= 0:
        raise Failure(f"{lease.holder.name} has {format_mib(mib)} on each GPU, so that would leave it nothing")
    return format_mib(changed)


async def resize(
    session: Session, name: str, changes: Json, change: Change | None, *, wait: bool, timeout: int
) -> None:
    before, say = await lease_of(session, name), session.terminal.say
    if change:
        changes = changes | {"memory": changed_size(before, change)}
    # The same ttl again would be no change, and its user expects it to start now.
    renews = changes.get("ttl") not in (None, NO_LIMIT)
    renewal = {"renewTime": format_time(time.time())} if renews and before.has_grant else {}
    patch = {"metadata": {"uid": before.uid}, "spec": changes | renewal}
    body = await session.api.patch(LEASES, before.name, before.namespace, patch)
    lease, who = Lease.from_json(body), before.holder.name
    if not lease.has_grant:
        say(f"Changed {who}, which still waits for its grant.")
    elif "ttl" in changes:
        say(f"{who} now ends at {format_time(int(lease.deadline))}." if lease.deadline else f"{who} has no ttl now.")
    if lease.has_grant and changes.keys() & {"memory", "maxMemory"}:
        lease = await _follow(session, lease, wait=wait, timeout=timeout)
        body = {**body, "status": lease.status}
    session.terminal.result(body)


async def _follow(session: Session, changed: Lease, *, wait: bool, timeout: int) -> Lease:
    leases = await load(session.api, LEASES, Lease.from_json, changed.namespace, fields=named(changed.name))
    lease, who, told = changed, changed.holder.name, ""

    def is_answered() -> bool:
        nonlocal lease, told
        check_readable(leases)
        found = leases.get(changed.name, changed.namespace)
        if found is None or found.uid != changed.uid or found.phase not in (Phase.ACTIVE, Phase.PARKED):
            raise Failure(f"{who} has lost its grant; see `{session.hint(f'why {who}', changed.namespace)}`")
        lease, state = found, found.status.condition(lease_status.RESIZING)
        if not found.spec.resize_time:
            session.terminal.say(f"{who} has {found.status.memory} on each GPU already.")
            return True
        if not state or state.observed_generation < changed.generation:
            return False
        if state.reason in HOPELESS:
            raise Failure(f"{state.message} {who} keeps {found.status.memory}; resize it to another size")
        if state.reason not in (lease_status.RESIZE_IN_PROGRESS, told):
            told = state.reason
            done = not state.is_true
            session.terminal.say(
                (f"Resized {who}." if done else f"{who} waits.", "green" if done else "yellow"), f" {state.message}"
            )
        return not state.is_true or (bool(told) and not wait)

    patience = timeout if wait else _ANSWER_TIMEOUT
    if not await until(is_answered, leases, timeout=patience):
        raise Failure(f"after {span(patience)}, {who} is not resized yet; that goes on without this command")
    return lease
