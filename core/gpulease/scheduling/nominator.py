"""Writes nominations for waiters: with victims where they may preempt, and without for those that starve.

It waits for no victim. The operator evicts, and the room reaches the nominee like any other room that appears.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gpulease import metrics
from gpulease.kube.cluster import Cluster
from gpulease.kube.errors import ApiError
from gpulease.model.ask import Ask
from gpulease.model.ledger import POD, Holder, Ledger, Nomination, NominationReason, Shares, total_mib
from gpulease.model.reasons import Reason
from gpulease.protocol import ids
from gpulease.rules import victims
from gpulease.rules.nomination import fits_now, nearest_room, quota_allows, with_nomination
from gpulease.rules.quota import UNLIMITED, Headroom
from gpulease.rules.victims import PreemptionPlan
from gpulease.scheduling.evictability import EvictabilityIndex
from gpulease.scheduling.rooms import Rooms
from gpulease.scheduling.waiters import EquivalenceClass, Waiter

log = logging.getLogger(__name__)

_SHORT_OF_ROOM = (Reason.WAITING_FOR_MEMORY, Reason.WAITING_FOR_COMPUTE)
_ENOUGH_PLANS = 100  # as kube-scheduler's own preemption samples
_FIRST_BACKOFF = 2.0
_LONGEST_BACKOFF = 120.0


@dataclass
class _Backoff:
    lapses: int = 0
    preempt_from: float = 0.0
    starve_from: float = 0.0


class Nominator:
    def __init__(self, cluster: Cluster, rooms: Rooms, is_waiting: Callable[[Holder], bool]) -> None:
        self.evictability_index = EvictabilityIndex(cluster)
        self._cluster, self._rooms, self._is_waiting = cluster, rooms, is_waiting
        self._backoffs: dict[str, _Backoff] = {}  # by holder UID
        self._writing_for = ""
        cluster.ledgers.listen(self._back_off_on_lapse)

    def preempts_for(self, uid: str) -> bool:
        nominations = self._cluster.nominations.get(uid, {}).values()
        return uid == self._writing_for or any(each.reason is NominationReason.PREEMPTION for each in nominations)

    def defer(self, holder: Holder, seconds: float) -> None:
        if self._is_waiting(holder):  # or else nothing would forget it again
            self._backoffs.setdefault(holder.uid, _Backoff()).preempt_from = self._cluster.clock() + seconds

    def forget(self, uid: str) -> None:
        self._backoffs.pop(uid, None)

    async def consider(self, waiters: Sequence[Waiter]) -> None:
        """`waiters` come in the order of their turn."""
        cluster, now = self._cluster, self._cluster.clock()
        ledgers = cluster.ledgers.values() if cluster.settings.preemption else ()
        cheapest_first = sorted((ledger.preemptible_from, ledger.name) for ledger in ledgers if ledger.grants)
        without_plan: set[EquivalenceClass] = set()
        nominated_classes = {waiter.equivalents for waiter in waiters if waiter.ask.holder.uid in cluster.nominations}
        for waiter in waiters:
            ask, uid = waiter.ask, waiter.ask.holder.uid
            backoff = self._backoffs.get(uid) or _Backoff()
            if ask.request.lease or waiter.reason not in (*_SHORT_OF_ROOM, Reason.WAITING_FOR_QUOTA):
                continue
            hopeful = (
                bool(cheapest_first) and cheapest_first[0][0] <= ask.priority and waiter.equivalents not in without_plan
            )
            if hopeful and ask.may_preempt and now >= backoff.preempt_from and self._may_nominate(ask):
                nodes = [node for lowest, node in cheapest_first if lowest <= ask.priority]
                if await self._preempt(waiter, nodes):
                    continue
                without_plan.add(waiter.equivalents)
            starving = now >= max(ask.created_at + cluster.settings.starvation_after, backoff.starve_from)
            if (
                starving
                and waiter.equivalents not in nominated_classes
                and waiter.reason in _SHORT_OF_ROOM
                and self._may_nominate(ask)
            ):
                nominated_classes.add(waiter.equivalents)
                await self._nominate_starving(waiter)

    def _may_nominate(self, ask: Ask) -> bool:
        uid = ask.holder.uid
        return not self.preempts_for(uid) and uid not in self._rooms.assumptions and self._is_waiting(ask.holder)

    async def _preempt(self, waiter: Waiter, nodes: list[str]) -> bool:
        ask, offered = waiter.ask, waiter.equivalents.node_set.members
        if not (nodes := [node for node in nodes if node in offered]):
            return False
        left, plans = self._headroom(ask), []
        # Room that leaving pods are about to free costs no victim, whatever their priority.
        for node in dict.fromkeys([*(node for node in self.evictability_index.deleting_on if node in offered), *nodes]):
            if (ledger := self._cluster.ledgers.get(node)) and (plan := self._plan(ask, ledger, left)):
                plans.append(plan)
                if len(plans) >= _ENOUGH_PLANS:
                    break
            await asyncio.sleep(0)  # filter calls must not queue behind a large cluster
        if not plans:
            return False
        best = min(plans, key=lambda plan: plan.cost)

        def nominate(ledger: Ledger) -> Nomination | None:
            plan = self._plan(ask, ledger, left)
            if plan is None or len(plan.victims) > len(best.victims):
                return None
            chosen = tuple(grant.id for grant in plan.victims)
            return self._nomination(ask, plan.devices, NominationReason.PREEMPTION, chosen)

        await self._write(ask, best.node, nominate)
        return True

    def _plan(self, ask: Ask, ledger: Ledger, left: Headroom) -> PreemptionPlan | None:
        if not self._cluster.usable(ledger.name):
            return None
        plan = self._plan_on(ask, ledger, left)
        if plan or left is UNLIMITED or ask.request.memory_mib:
            return plan
        # A whole card, or a percentage of one, may be within the quota on the node's smaller cards.
        for size in sorted({card.memory_mib for card in ledger.cards}, reverse=True)[1:]:
            larger = (card.uuid for card in ledger.cards if card.memory_mib > size)
            request = replace(ask.request, exclude_uuids=(*ask.request.exclude_uuids, *larger))
            if plan := self._plan_on(replace(ask, request=request), ledger, left):
                return plan
        return None

    def _plan_on(self, ask: Ask, ledger: Ledger, left: Headroom) -> PreemptionPlan | None:
        evictability = self.evictability_index.of(ledger, ask)
        plan = victims.plan(ask, ledger, evictability, self._rooms.assumed_on(ledger))
        if plan is None or (not plan.victims and fits_now(ask, ledger)):
            return None
        leaving = (grant for grant in ledger.outer_grants if grant.id in evictability.leaving)
        charged = (
            grant for grant in leaving if grant.holder.kind != POD or self.evictability_index.pods_under(ledger, grant)
        )
        return plan if quota_allows(ask, plan.devices, [*plan.victims, *charged], left) else None

    async def _nominate_starving(self, waiter: Waiter) -> None:
        """Keep the cards that are nearest to having room. A node keeps room for one starving request at a time."""
        ask, left, options = waiter.ask, self._headroom(waiter.ask), []
        for room in self._rooms.of(ask, waiter.equivalents.node_set.nodes):
            ledger = self._cluster.ledgers.get(room.node)
            found = nearest_room(ask, room) if ledger and not ledger.nominations else None
            if found and quota_allows(ask, found[1], (), left):
                options.append((found[0], room.node, found[1]))
        if options:
            _, node, devices = min(options, key=lambda option: option[0])
            nomination = self._nomination(ask, devices, NominationReason.STARVATION)
            await self._write(ask, node, lambda ledger: None if ledger.nominations else nomination)
        await asyncio.sleep(0)

    def _headroom(self, ask: Ask) -> Headroom:
        """Nominees of the same namespace will be charged too, and their victims there refunded."""
        left, namespace = self._rooms.headroom(ask), ask.holder.namespace
        for uid, by_node in self._cluster.nominations.items() if left is not UNLIMITED else ():
            node, other = next(iter(by_node.items()))
            ledger = self._cluster.ledgers.items[node]
            counted = uid == ask.holder.uid or uid in ledger.holder_uids or other.reason is NominationReason.STARVATION
            if other.holder.namespace == namespace and not counted:
                own = [g for g in map(ledger.grant, other.victims) if g and g.holder.namespace == namespace]
                more_mib = total_mib(other.devices) - sum(grant.memory_mib for grant in own)
                left = left.less(max(more_mib, 0), 0 if own else 1)
        return left

    def _nomination(
        self, ask: Ask, devices: Shares, reason: NominationReason, chosen: tuple[str, ...] = ()
    ) -> Nomination:
        return Nomination(ids.new_id(), ask.holder, devices, ask.priority, self._cluster.clock(), reason, chosen)

    async def _write(self, ask: Ask, node: str, nominate: Callable[[Ledger], Nomination | None]) -> None:
        uid = ask.holder.uid
        if not self._may_nominate(ask):
            return
        made: list[Nomination] = []

        def edit(ledger: Ledger) -> Ledger:
            own = (each for each in ledger.nominations if each.holder.uid == uid)
            if any(each.reason is NominationReason.PREEMPTION for each in own) or not (new := nominate(ledger)):
                return ledger
            made.append(new)
            return with_nomination(ledger, new)

        self._writing_for = uid
        try:
            ledger = await self._cluster.ledger_writer.change(node, None, edit)
        except ApiError as error:
            log.warning("no nomination for %s/%s: %s", ask.holder.namespace, ask.holder.name, error)
            self.defer(ask.holder, _FIRST_BACKOFF)
        else:
            if made and ledger.nomination(made[-1].id):
                metrics.NOMINATIONS.labels(made[-1].reason.value).inc()
        finally:
            self._writing_for = ""

    def _back_off_on_lapse(self, old: Ledger | None, new: Ledger | None) -> None:
        now = self._cluster.clock()
        for nomination in old.nominations if old else ():
            uid = nomination.holder.uid
            if uid in self._cluster.nominations or not self._is_waiting(nomination.holder):
                continue
            backoff = self._backoffs.setdefault(uid, _Backoff())
            if nomination.reason is NominationReason.STARVATION:
                backoff.starve_from = now + self._cluster.settings.starvation_after
            else:
                backoff.preempt_from = now + min(_FIRST_BACKOFF * 2 ** min(backoff.lapses, 10), _LONGEST_BACKOFF)
                backoff.lapses += 1
