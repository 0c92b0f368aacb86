"""`top`, once or until Ctrl-C."""

import asyncio
import time
from collections.abc import Collection

from rich.live import Live
from rich.text import Text

from gpulease.kube.errors import ApiError
from gpulease_cli.lookup import checked_name, did_you_mean
from gpulease_cli.reading import changes, if_allowed, warn_of_set_aside
from gpulease_cli.session import Failure, Session, explained
from gpulease_cli.terminal import line
from gpulease_cli.top.picture import Picture, picture_of
from gpulease_cli.top.screen import Screen
from gpulease_cli.view import View

_FRAME_SECONDS = 0.5
_PING_SECONDS = 5


async def show(session: Session, nodes: Collection[str], *, watch: bool, everywhere: bool) -> None:
    view = await _widest_view(session, everywhere=everywhere)
    warn_of_set_aside(session, *view.caches)
    for node in map(checked_name, nodes):
        if view.ledgers and node not in view.ledgers.items:
            advice = did_you_mean(node, list(view.ledgers.items)) or "see `kubectl get gpuledgers`"
            raise Failure(f"there is no GPU node {node}; {advice}")
    terminal = session.terminal
    if not watch:
        _print(session, picture_of(view, nodes))
    elif terminal.console.is_terminal and not terminal.output:
        await _redraw(session, view, nodes)
    else:
        await _stream(session, view, nodes)


async def _widest_view(session: Session, *, everywhere: bool) -> View:
    if everywhere:
        return await View.load(session.api, None)
    view = None if session.namespace_given else await if_allowed(View.load(session.api, None))
    return view or await View.load(session.api, session.namespace)


def _lines(session: Session, picture: Picture, height: int | None = None) -> list[Text]:
    return Screen(time.time(), ascii_only=session.terminal.console.options.ascii_only).lines(picture, height)


def _print(session: Session, picture: Picture) -> None:
    session.terminal.result(picture, () if session.terminal.output else _lines(session, picture))


async def _stream(session: Session, view: View, nodes: Collection[str]) -> None:
    """For a pipe: one more picture after each change."""
    shown = None
    async with changes(*view.caches) as changed:
        while True:
            changed.clear()
            if (picture := picture_of(view, nodes)) != shown:
                if shown and session.terminal.output != "json":
                    print("---" if session.terminal.output else "", flush=True)
                _print(session, shown := picture)
            await asyncio.sleep(_FRAME_SECONDS)
            await changed.wait()


async def _redraw(session: Session, view: View, nodes: Collection[str]) -> None:
    console, outage = session.terminal.console, ""

    async def notice_outages() -> None:
        """A broken watch looks like a quiet cluster."""
        nonlocal outage
        while True:
            await asyncio.sleep(_PING_SECONDS)
            try:
                await session.api.call("GET", "/version")
                outage = ""
            except ApiError as error:
                outage = explained(error)

    async with changes(*view.caches) as changed, asyncio.TaskGroup() as group:
        group.create_task(notice_outages())
        picture = picture_of(view, nodes)
        with Live(console=console, screen=True, auto_refresh=False) as live:
            while True:
                if changed.is_set():
                    changed.clear()
                    picture = picture_of(view, nodes)
                banner = [line((f"Out of date: {outage}", "bold red"))] if outage else []
                frame = banner + _lines(session, picture, console.height - len(banner))
                live.update(Text("\n", no_wrap=True, overflow="ellipsis").join(frame), refresh=True)
                await asyncio.sleep(_FRAME_SECONDS)
