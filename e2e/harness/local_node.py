"""A one-node cluster with a real kubelet and containerd, in namespaces of its own. Needs root, but no Docker."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import click
import psutil

from tools.build_image import ROOT

_CGROUPS = Path("/sys/fs/cgroup")
_NEEDED = ("buildah", "busybox", "cc", "conntrack", "ip", "iptables", "mmdebstrap", "patchelf", "runc")


def check_host() -> None:
    if os.geteuid() != 0:
        raise click.ClickException("these tests need either Docker and kind, or root to run a kubelet on this machine")
    if missing := [name for name in (*_NEEDED, "/usr/lib/cni/bridge") if not shutil.which(name)]:
        raise click.ClickException(f"cannot find {', '.join(missing)}; run tools/install-debian-packages.sh")


@contextlib.contextmanager
def local_node(folder: Path, version: str) -> Iterator[int]:
    """Run a node from the archives in `folder`/images, and yield the id of its first process."""
    cgroup = folder.name
    # If this process is killed, setpriv ends unshare, and unshare ends the node.
    isolate = ["setpriv", "--pdeathsig=KILL", "unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
    command = [*isolate, sys.executable, "-m", "e2e.harness.node_init", folder, cgroup, version]
    with _cgroup(cgroup), (folder / "init.log").open("w") as log:
        unshare = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
        try:
            _await_start(unshare, folder)
            yield psutil.Process(unshare.pid).children()[0].pid
        finally:
            _stop(unshare)


def _await_start(unshare: subprocess.Popen, folder: Path) -> None:
    deadline = time.monotonic() + 600
    while not (folder / "started").exists():
        if unshare.poll() is not None or time.monotonic() > deadline:
            tails = [f"{log.name}:\n{log.read_text(errors='replace')[-1500:]}" for log in sorted(folder.glob("*.log"))]
            raise click.ClickException("\n".join(["the node did not start", *tails]))
        time.sleep(0.5)


def _stop(unshare: subprocess.Popen) -> None:
    """The first process is the last of its namespace to go, so nothing is left once unshare has reaped it."""
    if unshare.poll() is None:
        for first in psutil.Process(unshare.pid).children():
            first.send_signal(signal.SIGKILL)
    unshare.wait()


@contextlib.contextmanager
def _cgroup(name: str) -> Iterator[None]:
    unified = (_CGROUPS / "cgroup.controllers").exists()
    hierarchies = [_CGROUPS] if unified else [each for each in _CGROUPS.iterdir() if not each.is_symlink()]
    try:
        for hierarchy in hierarchies:
            (hierarchy / name).mkdir()
            if hierarchy.name == "cpuset":
                for setting in ("cpuset.cpus", "cpuset.mems"):
                    (hierarchy / name / setting).write_text((hierarchy / setting).read_text())
        yield
    finally:
        for hierarchy in hierarchies:
            for group, _, _ in os.walk(hierarchy / name, topdown=False):
                Path(group).rmdir()
