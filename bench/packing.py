"""How much of a cluster's GPU memory placement hands out, on a pod list of Alibaba's 2023 GPU trace.

The method is that of "Beware of Fragmentation" (USENIX ATC 2023): shuffle the pods, draw more until they ask for 130%
of the GPUs, and place each once, with no departures. Pods without a GPU are kept off the GPU nodes.
"""

import csv
import random
import statistics
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import click

from gpulease.model.account import UNLIMITED
from gpulease.model.ask import Ask
from gpulease.model.card import Card
from gpulease.model.ledger import Ledger
from gpulease.model.request import Request
from gpulease.model.shares import POD, Holder
from gpulease.planner.room_table import RoomTable
from gpulease.rules import booking, placement
from gpulease.rules.room import Room, room_of

DEMAND = 1.3
NODE_LIST = "openb_node_list_gpu_node.csv"
# The trace gives shares, not sizes. On cards of this size each thousandth is a whole number of MiB.
CARD_MIB = 16_000
_SMALLEST_SAMPLE = 100  # nodes, in kube-scheduler


class TracePod(NamedTuple):
    cpu_milli: int
    memory_mib: int
    num_gpu: int
    gpu_milli: int

    @property
    def request(self) -> Request:
        share = None if self.gpu_milli == 1000 else self.gpu_milli * CARD_MIB // 1000
        return Request(memory_mib=share, gpus=self.num_gpu)


class TraceNode(NamedTuple):
    cpu_milli: int
    memory_mib: int
    gpu: int


@dataclass(slots=True)
class _Node:
    size: TraceNode
    ledger: Ledger
    free_cpu_milli: int
    free_memory_mib: int
    room: Room = field(init=False)

    def __post_init__(self) -> None:
        self.room = room_of(self.ledger, cpu_milli=self.size.cpu_milli)

    def take(self, pod: TracePod, name: str) -> None:
        self.ledger = booking.book(self.ledger, Ask.of(Holder(POD, "trace", name, name), pod.request), name, now=0)
        self.room = room_of(self.ledger, cpu_milli=self.size.cpu_milli)
        self.free_cpu_milli -= pod.cpu_milli
        self.free_memory_mib -= pod.memory_mib


def arrivals(pods: Sequence[TracePod], gpus: int, seed: int) -> Iterator[TracePod]:
    rng = random.Random(seed)
    yield from rng.sample(pods, len(pods))
    asked = sum(pod.num_gpu * pod.gpu_milli for pod in pods)
    while asked < DEMAND * gpus * 1000:
        pod = rng.choice(pods)
        asked += pod.num_gpu * pod.gpu_milli
        yield pod


class Outcome(NamedTuple):
    """Percentages of all GPU memory, in the end."""

    allocated: float
    empty_cards: float
    unfillable: float  # the gaps that no placement of the same pods could have filled


def unfillable_milli(placed: Sequence[TracePod], arrived: Sequence[TracePod]) -> int:
    """Shares over half a card never meet. The gaps beside them, up to any size, can take only pods that small."""
    gaps = Counter(1000 - pod.gpu_milli for pod in placed if pod.gpu_milli > 500 for _ in range(pod.num_gpu))
    shares = Counter(pod.gpu_milli for pod in arrived for _ in range(pod.num_gpu))
    return max(accumulate(size * (gaps[size] - shares[size]) for size in range(500)))


