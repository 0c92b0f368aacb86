"""Replays real requests to many models, each a server that parks, and reports how long the requests wait for a card.

TRACE is cluster-trace-v2026-GenAI/lora_request_trace.csv of https://github.com/alibaba/clusterdata.
"""

import csv
import random
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from statistics import fmean, quantiles
from typing import NamedTuple

import click

from bench.harness.replay import CARD_MIB, GIB, Replay, Tenant

_COLUMNS = "gmt_create", "exec_time_seconds", "checkpoint_model_version_id"
# All servers are deployed this long before the first request, and the last request gets as long to be answered.
_MARGIN = 3600.0


class Arrival(NamedTuple):
    """One request."""

    at: float
    seconds: float
    model: str


def read_trace(path: Path) -> list[Arrival]:
    """Leaves out the rows that name no model or no length."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = csv.DictReader(file)
        if missing := [column for column in _COLUMNS if column not in (rows.fieldnames or ())]:
            raise click.ClickException(f"{path} has no column {missing[0]}; name Alibaba's lora_request_trace.csv")
        cells = ([row[column] for column in _COLUMNS] for row in rows)
        try:
            return sorted(
                Arrival(datetime.fromisoformat(at).replace(tzinfo=UTC).timestamp(), float(seconds), model)
                for at, seconds, model in cells
                if model and seconds
            )
        except ValueError as error:
            raise click.ClickException(f"{path}, line {rows.line_num}: {error}") from error


def play_trace(arrivals: Sequence[Arrival], cards: Replay, mib: int, seed: int) -> Replay:
    """The seed decides the order in which the servers are deployed, and so who shares a card with whom."""
    servers = {model: Tenant(model, mib) for model in sorted({arrival.model for arrival in arrivals})}
    for server in random.Random(seed).sample(list(servers.values()), len(servers)):
        cards.at(arrivals[0].at - _MARGIN, partial(cards.create, server))
    for arrival in arrivals:
        cards.at(arrival.at, partial(cards.call, servers[arrival.model], arrival.seconds))
    cards.play(arrivals[-1].at + _MARGIN)
    return cards


def _row(title: str, count: int, runs: Sequence[Replay]) -> str:
    waits = [wait for run in runs for wait in run.waits]
    tails = [quantiles(run.waits, n=100)[98] for run in runs]
    return (
        f"| {title} | {count} | {fmean(map(bool, waits)):.1%} | {fmean(waits):.2f} s "
        f"| {quantiles(waits, n=100)[98]:.1f} s | {max(tails):.1f} s "
        f"| {fmean(run.parks for run in runs):,.0f} | {max(run.most_parked_mib for run in runs) // GIB:,} GiB |"
    )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("trace", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--cards", "counts", type=click.IntRange(1), multiple=True, default=(8, 10, 15))
@click.option("--gib", type=click.IntRange(1, CARD_MIB // GIB), default=24, help="The size of each server.")
@click.option("--yield-after", type=click.IntRange(1), default=30, help="Seconds.")
@click.option("--seeds", type=click.IntRange(1), default=5, help="How many orders of deployment to try.")
def main(trace: Path, counts: tuple[int, ...], gib: int, yield_after: int, seeds: int) -> None:
    if len(arrivals := read_trace(trace)) < 2:
        raise click.ClickException(f"{trace} has fewer than two requests")
    models = len({arrival.model for arrival in arrivals})
    needed = -(-models // (CARD_MIB // (gib * GIB)))
    click.echo(f"{len(arrivals):,} requests to {models} models, which need {needed} cards without parking.\n")
    click.echo("| | Cards | Requests that wait | Mean wait | p99 | p99 of the worst order | Parks | Most host RAM |")
    click.echo("| --- " * 8 + "|")
    for count in counts:
        for title, ahead in (("Parked when needed", False), ("And parked ahead", True)):
            runs = [
                play_trace(arrivals, Replay(count, yield_after, parks_ahead=ahead), gib * GIB, seed)
                for seed in range(seeds)
            ]
            click.echo(_row(title, count, runs))


if __name__ == "__main__":
    main()
