"""How a background loop sleeps: until somebody rings, or until its next deadline."""

import asyncio
import contextlib


class Alarm:
    def __init__(self) -> None:
        self._rung = asyncio.Event()

    def ring(self, *_: object) -> None:
        """Takes any arguments, so that it can serve as a cache's listener."""
        self._rung.set()

    async def wait(self, timeout: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(max(timeout, 0)):
                await self._rung.wait()
        self._rung.clear()
