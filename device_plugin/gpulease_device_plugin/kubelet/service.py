"""The calls that the kubelet makes. A slot stands for no card: it only routes a container through the start gate."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import grpc

from gpulease.model.names import Json
from gpulease_device_plugin import metrics
from gpulease_device_plugin.grants.gate import GateClosed
from gpulease_device_plugin.kubelet import wire
from gpulease_device_plugin.kubelet.slot_owners import OwnerUnknown

log = logging.getLogger(__name__)


class Slots(Protocol):
    """What the two calls about a container come to."""

    def allocate(self, slots: Sequence[str]) -> Json: ...

    async def admit(self, slots: Sequence[str]) -> None:
        """Returns, or raises OwnerUnknown or GateClosed."""


def slot_ids(resource: str, count: int) -> list[str]:
    return [f"{resource.partition('/')[2]}-{number}" for number in range(count)]


def is_capped(slot: str) -> bool:
    return slot.startswith("capped-")


OPTIONS = {"pre_start_required": True}


class SlotService:
    """Serves one registration."""

    def __init__(self, ids: Sequence[str], slots: Slots, on_watched: Callable[[], None]) -> None:
        self._ids = ids
        self._slots = slots
        self._on_watched = on_watched
        self.watched = asyncio.Event()
        self.abandoned = asyncio.Event()

    async def listen(self, socket: Path) -> grpc.aio.Server:
        methods: dict[str, Callable[..., Any]] = {
            "GetDevicePluginOptions": self._options,
            "ListAndWatch": self._list_and_watch,
            "Allocate": self._allocate,
            "PreStartContainer": self._pre_start,
        }
        return await wire.listen(socket, "v1beta1.DevicePlugin", methods)

    async def _options(self, request: Any, context: Any) -> Json:
        return OPTIONS

    async def _list_and_watch(self, request: Any, context: Any) -> AsyncIterator[Json]:
        """Slots are always healthy. If not, a restarting kubelet would fail the pods that hold them for good."""
        context.add_done_callback(lambda _: self.abandoned.set())
        yield {"devices": [{"ID": slot, "health": "Healthy"} for slot in self._ids]}
        self.watched.set()
        self._on_watched()
        await self.abandoned.wait()

    async def _allocate(self, request: Any, context: Any) -> Json:
        """An error here would fail the pod for good, and a wait would stall the whole node."""
        return {
            "container_responses": [
                self._slots.allocate(container.devices_ids) for container in request.container_requests
            ]
        }

    async def _pre_start(self, request: Any, context: Any) -> Json:
        """The kubelet puts a refusal's text in the pod's event, and tries again later."""
        try:
            await self._slots.admit(request.devices_ids)
        except (OwnerUnknown, GateClosed) as refusal:
            metrics.STARTS.labels("refused").inc()
            log.info("refused a start on %s: %s", ", ".join(request.devices_ids), refusal)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"gpulease: {refusal}")
        metrics.STARTS.labels("admitted").inc()
        return {}
