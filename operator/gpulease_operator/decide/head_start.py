"""Whether a reservation must leave new room to a pod. See `HeadStarts`."""

from collections.abc import Iterable

from gpulease.model.ask import Ask
from gpulease.model.ledger import Ledger
from gpulease.model.node import Node
from gpulease.model.pod import Pod
from gpulease.model.quota import Quota
from gpulease.rules.booking import fits_now
from gpulease.rules.queue import queue_key
from gpulease.rules.quota import accounts, headroom


def goes_first(pod: Pod, reservation: Ask, node: Node, ledger: Ledger, quotas: Iterable[Quota]) -> bool:
    """Whether a waiting pod is ahead of the reservation in the queue, and could take room on this node now."""
    ask = pod.ask
    if ask is None or ask.request.lease or queue_key(ask) >= queue_key(reservation):
        return False
    if not node.admits(pod.node_selector or {}, pod.tolerations or ()):
        return False
    return fits_now(ask, ledger, headroom(accounts(ask, quotas)).budget_mib)
