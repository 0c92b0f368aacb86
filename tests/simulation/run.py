"""One seed's run: a storm, a calm in which everything must converge, and an emptying that must leave nothing."""

import asyncio
import itertools
import logging
import random
import traceback
from collections import Counter
from typing import NamedTuple
from unittest import mock

from msgspec.structs import force_setattr

from gpulease.kube.api import LEASES, LEDGERS, QUOTAS, TEAMS
from gpulease.kube.errors import ApiError
from gpulease.protocol import ids
from tests.simulation import books, convergence, gangs, memory, moves, serving, story
from tests.simulation.host import Host
from tests.simulation.invariants import Invariants
from tests.simulation.loop import VirtualLoop, clock
from tests.simulation.operators import start_operator
from tests.simulation.scheduler import Scheduler
from tests.simulation.users import Users
from tests.simulation.world import World

STORM = 150
# Longer than anything that happens by itself takes: a pull, a run, a ttl, a retention, a stalled call.
QUIET = 100
LONGEST_CALM = 2000
EVICTIONS_EACH = 2
CARDS = ((8192,), (8192, 8192), (16384, 8192), (16384,))


class Outcome(NamedTuple):
    seed: int
    failure: tuple[str, str] | None  # kind and detail
    digest: str  # of the whole trace
    seen: Counter


def simulate(seed, echo=None):
    random.seed(seed)  # the product's jitter
    numbers = itertools.count(1)
    with (
        mock.patch.object(ids, "new_id", lambda: f"id{next(numbers)}"),
        asyncio.Runner(loop_factory=VirtualLoop) as runner,
    ):
        return runner.run(_run(seed, echo))


async def _run(seed, echo):
    world, loop = World(seed, echo), asyncio.get_running_loop()
    world.server.listeners.append(lambda change: world.trace(world.network.caller, story.tell(change)))
    loop.set_exception_handler(lambda _, context: _crash(world, context.get("exception"), context["message"]))
    with mock.patch.object(logging.root, "handlers", [_Log(world)]):
        world.spawn(_play(world))
        failure = await world.failure
    world.seen["writes"] = world.server.version
    world.seen["simulated seconds"] = round(loop.time())
    world.seen.update({f"fault: {kind}": count for kind, count in world.network.injected.items()})
    outcome = Outcome(seed, failure, world.digest.hexdigest()[:12], world.seen.copy())
    world.echo = None
    for service in world.services:
        service.kill()
    return outcome


async def _play(world):
    rng = world.rng
    for name in "abc"[: rng.randint(2 if world.focus == "moves" else 1, 3)]:
        Host(world, name, rng.choice(("Tesla T4", "NVIDIA A10")), rng.choice(CARDS))
    Invariants(world)
    gangs.Checks(world)
    serving.Checks(world)
    moves.Checks(world)
    users = Users(world)
    for number in range(rng.randint(1, 2)):
        Scheduler(world, f"extender-{number}")
    for number in range(rng.randint(1, 2)):
        start_operator(world, f"operator-{number}")
    world.network.fault_rate = rng.choice((0, 0.02, 0.1, 0.1, 0.25))
    world.driver_fault_rate = rng.choice((0.2, 0.4) if world.focus == "park" else (0, 0.1, 0.2))
    await users.act_for(STORM * (2 if world.focus == "serving" else 1))
    world.network.fault_rate = world.driver_fault_rate = 0
    await users.repaired()
    await serving.await_wakes(world)
    # Busy pods would take turns for ever.
    force_setattr(world.settings, "parking_turn", 10.0 * LONGEST_CALM)
    # A starving request's nomination lapses and is made anew, hourly by default. That is not what counts as steady.
    force_setattr(world.settings, "starvation_hold", 10.0 * LONGEST_CALM)
    evicted, requests = world.seen["pods evicted"], len(world.server.all(LEASES))
    await _converge(world, "calm")
    if any(sandbox.maxima for host in world.hosts.values() for sandbox in host.sandboxes.values()):
        world.calm_since = clock()
        users.allocate()
        await _converge(world, "calm")
    if (evictions := world.seen["pods evicted"] - evicted) > EVICTIONS_EACH * max(requests, 1):
        world.fail("too many evictions", f"{evictions} in the calm, for {requests} requests")
    users.delete_everything()
    await _converge(world, "emptying")
    live_uids = {books.uid(body) for resource in (LEDGERS, QUOTAS, TEAMS) for body in world.server.all(resource)}
    for service in world.services:
        for leftover in memory.leftovers(service.instance, live_uids):
            world.fail("leaked memory", leftover)
    if not world.failure.done():
        world.failure.set_result(None)


async def _converge(world, phase):
    world.trace("world", f"the {phase} begins")
    start = clock()
    while clock() < max(start, world.last_activity) + QUIET:
        if clock() > start + LONGEST_CALM:
            world.fail("steady traffic", f"calls still go on after {LONGEST_CALM} s of {phase}")
        await asyncio.sleep(10)
    for kind, detail in convergence.complaints(world):
        world.fail(kind, detail)


def _crash(world, error, message):
    if not isinstance(error, ApiError) or "never retrieved" not in message:
        world.fail("crash", "".join(traceback.format_exception(error)) if error else message)


class _Log(logging.Handler):
    """A loop that logs a bug and carries on has still met a bug."""

    def __init__(self, world):
        super().__init__()
        self._world = world

    def emit(self, record):
        error = record.exc_info[1] if record.exc_info else None
        if error and not isinstance(error, ApiError):
            _crash(self._world, error, record.getMessage())
