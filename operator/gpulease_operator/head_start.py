"""Keeps one order across two queues: the extender's, of pods, and the operator's, of reservations."""

from gpulease.model.ask import Ask
from gpulease.rules import placement
from gpulease.rules.room import room_of
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.decide.head_start import goes_first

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
        room = room_of(ledger)

        def ranked(each: Ask) -> Ask:
            costs = placement.possible_costs(each.request, room) if cluster.standings.active else ()
            return cluster.standings.ranked(each, costs)

        own = ranked(ask)
        refused = ((pod, pod.ask) for pod in cluster.pods.values() if pod.refused and pod.waiting)
        return any(
            goes_first(pod, ranked(its), cluster.headroom(its), own, node, ledger) for pod, its in refused if its
        )
