"""What a node agent sees of the cluster: its Node, its ledger and its pods. A simulation shares one among many."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from gpulease.kube.api import LEDGERS, NODES, PODS, Api, Resource
from gpulease.kube.cache import Cache
from gpulease.kube.cas import StatusWriter
from gpulease.model.ledger import Ledger
from gpulease.model.names import Json
from gpulease.model.node import Node
from gpulease.model.pod import Pod
from gpulease.model.store import Index
from gpulease.service import running

DRA_DRIVER = "gpu.nvidia.com"
# A cluster serves one of these, or none, and may begin to when it is upgraded.
_SLICE_VERSIONS = ("v1", "v1beta2", "v1beta1", "v1alpha3")
_SLICE_DISCOVERY = 600.0


class _Slice(NamedTuple):
    """A ResourceSlice, in which a DRA driver offers a node's devices."""

    version: int
    name: str
    node: str

    @classmethod
    def from_json(cls, body: Json) -> "_Slice":
        metadata = body["metadata"]
        return cls(int(metadata["resourceVersion"]), metadata["name"], body["spec"].get("nodeName", ""))


class NodeWatch:
    """The agent's watch caches, and its writer of the ledger."""

    def __init__(self, api: Api, node: str | None) -> None:
        self.api = api
        by_name = f"metadata.name={node}" if node else ""
        self.nodes = Cache(api, NODES, Node.from_json, fields=by_name)
        self.ledgers = Cache(api, LEDGERS, Ledger.from_json, fields=by_name)
        self.pods = Cache(
            api,
            PODS,
            Pod.from_json,
            fields=f"spec.nodeName={node}" if node else "spec.nodeName!=",
            selected=lambda pod: pod.node == node if node else bool(pod.node),
        )
        self.pods_on = Index(self.pods, lambda pod: pod.node, lambda pod: pod.uid)
        self.ledger_writer = StatusWriter(self.ledgers, Ledger.to_json)
        self.dra_known = asyncio.Event()
        self._slice_fields = f"spec.driver={DRA_DRIVER}" + (f",spec.nodeName={node}" if node else "")
        self._slices_on: Index[_Slice] | None = None
        self.listeners: dict[str, Callable[[], None]] = {}  # by node
        self.nodes.listen(lambda old, new: self._notify(*(version.name for version in (old, new) if version)))
        self.ledgers.listen(lambda old, new: self._notify(*(version.name for version in (old, new) if version)))
        self.pods.listen(lambda old, new: self._notify(*(version.node for version in (old, new) if version)))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for cache in (self.nodes, self.ledgers, self.pods):
                group.create_task(cache.run())

            group.create_task(self._watch_slices())

    @property
    def current(self) -> bool:
        return self.nodes.current and self.ledgers.current and self.pods.current

    def has_dra_driver(self, node: str) -> bool:
        return self._slices_on is not None and node in self._slices_on.groups

    async def synced(self) -> None:
        for cache in (self.nodes, self.ledgers, self.pods):
            await cache.synced.wait()

    async def _watch_slices(self) -> None:
        async def when_listed(slices: Cache[_Slice]) -> None:
            await slices.synced.wait()
            self.dra_known.set()

        while True:
            for version in _SLICE_VERSIONS:
                resource = Resource("resource.k8s.io", version, "resourceslices", False)
                slices = Cache(self.api, resource, _Slice.from_json, fields=self._slice_fields)
                self._slices_on = Index(slices, lambda version: version.node, lambda version: version.name)
                slices.listen(lambda old, new: self._notify(*(version.node for version in (old, new) if version)))
                async with running(when_listed(slices)):
                    await slices.run(optional=True)
            self.dra_known.set()
            await asyncio.sleep(_SLICE_DISCOVERY)

    def _notify(self, *nodes: str) -> None:
        for node in nodes:
            if listener := self.listeners.get(node):
                listener()
