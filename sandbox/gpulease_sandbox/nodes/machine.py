"""Simulated cards and the processes on them: what NVML and /proc would tell the node agent."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpulease.model.card import Health, Instance, instance_index
from gpulease.model.links import links_from
from gpulease.wakeup import Wakeup
from gpulease_device_plugin.capping.limits import NO_LIMIT_MIB
from gpulease_device_plugin.machine import CardReading, Mode, Need, PodUse, ProbeFailed, ProcessState, Use
from gpulease_sandbox.nodes.description import PROBE_FAILED, CardSpec, Description, card_uuid, profile_mib
from gpulease_sandbox.nodes.workload import Workload

DRIVER = "simulated"

# For a pod whose container has yet to start, and so has nobody to tell of a change.
RECHECK = 0.5
_pids = itertools.count(1)


@dataclass
class Processes:
    """The GPU processes of one simulated pod.

    Until its containers start, and between restarts, there is only its sandbox.
    """

    workload: Workload = field(default_factory=Workload)
    granted_mib: dict[str, int] = field(default_factory=dict)  # by card UUID
    running: bool = False

    capped_under: str = ""  # the grant's id
    limits: Mapping[str, int] = field(default_factory=dict)
    held_mib: dict[str, int] = field(default_factory=dict)  # by a capped pod, which a lower limit takes nothing from
    pid: int = field(default_factory=lambda: next(_pids))
    mode: Mode = Mode.AWAKE
    state: ProcessState = ProcessState.RUNNING
    on_kill: Callable[[], None] = lambda: None
    changed: Wakeup = field(default_factory=Wakeup)
    maxima: Mapping[str, int] = field(default_factory=dict)  # of an elastic pod
    highs_mib: dict[str, int] = field(default_factory=dict)  # since the node agent last asked
    is_allocating: bool = True  # what it `uses` has changed, and it has neither got that nor been refused it
    allocated: Wakeup = field(default_factory=Wakeup)

    @property
    def on_card(self) -> bool:
        return self.running and self.state is not ProcessState.CHECKPOINTED

    @property
    def has_a_call(self) -> bool:
        """A pod that is not idle makes CUDA calls all the time, and an idle elastic one when what it `uses` changes."""
        return self.running and (not self.workload.idle or (bool(self.maxima) and self.is_allocating))

    @property
    def works(self) -> bool:
        return self.running and self.state is ProcessState.RUNNING and not self.workload.idle

    def start(self) -> None:
        """In a parked pod, a new process waits at its first allocation."""
        self.running = True
        self.state = ProcessState.RUNNING if self.mode is Mode.AWAKE else ProcessState.CHECKPOINTED
        self.allocate()

    def allocate(self) -> None:
        self.is_allocating = True
        self.changed.set()
        self.allocated.set()


class SimulatedMachine:
    """The `Machine` and the `Caps` of a simulated node."""

    available = True

    def __init__(self, node: str, *, with_instances: bool = False) -> None:
        self._node, self._with_instances = node, with_instances
        self.description = Description()
        self.processes: dict[str, Processes] = {}  # by pod UID
        self._when_empty: tuple[Description, Sequence[CardReading]] | None = None

    async def probe(self) -> Sequence[CardReading]:
        if self.description.fault == PROBE_FAILED:
            raise ProbeFailed("the simulated driver does not answer")
        if self.processes:
            return self._read_all()
        # One process plays thousands of nodes, and most of them are empty.
        if self._when_empty is None or self._when_empty[0] is not self.description:
            self._when_empty = self.description, self._read_all()
        return self._when_empty[1]

    async def live_pods(self) -> AbstractSet[str]:
        return set(self.processes)

    def set_limits(self, grant_id: str, limits: Mapping[str, int], maxima: Mapping[str, int]) -> None:
        if processes := self.capped_under(grant_id):
            processes.is_allocating |= maxima != processes.maxima
            processes.limits, processes.maxima = limits, maxima
            processes.allocated.set()

    def use(self, grant_id: str, *, highest: bool) -> Use | None:
        if (pod := self.capped_under(grant_id)) is None:
            return None
        used = dict(self.counted(grant_id) or {})
        if highest:
            used, pod.highs_mib = {uuid: max(mib, pod.highs_mib.get(uuid, 0)) for uuid, mib in used.items()}, {}
        return Use(used, used)

    def need(self, grant_id: str) -> Need | None:
        pod = self.capped_under(grant_id)
        if pod is None or not (pod.is_allocating and pod.on_card) or pod.workload.bypasses_cap:
            return None
        cards = {card_uuid(self._node, index): card for index, card in enumerate(self.description.cards)}
        wanted = ((uuid, _wanted_mib(pod, uuid, cards[uuid])) for uuid in pod.maxima if uuid in cards)
        need = next((Need(uuid, mib) for uuid, mib in wanted if pod.limits[uuid] < mib <= pod.maxima[uuid]), None)
        pod.is_allocating = need is not None
        self.counted(grant_id)  # it takes what it has been allowed
        return need

    async def wait_for_hold(self, grant_id: str) -> None:
        pod = self.capped_under(grant_id)
        await (pod or Processes()).allocated.wait(math.inf if pod else RECHECK)

    def answer(self, grant_id: str, need: Need, refusal: str) -> None:
        if refusal and (pod := self.capped_under(grant_id)):
            pod.is_allocating = False

    def counted(self, grant_id: str) -> Mapping[str, int] | None:
        if (processes := self.capped_under(grant_id)) is None:
            return None
        cards = {card_uuid(self._node, index): card for index, card in enumerate(self.description.cards)}
        counting = processes.on_card and not processes.workload.bypasses_cap
        return {
            uuid: _used_mib(processes, uuid, cards[uuid]) for uuid in processes.limits if counting and uuid in cards
        }

    def refusals(self, grant_id: str) -> int:
        """A pod that wants more than its cap tries once between two probes."""
        if (pod := self.capped_under(grant_id)) is None or not pod.on_card or pod.workload.bypasses_cap:
            return 0
        cards = {card_uuid(self._node, index): card for index, card in enumerate(self.description.cards)}
        return sum(_wanted_mib(pod, uuid, cards[uuid]) > mib for uuid, mib in pod.limits.items() if uuid in cards)

    def has_worked(self, grant_id: str) -> bool | None:
        if (pod := self.capped_under(grant_id)) is None:
            return None
        return pod.works and not pod.workload.bypasses_cap

    def capped_under(self, grant_id: str) -> Processes | None:
        return next((process for process in self.processes.values() if process.capped_under == grant_id), None)

    def _read_all(self) -> Sequence[CardReading]:
        return [reading for index, card in enumerate(self.description.cards) for reading in self._read_gpu(index, card)]

    def _read_gpu(self, index: int, card: CardSpec) -> Iterator[CardReading]:
        uuid = card_uuid(self._node, index)
        if not card.mig:
            others = enumerate(self.description.cards)
            links = {at: card.link_to(other) for at, other in others if at != index} if card.is_linked else {}
            yield replace(self._read(uuid, index, card), links=links_from(links))
            return
        yield CardReading(uuid, index, card.model, 0, 0, Health.EXCLUDED, "MIG mode is on", used_mib=None, pods=None)
        for number, profile in enumerate(card.mig if self._with_instances else ()):
            own = "MIG" + card_uuid(f"{self._node}/{index}/{profile}", number).removeprefix("GPU")
            reading = self._read(own, index, CardSpec(f"{card.model} MIG {profile}", profile_mib(profile)))
            yield replace(
                reading, index=instance_index(index, number), instance=Instance(uuid, profile, card.memory_mib)
            )

    def _read(self, uuid: str, index: int, card: CardSpec) -> CardReading:
        identity = uuid, index, card.model, card.memory_mib, card.memory_mib
        if index in self.description.failed_cards:
            return CardReading(*identity, Health.FAILED, "the simulated card is lost", used_mib=None, pods=None)
        pods = {
            uid: PodUse(
                _used_mib(processes, uuid, card),
                busy=processes.works and not processes.workload.only_copies,
                utilisation=processes.workload.utilisation if processes.works else 0,
            )
            for uid, processes in self.processes.items()
            if processes.on_card and _is_on(processes, uuid, index)
        }
        used = self.description.host_uses_mib.get(index, 0) + sum(use.memory_mib or 0 for use in pods.values())
        percent = min(sum(use.utilisation for use in pods.values()), 100)
        return CardReading(
            *identity, used_mib=min(used, card.memory_mib), pods=pods, driver=DRIVER, utilisation=percent
        )


def _is_on(processes: Processes, uuid: str, index: int) -> bool:
    """A pod that uses memory without a grant has bypassed the scheduler, and takes the first card."""
    if processes.granted_mib:
        return uuid in processes.granted_mib
    return index == 0 and processes.workload.uses is not None


def _used_mib(processes: Processes, uuid: str, card: CardSpec) -> int:
    """A capped pod gets as much of what it wants as its limit allows, and keeps trying for the rest."""
    wanted = _wanted_mib(processes, uuid, card)
    if uuid not in processes.limits or processes.workload.bypasses_cap:
        return wanted
    processes.held_mib[uuid] = min(wanted, max(processes.held_mib.get(uuid, 0), processes.limits[uuid]))
    processes.highs_mib[uuid] = max(processes.held_mib[uuid], processes.highs_mib.get(uuid, 0))
    return processes.held_mib[uuid]


def _wanted_mib(processes: Processes, uuid: str, card: CardSpec) -> int:
    uses = processes.workload.uses
    if uses is None:
        limit = processes.limits.get(uuid, NO_LIMIT_MIB)
        return processes.granted_mib[uuid] if limit == NO_LIMIT_MIB else limit
    return math.ceil(card.memory_mib * uses.percent / 100) if uses.percent else uses.mib or 0
