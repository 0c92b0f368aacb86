"""`--probe`: what the plugin would see on this machine."""

from collections.abc import Iterator, Sequence

import click

from gpulease_device_plugin.hardware.machine import NvmlMachine
from gpulease_device_plugin.machine import CardReading, ProbeFailed

_ACTIVITY = {True: "busy", False: "idle", None: "unknown"}


async def print_probe(machine: NvmlMachine) -> None:
    try:
        cards = await machine.probe()
    except ProbeFailed as error:
        raise click.ClickException(str(error)) from error
    notes = [f"GPU {card.index}: {card.reason}" for card in cards if card.reason]
    notes += [f"GPU {index}: {reason}" for index, reason in machine.nameless.items()]
    try:
        await machine.live_pods()
    except ProbeFailed as error:
        notes.append(f"Pods are unknown: {error}")
    sections = (_card_table(cards), _pod_table(cards), "\n".join(notes))
    click.echo("\n\n".join(section for section in sections if section))


def _card_table(cards: Sequence[CardReading]) -> str:
    rows = [
        (
            card.index,
            card.uuid,
            card.model,
            _mib(card.total_mib),
            _mib(card.capacity_mib),
            _mib(card.used_mib),
            card.health,
        )
        for card in cards
    ]
    return _table(("GPU", "UUID", "MODEL", "TOTAL", "GRANTABLE", "USED", "HEALTH"), rows)


def _pod_table(cards: Sequence[CardReading]) -> str:
    rows = list(_pod_rows(cards))
    return _table(("GPU", "POD UID", "USED", "ACTIVITY"), rows) if rows else ""


def _pod_rows(cards: Sequence[CardReading]) -> Iterator[tuple[object, ...]]:
    for card in cards:
        for uid, use in sorted((card.pods or {}).items()):
            yield card.index, uid, _mib(use.memory_mib), _ACTIVITY[use.busy]


def _mib(size: int | None) -> str:
    return "unknown" if size is None else f"{size}Mi"


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
