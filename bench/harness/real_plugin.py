"""The real device plugin in place of a simulated node's, with the stand-ins for NVML and the kubelet."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import psutil

from bench.harness.rig import Rig
from tests.unit.device_plugin.stand_ins import Kubelet


@contextlib.asynccontextmanager
async def real_plugin(
    rig: Rig, node: str, folder: Path, library: Path, env: dict[str, str]
) -> AsyncIterator[psutil.Process]:
    (folder / "kubelet").mkdir()
    kubelet = Kubelet(folder / "kubelet")
    await kubelet.start()
    options = {
        "kubeconfig": rig.sandbox.kubeconfig,
        "config": rig.sandbox.settings_file,
        "node-name": node,
        "kubelet-dir": kubelet.root,
        "state-dir": folder / "state",
        "cap-library": library,
        "health-port": 0,
        "log-level": "warning",
    }
    command = sys.executable, "-m", "gpulease_cli", "device-plugin", *(f"--{k}={v}" for k, v in options.items())
    process = await asyncio.create_subprocess_exec(*command, env=os.environ | env)
    try:
        yield psutil.Process(process.pid)
    finally:
        process.terminate()
        await process.wait()
        await kubelet.stop()
