"""The files through which the plugin and the cap's library speak. device_plugin/cap/pod.h is the other side.

A pod can only read the files. Of its pipes, `highs` has pairs of numbers, and the bytes in the others are only counted.
 A running container keeps the library that it started with, so the formats must stay.
"""

import fcntl
import mmap
import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum
from io import FileIO
from pathlib import Path
from typing import Literal, NamedTuple

from gpulease.model.parsing import MAX_GPUS
from gpulease_device_plugin.machine import SLACK_MIB, Mode, UnnamedProcess

LIBRARY, LIMITS, COUNT, ANSWERS = "libgpulease.so", "limits", "count", "answers"
# The library writes a byte to these pipes: for a refusal, for a second with GPU work, and when a call begins to wait.
REFUSALS, WORK, WAKES = "refusals", "work", "wakes"
# And to this one when it holds an allocation. To the last it writes a card and the MiB that the pod has held there.
HOLDS, HIGHS = "holds", "highs"
_PIPES = REFUSALS, WORK, WAKES, HOLDS, HIGHS
_PIPE_SIZE = 1 << 16
_HIGH = struct.Struct("=II")

_FORMAT = 1
_HEADER = struct.Struct("=4I48s384s")  # format, cards, mode, slack, the grant's id, the pod
_MODE_WORD, _SLACK_WORD = 2, 3
_CARD = struct.Struct("=48sQQ")  # UUID, the limit, the size to show
_SIZE = _HEADER.size + MAX_GPUS * _CARD.size
_ANSWERS = struct.Struct(f"=4I{MAX_GPUS}Q512s")  # refusals, promises, is elastic, unused, the refused KiB by card, why
_REFUSALS_WORD, _PROMISES_WORD, _ELASTIC_WORD = range(3)
_FLOCK = struct.Struct("hhqqi0q")
# The layout of the locks on `count`, which device_plugin/cap/count.c explains.
_PLACE, _REGION, _MOST_PLACES = 1 << 32, 1 << 56, 1 << 16
_NEEDS = (MAX_GPUS + 1) * _REGION
# A pod can take as many locks as it likes, and must not keep the plugin counting them.
_MOST_PROCESSES = 1024


class Flag(IntEnum):
    """What a process can tell, by the byte of `count` that it locks for it."""

    A_CALL_WAITS = 0
    HAS_MANAGED_MEMORY = 2
    SHARES_MEMORY = 4
    HAS_DRIVER_HOST_MEMORY = 6
    CALLS_ARE_UNSEEN = 8
    HAS_UNFINISHED_ALLOCATION = 10


class _Lock(NamedTuple):
    """A lock on `count`. The pid is -1 for one that belongs to an open file, and not to a process."""

    start: int
    length: int
    pid: int


def create(folder: Path, grant_id: str, pod: str, limits_mib: Mapping[str, int], mode: Mode = Mode.AWAKE) -> None:
    """Makes what is missing, or what a crash left unfinished. `pod` is how the library's advice names it."""
    folder.mkdir(exist_ok=True)
    for name in (COUNT, LIMITS):
        if not (folder / name).exists():
            (folder / name).touch()
            (folder / name).chmod(0o644)
    if not _uuids(folder):
        (folder / ANSWERS).write_bytes(bytes(_ANSWERS.size))
        (folder / ANSWERS).chmod(0o644)
        for name in _PIPES:
            if not (folder / name).exists():
                os.mkfifo(folder / name)
            (folder / name).chmod(0o666)
        header = _HEADER.pack(_FORMAT, len(limits_mib), mode, 0, grant_id.encode(), pod.encode())
        cards = b"".join(_CARD.pack(uuid.encode(), mib << 10, mib << 10) for uuid, mib in limits_mib.items())
        with (folder / LIMITS).open("r+b") as file:
            file.write((header + cards).ljust(_SIZE, b"\0"))


