"""Every call into NVML. They all block, for ever if the driver hangs, so only a Worker may make them."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any

import pynvml
from msgspec import Struct
from msgspec.structs import replace

from gpulease.model.links import Link

MIB = 1 << 20
_RECOVERY_ACTION_FIELD = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older bindings lack
_MAX_EVENTS_PER_READING = 1000
_UNSUPPORTED = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)


class MemoryInfo(Struct, frozen=True):
    """A card's memory. `used_mib` leaves out the driver's reserve."""

    total_mib: int
    reserved_mib: int
    used_mib: int


class GpuProcess(Struct, frozen=True):
    """A process on a card, by its pid on the host."""

    pid: int
    memory_mib: int | None
    through_mps: bool  # its work is then counted as the MPS server's


class CardFacts(Struct, frozen=True):
    """What the driver says of one card. None means that it cannot tell."""

    uuid: str
    model: str
    mig: bool = False
    memory: MemoryInfo | None = None
    processes: tuple[GpuProcess, ...] | None = None
    # Those that did any work since the last reading, each with the percent of the time that its kernels ran.
    busy_pids: Mapping[int, int] | None = None
    needs_recovery: bool = False

    minor: int | None = None
    driver: str = ""
    instances: "tuple[CardFacts, ...] | None" = None  # of a GPU in MIG mode, if they are used
    instance_ids: tuple[int, ...] = ()


class Driver:
    """One session with NVML."""

    def __init__(self, on_xid: Callable[[str, int], None], load: Callable[[], object]) -> None:
        """`on_xid(uuid, xid)` is called in the reading thread, even if the rest of that reading fails.

        `load` may load the library from where pynvml would not look.
        """
        self._on_xid, self._load = on_xid, load
        self._version = ""
        self._open = False
        self._event_sets: dict[str, Any] = {}
        self._sampled_until: dict[str, int] = {}

    def count(self) -> int:
        if not self._open:
            self._load()
            pynvml.nvmlInit()
            self._open = True
            self._version = _optional(pynvml.nvmlSystemGetDriverVersion) or ""
        return int(pynvml.nvmlDeviceGetCount())

    def close(self) -> None:
        """Let go of the driver, so that the next `count` starts afresh."""
        for uuid in list(self._event_sets):
            self._unsubscribe(uuid)
        if self._open:
            self._open = False
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()

    def read(self, index: int, *, with_instances: bool) -> CardFacts:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid, model = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
        if (mig := _mig_enabled(handle)) and not with_instances:
            return CardFacts(uuid, model, mig=True)
        self._collect_xids(uuid, handle)
        if mig:
            minor = _optional(pynvml.nvmlDeviceGetMinorNumber, handle)
            parent = CardFacts(uuid, model, True, needs_recovery=_needs_recovery(handle), minor=minor)
            return replace(parent, memory=_parent_memory(handle), driver=self._version, instances=_instances(handle))
        return CardFacts(
            uuid,
            model,
            memory=_memory(handle),
            processes=_processes(handle),
            busy_pids=self._busy_pids(uuid, handle),
            needs_recovery=_needs_recovery(handle),
            minor=_optional(pynvml.nvmlDeviceGetMinorNumber, handle),
            driver=self._version,
        )

    def processes(self, index: int) -> tuple[GpuProcess, ...] | None:
        return _processes(pynvml.nvmlDeviceGetHandleByIndex(index))

    def links(self, indexes: Sequence[int]) -> dict[int, dict[int, Link]]:
        handles = {index: pynvml.nvmlDeviceGetHandleByIndex(index) for index in indexes}
        found: dict[int, dict[int, Link]] = {index: {} for index in indexes}
        for one, other in combinations(indexes, 2):
            found[one][other] = found[other][one] = _link(handles[one], handles[other])
        return found

    def _collect_xids(self, uuid: str, handle: Any) -> None:
        """The driver queues events, so emptying the queue at each reading needs no waiting thread."""
        if uuid not in self._event_sets and not self._subscribe(uuid, handle):
            return
        try:
            for _ in range(_MAX_EVENTS_PER_READING):
                self._on_xid(uuid, int(pynvml.nvmlEventSetWait(self._event_sets[uuid], 0).eventData))
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_TIMEOUT:
                # The wait also fails when another card is sick. The calls that follow tell how this one is.
                self._unsubscribe(uuid)

    def _subscribe(self, uuid: str, handle: Any) -> bool:
        xid_events = pynvml.nvmlEventTypeXidCriticalError
        if not (_optional(pynvml.nvmlDeviceGetSupportedEventTypes, handle) or 0) & xid_events:
            return False
        self._event_sets[uuid] = pynvml.nvmlEventSetCreate()
        try:
            pynvml.nvmlDeviceRegisterEvents(handle, xid_events, self._event_sets[uuid])
        except pynvml.NVMLError as error:
            self._unsubscribe(uuid)
            if error.value not in _UNSUPPORTED:
                raise
        return uuid in self._event_sets

    def _unsubscribe(self, uuid: str) -> None:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlEventSetFree(self._event_sets.pop(uuid))

    def _busy_pids(self, uuid: str, handle: Any) -> dict[int, int] | None:
        started = time.time_ns() // 1000
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(handle, self._sampled_until.get(uuid, 0))
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NOT_FOUND:  # which says that no process did anything
                return None
            samples = []
        self._sampled_until[uuid] = started
        percents = defaultdict[int, list[int]](list)
        for sample in samples:
            if sample.smUtil or sample.memUtil or sample.encUtil or sample.decUtil:
                percents[sample.pid].append(sample.smUtil)
        return {pid: sum(own) // len(own) for pid, own in percents.items()}


def _optional(query: Callable[..., Any], *arguments: Any) -> Any:
    """Runs a query, or returns None where this card or driver does not have it."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _UNSUPPORTED:
            return None
        raise


