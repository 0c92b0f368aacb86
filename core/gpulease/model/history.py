"""A GPUHistory: the small record of how a namespace's leases ended, which outlasts those leases."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated

from msgspec import field
from msgspec.structs import replace

from gpulease.model.lease import Lease
from gpulease.model.lease_fields import LeaseSpec, LeaseStatus, Phase, PodRef
from gpulease.model.reasons import Reason
from gpulease.model.shares import POD, Holder, Share, Sizes
from gpulease.model.stored import Column, Kind, Stored, Time

NAME = "endings"
KEPT_FOR = 7 * 86400.0
MOST_ENDINGS, MOST_OF_A_WORKLOAD = 300, 20
_LONGEST_MESSAGE = 240
# Nobody asks why about these, so they are the first to make way.
ROUTINE = (Reason.POD_SUCCEEDED, Reason.POD_DELETED, Reason.RELEASED)


class Ending(Stored, frozen=True):
    """What is kept of one lease."""

    holder: Annotated[Holder, "The pod or the reservation."]
    ended_at: Annotated[Time, "When its memory came back."]
    reason: Annotated[str, "Why, in one word."]
    message: Annotated[str, "The same in a sentence, with whom it gave way to."] = ""
    workload: Annotated[str, "Its controller, such as Job/train."] = ""
    node: Annotated[str, "The node of its grant."] = ""
    sizes: Annotated[Sizes, "What it held on each card."] = field(default=(), name="sizesMiB")
    peak_mib: Annotated[int, "The most that it used on one card."] = 0
    granted_at: Annotated[Time | None, "When it was granted."] = None

    @classmethod
    def of(cls, lease: Lease) -> "Ending":
        status = lease.status
        return cls(
            holder=lease.holder,
            ended_at=status.ended_at or lease.created_at,
            reason=lease.reason,
            message=status.message[:_LONGEST_MESSAGE],
            workload=lease.workload[:_LONGEST_MESSAGE],
            node=lease.node,
            sizes=tuple(share.memory_mib for share in status.devices),
            peak_mib=lease.peak_mib,
            granted_at=status.granted_at,
        )

    def as_lease(self) -> Lease:
        """Stands in for the lease that is gone, so that it is explained in the same way."""
        holder = self.holder
        status = LeaseStatus(
            phase=Phase.ENDED,
            reason=self.reason,
            message=self.message,
            node=self.node,
            devices=tuple(Share("", mib) for mib in self.sizes),
            peak_mib=self.peak_mib,
            granted_at=self.granted_at,
            ended_at=self.ended_at,
        )
        spec = LeaseSpec(pod_ref=PodRef(holder.name, holder.uid) if holder.kind == POD else None)
        return Lease(holder.namespace, holder.name, holder.uid, spec=spec, status=status, workload=self.workload)


class History(Stored, frozen=True):
    endings: Annotated[tuple[Ending, ...], "The newest first."] = ()

    def with_endings(self, new: Iterable[Ending], now: float) -> "History":
        """Adding an ending again changes nothing, so every operator may add the same ones."""
        by_uid = {ending.holder.uid: ending for ending in (*new, *self.endings) if ending.ended_at > now - KEPT_FOR}
        kept, of_workload = list[Ending](), Counter[str]()
        for ending in sorted(by_uid.values(), key=lambda ending: (ending.reason in ROUTINE, _newest_first(ending))):
            of_workload[ending.workload] += 1
            if not ending.workload or of_workload[ending.workload] <= MOST_OF_A_WORKLOAD:
                kept.append(ending)
        return replace(self, endings=tuple(sorted(kept[:MOST_ENDINGS], key=_newest_first)))


def _newest_first(ending: Ending) -> tuple[float, str]:
    return -ending.ended_at, ending.holder.uid


# The record is the spec, since an object with a status would take two writes to make.
KIND = Kind(
    "GPUHistory",
    short_name="gh",
    namespaced=True,
    description=f"How the namespace's leases ended in the last week, for `why`. It has {MOST_ENDINGS} at most.",
    spec=Annotated[History, "The record. Written by gpulease."],
    status=None,
    columns=(Column("Age", "date", ".metadata.creationTimestamp"),),
)
