"""Which cards belong together, by the links between them."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import combinations

from gpulease.model.links import Link, Links, link_to
from gpulease.rules.room import CardRoom

_MOST_SETS = 1000  # up to this many, every set of cards is tried

_Wiring = tuple[tuple[int, Links], ...]  # each card's index and links


def weakest(cards: Sequence[CardRoom]) -> Link:
    """The least that each pair shares. A collective runs at the speed of that pair."""
    return min((link_to(one.links, other.index) for one, other in combinations(cards, 2)), default=Link.NONE)


def groups(cards: Sequence[CardRoom], link: Link, count: int) -> list[list[CardRoom]]:
    """The largest sets of at least `count` cards in which each pair shares `link`."""
    if not link or count < 2:
        return [list(cards)] if len(cards) >= count else []
    found = _cliques(tuple(sorted(_wiring(cards))), link)
    return [[card for card in cards if card.index in group] for group in found if len(group) >= count]


def best_set(cards: Sequence[CardRoom], count: int, empty: Sequence[CardRoom]) -> tuple[int, ...]:
    """The positions of the best-connected `count` cards.

    Of equal sets it takes the one that parts the fewest links between the `empty` cards, and then the earliest.
    """
    return _best_set(_wiring(cards), count, frozenset(card.index for card in empty))


def _wiring(cards: Sequence[CardRoom]) -> _Wiring:
    return tuple((card.index, card.links) for card in cards)


@lru_cache(maxsize=4096)
def _best_set(cards: _Wiring, count: int, empty: frozenset[int]) -> tuple[int, ...]:
    def cost(chosen: Sequence[int]) -> tuple[int, ...]:
        inside = [link_to(cards[one][1], cards[other][0]) for one, other in combinations(chosen, 2)]
        left = empty - {cards[at][0] for at in chosen}
        parted = (link_to(cards[at][1], other) for at in chosen if cards[at][0] in empty for other in left)
        return -min(inside, default=0), -sum(map(_worth, inside)), sum(map(_worth, parted)), sum(chosen)

    def grown_from(first: int) -> tuple[int, ...]:
        chosen, others = [first], [at for at in range(len(cards)) if at != first]
        while len(chosen) < count:
            nearest = max(others, key=lambda at: sum(_worth(link_to(cards[at][1], cards[c][0])) for c in chosen))
            chosen.append(nearest)
            others.remove(nearest)
        return tuple(chosen)

    few = math.comb(len(cards), count) <= _MOST_SETS
    return min(combinations(range(len(cards)), count) if few else map(grown_from, range(len(cards))), key=cost)


def _worth(link: Link) -> int:
    """One link outweighs all that a card can have of the next lower kind."""
    return link and 1 << 6 * (link - 1)


@lru_cache(maxsize=1024)
def _cliques(cards: _Wiring, link: Link) -> list[frozenset[int]]:
    """Bron and Kerbosch's search, with a pivot."""
    peers = {index: {other for other, _ in cards if link_to(links, other) >= link} for index, links in cards}

    def extend(chosen: frozenset[int], open_: set[int], done: set[int]) -> Iterator[frozenset[int]]:
        if not open_ and not done:
            yield chosen
        for index in sorted(open_ - peers[min(open_)] if open_ else ()):
            yield from extend(chosen | {index}, open_ & peers[index], done & peers[index])
            open_, done = open_ - {index}, done | {index}

    return list(extend(frozenset(), set(peers), set()))
