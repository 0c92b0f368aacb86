"""Simulated GPUs behind the real pynvml: a stand-in libnvidia-ml.so.1, and the state file that it reads.

    driver = Driver(build(folder), cards(4))      # put `folder` on LD_LIBRARY_PATH
    with driver.changing():
        driver.cards[1].lost = True

Mount the folder, not its files: the state file is replaced on every change.
"""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

LIBRARY = "libnvidia-ml.so.1"
DRIVER_NOT_LOADED = 9
GPU_IS_LOST = 15
UNKNOWN_ERROR = 999


@dataclass
class Process:
    pid: int = 1  # as the plugin sees it; 1 is a process of the host
    memory_mib: int | None = 0  # None: the driver cannot tell
    utilisation: int = 0
    kind: str = "compute"  # or "graphics", or "mps"


@dataclass
class Card:
    uuid: str
    model: str = "NVIDIA A100-SXM4-80GB"
    total_mib: int = 81920
    reserved_mib: int = 0
    other_mib: int = 0  # in use, by no listed process
    processes: list[Process] = field(default_factory=list)
    xids: list[int] = field(default_factory=list)  # append to raise one
    lost: bool = False
    error: int = 0  # the NVML error of every call on this card
    hang: bool = False
    mig: bool | None = None  # None: the card has no MIG
    unified: bool = False
    hidden: bool = False  # the container may not read its memory
    samples: bool = True  # whether it reports utilisation per process
    recovery_action: int = 0  # 1: the driver asks for a reset
    place: tuple[int, int, int] = (-1, -1, -1)  # its NVLink group, PCIe switch and NUMA node
    instances: list["Card"] = field(default_factory=list)
    instance_ids: tuple[int, int] = (0, 0)

    def lay_out(self, *profiles):
        """A profile such as 1c.3g.40gb shares one GPU instance with its like."""
        self.mig, self.instances = True, []
        for number, profile in enumerate(profiles):
            ids = (profiles.index(profile) + 1, number) if "c." in profile else (number + 1, 0)
            uuid, mib = f"MIG-{self.uuid[4:12]}-{number}-{profile}", int(profile.split(".")[-1][:-2]) * 1024
            self.instances.append(Card(uuid, f"{self.model} MIG {profile}", mib, samples=False, instance_ids=ids))

    def lines(self) -> Iterator[str]:
        error = GPU_IS_LOST if self.lost else self.error
        mig = -1 if self.mig is None else self.mig
        numbers = (self.total_mib, self.reserved_mib, self.other_mib, error, self.hang, mig, self.unified, self.samples)
        yield f"card {self.uuid} {' '.join(f'{each:d}' for each in numbers)} {self.recovery_action} {self.model}"
        yield f"place {self.uuid} {' '.join(map(str, self.place))}"
        for each in self.processes:
            memory = -1 if each.memory_mib is None else each.memory_mib
            yield f"process {self.uuid} {each.pid} {memory} {each.utilisation} {each.kind[0]}"
        for xid in self.xids:
            yield f"xid {self.uuid} {xid}"
        if self.hidden:
            yield f"hidden {self.uuid}"


@dataclass
class Driver:
    folder: Path
    cards: list[Card]
    error: int = 0  # the NVML error of every call
    hang: bool = False
    old: bool = False  # reports neither its reserve nor recovery actions
    books: bool = False  # it also shows what processes hold of the fake kernel driver, in tests/support/libcuda

    def __post_init__(self) -> None:
        self.write()

    def write(self) -> None:
        lines = [f"driver {self.error} {self.hang:d} {self.old:d} {self.books:d}"]
        lines += [line for card in self.cards for line in card.lines()]
        for card in self.cards:
            for each in card.instances:
                lines += [*each.lines(), f"instance {each.uuid} {card.uuid} {' '.join(map(str, each.instance_ids))}"]
        draft = self.folder / "state.new"
        draft.write_text("\n".join(lines) + "\n")
        draft.replace(self.folder / "state")

    @contextmanager
    def changing(self) -> Iterator[None]:
        yield
        self.write()


def cards(count: int, **traits) -> list[Card]:
    return [Card(f"GPU-{index:08x}-0000-4000-8000-5eed00000000", **traits) for index in range(count)]


def build(folder: Path) -> Path:
    """Compile the library into `folder`, and return the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    source = Path(__file__).with_name("nvml.c")
    flags = ["-shared", "-fPIC", "-O1", "-Wall", f"-Wl,-soname,{LIBRARY}"]
    subprocess.run(["cc", *flags, "-o", folder / LIBRARY, source, "-ldl"], check=True)
    return folder
