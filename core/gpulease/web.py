"""Serving a FastAPI app on uvicorn, and reading its JSON bodies without trusting their size or shape."""

import asyncio
import contextlib
import re
import socket
import ssl
from collections.abc import Callable, Iterator
from typing import Any

import orjson
import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from starlette.requests import ClientDisconnect

from gpulease.kube.decoding import STRING
from gpulease.model.names import Json
from gpulease.service import running

# Go keeps an idle connection for 90 s, and does not repeat a POST that meets one closing.
KEEP_ALIVE = 120
# Each takes up to 200 bytes once it is parsed. A pod that fills etcd's 1.5 MiB with variables has about half as many.
MAX_VALUES = 500_000
_STRING = re.compile(STRING + b"?")


class BodyBudget:
    """The memory that all unfinished bodies share. The start of each is free, so large ones cannot crowd out small."""

    def __init__(self, free: int, shared: int) -> None:
        self._free, self._left = free, shared

    def take(self, before: int, after: int) -> None:
        """Accounts for a body that grows from one size to the other, or shrinks."""
        more = max(after - self._free, 0) - max(before - self._free, 0)
        if more > self._left:
            raise HTTPException(503, "too many large bodies are on their way; try again")
        self._left -= more


async def read_json(
    request: Request, limit: int, budget: BodyBudget | None = None, loads: Callable[[Any], Any] = orjson.loads
) -> Json:
    too_large = HTTPException(413, f"the body is larger than {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    content = bytearray()
    try:
        async for chunk in request.stream():
            if len(content) + len(chunk) > limit:
                raise too_large
            if budget:
                budget.take(len(content), len(content) + len(chunk))
            content += chunk
        if _has_too_many_values(content):
            raise HTTPException(413, f"the body has more than {MAX_VALUES} keys and values")
        body = loads(content)
    except ClientDisconnect:
        raise HTTPException(400, "the body ended early") from None
    except orjson.JSONDecodeError as error:
        raise HTTPException(400, f"the body is not JSON: {error}") from None
    finally:
        if budget:
            budget.take(len(content), 0)
    if not isinstance(body, dict):
        raise HTTPException(400, "the body must be a JSON object")
    return body


def _has_too_many_values(content: bytearray) -> bool:
    def count(text: bytes | bytearray) -> int:
        return sum(map(text.count, b"[{,:"))

    if len(content) <= MAX_VALUES or count(content) <= MAX_VALUES:
        return False
    outside_strings, strings = _STRING.subn(b"", content, MAX_VALUES)
    return strings == MAX_VALUES or count(outside_strings) > MAX_VALUES


def json_response(body: Any) -> Response:
    return Response(orjson.dumps(body), media_type="application/json")


class _Server(uvicorn.Server):
    """uvicorn without its own signal handlers."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the caller's `stop` event decides


async def serve(
    app: FastAPI,
    host: str,
    port: int | socket.socket,
    stop: asyncio.Event,
    ssl_context: ssl.SSLContext | None = None,
    **options: Any,
) -> None:
    """Serve until `stop` is set, then finish the calls in flight. `options` are uvicorn's."""
    config = uvicorn.Config(
        app,
        host=host,
        port=0 if isinstance(port, socket.socket) else port,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE,
        timeout_graceful_shutdown=25,
        **{"http": "httptools", **options},
    )
    config.load()
    config.ssl = ssl_context
    server = _Server(config)

    async def stop_when_asked() -> None:
        await stop.wait()
        server.should_exit = True

    async with running(stop_when_asked()):
        await server.serve([port] if isinstance(port, socket.socket) else None)
