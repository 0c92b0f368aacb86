"""A namespace's limits. Charges are kept by grant id, so a repeated charge or refund changes nothing."""

import math
from collections.abc import Collection, Mapping
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from gpulease.model.compatibility import check_requires, to_stored, unknown_fields
from gpulease.model.names import API_VERSION, Json
from gpulease.model.quantities import parse_total
from gpulease.model.request import InvalidRequest

_STATUS_FIELDS = frozenset({"usedMiB", "usedLeases", "charges", "swept", "amendmentId"})


def _limit_mib(written: str | int | None) -> float:
    """One that cannot be read was stored while the webhook was down, and allows nothing."""
    try:
        return math.inf if written is None else parse_total(str(written)).mib or 0
    except InvalidRequest:
        return 0


class Quota(Struct, frozen=True, dict=True):
    """One version of a GPUQuota: its limits, and the MiB charged for each grant."""

    namespace: str
    name: str
    uid: str = ""
    version: int = 0
    memory_mib: float = math.inf
    leases: float = math.inf
    preempt_within: bool = False
    charges: Mapping[str, int] = {}
    swept: bool = False  # until then, the charges do not cover the grants that were there first
    amendment_id: str = ""  # the last one that was charged
    unknown: Json | None = None

    @classmethod
    def from_json(cls, body: Json) -> "Quota":
        metadata, spec, status = body["metadata"], body.get("spec") or {}, body.get("status") or {}
        check_requires(status)
        return cls(
            namespace=metadata["namespace"],
            name=metadata["name"],
            uid=metadata["uid"],
            version=int(metadata["resourceVersion"]),
            memory_mib=_limit_mib(spec.get("memory")),
            leases=spec.get("leases", math.inf),
            preempt_within=spec.get("preemptWithin", False),
            charges=status.get("charges") or {},
            swept=status.get("swept", False),
            amendment_id=status.get("amendmentId", ""),
            unknown=unknown_fields(status, _STATUS_FIELDS),
        )

    @classmethod
    def stand_in(cls, body: Json) -> "Quota":
        """For one that cannot be read. It is not swept, so it admits nothing."""
        metadata = body["metadata"]
        return cls(metadata["namespace"], metadata["name"], metadata["uid"], int(metadata["resourceVersion"]))

    def to_json(self) -> Json:
        """The body of a status write, conditional on the version that was read."""
        identity = {"namespace": self.namespace, "name": self.name, "uid": self.uid}
        return {
            "apiVersion": API_VERSION,
            "kind": "GPUQuota",
            "metadata": {**identity, "resourceVersion": str(self.version)},
            "status": to_stored(
                self.unknown,
                usedMiB=self.used_mib,
                usedLeases=len(self.charges),
                charges=self.charges,
                swept=self.swept,
                amendmentId=self.amendment_id or None,
            ),
        }

    @cached_property
    def used_mib(self) -> int:
        return sum(self.charges.values())

    def refunded(self, grant_ids: Collection[str]) -> "Quota":
        if not any(grant_id in self.charges for grant_id in grant_ids):
            return self
        return replace(self, charges={key: mib for key, mib in self.charges.items() if key not in grant_ids})
