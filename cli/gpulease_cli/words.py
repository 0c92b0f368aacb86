"""Figures and names as people read them. Imports nothing heavy, since `--help` loads it."""

import sys
from collections.abc import Sequence
from pathlib import Path


def program() -> str:
    """The command as the user typed it, for hints that can be pasted."""
    return "kubectl gpulease" if Path(sys.argv[0]).name.startswith("kubectl") else "gpulease"


def printable(text: str) -> str:
    """Spells out control and invisible characters, so that text from the cluster cannot steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def size(mib: float) -> str:
    """Short, and rounded down so that what is shown as free can be asked for."""
    if mib < 1024:
        return f"{int(mib)}Mi" if mib > 0 else "0"
    unit, amount = ("Gi", mib / 1024) if mib < 10 << 20 else ("Ti", mib / (1 << 20))
    return f"{int(amount * 10) / 10:g}{unit}"


def span(seconds: float) -> str:
    """The two largest units, as kubectl shows an age."""
    left = max(0, round(seconds))
    for large, small, (length, step) in (("d", "h", (86400, 3600)), ("h", "m", (3600, 60)), ("m", "s", (60, 1))):
        if left >= length:
            whole, rest = left // length, left % length // step
            return f"{whole}{large}{rest}{small}" if rest and (whole < 10 or large == "h") else f"{whole}{large}"
    return f"{left}s"


def counted(count: float, noun: str) -> str:
    return f"{count:.0f} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[str], limit: int = 3, last: str = "and") -> str:
    shown = list(items) if len(items) <= limit + 1 else [*items[:limit], f"{len(items) - limit} more"]
    return f"{', '.join(shown[:-1])} {last} {shown[-1]}" if len(shown) > 1 else "".join(shown)
