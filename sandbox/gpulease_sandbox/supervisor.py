"""The process that starts a sandbox's parts, starts them again when they die, and keeps state.json current.

It knows nothing of Kubernetes: it runs what the files in the `parts` folder describe.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from gpulease_sandbox.folder import Folder, write_whole
from gpulease_sandbox.part import Part

_TICK = 0.1
_STEADY_AFTER = 10.0
_MAX_PAUSE = 2.0
_PR_SET_PDEATHSIG = 1


@dataclass
class _Child:
    part: Part
    process: subprocess.Popen[bytes] | None = None
    started: float = 0.0
    not_before: float = 0.0
    pause: float = 0.0
    exits: int = 0


class Supervisor:
    """Each `tick` brings the processes in line with the files."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._children: dict[str, _Child] = {}
        self._file_versions: dict[str, tuple[int, int]] = {}
        self._state = ""

    def tick(self) -> None:
        self._read_parts()
        for child in self._children.values():
            self._notice_exit(child)
            if child.process is None and child.part.wanted and time.monotonic() >= child.not_before:
                self._start(child)
        self._write_state()

    def kill_all(self) -> None:
        """The cluster's data is thrown away, so nothing is gained by a graceful stop."""
        running = [child.process for child in self._children.values() if child.process]
        for process in running:
            process.kill()
        for process in running:
            process.wait()

    def _read_parts(self) -> None:
        for path in self._folder.parts.glob("[!.]*.json"):
            stat = path.stat()
            if self._file_versions.get(path.stem) != (version := (stat.st_ino, stat.st_mtime_ns)):
                self._file_versions[path.stem] = version
                part = Part.load(self._folder.parts, path.stem)
                child = self._children.setdefault(part.name, _Child(part))
                child.part, child.not_before = part, 0.0

    def _notice_exit(self, child: _Child) -> None:
        if child.process is None or child.process.poll() is None:
            return
        print(f"{child.part.name} exited with status {child.process.returncode}", flush=True)
        now = time.monotonic()
        crashing = now - child.started < _STEADY_AFTER and child.process.returncode > 0
        child.pause = min(_MAX_PAUSE, 2 * child.pause + _TICK) if crashing else 0.0
        child.process, child.not_before = None, now + child.pause
        child.exits += 1

    def _start(self, child: _Child) -> None:
        # Everything here talks over loopback, where a proxy meant for the internet would only be in the way.
        env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        env["TMPDIR"] = str(self._folder.private)  # a killed part cannot remove its temporary files
        for name in child.part.sockets:
            (self._folder.private / name).unlink(missing_ok=True)
        with self._folder.log(child.part.name).open("ab") as log:
            child.process = subprocess.Popen(
                child.part.argv,
                cwd=self._folder.private,
                env=env | child.part.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=_die_with_parent,
            )
        child.started = time.monotonic()

    def _write_state(self) -> None:
        # By length first, so that extender-2 comes before extender-10.
        children = sorted(self._children.items(), key=lambda item: (len(item[0]), item[0]))
        state = {
            "extenders": [child.part.url for name, child in children if name.startswith("extender-")],
            "pids": {name: child.process.pid for name, child in children if child.process},
            "ready": {name: child.part.ready for name, child in children if child.part.ready},
            "exits": {name: child.exits for name, child in children if child.exits},
            "stopped": [name for name, child in children if not child.part.wanted],
            "supervisor": os.getpid(),
        }
        if (text := json.dumps(state, indent=2)) != self._state:
            write_whole(self._folder.state, text)
            self._state = text


def _die_with_parent() -> None:
    """Even `kill -9` of the supervisor leaves no part behind."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def spawn(folder: Folder, lock: int, *, tethered: bool) -> subprocess.Popen[bytes]:
    """Start a supervisor that inherits the lock. A tethered one ends with the calling process, however that ends."""
    owner = os.getpid() if tethered else 0
    with folder.log("supervisor").open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "gpulease_sandbox.supervisor", str(folder.root), str(owner)],
            cwd=folder.private,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock],
            start_new_session=True,
        )
    os.write(lock, str(process.pid).encode())
    return process


def _supervise(folder: Folder, owner: int) -> None:
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    supervisor = Supervisor(folder)
    try:
        # A folder that was deleted leaves no way to run `down`, so that stops the sandbox too.
        while not stop.is_set() and folder.parts.exists() and owner in (0, os.getppid()):
            supervisor.tick()
            time.sleep(_TICK)
    finally:
        supervisor.kill_all()


if __name__ == "__main__":
    _supervise(Folder(Path(sys.argv[1])), int(sys.argv[2]))
