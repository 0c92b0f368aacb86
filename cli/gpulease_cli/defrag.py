"""Showing which nodes moves could empty, and following the operator as it empties them."""

import time

from gpulease.kube.api import LEDGERS
from gpulease.model.ledger import Ledger
from gpulease.model.names import Json
from gpulease.model.shares import total_mib
from gpulease.model.times import format_time
from gpulease.planner.defrag import Emptying, plan_defrag
from gpulease_cli.describe import holder_name
from gpulease_cli.reading import load, until
from gpulease_cli.session import Failure, Session
from gpulease_cli.whole_cluster import load_snapshot
from gpulease_cli.words import counted, listed, size, span

_MOST_SHOWN = 10


async def defrag(session: Session, *, apply: bool, timeout: int) -> None:
    plans, say = list(plan_defrag(await load_snapshot(session.api))), session.terminal.say
    possible = [plan for plan in plans if plan.moves]
    for plan in possible:
        say((plan.node, "bold"), f" can be emptied by {counted(len(plan.moves), 'move')}:")
        for ask, seat in plan.moves:
            say(f"  {holder_name(ask.holder)} ({size(total_mib(seat.devices))}) to {seat.node}")
    if not possible:
        say("No node can be emptied.")
    blocked = sorted((plan for plan in plans if plan.in_the_way), key=lambda plan: len(plan.in_the_way))
    for plan in blocked[:_MOST_SHOWN]:
        say((plan.node, "bold"), " cannot:")
        for holder, why in list(plan.in_the_way.items())[:_MOST_SHOWN]:
            say(f"  {holder_name(holder)}: {why}.")
    if len(blocked) > _MOST_SHOWN:
        say(f"Nor can {counted(len(blocked) - _MOST_SHOWN, 'other node')}; -o yaml lists them.")
    if possible and not apply:
        say(f"To make these moves: {session.hint('defrag --apply')}")
    kept = await _empty(session, [plan.node for plan in possible], timeout) if apply and possible else []
    session.terminal.result({"nodes": list(map(_as_data, plans))})
    if kept:
        raise Failure(f"{listed(kept)} could not be emptied after all; run `{session.hint('defrag')}` to see why")


def _as_data(plan: Emptying) -> Json:
    return {
        "name": plan.node,
        "moves": [{"pod": holder_name(ask.holder), "to": seat.node} for ask, seat in plan.moves],
        "inTheWay": [{"holder": holder_name(holder), "why": why} for holder, why in plan.in_the_way.items()],
    }


async def _empty(session: Session, nodes: list[str], timeout: int) -> list[str]:
    """Returns the nodes that the operator has given up on."""
    for node in nodes:
        await session.api.patch(LEDGERS, node, None, {"spec": {"emptySince": format_time(time.time())}})
    ledgers, told = await load(session.api, LEDGERS, Ledger.from_json), set[str]()
    first_holders = {node: ledger.holder_uids for node in nodes if (ledger := ledgers.get(node))}

    def tell(text: str) -> None:
        if text not in told:
            told.add(text)
            session.terminal.say(text)

    def is_emptied(ledger: Ledger) -> bool:
        """A waiter may take it as soon as it is open again."""
        return first_holders[ledger.name].isdisjoint(ledger.holder_uids)

    def is_over() -> bool:
        for ledger in ledgers.values():
            for move in (move for move in ledger.moves if move.source in nodes and move.begun_at):
                tell(f"Moving {holder_name(move.pod)} from {move.source} to {ledger.name}.")
            if ledger.name in first_holders and is_emptied(ledger):
                tell(f"Emptied {ledger.name}.")
        return not any(ledger.empty_since for ledger in map(ledgers.get, nodes) if ledger)

    if not await until(is_over, ledgers, timeout=timeout):
        raise Failure(
            f"after {span(timeout)}, that is not done yet; it goes on without this command, and `uncordon` cancels it"
        )
    return [ledger.name for ledger in map(ledgers.get, first_holders) if ledger and not is_emptied(ledger)]
