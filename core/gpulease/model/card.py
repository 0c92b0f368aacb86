"""A node's cards, and what its self-test found on them, as the node's plugin publishes them in the ledger."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated

from msgspec import field
from msgspec.structs import replace

from gpulease.model.links import KINDS, Links, links_to_peers
from gpulease.model.shares import Holder
from gpulease.model.stored import ALWAYS_WRITTEN, CLOSED_ENUM, Stored, Time

# So much unaccounted memory counts as none. Display servers and the driver take it, and the default margin covers it.
NOISE_MIB = 256


class Health(StrEnum):
    """Whether a card takes grants, as its node's plugin judges it."""

    HEALTHY = "Healthy"
    FAILED = "Failed"  # its holders are evicted
    UNKNOWN = "Unknown"  # no new grants, and no evictions
    EXCLUDED = "Excluded"  # never shared: a GPU in MIG mode, or unified memory without a size


class Instance(Stored, frozen=True):
    """What makes a card a MIG instance."""

    parent: Annotated[str, "The UUID of its GPU, which is listed too and takes no grants."]
    profile: Annotated[str, "Such as 1g.10gb."]
    parent_mib: Annotated[int, "The size of its GPU. A team is charged the share of that."]


def is_instance(uuid: str) -> bool:
    return uuid.startswith("MIG-")


def instance_index(parent_index: int, number: int) -> int:
    """GPU 0 has the instances 100, 101 and so on, and GPU 1 has 200."""
    return 100 * (parent_index + 1) + number


class Excess(Stored, frozen=True):
    """What one pod uses of a card beyond its grant, or without one. It is left alone until it is in somebody's way."""

    holder: Annotated[Holder, "The pod."]
    memory_mib: Annotated[int, "How much."]
    since: Annotated[Time, "Since when."]


class Card(Stored, frozen=True):
    """One GPU or MIG instance."""

    uuid: Annotated[str, "The driver's UUID."]
    index: Annotated[int, "The driver's index. The MIG instances of GPU 0 count from 100, and those of GPU 1 from 200."]
    model: Annotated[str, "The product name."]
    memory_mib: Annotated[int, "What can be granted; the total less the driver's reserve and the margin."]
    total_mib: Annotated[int, "The whole card."] = 0
    unaccounted_mib: Annotated[
        int, "Memory in use that no grant covers. It is subtracted from the free room.", ALWAYS_WRITTEN
    ] = 0
    used_mib: Annotated[
        int | None, "Memory in use on this card, where it is known. Written when it changes notably."
    ] = None
    utilisation: Annotated[int, "Percent of the time that any kernel ran lately. Written when it changes notably."] = 0
    health: Annotated[
        Health,
        "Only a Healthy card takes grants. The holders of a Failed one are evicted.",
        ALWAYS_WRITTEN,
        CLOSED_ENUM,
    ] = Health.HEALTHY
    reason: Annotated[str, "Why it is not Healthy."] = ""
    nvlink: Annotated[tuple[int, ...], "The indexes of the cards that it reaches over NVLink."] = ()
    switch: Annotated[tuple[int, ...], "Of the others, those that it reaches through PCIe switches alone."] = ()
    numa: Annotated[tuple[int, ...], "Of the rest, those on its NUMA node."] = ()
    instance: Annotated[Instance | None, "Set for a MIG instance."] = field(default=None, name="mig")
    # The self-test books its memory as a part of `unaccounted_mib`, because every version honours that.
    self_test_mib: Annotated[int, "The part of unaccountedMiB that the node's self-test has booked, while it runs."] = 0
    excess: Annotated[
        tuple[Excess, ...],
        "The parts of unaccountedMiB that pods use beyond their grants, or without one. "
        "Such a pod is evicted when it is in somebody's way.",
    ] = ()

    @property
    def links(self) -> Links:
        return links_to_peers(self.nvlink, self.switch, self.numa)

    def with_links(self, links: Links) -> "Card":
        nvlink, switch, numa = (tuple(index for index, link in enumerate(links) if link is kind) for kind in KINDS)
        return replace(self, nvlink=nvlink, switch=switch, numa=numa)

    @property
    def stray_mib(self) -> int:
        """Memory in use that neither a grant nor the self-test has booked."""
        # An older plugin takes the test's booking out of unaccountedMiB, and carries selfTestMiB along unread.
        return max(self.unaccounted_mib - self.self_test_mib, 0)

    def stray_mib_without(self, excess: Iterable[Excess]) -> int:
        """What its node would report once those pods have gone."""
        left_mib = self.stray_mib - sum(part.memory_mib for part in excess)
        return left_mib if left_mib > NOISE_MIB else 0

    @property
    def is_shared_gpu(self) -> bool:
        """Only such a card can have the cap and parking: not a MIG instance, nor one that gets no pods."""
        return self.instance is None and self.health is not Health.EXCLUDED

    @property
    def can_be_self_tested(self) -> bool:
        return self.is_shared_gpu and self.health is Health.HEALTHY

    @property
    def whole_mib(self) -> int:
        """The size of what a team counts as one card."""
        return self.instance.parent_mib if self.instance else self.memory_mib

    @property
    def physical(self) -> str:
        """The UUID of the GPU that it is, or is a part of."""
        return self.instance.parent if self.instance else self.uuid


# What `Ledger.closed` says while an empty node tests itself. It is no fault, and passes by itself.
SELF_TESTING = "the node is trying the cap and parking on its cards before its first grant; it opens in a moment"


class SelfTest(Stored, frozen=True):
    """What a node found when it last tried the cap and parking on a card of one model."""

    driver: Annotated[str, "The driver's version."]
    model: Annotated[str, "The card's product name."]
    build: Annotated[str, "Names the build of the cap's library."]
    tested_at: Annotated[Time, "When it ended."]
    tried_parking: Annotated[bool, "Unset if parking was off, so that only the cap was tried."] = False
    cap_failure: Annotated[str, "Why the cap does not work. Unset if it does."] = ""
    park_failure: Annotated[str, "Why parking does not work. Unset if it does."] = ""
    failures: Annotated[int, "How many tests in a row have failed. The wait for the next one grows with it."] = 0

    @property
    def failure(self) -> str:
        """The cap's comes first, since parking needs the cap."""
        return self.cap_failure or self.park_failure
