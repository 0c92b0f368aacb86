"""Replays a pod list of the Alibaba trace with arrivals and departures, with none, half and all of the pods movable.

It runs on simulated time, and every decision is the product's planner's. bench/README.md has the method.
"""

import heapq
import itertools
import random
from collections.abc import Callable, Container, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import click
from msgspec.structs import replace

from bench.packing import CARD_MIB, TracePod
from bench.teams import HOUR, read_shapes
from gpulease.model.ask import Ask
from gpulease.model.card import Card
from gpulease.model.ledger import Ledger
from gpulease.model.names import GRANT_ID, REQUEST_PREFIX
from gpulease.model.node import Node
from gpulease.model.pod import Pod
from gpulease.model.request import Request
from gpulease.planner.answers import Fits, FitsAfter, Relocation, Waits
from gpulease.planner.defrag import next_to_empty
from gpulease.planner.nominations import nominations_for
from gpulease.planner.plan import plan
from gpulease.planner.seating import Seat
from gpulease.planner.snapshot import Snapshot
from gpulease.rules.ranking import with_room_kept
from gpulease.settings import Settings

DAY = 24 * HOUR
_STOP_SECONDS = 30.0  # of a moved pod
_LOOK_INTERVAL = 60.0


class Job(NamedTuple):
    """One pod's work. Its replacement goes on with what is left of it."""

    name: str
    shape: TracePod
    arrives_at: float
    seconds: float
    is_movable: bool


class Cluster:
    """Nodes of eight cards, with CPU and RAM to spare."""

    def __init__(self, nodes: int, jobs: Sequence[Job], start: float, end: float, *, defrags: bool) -> None:
        self.waits: dict[Job, float] = {}
        self.part_filled: list[int] = []  # nodes, at each look
        self.moves, self.pod_seconds = 0, 0.0
        self._now, self._start, self._end, self._defrags = 0.0, start, end, defrags
        self._snapshot = snapshot = Snapshot(Settings(), lambda: self._now)
        for store in (
            snapshot.pods,
            snapshot.loads.pods,
            snapshot.loads.claims,
            snapshot.loads.volumes,
            snapshot.loads.storage_classes,
        ):
            store.complete = True
        for node in map(str, range(nodes)):
            snapshot.nodes.put(node, replace(Node.presumed_usable(node), allocatable={"pods": "1000"}))
            self._store(Ledger(node, cards=tuple(Card(f"{node}-{n}", n, "GPU", CARD_MIB) for n in range(8))))
        self._waiting: list[tuple[Job, Pod]] = []
        self._running: dict[str, tuple[Job, float]] = {}  # by pod, with when its work ends
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        for job in jobs:
            self._at(job.arrives_at, partial(self._arrive, job))
        self._at(0, self._look)

    def play(self) -> "Cluster":
        """Whoever still waits at the end has waited until then."""
        while self._events and self._events[0][0] < self._end:
            self._now, _, event = heapq.heappop(self._events)
            event()
        self.waits |= {job: self._end - job.arrives_at for job, _ in self._waiting}
        return self

    def _at(self, time: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._numbers), event))

    def _pod(self, job: Job, node: str = "", name: str = "") -> Pod:
        name, request = name or f"{job.name}-{next(self._numbers)}", job.shape.request
        terms = {"gpus": str(request.gpus), "movable": str(job.is_movable)}
        terms |= {"memory": f"{request.memory_mib}Mi"} if request.memory_mib else {}
        annotations = {REQUEST_PREFIX + key: value for key, value in terms.items()} | {GRANT_ID: name}
        owner = {"kind": "ReplicaSet", "name": job.name, "uid": job.name, "controller": True}
        metadata = {
            "namespace": "bench",
            "name": name,
            "uid": name,
            "annotations": annotations,
            "ownerReferences": [owner],
        }
        return replace(Pod.from_json({"metadata": metadata, "spec": {"nodeName": node}}), created_at=job.arrives_at)

    def _arrive(self, job: Job) -> None:
        self._waiting.append((job, self._pod(job)))
        self._serve([job])

    def _serve(self, may_move: Container[Job] = ()) -> None:
        """Free room is handed on at once. Moves are searched for when a pod arrives, and then once a minute."""
        snapshot, without_room = self._snapshot, set[Request]()
        for job, pod in self._waiting.copy():
            ask, own = pod.ask, snapshot.nominations.get(pod.uid, {})
            assert ask is not None
            if (kind := job.shape.request) in without_room and not own:
                continue
            displace = job in may_move and not any(kept.moved for kept in own.values())
            answer = plan(snapshot, ask, list(snapshot.ledgers.items), displace=displace, keep=not own)
            if isinstance(answer, Fits):
                self._waiting.remove((job, pod))
                self.waits[job] = self._now - job.arrives_at
                self._start_pod(job, answer.ask, answer.seats[0], self._now + job.seconds)
                self._nominate(pod.uid, None)
            elif isinstance(answer, FitsAfter):
                self._nominate(pod.uid, answer)
                self._move(answer.moves)
            else:
                without_room.add(kind)
                if isinstance(answer, Waits) and answer.keep:
                    self._nominate(pod.uid, answer.keep)

    def _nominate(self, uid: str, answer: Fits | FitsAfter | None) -> None:
        ledgers = self._snapshot.ledgers.items
        for node in list(self._snapshot.nominations.get(uid, ())):
            self._store(ledgers[node].without_nomination(uid))
        for node, nomination in nominations_for(answer, uid, self._now).items() if answer else ():
            staying = (
                with_room_kept(ledgers[node], answer.ask) if isinstance(answer, Fits) else ledgers[node].nominations
            )
            self._store(replace(ledgers[node], nominations=(*(staying or ()), nomination)))

    def _move(self, moves: Sequence[Relocation]) -> None:
        """The replacement starts at once, and the old pod keeps its room while it stops."""
        for ask, seat in moves:
            old = self._snapshot.pod(ask.holder)
            assert old is not None
            assert ask.move is not None
            job, ends_at = self._running.pop(old.name)
            self._snapshot.pods.put(f"bench/{old.name}", replace(old, stop_by=self._now + _STOP_SECONDS))
            self._at(self._now + _STOP_SECONDS, partial(self._remove, old))
            new = self._pod(job).ask
            assert new is not None
            self._start_pod(job, replace(new, move=replace(ask.move, begun_at=self._now)), seat, ends_at)
            self.moves += self._now >= self._start

    def _start_pod(self, job: Job, ask: Ask, seat: Seat, ends_at: float) -> None:
        pod = self._pod(job, seat.node, ask.holder.name)
        self._snapshot.pods.put(f"bench/{pod.name}", pod)
        self._store(self._snapshot.ledgers.items[seat.node].with_grant(ask.grant(pod.name, seat.devices, self._now)))
        self._running[pod.name] = job, ends_at
        self._at(ends_at, lambda: self._remove(pod) if self._running.pop(pod.name, None) else None)

    def _remove(self, pod: Pod) -> None:
        self._snapshot.pods.put(f"bench/{pod.name}", None)
        self._store(self._snapshot.ledgers.items[pod.node].without(pod.name))
        self._serve()

    def _look(self) -> None:
        """A node is part-filled if it has a grant and also a card without one."""
        if self._waiting:
            self._serve({job for job, _ in self._waiting})
        elif self._defrags and self._snapshot.moves.movable_on and (found := next_to_empty(self._snapshot)):
            self._move(found.moves)
        if self._now >= self._start:
            self.part_filled.append(sum(0 < len(ledger.booked) < 8 for ledger in self._snapshot.ledgers.values()))
            self.pod_seconds += len(self._running) * _LOOK_INTERVAL
        self._at(self._now + _LOOK_INTERVAL, self._look)

    def _store(self, ledger: Ledger) -> None:
        self._snapshot.ledgers.put(ledger.name, ledger)


