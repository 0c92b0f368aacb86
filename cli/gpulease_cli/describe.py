"""gpulease's objects in a few words."""

from collections.abc import Mapping

from gpulease.model.card import Card, Health
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.ledger import Ledger
from gpulease.model.node import Node
from gpulease.model.parsing import spec_of
from gpulease.model.quantities import format_mib
from gpulease.model.reasons import PARKED_FOR
from gpulease.model.request import Request
from gpulease.model.shares import POD, Holder, Share
from gpulease_cli.words import counted, listed


def holder_name(holder: Holder) -> str:
    return f"{'' if holder.kind == POD else 'reservation '}{holder.namespace}/{holder.name}"


def amount(request: Request) -> str:
    count = request.gpus or 1
    if request.whole:
        return "all" if request.lease and request.gpus is None else counted(count, "whole GPU")
    per_card = format_mib(request.memory_mib) if request.memory_mib else f"{request.memory_percent:g}%"
    return per_card if count == 1 else f"{per_card} on each of {count} GPUs"


def wish(request: Request) -> str:
    parts = [amount(request) + (f" of the reservation {request.lease}" if request.lease else "")]
    if request.is_elastic:
        parts.append(f"up to {spec_of(request)['maxMemory']}")
    if request.compute:
        parts.append(f"{request.compute}% compute")
    if request.card_memory:
        parts.append(f"cards of {format_mib(request.card_memory)} or more")
    if request.link:
        parts.append(f"link {request.link}")
    for prefix, names in (
        ("model", request.models),
        ("card", request.uuids),
        ("not", request.exclude_models + request.exclude_uuids),
    ):
        if names:
            parts.append(f"{prefix} {listed(names, last='or')}")
    return ", ".join(parts)


def gang_wish(lease: Lease) -> str:
    size, gpus, memory = lease.gang.size if lease.gang else 0, lease.status.gpus or 0, lease.status.memory
    cards = counted(gpus, "whole GPU") if memory == "all" else f"{gpus} x {memory}" if gpus else "no GPU"
    return f"{cards} for {size or 'its'} members"


def shares_by_node(lease: Lease) -> list[tuple[str, Share]]:
    if lease.gang:
        return [(place.node, share) for place in lease.gang.places for share in place.devices]
    return [(lease.node, share) for share in lease.status.devices]


def granted(lease: Lease) -> str:
    sizes = [format_mib(share.memory_mib) for share in lease.status.devices]
    if len(sizes) > 1 and len(set(sizes)) == 1:
        return f"{sizes[0]} on each of {len(sizes)} GPUs of {lease.node}"
    return f"{' + '.join(sizes) or 'GPU memory'} on {lease.node}"


def is_waking(lease: Lease) -> bool:
    return lease.phase is Phase.PARKED and lease.reason not in PARKED_FOR


def node_trouble(ledger: Ledger, nodes: Mapping[str, Node] | None) -> str:
    """What closes all of a node's cards, other than an admin. `nodes` is None for a user who may not read them."""
    node = nodes.get(ledger.name) if nodes is not None else None
    if nodes is not None and node is None:
        return "the Node is gone"
    if node and not node.ready:
        return "the node is not Ready"
    if node and node.rival_resource:
        return f"another device plugin still advertises {node.rival_resource}"
    if node and not node.has_slots:
        return "gpulease's device plugin is not running"
    return ledger.closed


def card_trouble(ledger: Ledger, card: Card) -> str:
    if card.health is not Health.HEALTHY:
        state = {Health.UNKNOWN: "health unknown"}.get(card.health, card.health.lower())
        return f"{state}: {card.reason}" if card.reason else state
    if ledger.drain.covers(card.uuid, ledger):
        return "draining" if card.uuid in ledger.booked else "drained"
    if ledger.empty_since:
        return "being emptied"
    return "cordoned" if ledger.cordon.covers(card.uuid, ledger) else ""
