"""What the node agent needs to know of its machine. NVML and /proc answer on a real node, a simulation elsewhere."""

from collections.abc import Mapping, Sequence
from collections.abc import Set as AbstractSet
from enum import IntEnum, StrEnum
from typing import NamedTuple, Protocol

from msgspec import Struct

from gpulease.model.card import Health, Instance
from gpulease.model.links import Links
from gpulease.settings import Settings

# A checkpoint and a restore were seen to allocate 4 MiB themselves. The cap allows them this much beyond the limit.
SLACK_MIB = 32


def margin_mib(settings: Settings) -> int:
    """What is kept back on each card. The slack comes out of it, since a restore that finds no room fails for good."""
    return max(settings.margin_mib, SLACK_MIB if settings.parking_enabled else 0)


class ProbeFailed(Exception):
    """Nothing is known, which admits nothing and frees nothing."""


class UnnamedProcess(ProbeFailed):
    """A process is counted, but its id is not known. It is ending, or it tells its id again at its next CUDA call."""


class PodUse(Struct, frozen=True):
    """One pod's processes on one card. None means that the driver cannot tell."""

    memory_mib: int | None
    busy: bool | None
    utilisation: int = 0  # percent


class CardReading(Struct, frozen=True):
    """One card at one probe."""

    uuid: str
    index: int
    model: str
    total_mib: int
    capacity_mib: int  # what can be granted
    health: Health = Health.HEALTHY
    reason: str = ""
    used_mib: int | None = 0  # by all processes, without the driver's reserve; None if unknown
    pods: Mapping[str, PodUse] | None = {}  # by pod UID; None if unknown
    minor: int | None = None  # of its device node
    driver: str = ""  # the version
    links: Links = ()
    instance: Instance | None = None
    instance_ids: tuple[int, ...] = ()  # the driver's, of its GPU instance and its compute instance
    utilisation: int = 0  # percent


class Use(NamedTuple):
    """What a pod has on each card, and the size of grant that this needs. They differ if its containers have parts."""

    used_mib: Mapping[str, int]
    needed_mib: Mapping[str, int]


class Need(NamedTuple):
    """The size that a grant must have on one card for a held allocation."""

    uuid: str
    mib: int


class Caps(Protocol):
    """The limits of the node's capped pods, and what their processes have counted. All sizes are MiB by card UUID."""

    @property
    def available(self) -> bool: ...

    def set_limits(self, grant_id: str, limits: Mapping[str, int], maxima: Mapping[str, int]) -> None:
        """Sets a grant's limits, and an elastic one's maxima, which are in force when this returns.

        Does nothing for a grant that no capped container has been started under.
        """

    def counted(self, grant_id: str) -> Mapping[str, int] | None:
        """Returns what the library has counted, or None for a grant without the library. Raises ProbeFailed."""

    def use(self, grant_id: str, *, highest: bool) -> Use | None:
        """What it has now, or the `highest` since the last such call. None without the library. Raises ProbeFailed."""

    def need(self, grant_id: str) -> Need | None:
        """The least that one of its held allocations waits for. Raises ProbeFailed."""

    async def wait_for_hold(self, grant_id: str) -> None:
        """Returns once an allocation may have begun to wait. Raises ProbeFailed."""

    def answer(self, grant_id: str, need: Need, refusal: str) -> None:
        """Refuses the allocations that need this much. With no `refusal`, it says that their room is on its way."""

    def refusals(self, grant_id: str) -> int:
        """How many allocations were refused since the last call."""

    def has_worked(self, grant_id: str) -> bool | None:
        """Whether the pod may have launched, copied or allocated since the last call. Raises ProbeFailed.

        None for a grant that no container has been started under with the library. The library of release 5ffce4e
        tells nothing, so it is always False there.
        """


class Machine(Protocol):
    """The node's cards and processes."""

    async def probe(self) -> Sequence[CardReading]:
        """Read every card within a deadline, or raise ProbeFailed."""

    async def live_pods(self) -> AbstractSet[str]:
        """The UIDs of the pods that have any process left, a sandbox included, or raise ProbeFailed."""


class SelfTestOutcome(Struct, frozen=True):
    """Why the cap, and why parking, do not work on a card. Each is empty if it works, and otherwise a clause."""

    cap_failure: str = ""
    park_failure: str = ""  # never empty if the cap has failed, since parking needs it


class SelfTester(Protocol):
    """Tries the cap and parking with a CUDA program of its own."""

    @property
    def build(self) -> str:
        """Names the build of the cap's library that it tries."""

    async def run(self, card: CardReading, memory_mib: int, *, parking: bool) -> SelfTestOutcome:
        """Takes at most `memory_mib` of the card, and holds nothing once it has returned or was cancelled.

        It ends within a deadline of its own, and raises nothing. Without `parking`, it tries only the cap.
        """


class DriverRefused(Exception):
    """The driver has answered, with an error."""


class Mode(IntEnum):
    """What the cap's library lets a pod allocate. Where it does not, an allocation waits."""

    AWAKE = 0
    PARKING = 1  # only the processes that hold memory, and libcuda's own thread with the slack
    PARKED = 2  # nothing
    RESTORING = 3  # only that thread


class ProcessState(IntEnum):
    """The values of CUDA's CUprocessState in which a process rests between two steps."""

    RUNNING = 0
    LOCKED = 1
    CHECKPOINTED = 2
    FAILED = 3


class Step(StrEnum):
    """The driver's calls, without their prefix cuCheckpointProcess."""

    LOCK = "Lock"
    CHECKPOINT = "Checkpoint"
    RESTORE = "Restore"
    UNLOCK = "Unlock"


class Checkpointer(Protocol):
    """What parking needs of the node. Any of it may raise ProbeFailed, and then nothing is known of the outcome."""

    def mode(self, grant_id: str) -> Mode | None:
        """It outlasts the plugin. None for a grant that no capped container has been started under."""

    def set_mode(self, grant_id: str, mode: Mode) -> None:
        """Sets the library's mode, which is in force when this returns. Does nothing for such a grant."""

    def processes(self, grant_id: str) -> Mapping[int, int]:
        """The MiB that each holds now, by pid, of the pod's processes that have ever held any. See UnnamedProcess."""

    async def wait_for_call(self, grant_id: str) -> None:
        """Returns once a CUDA call waits in the pod."""

    async def obstacle(self, grant_id: str, promised_mib: int) -> str:
        """Why the pod cannot be parked now, if other pods are about to take that much RAM. It names no figure."""

    async def state(self, pid: int) -> ProcessState:
        """Raises DriverRefused too."""

    async def step(self, step: Step, pid: int) -> None:
        """Raises DriverRefused too. It can hang, and may be cancelled."""

    def kill(self, pid: int) -> None: ...
