"""How much of a cluster's GPU memory placement hands out, on a pod list of Alibaba's 2023 GPU trace.

The method is that of "Beware of Fragmentation" (USENIX ATC 2023): shuffle the pods, draw more until they ask for 130%
of the GPUs, and place each once, with no departures. Pods without a GPU are kept off the GPU nodes.
"""

import csv
import random
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import click

from gpulease.model.ask import Ask
from gpulease.model.ledger import POD, Card, Holder, Ledger
from gpulease.model.request import Request
from gpulease.rules import booking, placement
from gpulease.rules.quota import UNLIMITED
from gpulease.rules.room import Room, room_of
from gpulease.rules.room_table import RoomTable

DEMAND = 1.3
NODE_LIST = "openb_node_list_gpu_node.csv"
# The trace gives shares, not sizes. On cards of this size each thousandth is a whole number of MiB.
CARD_MIB = 16_000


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
        self.ledger = booking.book(self.ledger, Ask(Holder(POD, "trace", name, name), pod.request), name, now=0)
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


def allocated(pods: Sequence[TracePod], sizes: Sequence[TraceNode], seed: int) -> float:
    """The percentage of GPU memory that is granted in the end."""
    nodes = {}
    for number, size in enumerate(sizes):
        cards = tuple(Card(f"GPU-{number}-{index}", index, "trace", CARD_MIB) for index in range(size.gpu))
        nodes[str(number)] = _Node(size, Ledger(str(number), cards=cards), size.cpu_milli, size.memory_mib)
    gpus, table = sum(size.gpu for size in sizes), RoomTable()
    for node in nodes.values():
        table.put(node.room)
    for number, pod in enumerate(arrivals(pods, gpus, seed)):
        if not pod.num_gpu * pod.gpu_milli:
            continue
        # kube-scheduler offers the nodes with enough CPU and RAM, filter names the best, and bind books the cards.
        cpu_milli, memory_mib = pod.cpu_milli, pod.memory_mib
        offered = [key for key, n in nodes.items() if n.free_cpu_milli >= cpu_milli and n.free_memory_mib >= memory_mib]
        shortlist = (nodes[key].room for key in table.scan(pod.request, offered, UNLIMITED, cpu_milli).shortlist)
        if room := placement.best(pod.request, shortlist, cpu_milli=cpu_milli):
            nodes[room.node].take(pod, str(number))
            table.put(nodes[room.node].room)
    return 100 * sum(grant.memory_mib for node in nodes.values() for grant in node.ledger.grants) / (gpus * CARD_MIB)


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
def command(trace: Path, nodes: Path | None, seeds: int) -> None:
    pods = [TracePod(*row) for row in _rows(trace, TracePod._fields)]
    sizes = [TraceNode(*row) for row in _rows(nodes or trace.with_name(NODE_LIST), TraceNode._fields)]
    if any(min(pod) < 0 or pod.gpu_milli > 1000 for pod in pods):
        raise click.ClickException(f"{trace} has a negative number, or a gpu_milli over 1000")
    if not any(pod.num_gpu * pod.gpu_milli for pod in pods) or not any(size.gpu > 0 for size in sizes):
        raise click.ClickException("there is nothing to pack: give a pod that asks for a GPU and a node that has one")
    results = []
    for seed in range(seeds):
        results.append(allocated(pods, sizes, seed))
        click.echo(f"seed {seed}: {results[-1]:.2f}%")
    click.echo(f"allocated: {statistics.mean(results):.2f}%")


if __name__ == "__main__":
    command()
