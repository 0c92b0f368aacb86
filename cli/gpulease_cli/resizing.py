"""Changing a lease's memory or ttl, and following what the operator makes of it."""

import time

from gpulease.kube.api import LEASES
from gpulease.model import lease_status
from gpulease.model.lease import Lease, Phase
from gpulease.model.names import Json
from gpulease.model.reasons import HOPELESS
from gpulease.model.times import format_time
from gpulease_cli.reading import check_readable, load, named, until
from gpulease_cli.renew_release import lease_of
from gpulease_cli.session import Failure, Session
from gpulease_cli.words import span

# Without --wait, the operator has this long to say what it makes of the change.
_ANSWER_TIMEOUT = 30


async def resize(session: Session, name: str, changes: Json, *, wait: bool, timeout: int) -> None:
    before, say = await lease_of(session, name), session.terminal.say
    # The same ttl again would be no change, and its user expects it to start now.
    renewal = {"renewTime": format_time(time.time())} if "ttl" in changes and before.has_grant else {}
    patch = {"metadata": {"uid": before.uid}, "spec": changes | renewal}
    body = await session.api.patch(LEASES, before.name, before.namespace, patch)
    lease, who = Lease.from_json(body), before.holder.name
    if not lease.has_grant:
        say(f"Changed {who}, which still waits for its grant.")
    elif "ttl" in changes and lease.deadline:
        say(f"{who} now ends at {format_time(int(lease.deadline))}.")
    if lease.has_grant and "memory" in changes:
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
        if found is None or found.uid != changed.uid or found.phase is not Phase.ACTIVE:
            raise Failure(f"{who} has lost its grant; see `{session.hint(f'why {who}', changed.namespace)}`")
        lease, state = found, lease_status.condition(found.status, lease_status.RESIZING)
        if not found.resized_at:
            session.terminal.say(f"{who} has {found.status['memory']} on each GPU already.")
            return True
        if not state or state.get("observedGeneration", 0) < changed.generation:
            return False
        if state["reason"] in HOPELESS:
            raise Failure(f"{state['message']} {who} keeps {found.status['memory']}; resize it to another size")
        if state["reason"] not in (lease_status.RESIZE_IN_PROGRESS, told):
            told = state["reason"]
            done = state["status"] == "False"
            session.terminal.say(
                (f"Resized {who}." if done else f"{who} waits.", "green" if done else "yellow"), f" {state['message']}"
            )
        return state["status"] == "False" or (bool(told) and not wait)

    patience = timeout if wait else _ANSWER_TIMEOUT
    if not await until(is_answered, leases, timeout=patience):
        raise Failure(f"after {span(patience)}, {who} is not resized yet; that goes on without this command")
    return lease
