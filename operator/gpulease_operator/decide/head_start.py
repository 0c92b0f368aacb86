"""Whether a reservation must leave new room to a pod. See `HeadStarts`."""

from gpulease.model.ask import Ask
from gpulease.model.ledger import Ledger
from gpulease.model.node import Node
from gpulease.model.pod import Pod
from gpulease.rules.booking import fits_now
from gpulease.rules.queue import queue_key
from gpulease.rules.quota import Headroom


def goes_first(pod: Pod, ask: Ask, left: Headroom, reservation: Ask, node: Node, ledger: Ledger) -> bool:
    """Whether a waiting pod is ahead of the reservation in the queue, and could take room on this node now."""
    if ask.request.lease or queue_key(ask) >= queue_key(reservation):
        return False
    return node.admits(pod.node_selector or {}, pod.tolerations or ()) and fits_now(ask, ledger, left)
