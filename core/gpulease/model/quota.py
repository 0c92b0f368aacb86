"""A GPUQuota: the account that limits one namespace's GPU memory and its number of leases."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, ClassVar

from gpulease.model.account import Account, AccountStatus, Charge, Cost, Headroom
from gpulease.model.names import Json
from gpulease.model.quantities import parse_total
from gpulease.model.request import InvalidRequest
from gpulease.model.stored import ALWAYS_WRITTEN, Column, Kind, Schema, Stored, decode

# This bounds a quota at about 500 KiB.
MAX_CHARGES = 20_000


class QuotaSpec(Stored, frozen=True):
    memory: Annotated[
        int | str | None,
        "GPU memory over all cards, such as 80Gi, spelled as on a pod; 0 allows none.",
        Schema(maxLength=24),
    ] = None
    leases: Annotated[
        int | None, "How many pods and reservations may hold GPUs at once; 0 allows none.", Schema(minimum=0)
    ] = None
    preempt_within: Annotated[
        bool, "When it is full, its holders that have yielded or have a lower priority give way."
    ] = False


class QuotaStatus(AccountStatus, frozen=True):
    DERIVED = ("used_mib", "used_leases")

    charges: Annotated[dict[str, int], "MiB by grant id.", ALWAYS_WRITTEN] = {}
    swept: Annotated[
        bool, "Whether the grants older than this quota are counted. Until then it admits nothing.", ALWAYS_WRITTEN
    ] = False

    @property
    def used_mib(self) -> int:
        """The sum of the charges."""
        return sum(self.charges.values())

    @property
    def used_leases(self) -> int:
        """The number of charges."""
        return len(self.charges)


_SETS_A_LIMIT = {"rule": "has(self.memory) || has(self.leases)", "message": "set memory, leases or both"}


class Quota(Account, frozen=True):
    """One version of a GPUQuota."""

    KIND: ClassVar[Kind] = Kind(
        "GPUQuota",
        short_name="gq",
        namespaced=True,
        description="Limits the GPU memory and the number of leases in a namespace. All quotas in a namespace apply.",
        spec=Annotated[
            QuotaSpec, "The limits. Lowering one stops new grants and evicts nothing.", Schema(rules=[_SETS_A_LIMIT])
        ],
        status=Annotated[QuotaStatus, "What is charged. Written by gpulease."],
        columns=(
            Column("Memory", "string", ".spec.memory"),
            Column("Used MiB", "integer", ".status.usedMiB"),
            Column("Leases", "integer", ".spec.leases"),
            Column("Used leases", "integer", ".status.usedLeases"),
            Column("Age", "date", ".metadata.creationTimestamp"),
        ),
    )

    status: QuotaStatus = QuotaStatus()
    memory_mib: float = math.inf
    leases: float = math.inf
    preempt_within: bool = False

    @classmethod
    def from_json(cls, body: Json) -> "Quota":
        metadata, spec = body["metadata"], decode(QuotaSpec, body.get("spec"))
        return cls(
            metadata["name"],
            metadata["uid"],
            int(metadata["resourceVersion"]),
            metadata["namespace"],
            decode(QuotaStatus, body.get("status")),
            memory_mib=_limit_mib(spec.memory),
            leases=math.inf if spec.leases is None else spec.leases,
            preempt_within=spec.preempt_within,
        )

    @classmethod
    def stand_in(cls, body: Json) -> "Quota":
        """Takes the place of a quota that cannot be read. It is not swept, so it admits nothing."""
        return cls.from_json({"metadata": body["metadata"]})

    @cached_property
    def used_mib(self) -> int:
        return self.status.used_mib

    @cached_property
    def headroom(self) -> Headroom:
        return Headroom(
            memory_mib=self.memory_mib - self.used_mib if self.swept else -math.inf,
            leases=self.leases - len(self.charges),
            limit_mib=self.memory_mib if self.leases else 0,
            untrackable=len(self.charges) >= MAX_CHARGES,
        )

    @property
    def limits(self) -> Sequence[float]:
        return self.memory_mib, self.leases

    @property
    def holders_give_way(self) -> bool:
        return self.swept and self.preempt_within

    def measure(self, cost: Cost) -> Sequence[int]:
        return cost.memory_mib, cost.leases

    def charge_for(self, cost: Cost) -> Charge:
        return cost.memory_mib

    def size_of(self, charge: Charge) -> int:
        return int(charge)


def _limit_mib(written: str | int | None) -> float:
    """A limit that cannot be read was stored while the webhook was down, and allows nothing."""
    try:
        return math.inf if written is None else parse_total(str(written)).mib or 0
    except InvalidRequest:
        return 0
