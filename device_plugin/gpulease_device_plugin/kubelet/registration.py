"""Staying registered. The kubelet never dials a plugin again, and skips the start gate until the plugin is back."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import grpc

from gpulease.model.names import SLOT_RESOURCE
from gpulease_device_plugin import metrics
from gpulease_device_plugin.kubelet import wire
from gpulease_device_plugin.kubelet.service import OPTIONS, Slots, SlotService, slot_ids

log = logging.getLogger(__name__)

_RETRY_DELAY = 0.1
_CHECK_INTERVAL = 1.0
_KUBELET_TIMEOUT = 15.0  # it takes up to 10 s to dial back


class Registration:
    """Serves one kind of slot to the kubelet, and registers again whenever the kubelet drops the plugin."""

    def __init__(
        self, kubelet_dir: Path, resource: str, count: int, slots: Slots, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called when the kubelet has taken the slots, and when it may have lost them."""
        self._kubelet = kubelet_dir / "device-plugins" / "kubelet.sock"
        self._socket = self._kubelet.with_name("gpulease.sock" if resource == SLOT_RESOURCE else "gpulease-capped.sock")
        self._resource, self._ids, self._slots = resource, slot_ids(resource, count), slots
        self._on_change = on_change
        self._service: SlotService | None = None

    @property
    def ready(self) -> bool:
        return self._service is not None and self._service.watched.is_set()

    async def run(self) -> None:
        """Cancel this to unregister."""
        while True:
            self._service = service = SlotService(self._ids, self._slots, self._on_change)
            server = await service.listen(self._socket)
            try:
                if await self._register():
                    await self._until_dropped(service)
            finally:
                self._service = None
                self._on_change()
                await server.stop(grace=None)
            await asyncio.sleep(_RETRY_DELAY)

    async def _register(self) -> bool:
        """False once our socket is gone, since a starting kubelet deletes them all."""
        request = {"version": "v1beta1", "endpoint": self._socket.name, "resource_name": self._resource}
        last_error = None
        while self._socket.exists():
            try:
                await wire.call(
                    self._kubelet, "v1beta1.Registration", "Register", _KUBELET_TIMEOUT, options=OPTIONS, **request
                )
            except grpc.aio.AioRpcError as error:
                if error.code() != last_error:
                    log.warning("cannot register with the kubelet at %s yet: %s", self._kubelet, error.details())
                last_error = error.code()
                await asyncio.sleep(_RETRY_DELAY if last_error is grpc.StatusCode.UNAVAILABLE else _CHECK_INTERVAL)
            else:
                log.info("registered %d of %s with the kubelet", len(self._ids), self._resource)
                metrics.REGISTRATIONS.inc()
                return True
        return False

    async def _until_dropped(self, service: SlotService) -> None:
        deadline = time.monotonic() + _KUBELET_TIMEOUT
        while self._socket.exists() and (service.watched.is_set() or time.monotonic() < deadline):
            with suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_INTERVAL):
                    await service.abandoned.wait()
                break
        log.warning("the kubelet dropped the plugin; registering again")
