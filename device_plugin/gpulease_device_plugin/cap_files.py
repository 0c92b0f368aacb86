"""The two files through which the plugin and the cap's library speak. device_plugin/cap/count.c is the other side.

A pod can only read them, so the plugin never parses what a tenant wrote. A running container keeps the library that it
started with, so both formats must stay as they are.
"""

import fcntl
import mmap
import os
import struct
from collections.abc import Mapping
from pathlib import Path

from gpulease.model.parsing import MAX_GPUS

LIMITS, COUNT = "limits", "count"

_FORMAT = 1
_HEADER = struct.Struct("=4I48s384s")  # format, cards, parked, reserved, the grant's id, the pod
_CARD = struct.Struct("=48sQQ")  # UUID, the limit, the size to show
_SIZE = _HEADER.size + MAX_GPUS * _CARD.size
_FLOCK = struct.Struct("hhqqi0q")
_PLACE, _REGION = 1 << 32, 1 << 56
# A pod can take as many locks as it likes, and must not keep the plugin counting them.
_MOST_PROCESSES = 1024


def create(folder: Path, grant_id: str, pod: str, limits_mib: Mapping[str, int]) -> None:
    """Makes what is missing, or what a crash left unfinished. `pod` is how the library's advice names it."""
    folder.mkdir(exist_ok=True)
    for name in (COUNT, LIMITS):
        if not (folder / name).exists():
            (folder / name).touch()
            (folder / name).chmod(0o644)
    if not _uuids(folder):
        header = _HEADER.pack(_FORMAT, len(limits_mib), 0, 0, grant_id.encode(), pod.encode())
        cards = b"".join(_CARD.pack(uuid.encode(), mib << 10, mib << 10) for uuid, mib in limits_mib.items())
        with (folder / LIMITS).open("r+b") as file:
            file.write((header + cards).ljust(_SIZE, b"\0"))


def set_limits(folder: Path, limits_mib: Mapping[str, int]) -> None:
    """In place, and each figure in one store, since processes read them at any moment."""
    uuids = _uuids(folder)
    with (
        (folder / LIMITS).open("r+b") as file,
        mmap.mmap(file.fileno(), _SIZE) as mapped,
        memoryview(mapped).cast("Q") as words,
    ):
        for index, uuid in enumerate(uuids):
            end = (_HEADER.size + (index + 1) * _CARD.size) // words.itemsize
            words[end - 2] = words[end - 1] = limits_mib.get(uuid, 0) << 10


def counted_mib(folder: Path) -> dict[str, int] | None:
    """What the pod's processes have charged, by card. None if that cannot be told."""
    descriptor = os.open(folder / COUNT, os.O_RDONLY)
    try:
        sums = {uuid: _locked_kib(descriptor, (index + 1) * _REGION) for index, uuid in enumerate(_uuids(folder))}
    finally:
        os.close(descriptor)
    return (
        {uuid: -(-kib // 1024) for uuid, kib in sums.items() if kib is not None}
        if sums and None not in sums.values()
        else None
    )


def _uuids(folder: Path) -> list[str]:
    content = (folder / LIMITS).read_bytes()
    count = _HEADER.unpack_from(content)[1] if len(content) == _SIZE else 0
    return [
        uuid.rstrip(b"\0").decode() for uuid, *_ in _CARD.iter_unpack(content[_HEADER.size :][: count * _CARD.size])
    ]


def _locked_kib(descriptor: int, region: int) -> int | None:
    """A query names any one lock in its range, so both sides of that are searched."""
    kib, ranges = 0, [(region, region + _REGION)]
    for _ in range(2 * _MOST_PROCESSES + 1):
        start, end = ranges.pop()
        query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, end - start, 0)
        kind, _, found, length, _ = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_GETLK, query))
        if kind != fcntl.F_UNLCK:
            if found < start or length <= 0:
                return None
            kib, place = kib + length - 1, found - found % _PLACE
            ranges += [(low, high) for low, high in ((start, place), (place + _PLACE, end)) if low < high]
        if not ranges:
            return kib
    return None
