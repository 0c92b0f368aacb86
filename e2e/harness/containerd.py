"""A containerd that knows CDI. Debian 12's does not, so Debian 13's is unpacked into the cache."""

import shutil
from pathlib import Path

from gpulease_sandbox.programs import cache_dir, say_on_stderr
from tools.build_image import run

_PROGRAMS = ("containerd", "containerd-shim-runc-v2", "ctr")


def fetch_containerd() -> Path:
    """Return the folder of its programs."""
    folder = cache_dir() / "e2e" / "containerd"
    if not folder.exists():
        say_on_stderr(f"Fetching Debian 13's containerd into {folder} (once)")
        unpacked = folder.with_name("containerd.partial")
        shutil.rmtree(unpacked, ignore_errors=True)
        unpacked.parent.mkdir(parents=True, exist_ok=True)
        run("mmdebstrap", "--quiet", "--variant=extract", "--include=containerd", "trixie", unpacked)
        (unpacked / "chosen").mkdir()
        for name in _PROGRAMS:
            (unpacked / "usr/bin" / name).rename(unpacked / "chosen" / name)
        (unpacked / "chosen").rename(folder)
        shutil.rmtree(unpacked)
    return folder
