"""A gang as it is stored: what a member's pod says, and what the gang's lease records.

Each member has a place. To the ledger, a place with GPUs is a reservation for one pod, which the gang's lease holds.
"""

from functools import cached_property

from msgspec import Struct

from gpulease.model import names
from gpulease.model.compatibility import to_stored, unknown_fields
from gpulease.model.demands import Demands
from gpulease.model.labels import digest
from gpulease.model.ledger import POD, Holder, Shares
from gpulease.model.ledger_format import read_shares, write_shares
from gpulease.model.names import Json
from gpulease.model.request import Request
from gpulease.model.times import format_optional, optional_time

# With eight cards to a member, the lease is then about 400 KiB.
MAX_MEMBERS = 512
# In place of a place's id: the pod was let go, and runs as an ordinary one.
ALONE = "none"

_JOB_INDEX = "batch.kubernetes.io/job-completion-index"
_PLACE_FIELDS = frozenset({"id", "node", "devices", "shape", "role", "pod", "podUID"})
_RECORD_FIELDS = frozenset({"size", "places", "startBy", "failures", "lastFailure", "retryAt", "avoid"})


class Member(Struct, frozen=True, dict=True):
    """One pod's part in a gang."""

    holder: Holder
    gang: str  # the name of the gang's lease
    request: Request | None  # None if it needs no GPU
    demands: Demands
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
            size=int(annotations.get(names.GRANT_GANG_SIZE, 0)),
            sources=tuple(annotations.get(names.GRANT_GANG_SOURCES, "").split()),
            place=annotations.get(names.GRANT_PLACE, ""),
            gates=tuple(gate["name"] for gate in pod["spec"].get("schedulingGates") or ()),
            role=annotations.get(_JOB_INDEX, holder.name),
        )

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


class Place(Struct, frozen=True):
    """Where one member runs. If it has devices, its id is that of a grant."""

    id: str
    node: str
    devices: Shares
    shape: str
    role: str
    pod: str  # the last one that had it
    pod_uid: str  # empty once that has left
    unknown: Json | None = None

    def occupant(self, namespace: str) -> Holder:
        return Holder(POD, namespace, self.pod, self.pod_uid)


class GangRecord(Struct, frozen=True):
    """A gang's lease's `status.gang`."""

    size: int = 0
    places: tuple[Place, ...] = ()
    start_by: float | None = None  # set while a place has no bound pod
    failures: int = 0  # starts that have failed in a row
    last_failure: str = ""
    retry_at: float | None = None
    avoid: tuple[str, ...] = ()  # the nodes on which the last start failed
    unknown: Json | None = None

    @classmethod
    def from_json(cls, stored: Json) -> "GangRecord":
        return cls(
            size=stored.get("size", 0),
            places=tuple(map(_read_place, stored.get("places", ()))),
            start_by=optional_time(stored.get("startBy")),
            failures=stored.get("failures", 0),
            last_failure=stored.get("lastFailure", ""),
            retry_at=optional_time(stored.get("retryAt")),
            avoid=tuple(stored.get("avoid", ())),
            unknown=unknown_fields(stored, _RECORD_FIELDS),
        )

    def to_json(self) -> Json:
        return to_stored(
            self.unknown,
            size=self.size or None,
            places=list(map(_write_place, self.places)) or None,
            startBy=format_optional(self.start_by),
            failures=self.failures or None,
            lastFailure=self.last_failure or None,
            retryAt=format_optional(self.retry_at),
            avoid=list(self.avoid) or None,
        )


def _read_place(place: Json) -> Place:
    return Place(
        id=place["id"],
        node=place["node"],
        devices=read_shares(place.get("devices", [])),
        shape=place["shape"],
        role=place["role"],
        pod=place["pod"],
        pod_uid=place.get("podUID", ""),
        unknown=unknown_fields(place, _PLACE_FIELDS),
    )


def _write_place(place: Place) -> Json:
    return to_stored(
        place.unknown,
        id=place.id,
        node=place.node,
        devices=write_shares(place.devices) or None,
        shape=place.shape,
        role=place.role,
        pod=place.pod,
        podUID=place.pod_uid or None,
    )
