"""A user-made lease: its turn in the queue, its grant, and its end.

To end one: record why, close it in the ledger, which has the pods inside it evicted through their own leases, and
remove it once it is empty.
"""

import math

from gpulease.model import lease_status
from gpulease.model.ask import Ask
from gpulease.model.lease import Lease, Phase
from gpulease.model.lease_status import EVICTION_BLOCKED
from gpulease.model.ledger import Grant, Holder, Ledger
from gpulease.model.names import Json
from gpulease.model.quantities import quoted
from gpulease.model.reasons import Reason, sentence
from gpulease.protocol import undo
from gpulease.protocol.grant import attempt
from gpulease.protocol.holders import ReservationState
from gpulease.scheduling.scheduler import Placement, Scheduler
from gpulease_operator import assessment
from gpulease_operator.causes import Cause, is_victim, ledger_shows
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.head_start import HeadStarts
from gpulease_operator.lease_writer import LeaseWriter
from gpulease_operator.nominations import Nominations

# Through no fault of its own, so it queues again.
_BACK_TO_PENDING = (Reason.NODE_LOST, Reason.GPU_FAILED, Reason.GRANT_LOST)
_QUEUE_FULL_RETRY = 60.0
_HEAD_START_RETRY = 0.2


class Reservations:
    def __init__(
        self, cluster: OperatorCluster, lease_writer: LeaseWriter, nominations: Nominations, scheduler: Scheduler
    ) -> None:
        self._cluster, self._lease_writer, self._nominations, self._scheduler = (
            cluster,
            lease_writer,
            nominations,
            scheduler,
        )
        self._head_starts = HeadStarts(cluster)

    def enqueue_pending(self) -> None:
        """At start-up, so that they are served in their turn and not in the order in which they are reconciled."""
        reservations = (lease for lease in self._cluster.leases.values() if lease.is_reservation)
        for lease in sorted(reservations, key=lambda each: each.version):
            if ask := self._cluster.waiting_ask(lease.holder):
                self._scheduler.enqueue(ask, self._offered(lease))

    async def reconcile(self, holder: Holder) -> float:
        cluster = self._cluster
        if cluster.lease(holder) is None and holder.uid in cluster.nominations:
            await cluster.read_lease(holder)
        requeue_at = await self._settle_others(holder)
        if cluster.waiting_ask(holder) is None:
            self._scheduler.forget(holder.uid)
            self._head_starts.forget(holder.uid)
            await self._nominations.drop_all(holder)
        lease = cluster.lease(holder)
        if lease is None or lease.phase is Phase.ENDED:
            return requeue_at
        if lease.has_grant:
            return min(requeue_at, await self._reconcile_granted(lease))
        if requeue_at < math.inf:
            self._scheduler.forget(holder.uid)
            return requeue_at  # another replica is granting it, and a write now would only spoil that
        return await self._reconcile_waiting(lease)

    async def _settle_others(self, holder: Holder) -> float:
        """Deals with the grants that the lease is not committed to. Returns when the next is due."""
        cluster, requeue_at = self._cluster, math.inf
        for node, grant in cluster.bookings_of(holder):
            lease = cluster.lease(holder)
            if lease and lease.committed(grant.id):
                continue
            due_at = grant.granted_at + cluster.settings.settle_after
            if grant.closing and self._inside(node, grant):
                await self._strand_if_lost(node, grant)
            elif lease is None or lease.phase is not Phase.PENDING or grant.closing or cluster.clock() >= due_at:
                await undo.settle(cluster, node, grant, ReservationState(cluster.leases, lease or _stand_in(holder)))
            else:
                requeue_at = min(requeue_at, due_at)
        return requeue_at

    async def _reconcile_waiting(self, lease: Lease) -> float:
        cluster = self._cluster
        if (ask := cluster.waiting_ask(lease.holder)) is None:
            missing = f"there is no PriorityClass {quoted(lease.spec.get('priorityClassName', ''))}; create it"
            status = lease_status.pending_status(
                lease, Reason.INVALID_REQUEST, lease.request_error or missing, cluster.clock()
            )
            await self._lease_writer.write(lease, status)
            return math.inf
        offered = self._offered(lease)
        placed = self._scheduler.place(ask, offered)
        if placed.node:
            if lease.reason and self._head_starts.is_owed(ask, placed.node):
                return cluster.clock() + _HEAD_START_RETRY
            await self._grant(lease, ask, placed.node)
            return math.inf
        self._head_starts.forget(ask.holder.uid)
        queue_full = placed.reason is Reason.TOO_MANY_WAITERS
        choice = await self._nominations.choose(ask, lease)
        if not (queue_full and lease.status):  # another replica's queue may have taken it
            reason, message = choice.explain(*self._explain(placed, offered))
            await self._lease_writer.write(
                lease, lease_status.pending_status(lease, reason, message, cluster.clock(), ask.priority, choice.pin)
            )
        await self._nominations.drop_rejected(choice)
        return min(choice.requeue_at, cluster.clock() + _QUEUE_FULL_RETRY if queue_full else math.inf)

    def _offered(self, lease: Lease) -> list[str]:
        selector, tolerations = lease.spec.get("nodeSelector") or {}, lease.spec.get("tolerations") or ()
        return [node.name for node in self._cluster.nodes.values() if node.admits(selector, tolerations)]

    def _explain(self, placed: Placement, offered: list[str]) -> tuple[Reason, str]:
        reason = placed.reason or Reason.NO_GPUS
        if reason is not Reason.NO_GPUS:
            return reason, sentence(reason)
        if self._cluster.ledgers.items.keys() - offered:
            return Reason.UNSCHEDULABLE, "No GPU node matches its nodeSelector and has only taints that it tolerates."
        return reason, "No node has published any GPUs."

    async def _grant(self, lease: Lease, ask: Ask, node: str) -> None:
        rooms, uid = self._scheduler.rooms, ask.holder.uid
        state = ReservationState(self._cluster.leases, lease)
        try:
            await attempt(self._cluster, state, ask, node, rooms.assumptions[uid].devices, lambda: rooms.forget(uid))
        finally:
            rooms.forget(uid)
        if granted := self._cluster.lease(ask.holder):
            self._lease_writer.events.announce(lease, granted)

    async def _reconcile_granted(self, lease: Lease) -> float:
        cluster, node = self._cluster, lease.node
        assessed = assessment.assess(cluster, lease, node, lease.grant_id)
        if assessed.cause or assessed.grant is None or assessed.grant.closing or lease.phase is Phase.REVOKING:
            await assessment.confirm(cluster, node, assessed)
            assessed = assessment.assess(cluster, lease, node, lease.grant_id)
        if assessed.grant is None:
            await self._lose_grant(lease, assessed.cause)
        elif assessed.cause:
            await self._revoke(lease, assessed.status, assessed.grant, assessed.cause)
        elif lease.phase is Phase.ACTIVE or not is_victim(cluster.ledgers.items[node], assessed.grant):
            status = lease_status.with_warning(lease, assessed.status, EVICTION_BLOCKED, "", cluster.clock())
            lease = await self._lease_writer.write(lease, status)
            if assessed.grant.closing:
                await self._reopen(lease, assessed.grant)
            await assessment.mirror_deadline(cluster, lease, node, assessed.grant)
        return assessed.requeue_at

    async def _reopen(self, lease: Lease, grant: Grant) -> None:
        if (live := await self._cluster.read_lease(lease.holder)) and live.version == lease.version:
            await self._cluster.ledger_writer.change(
                lease.node, None, lambda ledger: ledger.changed(grant.id, closing="", stranded=False)
            )

    async def _lose_grant(self, lease: Lease, cause: Cause | None) -> None:
        """The ledger does not hold its grant. One without cards is being rebuilt, and will adopt it."""
        ledger = self._cluster.ledgers.get(lease.node)
        if cause is None and (ledger is None or not ledger.cards):
            return
        if lease.phase is Phase.REVOKING:
            await self._finish(lease, Reason(lease.reason), lease.status.get("message", ""))
        elif cause:
            now = self._cluster.clock()
            await self._lease_writer.write(
                lease, lease_status.revoking_status(lease, lease.status, cause.reason, cause.message, now)
            )
        else:
            await self._finish(lease, Reason.GRANT_LOST, f"The ledger of {lease.node} no longer holds its grant.")

    async def _revoke(self, lease: Lease, status: Json, grant: Grant, cause: Cause) -> None:
        cluster, node, now = self._cluster, lease.node, self._cluster.clock()
        status = lease_status.revoking_status(lease, status, cause.reason, cause.message, now)
        status = lease_status.with_warning(lease, status, EVICTION_BLOCKED, self._obstacles(node, grant), now)
        lease = await self._lease_writer.write(lease, status)

        def close(ledger: Ledger) -> Ledger:
            # The ledger decides between this write and another replica's reprieve, which needs the cause gone from it.
            if not ledger_shows(cause.reason, ledger, grant):
                return ledger
            return ledger.changed(grant.id, closing=cause.reason.value).without(grant.id)

        gone = (await cluster.ledger_writer.change(node, None, close)).grant(grant.id) is None
        if gone or (await self._strand_if_lost(node, grant) and cause.reason in _BACK_TO_PENDING):
            await self._finish(lease, cause.reason, cause.message)

    async def _finish(self, lease: Lease, reason: Reason, message: str) -> None:
        next_status = lease_status.pending_status if reason in _BACK_TO_PENDING else lease_status.ended_status
        await self._lease_writer.write(lease, next_status(lease, reason, message, self._cluster.clock()))

    async def _strand_if_lost(self, node: str, grant: Grant) -> bool:
        """Whether all its pods have been told to stop, on a node that cannot say when they have."""
        cluster = self._cluster
        pods = [cluster.pod(inner.holder) for inner in self._inside(node, grant)]
        if not cluster.is_down(node) or not all(pod is None or pod.leaving for pod in pods):
            return False
        if not grant.stranded:
            await assessment.strand(cluster, node, grant)
        return True

    def _obstacles(self, node: str, grant: Grant) -> str:
        leases = filter(None, (self._cluster.lease(inner.holder) for inner in self._inside(node, grant)))
        blocked = (lease for lease in leases if lease_status.is_true(lease.status, EVICTION_BLOCKED))
        return " ".join(
            f"Pod {lease.holder.name}: {(lease_status.condition(lease.status, EVICTION_BLOCKED) or {}).get('message')}"
            for lease in blocked
        )

    def _inside(self, node: str, grant: Grant) -> tuple[Grant, ...]:
        ledger = self._cluster.ledgers.get(node)
        return ledger.inside(grant.id) if ledger else ()


def _stand_in(holder: Holder) -> Lease:
    """Enough of a lease that is not in the cache for settle to read it live."""
    return Lease.from_json({"metadata": {"namespace": holder.namespace, "name": holder.name, "uid": holder.uid}})