def jobs_at(
    load: float, cards: int, shapes: Sequence[tuple[TracePod, float]], end: float, movable: float, seed: int
) -> list[Job]:
    rng, now, jobs = random.Random(seed), 0.0, list[Job]()
    card_seconds = fmean(shape.num_gpu * shape.gpu_milli / 1000 * seconds for shape, seconds in shapes)
    while (now := now + rng.expovariate(load * cards / card_seconds)) < end:
        shape, seconds = rng.choice(shapes)
        jobs.append(Job(f"job{len(jobs)}", shape, now, seconds, rng.random() < movable))
    return jobs


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("trace", type=click.Path(path_type=Path))
@click.option("--nodes", type=click.IntRange(2, 200), default=12)
@click.option("--days", type=click.IntRange(1, 60), default=4, help="After a day to fill the cluster.")
@click.option("--seed", default=1)
def main(trace: Path, nodes: int, days: int, seed: int) -> None:
    shapes, end = read_shapes(trace, longest=DAY), (days + 1) * DAY
    click.echo("| Load | Movable | Part-filled nodes | Mean wait, a whole card | Eight cards | Moves a pod-day |")
    click.echo("| --- " * 6 + "|")
    rows = (
        ("none", 0.0, False),
        ("half", 0.5, False),
        ("all", 1.0, False),
        ("half, defrag", 0.5, True),
        ("all, defrag", 1.0, True),
    )
    for load, (title, movable, defrags) in itertools.product((0.7, 0.9), rows):
        played = Cluster(nodes, jobs_at(load, 8 * nodes, shapes, end, movable, seed), DAY, end, defrags=defrags).play()
        whole = {
            job: wait for job, wait in played.waits.items() if job.arrives_at >= DAY and job.shape.gpu_milli == 1000
        }
        one, eight = ([wait for job, wait in whole.items() if job.shape.num_gpu == cards] for cards in (1, 8))
        click.echo(
            f"| {load:.0%} | {title} | {fmean(played.part_filled):.2f} | {fmean(one or [0]):,.0f} s "
            f"| {fmean(eight or [0]):,.0f} s ({len(eight)}) | {played.moves * DAY / played.pod_seconds:.2f} |"
        )


if __name__ == "__main__":
    main()
