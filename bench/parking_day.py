"""A simulated day of notebooks or of model servers: the cards that they need and the waits, with and without parking.

Placement and the choice of victims are the product's. The demand is made up, from a seed, and copying takes the time
that one H100 was measured to take outside gpulease. Without parking, nobody gives way.
"""

import heapq
import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import quantiles

import click
from msgspec.structs import replace

from gpulease.model.ask import Ask
from gpulease.model.card import Card
from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger
from gpulease.model.node import Node
from gpulease.model.request import Request
from gpulease.model.shares import POD, Holder, Share
from gpulease.planner.answers import Fits, FitsAfter
from gpulease.planner.plan import plan
from gpulease.planner.snapshot import Snapshot
from gpulease.settings import Settings

HOUR, GIB = 3600.0, 1024
CARD_MIB = 80 * GIB
_FIXED_COPY_SECONDS, _PARK_SECONDS_A_GIB, _RESTORE_SECONDS_A_GIB = 0.3, 0.55, 0.22
_OWN_SECONDS = 1.0  # gpulease's share of a wake, rounded up
_WAKE_DEADLINE = HOUR


@dataclass
class Pod:
    """`bursts` are its GPU work, as the pause before each and its length. It is deleted after the last."""

    name: str
    mib: int
    created_at: float
    bursts: list[tuple[float, float]]
    card: str = ""
    idle_since: float | None = None
    on_card: bool = False


def notebooks(rng: random.Random, count: int) -> Iterator[Pod]:
    """Opened in the morning, for 8 hours. A sitting is some 6 cells of 20 s, a minute apart; 45 minutes lie between."""
    for number in range(count):
        bursts: list[tuple[float, float]] = []
        while sum(map(sum, bursts)) < 8 * HOUR:
            bursts.append((rng.expovariate(1 / (2700 if rng.random() < 1 / 6 else 60)), rng.expovariate(1 / 20)))
        yield Pod(f"n{number}", rng.choice((16, 24, 40, 60)) * GIB, rng.uniform(0, 2 * HOUR), bursts)


def model_servers(rng: random.Random, count: int) -> Iterator[Pod]:
    """Up all day. A request takes 3 s. The server of rank n pauses for 2 n squared seconds on average."""
    for rank in range(1, count + 1):
        gap, bursts, total = 2.0 * rank**2, [], 0.0
        while total < 24 * HOUR:
            bursts.append((rng.expovariate(1 / gap), 3.0))
            total += sum(bursts[-1])
        yield Pod(f"s{rank}", rng.choice((16, 24, 40)) * GIB, rng.uniform(0, 600), bursts)


