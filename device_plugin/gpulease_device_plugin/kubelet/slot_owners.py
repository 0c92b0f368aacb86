"""Whose slot is this? The kubelet names only device ids to a plugin, but tells their pods through PodResources."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import grpc

from gpulease.model.names import SLOT_RESOURCE, SLOT_RESOURCES
from gpulease_device_plugin.kubelet import wire

PodName = tuple[str, str]  # namespace, name
_Owners = dict[str, set[PodName]]

# The kubelet allows all of its clients together 100 calls a second, in bursts of 10.
_RETRY_DELAYS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
_PASSING = (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNAVAILABLE)
_TIMEOUT = 5.0


class OwnerUnknown(Exception):
    """The start is refused, with this text in the pod's Event."""


class SlotOwners:
    """Finds the pod that a container's slot belongs to."""

    def __init__(self, socket: Path) -> None:
        self._socket = socket
        self.containers: dict[str, str] = {}  # by slot, as of the last listing
        self._turn = asyncio.Lock()
        self._next: asyncio.Task[_Owners] | None = None

    async def listing(self) -> _Owners:
        # Callers share only a listing that has not begun: an earlier one could name the slot's former pod.
        if self._next is None:
            self._next = asyncio.create_task(self._list_in_turn())
        return await asyncio.shield(self._next)

    async def find(self, slots: Iterable[str]) -> PodName:
        owners = await self.listing()
        pods = {pod for slot in slots for pod in owners.get(slot, ())}
        if not pods:
            raise OwnerUnknown(
                f"the kubelet lists no pod for this container's {SLOT_RESOURCE}; "
                "remove that limit and ask for a GPU with the annotation gpulease.io/memory"
            )
        if len(pods) > 1:
            raise OwnerUnknown(f"the kubelet lists several pods for this container's {SLOT_RESOURCE}")
        return pods.pop()

    async def _list_in_turn(self) -> _Owners:
        async with self._turn:
            self._next = None
            try:
                owners, self.containers = _owners_in(await self._list_with_retries())
                return owners
            except grpc.aio.AioRpcError as error:
                raise OwnerUnknown(f"cannot ask the kubelet at {self._socket}: {error.details()}") from error

    async def _list_with_retries(self) -> Any:
        for delay in _RETRY_DELAYS:
            try:
                return await self._list()
            except grpc.aio.AioRpcError as error:
                if error.code() not in _PASSING:
                    raise
            await asyncio.sleep(delay)
        return await self._list()

    async def _list(self) -> Any:
        return await wire.call(self._socket, "v1.PodResourcesLister", "List", _TIMEOUT)


def _owners_in(listing: Any) -> tuple[_Owners, dict[str, str]]:
    owners: _Owners = defaultdict(set)
    containers = {}
    for pod, container in ((one, container) for one in listing.pod_resources for container in one.containers):
        ours = (devices for devices in container.devices if devices.resource_name in SLOT_RESOURCES)
        for slot in (slot for devices in ours for slot in devices.device_ids):
            owners[slot].add((pod.namespace, pod.name))
            containers[slot] = container.name
    return owners, containers
