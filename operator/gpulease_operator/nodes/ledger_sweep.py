"""Deletes the ledger of a node that has long been gone. `retention` has the rule."""

import contextlib

from gpulease.kube.api import LEDGERS
from gpulease.kube.errors import NotFound
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.nodes.retention import LedgerFacts, decide_retention


class LedgerSweep:
    """Reconciles one node's name: read, decide, apply."""

    def __init__(self, cluster: OperatorCluster) -> None:
        self._cluster = cluster
        self._gone_since: dict[str, float] = {}  # a restart only makes the wait longer

    async def reconcile(self, node: str) -> float:
        cluster = self._cluster
        ledger, has_node = cluster.ledgers.get(node), cluster.nodes.get(node) is not None
        since, retention = self._gone_since.pop(node, None), cluster.settings.ledger_retention
        decision = decide_retention(LedgerFacts(ledger is not None, has_node, since, retention, cluster.clock()))
        if decision.node_gone_since is not None:
            self._gone_since[node] = decision.node_gone_since
        if decision.delete and ledger and await cluster.nodes.read(node) is None:
            with contextlib.suppress(NotFound):
                await cluster.api.delete(LEDGERS, node, uid=ledger.uid, version=ledger.version)
        return decision.requeue_at
