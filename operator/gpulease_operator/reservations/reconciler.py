"""Queues, grants and ends reservations. `decide` has the rules."""

from functools import partial

from msgspec.structs import replace

from gpulease.model.ask import Ask
from gpulease.model.lease import Lease
from gpulease.model.lease_status import EVICTION_BLOCKED
from gpulease.model.ledger import Ledger
from gpulease.model.shares import Holder
from gpulease.model.store import key_of
from gpulease.planner.seating import Seat
from gpulease.protocol.grant import attempt
from gpulease.protocol.holders import ReservationState
from gpulease.rules.booking import can_take_over
from gpulease_operator.decision import Decision
from gpulease_operator.leases.actions import Close, Strand
from gpulease_operator.leases.assessment import GrantFacts
from gpulease_operator.leases.reading import grant_facts, read_live
from gpulease_operator.leases.reconciler import LeaseReconciler, Tools
from gpulease_operator.reservations.decide import GrantReservation, ReservationFacts, decide_reservation
from gpulease_operator.waiting.choice import Choice
from gpulease_operator.waiting.turn import Turn

_STEPS_TO_END = 3  # close, strand, and write the last status


class ReservationReconciler(LeaseReconciler[ReservationFacts]):
    """Reads a reservation's turn while it waits, and its grant afterwards."""

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._executor.on(GrantReservation, self._grant)

    async def _reconcile_lease(self, holder: Holder, lease: Lease | None) -> float:
        if lease and lease.gang:
            return self._cluster.clock()  # the cache has only now shown what it is
        return await super()._reconcile_lease(holder, lease)

    async def _read(self, lease: Lease) -> ReservationFacts:
        cluster = self._cluster
        facts = ReservationFacts(lease, cluster.settings, cluster.clock())
        if lease.has_grant:
            growth = cluster.waiting_ask(lease.holder)
            choice = await self._turns.nominations.choose(growth, lease) if growth else Choice()
            granted = grant_facts(cluster, lease, lease.node, lease.grant_id)
            return replace(facts, granted=granted, choice=choice, obstacles=self._obstacles(lease, granted))
        if not lease.waiting or (ask := cluster.waiting_ask(lease.holder)) is None:
            return replace(facts, class_objection=cluster.class_objection(lease))
        offered = self._turns.offered(ask)
        if restored := self._read_restored(facts, ask, offered):
            self._turns.leave(lease.uid)
            return restored
        turn = await self._turns.with_choice(self._turns.take(ask, has_waited=bool(lease.reason)), lease)
        return replace(facts, turn=turn, excludes_gpu_nodes=bool(cluster.ledgers.items.keys() - offered))

    def _read_restored(self, facts: ReservationFacts, ask: Ask, offered: list[str]) -> ReservationFacts | None:
        """If pods already run under its name, as after a restore, it goes where they are and skips the queue."""
        cluster, lease, now = self._cluster, facts.lease, facts.now
        for pod in cluster.pods_inside[key_of(lease.namespace, lease.name)]:
            if pod.leaving or pod.node not in offered or not cluster.usable(pod.node):
                continue
            ledger = cluster.ledgers.get(pod.node) or Ledger(pod.node)
            inner = ledger.grant(pod.grant_id)
            outer = ledger.grant(inner.reservation) if inner else None
            heir = replace(ask, replaces=outer.id) if outer else None
            if heir and can_take_over(heir, ledger, cluster.headroom(heir)):
                return replace(facts, turn=Turn(heir, [Seat(heir.members[0], pod.node)]))
            # The node has yet to adopt the pod, the earlier lease's grant to be settled, or a new quota to be swept.
            unswept = not all(quota.swept for quota in cluster.accounts(ask))
            unsettled = not ledger.cards or (outer and (not outer.closing or (outer.orphaned and unswept)))
            if unsettled and now < lease.created_at + cluster.settings.restore_grace:
                return replace(facts, awaits_adoption=True)
        return None

    def _obstacles(self, lease: Lease, granted: GrantFacts) -> dict[str, str]:
        inside = granted.ledger.inside(lease.grant_id) if granted.ledger else ()
        leases = filter(None, (self._cluster.lease(inner.holder) for inner in inside))
        return {inner.holder.name: text for inner in leases if (text := inner.status.warning(EVICTION_BLOCKED))}

    async def _read_live(self, facts: ReservationFacts) -> None:
        if facts.granted:
            await read_live(self._cluster, facts.granted)

    def _decide(self, facts: ReservationFacts) -> Decision:
        return decide_reservation(facts)

    async def _apply(self, lease: Lease, facts: ReservationFacts, decision: Decision) -> float:
        for _ in range(_STEPS_TO_END):
            lease, _obstacle = await self._executor.apply(lease, decision)
            if not any(isinstance(action, Close | Strand) for action in decision.actions):
                break
            decision = decide_reservation(await self._read(lease))  # on the ledger that the write has just returned
        return decision.requeue_at

    async def _grant(self, lease: Lease, action: GrantReservation) -> None:
        state, seat = ReservationState(self._cluster.leases, lease), action.seat
        on_charged = partial(self._cluster.rooms.forget, lease.uid)
        await self._granting(lease, attempt(self._cluster, state, action.ask, seat.node, seat.devices, on_charged))
