"""Plans the moves that would empty nodes, so that an autoscaler can remove them or a large request can have them."""

import math
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger
from gpulease.model.shares import POD, Holder, total_mib
from gpulease.planner.answers import Relocation
from gpulease.planner.replacements import Replacements
from gpulease.planner.seating import Seat, Seating
from gpulease.planner.snapshot import Snapshot
from gpulease.rules.disruption import spent_by_evicting

_MOST_CANDIDATES = 20
_DAY = 86400.0


class Emptying(NamedTuple):
    """What it takes to empty one node. It can be done if nobody is in the way."""

    node: str
    moves: Sequence[Relocation]
    in_the_way: Mapping[Holder, str]  # each with why, as a clause


def plan_defrag(snapshot: Snapshot, spared: Container[str] = ()) -> Iterator[Emptying]:
    """Takes the nodes with the least on them first. A node that is to take a replacement is not emptied itself."""
    replacements, seats, emptied = Replacements(snapshot), list[Seat](), set[str]()
    occupied = (ledger for ledger in snapshot.ledgers.values() if ledger.grants and snapshot.usable(ledger.name))
    for ledger in sorted(occupied, key=lambda ledger: (not ledger.empty_since, _held_mib(ledger), ledger.name)):
        if (
            ledger.name in spared
            or ledger.moves
            or ledger.nominations
            or any(seat.node == ledger.name for seat in seats)
        ):
            continue
        emptying = plan_emptying(snapshot, ledger, replacements, seats, emptied)
        if not emptying.in_the_way:
            seats += [relocation.seat for relocation in emptying.moves]
            emptied.add(ledger.name)
        yield emptying


def plan_emptying(
    snapshot: Snapshot, ledger: Ledger, replacements: Replacements, taken: Seating = (), emptied: Collection[str] = ()
) -> Emptying:
    """The pods that are leaving or are being moved already need nothing more. No replacement goes to an empty node."""
    staying = [grant for grant in ledger.outer_grants if not _is_on_its_way(snapshot, grant)]
    in_the_way = {grant.holder: why for grant in staying if (why := _obstacle(snapshot, grant))}
    if in_the_way:
        return Emptying(ledger.name, (), in_the_way)
    closed = {ledger.name, *emptied, *(other.name for other in snapshot.ledgers.values() if not other.grants)}
    moves = replacements.seat([(ledger, grant) for grant in staying], taken, closed)
    seated = {relocation.ask.holder for relocation in moves}
    unseated = (grant for grant in staying if grant.holder not in seated)
    largest = max(unseated, key=lambda grant: total_mib(grant.entitled), default=None)
    if largest:
        return Emptying(ledger.name, (), {largest.holder: "no other node that is in use has room for it"})
    return Emptying(ledger.name, moves, {})


def _obstacle(snapshot: Snapshot, grant: Grant) -> str:
    """A budget that is only spent for the moment, as by the last move, is waited for."""
    if why := snapshot.moves.obstacle(grant):
        return why
    pod = snapshot.pod(grant.holder)
    spent = spent_by_evicting(pod, snapshot.budgets_in[grant.holder.namespace]) if pod else []
    return (
        "a PodDisruptionBudget protects it" if spent is None or any(budget.allows_none_ever for budget in spent) else ""
    )


def _is_on_its_way(snapshot: Snapshot, grant: Grant) -> bool:
    pod = snapshot.pod(grant.holder)
    return grant.holder.kind == POD and (pod is None or pod.leaving or bool(snapshot.moves.of_grant(grant.id)))


def _held_mib(ledger: Ledger) -> int:
    return sum(total_mib(grant.entitled) for grant in ledger.outer_grants)


def next_to_empty(snapshot: Snapshot) -> Emptying | None:
    """The node that gpulease would empty by itself.

    A pod that has run for less than `moves.interval` is likely to end soon without help, so its node is left alone.
    So is that of a pod which was moved in the last day, or the pods that stay would be carried from node to node.
    """
    settled_by, rested_by = snapshot.clock() - snapshot.settings.move_interval, snapshot.clock() - _DAY
    spared = {
        ledger.name
        for ledger in snapshot.ledgers.values()
        if any(grant.granted_at > settled_by or (grant.moved_at or -math.inf) > rested_by for grant in ledger.grants)
    }
    return next((found for found in islice(plan_defrag(snapshot, spared), _MOST_CANDIDATES) if found.moves), None)
