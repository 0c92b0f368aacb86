"""What a node agent sees of the cluster: its Node, its ledger and its pods. A simulation shares one among many."""

import asyncio
from collections.abc import Callable

from gpulease.kube.api import LEDGERS, NODES, PODS, Api
from gpulease.kube.cache import Cache, Index
from gpulease.kube.cas import StatusWriter
from gpulease.model.ledger_format import read_ledger, write_ledger
from gpulease.model.node import Node
from gpulease.model.pod import Pod


class NodeWatch:
    """The agent's watch caches, and its writer of the ledger."""

    def __init__(self, api: Api, node: str | None) -> None:
        self.api = api
        by_name = f"metadata.name={node}" if node else ""
        self.nodes = Cache(api, NODES, Node.from_json, fields=by_name)
        self.ledgers = Cache(api, LEDGERS, read_ledger, fields=by_name)
        self.pods = Cache(
            api,
            PODS,
            Pod.from_json,
            fields=f"spec.nodeName={node}" if node else "spec.nodeName!=",
            selected=lambda pod: pod.node == node if node else bool(pod.node),
        )
        self.pods_on = Index(self.pods, lambda pod: pod.node, lambda pod: pod.uid)
        self.ledger_writer = StatusWriter(self.ledgers, write_ledger)
        self.listeners: dict[str, Callable[[], None]] = {}  # by node
        self.nodes.listen(lambda old, new: self._notify(*(each.name for each in (old, new) if each)))
        self.ledgers.listen(lambda old, new: self._notify(*(each.name for each in (old, new) if each)))
        self.pods.listen(lambda old, new: self._notify(*(each.node for each in (old, new) if each)))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for cache in (self.nodes, self.ledgers, self.pods):
                group.create_task(cache.run())

    async def synced(self) -> None:
        for cache in (self.nodes, self.ledgers, self.pods):
            await cache.synced.wait()

    def _notify(self, *nodes: str) -> None:
        for node in nodes:
            if listener := self.listeners.get(node):
                listener()
