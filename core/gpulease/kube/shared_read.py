"""One live read for many callers. Each gets a read that began after it asked, so it is as live as its own would be."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class SharedRead(Generic[T]):
    """Call it to get the result of the next read."""

    def __init__(self, read: Callable[[], Awaitable[T]], gap: float) -> None:
        """Reads are `gap` seconds apart at least, which gives callers time to gather."""
        self._read, self._gap = read, gap
        self._waiting: list[asyncio.Future[T]] = []
        self._reader: asyncio.Task[None] | None = None

    async def __call__(self) -> T:
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.append(result)
        if self._reader is None or self._reader.done():
            self._reader = asyncio.create_task(self._serve())
        return await result

    async def _serve(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            try:
                value = await self._read()
            except Exception as error:
                for result in batch:
                    if not result.done():
                        result.set_exception(error)
            else:
                for result in batch:
                    if not result.done():
                        result.set_result(value)
            await asyncio.sleep(self._gap)
