"""Telling a node to park or wake a pod. Nothing here waits for it, and nothing here frees its memory."""

from gpulease.decision_log import log_decision
from gpulease.model.grant import Grant
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Action
from gpulease.model.ledger import Ledger
from gpulease.model.pod import Pod
from gpulease.model.reasons import Reason
from gpulease.protocol import ids
from gpulease.rules import parking
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.eviction.evictor import Evictor
from gpulease_operator.executor import Executor
from gpulease_operator.parking.decide import Obey, Park


class ParkingOrders:
    """Asks the pod's disruption budget, and writes the order into its ledger."""

    def __init__(self, cluster: OperatorCluster, executor: Executor, evictor: Evictor) -> None:
        self._cluster, self._evictor = cluster, evictor
        executor.on(Park, self._park)
        executor.on(Obey, self._obey)

    async def _park(self, lease: Lease, action: Park) -> str:
        """Returns what blocks it, or nothing."""
        cluster, grant, parking_id = self._cluster, action.grant, ids.new_id()

        def edit(ledger: Ledger) -> Ledger:
            if not ledger.is_victim(grant):
                return ledger
            ready = action.pod.ready
            return parking.start_parking(ledger, grant, parking_id, action.reason, action.message, now, ready=ready)

        async with self._evictor.turn_for(action.pod):
            if obstacle := await self._objection(action.pod, grant, action.reason):
                return obstacle
            now = round(cluster.clock(), 3)
            log_parking(await cluster.ledger_writer.change(action.pod.node, None, edit), grant, parking_id)
        return ""

    async def _obey(self, lease: Lease, action: Obey) -> None:
        if not await self._cluster.is_current(lease):
            return  # an earlier order must not follow a later one
        cluster, grant, order, parking_id = self._cluster, action.grant, action.order, ids.new_id()
        async with self._evictor.turn_for(action.pod):
            # A pod that is held cannot come back by itself, any more than one that is preempted.
            reason = Reason.PREEMPTED if order.action is Action.HOLD else Reason.PARKED_BY_HAND
            starts = parking.order_starts_parking(grant, order)
            objection = await self._objection(action.pod, grant, reason) if starts else ""
            now = round(cluster.clock(), 3)
            ledger = await cluster.ledger_writer.change(
                action.pod.node, None, lambda live: parking.obey_order(live, grant, order, parking_id, now, objection)
            )
        log_parking(ledger, grant, parking_id)

    async def _objection(self, pod: Pod, grant: Grant, reason: Reason) -> str:
        return await self._evictor.obstacle_to(pod) if parking.disrupts(grant, reason) else ""


def log_parking(ledger: Ledger, grant: Grant, parking_id: str) -> None:
    if (live := ledger.grant(grant.id)) and live.parking and live.parking.id == parking_id:
        log_decision("park", grant.holder, ledger.name, live.parking.reason, id=grant.id)
