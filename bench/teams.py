"""Several teams share a cluster, first under hard limits and then with borrowing. It runs on simulated time.

Jobs take their size and length from a pod list of the Alibaba trace. Each team is guaranteed an equal part, and
submits in busy spells and quiet ones. The queue's order, placement and the victims are the product's. An evicted job
stops at once, loses its work and queues again.
"""

import csv
import heapq
import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean

import click
from msgspec import Struct
from msgspec.structs import replace

from bench.harness.timing import percentile
from bench.packing import CARD_MIB, TracePod
from gpulease.model.account import Account, Cost
from gpulease.model.ask import Ask
from gpulease.model.card import Card
from gpulease.model.cards import CARD, Entry
from gpulease.model.ledger import Ledger
from gpulease.model.node import Node
from gpulease.model.shares import POD, Holder
from gpulease.model.team import Team
from gpulease.planner.answers import Fits, FitsAfter
from gpulease.planner.plan import plan
from gpulease.planner.queue import in_turn
from gpulease.planner.snapshot import Snapshot
from gpulease.rules import booking
from gpulease.rules.ranking import queue_key
from gpulease.settings import Settings

HOUR = 3600.0
_SHORTEST, _LONGEST = 60.0, 4 * HOUR
_SPELL = 6 * HOUR  # on average
_BUSY_SHARE, _BUSY_LOAD, _QUIET_LOAD = 1 / 3, 2.0, 0.2  # loads are of the team's guarantee


class Job(Struct, frozen=True):
    ask: Ask
    seconds: float
    cards: float


def read_shapes(trace: Path, longest: float = _LONGEST) -> list[tuple[TracePod, float]]:
    try:
        with trace.open(newline="") as lines:
            rows = [row for row in csv.DictReader(lines) if row["scheduled_time"] and int(row["num_gpu"])]
        lengths = (float(row["deletion_time"]) - float(row["scheduled_time"]) for row in rows)
        pods = (TracePod(*(int(row[column]) for column in TracePod._fields)) for row in rows)
        return [(pod, min(max(length, _SHORTEST), longest)) for pod, length in zip(pods, lengths, strict=True)]
    except (OSError, KeyError, TypeError, ValueError, csv.Error) as error:
        raise click.ClickException(f"{trace} is not a pod list of the Alibaba trace: {error!r}") from error


def jobs_of(team: str, cards: int, shapes: Sequence[tuple[TracePod, float]], end: float, seed: int) -> Iterator[Job]:
    rng, now, numbers = random.Random(f"{seed}/{team}"), 0.0, itertools.count()
    card_seconds = mean(pod.num_gpu * pod.gpu_milli / 1000 * seconds for pod, seconds in shapes)
    while now < end:
        load = _BUSY_LOAD if rng.random() < _BUSY_SHARE else _QUIET_LOAD
        until = min(now + rng.expovariate(1 / _SPELL), end)
        while (now := now + rng.expovariate(load * cards / card_seconds)) < until:
            (pod, seconds), name = rng.choice(shapes), f"{team}-{next(numbers)}"
            ask = Ask.of(Holder(POD, team, name, name), pod.request, created_at=now)
            yield Job(ask, seconds, pod.num_gpu * pod.gpu_milli / 1000)
        now = until


