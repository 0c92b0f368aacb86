"""The orders in which `top` and the web page list nodes and holders."""

from collections.abc import Callable

from msgspec.structs import replace

from gpulease_cli.top.picture import CardPicture, HolderPicture, Picture

_NOT_IDLE = "~"  # sorts after any time


def _longest_idle(card: CardPicture) -> str:
    return min((holder.idle_since or _NOT_IDLE for holder in card.holders), default=_NOT_IDLE)


# What of a card is added up over its node, and what of a holder. Most comes first.
_AMOUNTS: dict[str, tuple[Callable[[CardPicture], int | None], Callable[[HolderPicture], int | None]]] = {
    "free": (lambda card: card.free_mib, lambda _: 0),
    "booked": (lambda card: card.booked_mib, lambda holder: holder.memory_mib),
    "used": (lambda card: card.used_mib, lambda holder: holder.used_mib),
}


def in_order(picture: Picture, by: str) -> Picture:
    """`by` is name, idle or one of the amounts. Ties stay in the order of their names."""
    if by == "idle":
        nodes = sorted(picture.nodes, key=lambda node: min(map(_longest_idle, node.gpus), default=_NOT_IDLE))
    elif by in _AMOUNTS:
        nodes = sorted(picture.nodes, key=lambda node: -sum(_AMOUNTS[by][0](card) or 0 for card in node.gpus))
    else:
        return picture
    return replace(picture, nodes=[replace(node, gpus=[_sorted(card, by) for card in node.gpus]) for node in nodes])


def _sorted(card: CardPicture, by: str) -> CardPicture:
    """A reservation's pods stay below it."""
    families: list[list[HolderPicture]] = []
    for holder in card.holders:
        if holder.reservation and families:
            families[-1].append(holder)
        else:
            families.append([holder])
    if len(families) < 2:
        return card
    if by == "idle":
        families.sort(key=lambda family: family[0].idle_since or _NOT_IDLE)
    else:
        families.sort(key=lambda family: -(_AMOUNTS[by][1](family[0]) or 0))
    return replace(card, holders=[holder for family in families for holder in family])
