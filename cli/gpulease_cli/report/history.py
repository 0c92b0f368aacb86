"""Card-hours from the counters of several operators. Pure.

Every replica counts the same use, from its own start. So each moment is taken from exactly one of them, and a moment
that none of them counted is a gap.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct

from gpulease.model.request import names_model
from gpulease.model.times import format_time
from gpulease.model.usage import CardState

# The last scrape is always a little while ago.
_USUAL_LAG = 120.0


class Series(NamedTuple):
    """One counter: its state, what the report groups it by, and the model."""

    state: str
    group: str
    model: str
    rest: tuple[str, ...] = ()  # the values of its other labels


class Reading(NamedTuple):
    """One replica's counters at one moment."""

    at: float
    card_seconds: Mapping[Series, float]


class Prices(NamedTuple):
    """The price of a card for an hour, by the model names of the chart."""

    by_name: Mapping[str, float]
    currency: str

    def of(self, model: str) -> float | None:
        matching = [name for name in sorted(self.by_name) if names_model((name,), model)]
        return self.by_name[max(matching, key=len)] if matching else None


class Gap(Struct, frozen=True):
    """A time that no operator's figures cover."""

    start: str
    end: str
    seconds: int


class UsageRow(Struct, frozen=True):
    """One row of the usage report, in card-hours. `-o json` prints it as it is, so the names are public."""

    name: str
    granted: float
    used: float
    idle: float
    parked: float
    borrowed: float
    cost: float | None  # of what was granted, on the models that have a price
    idle_cost: float | None


class UsageReport(Struct, frozen=True):
    """Most granted first."""

    by: str
    start: str
    end: str
    covered_percent: float
    gaps: list[Gap]
    currency: str | None
    unpriced_models: list[str]
    rows: list[UsageRow]


def usage_of(runs: Mapping[float, Sequence[Reading]], start: float, end: float, by: str, prices: Prices) -> UsageReport:
    """`runs` has each replica's readings in order, by the time at which it started."""
    seconds, gaps = merged(runs, start, end)
    hours = defaultdict[str, dict[Series, float]](dict)
    for series, amount in seconds.items():
        if amount > 0:
            hours[series.group][series] = amount / 3600
    rows = sorted((_row(*entry, prices) for entry in hours.items()), key=lambda row: (-row.granted, row.name))
    models = {series.model for figures in hours.values() for series in figures}
    return UsageReport(
        by=by,
        start=format_time(int(start)),
        end=format_time(int(end)),
        covered_percent=round(100 - 100 * sum(to - since for since, to in gaps) / (end - start), 2),
        gaps=[Gap(format_time(int(since)), format_time(int(to)), round(to - since)) for since, to in gaps],
        currency=prices.currency if prices.by_name else None,
        unpriced_models=sorted(model for model in models if prices.by_name and prices.of(model) is None),
        rows=rows,
    )


def merged(
    runs: Mapping[float, Sequence[Reading]], start: float, end: float
) -> tuple[dict[Series, float], list[tuple[float, float]]]:
    """The card-seconds, and the gaps.

    It stays with one replica for as long as that lives. Only the stretch in which it changes over is prorated.
    """
    seconds, gaps, reached = defaultdict[Series, float](float), list[tuple[float, float]](), start
    stretches = (list(_stretches(started, readings, start)) for started, readings in runs.items())
    for run in sorted(filter(None, stretches), key=lambda run: run[0][0].at):
        for before, after in run:
            since, to = max(before.at, reached), min(after.at, end)
            if to <= since:
                continue
            if since - reached >= 1:
                gaps.append((reached, since))
            for series, value in after.card_seconds.items():
                earlier = before.card_seconds.get(series, 0)
                grown = value - earlier if value >= earlier else value  # its namespace was deleted and made again
                seconds[series] += grown * (to - since) / (after.at - before.at)
            reached = to
    if end - reached > _USUAL_LAG or reached == start:
        gaps.append((reached, end))
    return seconds, gaps


def _stretches(started: float, readings: Iterable[Reading], start: float) -> Iterator[tuple[Reading, Reading]]:
    """What a replica had counted before its first reading may be older than the report, unless it started later."""
    return pairwise([*([Reading(started, {})] if started >= start else []), *readings])


def _row(name: str, hours: Mapping[Series, float], prices: Prices) -> UsageRow:
    def total(state: CardState) -> float:
        return round(sum(amount for series, amount in hours.items() if series.state == state), 4)

    def cost(state: CardState) -> float | None:
        known = {series: price for series in hours if (price := prices.of(series.model)) is not None}
        amounts = (hours[series] * price for series, price in known.items() if series.state == state)
        return round(sum(amounts), 2) if known else None

    totals = {state.value: total(state) for state in CardState}
    return UsageRow(name, **totals, cost=cost(CardState.GRANTED), idle_cost=cost(CardState.IDLE))
