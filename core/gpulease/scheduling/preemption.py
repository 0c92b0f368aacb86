"""Finds the node on which a request costs the fewest victims. It writes nothing and evicts nobody."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace

from gpulease.kube.cluster import Cluster
from gpulease.model.ask import Ask
from gpulease.model.ledger import Ledger
from gpulease.rules import victims
from gpulease.rules.booking import fits_now
from gpulease.rules.nomination import quota_allows
from gpulease.rules.quota import UNLIMITED, Headroom
from gpulease.rules.victims import PreemptionPlan, priority_to_displace
from gpulease.scheduling.evictability import EvictabilityIndex
from gpulease.scheduling.rooms import Rooms

_ENOUGH_PLANS = 100  # kube-scheduler's own preemption samples as many


class PreemptionPlanner:
    """Applies the victim rule to the cluster as the caches show it."""

    def __init__(self, cluster: Cluster, rooms: Rooms) -> None:
        self.evictability = EvictabilityIndex(cluster)
        self._cluster, self._rooms = cluster, rooms
        self._lowest_priority: dict[str, int] = {}  # by node, worked out when it is first needed
        cluster.ledgers.listen(self._ledger_changed)

    def cheapest_nodes(self) -> list[tuple[int, str]]:
        """Each node with the lowest priority that could displace something there, in that order."""
        for ledger in self._cluster.ledgers.values():
            if ledger.name not in self._lowest_priority and (
                holding := [grant for grant in ledger.outer_grants if grant.memory_mib]
            ):
                self._lowest_priority[ledger.name] = min(map(priority_to_displace, holding))
        return sorted((priority, node) for node, priority in self._lowest_priority.items())

    async def best_plan(self, ask: Ask, nodes: Iterable[str], left: Headroom) -> PreemptionPlan | None:
        plans = []
        for node in nodes:
            if (ledger := self._cluster.ledgers.get(node)) and (plan := self.plan(ask, ledger, left)):
                plans.append(plan)
                if len(plans) >= _ENOUGH_PLANS:
                    break
            await asyncio.sleep(0)  # filter calls must not queue behind a large cluster
        return min(plans, key=lambda plan: plan.cost, default=None)

    def plan(self, ask: Ask, ledger: Ledger, left: Headroom) -> PreemptionPlan | None:
        """On one node, and within the request's quotas."""
        if not self._cluster.usable(ledger.name):
            return None
        plan = self._plan_on_any_card(ask, ledger, left)
        if plan or left is UNLIMITED or ask.request.memory_mib:
            return plan
        # A whole card, or a percentage of one, may be within the quota on the node's smaller cards.
        for size in sorted({card.memory_mib for card in ledger.cards}, reverse=True)[1:]:
            larger = (card.uuid for card in ledger.cards if card.memory_mib > size)
            request = replace(ask.request, exclude_uuids=(*ask.request.exclude_uuids, *larger))
            if plan := self._plan_on_any_card(replace(ask, request=request), ledger, left):
                return plan
        return None

    def _plan_on_any_card(self, ask: Ask, ledger: Ledger, left: Headroom) -> PreemptionPlan | None:
        evictability = self.evictability.of(ledger, ask)
        plan = victims.plan(ask, ledger, evictability, self._rooms.assumed_on(ledger))
        if plan is None or (not plan.victims and fits_now(ask, ledger)):
            return None
        # The charge of a pod that has finished is refunded already, so its end frees no more of the quota.
        leaving = (grant for grant in ledger.outer_grants if grant.id in evictability.leaving)
        quotas = self._cluster.accounts(ask)
        charged = (each for each in leaving if all(each.id in quota.charges for quota in quotas))
        return plan if quota_allows(ask, plan.devices, [*plan.victims, *charged], left) else None

    def _ledger_changed(self, old: Ledger | None, new: Ledger | None) -> None:
        if old:
            self._lowest_priority.pop(old.name, None)
