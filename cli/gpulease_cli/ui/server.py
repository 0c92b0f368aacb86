"""Serves the page on loopback, from the same caches that `top` keeps."""

import asyncio
import socket
import threading
import time
import webbrowser
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.staticfiles import StaticFiles
from msgspec.structs import replace

from gpulease.kube.errors import ApiError
from gpulease.service import running, stop_signal
from gpulease.web import json_response, serve
from gpulease_cli.lookup import Subject, pod_of
from gpulease_cli.reading import Contact, changes
from gpulease_cli.session import Failure, Session, explained
from gpulease_cli.terminal import plain
from gpulease_cli.top.picture import Drawn
from gpulease_cli.ui.access import HEADERS, Access, names_this_machine
from gpulease_cli.ui.pages import Pages, Query, Tab
from gpulease_cli.view import View, widest_view
from gpulease_cli.why.line import Line
from gpulease_cli.why.show import explain_fully, line_of

_LOOPBACK = "127.0.0.1"
# The same for everybody, so that a link works for a colleague who runs `ui` too.
_USUAL_PORT = 9410
_FRESH, _STALE, _LINE_KEPT = 1.0, 30.0, 60.0  # seconds


class Live:
    """The newest snapshot. One is made only when a browser asks, and at most once a second."""

    def __init__(self, session: Session, view: View, changed: asyncio.Event, min_age: int) -> None:
        self.session, self.view, self.contact = session, view, Contact(session, view.namespace, view.caches)
        self._changed, self._min_age, self._drawn = changed, min_age, Drawn()
        self._snapshot: tuple[float, Pages] | None = None
        self._line: tuple[float, Line] | None = None
        self._reading_line = asyncio.Lock()

    def snapshot(self) -> Pages:
        kept_for = _FRESH if self._changed.is_set() else _STALE
        if self._snapshot is None or time.monotonic() - self._snapshot[0] > kept_for:
            self._changed.clear()
            made = Pages(self.session, self.view, self._drawn, self._min_age)
            self._snapshot = time.monotonic(), made
        return self._snapshot[1]

    async def line(self) -> Line:
        """What the view does not watch takes long lists, and so is kept for a while."""
        async with self._reading_line:
            if self._line is None or not self._line[1].queue or time.monotonic() - self._line[0] > _LINE_KEPT:
                self._line = time.monotonic(), await line_of(self.session, self.view)
            line = self._line[1]
        return replace(line, queue=self.view.queue()) if line.only_in == self.view.namespace else line


def make_app(live: Live, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.middleware("http")
    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        path = request.scope["path"]
        if not names_this_machine(request.headers):
            response = Response("Open the link that `gpulease ui` printed.", 421)
        elif path.startswith("/api/") and not access.admits(request.headers):
            response = Response(status_code=401)
        else:
            response = await answer(request)
        response.headers.update(HEADERS)
        return response

    @app.post("/key")
    async def key(request: Request) -> Response:
        if (found := access.redeem(request.headers)) is None:
            raise HTTPException(401, "that link has been used")
        return json_response({"key": found})

    @app.get("/api/why/{namespace}/{kind}/{name}")
    async def why(namespace: str, kind: str, name: str) -> Response:
        view, wanted = live.view, (kind, namespace, name)
        holders = (item.holder for cache in (view.unbound_pods, view.leases) if cache for item in cache.values())
        holder = next((holder for holder in holders if (holder.kind, holder.namespace, holder.name) == wanted), None)
        lease = next((lease for lease in view.leases.values() if lease.holder == holder), None)
        try:
            if holder is None or not any(subject := Subject(await pod_of(live.session, holder), lease)):
                raise HTTPException(404, "It is gone.")
            answer = await explain_fully(live.session, subject, view, await live.line())
        except ApiError as error:
            raise HTTPException(503, explained(error)) from error
        return json_response(plain(answer) | {"noun": answer.noun})

    @app.get("/api/{tab}")
    async def page(tab: Tab, query: Annotated[Query, Depends()]) -> Response:
        set_aside = sum(len(cache.set_aside.by_key) for cache in live.view.caches if cache)
        state = {"now": time.time(), "outage": live.contact.outage, "setAside": set_aside}
        return json_response(live.snapshot().page(tab, query) | state)

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


async def serve_page(session: Session, port: int | None, min_age: int, *, browse: bool, everywhere: bool) -> None:
    with _listen(port) as listener:
        view, terminal = await widest_view(session, everywhere=everywhere), session.terminal

        def link() -> str:
            return f"http://{_LOOPBACK}:{listener.getsockname()[1]}/#ticket={access.ticket}"

        access = Access(lambda: terminal.say(f"For another browser: {link()}"))
        terminal.say(f"Open {link()}")
        terminal.say("The link works once. Ctrl-C ends the page.")
        if browse:  # a browser that runs in the terminal would not return
            threading.Thread(target=webbrowser.open, args=[link()], daemon=True).start()
        async with changes(*view.caches) as changed:
            live = Live(session, view, changed, min_age)
            async with running(live.contact.run()):
                await serve(make_app(live, access), _LOOPBACK, listener, stop_signal())


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK, _USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        raise Failure(f"cannot listen on port {port}: {error.strerror}; choose another with --port") from error