class Day:
    """Waiters are served oldest first, and one that does not fit does not hold up the others."""

    def __init__(self, pods: list[Pod], cards: int, yield_after: float) -> None:
        self.waits: list[float] = []  # of every burst
        self.evictions = self.parked_mib = self.most_parked_mib = 0
        self._cards = tuple(Card(str(index), index, "H100", CARD_MIB) for index in range(cards))
        self._pods, self._yield_after = {pod.name: pod for pod in pods}, yield_after
        self._waiting: dict[str, float] = {}
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers, self._now = itertools.count(), 0.0
        for pod in pods:
            self._at(pod.created_at, partial(self._call, pod))

    def play(self) -> "Day":
        while self._events:
            self._now, _, event = heapq.heappop(self._events)
            event()
        return self

    def _at(self, time: float, event: Callable[[], None]) -> None:
        if time < math.inf:
            heapq.heappush(self._events, (time, next(self._numbers), event))

    def _call(self, pod: Pod) -> None:
        pod.idle_since = None
        if pod.on_card:
            self._work(pod, self._now, self._now)
        else:
            self._waiting[pod.name] = self._now
            self._at(self._now + _WAKE_DEADLINE, self._serve)
            self._serve()

    def _work(self, pod: Pod, asked_at: float, start: float) -> None:
        self.waits.append(start - asked_at)
        self._at(start + pod.bursts.pop()[1], lambda: self._rest(pod))

    def _rest(self, pod: Pod) -> None:
        if not pod.bursts:
            del self._pods[pod.name]
            self._serve()
            return
        pod.idle_since, pause = self._now, pod.bursts[-1][0]
        self._at(self._now + pause, lambda: self._call(pod))
        if pause > self._yield_after:
            self._at(self._now + self._yield_after + 0.001, self._serve)

    def _serve(self) -> None:
        for name, asked_at in list(self._waiting.items()):
            pod = self._pods[name]
            if pod.card and self._now >= asked_at + _WAKE_DEADLINE:
                pod.card, self.evictions, self.parked_mib = "", self.evictions + 1, self.parked_mib - pod.mib
            snapshot = Snapshot(Settings(), lambda: self._now)
            snapshot.nodes.put("node", Node.presumed_usable("node"))
            snapshot.ledgers.put("node", self._ledger())
            if isinstance(answer := plan(snapshot, _ask(pod), ["node"], keep=False), Fits | FitsAfter):
                victims = answer.victims["node"] if isinstance(answer, FitsAfter) else ()
                devices, leaving = answer.seats[0].devices, [self._pods[grant.id] for grant in victims]
                del self._waiting[name]
                self._work(pod, asked_at, self._now + self._swap(pod, devices[0].uuid, leaving))

    def _swap(self, pod: Pod, card: str, leaving: list[Pod]) -> float:
        """Returns how long it takes. Each grant is taken to be full, and the copies go one after another."""
        seconds = sum(_FIXED_COPY_SECONDS + _PARK_SECONDS_A_GIB * server.mib / GIB for server in leaving)
        for server in leaving:
            server.on_card = False
        self.parked_mib += sum(server.mib for server in leaving)
        self.most_parked_mib = max(self.most_parked_mib, self.parked_mib)
        if pod.card:
            self.parked_mib -= pod.mib
            seconds += _OWN_SECONDS + _FIXED_COPY_SECONDS + _RESTORE_SECONDS_A_GIB * pod.mib / GIB
        pod.card, pod.on_card = card, True
        return seconds

    def _ledger(self) -> Ledger:
        def grant(pod: Pod) -> Grant:
            yielded = pod.idle_since is not None and self._now - pod.idle_since >= self._yield_after
            made = _ask(pod).grant(pod.name, (Share(pod.card, pod.mib),), pod.created_at)
            return replace(made, idle_since=pod.idle_since if yielded else None)

        grants = tuple(grant(pod) for pod in self._pods.values() if pod.on_card)
        return Ledger("node", cards=self._cards, grants=grants)


def _ask(pod: Pod) -> Ask:
    request = Request(memory_mib=pod.mib, uuids=(pod.card,) if pod.card else (), park=True)
    return Ask.of(Holder(POD, "bench", pod.name, pod.name), request)


def _row(title: str, cards: int, day: Day) -> str:
    waited = [wait for wait in day.waits if wait]
    percentiles = quantiles(waited, n=100, method="inclusive") if len(waited) > 1 else [max(day.waits)] * 99
    figures = f"{len(waited) / len(day.waits):.1%} | {percentiles[49]:,.0f} s | {percentiles[94]:,.0f} s"
    return f"| {title} | {cards} | {figures} | {day.evictions} | {day.most_parked_mib // GIB:,} GiB |"


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--pods", type=click.IntRange(2, 200), default=60)
@click.option("--seed", default=1)
def main(pods: int, seed: int) -> None:
    click.echo("| | Cards | Calls that wait | Their median | Their p95 | Evicted | Most RAM |")
    click.echo("| --- " * 7 + "|")
    for title, demand, yield_after in (("Notebooks", notebooks, 120), ("Servers", model_servers, 30)):

        def day(cards: int, yield_after: float, demand: Callable[..., Iterator[Pod]] = demand) -> Day:
            return Day(list(demand(random.Random(seed), pods)), cards, yield_after).play()

        least = sum(pod.mib for pod in demand(random.Random(seed), pods)) // CARD_MIB
        needed, enough = next(
            (cards, played)
            for cards in itertools.count(max(least - 2, 1))
            if not any((played := day(cards, math.inf)).waits)
        )
        click.echo(_row(f"{title}, no parking", needed, enough))
        click.echo(_row(f"{title}, no parking", half := max(needed // 2, 1), day(half, math.inf)))
        for cards in (max(needed * 3 // 4, 1), half, max(needed // 3, 1)):
            click.echo(_row(f"{title}, parked after {yield_after} s", cards, day(cards, yield_after)))


if __name__ == "__main__":
    main()
