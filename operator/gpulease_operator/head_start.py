"""One order for two queues. Waiting pods are the extender's, and their way to a grant is longer than a reservation's.

So a reservation that has waited leaves new room, for a moment, to any pod that is ahead of it and would fit there.
Whether that pod can use the node only kube-scheduler knows, which is why the moment is short.
"""

from collections.abc import Iterable

from gpulease.model.ask import Ask
from gpulease.model.ledger import Ledger
from gpulease.model.node import Node
from gpulease.model.pod import Pod
from gpulease.model.quota import Quota
from gpulease.rules import placement
from gpulease.rules.booking import room_for
from gpulease.rules.queue import queue_key
from gpulease.rules.quota import accounts, headroom
from gpulease_operator.cluster import OperatorCluster

_HEAD_START = 5.0


class HeadStarts:
    def __init__(self, cluster: OperatorCluster) -> None:
        self._cluster = cluster
        self._since: dict[str, float] = {}  # by the reservation's UID

    def is_owed(self, ask: Ask, node: str) -> bool:
        now = self._cluster.clock()
        return now < self._since.setdefault(ask.holder.uid, now) + _HEAD_START and self._pod_is_ahead(ask, node)

    def forget(self, uid: str) -> None:
        self._since.pop(uid, None)

    def _pod_is_ahead(self, ask: Ask, node_name: str) -> bool:
        cluster = self._cluster
        node, ledger = cluster.nodes.items[node_name], cluster.ledgers.items[node_name]
        refused = (pod for pod in cluster.pods.values() if pod.refused and pod.waiting)
        return any(goes_first(pod, ask, node, ledger, cluster.quotas_in[pod.namespace]) for pod in refused)


def goes_first(pod: Pod, reservation: Ask, node: Node, ledger: Ledger, quotas: Iterable[Quota]) -> bool:
    """Whether a waiting pod is ahead of the reservation in the queue, and could take room on this node now."""
    ask = pod.ask
    if ask is None or ask.request.lease or queue_key(ask) >= queue_key(reservation):
        return False
    if not node.admits(pod.node_selector or {}, pod.tolerations or ()):
        return False
    return bool(placement.choose(ask.request, room_for(ask, ledger), headroom(accounts(ask, quotas)).budget_mib))
