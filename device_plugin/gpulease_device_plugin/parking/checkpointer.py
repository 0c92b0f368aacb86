"""The `Checkpointer` of a real node: the cap's files, the driver and the node's RAM."""

import asyncio
import contextlib
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from gpulease.wakeup import Wakeup
from gpulease_device_plugin.capping import cap_files
from gpulease_device_plugin.capping.cap_files import Flag
from gpulease_device_plugin.capping.folders import probing
from gpulease_device_plugin.machine import DriverRefused, Mode, ProbeFailed, ProcessState, Step, UnnamedProcess
from gpulease_device_plugin.parking import ram
from gpulease_device_plugin.parking.helpers import Helpers

# The library rings when a call begins to wait. We look this often too, in case it had no descriptor left to ring with.
_LOOK_INTERVAL = 60.0
# The library of release 5ffce4e never rings. Nor can a pod that rings without end make us look more often than this.
_QUICKEST_LOOKS = 0.02
# A process that is ending stays in the count for as long as the driver takes to let go of its memory.
_ENDING_TIME = 5.0
_CANNOT_BE_COPIED = {
    Flag.HAS_MANAGED_MEMORY: "it uses managed memory, which the driver cannot park",
    Flag.SHARES_MEMORY: "it shares GPU memory between processes or cards, which the driver may fail to restore",
    Flag.HAS_DRIVER_HOST_MEMORY: (
        "it has write-combined pinned memory, or host memory from cuMemCreate, which parking takes from its CPU code"
    ),
    Flag.HAS_UNFINISHED_ALLOCATION: (
        "its memory pool has kept a part of an allocation that failed, which the driver cannot park until it is used "
        "or released, as by torch.cuda.empty_cache()"
    ),
    Flag.CALLS_ARE_UNSEEN: (
        "it holds GPU memory through graphics, video, OpenCL or an unknown libcuda, whose calls could not wake it"
    ),
}
_FIRST_LIBRARY = "it was started with an earlier version of the cap, which cannot park safely; create the pod again"


class CudaCheckpointer:
    """`cap_folders` finds a grant's cap files, and `cgroups` is the host's /sys/fs/cgroup."""

    def __init__(self, cap_folders: Callable[[str], list[Path]], helpers: Helpers, proc: Path, cgroups: Path) -> None:
        self._cap_folders, self._helpers, self._proc, self._cgroups = cap_folders, helpers, proc, cgroups
        self._reached: deque[tuple[str, int]] = deque(maxlen=4096)  # the grants and pids that the driver answers for

    def mode(self, grant_id: str) -> Mode | None:
        """That of the last folder, so that a change which a crash has cut short does not look done."""
        with probing():
            return cap_files.mode_of(folders[-1]) if (folders := self._cap_folders(grant_id)) else None

    def set_mode(self, grant_id: str, mode: Mode) -> None:
        with probing():
            for folder in self._cap_folders(grant_id):
                cap_files.set_mode(folder, mode)

    def processes(self, grant_id: str) -> Mapping[int, int]:
        with probing():
            found = list(map(cap_files.mib_by_pid, self._cap_folders(grant_id)))
        if None in found:
            raise ProbeFailed("its count has locks that are not the cap's")
        return {pid: mib for reply in found for pid, mib in (reply or {}).items()}

    async def wait_for_call(self, grant_id: str) -> None:
        """The pipes only say when to look. The sign itself is a lock, which stays for as long as the call waits."""
        rung, loop = Wakeup(), asyncio.get_running_loop()
        with probing(), contextlib.ExitStack() as stack:
            folders = self._cap_folders(grant_id)
            paths = (folder / cap_files.WAKES for folder in folders if not cap_files.has_first_library(folder))
            pipes = [stack.enter_context(cap_files.open_pipe(path)) for path in paths]
            interval = _LOOK_INTERVAL if len(pipes) == len(folders) else 0
            while not any(cap_files.is_up(folder, Flag.A_CALL_WAITS) for folder in folders):
                await asyncio.sleep(_QUICKEST_LOOKS)
                with contextlib.ExitStack() as listening:
                    for pipe in pipes:
                        loop.add_reader(pipe.fileno(), rung.set)
                        listening.callback(loop.remove_reader, pipe.fileno())
                    await rung.wait(interval)
                for pipe in pipes:
                    cap_files.drain(pipe)

    async def obstacle(self, grant_id: str, promised_mib: int) -> str:
        await self._helpers.check()
        while True:
            processes = await self._named_processes(grant_id)
            if obstacle := self._obstacle_in_files(grant_id, has_processes=bool(processes)):
                return obstacle
            try:
                await self._reach(grant_id, [pid for pid, mib in processes.items() if mib])
                return await asyncio.to_thread(ram.shortage, processes, promised_mib, self._proc, self._cgroups)
            except (OSError, DriverRefused) as error:
                if not processes.keys() <= (await self._named_processes(grant_id)).keys():
                    continue  # it was one that has just ended
                if isinstance(error, DriverRefused):
                    return f"the device plugin cannot reach one of its processes, since {error}"
                raise ProbeFailed(f"the device plugin cannot tell how much RAM is left: {error}") from error

    async def state(self, pid: int) -> ProcessState:
        state = await self._helpers.call("GetState", pid)
        if state > max(ProcessState):
            raise ProbeFailed("the driver is still copying a process's memory")
        return ProcessState(state)

    async def step(self, step: Step, pid: int) -> None:
        await self._helpers.call(step, pid)

    def kill(self, pid: int) -> None:
        with probing(), contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    async def _named_processes(self, grant_id: str) -> Mapping[int, int]:
        for _ in range(round(_ENDING_TIME / _QUICKEST_LOOKS)):
            with contextlib.suppress(UnnamedProcess):
                return self.processes(grant_id)
            await asyncio.sleep(_QUICKEST_LOOKS)
        return self.processes(grant_id)

    def _obstacle_in_files(self, grant_id: str, *, has_processes: bool) -> str:
        with probing():
            folders = self._cap_folders(grant_id)
            if has_processes and any(map(cap_files.has_first_library, folders)):
                return _FIRST_LIBRARY
            raised = (why for flag, why in _CANNOT_BE_COPIED.items() for at in folders if cap_files.is_up(at, flag))
            return next(raised, "")

    async def _reach(self, grant_id: str, pids: Iterable[int]) -> None:
        """A security module may keep us from a process, and that should be known before its room is needed."""
        for pid in pids:
            if (grant_id, pid) not in self._reached:
                await self.state(pid)
                self._reached.append((grant_id, pid))
