"""Telling a node to park or wake a pod. Nothing here waits for it, and nothing here frees its memory."""

from gpulease.decision_log import log_decision
from gpulease.model.grant import Grant
from gpulease.model.lease import Lease
from gpulease.model.ledger import Ledger
from gpulease.model.pod import Pod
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
            wanted = ledger.is_victim(grant)
            return (
                parking.start_parking(ledger, grant, parking_id, action.reason, action.message, now)
                if wanted
                else ledger
            )

        async with self._evictor.turn_for(action.pod):
            if obstacle := await self._objection(action.pod, grant):
                return obstacle
            now = round(cluster.clock(), 3)
            _log(await cluster.ledger_writer.change(action.pod.node, None, edit), grant, parking_id)
        return ""

    async def _obey(self, lease: Lease, action: Obey) -> None:
        if not await self._cluster.is_current(lease):
            return  # an earlier order must not follow a later one
        cluster, grant, order, parking_id = self._cluster, action.grant, action.order, ids.new_id()
        async with self._evictor.turn_for(action.pod):
            objection = await self._objection(action.pod, grant) if parking.order_starts_parking(grant, order) else ""
            now = round(cluster.clock(), 3)
            ledger = await cluster.ledger_writer.change(
                action.pod.node, None, lambda live: parking.obey_order(live, grant, order, parking_id, now, objection)
            )
        _log(ledger, grant, parking_id)

    async def _objection(self, pod: Pod, grant: Grant) -> str:
        return await self._evictor.obstacle_to(pod) if parking.disrupts(grant) else ""


def _log(ledger: Ledger, grant: Grant, parking_id: str) -> None:
    if (live := ledger.grant(grant.id)) and live.parking and live.parking.id == parking_id:
        log_decision("park", grant.holder, ledger.name, live.parking.reason, id=grant.id)