def _mig_enabled(handle: Any) -> bool:
    current, _pending = _optional(pynvml.nvmlDeviceGetMigMode, handle) or (None, None)
    return bool(current == pynvml.NVML_DEVICE_MIG_ENABLE)


def _link(one: Any, other: Any) -> Link:
    """The peer-to-peer status also knows of NVLink through an NVSwitch, which no card's own links lead past."""
    over_nvlink = _optional(pynvml.nvmlDeviceGetP2PStatus, one, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    if over_nvlink == pynvml.NVML_P2P_STATUS_OK:
        return Link.NVLINK
    ancestor = _optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, one, other)
    if ancestor is None or ancestor > pynvml.NVML_TOPOLOGY_NODE:
        return Link.NONE
    return Link.SWITCH if ancestor <= pynvml.NVML_TOPOLOGY_MULTIPLE else Link.NUMA


def _instances(parent: Any) -> tuple[CardFacts, ...]:
    found = []
    for number in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(parent)):
        try:
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, number)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NOT_FOUND:
                raise
            continue
        ids = pynvml.nvmlDeviceGetGpuInstanceId(handle), pynvml.nvmlDeviceGetComputeInstanceId(handle)
        uuid, model = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
        found.append(CardFacts(uuid, model, memory=_memory(handle), processes=_processes(handle), instance_ids=ids))
    sharers = Counter(process.instance_ids[0] for process in found)
    return tuple(_own_part(process, sharers[process.instance_ids[0]]) for process in found)


def _own_part(instance: CardFacts, sharers: int) -> CardFacts:
    """The compute instances of one GPU instance each report all of its memory, so each gets an equal part."""
    if sharers == 1 or (memory := instance.memory) is None:
        return instance
    others_mib = memory.total_mib - (memory.total_mib - memory.reserved_mib) // sharers
    used_mib = sum(process.memory_mib or 0 for process in instance.processes or ())
    return replace(instance, memory=MemoryInfo(memory.total_mib, others_mib, used_mib))


def _memory(handle: Any) -> MemoryInfo | None:
    """An old driver does not tell its reserve, which then counts as used."""
    info = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    info = info or _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    if info is None or not info.total:
        return None
    reserved = getattr(info, "reserved", 0)
    return MemoryInfo(info.total // MIB, _mib_up(reserved), _mib_up(max(0, info.total - reserved - info.free)))


def _parent_memory(handle: Any) -> MemoryInfo | None:
    """Some versions of NVIDIA's container toolkit let a container read a GPU's MIG instances, but not the GPU."""
    try:
        return _memory(handle)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
            raise
        return None


def _processes(handle: Any) -> tuple[GpuProcess, ...] | None:
    try:
        direct = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        direct += _optional(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
        through_mps = _optional(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle) or []
    except pynvml.NVMLError:
        return None
    mps_pids = {process.pid for process in through_mps}
    # A process that both computes and draws is listed twice, each time with all of its memory.
    sizes = {process.pid: process.usedGpuMemory for process in direct + through_mps}
    return tuple(
        GpuProcess(pid, None if size is None else _mib_up(size), pid in mps_pids) for pid, size in sizes.items()
    )


def _needs_recovery(handle: Any) -> bool:
    try:
        (action,) = pynvml.nvmlDeviceGetFieldValues(handle, [_RECOVERY_ACTION_FIELD])
    except pynvml.NVMLError:
        return False  # most drivers in use predate this field
    return bool(action.nvmlReturn == pynvml.NVML_SUCCESS and action.value.uiVal)


def _mib_up(size: int) -> int:
    return -(-size // MIB)
