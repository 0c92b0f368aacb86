"""The Kubernetes programs, fetched once from conda-forge into a cache that belongs to the user."""

import asyncio
import fcntl
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from gpulease.model.quantities import quoted
from gpulease_sandbox.errors import SandboxError

DEFAULT_KUBERNETES = "1.34"
_OLDEST_MINOR = 30
PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl", "helm")

_HELM = "kubernetes-helm >=3.14,<5"

Say = Callable[[str], None]


def say_on_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def cache_dir() -> Path:
    if chosen := os.environ.get("GPULEASE_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpulease"


def minor_version(text: str) -> str:
    """Whether conda-forge has it shows only when it is fetched."""
    match = re.fullmatch(r"v?1\.([1-9][0-9]{1,2})", text.strip())
    if match is None or int(match[1]) < _OLDEST_MINOR:
        raise SandboxError(f"{quoted(text)} is no Kubernetes version from 1.{_OLDEST_MINOR} on; write it like 1.34")
    return f"1.{match[1]}"


def fetch_kubernetes(version: str = DEFAULT_KUBERNETES, say: Say = say_on_stderr) -> Path:
    """Return a folder that holds PROGRAMS, and the kubelet and kube-proxy that come with them."""
    version = minor_version(version)
    specs = [f"kubernetes-server {version}.*", f"kubernetes-client {version}.*", "etcd >=3.4,<4", _HELM]
    return fetch(f"kubernetes-{version}", specs, say)


def fetch_helm(say: Say = say_on_stderr) -> Path:
    """Return the helm program alone, for those who only render the chart."""
    return fetch("helm", [_HELM], say) / "helm"


def fetch(name: str, specs: Sequence[str], say: Say = say_on_stderr) -> Path:
    """Return the `bin` folder of these packages."""
    prefix = cache_dir() / name
    complete = prefix / "complete"
    if complete.exists():
        return prefix / "bin"
    if sys.platform != "linux":
        raise SandboxError("the sandbox runs on Linux only; use a Linux virtual machine or WSL")
    if not importlib.util.find_spec("rattler"):
        raise SandboxError("fetching Kubernetes needs the sandbox extra; in a clone, run: pip install '.[sandbox]'")
    try:
        cache_dir().mkdir(parents=True, exist_ok=True)
        lock = (cache_dir() / f"{name}.lock").open("w")
    except OSError as error:
        raise SandboxError(f"cannot write to {cache_dir()} ({error}); set GPULEASE_CACHE_DIR") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another download of {name}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            say(f"Fetching {name} from conda-forge into {prefix} (once)")
            shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted download left
            try:
                asyncio.run(_install(specs, prefix, say))
            except Exception as error:  # rattler's errors share no base class
                raise SandboxError(
                    f"cannot fetch {name}; check that conda-forge has it, and is in reach: {error}"
                ) from error
            complete.touch()
    return prefix / "bin"


async def _install(specs: Sequence[str], prefix: Path, say: Say) -> None:
    import rattler  # slow to import, and needed only once

    gateway = rattler.Gateway(cache_dir=cache_dir() / "index")
    records = await rattler.solve(
        ["conda-forge"], specs, gateway=gateway, virtual_packages=rattler.VirtualPackage.detect()
    )
    say(f"Downloading {len(records)} packages, {sum(record.size or 0 for record in records) / 2**20:.0f} MiB")
    await rattler.install(records, prefix, cache_dir=cache_dir() / "packages", show_progress=sys.stderr.isatty())
