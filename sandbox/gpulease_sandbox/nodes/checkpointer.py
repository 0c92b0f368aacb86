"""Parking on a simulated node. Each pod has one process, and copying takes no time."""

from collections.abc import Mapping

from gpulease_device_plugin.machine import DriverRefused, Mode, ProcessState, Step
from gpulease_sandbox.nodes.machine import RECHECK, Processes, SimulatedMachine

_AFTER = {
    Step.LOCK: ProcessState.LOCKED,
    Step.CHECKPOINT: ProcessState.CHECKPOINTED,
    Step.RESTORE: ProcessState.LOCKED,
    Step.UNLOCK: ProcessState.RUNNING,
}


class SimulatedCheckpointer:
    """The `Checkpointer` of a `SimulatedMachine`."""

    def __init__(self, machine: SimulatedMachine) -> None:
        self._machine = machine

    def mode(self, grant_id: str) -> Mode | None:
        return pod.mode if (pod := self._machine.capped_under(grant_id)) else None

    def set_mode(self, grant_id: str, mode: Mode) -> None:
        if pod := self._machine.capped_under(grant_id):
            pod.mode = mode

    def processes(self, grant_id: str) -> Mapping[int, int]:
        pod = self._machine.capped_under(grant_id)
        # One that uses nothing still has a context.
        held_mib = max(sum((self._machine.counted(grant_id) or {}).values()), 1)
        return {pod.pid: held_mib if pod.on_card else 0} if pod and pod.running else {}

    async def wait_for_call(self, grant_id: str) -> None:
        while not ((pod := self._machine.capped_under(grant_id)) and pod.has_a_call):
            await (pod or Processes()).changed.wait(RECHECK)

    async def obstacle(self, grant_id: str, promised_mib: int) -> str:
        return ""

    async def state(self, pid: int) -> ProcessState:
        return self._find(pid).state

    async def step(self, step: Step, pid: int) -> None:
        pod = self._find(pid)
        if step is Step.CHECKPOINT and pod.workload.park_fails:
            raise DriverRefused("the simulated driver refuses to checkpoint it")
        pod.state = _AFTER[step]

    def kill(self, pid: int) -> None:
        self._find(pid).on_kill()

    def _find(self, pid: int) -> Processes:
        if pod := next((process for process in self._machine.processes.values() if process.pid == pid), None):
            return pod
        raise DriverRefused("there is no such process")
