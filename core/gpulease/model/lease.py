"""A GPULease. It is a pod's record if it has a `podRef`, a gang's if it has `gang`, and otherwise a reservation."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from msgspec import Struct

from gpulease.model.demands import Demands
from gpulease.model.gang import GangRecord
from gpulease.model.lease_fields import SPEC_RULES, LeaseSpec, LeaseStatus, Phase
from gpulease.model.names import ENDED_ANNOTATION, GRANT_YIELDS, WORKLOAD_ANNOTATION, Json
from gpulease.model.parsing import request_from_spec
from gpulease.model.request import InvalidRequest, Request
from gpulease.model.shares import LEASE, POD, Holder, Sizes
from gpulease.model.stored import Column, Kind, Schema, decode, encode
from gpulease.model.times import optional_time

NO_STATUS = LeaseStatus()


class Lease(Struct, frozen=True):
    """One version of a lease. The functions in `lease_status` make its next status."""

    KIND: ClassVar[Kind] = Kind(
        LEASE,
        short_name="gl",
        namespaced=True,
        description="A claim on GPU memory. gpulease makes one for every requesting pod; "
        "one that a user makes is a reservation.",
        spec=Annotated[LeaseSpec, "The request.", Schema(rules=SPEC_RULES)],
        status=Annotated[LeaseStatus, "What became of the request. Written by gpulease."],
        columns=(
            Column("Phase", "string", ".status.phase"),
            Column("Pod", "string", ".spec.podRef.name"),
            Column("Node", "string", ".status.node"),
            Column("GPUs", "string", ".status.gpus"),
            Column("Memory", "string", ".status.memory"),
            Column("Reason", "string", ".status.reason"),
            Column("Age", "date", ".metadata.creationTimestamp"),
            Column("Parked", "date", ".status.parkedAt"),
            Column("Borrowed", "boolean", ".status.borrowed"),
            Column("Used MiB", "integer", ".status.usedMiB", wide=True),
            Column("Expires", "string", ".status.expiresAt", wide=True),
            Column("Message", "string", ".status.message", wide=True),
        ),
    )

    namespace: str
    name: str
    uid: str
    version: int = 0
    generation: int = 1
    created_at: float = 0.0
    spec: LeaseSpec = LeaseSpec()
    status: LeaseStatus = NO_STATUS
    request: Request | None = None
    request_error: str = ""
    deleting: bool = False  # somebody's finalizer keeps it
    labels: Mapping[str, str] = {}
    ended_as: str = ""  # what its annotation says, which outlasts the status in a backup
    workload: str = ""  # the controller of its pod
    yields: int = 0  # how many of that controller's pods have yielded in a row before this one

    @classmethod
    def from_json(cls, body: Json) -> "Lease":
        metadata, spec = body["metadata"], body.get("spec") or {}
        try:
            request, request_error = request_from_spec(spec), ""
        except InvalidRequest as error:
            request, request_error = None, str(error)
        annotations = metadata.get("annotations") or {}
        yields = annotations.get(GRANT_YIELDS, "")  # its owner can write anything there
        return cls(
            namespace=metadata["namespace"],
            name=metadata["name"],
            uid=metadata.get("uid", ""),
            version=int(metadata.get("resourceVersion") or 0),
            generation=metadata.get("generation", 1),
            created_at=optional_time(metadata.get("creationTimestamp")) or 0.0,
            spec=decode(LeaseSpec, spec),
            status=decode(LeaseStatus, body.get("status")),
            request=request,
            request_error=request_error,
            deleting="deletionTimestamp" in metadata,
            labels=metadata.get("labels") or {},
            ended_as=annotations.get(ENDED_ANNOTATION, ""),
            workload=annotations.get(WORKLOAD_ANNOTATION, ""),
            yields=int(yields[:4]) if yields.isdecimal() else 0,
        )

    @classmethod
    def stand_in(cls, holder: Holder, *, gang: bool = False) -> "Lease":
        """Takes the place of a lease that is not in the cache. It is enough to read a reservation's real one live."""
        return cls(holder.namespace, holder.name, holder.uid, spec=LeaseSpec(gang=gang or None))

    def with_status(self, status: LeaseStatus) -> Json:
        """The body of a status write, conditional on this version."""
        return self.KIND.status_write(self.namespace, self.name, self.uid, self.version, status)

    def has_status(self, status: LeaseStatus) -> bool:
        """Whether writing this would change nothing. A stored time has lost all that is finer than a millisecond."""
        return status == self.status or encode(status) == encode(self.status)

    @property
    def is_stored(self) -> bool:
        """Returns False for a stand-in, such as the lease of a pod in a namespace where none may be created."""
        return bool(self.version)

    @property
    def is_reservation(self) -> bool:
        """Whether the lease itself is the holder, as a gang's is too."""
        return self.spec.pod_ref is None

    @property
    def gang(self) -> GangRecord | None:
        return None if self.spec.gang is None else self.status.gang or GangRecord()

    @property
    def holder(self) -> Holder:
        if pod := self.spec.pod_ref:
            return Holder(POD, self.namespace, pod.name, pod.uid)
        return Holder(LEASE, self.namespace, self.name, self.uid)

    @property
    def demands(self) -> Demands:
        """Which nodes a reservation accepts."""
        return Demands(selector=self.spec.node_selector, tolerations=list(map(encode, self.spec.tolerations)))

    @property
    def phase(self) -> Phase:
        return self.status.phase or Phase.PENDING

    @property
    def reason(self) -> str:
        return self.status.reason

    @property
    def node(self) -> str:
        return self.status.node

    @property
    def grant_id(self) -> str:
        return self.status.grant_id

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
        """The nodes of its grants."""
        return {place.node for place in self.gang.places} if self.gang else {self.node} - {""}

    @property
    def deadline(self) -> float | None:
        """When it expires, counting a renewal or a new ttl that the operator has not seen yet."""
        if (renewed_at := self.renewed_at) is None or self.request is None:
            return self.status.expires_at
        return None if self.request.ttl is None else renewed_at + self.request.ttl

    @property
    def peak_mib(self) -> int:
        """The most that it was seen to use on one card."""
        return max([self.status.peak_mib, *(share.used_mib or 0 for share in self.status.devices)])

    @property
    def booked(self) -> Sizes:
        """What is booked for it on each card. After a shrink, that can be more than it may use."""
        entitled = tuple(share.memory_mib for share in self.status.devices)
        return tuple(0 for _ in entitled) if self.phase is Phase.PARKED else self.status.booked or entitled

    @property
    def renewed_at(self) -> float | None:
        """When it was last renewed, if that was under its present grant."""
        renewed_at, granted_at = self.spec.renew_time, self.status.granted_at or 0
        return renewed_at if renewed_at and self.phase is not Phase.PENDING and renewed_at >= granted_at else None
