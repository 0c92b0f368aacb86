"""Serving a FastAPI app on uvicorn, and reading its JSON bodies without trusting their size."""

import asyncio
import contextlib
import ssl
from collections.abc import Iterator
from typing import Any

import orjson
import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from starlette.requests import ClientDisconnect

from gpulease.model.names import Json
from gpulease.service import running

# Go keeps an idle connection for 90 s, and does not repeat a POST that meets one closing.
_KEEP_ALIVE = 120


async def read_json(request: Request, limit: int) -> Json:
    too_large = HTTPException(413, f"the body is larger than {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
            if len(content) > limit:
                raise too_large
        body = orjson.loads(content)
    except ClientDisconnect:
        raise HTTPException(400, "the body ended early") from None
    except orjson.JSONDecodeError as error:
        raise HTTPException(400, f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise HTTPException(400, "the body must be a JSON object")
    return body


def json_response(body: Any) -> Response:
    return Response(orjson.dumps(body), media_type="application/json")


class _Server(uvicorn.Server):
    """uvicorn without its own signal handlers."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the caller's `stop` event decides


async def serve(
    app: FastAPI, host: str, port: int, stop: asyncio.Event, ssl_context: ssl.SSLContext | None = None
) -> None:
    """Serve until `stop` is set, then finish the calls in flight."""
    config = uvicorn.Config(
        app,
        host=host,
        port=port,
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE,
        timeout_graceful_shutdown=25,
    )
    config.load()
    config.ssl = ssl_context
    server = _Server(config)

    async def stop_when_asked() -> None:
        await stop.wait()
        server.should_exit = True

    async with running(stop_when_asked()):
        await server.serve()
