"""Carries each held allocation's need to the ledger, and the operator's answer back to the cap's library.

A growth needs no answer from here, since the limit follows the grant.
"""

import asyncio
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from gpulease.kube.errors import ApiError
from gpulease.model.grant import Elastic, Grant, ParkState
from gpulease.model.ledger import Ledger
from gpulease.model.shares import Sizes
from gpulease.model.times import Clock
from gpulease.rules import elastic
from gpulease.service import running
from gpulease.wakeup import Wakeup
from gpulease_device_plugin.machine import Caps, Need, ProbeFailed
from gpulease_device_plugin.watch import NodeWatch

log = logging.getLogger(__name__)

# The library looks for an answer every 10 ms. This also bounds what a pod that rings without end can cost.
_PAUSE = 0.02
_RECHECK = 1.0
# Whatever concerns a grant wakes its task, so this is only a safety net.
_LISTEN_AFRESH = 600.0
# A program that tries again at once gets the same refusal and causes no write, unless a booking has changed.
_REFUSAL_STANDS = 2.0


@dataclass
class _Watched:
    """One elastic grant that is being looked after."""

    changed: Wakeup = field(default_factory=Wakeup)
    seen: Grant | None = None
    awaits_answer: bool = False
    refused_at: float = -math.inf
    refused_beside: list[Sizes] = field(default_factory=list)  # what all grants had booked then


class Holds:
    """Has a task for each elastic grant. It writes to the ledger itself, since a program waits meanwhile."""

    def __init__(self, watch: NodeWatch, node: str, caps: Caps, clock: Clock) -> None:
        self._watch, self._node, self._caps, self._clock = watch, node, caps, clock
        self._watched: dict[str, _Watched] = {}  # by grant id

    def follow(self, ledger: Ledger, tasks: asyncio.TaskGroup) -> None:
        for grant in ledger.grants:
            if grant.elastic and grant.id not in self._watched:
                self._watched[grant.id] = _Watched()
                tasks.create_task(self._look_after(grant.id))
        for grant_id, watched in self._watched.items():
            if (current := ledger.grant(grant_id)) is None or current != watched.seen:
                watched.seen = current
                watched.changed.set()

    async def _look_after(self, grant_id: str) -> None:
        watched = self._watched[grant_id]
        while (ledger := self._watch.ledgers.get(self._node)) and (grant := ledger.grant(grant_id)) and grant.elastic:
            try:
                await self._tend(ledger, grant, grant.elastic, watched)
                await asyncio.sleep(_PAUSE)
            except (ApiError, ProbeFailed) as error:
                log.warning("%s: %s", grant.holder, error)
                await asyncio.sleep(_RECHECK)
        del self._watched[grant_id]

    async def _tend(self, ledger: Ledger, grant: Grant, wish: Elastic, watched: _Watched) -> None:
        """Does the next thing that is due, or waits for one."""
        need = None if grant.vacated else self._caps.need(grant.id)
        sizes = {share.uuid: share.memory_mib for share in grant.allowed}
        if need is None or need.mib <= sizes.get(need.uuid, math.inf):
            watched.awaits_answer = False
            if grant.holds_a_call:
                await self._write(lambda live: elastic.withdrawn(live, grant))
            else:
                await self._listen(grant, watched, _PAUSE if need else _LISTEN_AFRESH)
        elif grant.holds_a_call:
            watched.awaits_answer = True
            if _has_room_coming(ledger, grant):
                self._caps.answer(grant.id, need, "")
            await watched.changed.wait(_RECHECK)
        elif self._is_refused(ledger, grant, wish, need, watched):
            self._caps.answer(grant.id, need, wish.refusal)
        else:
            watched.awaits_answer, now = True, round(self._clock(), 3)
            await self._write(lambda live: elastic.held(live, grant.id, need.uuid, need.mib, now))

    def _is_refused(self, ledger: Ledger, grant: Grant, wish: Elastic, need: Need, watched: _Watched) -> bool:
        """While the pod is being parked the refusal stands too, or a program that keeps trying could stay awake."""
        booked = [other.booked for other in ledger.grants]
        if watched.awaits_answer and wish.refusal:
            watched.awaits_answer, watched.refused_at, watched.refused_beside = False, self._clock(), booked
        asked = {share.uuid: mib for share, mib in zip(grant.devices, wish.wanted, strict=False)}
        is_fresh = self._clock() < watched.refused_at + _REFUSAL_STANDS and booked == watched.refused_beside
        stands = is_fresh or grant.park_state is ParkState.PARKING
        return bool(wish.refusal) and stands and 0 < asked.get(need.uuid, 0) <= need.mib

    async def _listen(self, grant: Grant, watched: _Watched, seconds: float) -> None:
        async def notice_a_hold() -> None:
            await self._caps.wait_for_hold(grant.id)
            watched.changed.set()

        async with running(notice_a_hold()):
            await watched.changed.wait(seconds)

    async def _write(self, edit: Callable[[Ledger], Ledger]) -> None:
        await self._watch.ledger_writer.change(self._node, None, edit)


def _has_room_coming(ledger: Ledger, grant: Grant) -> bool:
    """Parking a large pod takes longer than the library waits without an answer."""
    return any(
        other.park_state is ParkState.PARKING and other is not grant and other.shares_a_card_with(grant)
        for other in ledger.grants
    )
