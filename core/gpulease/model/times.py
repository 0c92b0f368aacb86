"""Times are epoch seconds inside and RFC 3339 in UTC outside, so the local time zone never matters."""

from collections.abc import Callable
from datetime import UTC, datetime

Clock = Callable[[], float]


def parse_time(text: str) -> float:
    return datetime.fromisoformat(text.upper()).timestamp()


def optional_time(text: str | None) -> float | None:
    return parse_time(text) if text else None


def format_time(seconds: float) -> str:
    moment = datetime.fromtimestamp(round(seconds, 3), UTC)
    return moment.isoformat(timespec="milliseconds" if moment.microsecond else "seconds").replace("+00:00", "Z")


def format_optional(seconds: float | None) -> str | None:
    return None if seconds is None else format_time(seconds)
