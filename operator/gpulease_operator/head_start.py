"""One order for two queues. Waiting pods are the extender's, and their way to a grant is longer than a reservation's.

So a reservation that has waited leaves new room, for a moment, to any pod that is ahead of it and would fit there.
Whether that pod can use the node only kube-scheduler knows, which is why the moment is short.
"""

from gpulease.model.ask import Ask
from gpulease.model.reasons import Reason, explain_scheduler_message
from gpulease.rules.nomination import fits_now
from gpulease_operator.cluster import OperatorCluster

_HEAD_START = 5.0
_SHORT_OF_ROOM = (Reason.WAITING_FOR_MEMORY, Reason.WAITING_FOR_COMPUTE, Reason.WAITING_FOR_QUOTA)


class HeadStarts:
    def __init__(self, cluster: OperatorCluster) -> None:
        self._cluster = cluster
        self._since: dict[str, float] = {}  # by the reservation's UID

    def is_owed(self, ask: Ask, node: str) -> bool:
        now = self._cluster.clock()
        return now < self._since.setdefault(ask.holder.uid, now) + _HEAD_START and self._pod_is_ahead(ask, node)

    def forget(self, uid: str) -> None:
        self._since.pop(uid, None)

    def _pod_is_ahead(self, ask: Ask, node: str) -> bool:
        cluster, ledger = self._cluster, self._cluster.ledgers.items[node]
        for pod in cluster.pods.values():
            rival = pod.ask if pod.waiting else None
            if rival is None or rival.turn >= ask.turn or rival.request.lease:
                continue
            affordable = cluster.headroom(pod.namespace).refusal(rival.request.memory_mib or 1) is None
            if (
                affordable
                and explain_scheduler_message(pod.scheduler_message)[0] in _SHORT_OF_ROOM
                and fits_now(rival, ledger)
            ):
                return True
        return False
