"""A node's driver as parking meets it. It is slow, hangs and refuses, and a restore without room fails for good."""

import asyncio

from gpulease_device_plugin.machine import DriverRefused, Mode, ProbeFailed, ProcessState, Step
from tests.simulation import books

RUNNING, LOCKED, CHECKPOINTED, FAILED = ProcessState
TRANSITIONS = {
    Step.LOCK: (RUNNING, LOCKED),
    Step.CHECKPOINT: (LOCKED, CHECKPOINTED),
    Step.RESTORE: (CHECKPOINTED, LOCKED),
    Step.UNLOCK: (LOCKED, RUNNING),
}
DRIVER_FAULTS = ("the driver hangs", "the driver refuses", "the helper dies before", "the helper dies after")


class Driver:
    """The host's `Checkpointer`. A call goes on when its caller dies, and a process takes its calls in turn."""

    def __init__(self, world, host):
        self._world, self._host = world, host
        self.short_of_ram = False

    def mode(self, grant_id):
        return sandbox.mode if (sandbox := self._under(grant_id)) else None

    def set_mode(self, grant_id, mode):
        if (sandbox := self._under(grant_id)) and sandbox.mode is not mode:
            self._world.trace(self._host.name, f"{grant_id} is in mode {mode.name}")
            sandbox.mode = mode
            if mode is Mode.AWAKE:
                self._check(set(sandbox.states.values()) <= {RUNNING}, "woken in part", sandbox)
                sandbox.calling = False
                self._host.allocate(sandbox)

    def processes(self, grant_id):
        sandbox = self._under(grant_id)
        return {pid: int(state in (RUNNING, LOCKED)) for pid, state in sandbox.states.items()} if sandbox else {}

    async def wait_for_call(self, grant_id):
        while not self.has_call(self._under(grant_id)):
            await asyncio.sleep(1)

    def has_call(self, sandbox):
        """In some runs, only an allocation gives the sign."""
        return sandbox and (not sandbox.states or (self._world.sign_works and (sandbox.busy or sandbox.calling)))

    async def obstacle(self, grant_id, promised_mib):
        return "the node has too little RAM left" if self.short_of_ram else ""

    async def state(self, pid):
        sandbox = self._owner(pid)
        async with sandbox.turn:
            return sandbox.states[pid]

    async def step(self, step, pid):
        world, sandbox = self._world, self._owner(pid)
        # A run has few restores, and only one that fails for good loses a pod.
        rate = world.driver_fault_rate * (2 if step is Step.RESTORE else 1)
        fault = world.rng.choice(DRIVER_FAULTS) if world.rng.random() < rate else ""
        world.seen.update([f"fault: {fault}"] if fault else [])
        if fault == "the helper dies before":
            raise ProbeFailed(fault)
        refusal = asyncio.get_running_loop().create_future()
        world.spawn(self._perform(step, pid, sandbox, fault, refusal))
        if fault == "the helper dies after":
            raise ProbeFailed(fault)
        if why := await refusal:
            raise DriverRefused(why)

    def kill(self, pid):
        self._owner(pid).states.pop(pid)

    async def _perform(self, step, pid, sandbox, fault, refusal):
        async with sandbox.turn:
            await (asyncio.sleep(self._world.rng.uniform(10, 50)) if "hangs" in fault else self._world.pause(6))
            is_in_a_call = step is Step.LOCK and sandbox.need
            why = "it refuses" if "refuses" in fault or is_in_a_call else self._change(step, pid, sandbox)
        self._world.trace(self._host.name, f"{step} of {pid} under {sandbox.grant_id}: {why or 'done'}")
        if not refusal.done():
            refusal.set_result(why)

    def _change(self, step, pid, sandbox):
        host, (before, after) = self._host, TRANSITIONS[step]
        if sandbox.states.get(pid) is not before or books.uid(sandbox.pod) not in host.sandboxes:
            return "it is in another state"
        if step is Step.CHECKPOINT:
            self._check(sandbox.mode is not Mode.AWAKE, "parked unannounced", sandbox)
        sandbox.states[pid] = after
        if step is Step.RESTORE:
            self._check(sandbox.mode is not Mode.PARKED, "restored against the cap", sandbox)
            for listener in self._world.on_growth:
                listener(host, sandbox)
            if any(host.in_use(uuid) > host.sizes[uuid] for uuid in sandbox.uses):
                self._world.seen["restores that found no room"] += 1
                sandbox.states[pid] = FAILED
                return "out of memory"
        return ""

    def _check(self, holds, kind, sandbox):
        if not holds:
            self._world.fail(kind, f"{sandbox.grant_id} in mode {sandbox.mode.name}: {sandbox.states}")

    def _under(self, grant_id):
        capped = (each for each in self._host.sandboxes.values() if each.limits is not None)
        return next((each for each in capped if each.grant_id == grant_id), None)

    def _owner(self, pid):
        for sandbox in self._host.sandboxes.values():
            if pid in sandbox.states:
                return sandbox
        raise DriverRefused("there is no such process")
