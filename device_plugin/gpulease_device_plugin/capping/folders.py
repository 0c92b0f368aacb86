"""The node's `Caps`: each grant's cap files, with a folder more for each container that has a part of its own."""

import asyncio
import contextlib
import math
import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from fractions import Fraction
from io import FileIO
from pathlib import Path

from gpulease.model.grant import Grant
from gpulease.model.request import Part
from gpulease.wakeup import Wakeup
from gpulease_device_plugin.capping import cap_files
from gpulease_device_plugin.capping.cap_files import Flag
from gpulease_device_plugin.capping.limits import first_mode, limits_of, maxima_of
from gpulease_device_plugin.machine import Need, ProbeFailed, Use

_WHICH = "which"
_LISTENED_TO = cap_files.REFUSALS, cap_files.WORK, cap_files.HOLDS, cap_files.HIGHS


class CapFolders:
    """It keeps the pods' pipes open, since a pipe drops what is written while nobody has it open."""

    def __init__(self, folder: Path, *, available: bool) -> None:
        self.available, self._folder = available, folder
        self._pipes: dict[str, dict[Path, FileIO]] = {}  # by grant id
        self._rings: dict[str, Wakeup] = {}  # by grant id, while `wait_for_hold` waits
        folder.mkdir(exist_ok=True)
        for pipe in folder.rglob(cap_files.REFUSALS):
            self._listen(pipe.relative_to(folder).parts[0], pipe.parent)

    def of(self, grant_id: str) -> list[Path]:
        """Returns the grant's folders, of which there are none until a capped container has been through the gate."""
        folder = self._folder / grant_id
        return [path for path in (folder, *sorted(folder.glob("*.part"))) if cap_files.is_whole(path)]

    def make(self, grant: Grant, part: Part | None) -> Path:
        """Creates what is missing of one container's files, and returns their folder."""
        files, others = self._folder / grant.id, self.of(grant.id)
        if part:
            (files := files / f"{part.container}.part").mkdir(parents=True, exist_ok=True)
            if not (files / _WHICH).is_symlink():
                (files / _WHICH).symlink_to(f"{part.first_card} {part.cards} {part.share}")
        if files not in others:
            mode = cap_files.mode_of(others[-1]) if others else first_mode(grant)
            limits = _own(files, limits_of(grant))
            cap_files.create(files, grant.id, f"pod/{grant.holder.name} -n {grant.holder.namespace}", limits, mode)
            cap_files.set_limits(files, limits, _own(files, maxima_of(grant)))
        self._listen(grant.id, files)
        return files

    def sweep(self, live_grants: Collection[str]) -> None:
        for folder in list(self._folder.iterdir()):
            if folder.name not in live_grants and folder.name not in self._rings:
                for pipe in self._pipes.pop(folder.name, {}).values():
                    pipe.close()
                shutil.rmtree(folder)

    def set_limits(self, grant_id: str, limits: Mapping[str, int], maxima: Mapping[str, int]) -> None:
        with probing():
            for folder in self.of(grant_id):
                cap_files.set_limits(folder, _own(folder, limits), _own(folder, maxima))

    def counted(self, grant_id: str) -> Mapping[str, int] | None:
        use = self.use(grant_id, highest=False)
        return use.used_mib if use else None

    def use(self, grant_id: str, *, highest: bool) -> Use | None:
        used, needed = Counter[str](), dict[str, int]()
        with probing():
            for folder in (folders := self.of(grant_id)):
                if (count := cap_files.counted_mib(folder)) is None:
                    raise ProbeFailed(f"the count of grant {grant_id} has locks that are not the cap's")
                pipe = self._pipes.get(grant_id, {}).get(folder / cap_files.HIGHS)
                highs = cap_files.highs_mib(folder, pipe) if highest and pipe else {}
                for uuid, mib in count.items():
                    used[uuid] += (most := max(mib, highs.get(uuid, 0)))
                    needed[uuid] = max(needed.get(uuid, 0), _grant_for(folder, most))
        return Use(dict(used), needed) if folders else None

    def need(self, grant_id: str) -> Need | None:
        with probing():
            return min((need for _, need, _ in self._needs(grant_id)), key=lambda need: need.mib, default=None)

    async def wait_for_hold(self, grant_id: str) -> None:
        """It also returns when one of the grant's containers starts, so that the next call listens to that too."""
        loop, pipes = asyncio.get_running_loop(), self._named(grant_id, cap_files.HOLDS)
        ring = self._rings[grant_id] = Wakeup()
        try:
            for pipe in pipes:
                loop.add_reader(pipe.fileno(), ring.set)
            await ring.wait(math.inf)
        finally:
            del self._rings[grant_id]
            for pipe in pipes:
                loop.remove_reader(pipe.fileno())
                cap_files.drain(pipe)

    def answer(self, grant_id: str, need: Need, refusal: str) -> None:
        with probing():
            for folder, own, own_kib in self._needs(grant_id):
                if not refusal:
                    cap_files.promise(folder)
                elif own.uuid == need.uuid and own.mib >= need.mib:
                    cap_files.refuse(folder, own.uuid, own_kib, refusal)

    def refusals(self, grant_id: str) -> int:
        return sum(map(cap_files.drain, self._named(grant_id, cap_files.REFUSALS)))

    def has_worked(self, grant_id: str) -> bool | None:
        if not (folders := self.of(grant_id)):
            return None
        with probing():
            unseen = any(cap_files.is_up(folder, Flag.CALLS_ARE_UNSEEN) for folder in folders)
        return sum(map(cap_files.drain, self._named(grant_id, cap_files.WORK))) > 0 or unseen

    def _needs(self, grant_id: str) -> Iterator[tuple[Path, Need, int]]:
        """Each folder's lowest need on each card, as a size of the grant and as the KiB of its own limit."""
        for folder in filter(lambda folder: (folder / cap_files.ANSWERS).exists(), self.of(grant_id)):
            for uuid, kib in cap_files.needs_kib(folder).items():
                yield folder, Need(uuid, _grant_for(folder, cap_files.mib_up(kib))), kib

    def _named(self, grant_id: str, name: str) -> list[FileIO]:
        return [pipe for path, pipe in self._pipes.get(grant_id, {}).items() if path.name == name]

    def _listen(self, grant_id: str, folder: Path) -> None:
        pipes = self._pipes.setdefault(grant_id, {})
        for path in (folder / name for name in _LISTENED_TO):
            if path not in pipes and path.exists():
                pipes[path] = cap_files.open_pipe(path)
        if ring := self._rings.get(grant_id):
            ring.set()


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Turns a failure to read or write the files into ProbeFailed."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise ProbeFailed(str(error)) from error


def _own(folder: Path, sizes: Mapping[str, int]) -> Mapping[str, int]:
    return part.of(sizes) if (part := _part_in(folder)) else sizes


def _grant_for(folder: Path, own_mib: int) -> int:
    """The size of grant whose part for this folder is `own_mib`."""
    return math.ceil(own_mib / part.share) if (part := _part_in(folder)) else own_mib


def _part_in(folder: Path) -> Part | None:
    if not (link := folder / _WHICH).is_symlink():
        return None
    first_card, cards, share = str(link.readlink()).split()
    return Part(folder.stem, int(first_card), int(cards), Fraction(share))
