"""A picture as lines of text."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace
from rich.text import Text

from gpulease.model.reasons import HOPELESS
from gpulease.model.shares import POD
from gpulease.model.times import optional_time, parse_time
from gpulease_cli.terminal import Part, heading, line, table
from gpulease_cli.top.picture import (
    CardPicture,
    HolderPicture,
    NodePicture,
    Picture,
    QuotaPicture,
    WaiterPicture,
    closed_cards,
    scope_note,
)
from gpulease_cli.words import counted, size, span

BAR_WIDTH = 32
_SOON = 600


class _Ink(NamedTuple):
    """How one part of a bar is drawn."""

    meaning: str
    glyph: str
    ascii_glyph: str
    style: str


# Each has its own glyph, so a bar reads without colour too.
_USED = _Ink("used", "█", "#", "green")
_BOOKED = _Ink("booked", "▒", "=", "cyan")
_UNACCOUNTED = _Ink("used without a grant", "▓", "!", "red")
_NOMINATED = _Ink("kept for a waiter", "░", "+", "yellow")
_FREE = _Ink("free", "·", ".", "dim")


def bar_cells(amounts: list[int], whole: int, width: int = BAR_WIDTH) -> list[int]:
    """Cells for each amount, and last for what is left. Anything above zero gets one, however small."""
    ends = [min(end, whole) for end in accumulate(amounts)] + [whole]
    parts = [end - start for start, end in zip([0, *ends], ends, strict=False)]
    if whole <= 0:
        return [0] * len(amounts) + [width]
    cells = [max(1, round(part * width / whole)) if part else 0 for part in parts]
    cells[cells.index(max(cells))] += width - sum(cells)
    return cells


class Screen:
    """Lays a `Picture` out as lines of text."""

    def __init__(self, now: float, *, ascii_only: bool = False) -> None:
        self._now, self._ascii_only = now, ascii_only
        self._inks = {_USED, _BOOKED, _FREE}

    def lines(self, picture: Picture, height: int | None = None) -> list[Text]:
        """Within `height`, holders go first and then cards, so that the queue stays in sight."""
        above = [_summary(picture), line()]
        below = self._teams(picture, with_holders=height is None) + self._quotas(picture) + self._queue(picture, height)
        room = None if height is None else max(2, height - len(above) - len(below))
        picture = replace(picture, nodes=picture.nodes[:room])  # the rest could not be seen
        cards = self._cards(picture, with_holders=True)
        if room and len(cards) > room:
            cards = self._cards(picture, with_holders=False)
        if room and len(cards) > room:
            cards = [*cards[: room - 1], line(("and more; name nodes to see the others", "dim"))]
        return above + cards + below

    def _cards(self, picture: Picture, *, with_holders: bool) -> list[Text]:
        if not picture.nodes:
            empty = "No node has published a GPU. `doctor` says why." if picture.whole_cards else scope_note(picture)
            return [line(empty)]
        rows = [heading("GPU / HOLDER", "BOOKED", "USED", "FREE", "AGE", "")]
        for node in picture.nodes:
            rows.append([_node_title(node)])
            for card in node.gpus:
                rows.append(self._card_row(card, node))
                if with_holders:
                    rows += self._holder_rows(card)
        inks = [ink for ink in (_USED, _BOOKED, _UNACCOUNTED, _NOMINATED, _FREE) if ink in self._inks]
        legend = Text("  ").join(line(self._stroke(ink, 1), (f" {ink.meaning}", "dim")) for ink in inks)
        return table(rows, right=(1, 2, 3, 4)) + ([line("     ", legend)] if picture.whole_cards else [])

    def _card_row(self, card: CardPicture, node: NodePicture) -> list[Part]:
        if card.memory_mib is None:
            return [f"  {card.uuid}", size(card.booked_mib), _figure(card.used_mib), "-", "", ""]
        used = min(card.booked_mib, max(0, (card.used_mib or 0) - card.unaccounted_mib))
        parts = {
            _USED: used,
            _BOOKED: card.booked_mib - used,
            _UNACCOUNTED: card.unaccounted_mib,
            _NOMINATED: card.nominated_mib,
        }
        notes: list[Part] = [card.model or ""] if len({card.model for card in node.gpus}) > 1 else []
        if card.utilisation:
            notes.append(f"{card.utilisation}% busy")
        if card.closed:
            notes.append((card.closed, "red" if card.closed.startswith("failed") else "yellow"))
        if card.unaccounted_mib:
            notes.append((f"{size(card.unaccounted_mib)} used without a grant", "red"))
        if card.nominated_mib:
            notes.append((f"{size(card.nominated_mib)} kept for a waiter", "yellow"))
        return [
            line(f" {card.index:>2}  ", self._bar(parts, card.memory_mib)),
            line(size(card.booked_mib), (f"/{size(card.memory_mib)}", "dim")),
            _figure(card.used_mib),
            (size(card.free_mib or 0), "bold green" if card.free_mib else "dim"),
            "",
            _joined(notes),
        ]

    def _holder_rows(self, card: CardPicture) -> Iterator[list[Part]]:
        for holder in card.holders:
            indent = " " * (7 if holder.reservation else 5)
            granted_at = optional_time(holder.granted_at)
            yield [
                line(indent, (f"{holder.namespace}/", "dim"), holder.name),
                (size(holder.memory_mib), "dim" if holder.reservation else ""),
                (_figure(holder.used_mib), "red" if holder.over_budget else ""),
                "",
                (span(self._now - granted_at) if granted_at else "", "dim"),
                _joined(list(self._notes(holder))),
            ]

    def _notes(self, holder: HolderPicture) -> Iterator[Part]:
        if holder.kind != POD:
            yield f"gang of {holder.gang}" if holder.gang else "reservation", "cyan"
        if holder.utilisation:
            yield f"{holder.utilisation}% busy"
        if holder.max_mib:
            yield f"elastic from {size(holder.certain_mib or 0)} to {size(holder.max_mib)}", "cyan"
        if holder.priority:
            yield f"priority {holder.priority}", "dim"
        if holder.compute:
            yield f"{holder.compute}% compute", "dim"
        if holder.borrowed:
            yield "borrowed", "magenta"
        if holder.over_budget:
            yield "over its grant", "red"
        if holder.ending:
            yield f"stopping ({holder.ending})", "yellow"
            return
        if holder.parked_at:
            yield f"{size(holder.parked_mib or 0)} parked for {span(self._now - parse_time(holder.parked_at))}", "cyan"
        if holder.parked_at and holder.copied_mib is not None:
            yield f"{size(holder.copied_mib)} in host RAM", "dim"
        if holder.waits_for:
            yield f"wants to wake ({holder.waits_for})", "yellow"
        idle = f"idle for {span(self._now - parse_time(holder.idle_since))}" if holder.idle_since else "idle"
        if holder.yielding or holder.idle_since:
            yield f"{idle}, will yield" if holder.yielding else idle, "cyan"
        if holder.expires_at:
            left = parse_time(holder.expires_at) - self._now
            yield f"expires in {span(left)}" if left > 0 else "expired", "yellow" if left < _SOON else "dim"

    def _teams(self, picture: Picture, *, with_holders: bool) -> list[Text]:
        rows = [heading("TEAM / HOLDER", "GUARANTEED", "USED", "BORROWED", "WAITING")]
        for team in picture.teams:
            rows.append([(team.name, "bold"), team.guaranteed, team.used, team.borrowed, str(team.waiting)])
            for holder in team.holders if with_holders else ():
                name, held = line("  ", (f"{holder.namespace}/", "dim"), holder.name), size(holder.memory_mib)
                rows.append([name, "", held, held if holder.borrowed else "", ""])
        return [line(), *table(rows, right=(1, 2, 3, 4))] if picture.teams else []

    def _quotas(self, picture: Picture) -> list[Text]:
        rows = [heading("QUOTA", "", "MEMORY", "LEASES"), *map(self._quota_row, picture.quotas)]
        return [line(), *table(rows, right=(2, 3))] if picture.quotas else []

    def _quota_row(self, quota: QuotaPicture) -> list[Part]:
        limited = quota.limit_mib is not None
        used, limit = (quota.used_mib, quota.limit_mib) if limited else (quota.used_leases, quota.limit_leases)
        return [
            line((f"{quota.namespace}/", "dim"), quota.name),
            self._bar({_BOOKED: used}, limit or 0, BAR_WIDTH // 2),
            line(size(quota.used_mib), (f"/{size(quota.limit_mib or 0)}" if limited else "", "dim")),
            line(str(quota.used_leases), ("" if quota.limit_leases is None else f"/{quota.limit_leases}", "dim")),
        ]

    def _queue(self, picture: Picture, height: int | None) -> list[Text]:
        if not picture.queue:
            return []
        shown = picture.queue if height is None else picture.queue[: max(3, height // 4)]
        rows = [heading("WAITING", "WANTS", "PRIORITY", "AGE", "REASON")]
        for waiter in shown:
            rows.append(
                [
                    line((f"{waiter.namespace}/", "dim"), waiter.name),
                    waiter.request + _kind_note(waiter),
                    str(waiter.priority),
                    span(self._now - parse_time(waiter.since)),
                    (waiter.reason, "red" if waiter.reason in HOPELESS else "yellow"),
                ]
            )
        if hidden := len(picture.queue) - len(shown):
            rows.append([(f"and {hidden} more", "dim")])
        return [line(), *table(rows, right=(2, 3))]

    def _bar(self, parts: dict[_Ink, int], whole: int, width: int = BAR_WIDTH) -> Text:
        cells = bar_cells(list(parts.values()), whole, width)
        self._inks |= {ink for ink, amount in parts.items() if amount}
        return line(*(self._stroke(ink, count) for ink, count in zip([*parts, _FREE], cells, strict=True)))

    def _stroke(self, ink: _Ink, cells: int) -> Part:
        return (ink.ascii_glyph if self._ascii_only else ink.glyph) * cells, ink.style


def _summary(picture: Picture) -> Text:
    cards = [card for node in picture.nodes for card in node.gpus]
    booked, capacity = sum(card.booked_mib for card in cards), sum(card.memory_mib or 0 for card in cards)
    where = f"{counted(len(cards), 'GPU')} on {counted(len(picture.nodes), 'node')}"
    parts: list[Part] = [(where if picture.whole_cards else f"Leases on {where}" if cards else "No leases", "bold")]
    if closed := closed_cards(picture):
        parts.append((f"{closed} closed", "yellow"))
    parts.append(f"{size(booked)} of {size(capacity)} booked" if picture.whole_cards else f"{size(booked)} booked")
    if any(card.used_mib is not None for card in cards):
        parts.append(f"{size(sum(card.used_mib or 0 for card in cards))} used")
    parts.append((f"{len(picture.queue)} waiting", "yellow") if picture.queue else "nobody waiting")
    scope = f"  (holders in {picture.namespace} only)" if picture.whole_cards else f"  (leases in {picture.namespace})"
    return line(_joined(parts), (scope if picture.namespace else "", "dim"))


def _kind_note(waiter: WaiterPicture) -> str:
    if waiter.waits_to:
        return f" (to {waiter.waits_to})"
    return "" if waiter.kind == POD else " (gang)" if waiter.gang else " (reservation)"


def _node_title(node: NodePicture) -> Text:
    models = {card.model for card in node.gpus}
    model = f"  {models.pop() or ''}" if len(models) == 1 else ""
    return line((node.name, "bold"), (model, "dim"), (f"  closed: {node.closed}" if node.closed else "", "red"))


def _figure(mib: int | None) -> str:
    return "-" if mib is None else size(mib)


def _joined(parts: list[Part]) -> Text:
    return Text(", ").join(line(part) for part in parts)
