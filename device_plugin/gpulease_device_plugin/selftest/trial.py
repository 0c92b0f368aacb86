"""The `SelfTester` of a real node: it starts a CUDA program under the cap, and takes it through the steps."""

import asyncio
import contextlib
import hashlib
import os
import shutil
import sys
import tempfile
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncIterator, Callable
from functools import cached_property
from pathlib import Path

from gpulease.settings import Settings
from gpulease_device_plugin.capping import cap_files
from gpulease_device_plugin.hardware.machine import NvmlMachine
from gpulease_device_plugin.machine import SLACK_MIB, CardReading, ProbeFailed, SelfTestOutcome
from gpulease_device_plugin.parking.checkpointer import CudaCheckpointer
from gpulease_device_plugin.parking.helpers import Helpers
from gpulease_device_plugin.selftest import program
from gpulease_device_plugin.selftest.steps import GRANT_ID, StepFailed, Steps

# A process that is stuck in the driver outlasts SIGKILL. What it holds then shows as the card's unaccounted memory.
_EXIT_TIMEOUT = 30.0
_FOLDER_PREFIX = "selftest-"

# It is told each step's title, whether that has passed, and what was measured or went wrong.
OnStep = Callable[[str, bool, str], None]


def remove_leftovers(state_dir: Path) -> None:
    """Removes the files of the self-tests whose plugin was killed in the middle."""
    for folder in state_dir.glob(f"{_FOLDER_PREFIX}*/"):
        shutil.rmtree(folder)


class CudaSelfTester:
    """The program's files are made in `state_dir`, from which the library is known to load."""

    def __init__(
        self,
        library: Path | None,
        state_dir: Path,
        machine: NvmlMachine,
        helpers: Helpers,
        proc: Path,
        cgroups: Path,
        settings: Settings,
    ) -> None:
        self._library, self._state_dir, self._machine, self._helpers = library, state_dir, machine, helpers
        self._proc, self._cgroups, self._settings = proc, cgroups, settings

    @cached_property
    def build(self) -> str:
        return hashlib.sha256(self._library.read_bytes()).hexdigest()[:12] if self._library else ""

    async def run(
        self, card: CardReading, memory_mib: int, *, parking: bool, on_step: OnStep = lambda *_: None
    ) -> SelfTestOutcome:
        has_cap, title = False, "A CUDA program starts under the cap"
        try:
            async with self._started(card, memory_mib) as steps:
                for step in (*steps.of_cap, *(steps.of_parking if parking else ())):
                    title = step.title
                    on_step(title, True, await step.run())
                    has_cap |= step is steps.of_cap[-1]
        except (StepFailed, ProbeFailed, OSError, ValueError) as error:
            on_step(title, False, str(error))
            return SelfTestOutcome("" if has_cap else str(error), str(error))
        return SelfTestOutcome()

    @contextlib.asynccontextmanager
    async def _started(self, card: CardReading, memory_mib: int) -> AsyncIterator[Steps]:
        if self._library is None:
            raise StepFailed("the device plugin has no library for the cap")
        with tempfile.TemporaryDirectory(prefix=_FOLDER_PREFIX, dir=self._state_dir) as name:
            folder = Path(name)
            library = shutil.copyfile(self._library, folder / cap_files.LIBRARY)
            cap_files.create(folder, GRANT_ID, GRANT_ID, {card.uuid: max(memory_mib - SLACK_MIB, 0)})
            preload = f"{library} {os.environ.get('LD_PRELOAD', '')}"
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-I", "-S", program.__file__, self._machine.library("libcuda.so")),
                env=os.environ | {"LD_PRELOAD": preload, "CUDA_VISIBLE_DEVICES": card.uuid},
                stdin=PIPE,
                stdout=PIPE,
                stderr=DEVNULL,  # the cap's advice to resize would only mislead
            )
            try:
                checkpointer = CudaCheckpointer(lambda _: [folder], self._helpers, self._proc, self._cgroups)
                yield Steps(process, folder, card, self._machine, checkpointer, self._settings)
            finally:
                await _end(process)


async def _end(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(process.wait(), _EXIT_TIMEOUT)
