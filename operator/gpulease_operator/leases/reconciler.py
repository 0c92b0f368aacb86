"""The one way in which a lease is reconciled: clear away leftovers, read the facts, decide, and apply."""

import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from typing import Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.shares import POD, Holder
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.decision import Decision
from gpulease_operator.events import Events
from gpulease_operator.executor import Executor
from gpulease_operator.leases.leftovers import decide_leftovers
from gpulease_operator.leases.reading import leftover_facts
from gpulease_operator.leases.writer import LeaseWriter
from gpulease_operator.waiting.turns import Turns

Facts = TypeVar("Facts")


class Tools(NamedTuple):
    """What every reconciler of leases works with."""

    cluster: OperatorCluster
    executor: Executor
    turns: Turns
    writer: LeaseWriter
    events: Events


class LeaseReconciler(ABC, Generic[Facts]):
    """Each kind of holder says how its facts are read, and has its own `Lifecycle` to decide on them."""

    def __init__(self, tools: Tools) -> None:
        self._cluster, self._executor, self._turns, self._writer, self._events = tools

    async def reconcile(self, holder: Holder) -> float:
        """Returns when to do so again."""
        await self._catch_up(holder)
        settle_at = await self._clear_leftovers(holder)
        lease = self._cluster.lease(holder)
        if lease and lease.is_reservation and lease.phase is Phase.PENDING and settle_at < math.inf:
            # Another replica may be granting it, and a write now would only spoil that.
            self._turns.leave(holder.uid)
            return settle_at
        return min(settle_at, await self._reconcile_lease(holder, lease))

    @abstractmethod
    async def _read(self, lease: Lease) -> Facts:
        """Reads the facts, mostly from the caches."""

    @abstractmethod
    async def _read_live(self, facts: Facts) -> None:
        """Brings the caches up to date on all that the facts were read from."""

    @abstractmethod
    def _decide(self, facts: Facts) -> Decision: ...

    async def _catch_up(self, holder: Holder) -> None:
        """Reads the holder live where the other caches show more of it than its own does."""
        if self._cluster.lease(holder) is None and holder.uid in self._cluster.nominations:
            await self._cluster.read_lease(holder)

    async def _clear_leftovers(self, holder: Holder) -> float:
        facts = leftover_facts(self._cluster, holder)
        decision = decide_leftovers(facts)
        if facts.ask is None:
            self._turns.forget(holder.uid)
        if decision.actions:
            # Settling fences a holder that is not committed, and those writes would spoil each other.
            fences = holder.kind == POD or (isinstance(facts.holder, Lease) and facts.holder.phase is Phase.PENDING)
            await self._executor.apply(Lease.stand_in(holder), replace(decision, together=not fences))
        return decision.requeue_at

    async def _reconcile_lease(self, holder: Holder, lease: Lease | None) -> float:
        if lease is None:
            return math.inf
        facts = await self._read(lease)
        decision = self._decide(facts)
        if decision.needs_live_read:
            await self._read_live(facts)
            facts = await self._read(lease)
            decision = self._decide(facts)
        return await self._apply(lease, facts, decision)

    async def _apply(self, lease: Lease, facts: Facts, decision: Decision) -> float:
        await self._executor.apply(lease, decision)
        return decision.requeue_at

    async def _granting(self, lease: Lease, attempt: Awaitable[object]) -> None:
        """Runs an attempt whose commit is a write of the lease's status."""
        try:
            await attempt
        finally:
            self._turns.leave(lease.uid)
        if granted := self._cluster.lease(lease.holder):
            self._events.announce(lease, granted)
