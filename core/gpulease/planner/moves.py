"""Which pods may be moved, which moves are under way, and which new pod is whose replacement."""

from collections import Counter
from collections.abc import Container, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from gpulease.model.ask import Ask
from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger
from gpulease.model.move import Move
from gpulease.model.pod import Pod, same_pod
from gpulease.model.shares import POD
from gpulease.model.store import Store
from gpulease.model.times import Clock
from gpulease.settings import Settings


class Kept(NamedTuple):
    """A move, and the node that has its room."""

    node: str
    move: Move


class Moves:
    """Keeps the indexes that spare a cluster without movable pods all cost."""

    def __init__(self, pods: Store[Pod], ledgers: Store[Ledger], settings: Settings, clock: Clock) -> None:
        self.movable_on: Counter[str] = Counter()  # pods, by node
        self._pods, self._settings, self._clock = pods, settings, clock
        self._with_moves: dict[str, Ledger] = {}  # by node
        self.succeeded: Counter[str] = Counter()  # the ids of the grants whose replacements have booked
        pods.listen(self._pod_changed)
        ledgers.listen(self._ledger_changed)

    def __iter__(self) -> Iterator[Kept]:
        return (Kept(node, move) for node, ledger in sorted(self._with_moves.items()) for move in ledger.moves)

    def of_grant(self, grant_id: str) -> list[Kept]:
        """There are several only where two schedulers have raced."""
        return [kept for kept in self if kept.move.grant_id == grant_id]

    def awaited(self) -> Iterator[Kept]:
        """The moves whose pods are being evicted, or are gone, and whose replacements have no grant yet."""
        return (kept for kept in self if kept.move.begun_at is not None and kept.move.grant_id not in self.succeeded)

    def claimed_by(self, ask: Ask, taken: Container[str] = ()) -> Ask:
        """Returns the ask with the move whose replacement it is, if any. Others claim the grant ids in `taken`."""
        own = (kept.move for kept in self.awaited() if kept.move.lineage == ask.lineage) if ask.lineage else iter(())
        move = min(
            (move for move in own if move.grant_id not in taken), key=lambda move: move.begun_at or 0, default=None
        )
        return ask if move == ask.move else replace(ask, move=move)

    def obstacle(self, grant: Grant) -> str:
        """Why the grant's holder cannot be moved wherever to, as a clause, or nothing. Budgets are judged apart."""
        if grant.holder.kind != POD:
            return "it is a gang" if grant.gang else "it is a reservation"
        pod = same_pod(self._pods.get(grant.holder.name, grant.holder.namespace), grant.holder)
        if pod is None or pod.leaving or not pod.committed(grant.id) or (self._with_moves and self.of_grant(grant.id)):
            return "it is starting or leaving"
        if pod.is_bare:
            return "it has no controller"
        if not (pod.request and pod.request.movable and pod.controller and pod.demands):
            return "it is not movable"
        if grant.reservation or pod.demands.claims_devices:
            return "it is tied to its node"
        if grant.moved_at is not None and pod.is_of_job:
            return "it is a Job's, and has been moved once"
        has_rested = grant.moved_at is None or self._clock() >= grant.moved_at + self._settings.move_interval
        return "" if has_rested else "it was moved a short while ago"

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        for pod, sign in ((old, -1), (new, 1)):
            if pod and pod.node and pod.request and pod.request.movable:
                _count(self.movable_on, pod.node, sign)

    def _ledger_changed(self, old: Ledger | None, new: Ledger | None) -> None:
        for ledger, sign in ((old, -1), (new, 1)):
            for grant in (grant for grant in ledger.grants if grant.succeeds) if ledger else ():
                _count(self.succeeded, grant.succeeds, sign)
        if old:
            self._with_moves.pop(old.name, None)
        if new and new.moves:
            self._with_moves[new.name] = new


def _count(counts: Counter[str], key: str, change: int) -> None:
    counts[key] += change
    if not counts[key]:
        del counts[key]
