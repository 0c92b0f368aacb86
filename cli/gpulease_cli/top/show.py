"""`top`, once or until Ctrl-C."""

import asyncio
import time
from collections.abc import Callable, Collection

from rich.live import Live
from rich.text import Text

from gpulease_cli.lookup import checked_name, did_you_mean
from gpulease_cli.reading import Contact, changes, warn_of_set_aside
from gpulease_cli.session import Failure, Session
from gpulease_cli.terminal import line
from gpulease_cli.top.order import in_order
from gpulease_cli.top.picture import Drawn, Picture, picture_of
from gpulease_cli.top.screen import Screen
from gpulease_cli.view import View, widest_view

_FRAME_SECONDS = 0.5


async def show(session: Session, nodes: Collection[str], order: str, *, watch: bool, everywhere: bool) -> None:
    view = await widest_view(session, everywhere=everywhere)
    warn_of_set_aside(session, *view.caches)
    for node in map(checked_name, nodes):
        if view.ledgers and node not in view.ledgers.items:
            advice = did_you_mean(node, list(view.ledgers.items)) or "see `kubectl get gpuledgers`"
            raise Failure(f"there is no GPU node {node}; {advice}")
    terminal, drawn = session.terminal, Drawn()

    def draw() -> Picture:
        return in_order(picture_of(view, nodes, drawn), order)

    if not watch:
        _print(session, draw())
    elif terminal.console.is_terminal and not terminal.output:
        await _redraw(session, view, draw)
    else:
        await _stream(session, view, draw)


def _lines(session: Session, picture: Picture, height: int | None = None) -> list[Text]:
    return Screen(time.time(), ascii_only=session.terminal.console.options.ascii_only).lines(picture, height)


def _print(session: Session, picture: Picture) -> None:
    session.terminal.result(picture, () if session.terminal.output else _lines(session, picture))


async def _stream(session: Session, view: View, draw: Callable[[], Picture]) -> None:
    """Writes one more picture after each change, for a pipe."""
    shown = None
    async with changes(*view.caches) as changed:
        while True:
            changed.clear()
            if (picture := draw()) != shown:
                if shown and session.terminal.output != "json":
                    print("---" if session.terminal.output else "", flush=True)
                _print(session, shown := picture)
            await asyncio.sleep(_FRAME_SECONDS)
            await changed.wait()


async def _redraw(session: Session, view: View, draw: Callable[[], Picture]) -> None:
    console, contact = session.terminal.console, Contact(session, view.namespace, view.caches)
    async with changes(*view.caches) as changed, asyncio.TaskGroup() as group:
        group.create_task(contact.run())
        picture = draw()
        with Live(console=console, screen=True, auto_refresh=False) as live:
            while True:
                if changed.is_set():
                    changed.clear()
                    picture = draw()
                banner = [line((f"Out of date: {contact.outage}", "bold red"))] if contact.outage else []
                frame = banner + _lines(session, picture, console.height - len(banner))
                live.update(Text("\n", no_wrap=True, overflow="ellipsis").join(frame), refresh=True)
                await asyncio.sleep(_FRAME_SECONDS)
