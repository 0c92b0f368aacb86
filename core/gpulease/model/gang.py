"""A gang as it is stored: what a member's pod says, and what the gang's lease records.

Each member has a place. To the ledger, a place with GPUs is a reservation for one pod, which the gang's lease holds.
"""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated

from msgspec import Struct, field

from gpulease.model import names
from gpulease.model.demands import Demands, Load
from gpulease.model.labels import digest, suffixed_name
from gpulease.model.names import Json
from gpulease.model.request import Request
from gpulease.model.shares import POD, Holder, Shares
from gpulease.model.stored import Stored, Time

# With eight cards to a member, the lease is then about 400 KiB.
MAX_MEMBERS = 512
# In place of a place's id: the pod was let go, and runs as an ordinary one.
ALONE = "none"

_JOB_INDEX = "batch.kubernetes.io/job-completion-index"


def gang_name(name: str, identity: str) -> str:
    """The name of a gang's lease. `identity` tells gangs of one name apart."""
    readable = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:56] or "gang"
    return suffixed_name(readable, _suffix(identity))


def _suffix(identity: str) -> str:
    return digest(f"gang/{identity}", 6)


class Member(Struct, frozen=True, dict=True):
    """One pod or reservation that needs a place. Only a gang's members have the fields from `gang` on."""

    holder: Holder
    request: Request | None  # None if it needs no GPU
    demands: Demands = Demands()
    labels: Mapping[str, str] = {}
    gang: str = ""  # the name of the gang's lease
    size: int = 0  # of the gang, if the pod says so
    sources: tuple[str, ...] = ()  # KIND/NAME of the objects that say more
    place: str = ""
    gates: tuple[str, ...] = ()
    role: str = ""  # the same for a pod and its replacement, where their controller tells its pods apart

    @classmethod
    def from_json(cls, pod: Json, holder: Holder, request: Request | None) -> "Member":
        annotations = pod["metadata"]["annotations"]
        return cls(
            holder=holder,
            gang=annotations[names.GRANT_GANG],
            request=request,
            demands=Demands.from_json(pod),
            labels=pod["metadata"].get("labels") or {},
            size=int(annotations.get(names.GRANT_GANG_SIZE, 0)),
            sources=tuple(annotations.get(names.GRANT_GANG_SOURCES, "").split()),
            place=annotations.get(names.GRANT_PLACE, ""),
            gates=tuple(gate["name"] for gate in pod["spec"].get("schedulingGates") or ()),
            role=annotations.get(_JOB_INDEX, holder.name),
        )

    def load_on(self, node: str) -> Load:
        """What it will take of a node once it is bound there."""
        demands = self.demands
        return Load(
            0, self.holder.uid, node, demands.amounts, self.holder.namespace, self.labels, demands.anti_affinities
        )

    def is_gang_of(self, controller: str) -> bool:
        """Whether its gang is all of this controller's pods and no others, as when nothing else names one."""
        return bool(controller) and self.gang.endswith(_suffix(controller))

    @property
    def alone(self) -> bool:
        return self.place == ALONE

    @property
    def gated(self) -> bool:
        return names.GANG_GATE in self.gates

    @property
    def other_gates(self) -> list[str]:
        return [gate for gate in self.gates if gate != names.GANG_GATE]

    @cached_property
    def shape(self) -> str:
        """Members of one shape can take each other's places. It is stored, so it covers only what takes room."""
        request = self.request
        cards = request and (request.memory_mib, request.memory_percent, request.gpus or 1, request.compute)
        return digest(repr((cards, self.demands.amounts)), 12)

    @cached_property
    def kind(self) -> str:
        """Members of one kind fit on the same nodes."""
        return digest(repr((self.request, self.demands)), 16)


class Place(Stored, frozen=True):
    """Where one member runs."""

    id: Annotated[str, "With devices, it is the id of a grant."]
    node: Annotated[str, "The member's node."]
    shape: Annotated[str, "Stands for the room that the member takes. A replacement must have the same."]
    role: Annotated[str, "The member's index or name. A replacement with the same one is preferred."]
    pod: Annotated[str, "The last pod that had the place."]
    pod_uid: Annotated[str, "That pod's UID, until it has left."] = field(default="", name="podUID")
    devices: Annotated[Shares, "The member's part of each card."] = ()

    def occupant(self, namespace: str) -> Holder:
        return Holder(POD, namespace, self.pod, self.pod_uid)


class GangRecord(Stored, frozen=True):
    """The part of a lease's status that only a gang has."""

    size: Annotated[int, "How many members start together."] = 0
    places: Annotated[tuple[Place, ...], "One for each member."] = ()
    start_by: Annotated[Time | None, "When it is taken down, unless every place has a bound pod by then."] = None
    failures: Annotated[int, "Starts that have failed in a row."] = 0
    last_failure: Annotated[str, "Which member failed then, and why."] = ""
    retry_at: Annotated[Time | None, "When it queues again."] = None
    avoid: Annotated[tuple[str, ...], "The nodes of the members that failed. It takes them only if it must."] = ()
