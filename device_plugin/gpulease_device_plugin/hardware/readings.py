"""From what the driver says to what it means: capacity, health, and each pod's use. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gpulease.model.card import Health, Instance, instance_index
from gpulease.settings import Settings
from gpulease_device_plugin.hardware.nvml import CardFacts, GpuProcess
from gpulease_device_plugin.hardware.xids import Fault
from gpulease_device_plugin.machine import CardReading, PodUse, margin_mib

Owners = Mapping[int, str | None]  # pod UID by pid; None for a process of the host


def reading_of(
    index: int, facts: CardFacts, owners: Owners | None, xid_fault: Fault | None, settings: Settings, host_mib: int
) -> CardReading:
    total, capacity, used = _sizes(facts, settings, host_mib)
    health, reason = _health(facts, total, capacity, xid_fault)
    return CardReading(
        facts.uuid,
        index,
        facts.model,
        total,
        capacity,
        health,
        reason,
        used,
        _pods(facts, owners),
        facts.minor,
        facts.driver,
        utilisation=min(sum((facts.busy_pids or {}).values()), 100),
    )


def instances_of(
    index: int, parent: CardFacts, owners: Owners | None, xid_fault: Fault | None, settings: Settings
) -> Iterator[CardReading]:
    """A fault of the GPU is a fault of each of its instances. Where its size is hidden, theirs together stand in."""
    laid_out_mib = {facts.instance_ids[0]: facts.memory.total_mib for facts in parent.instances or () if facts.memory}
    parent_mib = parent.memory.total_mib if parent.memory else sum(laid_out_mib.values())
    for number, facts in enumerate(parent.instances or ()):
        facts = replace(facts, needs_recovery=parent.needs_recovery, minor=parent.minor, driver=parent.driver)
        reading = reading_of(instance_index(index, number), facts, owners, xid_fault, settings, 0)
        instance = Instance(parent.uuid, facts.model.rpartition(" ")[2], max(parent_mib, reading.total_mib))
        yield replace(reading, instance=instance, instance_ids=facts.instance_ids)


def unreadable(last: CardReading, health: Health, reason: str) -> CardReading:
    """A card that gives no answer keeps its name and size. If it was Failed or Excluded, it stays so."""
    if health is Health.UNKNOWN and last.health in (Health.FAILED, Health.EXCLUDED):
        health, reason = last.health, last.reason
    return replace(last, health=health, reason=reason, used_mib=None, pods=None, utilisation=0)


def _sizes(facts: CardFacts, settings: Settings, host_mib: int) -> tuple[int, int, int | None]:
    if facts.mig:
        return 0, 0, None
    if memory := facts.memory:
        return memory.total_mib, max(0, memory.total_mib - memory.reserved_mib - margin_mib(settings)), memory.used_mib
    used = None if facts.processes is None else _memory_of(list(facts.processes))
    return host_mib if settings.unified_memory_mib else 0, min(settings.unified_memory_mib, host_mib), used


def _health(facts: CardFacts, total: int, capacity: int, xid_fault: Fault | None) -> tuple[Health, str]:
    if facts.mig and facts.instances is None:
        return Health.EXCLUDED, "MIG mode is on; turn it off, or set mig.enabled to use its instances"
    if facts.mig:
        return (
            Health.EXCLUDED,
            f"MIG mode is on, {'so its instances are the cards' if facts.instances else 'with no instance'}",
        )
    if not total:
        return Health.EXCLUDED, "the card shares the host's memory; set unifiedMemoryMiB to the size to grant"
    if xid_fault:
        return xid_fault
    if facts.needs_recovery:
        return Health.UNKNOWN, "the driver asks for a reset; drain the card and reset it"
    if not capacity:
        return Health.EXCLUDED, "the margin leaves no memory; lower marginMiB"
    return Health.HEALTHY, ""


def _pods(facts: CardFacts, owners: Owners | None) -> dict[str, PodUse] | None:
    if facts.processes is None or owners is None:
        return None
    busy_pids = facts.busy_pids or {}
    if any(pid not in owners for pid in busy_pids.keys() | {process.pid for process in facts.processes}):
        return None  # it could be any pod's, and a pod that is left out would pass for idle
    by_pod: defaultdict[str | None, list[GpuProcess]] = defaultdict(list)
    for process in facts.processes:
        by_pod[owners[process.pid]].append(process)
    busy_pods = Counter[str | None]()
    for pid, percent in busy_pids.items():
        busy_pods[owners[pid]] += percent
    return {
        pod: PodUse(
            _memory_of(by_pod[pod]), True if pod in busy_pods else _quiet(facts, by_pod[pod]), min(busy_pods[pod], 100)
        )
        for pod in by_pod.keys() | busy_pods.keys()
        if pod is not None
    }


def _quiet(facts: CardFacts, processes: list[GpuProcess]) -> bool | None:
    """What `busy` is for a pod without samples: False only if its work would have shown up."""
    return None if facts.busy_pids is None or any(process.through_mps for process in processes) else False


def _memory_of(processes: list[GpuProcess]) -> int | None:
    sizes = [process.memory_mib for process in processes if process.memory_mib is not None]
    return sum(sizes) if len(sizes) == len(processes) else None
