"""Takes each move through its steps. The pod's own reconcile evicts it, for the cause that a begun move gives."""

import math

from msgspec.structs import replace

from gpulease.decision_log import log_decision
from gpulease.model.ledger import Ledger
from gpulease.model.move import Move
from gpulease.planner.replacements import Replacements
from gpulease.rules.amending import wants_room
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.eviction.evictor import Evictor
from gpulease_operator.eviction.rivals import preemptor_of
from gpulease_operator.moves.decide import MoveFacts, Step, next_step
from gpulease_operator.work import WorkQueue

# What a move waits for is in the caches, so looking again costs no call.
_RECHECK = 0.2
# A pod that outlives its grace period by this much is stuck, as on a lost node, and nobody keeps room for that.
_OVERDUE = 300.0


class MoveReconciler:
    """Reconciles the moves of one ledger at a time."""

    def __init__(self, cluster: OperatorCluster, evictor: Evictor) -> None:
        self._cluster, self._evictor = cluster, evictor
        self._nodes: WorkQueue[str] = WorkQueue(self._reconcile, cluster.clock)
        cluster.ledgers.listen(self._ledger_changed)

    async def run(self) -> None:
        await self._nodes.run()

    def _ledger_changed(self, _old: Ledger | None, new: Ledger | None) -> None:
        if new and new.moves:
            self._nodes.add(new.name)

    async def _reconcile(self, node: str) -> float:
        cluster = self._cluster
        if (ledger := cluster.ledgers.get(node)) is None or not ledger.moves:
            return math.inf
        for move in ledger.moves if cluster.loads.need() else ():
            if next_step(self._facts(move)) is not Step.WAIT and not cluster.is_set_aside(move.pod):
                await cluster.read_pod(move.pod)
                await cluster.ledgers.read(move.source)
                await self._take_step(node, move)
        return cluster.clock() + _RECHECK

    async def _take_step(self, node: str, move: Move) -> None:
        cluster, step = self._cluster, next_step(self._facts(move))
        if step is Step.BEGIN and not await self._can_begin(node, move):
            step = Step.DROP
        now = round(cluster.clock(), 3)
        after = {Step.BEGIN: [replace(move, begun_at=now)], Step.NOTE_GONE: [replace(move, gone_at=now)], Step.DROP: []}

        def edit(live: Ledger) -> Ledger:
            moves = (new for old in live.moves for new in (after[step] if old == move else [old]))
            return replace(live, moves=tuple(moves))

        if step in after:
            await cluster.ledger_writer.change(node, None, edit)
            log_decision("move", move.pod, node, step.name.title().replace("_", ""), id=move.id)

    async def _can_begin(self, node: str, move: Move) -> bool:
        cluster, pod = self._cluster, self._cluster.pod(move.pod)
        booking, target = cluster.bookings.get(move.grant_id), cluster.ledgers.get(node)
        if not (pod and booking and target):
            return False
        is_usable = Replacements(cluster).can_still_use(
            cluster.ledgers.items[booking.node], booking.grant, target, move
        )
        return is_usable and not await self._evictor.obstacle_to(pod)

    def _facts(self, move: Move) -> MoveFacts:
        cluster, now = self._cluster, self._cluster.clock()
        pod = cluster.pod(move.pod)
        is_gone = pod is None or pod.finished or now > (pod.stop_by or math.inf) + _OVERDUE
        successors = (grant for _, grant in cluster.bookings_in(move.pod.namespace) if grant.succeeds == move.grant_id)
        is_replaced = move.grant_id in cluster.moves.succeeded and any(
            cluster.committed_booking(grant.holder) for grant in successors
        )
        rivals = (kept.move for kept in cluster.moves.of_grant(move.grant_id))
        first = min(rivals, key=lambda rival: (rival.begun_at is None, rival.created_at, rival.id), default=move)
        is_wanted, is_due = self._need_for(move) if move.begun_at is None else (True, True)
        return MoveFacts(
            move, now, pod is None or pod.leaving, is_gone, is_replaced, is_wanted and first.id == move.id, is_due
        )

    def _need_for(self, move: Move) -> tuple[bool, bool]:
        """Whether it is still wanted, and whether it is due."""
        cluster, source = self._cluster, self._cluster.ledgers.get(move.source)
        if source is None or (grant := source.grant(move.grant_id)) is None:
            return False, False
        if move.waiter is None:
            return source.empty_since is not None, True
        if move.waiter == move.pod:
            return wants_room(grant) and grant.is_off_card, True
        parts = [part for part in cluster.nominations.get(move.waiter.uid, {}).values() if part.id == move.id]
        rival = preemptor_of(cluster, source, grant)
        have_room = all(
            cluster.moves.of_grant(grant_id) or grant_id not in cluster.bookings
            for part in parts
            for grant_id in part.moved
        )
        return bool(parts), rival is not None and rival.nomination.id == move.id and have_room
