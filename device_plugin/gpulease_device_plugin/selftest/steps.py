"""The five steps of the self-test, on one running program. They use the same files and the same mover as a pod does."""

import asyncio
import signal
from asyncio.subprocess import Process
from collections.abc import Awaitable, Callable, Sequence
from collections.abc import Set as AbstractSet
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from gpulease.model.grant import Grant
from gpulease.model.shares import POD, Holder, Share
from gpulease.settings import Settings
from gpulease_device_plugin.capping import cap_files
from gpulease_device_plugin.capping.limits import TOLERANCE_MIB
from gpulease_device_plugin.hardware.machine import NvmlMachine
from gpulease_device_plugin.machine import CardReading, Checkpointer, PodUse
from gpulease_device_plugin.parking.mover import MoveFailed, Mover
from gpulease_device_plugin.selftest import program

GRANT_ID = "selftest"
_OUT_OF_MEMORY = 2
_PATTERN_MIB, _SPARE_MIB, _ROOM_MIB, _TOO_MUCH_MIB = 32, 4, 16, 64
# The driver rounds each allocation up to a page of this size.
_PAGE_MIB = 2
# The library tells of work once a second at most.
_WORK_INTERVAL = 1.1
# Starting CUDA can take this long on a node with many cards. A call in a parked process shows what it does at once.
_CALL_TIMEOUT, _SIGN_TIMEOUT, _MOVE_TIMEOUT = 60.0, 10.0, 60.0


class StepFailed(Exception):
    """The text is a clause that says what went wrong."""


class Step(NamedTuple):
    """`run` returns what it has measured, or raises StepFailed, MoveFailed or ProbeFailed."""

    title: str
    run: Callable[[], Awaitable[str]]


