"""The webhook's limits on headers, time and connections. Any pod in the cluster can reach its port."""

import asyncio
import resource
import ssl
from collections import Counter
from typing import cast

import h11
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from gpulease import web

MAX_HEADER_BYTES = 32 << 10
# The API server gives up on the webhook after 10 s.
MAX_REQUEST_SECONDS = 15
MAX_CONNECTIONS = 512
# Connections count only after their TLS handshake, so this bounds the unfinished ones.
_MAX_DESCRIPTORS = 2048


class BoundedConnection(H11Protocol):
    """uvicorn has no deadline for a request, and its `limit_concurrency` would refuse the API server with the rest."""

    _deadline: asyncio.TimerHandle | None = None
    _receiving = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._opened_at = self.loop.time()
        self._cut_off_in(web.KEEP_ALIVE)
        connections = cast(set[BoundedConnection], self.connections)
        if len(connections) > MAX_CONNECTIONS:
            per_host = Counter(connection._host for connection in connections)
            oldest_of_the_busiest = min(
                connections, key=lambda connection: (-per_host[connection._host], connection._opened_at)
            )
            connections.discard(oldest_of_the_busiest)
            oldest_of_the_busiest.transport.abort()

    def data_received(self, data: bytes) -> None:
        if not self._receiving:
            self._receiving = True
            self._cut_off_in(MAX_REQUEST_SECONDS)
        super().data_received(data)

    def on_response_complete(self) -> None:
        # A body that was refused may still be arriving, and keeps its deadline.
        if self.conn.their_state is not h11.SEND_BODY:
            self._receiving = False
            self._cut_off_in(web.KEEP_ALIVE)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        super().connection_lost(exc)

    @property
    def _host(self) -> str:
        return self.client[0] if self.client else ""

    def _cut_off_in(self, seconds: float) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = self.loop.call_later(seconds, self.transport.abort)


async def serve(app: FastAPI, host: str, port: int, stop: asyncio.Event, ssl_context: ssl.SSLContext) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, _MAX_DESCRIPTORS), hard))
    # h11 is the one of uvicorn's parsers that can limit headers.
    limits = {"http": BoundedConnection, "h11_max_incomplete_event_size": MAX_HEADER_BYTES}
    await web.serve(app, host, port, stop, ssl_context, **limits)
