"""The `Checkpointer` of a real node: the cap's files, the driver and the node's RAM."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from gpulease.settings import Settings
from gpulease_device_plugin import cap_files
from gpulease_device_plugin.cap_files import Flag
from gpulease_device_plugin.machine import Mode, ProbeFailed, ProcessState, Step
from gpulease_device_plugin.parking import ram
from gpulease_device_plugin.parking.helpers import Helpers

# A checkpoint was seen to allocate 4 MiB. This comes out of the card's margin.
_MOST_SLACK_MIB = 32
_LISTEN_INTERVAL = 0.02
_CANNOT_BE_COPIED = {
    Flag.HAS_MANAGED_MEMORY: "it uses managed memory, which the driver cannot park",
    Flag.SHARES_MEMORY: "it shares GPU memory between processes or cards, which the driver may fail to restore",
}


class CudaCheckpointer:
    """`cap_folders` finds a grant's cap files, and `cgroups` is the host's /sys/fs/cgroup."""

    def __init__(
        self, cap_folders: Callable[[str], list[Path]], helpers: Helpers, proc: Path, cgroups: Path, settings: Settings
    ) -> None:
        self._cap_folders, self._helpers, self._proc, self._cgroups = cap_folders, helpers, proc, cgroups
        self._slack_mib = min(settings.margin_mib, _MOST_SLACK_MIB)

    def mode(self, grant_id: str) -> Mode | None:
        """That of the last folder, so that a change which a crash has cut short does not look done."""
        with _reading():
            return cap_files.mode_of(folders[-1]) if (folders := self._cap_folders(grant_id)) else None

    def set_mode(self, grant_id: str, mode: Mode) -> None:
        with _reading():
            for folder in self._cap_folders(grant_id):
                cap_files.set_mode(folder, mode, self._slack_mib)

    def processes(self, grant_id: str) -> Mapping[int, int]:
        with _reading():
            found = list(map(cap_files.mib_by_pid, self._cap_folders(grant_id)))
        if None in found:
            raise ProbeFailed("its count has locks that are not the cap's")
        return {pid: mib for each in found for pid, mib in (each or {}).items()}

    async def wait_for_call(self, grant_id: str) -> None:
        """Nothing signals a change of a lock."""
        while not self._is_up(grant_id, Flag.A_CALL_WAITS):
            await asyncio.sleep(_LISTEN_INTERVAL)

    async def obstacle(self, grant_id: str, promised_mib: int) -> str:
        await self._helpers.check()
        if found := next((why for flag, why in _CANNOT_BE_COPIED.items() if self._is_up(grant_id, flag)), ""):
            return found
        while True:
            processes = self.processes(grant_id)
            try:
                return await asyncio.to_thread(ram.shortage, processes, promised_mib, self._proc, self._cgroups)
            except OSError as error:
                if processes.keys() <= self.processes(grant_id).keys():  # else it was one that has just ended
                    raise ProbeFailed(f"the device plugin cannot tell how much RAM is left: {error}") from error

    async def state(self, pid: int) -> ProcessState:
        return ProcessState(await self._helpers.call("GetState", pid))

    async def step(self, step: Step, pid: int) -> None:
        await self._helpers.call(step, pid)

    def kill(self, pid: int) -> None:
        with _reading(), contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    def _is_up(self, grant_id: str, flag: Flag) -> bool:
        with _reading():
            return any(cap_files.is_up(folder, flag) for folder in self._cap_folders(grant_id))


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise ProbeFailed(str(error)) from error
