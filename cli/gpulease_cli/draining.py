"""Asking for a drain, and following the operator's progress with it."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from gpulease.kube.api import LEASES, LEDGERS, NODES
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.ledger import Ledger, Scope
from gpulease.model.node import Node
from gpulease.model.shares import Holder
from gpulease_cli.bare_pods import pods_under, refuse_bare_pods
from gpulease_cli.describe import holder_name
from gpulease_cli.drain_forecast import forecast
from gpulease_cli.maintenance import change_spec, holders_in, ledger_of, scope_name, scope_of, state_of, widened
from gpulease_cli.reading import check_readable, if_allowed, load, named, until
from gpulease_cli.session import Failure, Session
from gpulease_cli.words import counted, listed, size, span


async def drain(
    session: Session,
    node: str,
    gpus: Sequence[str],
    deadline: int | None,
    *,
    wait: bool,
    timeout: int,
    dry_run: bool,
    force: bool,
) -> None:
    say = session.terminal.say
    ledger = await ledger_of(session, node)
    scope = replace(scope_of(ledger, gpus), deadline=None if deadline is None else float(int(time.time()) + deadline))

    async def check(seen: Ledger) -> None:
        if not force:
            refuse_bare_pods(await pods_under(session, holders_in(seen, scope)))

    if not dry_run:
        ledger = await change_spec(session, ledger, lambda live: replace(live, drain=widened(live.drain, scope)), check)
    grants = holders_in(ledger, scope)
    notes = await forecast(session, ledger, scope, grants) if dry_run else {}
    budgets = "" if deadline is None else f" Disruption budgets count for {span(deadline)}."
    verb = "Would drain" if dry_run else "Draining"
    say(f"{verb} {scope_name(ledger, scope)}, which has {counted(len(grants), 'holder')}.{budgets}")
    if dry_run or not wait:
        for grant in grants:
            foreseen = f": {'; '.join(notes[grant.id])}" if notes.get(grant.id) else ""
            say(f"  {holder_name(grant.holder)} ({size(grant.memory_mib)})", (foreseen, "yellow"))
    else:
        ledger = await _follow(session, ledger, scope, timeout)
        undo = session.hint(f"uncordon {ledger.name}" + "".join(f" --gpu {gpu}" for gpu in gpus))
        say(("Drained.", "bold green"), f" It stays closed until `{undo}`.")
    found = {"foreseen": [{"holder": grant.holder, "notes": notes[grant.id]} for grant in grants]} if dry_run else {}
    session.terminal.result(state_of(ledger) | {"holders": [grant.holder for grant in grants]} | found)


async def _follow(session: Session, ledger: Ledger, scope: Scope, timeout: int) -> Ledger:
    api, say, node = session.api, session.terminal.say, ledger.name
    ledgers = await load(api, LEDGERS, Ledger.from_json, fields=named(node))
    nodes = await if_allowed(load(api, NODES, Node.from_json, fields=named(node)))
    leases = await if_allowed(load(api, LEASES, Lease.from_json))
    told: dict[Holder, str] = {grant.holder: "" for grant in holders_in(ledger, scope)}
    total = len(told)

    def is_empty() -> bool:
        nonlocal ledger
        check_readable(ledgers)
        ledger = ledgers.get(node) or Ledger(node)
        left = {grant.holder: grant for grant in holders_in(ledger, scope)}
        for holder in [holder for holder in told if holder not in left]:
            del told[holder]
            say(f"  {holder_name(holder)}: ", ("gone", "green"), f" ({total - len(told)} of {total})")
        if any(not holders_in(replace(ledger, grants=(grant,)), ledger.drain) for grant in left.values()):
            raise Failure(f"somebody has cancelled the drain of {node}")
        records = {lease.holder: lease for lease in leases.values() if node in lease.nodes} if leases else {}
        down = nodes is not None and not any(node.ready for node in nodes.values())
        for holder in told:
            if (state := _state(records.get(holder), down=down)) not in ("", told[holder]):
                told[holder] = state
                say(f"  {holder_name(holder)}: ", (state, "" if state == "stopping" else "yellow"))
        return not left

    if not await until(is_empty, ledgers, leases, nodes, timeout=timeout):
        left = listed([holder_name(holder) + (f" ({state})" if state else "") for holder, state in told.items()])
        raise Failure(f"the drain goes on, but after {span(timeout)} it still waits for {left}")
    return ledger


def _state(lease: Lease | None, *, down: bool) -> str:
    if lease and (blocker := lease.status.warning("EvictionBlocked")):
        return f"blocked: {blocker}"
    if down:
        return "its memory stays booked until the node is back"
    return "stopping" if lease and lease.phase is Phase.REVOKING else ""
