"""The steps that take one pod's GPU memory off its cards, and bring it back. Neither knows of the ledger.

Each starts from what the driver says of every process, so it can be run again after a crash at any point.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence

from gpulease.model.grant import Grant
from gpulease.settings import Settings
from gpulease_device_plugin.machine import (
    SLACK_MIB,
    CardReading,
    Checkpointer,
    DriverRefused,
    Machine,
    Mode,
    ProbeFailed,
    ProcessState,
    Step,
    UnnamedProcess,
    margin_mib,
)
from gpulease_device_plugin.parking.helpers import COPIES_AT_ONCE

_RETRY = 0.2
# The driver gives up on a lock before this, and copies nothing in the other calls.
_QUICK_CALL = 15.0
# This includes starting CUDA in a helper.
_EXAMINATION = 60.0


class MoveFailed(Exception):
    """The text says why, and reaches the lease."""


class Mover:
    """Parks a pod whole or not at all, and restores it."""

    def __init__(self, checkpointer: Checkpointer, machine: Machine, settings: Settings) -> None:
        self._checkpointer, self._machine, self._settings = checkpointer, machine, settings
        self._copying_mib: dict[str, int] = {}  # by grant id

    async def obstacle(self, grant: Grant) -> str:
        promised_mib = sum(mib for grant_id, mib in self._copying_mib.items() if grant_id != grant.id)
        try:
            async with asyncio.timeout(_EXAMINATION):
                return await self._checkpointer.obstacle(grant.id, promised_mib)
        except TimeoutError:
            return "the driver does not answer for one of its processes"
        except ProbeFailed as error:
            return str(error)

    async def park(self, grant: Grant, when_locked: Callable[[], None] = lambda: None) -> None:
        """Returns once the pod is measured to hold nothing. After MoveFailed, `restore` undoes what was done.

        `when_locked` is called while all of its memory is still on its cards and none can be added, if that comes.
        """
        self._copying_mib[grant.id] = sum(share.memory_mib for share in grant.entitled)
        try:
            await self._in_time(lambda: self._park(grant, when_locked))
        finally:
            del self._copying_mib[grant.id]

    async def restore(self, grant: Grant, is_wanted: Callable[[], bool]) -> bool:
        """Restores the pod.

        Returns False if it is too early, or if `is_wanted` has changed its mind. After MoveFailed, it is lost.
        """
        restored = False

        async def attempt() -> None:
            nonlocal restored
            restored = await self._restore(grant, is_wanted)

        await self._in_time(attempt)
        return restored

    async def _in_time(self, attempt: Callable[[], Awaitable[None]]) -> None:
        """Tries again while the outcome is unknown, as when the helper has died."""
        trouble = "the driver does not answer"
        try:
            async with asyncio.timeout(self._settings.parking_timeout):
                while True:
                    try:
                        return await attempt()
                    except ProbeFailed as error:
                        trouble = str(error)
                    await asyncio.sleep(_RETRY)
        except TimeoutError:
            raise MoveFailed(f"it took longer than parking.timeout ({trouble})") from None

    async def _park(self, grant: Grant, when_locked: Callable[[], None]) -> None:
        node = self._checkpointer
        if node.mode(grant.id) is not Mode.PARKED:
            if obstacle := await self.obstacle(grant):
                raise MoveFailed(obstacle)
            node.set_mode(grant.id, Mode.PARKING)
            try:
                await self._checkpoint(grant, node.processes(grant.id), when_locked)
            except DriverRefused as error:
                raise MoveFailed(str(error)) from error
            if any(node.processes(grant.id).values()):
                raise ProbeFailed("a process still holds memory")
            node.set_mode(grant.id, Mode.PARKED)
        for reading in await self._cards_of(grant):
            if reading.pods is None or ((use := reading.pods.get(grant.holder.uid)) and use.memory_mib != 0):
                raise ProbeFailed("the driver does not show that its memory has gone")

    async def _checkpoint(self, grant: Grant, mib_by_pid: Mapping[int, int], when_locked: Callable[[], None]) -> None:
        """All are locked first, since one that runs on could wait for ever on one that is parked."""
        states = await self._states(grant, [pid for pid, mib in mib_by_pid.items() if mib])
        for pid in (pid for pid, state in states.items() if state is ProcessState.RUNNING):
            await self._step(grant, Step.LOCK, pid)
        # Until it was locked, it could still do something that cannot be parked.
        if obstacle := await self.obstacle(grant):
            raise MoveFailed(obstacle)
        on_card = [pid for pid, state in states.items() if state is not ProcessState.CHECKPOINTED]
        # After a crash a process may be in RAM already, or on its way there, and no longer count in full.
        if all(mib_by_pid.values()) and set(states.values()) <= {ProcessState.RUNNING}:
            when_locked()
        await self._copy(grant, Step.CHECKPOINT, on_card)

    async def _copy(self, grant: Grant, step: Step, pids: Collection[int]) -> None:
        """Copies several processes side by side. A failure is raised only once no copy is under way any more."""
        lanes = asyncio.Semaphore(COPIES_AT_ONCE)

        async def copy(pid: int) -> None:
            async with lanes:
                await self._step(grant, step, pid)

        outcomes = await asyncio.gather(*map(copy, pids), return_exceptions=True)
        failures = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
        if failures:
            raise min(failures, key=lambda failure: not isinstance(failure, DriverRefused))

    async def _restore(self, grant: Grant, is_wanted: Callable[[], bool]) -> bool:
        node = self._checkpointer
        try:
            states = await self._states(grant, node.processes(grant.id))
        except UnnamedProcess:
            return False  # it would be left parked, and nothing is lost by waiting until it names itself
        if ProcessState.FAILED in states.values():
            raise MoveFailed("the driver has failed to restore one of its processes")
        in_ram = [pid for pid, state in states.items() if state is ProcessState.CHECKPOINTED]
        # A restore that finds no room fails for good, and a neighbour may be using more than it has booked.
        if (in_ram and not await self._has_room(grant)) or not is_wanted():
            return False
        node.set_mode(grant.id, Mode.RESTORING)
        try:
            await self._copy(grant, Step.RESTORE, in_ram)
        except DriverRefused as error:
            raise MoveFailed(str(error)) from error
        try:
            for pid in (pid for pid, state in states.items() if state is not ProcessState.RUNNING):
                await self._step(grant, Step.UNLOCK, pid)
        except DriverRefused as error:
            raise ProbeFailed(str(error)) from error  # a call that was given up on may have gone through since
        node.set_mode(grant.id, Mode.AWAKE)
        return True

    async def _has_room(self, grant: Grant) -> bool:
        try:
            readings = await self._cards_of(grant)
        except ProbeFailed:
            return False
        for share, card in zip(grant.entitled, readings, strict=True):
            own = use.memory_mib if (use := (card.pods or {}).get(grant.holder.uid)) else 0
            size = min(card.capacity_mib + max(margin_mib(self._settings) - SLACK_MIB, 0), card.total_mib)
            if card.used_mib is None or card.used_mib - (own or 0) + share.memory_mib > size:
                return False
        return True

    async def _cards_of(self, grant: Grant) -> Sequence[CardReading]:
        readings = {reading.uuid: reading for reading in await self._machine.probe()}
        if any(share.uuid not in readings for share in grant.devices):
            raise ProbeFailed("the driver no longer lists its card")
        return [readings[share.uuid] for share in grant.devices]

    async def _states(self, grant: Grant, pids: Collection[int]) -> dict[int, ProcessState]:
        states = {}
        for pid in pids:
            try:
                async with asyncio.timeout(_QUICK_CALL):
                    states[pid] = await self._checkpointer.state(pid)
            except TimeoutError:
                raise ProbeFailed("the driver does not tell a process's state") from None
            except DriverRefused as error:
                if pid in self._checkpointer.processes(grant.id):
                    raise MoveFailed(str(error)) from error
        return states

    async def _step(self, grant: Grant, step: Step, pid: int) -> None:
        """A process that has ended meanwhile needs nothing more."""
        try:
            async with asyncio.timeout(_QUICK_CALL if step in (Step.LOCK, Step.UNLOCK) else None):
                await self._checkpointer.step(step, pid)
        except TimeoutError:
            raise ProbeFailed(f"the driver does not answer {step}") from None
        except DriverRefused:
            if pid in self._checkpointer.processes(grant.id):
                raise
