"""A move: room that a ledger keeps for the replacement of a pod, which is evicted only once that room is there."""

from typing import Annotated

from gpulease.model.shares import Holder, Shares
from gpulease.model.stored import Stored, Time


class Move(Stored, frozen=True):
    """It is in the ledger that has the room. No request but the replacement may take that, whatever its priority."""

    id: Annotated[str, "That of the waiter's nomination, if it has one. All moves for one waiter share it."]
    pod: Annotated[Holder, "The pod that is moved."]
    grant_id: Annotated[str, "Its grant."]
    source: Annotated[str, "Its node."]
    lineage: Annotated[str, "Names its controller and its request. The next pod that has both is its replacement."]
    devices: Annotated[Shares, "The room."]
    created_at: Annotated[Time, "When the room was set aside."]
    waiter: Annotated[Holder | None, "Whom it is moved for, which may be itself. Unset if it is to empty its node."] = (
        None
    )
    begun_at: Annotated[Time | None, "When the operator decided to evict the pod."] = None
    gone_at: Annotated[Time | None, "When the pod was gone."] = None
