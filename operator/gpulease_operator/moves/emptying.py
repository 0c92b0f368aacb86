"""Empties the nodes whose ledgers ask for that, and with `moves.defrag` chooses such nodes itself."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Sequence

from gpulease.kube.api import LEDGERS
from gpulease.kube.errors import ApiError
from gpulease.model.lease_fields import Phase
from gpulease.model.ledger import Ledger
from gpulease.model.reasons import Reason
from gpulease.model.times import format_time
from gpulease.planner.answers import Relocation
from gpulease.planner.defrag import next_to_empty, plan_emptying
from gpulease.planner.replacements import Replacements
from gpulease.protocol import ids
from gpulease.scheduling.nominator import keep_room_for
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.work import WorkQueue

log = logging.getLogger(__name__)

_RECHECK = 1.0
# A node that takes longer than this to empty, as behind a budget that never recovers, is opened again.
_LONGEST = 3600.0
DEFRAG_INTERVAL = 60.0
_WAITING_FOR_ROOM = Reason.WAITING_FOR_MEMORY, Reason.WAITING_FOR_COMPUTE, Reason.WAITING_FOR_PREEMPTION


class NodeEmptier:
    """Keeps room for a node's pods as their budgets allow, for as long as all of them can still be moved."""

    def __init__(self, cluster: OperatorCluster) -> None:
        self._cluster = cluster
        self._nodes: WorkQueue[str] = WorkQueue(self._reconcile, cluster.clock)
        cluster.ledgers.listen(self._ledger_changed)

    async def run(self) -> None:
        await asyncio.gather(self._nodes.run(), *([self._keep_choosing()] if self._cluster.settings.defrag else []))

    def _ledger_changed(self, _old: Ledger | None, new: Ledger | None) -> None:
        if new and new.empty_since is not None:
            self._nodes.add(new.name)

    async def _reconcile(self, node: str) -> float:
        cluster = self._cluster
        if (ledger := cluster.ledgers.get(node)) is None or ledger.empty_since is None:
            return math.inf
        if not cluster.loads.need():
            return cluster.clock() + _RECHECK
        emptying = plan_emptying(cluster, ledger, Replacements(cluster))
        if emptying.in_the_way or not ledger.grants or cluster.clock() > ledger.empty_since + _LONGEST:
            await self._mark(ledger, None)
            why = "; ".join(f"{holder}: {why}" for holder, why in emptying.in_the_way.items())
            log.info("%s is %s", node, f"not emptied: {why or 'it took too long'}" if ledger.grants else "empty")
            return math.inf
        await keep_room_for(cluster, self._within_budgets(emptying.moves), ids.new_id(), None)
        return cluster.clock() + _RECHECK

    def _within_budgets(self, moves: Sequence[Relocation]) -> list[Relocation]:
        cluster, allowed = self._cluster, list[Relocation]()
        going = [pod for _, move in cluster.moves if (pod := cluster.pod(move.pod)) and not pod.leaving]
        for relocation in moves:
            if (pod := cluster.pod(relocation.ask.holder)) and not cluster.holders.are_protected([*going, pod]):
                going.append(pod)
                allowed.append(relocation)
        return allowed

    async def _keep_choosing(self) -> None:
        cluster = self._cluster
        while True:
            await asyncio.sleep(DEFRAG_INTERVAL)
            # While somebody waits for room, a closed node would only keep them waiting.
            waiting = (lease for lease in cluster.leases.values() if lease.phase is Phase.PENDING)
            is_busy = any(lease.reason in _WAITING_FOR_ROOM for lease in waiting) or any(
                ledger.empty_since for ledger in cluster.ledgers.values()
            )
            if is_busy or not (cluster.moves.movable_on and cluster.loads.need()):
                continue
            if chosen := next_to_empty(cluster):
                with contextlib.suppress(ApiError):
                    await self._mark(cluster.ledgers.items[chosen.node], format_time(cluster.clock()))

    async def _mark(self, ledger: Ledger, since: str | None) -> None:
        patch = {"metadata": {"resourceVersion": str(ledger.version)}, "spec": {"emptySince": since}}
        self._cluster.ledgers.observe(await self._cluster.api.patch(LEDGERS, ledger.name, None, patch))
