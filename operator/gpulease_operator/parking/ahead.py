"""Has idle pods parked before a wake needs their room. `planner.parking_ahead` says when that pays."""

import math

from gpulease.model.ledger import Ledger
from gpulease.model.reasons import Reason
from gpulease.planner.parking_ahead import next_look, to_park_ahead
from gpulease.protocol import ids
from gpulease.rules.parking import start_parking
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.parking.orders import log_parking
from gpulease_operator.work import WorkQueue

_MESSAGE = "Parked ahead, since it is idle and the other pods on its cards are likely to wake before it."


class ParkingAhead:
    """Looks at each node that has both parked and idle pods."""

    def __init__(self, cluster: OperatorCluster) -> None:
        self._cluster = cluster
        self._nodes: WorkQueue[str] = WorkQueue(self._reconcile, cluster.clock)
        cluster.ledgers.listen(self._ledger_changed)

    async def run(self) -> None:
        await self._nodes.run()

    def _ledger_changed(self, _old: Ledger | None, new: Ledger | None) -> None:
        if new and _has_a_choice(new):
            self._nodes.add(new.name)

    async def _reconcile(self, node: str) -> float:
        cluster = self._cluster
        if (ledger := cluster.ledgers.get(node)) is None or not _has_a_choice(ledger):
            return math.inf
        if idle := list(to_park_ahead(cluster, ledger)):
            parking_id, now = ids.new_id(), round(cluster.clock(), 3)

            def edit(live: Ledger) -> Ledger:
                # On another version a rival operator may already have made the room, with another pod.
                for grant in idle if live.version == ledger.version else ():
                    live = start_parking(live, grant, parking_id, Reason.YIELDED, _MESSAGE, now)
                return live

            stored = await cluster.ledger_writer.change(node, None, edit)
            for grant in idle:
                log_parking(stored, grant, parking_id)
        return next_look(ledger, cluster.clock())


def _has_a_choice(ledger: Ledger) -> bool:
    return bool(ledger.parked) and any(grant.parks and grant.has_yielded for grant in ledger.grants)
