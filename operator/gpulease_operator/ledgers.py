"""Deletes the ledger of a node that has long been gone. Until then it keeps the books for the node's return."""

import contextlib
import math

from gpulease.kube.api import LEDGERS
from gpulease.kube.errors import NotFound
from gpulease_operator.cluster import OperatorCluster


class LedgerSweep:
    def __init__(self, cluster: OperatorCluster) -> None:
        self._cluster = cluster
        self._gone_since: dict[str, float] = {}  # a restart only makes the wait longer

    async def reconcile(self, node: str) -> float:
        cluster, now = self._cluster, self._cluster.clock()
        ledger = cluster.ledgers.get(node)
        if ledger is None or cluster.nodes.get(node):
            self._gone_since.pop(node, None)
            return math.inf
        delete_at = self._gone_since.setdefault(node, now) + cluster.settings.ledger_retention
        if now < delete_at:
            return delete_at
        if await cluster.nodes.read(node) is None:
            with contextlib.suppress(NotFound):
                await cluster.api.delete(LEDGERS, node, uid=ledger.uid, version=ledger.version)
        return math.inf
