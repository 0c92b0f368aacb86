"""Blocking calls with a deadline. A thread stuck in the driver cannot be stopped, only left behind."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Hung(Exception):
    """A call has not returned within its deadline."""


class Worker:
    """Runs one call at a time. While an abandoned call is still stuck, new ones fail at once, so no threads pile up."""

    def __init__(self, name: str, timeout: float) -> None:
        self._name = name
        self._timeout = timeout
        self._turn = asyncio.Lock()
        self._last: Future[Any] | None = None

    @property
    def busy(self) -> bool:
        return self._last is not None and not self._last.done()

    async def call(self, function: Callable[[], T]) -> T:
        hung = Hung(f"no answer within {self._timeout:g} s")
        async with self._turn:
            if self.busy:
                raise hung
            result: Future[T] = Future()
            self._last = result
            # A daemon thread, since the process could never exit with an executor's thread stuck.
            threading.Thread(target=_run, args=(function, result), name=self._name, daemon=True).start()
            try:
                return await asyncio.wait_for(asyncio.wrap_future(result), self._timeout)
            except TimeoutError:
                raise hung from None


def _run(function: Callable[[], T], result: Future[T]) -> None:
    if not result.set_running_or_notify_cancel():
        return
    try:
        result.set_result(function())
    except Exception as error:
        result.set_exception(error)
