"""The extender over HTTP."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import prometheus_client
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse

from gpulease import metrics
from gpulease.kube.decoding import decode
from gpulease.model.names import Json
from gpulease.web import json_response, read_json
from gpulease_extender.extender import Extender
from gpulease_extender.wire import Malformed

# The largest pod that etcd takes, and 5,000 node names of the greatest length.
MAX_BODY = 4 << 20
_MAX_BIND_BODY = 16 << 10
# kube-scheduler filters faster than the API server binds. Unchecked, binds would queue up until they time out.
_MOST_BINDS = 200
_LONGEST_PAUSE = 10.0


class _Backpressure:
    """Makes filter wait while too many binds are in flight."""

    def __init__(self) -> None:
        self._binds = 0
        self._has_room = asyncio.Event()

    def count(self, change: int) -> None:
        self._binds += change
        (self._has_room.set if self._binds < _MOST_BINDS else self._has_room.clear)()

    async def wait(self) -> None:
        if self._binds >= _MOST_BINDS:
            await asyncio.wait([waiting := asyncio.create_task(self._has_room.wait())], timeout=_LONGEST_PAUSE)
            waiting.cancel()


def create_app(extender: Extender) -> FastAPI:
    app = FastAPI(openapi_url=None)
    backpressure = _Backpressure()

    async def filter_nodes(args: Json) -> Json:
        await backpressure.wait()
        return extender.filter(args)

    async def prioritize(args: Json) -> list[Json]:
        return extender.prioritize(args)

    async def bind(args: Json) -> Json:
        backpressure.count(1)
        try:
            return await extender.bind(args)
        finally:
            backpressure.count(-1)

    async def preempt(args: Json) -> Json:
        return extender.preempt(args)

    _add_verb(app, "filter", filter_nodes, MAX_BODY)
    _add_verb(app, "bind", bind, _MAX_BIND_BODY)
    _add_verb(app, "prioritize", prioritize, MAX_BODY)
    _add_verb(app, "preempt", preempt, MAX_BODY)

    @app.get("/healthz")
    async def healthz() -> Response:
        return PlainTextResponse("ok")

    @app.get("/readyz")
    async def readyz() -> Response:
        return PlainTextResponse("ok") if extender.is_serving else PlainTextResponse("not ready", 503)

    @app.get("/metrics")
    async def export() -> Response:
        return PlainTextResponse(prometheus_client.generate_latest())

    return app


def _add_verb(app: FastAPI, verb: str, answer: Callable[[Json], Awaitable[Any]], limit: int) -> None:
    seconds = metrics.VERB_SECONDS.labels(verb)

    async def endpoint(request: Request) -> Response:
        started = time.perf_counter()
        try:
            return json_response(await answer(await read_json(request, limit, loads=decode)))
        except Malformed as error:
            raise HTTPException(400, str(error)) from None
        finally:
            seconds.observe(time.perf_counter() - started)

    # A plain route: there are no parameters to resolve, and kube-scheduler's one loop waits for every filter call.
    app.add_route(f"/{verb}", endpoint, methods=["POST"])
