"""Writes the planner's answers for waiters into the ledgers, as nominations.

It waits for no victim. The operator evicts, and the room reaches the nominee like any other room that appears.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpulease import metrics
from gpulease.decision_log import log_decision
from gpulease.kube.cluster import Cluster
from gpulease.kube.errors import ApiError
from gpulease.model.ask import Ask
from gpulease.model.ledger import Ledger
from gpulease.model.move import Move
from gpulease.model.nomination import Nomination, NominationReason
from gpulease.model.reasons import Reason
from gpulease.model.shares import Holder
from gpulease.planner.answers import Answer, Fits, FitsAfter, Relocation, Steps, Waits
from gpulease.planner.nominations import has_victims_left, nominations_for, with_move, with_nomination
from gpulease.planner.plan import is_starving, plan_in_steps
from gpulease.planner.queue import EquivalenceClass, Waiter
from gpulease.protocol import ids
from gpulease.rules.asks import may_have_room_made

log = logging.getLogger(__name__)

_FIRST_BACKOFF = 2.0
_LONGEST_BACKOFF = 120.0


@dataclass
class _Backoff:
    """When a waiter may next be nominated for."""

    lapses: int = 0
    preempt_from: float = 0.0
    starve_from: float = 0.0


class Nominator:
    """Decides which waiters to plan for, writes the result, and backs off for those whose nomination has lapsed."""

    def __init__(self, cluster: Cluster, is_waiting: Callable[[Holder], bool]) -> None:
        self._cluster, self._is_waiting = cluster, is_waiting
        self._backoffs: dict[str, _Backoff] = {}  # by holder UID
        self._writing_for = ""
        cluster.ledgers.listen(self._back_off_on_lapse)

    def preempts_for(self, uid: str) -> bool:
        own, ledgers = self._cluster.nominations.get(uid, {}), self._cluster.ledgers.items
        is_moving = any(move.waiter and move.waiter.uid == uid and not move.gone_at for _, move in self._cluster.moves)
        return (
            uid == self._writing_for
            or is_moving
            or any(has_victims_left(kept, ledgers[node]) for node, kept in own.items())
        )

    def defer(self, holder: Holder, seconds: float) -> None:
        if self._is_waiting(holder):  # `forget` has already been called for one that does not wait
            self._backoffs.setdefault(holder.uid, _Backoff()).preempt_from = self._cluster.clock() + seconds

    def forget(self, uid: str) -> None:
        self._backoffs.pop(uid, None)

    async def nominate(self, waiters: Sequence[Waiter]) -> None:
        """`waiters` come in queue order. Of equivalent ones, one at a time has room kept for it."""
        cluster, never_backed_off = self._cluster, _Backoff()
        without_victims: set[EquivalenceClass] = set()
        with_kept_room = {waiter.equivalents for waiter in waiters if waiter.ask.holder.uid in cluster.nominations}
        for waiter in waiters:
            ask, equivalents, now = waiter.ask, waiter.equivalents, cluster.clock()
            backoff = self._backoffs.get(ask.holder.uid, never_backed_off)
            displace = (
                equivalents not in without_victims
                and now >= backoff.preempt_from
                and cluster.holders.may_give_way_to(ask)
            )
            keep = equivalents not in with_kept_room and now >= backoff.starve_from and is_starving(cluster, ask)
            if not (displace or keep) or not self._may_nominate(ask):
                continue
            offered = equivalents.node_set.nodes
            answer = await _run(
                plan_in_steps(cluster, ask, offered, displace=displace, keep=keep, refused=waiter.reason)
            )
            if isinstance(answer, FitsAfter):
                await self._write(answer)
                continue
            if displace:
                without_victims.add(equivalents)
            if keep:
                with_kept_room.add(equivalents)
            if isinstance(answer, Waits) and answer.keep:
                await self._write(answer.keep)

    def _may_nominate(self, ask: Ask) -> bool:
        uid = ask.holder.uid
        if not may_have_room_made(ask) or (ask.is_gang and not self._cluster.loads.known):
            return False
        return (
            not self.preempts_for(uid) and uid not in self._cluster.rooms.assumptions and self._is_waiting(ask.holder)
        )

    async def _write(self, answer: Fits | FitsAfter) -> None:
        """A rival's writes for this gang stop at the first node. The operator drops a nomination that lacks a part."""
        ask = answer.ask
        if not self._may_nominate(ask):
            return
        nomination_id = ids.new_id()
        parts = list(nominations_for(answer, nomination_id, self._cluster.clock()).items())
        self._writing_for = ask.holder.uid
        try:
            moves = answer.moves if isinstance(answer, FitsAfter) else ()
            if moves and not await self._keep_room(ask, moves, nomination_id):
                self.defer(ask.holder, _FIRST_BACKOFF)
            elif parts and await self._put(ask, *parts[0]):
                await asyncio.gather(*(self._put(ask, *part) for part in parts[1:]))
        finally:
            self._writing_for = ""

    async def _keep_room(self, ask: Ask, moves: Sequence[Relocation], move_id: str) -> bool:
        try:
            return await keep_room_for(self._cluster, moves, move_id, ask.holder)
        except ApiError as error:
            log.warning("no moves for %s/%s: %s", ask.holder.namespace, ask.holder.name, error)
            return False

    async def _put(self, ask: Ask, node: str, nomination: Nomination) -> bool:
        def edit(live: Ledger) -> Ledger:
            bound = replace(ask, rights=self._cluster.rights.against(ask, live))
            return with_nomination(live, nomination, bound, self._cluster.holders.evictability(live, ask))

        try:
            ledger = await self._cluster.ledger_writer.change(node, None, edit)
        except ApiError as error:
            log.warning("no nomination for %s/%s: %s", ask.holder.namespace, ask.holder.name, error)
            self.defer(ask.holder, _FIRST_BACKOFF)
            return False
        if ledger.nomination(nomination.id) is None:
            return False
        metrics.NOMINATIONS.labels(nomination.reason.value).inc()
        victims = ",".join(str(grant.holder) for grant in map(ledger.grant, nomination.victims) if grant)
        log_decision("nomination", ask.holder, node, nomination.reason, id=nomination.id, victims=victims)
        return True

    def _back_off_on_lapse(self, old: Ledger | None, new: Ledger | None) -> None:
        now = self._cluster.clock()
        # A pod's own move that has come to nothing is not tried again at once.
        for move in (move for move in old.moves if move.waiter == move.pod) if old else ():
            self.defer(move.pod, _FIRST_BACKOFF)
        for nomination in old.nominations if old else ():
            uid = nomination.holder.uid
            if uid in self._cluster.nominations or not self._is_waiting(nomination.holder):
                continue
            backoff = self._backoffs.setdefault(uid, _Backoff())
            if nomination.reason is NominationReason.STARVATION:
                backoff.starve_from = now + self._cluster.settings.starvation_after
            else:
                backoff.preempt_from = now + min(_FIRST_BACKOFF * 2 ** min(backoff.lapses, 10), _LONGEST_BACKOFF)
                backoff.lapses += 1


async def keep_room_for(cluster: Cluster, moves: Sequence[Relocation], move_id: str, waiter: Holder | None) -> bool:
    """Writes the moves, and returns False at the first that has lost its room. The operator drops those before it."""
    for relocation in moves:
        node, move = relocation.seat.node, relocation.as_move(move_id, waiter, round(cluster.clock(), 3))

        def edit(live: Ledger, relocation: Relocation = relocation, move: Move = move) -> Ledger:
            return with_move(live, move, cluster.rooms.as_on(relocation.ask, live))

        if move not in (await cluster.ledger_writer.change(node, None, edit)).moves:
            return False
        log_decision("move", move.pod, node, Reason.MOVED, id=move_id, source=move.source)
    return True


async def _run(steps: Steps[Answer]) -> Answer:
    """Lets other tasks in at each pause, so that filter calls do not queue behind a search of a large cluster."""
    try:
        while True:
            await asyncio.sleep(0)
            next(steps)
    except StopIteration as end:
        answer: Answer = end.value
        return answer
