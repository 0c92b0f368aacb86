"""Which pod each process belongs to, read from its cgroup path."""

import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gpulease_device_plugin.machine import ProbeFailed

# cgroupfs writes `pod<uid>`; systemd writes `kubepods-<qos>-pod<uid>.slice`, with underscores. Nothing before
# that can be relied on, since a private cgroup namespace replaces the ancestors with `..`.
_POD = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")

# The runtime starts a container's first process outside the pod, and then moves it in.
_MAY_JOIN_A_POD_FOR = 30.0


def pod_uid(cgroups: str) -> str | None:
    """The pod named in a /proc/<pid>/cgroup. Where a node itself runs in a pod, the innermost one counts."""
    for line in cgroups.splitlines():
        if found := _POD.findall(line):
            return str(found[-1]).replace("_", "-")
    return None


class _Process(NamedTuple):
    """What is remembered of one pid."""

    inode: int  # tells a reused pid from its former owner
    first_seen: float
    pod: str | None
    final: bool


class ProcessTable:
    """Remembers each process's pod. That keeps scans cheap, and cgroup v1 no longer tells once a process is exiting,
    which is just when it may be stuck in the driver with its memory.
    """

    def __init__(self, proc: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._proc = proc
        self._clock = clock
        self._known: dict[int, _Process] = {}

    def scan(self) -> dict[int, str | None]:
        """The pod UID of every process, or None for those of the host. Blocks."""
        now = self._clock()
        try:
            self._require_host_pids()
            with os.scandir(self._proc) as entries:
                inodes = {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}
            found = {pid: self._look_up(pid, inode, now) for pid, inode in inodes.items()}
        except OSError as error:
            raise ProbeFailed(f"cannot read the node's processes: {error}") from error
        self._known = {pid: process for pid, process in found.items() if process}
        return {pid: process.pod for pid, process in self._known.items()}

    def _look_up(self, pid: int, inode: int, now: float) -> _Process | None:
        known = self._known.get(pid)
        if known is None or known.inode != inode:
            known = _Process(inode, now, None, final=False)
        if known.final:
            return known
        try:
            pod = pod_uid(self._cgroups(pid))
        except (FileNotFoundError, ProcessLookupError):
            return None
        return known._replace(pod=pod, final=pod is not None or now - known.first_seen > _MAY_JOIN_A_POD_FOR)

    def _require_host_pids(self) -> None:
        """Seeing only our own container, we would take every pod for dead."""
        if self._cgroups(1) == self._cgroups("self"):
            raise ProbeFailed(f"{self._proc} shows only this container's processes; run the plugin with hostPID: true")

    def _cgroups(self, pid: int | str) -> str:
        return (self._proc / f"{pid}/cgroup").read_bytes().decode(errors="replace")
