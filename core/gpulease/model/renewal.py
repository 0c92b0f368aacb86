"""The last renewal of a pod's lease, as the pod records it. A lease or a ledger that is made again reads it there."""

from typing import NamedTuple

from gpulease.model.times import format_time, parse_time


class Renewal(NamedTuple):
    """A change of the ttl is a renewal too. `ttl` is in seconds, and None once it has been taken off."""

    at: float
    ttl: int | None

    @classmethod
    def from_annotation(cls, text: str) -> "Renewal":
        at, _, ttl = text.partition(" ")
        return cls(parse_time(at), int(ttl.removesuffix("s")) if ttl else None)

    @property
    def annotation(self) -> str:
        return f"{format_time(self.at)} {self.ttl}s" if self.ttl else format_time(self.at)

    @property
    def deadline(self) -> float | None:
        return self.at + self.ttl if self.ttl else None
