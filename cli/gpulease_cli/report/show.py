"""Both reports as a table, as data and as CSV."""

import csv
import re
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import fields
from rich.text import Text

from gpulease.model.times import parse_time
from gpulease_cli.reading import warn_of_set_aside
from gpulease_cli.report import prometheus
from gpulease_cli.report.history import UsageReport, UsageRow
from gpulease_cli.report.waste import Waste, WasteReport, verdict_of, waste_of
from gpulease_cli.session import Session
from gpulease_cli.terminal import Part, Terminal, camel_case, heading, line, table
from gpulease_cli.view import widest_view
from gpulease_cli.words import listed, printable, size, span

# What a spreadsheet takes for a formula, a number, a truth value or a date.
_NOT_TEXT = re.compile(r"[^a-z]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[- ./]?\d+$", re.I)
_TIMES = ("idle_since",)


async def show_waste(session: Session, min_age: int, *, everywhere: bool) -> None:
    view = await widest_view(session, everywhere=everywhere)
    warn_of_set_aside(session, view.leases)
    report = waste_of(view, session.hint, now := time.time(), min_age)
    if session.terminal.output == "csv":
        _write_csv(Waste, report.workloads)
    else:
        session.terminal.result(report, _waste_lines(report, now, min_age))


async def show_usage(terminal: Terminal, question: prometheus.Question) -> None:
    report = await prometheus.ask(question, time.time())
    if terminal.output == "csv":
        _write_csv(UsageRow, report.rows, currency=report.currency, covered_percent=report.covered_percent)
    else:
        terminal.result(report, _usage_lines(report))
    if report.gaps:
        longest = sorted(report.gaps, key=lambda gap: -gap.seconds)
        gaps = listed([f"{span(gap.seconds)} from {gap.start}" for gap in longest])
        terminal.warn(f"the figures cover {report.covered_percent:g}% of the time. Nothing is known of {gaps}.")
    if report.unpriced_models:
        terminal.warn(f"the costs leave out {listed(report.unpriced_models)}; add them to the chart's prices.")


def _waste_lines(report: WasteReport, now: float, min_age: int) -> Iterator[Text]:
    yield line((verdict_of(report, min_age), "bold"))
    rows = [heading("WORKLOAD", "SPARE", "HOLDS", "PER CARD", "PEAK", "IDLE")]
    for workload in report.workloads:
        idle = span(now - parse_time(workload.idle_since)) if workload.idle_since else "-"
        some = (
            f" ({workload.idle_holders} of {workload.holders})" if workload.idle_since and workload.holders > 1 else ""
        )
        name = line((f"{workload.namespace}/", "dim"), workload.workload)
        sizes = size(workload.held_mib), size(workload.each_mib), size(workload.peak_mib) if workload.peak_mib else "-"
        rows.append([name, (size(workload.spare_mib), "bold yellow"), *sizes, idle + some])
        rows += ([line("  ", (advice, "cyan"))] for advice in workload.advice)
    if report.workloads:
        yield from (line(), *table(rows, right=(1, 2, 3, 4)))


def _usage_lines(report: UsageReport) -> Iterator[Text]:
    yield line((f"Card-hours from {report.start} to {report.end}", "bold"))
    costs = [f"COST {report.currency}", "OF IT IDLE"] if report.currency is not None else []
    rows: list[Sequence[Part]] = [heading(report.by.upper(), "GRANTED", "USED", "IDLE", "PARKED", "BORROWED", *costs)]
    for row in report.rows:
        figures = row.granted, row.used, row.idle, row.parked, row.borrowed, *(row.cost, row.idle_cost)[: len(costs)]
        rows.append([row.name or "(none)", *("-" if figure is None else f"{figure:,.2f}" for figure in figures)])
    yield from (line(), *table(rows, right=range(1, len(rows[0]))))


def _write_csv(kind: type, rows: Sequence[Any], **in_every_row: object) -> None:
    names, writer = [column.name for column in fields(kind)], csv.writer(sys.stdout)
    writer.writerow(map(camel_case, [*names, *in_every_row]))
    for row in rows:
        values = {name: getattr(row, name) for name in names} | in_every_row
        writer.writerow(value if name in _TIMES else cell(value) for name, value in values.items())


def cell(value: object) -> object:
    """An apostrophe keeps text as text."""
    if isinstance(value, list):
        value = " | ".join(value)
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if _NOT_TEXT.match(text) else text
