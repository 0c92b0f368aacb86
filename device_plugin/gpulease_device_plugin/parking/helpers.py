"""Keeps helper processes running, one for each call that is under way, and gets rid of those that hang."""

import asyncio
import contextlib
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Callable

from gpulease_device_plugin.machine import DriverRefused, ProbeFailed
from gpulease_device_plugin.parking import helper

_START_TIMEOUT = 30.0
_EXIT_TIMEOUT = 2.0
# So many of a pod's processes are copied side by side, and so many helpers are kept for that.
COPIES_AT_ONCE = 4
_MEANINGS = {2: "out of memory", 304: "an operating system call failed", 801: "not supported for this process"}


class Helpers:
    """Starting CUDA takes long, so a helper that has answered is used again."""

    def __init__(self, libcuda: Callable[[], str]) -> None:
        self._libcuda = libcuda
        self._idle: list[Process] = []
        self._started: list[Process] = []
        self._has_worked = False

    async def check(self) -> None:
        """Raises ProbeFailed with why no helper can work."""
        if not self._has_worked:
            async with self._one():
                pass

    async def call(self, name: str, pid: int) -> int:
        """Returns the state that GetState gives."""
        async with self._one() as process:
            assert process.stdin is not None
            process.stdin.write(f"{name} {pid}\n".encode())
            code, state = map(int, (await _line(process)).split())
        if code:
            meaning = f" ({_MEANINGS[code]})" if code in _MEANINGS else ""
            raise DriverRefused(f"the driver answered {name} with error {code}{meaning}")
        return state

    async def aclose(self) -> None:
        for process in self._started:
            with contextlib.suppress(TimeoutError):  # one that is stuck in the driver outlasts SIGKILL
                await asyncio.wait_for(_end(process).wait(), _EXIT_TIMEOUT)

    @contextlib.asynccontextmanager
    async def _one(self) -> AsyncIterator[Process]:
        self._idle = [helper for helper in self._idle if helper.returncode is None]
        process = self._idle.pop() if self._idle else await self._start()
        try:
            yield process
        except BaseException:
            _end(process)
            raise
        if len(self._idle) < COPIES_AT_ONCE:
            self._idle.append(process)
        else:
            _end(process)

    async def _start(self) -> Process:
        self._has_worked = False
        command = sys.executable, "-I", "-S", helper.__file__, self._libcuda()
        try:
            process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
        except OSError as error:
            raise ProbeFailed(f"the device plugin cannot start its helper: {error}") from error
        self._started = [process, *(helper for helper in self._started if helper.returncode is None)]
        try:
            async with asyncio.timeout(_START_TIMEOUT):
                if complaint := await _line(process):
                    raise ProbeFailed(complaint)
            self._has_worked = True
            return process
        except TimeoutError:
            _end(process)
            raise ProbeFailed("CUDA hangs as it starts in the device plugin") from None
        except BaseException:
            _end(process)
            raise


async def _line(process: Process) -> str:
    assert process.stdout is not None
    if not (line := await process.stdout.readline()):
        raise ProbeFailed("the helper that calls the driver has died")
    return line.decode().strip()


def _end(process: Process) -> Process:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    return process
