"""Finds the node on which a request costs the fewest victims. It writes nothing and evicts nobody."""

import asyncio
import math
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from gpulease.kube.cluster import Cluster
from gpulease.model.ask import Ask
from gpulease.model.ledger import Ledger
from gpulease.model.team import cards_of
from gpulease.rules import placement, victims
from gpulease.rules.booking import fits_now
from gpulease.rules.nomination import accounts_allow
from gpulease.rules.quota import Headroom
from gpulease.rules.room import room_of
from gpulease.rules.victims import Evictability, PreemptionPlan, priority_to_displace
from gpulease.scheduling.evictability import EvictabilityIndex
from gpulease.scheduling.rooms import Rooms

_ENOUGH_PLANS = 100  # kube-scheduler's own preemption samples as many


class PreemptionPlanner:
    """Applies the victim rule to the cluster as the caches show it."""

    def __init__(self, cluster: Cluster, rooms: Rooms) -> None:
        self.evictability = EvictabilityIndex(cluster)
        self._cluster, self._rooms = cluster, rooms
        self._lowest_priority: dict[str, int] = {}  # by node, worked out when it is first needed
        self._with_excess: set[str] = set()
        cluster.ledgers.listen(self._ledger_changed)

    def cheapest_nodes(self) -> list[tuple[int, str]]:
        """Each node with the lowest priority that could displace something there, in that order."""
        for ledger in self._cluster.ledgers.values():
            if ledger.name not in self._lowest_priority and (
                holding := [grant for grant in ledger.outer_grants if grant.memory_mib]
            ):
                self._lowest_priority[ledger.name] = min(map(priority_to_displace, holding))
        return sorted((priority, node) for node, priority in self._lowest_priority.items())

    def nodes_with_excess(self) -> list[str]:
        return sorted(self._with_excess)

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
        """On one node, and within the request's accounts."""
        if not self._cluster.usable(ledger.name):
            return None
        evictability = self.evictability.of(ledger, ask)
        plans = (self._plan_on(each, ledger, evictability, left) for each in _choices_of_cards(ask, ledger, left))
        ordinary = next(filter(None, plans), None)
        reclaiming = self._plan_to_reclaim(ask, ledger, left)
        return min(filter(None, (reclaiming, ordinary)), key=lambda plan: plan.cost, default=None)

    def _plan_to_reclaim(self, ask: Ask, ledger: Ledger, left: Headroom) -> PreemptionPlan | None:
        if left.guarantee is None or ask.after_yield:
            return None
        request, count = ask.request, ask.request.gpus or 1
        # A growth's cards are given, and may each take another amount.
        on_each = 1 if ask.grows else count
        cards = room_of(ledger).all_cards
        beyond = [card.uuid for card in cards if not left.guarantees(placement.cost_of(request, [card] * on_each))]
        ask = replace(_avoiding(ask, beyond), guaranteed=True)
        if len(beyond) == len(cards):
            return None
        evictability = self.evictability.of(ledger, ask)
        plans = (self._plan_on(each, ledger, evictability, left) for each in _choices_of_cards(ask, ledger, left))
        return next((plan for plan in plans if plan and left.guarantees(cards_of(ledger, plan.devices))), None)

    def _plan_on(self, ask: Ask, ledger: Ledger, evictability: Evictability, left: Headroom) -> PreemptionPlan | None:
        plan = victims.plan(ask, ledger, evictability, self._rooms.assumed_on(ledger))
        if plan is None or (
            not plan.victims and fits_now(replace(ask, guaranteed=ask.guaranteed and not ask.grows), ledger)
        ):
            return None
        # The charge of a pod that has finished is refunded already, so its end frees no more.
        leaving = (grant for grant in ledger.outer_grants if grant.id in evictability.leaving)
        accounts_of = self._cluster.accounts_of
        charged = (g for g in leaving if all(g.id in each.charges for each in accounts_of(g.holder.namespace)))
        return plan if accounts_allow(ask, ledger, plan.devices, [*plan.victims, *charged], left) else None

    def _ledger_changed(self, old: Ledger | None, new: Ledger | None) -> None:
        if old:
            self._lowest_priority.pop(old.name, None)
            self._with_excess.discard(old.name)
        if new and new.has_excess:
            self._with_excess.add(new.name)


def _choices_of_cards(ask: Ask, ledger: Ledger, left: Headroom) -> Iterator[Ask]:
    """The request, and then the same on fewer cards, in case its accounts refuse it the first that it finds."""
    yield ask
    if left.budget_mib < math.inf and not ask.request.memory_mib:
        for size in sorted({card.memory_mib for card in ledger.cards}, reverse=True)[1:]:
            yield _avoiding(ask, [card.uuid for card in ledger.cards if card.memory_mib > size])
    if left.limit and len(models := sorted({card.model for card in ledger.cards})) > 1:
        for model in models:
            yield _avoiding(ask, [card.uuid for card in ledger.cards if card.model != model])


def _avoiding(ask: Ask, uuids: list[str]) -> Ask:
    return replace(ask, request=replace(ask.request, exclude_uuids=(*ask.request.exclude_uuids, *uuids)))
