"""A simulated day of notebooks: the cards that they need with fixed grants, with elastic ones, and with parking too.

Every decision is the product's. The demand is made up, from a seed; bench/README.md describes it.
"""

import random
from collections.abc import Iterator
from functools import partial
from statistics import fmean, quantiles
from typing import NamedTuple

import click

from bench.harness.replay import GIB, Replay, Tenant

HOUR = 3600.0
_CERTAIN_MIB, _CONTEXT_MIB = 4 * GIB, 600
_YIELD_AFTER = 120
# A number of cards is enough if no more than this share of the allocations is refused, and of the cells wait for long.
_TOLERATED, _LONG_WAIT = 0.01, 60.0


class Cell(NamedTuple):
    """One run of a cell, after a pause."""

    pause: float
    seconds: float
    needs_mib: int
    frees: bool  # its user then calls empty_cache() or restarts the kernel


def cells_of(rng: random.Random, most_mib: int, frees: float) -> Iterator[Cell]:
    """A sitting is some 6 cells of 20 s, a minute apart, and 45 minutes lie between two. Each has a size of its own."""
    elapsed = 0.0
    while elapsed < 8 * HOUR:
        sitting_mib, pause, is_last = (
            most_mib * rng.betavariate(1, 3),
            rng.expovariate(1 / 2700) if elapsed else 0.0,
            False,
        )
        while not is_last:
            is_last, needs_mib = rng.random() < 1 / 6, max(int(sitting_mib * rng.uniform(0.5, 1)), _CONTEXT_MIB)
            yield (cell := Cell(pause, rng.expovariate(1 / 20), needs_mib, rng.random() < frees and is_last))
            elapsed, pause = elapsed + pause + cell.seconds, rng.expovariate(1 / 60)


def play_day(cards: int, pods: int, seed: int, frees: float, *, is_elastic: bool, parks: bool) -> Replay:
    rng, day = random.Random(seed), Replay(cards, _YIELD_AFTER if parks else None)

    def open_notebook(tenant: Tenant, cells: list[Cell]) -> None:
        def run_next() -> None:
            day.call(tenant, cells[0].seconds, cells[0].needs_mib)

        def on_done() -> None:
            if cells.pop(0).frees:
                day.free(tenant, _CONTEXT_MIB)
            if cells:
                day.at(day.now + cells[0].pause, run_next)
            else:
                day.delete(tenant)

        tenant.on_done = on_done
        run_next()
        day.create(tenant)

    for number in range(pods):
        most_mib = rng.choice((16, 24, 40, 60)) * GIB
        tenant = Tenant(str(number), _CERTAIN_MIB, max_mib=most_mib) if is_elastic else Tenant(str(number), most_mib)
        day.at(rng.uniform(0, 2 * HOUR), partial(open_notebook, tenant, list(cells_of(rng, most_mib, frees))))
    day.play(48 * HOUR)
    return day


def _is_enough(day: Replay, *, parks: bool) -> bool:
    """Without parking a cell waits only for its notebook to start, which takes until another has been closed."""
    waits_long = fmean(wait > _LONG_WAIT for wait in day.waits)
    return day.refusals <= _TOLERATED * day.allocations and waits_long <= (_TOLERATED if parks else 0)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--pods", type=click.IntRange(2, 200), default=60)
@click.option("--seed", default=1)
def main(pods: int, seed: int) -> None:
    click.echo("| Grants | Sittings that free | Cards | Allocations refused | Cells that wait | p99 wait | Most RAM |")
    click.echo("| --- " * 7 + "|")
    rows = [("Fixed", False, False, 0.0), ("Fixed, parking", False, True, 0.0)]
    rows += [
        (title, True, parks, frees)
        for title, parks in (("Elastic", False), ("Elastic, parking", True))
        for frees in (1, 0.5, 0)
    ]
    for title, is_elastic, parks, frees in rows:
        play = partial(play_day, pods=pods, seed=seed, frees=frees, is_elastic=is_elastic, parks=parks)
        too_few, cards = 0, pods
        while cards - too_few > 1:
            middle = (cards + too_few) // 2
            too_few, cards = (too_few, middle) if _is_enough(play(middle), parks=parks) else (middle, cards)
        day = play(cards)
        click.echo(
            f"| {title} | {f'{frees:.0%}' if is_elastic else ''} | {cards} "
            f"| {day.refusals / max(day.allocations, 1):.1%} "
            f"| {fmean(map(bool, day.waits)):.1%} | {quantiles(day.waits, n=100)[98]:.0f} s "
            f"| {day.most_parked_mib // GIB:,} GiB |"
        )


if __name__ == "__main__":
    main()
