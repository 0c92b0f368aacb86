"""Keeps one order across two queues: the extender's, of pods, and the operator's, of reservations."""

from msgspec.structs import replace

from gpulease.model.account import Headroom
from gpulease.model.ask import Ask
from gpulease.model.ledger import Ledger
from gpulease.model.node import Node
from gpulease.rules.booking import fits_now
from gpulease.rules.ranking import queue_key
from gpulease_operator.cluster import OperatorCluster

_HEAD_START = 5.0


class HeadStarts:
    """A woken pod needs longer to reach its grant than a reservation does, so the reservation would always win.

    A reservation that has waited therefore leaves new room, for a few seconds, to any pod that is ahead of it and would
    fit there. Only kube-scheduler knows for sure whether the pod can use the node, which is why the time is short.
    """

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

        def ranked(request: Ask) -> Ask:
            costs = cluster.rooms.possible_costs(request, [node_name]) if cluster.standings.active else ()
            return cluster.standings.ranked(request, costs)

        own = ranked(ask)
        refused = filter(None, (pod.ask for pod in cluster.pods.values() if pod.refused and pod.waiting))
        bound = (replace(ranked(pod), rights=cluster.rights.against(pod, ledger)) for pod in refused)
        return any(goes_first(pod, cluster.headroom(pod), own, node, ledger) for pod in bound)


def goes_first(pod: Ask, left: Headroom, rival: Ask, node: Node, ledger: Ledger) -> bool:
    """Whether a waiting pod is ahead of its rival in the queue, and could take room on this node now."""
    if pod.request.lease or queue_key(pod) >= queue_key(rival):
        return False
    if rival.wakes and queue_key(pod)[:2] == queue_key(rival)[:2]:
        return False  # a pod that returns comes before an equal that has yet to start
    return pod.members[0].demands.accept(node) and fits_now(pod, ledger, left)
