"""A GPULease: a pod's record if it has a `podRef`, a gang's if it has `gang`, otherwise a user's reservation."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from gpulease.model.compatibility import check_requires, known_value
from gpulease.model.gang import GangRecord
from gpulease.model.ledger import LEASE, POD, Holder
from gpulease.model.names import API_VERSION, ENDED_ANNOTATION, GRANT_YIELDS, WORKLOAD_ANNOTATION, Json
from gpulease.model.parsing import request_from_spec
from gpulease.model.reasons import STORED_REASONS
from gpulease.model.request import InvalidRequest, Request
from gpulease.model.times import optional_time


class Phase(StrEnum):
    """Revoking means that its pods were told to stop and still have the memory."""

    PENDING = "Pending"
    ACTIVE = "Active"
    PARKED = "Parked"
    REVOKING = "Revoking"
    ENDED = "Ended"


_PHASES = frozenset(Phase)


class Action(StrEnum):
    """What an owner can order. A pod that is held stays parked even when it has GPU work to do."""

    PARK = "Park"
    HOLD = "Hold"
    WAKE = "Wake"


class Order(NamedTuple):
    """An owner's order. Each id is obeyed once."""

    action: Action
    id: str


class Lease(Struct, frozen=True):
    """One version of a lease. `spec` and `status` are as stored; `lease_status` makes the next status."""

    namespace: str
    name: str
    uid: str
    version: int
    generation: int
    created_at: float
    spec: Json
    status: Json
    request: Request | None
    request_error: str

    deleting: bool = False  # somebody's finalizer keeps it
    labels: Mapping[str, str] = {}
    ended_as: str = ""  # what its annotation says, which outlasts the status in a backup
    gang: GangRecord | None = None  # set for a gang's lease
    workload: str = ""  # the controller of its pod
    yields: int = 0  # its pod's

    @classmethod
    def from_json(cls, body: Json) -> "Lease":
        metadata, spec, status = body["metadata"], body.get("spec") or {}, body.get("status") or {}
        check_requires(status)
        known_value(status.get("phase", Phase.PENDING), _PHASES, "phase")
        known_value(status.get("reason", ""), STORED_REASONS, "reason")
        known_value(spec.get("parking", {}).get("action", Action.WAKE), tuple(Action), "order")
        try:
            request, request_error = request_from_spec(spec), ""
        except InvalidRequest as error:
            request, request_error = None, str(error)
        annotations = metadata.get("annotations") or {}
        yields = annotations.get(GRANT_YIELDS, "")  # its owner can write anything there
        return cls(
            yields=int(yields[:4]) if yields.isdecimal() else 0,
            namespace=metadata["namespace"],
            name=metadata["name"],
            uid=metadata.get("uid", ""),
            version=int(metadata.get("resourceVersion") or 0),
            generation=metadata.get("generation", 1),
            created_at=optional_time(metadata.get("creationTimestamp")) or 0.0,
            spec=spec,
            status=status,
            request=request,
            request_error=request_error,
            deleting="deletionTimestamp" in metadata,
            labels=metadata.get("labels") or {},
            ended_as=annotations.get(ENDED_ANNOTATION, ""),
            workload=annotations.get(WORKLOAD_ANNOTATION, ""),
            gang=GangRecord.from_json(status.get("gang") or {}) if "gang" in spec else None,
        )

    @classmethod
    def stand_in(cls, holder: Holder) -> "Lease":
        """For a holder whose lease is not in the cache. Of a reservation, it is enough to read the real one live."""
        return cls(holder.namespace, holder.name, holder.uid, 0, 1, 0.0, {}, {}, None, "")

    def with_status(self, status: Json) -> Json:
        """The body of a status write, conditional on this version."""
        identity = {"namespace": self.namespace, "name": self.name, "uid": self.uid}
        metadata = {**identity, "resourceVersion": str(self.version)}
        return {"apiVersion": API_VERSION, "kind": LEASE, "metadata": metadata, "spec": self.spec, "status": status}

    @property
    def is_stored(self) -> bool:
        """False for a stand-in, such as the lease of a pod in a namespace where none may be created."""
        return bool(self.version)

    @property
    def is_reservation(self) -> bool:
        """Whether the lease itself is the holder, as a gang's is too."""
        return "podRef" not in self.spec

    @property
    def holder(self) -> Holder:
        if self.is_reservation:
            return Holder(LEASE, self.namespace, self.name, self.uid)
        return Holder(POD, self.namespace, self.spec["podRef"]["name"], self.spec["podRef"]["uid"])

    @property
    def phase(self) -> Phase:
        return Phase(self.status.get("phase", Phase.PENDING))

    @property
    def reason(self) -> str:
        return str(self.status.get("reason", ""))

    @property
    def node(self) -> str:
        return str(self.status.get("node", ""))

    @property
    def grant_id(self) -> str:
        return str(self.status.get("grantId", ""))

    @property
    def has_grant(self) -> bool:
        return self.phase in (Phase.ACTIVE, Phase.PARKED, Phase.REVOKING)

    @property
    def waiting(self) -> bool:
        return self.phase is Phase.PENDING and not self.deleting and not self.ended_as

    def committed(self, grant_id: str) -> bool:
        return grant_id in self.grant_ids

    @property
    def grant_ids(self) -> list[str]:
        if not self.has_grant:
            return []
        return [place.id for place in self.gang.places] if self.gang else [self.grant_id]

    @property
    def nodes(self) -> set[str]:
        """Those of its grants."""
        return {place.node for place in self.gang.places} if self.gang else {self.node} - {""}

    def time(self, key: str) -> float | None:
        return optional_time(self.status.get(key))

    @property
    def deadline(self) -> float | None:
        """When it expires, counting a renewal or a new ttl that the operator has not seen yet."""
        if (renewed_at := self.renewed_at) is None or self.request is None:
            return self.time("expiresAt")
        return None if self.request.ttl is None else renewed_at + self.request.ttl

    @property
    def peak_mib(self) -> int:
        """The most that it was seen to use on one card."""
        now = (share.get("usedMiB", 0) for share in self.status.get("devices") or ())
        return int(max([self.status.get("peakMiB", 0), *now]))

    @property
    def renewed_at(self) -> float | None:
        """None unless that was under its present grant."""
        renewed_at, granted_at = optional_time(self.spec.get("renewTime")), self.time("grantedAt") or 0
        return renewed_at if renewed_at and self.phase is not Phase.PENDING and renewed_at >= granted_at else None

    @property
    def resized_at(self) -> float | None:
        return optional_time(self.spec.get("resizeTime"))

    @property
    def order(self) -> Order | None:
        given = self.spec.get("parking")
        return Order(Action(given["action"]), given["id"]) if given else None
