"""What the node agent needs to know of its machine. NVML and /proc answer on a real node, a simulation elsewhere."""

from collections.abc import Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field
from typing import Protocol

from gpulease.model.ledger import Health


class ProbeFailed(Exception):
    """Nothing is known, which admits nothing and frees nothing."""


@dataclass(frozen=True, slots=True)
class PodUse:
    """One pod's processes on one card. None means that the driver cannot tell."""

    memory_mib: int | None
    busy: bool | None


@dataclass(frozen=True, slots=True)
class CardReading:
    """One card at one probe."""

    uuid: str
    index: int
    model: str
    total_mib: int
    capacity_mib: int  # what can be granted
    health: Health = Health.HEALTHY
    reason: str = ""
    used_mib: int | None = 0  # by all processes, without the driver's reserve; None if unknown
    pods: Mapping[str, PodUse] | None = field(default_factory=dict)  # by pod UID; None if unknown
    minor: int | None = None  # of its device node
    driver: str = ""  # the version


class Caps(Protocol):
    """The limits of the node's capped pods, and what their processes have counted. All sizes are MiB by card UUID."""

    @property
    def available(self) -> bool: ...

    def set_limits(self, grant_id: str, limits: Mapping[str, int]) -> None:
        """In force when it returns. Does nothing for a grant that no capped container has been started under."""

    def counted(self, grant_id: str) -> Mapping[str, int] | None:
        """None for such a grant. Raises ProbeFailed."""


class Machine(Protocol):
    """The node's cards and processes."""

    async def probe(self) -> Sequence[CardReading]:
        """Read every card within a deadline, or raise ProbeFailed."""

    async def live_pods(self) -> AbstractSet[str]:
        """The UIDs of the pods that have any process left, a sandbox included, or raise ProbeFailed."""
