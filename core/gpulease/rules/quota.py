"""A namespace's limits. Charges are kept by grant id, so a repeated charge or refund changes nothing."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property

from gpulease.rules.names import API_VERSION, Json
from gpulease.rules.reasons import Reason, Refused

# Bounds a quota at about 500 KiB.
MAX_CHARGES = 20_000

_BYTES = {"": 2**20, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40, "Pi": 2**50, "M": 10**6, "G": 10**9, "T": 10**12}


def _limit_mib(written: str | int | None) -> float:
    """The CRD admits only these forms; anything else allows nothing."""
    if written is None:
        return math.inf
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)(Mi|Gi|Ti|Pi|M|G|T|)", str(written))
    return math.ceil(Fraction(match[1]) * _BYTES[match[2]] / 2**20) if match else 0


@dataclass(frozen=True)
class Quota:
    namespace: str
    name: str
    uid: str = ""
    version: int = 0
    memory_mib: float = math.inf
    leases: float = math.inf
    charges: Mapping[str, int] = field(default_factory=dict)
    swept: bool = False  # until then, the charges do not cover the grants that were there first

    @classmethod
    def from_json(cls, body: Json) -> "Quota":
        metadata, spec, status = body["metadata"], body.get("spec") or {}, body.get("status") or {}
        return cls(
            namespace=metadata["namespace"],
            name=metadata["name"],
            uid=metadata["uid"],
            version=int(metadata["resourceVersion"]),
            memory_mib=_limit_mib(spec.get("memory")),
            leases=spec.get("leases", math.inf),
            charges=status.get("charges") or {},
            swept=status.get("swept", False),
        )

    def to_json(self) -> Json:
        """The body of a status write, conditional on the version that was read."""
        identity = {"namespace": self.namespace, "name": self.name, "uid": self.uid}
        return {
            "apiVersion": API_VERSION,
            "kind": "GPUQuota",
            "metadata": {**identity, "resourceVersion": str(self.version)},
            "status": {
                "usedMiB": self.used_mib,
                "usedLeases": len(self.charges),
                "charges": self.charges,
                "swept": self.swept,
            },
        }

    @cached_property
    def used_mib(self) -> int:
        return sum(self.charges.values())

    def charged(self, grant_id: str, memory_mib: int) -> "Quota":
        """Checks the limits even if a sweep has added this charge already, since a sweep checks none."""
        others = self.refunded({grant_id})
        if reason := headroom([others]).refusal(memory_mib):
            raise Refused(reason)
        return replace(self, charges={**others.charges, grant_id: memory_mib})

    def refunded(self, grant_ids: Collection[str]) -> "Quota":
        if not any(grant_id in self.charges for grant_id in grant_ids):
            return self
        return replace(self, charges={key: mib for key, mib in self.charges.items() if key not in grant_ids})


@dataclass(frozen=True, slots=True)
class Headroom:
    """What all of a namespace's quotas leave."""

    memory_mib: float = math.inf
    leases: float = math.inf
    limit_mib: float = math.inf  # the most that one request could ever get
    untrackable: bool = False

    @property
    def budget_mib(self) -> float:
        return 0 if self.leases < 1 or self.untrackable else self.memory_mib

    def less(self, memory_mib: int, leases: int) -> "Headroom":
        return replace(self, memory_mib=self.memory_mib - memory_mib, leases=self.leases - leases)

    def refusal(self, memory_mib: int) -> Reason | None:
        if memory_mib > self.limit_mib:
            return Reason.EXCEEDS_QUOTA
        if self.untrackable:
            return Reason.TOO_MANY_CHARGES
        return Reason.WAITING_FOR_QUOTA if memory_mib > self.budget_mib else None


UNLIMITED = Headroom()


def headroom(quotas: Iterable[Quota]) -> Headroom:
    left = UNLIMITED
    for quota in quotas:
        left = Headroom(
            memory_mib=min(left.memory_mib, quota.memory_mib - quota.used_mib if quota.swept else -math.inf),
            leases=min(left.leases, quota.leases - len(quota.charges)),
            limit_mib=min(left.limit_mib, quota.memory_mib if quota.leases else 0),
            untrackable=left.untrackable or len(quota.charges) >= MAX_CHARGES,
        )
    return left
