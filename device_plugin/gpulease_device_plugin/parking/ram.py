"""Whether there is host RAM for a copy of GPU memory. The copy is charged to the cgroup of the process that owns it."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from gpulease_device_plugin.hardware.processes import pod_uid

_MIB = 1 << 20
# Above any usual threshold at which the kubelet evicts for memory.
_NODE_RESERVE_MIB = 1024
# On the one card that was measured, a copy took up to 0.7% more than it held.
_OVERHEAD, _FIXED_MIB = 1.01, 16
# The limit, the use, and the part of that use which the kernel drops at once; for cgroup v2 and for v1.
_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def shortage(mib_by_pid: Mapping[int, int], promised_mib: int, proc: Path, cgroups: Path) -> str:
    """Says why the RAM would not hold these processes' GPU memory, or nothing if it would.

    `promised_mib` is about to be taken by other pods. Raises OSError.
    """
    needs: Counter[Path] = Counter()
    copies = {pid: round(mib * _OVERHEAD) + _FIXED_MIB for pid, mib in mib_by_pid.items() if mib}
    for pid, mib in copies.items():
        own = _folder(cgroups, (proc / f"{pid}/cgroup").read_text())
        needs.update({folder: mib for folder in (own, *own.parents) if folder.is_relative_to(cgroups)})
    for folder, mib in needs.items():
        in_pod = pod_uid(str(folder)) is not None
        if _free_mib(folder) < mib + (0 if in_pod else promised_mib):
            if in_pod:
                return "its memory limit leaves no room for a copy of its GPU memory; raise resources.limits.memory"
            return "the node's pods have too little RAM left for a copy of its GPU memory"
    available_mib = _figures(proc / "meminfo")["MemAvailable:"] // 1024
    if copies and available_mib < sum(copies.values()) + promised_mib + _NODE_RESERVE_MIB:
        return "the node has too little RAM left for a copy of its GPU memory"
    return ""


@lru_cache(maxsize=1024)
def _folder(cgroups: Path, listing: str) -> Path:
    """In a cgroup namespace of our own, a path starts with `..` in place of the folders that it shares with ours."""
    paths = {controllers: path for _, controllers, path in (line.split(":", 2) for line in listing.splitlines())}
    root, path = (cgroups / "memory", paths["memory"]) if "memory" in paths else (cgroups, paths[""])
    known = Path(*(part for part in Path(path).parts[1:] if part != ".."))
    if ".." not in Path(path).parts:
        return root / known
    for folder in root.glob("**/"):
        if (folder / known).is_dir():
            return folder / known
    raise FileNotFoundError(f"no cgroup {path} in {cgroups}")


def _free_mib(folder: Path) -> float:
    for limit_file, use_file, droppable in _FILES:
        if (folder / limit_file).exists() and (limit := (folder / limit_file).read_text().strip()) != "max":
            used = int((folder / use_file).read_text()) - _figures(folder / "memory.stat")[droppable]
            return (int(limit) - used) / _MIB
    if not folder.is_dir():
        raise FileNotFoundError(f"no cgroup {folder}")
    return float("inf")


def _figures(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, file.read_text().splitlines())}
