"""What a simulated pod does, as its annotations tell it. They may change while it runs."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from gpulease.model.names import Json
from gpulease.model.parsing import whole_number
from gpulease.model.quantities import Memory, parse_duration, parse_memory, quoted
from gpulease_sandbox.nodes.description import PREFIX


class Workload(Struct, frozen=True):
    """What a simulated pod does, from its annotations."""

    pull_fails: bool = False
    start_delay: float = 0
    ready_after: float = 0
    run_for: float = float("inf")
    exit_code: int = 0
    stop_delay: float = 0
    uses: Memory | None = None  # on each of its cards; unset means all that it was granted
    idle: bool = False
    utilisation: int = 0  # percent, while it works
    only_copies: bool = False  # its work is seen by the cap's library, and not by NVML
    bypasses_cap: bool = False
    park_fails: bool = False

    @classmethod
    def of(cls, pod: Json) -> "Workload":
        """Raises ValueError."""
        fields = {}
        for key, text in (pod["metadata"].get("annotations") or {}).items():
            if key.startswith(PREFIX):
                name = key.removeprefix(PREFIX)
                if name not in _PARSERS:
                    raise ValueError(f"{quoted(key)} is unknown; a pod can have {', '.join(_PARSERS)}")
                try:
                    fields[name.replace("-", "_")] = _PARSERS[name](text)
                except ValueError as error:
                    raise ValueError(f"{key}: {error}") from error
        return cls(**fields)


def _memory(text: str) -> Memory:
    return Memory(mib=0) if text.strip() == "0" else parse_memory(text).checked()


def _flag(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(f"{quoted(text)} is neither true nor false")
    return text.lower() == "true"


def _exit_code(text: str) -> int:
    if not (text.isdecimal() and int(text) < 256):
        raise ValueError(f"{quoted(text)} is not a number from 0 to 255")
    return int(text)


_PARSERS: dict[str, Callable[[str], Any]] = {
    "pull-fails": _flag,
    "start-delay": parse_duration,
    "ready-after": parse_duration,
    "run-for": parse_duration,
    "exit-code": _exit_code,
    "stop-delay": parse_duration,
    "uses": _memory,
    "idle": _flag,
    "utilisation": lambda text: whole_number(text.removesuffix("%"), 0, 100, "it is a percentage"),
    "only-copies": _flag,
    "bypasses-cap": _flag,
    "park-fails": _flag,
}
