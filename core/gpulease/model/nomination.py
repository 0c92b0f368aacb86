"""A nomination: room that a ledger keeps for a waiting request, with the victims that must give way for it."""

from enum import StrEnum
from typing import Annotated

from msgspec import field
from msgspec.structs import replace

from gpulease.model.shares import Holder, Shares
from gpulease.model.stored import ALWAYS_WRITTEN, CLOSED_ENUM, Stored, Time

# The stored format marks the nomination for a growth or a wake by this ending on its holder's UID.
_GROWTH_MARK = "/growth"


class NominationReason(StrEnum):
    """How the room comes free."""

    PREEMPTION = "Preemption"  # its victims give way
    STARVATION = "Starvation"  # it has no victims, and the room is only kept as it comes free
    QUOTA = "Quota"  # its victims make room in its accounts, and only that room is kept


class Nomination(Stored, frozen=True):
    """Only its holder, or a request of a higher rank, may take its room."""

    id: Annotated[str, "Names the nomination."]
    nominee: Annotated[Holder, "The pod or lease. For a growth or a wake, its UID ends in /growth."] = field(
        name="holder"
    )
    devices: Annotated[Shares, "The room."]
    priority: Annotated[int, "The request's priority."]
    created_at: Annotated[Time, "When it was made."]
    reason: Annotated[NominationReason, "Why it was made.", ALWAYS_WRITTEN, CLOSED_ENUM] = NominationReason.PREEMPTION
    victims: Annotated[tuple[str, ...], "The ids of the grants to evict.", ALWAYS_WRITTEN] = ()
    moved: Annotated[tuple[str, ...], "Those of the victims that are moved. Each has a move with this id."] = ()
    guaranteed: Annotated[bool, "Its team is guaranteed the room. It then ranks above any priority."] = False
    target: Annotated[str, "For Quota, whose victims make room in a quota or a team, the node of its devices."] = ""
    parts: Annotated[int, "For a gang, on how many nodes it is under this id. Nobody is evicted for fewer."] = 0
    waiting_since: Annotated[Time | None, "For Starvation, when the request was made. An older one may replace it."] = (
        None
    )
    keeps_node: Annotated[
        bool, "Its victims also make room in CPU or RAM, so no new pod takes any of the node's cards."
    ] = False

    @property
    def grows(self) -> bool:
        return self.nominee.uid.endswith(_GROWTH_MARK)

    @property
    def holder(self) -> Holder:
        return replace(self.nominee, uid=self.nominee.uid.removesuffix(_GROWTH_MARK)) if self.grows else self.nominee


def as_stored_nominee(holder: Holder, *, grows: bool) -> Holder:
    return replace(holder, uid=holder.uid + _GROWTH_MARK) if grows else holder