def files_in(folder: Path) -> list[Path]:
    """What a container needs beside the library. `limits` is last, since the library takes it to mean all are there."""
    return [folder / name for name in (COUNT, ANSWERS, *_PIPES, LIMITS) if (folder / name).exists()]


def has_first_library(folder: Path) -> bool:
    """Whether the pod was started with the library of release 5ffce4e, which had only the pipe `refusals`."""
    return not (folder / WAKES).exists()


def open_pipe(path: Path) -> FileIO:
    """A pipe keeps its bytes only while somebody has it open, so what is written while the plugin is down is lost."""
    return FileIO(os.open(path, os.O_RDWR | os.O_NONBLOCK))


def drain(pipe: FileIO) -> int:
    """Returns how many bytes were in it."""
    return len(pipe.read(_PIPE_SIZE) or b"")


def is_whole(folder: Path) -> bool:
    return (folder / LIMITS).exists() and (folder / LIMITS).stat().st_size == _SIZE


def set_limits(folder: Path, limits_mib: Mapping[str, int], maxima_mib: Mapping[str, int] | None = None) -> None:
    """An elastic pod is shown its maxima, unless its library is too old to grow."""
    uuids, can_grow = _uuids(folder), (folder / ANSWERS).exists()
    shown_mib = maxima_mib if maxima_mib and can_grow else {}
    if can_grow:
        with _words(folder / ANSWERS, "I") as words:
            words[_ELASTIC_WORD] = bool(maxima_mib)
    with _words(folder / LIMITS, "Q") as words:
        for index, uuid in enumerate(uuids):
            end, limit = (_HEADER.size + (index + 1) * _CARD.size) // words.itemsize, limits_mib.get(uuid, 0)
            words[end - 2], words[end - 1] = limit << 10, max(limit, shown_mib.get(uuid, 0)) << 10


def needs_kib(folder: Path) -> dict[str, int]:
    """By card, the lowest limit that a held allocation waits for."""
    needs = {}
    with (folder / COUNT).open("rb", buffering=0) as file:
        for index, uuid in enumerate(_uuids(folder)):
            start = _NEEDS + index * _PLACE
            end = start + _PLACE
            for _ in range(_MOST_PROCESSES):
                if end <= start or (lock := _lock_in(file.fileno(), start, end)) is None:
                    break
                needs[uuid], end = max(lock.start - start, 0), lock.start
    return needs


def promise(folder: Path) -> None:
    """Tells the held allocations that room is on its way, so that they go on waiting."""
    with _words(folder / ANSWERS, "I") as words:
        words[_PROMISES_WORD] = (words[_PROMISES_WORD] + 1) % 2**32


def refuse(folder: Path, uuid: str, need_kib: int, why: str) -> None:
    """Ends the held allocations that need this much on this card, or more."""
    refused = [need_kib if known == uuid else 0 for known in _uuids(folder)]
    answers = _ANSWERS.pack(
        0, 0, 0, 0, *refused, *[0] * (MAX_GPUS - len(refused)), why.encode("ascii", "replace")[:511]
    )
    with _words(folder / ANSWERS, "I") as words:
        words[4:] = memoryview(answers).cast("I")[4:]
        words[_REFUSALS_WORD] = (words[_REFUSALS_WORD] + 1) % 2**32


def highs_mib(folder: Path, pipe: FileIO) -> dict[str, int]:
    """By card, the most that the library has told of since the last call. The pod could write anything there."""
    content, highs = pipe.read(_PIPE_SIZE) or b"", dict[int, int]()
    for index, mib in _HIGH.iter_unpack(content[: len(content) - len(content) % _HIGH.size]):
        highs[index] = max(mib, highs.get(index, 0))
    return {uuid: highs[index] for index, uuid in enumerate(_uuids(folder) if highs else ()) if index in highs}


def set_mode(folder: Path, mode: Mode) -> None:
    with _words(folder / LIMITS, "I") as words:
        words[_SLACK_WORD] = SLACK_MIB << 10
        words[_MODE_WORD] = mode