class Replay:
    """One cluster, until every job has finished."""

    def __init__(self, teams: Sequence[Team], nodes: int, jobs: Sequence[Job], end: float) -> None:
        self.waits: dict[str, float] = dict.fromkeys((job.ask.holder.uid for job in jobs), 0.0)
        self.evictions, self.allocated, self.lost = 0, 0.0, 0.0  # the last two are card-seconds
        self._snapshot = Snapshot(Settings(), lambda: self._now)
        self._standings, self._ledgers = self._snapshot.standings, self._snapshot.ledgers.items
        for team in teams:
            self._snapshot.teams.put(team.name, team.with_status(swept=True))
        for node in map(str, range(nodes)):
            self._snapshot.nodes.put(node, Node.presumed_usable(node))
            self._write(Ledger(node, cards=tuple(Card(f"{node}-{n}", n, "GPU", CARD_MIB) for n in range(8))))
        self._waiting: dict[str, tuple[Job, float]] = {}  # by UID, with since when
        self._running: dict[str, tuple[Job, str, float]] = {}  # by grant id, with the node and the start
        self._events: list[tuple[float, str, Job]] = sorted(
            (job.ask.created_at, job.ask.holder.uid, job) for job in jobs
        )
        self._now, self._end, self._numbers = 0.0, end, itertools.count()

    def play(self) -> "Replay":
        while self._events:
            self._now, key, job = heapq.heappop(self._events)
            if key == job.ask.holder.uid:
                self._waiting[key] = job, self._now
            elif key in self._running:
                self._stop(key)
            self._serve()
        return self

    def _serve(self) -> None:
        lines: dict[object, list[Job]] = {}
        for job, _ in self._waiting.values():
            lines.setdefault((job.ask.holder.namespace, job.ask.request), []).append(job)
        for job in in_turn([line[:1] for line in lines.values()], lambda job: queue_key(self._ranked(job))):
            if self._try(job):
                return self._serve()
        return None

    def _ranked(self, job: Job) -> Ask:
        return self._standings.ranked(job.ask, [(("GPU", round(job.cards * CARD)),)])

    def _try(self, job: Job) -> bool:
        ask = job.ask
        answer = plan(self._snapshot, ask, list(self._ledgers), keep=False)
        if not isinstance(answer, Fits | FitsAfter):
            return False
        for victim in itertools.chain(*answer.victims.values()) if isinstance(answer, FitsAfter) else ():
            evicted, _, started = self._running[victim.id]
            self._stop(victim.id)
            self.evictions, self.lost = self.evictions + 1, self.lost + evicted.cards * (self._now - started)
            again = replace(evicted, ask=replace(evicted.ask, created_at=self._now))
            self._waiting[victim.holder.uid] = again, self._now
        seat, grant_id = answer.seats[0], f"grant-{next(self._numbers)}"
        self._write(booking.book(self._ledgers[seat.node], ask, grant_id, self._now))
        for account in self._snapshot.accounts(ask):
            self._write_team(account.charged(grant_id, Cost(cards=seat.cards)))
        self.waits[ask.holder.uid] += self._now - self._waiting.pop(ask.holder.uid)[1]
        self._running[grant_id] = job, seat.node, self._now
        heapq.heappush(self._events, (self._now + job.seconds, grant_id, job))
        return True

    def _stop(self, grant_id: str) -> None:
        job, node, started = self._running.pop(grant_id)
        self.allocated += job.cards * max(min(self._now, self._end) - started, 0)
        self._write(self._ledgers[node].without(grant_id))
        for account in self._snapshot.accounts(job.ask):
            self._write_team(account.refunded({grant_id}))

    def _write_team(self, team: Account) -> None:
        assert isinstance(team, Team)
        self._snapshot.teams.put(team.name, team)

    def _write(self, ledger: Ledger) -> None:
        self._snapshot.ledgers.put(ledger.name, ledger)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("trace", type=click.Path(path_type=Path))
@click.option(
    "--teams", "count", type=click.IntRange(2, 20), default=4, help="Each is guaranteed two nodes of 8 cards."
)
@click.option("--days", type=click.IntRange(1, 30), default=4)
@click.option("--seed", default=1)
def main(trace: Path, count: int, days: int, seed: int) -> None:
    shapes, end, names, cards = read_shapes(trace), days * 24 * HOUR, [f"team{n}" for n in range(count)], 16
    jobs = [job for name in names for job in jobs_of(name, cards, shapes, end, seed)]
    click.echo(f"{len(jobs):,} jobs on {cards * count} cards, in {days} days\n")
    click.echo("| | Cards allocated | Mean wait | p95 wait | Evictions | Card-hours lost |\n" + "| --- " * 6 + "|")
    for title, entry in (
        ("Hard limits", Entry((), cards * CARD, cards * CARD)),
        ("Borrowing", Entry((), cards * CARD)),
    ):
        teams = [Team(name, name, namespaces=(name,), entries=(entry,)) for name in names]
        played = Replay(teams, 2 * count, jobs, end).play()
        waits = list(played.waits.values())
        figures = f"{played.allocated / end:.1f} | {mean(waits) / 60:.0f} min | {percentile(waits, 95) / 60:.0f} min"
        click.echo(f"| {title} | {figures} | {played.evictions:,} | {played.lost / HOUR:,.0f} |")


if __name__ == "__main__":
    main()
