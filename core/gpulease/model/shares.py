"""Who holds something, and which parts of which cards."""

from collections.abc import Iterable
from typing import Annotated, Final, Literal

from msgspec.structs import replace

from gpulease.model.stored import Stored

POD: Final = "Pod"
LEASE: Final = "GPULease"


class Holder(Stored, frozen=True):
    """The pod or lease that a grant or a request belongs to. One with the same name and another UID is another."""

    kind: Annotated[Literal["Pod", "GPULease"], "Pod or GPULease."]
    namespace: Annotated[str, "Its namespace."]
    name: Annotated[str, "Its name."]
    uid: Annotated[str, "Its UID."]

    def __str__(self) -> str:
        return f"{self.kind}/{self.namespace}/{self.name}"


class Share(Stored, frozen=True):
    """A part of one card."""

    uuid: Annotated[str, "The card."]
    memory_mib: Annotated[int, "Memory on this card."]
    compute: Annotated[int, "Percent of this card's compute."] = 0
    used_mib: Annotated[
        int | None, "Memory in use on this card, where it is known. Written when it changes notably."
    ] = None
    utilisation: Annotated[int, "Percent of the time that its kernels ran lately. Written when it changes notably."] = 0


Shares = tuple[Share, ...]


def total_mib(shares: Iterable[Share]) -> int:
    return sum(share.memory_mib for share in shares)


def resized(shares: Shares, sizes: Iterable[int]) -> Shares:
    return tuple(replace(share, memory_mib=mib) for share, mib in zip(shares, sizes, strict=True))


def per_card(shares: Iterable[Share]) -> dict[str, tuple[int, int]]:
    """Memory and compute added up by card."""
    sums: dict[str, tuple[int, int]] = {}
    for share in shares:
        memory, compute = sums.get(share.uuid, (0, 0))
        sums[share.uuid] = memory + share.memory_mib, compute + share.compute
    return sums


# A card has this many seats, which is more than a ledger has grants. A share takes one, and all with 100% compute.
ALL_SEATS = 1 << 20


def seats_for(compute: int) -> int:
    return ALL_SEATS if compute >= 100 else 1


def seats_per_card(shares: Iterable[Share]) -> dict[str, int]:
    """A parked pod's share has no memory, and takes no seat."""
    sums: dict[str, int] = {}
    for share in shares:
        if share.memory_mib:
            sums[share.uuid] = sums.get(share.uuid, 0) + seats_for(share.compute)
    return sums


Sizes = tuple[int, ...]  # MiB, in the order of a grant's devices
