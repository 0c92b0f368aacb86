"""What a pod or a reservation asks for, after parsing."""

import re
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache


class InvalidRequest(ValueError):
    """The text names the cause and the fix, and is shown to the user as it is."""


class Policy(StrEnum):
    """Whether a request takes the fullest cards that fit, or the emptiest."""

    PACK = "pack"
    SPREAD = "spread"


@dataclass(frozen=True, slots=True)
class Request:
    """With neither `memory_mib` nor `memory_percent`, whole cards (or all of the reservation) are meant."""

    memory_mib: int | None = None
    memory_percent: float | None = None
    gpus: int | None = None  # unset: one card, or all of a reservation's cards if memory is unset too
    compute: int = 0
    models: tuple[str, ...] = ()
    uuids: tuple[str, ...] = ()
    exclude_models: tuple[str, ...] = ()
    exclude_uuids: tuple[str, ...] = ()
    policy: Policy = Policy.PACK
    containers: tuple[str, ...] = ()
    ttl: int | None = None  # seconds
    yield_when_idle: int | None = None  # seconds
    serial_start: bool | None = None  # unset: the chart's default
    cap: bool | None = None  # unset: the chart's default
    park: bool = False
    lease: str | None = None

    mib_by_card: tuple[tuple[str, int], ...] = ()  # in place of `memory_mib`, for a growth that differs by card

    @property
    def whole(self) -> bool:
        return self.memory_mib is None and self.memory_percent is None


def _words(text: str) -> str:
    return " " + " ".join(re.findall(r"[^\W_]+", text.casefold())) + " "


@lru_cache(maxsize=4096)
def names_model(wanted: tuple[str, ...], model: str) -> bool:
    return any(_words(each) in _words(model) for each in wanted)