class _Offers:
    """The nodes that kube-scheduler offers. With a sample, it stops at enough, and goes on from there the next time."""

    def __init__(self, nodes: dict[str, _Node], sample: int) -> None:
        self._nodes = deque(nodes.items())
        self._enough = max(len(nodes) * sample // 100, _SMALLEST_SAMPLE)

    def to(self, pod: TracePod) -> list[str]:
        cpu_milli, memory_mib = pod.cpu_milli, pod.memory_mib
        found = [
            (at, key)
            for at, (key, node) in enumerate(self._nodes)
            if node.free_cpu_milli >= cpu_milli and node.free_memory_mib >= memory_mib
        ]
        if len(found) > self._enough:
            self._nodes.rotate(-found[self._enough][0])
        return [key for _, key in found[: self._enough]]


def replay(pods: Sequence[TracePod], sizes: Sequence[TraceNode], seed: int, sample: int) -> Outcome:
    nodes = {}
    for number, size in enumerate(sizes):
        cards = tuple(Card(f"GPU-{number}-{index}", index, "trace", CARD_MIB) for index in range(size.gpu))
        nodes[str(number)] = _Node(size, Ledger(str(number), cards=cards), size.cpu_milli, size.memory_mib)
    gpus, table = sum(size.gpu for size in sizes), RoomTable()
    for node in nodes.values():
        table.put(node.room)
    offers, arrived, placed = _Offers(nodes, sample), list(arrivals(pods, gpus, seed)), []
    for number, pod in enumerate(arrived):
        if not pod.num_gpu * pod.gpu_milli:
            continue
        # kube-scheduler offers the nodes with enough CPU and RAM, filter names the best, and bind books the cards.
        shortlist = table.scan(pod.request, offers.to(pod), UNLIMITED, pod.cpu_milli).shortlist
        if room := placement.best(pod.request, (nodes[key].room for key in shortlist), cpu_milli=pod.cpu_milli):
            nodes[room.node].take(pod, str(number))
            table.put(nodes[room.node].room)
            placed.append(pod)
    frees = [free for node in nodes.values() for free in node.room.frees]
    cards = gpus - sum(frees) / CARD_MIB, frees.count(CARD_MIB), unfillable_milli(placed, arrived) / 1000
    return Outcome(*(100 * card / gpus for card in cards))


def _rows(path: Path, columns: Sequence[str]) -> list[list[int]]:
    try:
        with path.open(newline="") as lines:
            return [[int(row[column]) for column in columns] for row in csv.DictReader(lines)]
    except OSError as error:
        raise click.ClickException(f"cannot read {path}: {error.strerror}") from error
    except (KeyError, TypeError, ValueError, csv.Error) as error:
        raise click.ClickException(f"{path} must be a CSV file with whole numbers in {', '.join(columns)}") from error


@click.command(help=__doc__)
@click.argument("trace", type=click.Path(path_type=Path))
@click.option("--nodes", type=click.Path(path_type=Path), help=f"The node list.  [default: {NODE_LIST} beside TRACE]")
@click.option("--seeds", type=click.IntRange(min=1), default=3, show_default=True, help="How many shuffles to average.")
@click.option("--sample", type=click.IntRange(1, 100), default=100, help="As percentageOfNodesToScore.")
def command(trace: Path, nodes: Path | None, seeds: int, sample: int) -> None:
    pods = [TracePod(*row) for row in _rows(trace, TracePod._fields)]
    sizes = [TraceNode(*row) for row in _rows(nodes or trace.with_name(NODE_LIST), TraceNode._fields)]
    if any(min(pod) < 0 or pod.gpu_milli > 1000 for pod in pods):
        raise click.ClickException(f"{trace} has a negative number, or a gpu_milli over 1000")
    if not any(pod.num_gpu * pod.gpu_milli for pod in pods) or not any(size.gpu > 0 for size in sizes):
        raise click.ClickException("there is nothing to pack: give a pod that asks for a GPU and a node that has one")
    results = []
    for seed in range(seeds):
        results.append(replay(pods, sizes, seed, sample))
        click.echo(f"seed {seed}: {results[-1].allocated:.2f}%")
    allocated, empty, unfillable = map(statistics.mean, zip(*results, strict=True))
    click.echo(f"empty cards: {empty:.2f}%")
    click.echo(f"gaps beside large shares, with too few small pods to fill them: {unfillable:.2f}%")
    click.echo(f"other gaps: {100 - allocated - empty - unfillable:.2f}%")
    click.echo(f"allocated: {allocated:.2f}%")


if __name__ == "__main__":
    command()