class Steps:
    """It is also the mover's `Machine`: one card, on which the program is the only pod."""

    def __init__(
        self,
        process: Process,
        folder: Path,
        card: CardReading,
        machine: NvmlMachine,
        checkpointer: Checkpointer,
        settings: Settings,
    ) -> None:
        self._process, self._folder, self._card, self._machine = process, folder, card, machine
        self._checkpointer = checkpointer
        self._mover = Mover(checkpointer, self, replace(settings, parking_timeout=_MOVE_TIMEOUT))
        self._grant = Grant(GRANT_ID, Holder(POD, "", GRANT_ID, GRANT_ID), (Share(card.uuid, 1),))
        self.of_cap = (
            Step("The cap counts what NVML shows, and sees work", self._count),
            Step("Allocations past the limit fail", self._refuse),
        )
        self.of_parking = (
            Step("A parked program leaves the card", self._park),
            Step("Its calls return, or ask to wake", self._call_while_parked),
            Step("Its memory comes back whole", self._compare),
        )

    async def probe(self) -> Sequence[CardReading]:
        mib = await self._machine.memory_of_process(self._card, self._process.pid)
        return [replace(self._card, used_mib=mib, pods={GRANT_ID: PodUse(mib, None)})]

    async def live_pods(self) -> AbstractSet[str]:
        return {GRANT_ID}

    async def _count(self) -> str:
        await self._do("start", "starting CUDA")
        counted, shown = await self._figures()
        if not counted or abs(shown - counted) > TOLERANCE_MIB:
            raise StepFailed(f"the cap counted {counted} MiB for a CUDA context, and NVML shows {shown} MiB")
        await self._do(f"allocate {_PATTERN_MIB}", "an allocation within the limit")
        counted_after, shown_after = await self._figures()
        more_counted, more_shown = counted_after - counted, shown_after - shown
        if more_counted < _PATTERN_MIB or abs(more_shown - more_counted) > _PAGE_MIB:
            raise StepFailed(
                f"the cap counted {more_counted} MiB for an allocation of {_PATTERN_MIB} MiB, "
                f"and NVML shows {more_shown} MiB"
            )
        await self._do(f"write {_PATTERN_MIB}", "a copy to the card")
        await asyncio.sleep(_WORK_INTERVAL)
        with cap_files.open_pipe(self._folder / cap_files.WORK) as work:
            await self._do("compare", "a copy from the card")
            if not cap_files.drain(work):
                raise StepFailed("the cap did not see a copy as work, so it would take a busy pod for idle")
        return f"{counted_after} MiB counted, and {shown_after} MiB in NVML"

    async def _refuse(self) -> str:
        limit_mib = (await self._figures())[0] + _ROOM_MIB
        cap_files.set_limits(self._folder, {self._card.uuid: limit_mib})
        self._grant = replace(self._grant, devices=(Share(self._card.uuid, limit_mib),))
        if (plain := await self._ask(f"allocate {_TOO_MUCH_MIB}", "an allocation past the limit")) != _OUT_OF_MEMORY:
            raise StepFailed(f"an allocation past the limit gave {f'error {plain}' if plain else 'no error'}")
        if not (managed := await self._ask(f"allocate_managed {_TOO_MUCH_MIB}", "a managed allocation")):
            raise StepFailed("a managed allocation past the limit gave no error")
        await self._do(f"allocate {_SPARE_MIB}", "an allocation within the limit, after a refusal")
        return f"error {plain} for a plain one, and {managed} for a managed one"

    async def _park(self) -> str:
        try:
            await self._mover.park(self._grant)
        except MoveFailed as failure:
            raise StepFailed(f"the device plugin's own CUDA program was not parked: {failure}") from failure
        return "NVML shows nothing for it"

    async def _call_while_parked(self) -> str:
        """The program is left parked. Each restore is followed by a park, so that every call meets the same state."""
        calls = {"synchronize": "synchronizing", "ask_free_memory": "asking for the free memory"}
        seen = [await self._try_parked(command, what, must_wait=False) for command, what in calls.items()]
        calls = {"free": "a free", "compare": "a copy"}
        seen += [await self._try_parked(command, what, must_wait=True) for command, what in calls.items()]
        return "; ".join(seen)

    async def _compare(self) -> str:
        await self._restore()
        await self._do("compare", "a copy after the restore")
        # Some hosts are reported to hang when a restored process is killed, unless it is parked again first.
        await self._park()
        return f"{_PATTERN_MIB} MiB compared"

    async def _try_parked(self, command: str, what: str, *, must_wait: bool) -> str:
        what_parked = f"{what} in a parked program"
        answer = asyncio.create_task(self._ask(command, what_parked))
        sign = asyncio.create_task(self._checkpointer.wait_for_call(GRANT_ID))
        try:
            await asyncio.wait((answer, sign), timeout=_SIGN_TIMEOUT, return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                _check(answer.result(), what_parked)
                if must_wait:
                    raise StepFailed(f"{what_parked} returned without its memory")
                return f"{what} returns"
            if not sign.done():
                raise StepFailed(f"{what_parked} hangs, and gives no sign to wake")
            sign.result()
            await self._restore()
            _check(await answer, what_parked)
        finally:
            answer.cancel()
            sign.cancel()
        await self._park()
        return f"{what} wakes it"

    async def _restore(self) -> None:
        try:
            if not await self._mover.restore(self._grant, lambda: True):
                raise MoveFailed("NVML does not show the room for it")
        except MoveFailed as failure:
            raise StepFailed(f"a parked program was not restored: {failure}") from failure

    async def _figures(self) -> tuple[int, int]:
        """The MiB that the cap has counted for the program, and those that NVML shows."""
        if (shown := await self._machine.memory_of_process(self._card, self._process.pid)) is None:
            raise StepFailed("NVML does not tell how much memory a process has on this card")
        return (cap_files.counted_mib(self._folder) or {}).get(self._card.uuid, 0), shown

    async def _do(self, command: str, what: str) -> None:
        _check(await self._ask(command, what), what)

    async def _ask(self, command: str, what: str) -> int:
        assert self._process.stdin is not None and self._process.stdout is not None
        self._process.stdin.write(f"{command}\n".encode())
        try:
            async with asyncio.timeout(_CALL_TIMEOUT):
                if line := await self._process.stdout.readline():
                    return int(line)
                status = await self._process.wait()
        except TimeoutError:
            raise StepFailed(f"{what} hangs") from None
        raise StepFailed(
            f"{what} ended the program ({signal.strsignal(-status) if status < 0 else f'status {status}'})"
        )


def _check(code: int, what: str) -> None:
    if code == program.NO_LIBCUDA:
        raise StepFailed("the device plugin cannot load libcuda, which its container needs for the test")
    if code == program.PATTERN_DIFFERS:
        raise StepFailed(f"{what} found other bytes than were written")
    if code:
        raise StepFailed(f"{what} gave CUDA's error {code}")