def mode_of(folder: Path) -> Mode:
    with _words(folder / LIMITS, "I") as words:
        return Mode(words[_MODE_WORD])


def counted_mib(folder: Path) -> dict[str, int] | None:
    """What the pod's processes have charged, by card. None if that cannot be told."""
    charges = _charges(folder)
    return (
        {uuid: mib_up(sum(place.length - 1 for place in places)) for uuid, places in charges.items()}
        if charges
        else None
    )


def mib_by_pid(folder: Path) -> dict[int, int] | None:
    """A process keeps its place when it has given everything up, so parked ones are listed too.

    None if that cannot be told. Raises UnnamedProcess.
    """
    if (charges := _charges(folder)) is None:
        return None
    sums: dict[int, int] = {}
    with (folder / COUNT).open("rb", buffering=0) as file:
        for place in (place for places in charges.values() for place in places):
            pid = _holder_of(file.fileno(), place)
            sums[pid] = sums.get(pid, 0) + place.length - 1
    # The kernel gives 0 for a process that we cannot see, and -1 for a lock that has no process.
    return {pid: mib_up(kib) for pid, kib in sums.items()} if min(sums, default=1) > 0 else None


def is_up(folder: Path, flag: Flag) -> bool:
    with (folder / COUNT).open("rb", buffering=0) as file:
        return _lock_in(file.fileno(), flag, flag + 1) is not None


@contextmanager
def _words(path: Path, kind: Literal["I", "Q"]) -> Iterator[memoryview]:
    """Maps a file to change it in place. Each figure is one store, since processes read them at any moment."""
    with (
        path.open("r+b") as file,
        mmap.mmap(file.fileno(), 0) as mapped,
        memoryview(mapped).cast(kind) as words,
    ):
        yield words


def mib_up(kib: int) -> int:
    return -(-kib // 1024)


def _holder_of(descriptor: int, place: _Lock) -> int:
    """The library of release 5ffce4e has no name beside its place, since its locks tell their process themselves."""
    if place.pid != -1:
        return place.pid
    region, offset = divmod(place.start, _REGION)
    name_at = region * _PLACE + offset // _PLACE + _MOST_PLACES
    if (name := _lock_in(descriptor, name_at, name_at + 1)) is None:
        raise UnnamedProcess("a process in it is ending, or has closed the cap's file since its last CUDA call")
    return name.pid


def _charges(folder: Path) -> dict[str, list[_Lock]] | None:
    """Each process's place, by card."""
    with (folder / COUNT).open("rb", buffering=0) as file:
        found = {uuid: _places(file.fileno(), (index + 1) * _REGION) for index, uuid in enumerate(_uuids(folder))}
    whole = {uuid: held for uuid, held in found.items() if held is not None}
    return whole if whole and len(whole) == len(found) else None


def _uuids(folder: Path) -> list[str]:
    content = (folder / LIMITS).read_bytes()
    count = _HEADER.unpack_from(content)[1] if len(content) == _SIZE else 0
    return [
        uuid.rstrip(b"\0").decode(errors="replace")
        for uuid, *_ in _CARD.iter_unpack(content[_HEADER.size :][: count * _CARD.size])
    ]


def _places(descriptor: int, region: int) -> list[_Lock] | None:
    """A query names any one lock in its range, so both sides of that are searched."""
    held, ranges = [], [(region, region + _REGION)]
    for _ in range(2 * _MOST_PROCESSES + 1):
        start, end = ranges.pop()
        if lock := _lock_in(descriptor, start, end):
            if lock.start < start or lock.length <= 0:
                return None
            held.append(lock)
            place = lock.start - lock.start % _PLACE
            ranges += [(low, high) for low, high in ((start, place), (place + _PLACE, end)) if low < high]
        if not ranges:
            return held
    return None


def _lock_in(descriptor: int, start: int, end: int) -> _Lock | None:
    query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, end - start, 0)
    kind, _, found, length, pid = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_GETLK, query))
    return None if kind == fcntl.F_UNLCK else _Lock(found, length, pid)
