"""What a pod or a reservation asks for, after parsing."""

import re
from collections.abc import Mapping
from enum import StrEnum
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from gpulease.model.links import Link


class InvalidRequest(ValueError):
    """The text names the cause and the fix, and is shown to the user as it is."""


class Policy(StrEnum):
    """Whether a request takes the fullest cards that fit, or the emptiest."""

    PACK = "pack"
    SPREAD = "spread"


class Part(NamedTuple):
    """What one container has of its pod's grant."""

    container: str
    first_card: int
    cards: int
    share: Fraction = Fraction(1)  # of the grant's memory on each of those

    def of(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """MiB by card, from the grant's. It follows a resize."""
        own = list(sizes.items())[self.first_card : self.first_card + self.cards]
        return {uuid: max(int(mib * self.share), min(mib, 1)) for uuid, mib in own}


class Request(Struct, frozen=True):
    """With neither `memory_mib` nor `memory_percent`, whole cards (or all of the reservation) are meant."""

    memory_mib: int | None = None
    memory_percent: float | None = None
    max_mib: int | None = None  # with this or the next, the grant is elastic
    max_percent: float | None = None
    gpus: int | None = None  # unset: one card, or all of a reservation's cards if memory is unset too
    compute: int = 0
    models: tuple[str, ...] = ()
    uuids: tuple[str, ...] = ()
    exclude_models: tuple[str, ...] = ()
    exclude_uuids: tuple[str, ...] = ()
    card_memory: int = 0  # MiB; the least that each card has in all
    link: Link = Link.NONE  # the least that each pair of its cards must share
    policy: Policy = Policy.PACK
    node_policy: Policy = Policy.PACK
    containers: tuple[str, ...] = ()
    split: tuple[Part, ...] = ()
    ttl: int | None = None  # seconds
    yield_when_idle: int | None = None  # seconds
    serial_start: bool | None = None  # unset: the chart's default
    cap: bool | None = None  # unset: the chart's default
    park: bool = False
    movable: bool = False
    lease: str | None = None
    # The features that its cards must offer, because the pod itself asks for them. A default needs none.
    needs: tuple[str, ...] = ()

    mib_by_card: tuple[tuple[str, int], ...] = ()  # in place of `memory_mib`, for a growth that differs by card
    enlarges: bool = False  # it adds to shares that are on its cards already, so it needs no seat there

    @property
    def is_elastic(self) -> bool:
        return self.max_mib is not None or self.max_percent is not None

    @property
    def whole(self) -> bool:
        return self.memory_mib is None and self.memory_percent is None


def _words(text: str) -> str:
    return " " + " ".join(re.findall(r"[^\W_]+", text.casefold())) + " "


@lru_cache(maxsize=4096)
def names_model(wanted: tuple[str, ...], model: str) -> bool:
    """HAMi prints a model with the vendor before it, as in `NVIDIA-Tesla T4`."""
    spellings = (name for spelling in wanted for name in (spelling, re.sub(r"(?i)^nvidia-(?=.*\w)", "", spelling)))
    return any(_words(spelling) in _words(model) for spelling in spellings)
