"""How closely the cards of a node are joined."""

from collections.abc import Mapping
from enum import IntEnum
from functools import lru_cache


class Link(IntEnum):
    """The closest thing that two cards share. Each meets a demand for any before it."""

    NONE = 0
    NUMA = 1
    SWITCH = 2
    NVLINK = 3

    def __str__(self) -> str:
        return self.name.lower()


KINDS = (Link.NVLINK, Link.SWITCH, Link.NUMA)

# One card's link to each card of its node, by that one's index. It ends with the last that is not NONE.
Links = tuple[Link, ...]


def links_from(by_index: Mapping[int, Link]) -> Links:
    last = max((index for index, link in by_index.items() if link), default=-1)
    return _shared(tuple(by_index.get(index, Link.NONE) for index in range(last + 1)))


@lru_cache(maxsize=4096)
def links_to_peers(*peers: tuple[int, ...]) -> Links:
    """The links of a card that has these peers for each of `KINDS`, which is how a ledger stores them."""
    return links_from({index: kind for kind, indexes in zip(KINDS, peers, strict=True) for index in indexes})


def link_to(links: Links, index: int) -> Link:
    return links[index] if index < len(links) else Link.NONE


@lru_cache(maxsize=4096)
def _shared(links: Links) -> Links:
    """Thousands of nodes are wired alike."""
    return links
