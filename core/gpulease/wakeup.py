"""How a background loop sleeps: until it is woken, or until its next deadline."""

import asyncio
import contextlib


class Wakeup:
    """An event that `wait` clears again, so that many changes in a row cause one pass of the loop."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def set(self, *_: object) -> None:
        """Takes any arguments, so that it can serve as a cache's listener."""
        self._event.set()

    async def wait(self, timeout: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(max(timeout, 0)):
                await self._event.wait()
        self._event.clear()
