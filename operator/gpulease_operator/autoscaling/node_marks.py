"""Marks nodes for the autoscalers, which know nothing of grants. It runs whether or not gpulease is told of one.

An autoscaler cannot tell whether a node's GPU pods would fit elsewhere, so any holder keeps the node. Cluster
Autoscaler also takes a node for unready while that has its cloud's GPU label and no GPU resource.
"""

import contextlib
import math
from collections.abc import Set

from gpulease.kube.api import NODES
from gpulease.kube.errors import NotFound
from gpulease.model.ledger import Ledger
from gpulease.model.node import Node
from gpulease_operator.autoscaling.placeholders import keep_annotations
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.work import WorkQueue


class NodeMarks:
    """Reconciles one node's name: its annotations and its stand-in resource."""

    def __init__(self, cluster: OperatorCluster) -> None:
        self._cluster = cluster
        self._nodes = WorkQueue(self._reconcile, cluster.clock)
        # The nodes that waiters are counted on. It is None until the first plan has been made.
        self._counted_on: Set[str] | None = None if cluster.settings.autoscaler else set()
        cluster.nodes.listen(self._node_changed)
        cluster.ledgers.listen(self._ledger_changed)

    async def run(self) -> None:
        await self._nodes.run()

    def count_on(self, nodes: Set[str]) -> None:
        changed = self._cluster.nodes.items if self._counted_on is None else nodes ^ self._counted_on
        self._counted_on = nodes
        for name in sorted(changed):
            self._nodes.add(name)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if new and (old is None or (old.marks, old.allocatable) != (new.marks, new.allocatable)):
            self._nodes.add(new.name)

    def _ledger_changed(self, old: Ledger | None, new: Ledger | None) -> None:
        if new and (old is None or (new.cards and not old.cards) or (_is_held(new) and not _is_held(old))):
            self._nodes.add(new.name)
        elif old and _is_held(old) and not _is_held(new):
            # A node that is empty only between two short pods is not worth two writes.
            self._nodes.add_at(old.name, self._cluster.clock() + self._cluster.settings.sweep_interval)

    async def _reconcile(self, name: str) -> float:
        cluster, stand_in = self._cluster, self._cluster.settings.stand_in_resource
        if (node := cluster.nodes.get(name)) is None:
            return math.inf
        ledger = cluster.ledgers.get(name)
        must_stay = _is_held(ledger) or name in (self._counted_on or ()) or name in cluster.ledgers.set_aside
        is_known = must_stay or self._counted_on is not None
        with contextlib.suppress(NotFound):
            if is_known and (annotations := keep_annotations(node, must_stay=must_stay)):
                metadata = {"annotations": annotations, "resourceVersion": str(node.version)}
                cluster.nodes.observe(await cluster.api.patch(NODES, name, None, {"metadata": metadata}))
            if stand_in and ledger and ledger.cards and node.allocatable.get(stand_in, "0") == "0":
                status = {side: {stand_in: "1"} for side in ("capacity", "allocatable")}
                cluster.nodes.observe(await cluster.api.patch(NODES, name, None, {"status": status}, sub="status"))
        return cluster.clock() + cluster.settings.sweep_interval if name in cluster.ledgers.set_aside else math.inf


def _is_held(ledger: Ledger | None) -> bool:
    return ledger is not None and bool(ledger.grants or ledger.nominations)
