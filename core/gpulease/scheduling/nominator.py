"""Writes nominations for waiters: with victims where they may preempt, and without for those that starve.

It waits for no victim. The operator evicts, and the room reaches the nominee like any other room that appears.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpulease import metrics
from gpulease.decision_log import log_decision
from gpulease.kube.cluster import Cluster
from gpulease.kube.errors import ApiError
from gpulease.model.ask import Ask
from gpulease.model.ledger import Holder, Ledger, Nomination, NominationReason, Shares, total_mib
from gpulease.model.reasons import Reason
from gpulease.model.team import cards_of
from gpulease.protocol import ids
from gpulease.rules import placement
from gpulease.rules.nomination import accounts_allow, is_spent, refunded, with_nomination
from gpulease.rules.quota import UNLIMITED, Headroom
from gpulease.rules.victims import displacement_reason
from gpulease.scheduling.full_accounts import AccountPlanner
from gpulease.scheduling.gang_claims import Claims, claims_by_preempting, claims_by_waiting
from gpulease.scheduling.preemption import PreemptionPlanner
from gpulease.scheduling.rooms import Rooms
from gpulease.scheduling.waiters import EquivalenceClass, Waiter

log = logging.getLogger(__name__)

_SHORT_OF_ROOM = (Reason.WAITING_FOR_MEMORY, Reason.WAITING_FOR_COMPUTE)
_SHORT_IN_AN_ACCOUNT = (Reason.WAITING_FOR_QUOTA, Reason.WAITING_FOR_TEAM_LIMIT)
_FIRST_BACKOFF = 2.0
_LONGEST_BACKOFF = 120.0


@dataclass
class _Backoff:
    """When a waiter may next be nominated for."""

    lapses: int = 0
    preempt_from: float = 0.0
    starve_from: float = 0.0


class Nominator:
    """Decides which waiters get a nomination, writes it, and backs off for those whose nomination has lapsed."""

    def __init__(self, cluster: Cluster, rooms: Rooms, is_waiting: Callable[[Holder], bool]) -> None:
        self.planner = PreemptionPlanner(cluster, rooms)
        self._cluster, self._rooms, self._is_waiting = cluster, rooms, is_waiting
        self._accounts = AccountPlanner(cluster, rooms, self.planner)
        self._backoffs: dict[str, _Backoff] = {}  # by holder UID
        self._writing_for = ""
        cluster.ledgers.listen(self._back_off_on_lapse)

    def preempts_for(self, uid: str) -> bool:
        own, ledgers = self._cluster.nominations.get(uid, {}), self._cluster.ledgers.items
        return uid == self._writing_for or any(_evicts(each, ledgers[node]) for node, each in own.items())

    def defer(self, holder: Holder, seconds: float) -> None:
        if self._is_waiting(holder):  # `forget` has already been called for one that does not wait
            self._backoffs.setdefault(holder.uid, _Backoff()).preempt_from = self._cluster.clock() + seconds

    def forget(self, uid: str) -> None:
        self._backoffs.pop(uid, None)

    async def nominate(self, waiters: Sequence[Waiter]) -> None:
        """`waiters` come in queue order. Of equivalent ones, one at a time is nominated for starving."""
        if not waiters:
            return
        cluster = self._cluster
        cheapest = self.planner.cheapest_nodes() if cluster.settings.preemption else []
        overused = self.planner.nodes_with_excess()
        without_plan: set[EquivalenceClass] = set()
        with_nominee = {waiter.equivalents for waiter in waiters if waiter.ask.holder.uid in cluster.nominations}
        for waiter in waiters:
            ask = waiter.ask
            preempts = (
                ask.may_preempt and bool(cheapest) and (cheapest[0][0] <= ask.priority or cluster.standings.active)
            )
            if (preempts or overused) and waiter.equivalents not in without_plan and self._may_make_room(waiter):
                nodes = self._nodes_to_preempt_on(waiter, cheapest) if preempts else []
                if await self._nominate_displacing(waiter, [*nodes, *overused]):
                    continue
                if preempts and await self._nominate_in_account(waiter):
                    continue
                without_plan.add(waiter.equivalents)
            if waiter.equivalents not in with_nominee and self._is_starving(waiter):
                with_nominee.add(waiter.equivalents)
                await self._nominate_starving(waiter)

    def _may_make_room(self, waiter: Waiter) -> bool:
        """A full account counts too, since victims that are charged to it make room in it."""
        ask, backoff = waiter.ask, self._backoffs.get(waiter.ask.holder.uid)
        if waiter.reason not in (*_SHORT_OF_ROOM, *_SHORT_IN_AN_ACCOUNT):
            return False
        return (backoff is None or self._cluster.clock() >= backoff.preempt_from) and self._may_nominate(ask)

    def _is_starving(self, waiter: Waiter) -> bool:
        ask, backoff = waiter.ask, self._backoffs.get(waiter.ask.holder.uid)
        since = max(ask.created_at + self._cluster.settings.starvation_after, backoff.starve_from if backoff else 0)
        if ask.after_yield:
            return False  # room that is kept for it would stand in the way of those who do need some
        # At its team's limit for one model, it may be short of room on another.
        short = waiter.reason in (*_SHORT_OF_ROOM, Reason.WAITING_FOR_TEAM_LIMIT)
        return self._cluster.clock() >= since and short and self._may_nominate(ask)

    def _may_nominate(self, ask: Ask) -> bool:
        uid = ask.holder.uid
        resizes = ask.grows and not ask.wakes
        if ask.members and not self._cluster.loads.pods.synced.is_set():
            return False
        if ask.request.lease or resizes or self.preempts_for(uid) or uid in self._rooms.assumptions:
            return False
        return self._is_waiting(ask.holder)

    def _nodes_to_preempt_on(self, waiter: Waiter, cheapest: list[tuple[int, str]]) -> list[str]:
        ask, offered = waiter.ask, waiter.equivalents.node_set.members
        if ask.members:
            return []  # a gang's search goes through all nodes
        spare = self._cluster.standings.spare(ask)
        reclaims = spare is not None and any(map(spare.admits, waiter.equivalents.costs[1]))
        lent = self._cluster.standings.nodes_lent(ask.holder.namespace) if reclaims else set()
        nodes = [node for priority, node in cheapest if (priority <= ask.priority or node in lent) and node in offered]
        if not (nodes or reclaims):
            return []
        nodes += self._rooms.with_nominations if reclaims and ask.grows else ()
        # Room that leaving pods are about to free costs no victim, whatever their priority.
        return [*self.planner.evictability.deleting_on, *nodes]

    async def _nominate_displacing(self, waiter: Waiter, nodes: list[str]) -> bool:
        """Returns whether there was a plan. An excess gives way even to a request that may not preempt."""
        ask, left = waiter.ask, self._headroom(waiter.ask)
        if ask.members:
            claims = await claims_by_preempting(self._cluster, self._rooms, self.planner.evictability, ask, left)
            return await self._write_claims(ask, claims, NominationReason.PREEMPTION)
        offered = (node for node in nodes if node in waiter.equivalents.node_set.members)
        if (best := await self.planner.best_plan(ask, dict.fromkeys(offered), left)) is None:
            return False

        def nominate(ledger: Ledger) -> Nomination | None:
            plan = self.planner.plan(ask, ledger, left)
            if plan is None or len(plan.victims) > len(best.victims):
                return None
            chosen = tuple(grant.id for grant in plan.victims)
            return replace(
                self._nomination(ask, plan.devices, NominationReason.PREEMPTION, chosen), guaranteed=plan.guaranteed
            )

        await self._write(ask, best.node, nominate)
        return True

    async def _nominate_in_account(self, waiter: Waiter) -> bool:
        ask = waiter.ask
        if waiter.reason not in _SHORT_IN_AN_ACCOUNT or ask.members:
            return False
        if (plan := await self._accounts.plan(ask, waiter.equivalents.node_set.nodes)) is None:
            return False
        nomination = self._nomination(ask, plan.place.devices, NominationReason.QUOTA, plan.victims)

        def nominate(ledger: Ledger) -> Nomination | None:
            unchanged = all((grant := ledger.grant(key)) and displacement_reason(ask, grant) for key in plan.victims)
            return replace(nomination, target=plan.place.node) if unchanged else None

        await self._write(ask, plan.node, nominate)
        return True

    async def _nominate_starving(self, waiter: Waiter) -> None:
        """Keeps the cards that are nearest to having room. A node keeps room for one starving request at a time."""
        ask, left, options = waiter.ask, self._headroom(waiter.ask), []
        if ask.members:
            claims = await claims_by_waiting(self._cluster, self._rooms, ask, left)
            await self._write_claims(ask, claims, NominationReason.STARVATION)
            return
        for room in self._rooms.of(ask, waiter.equivalents.node_set.nodes):
            ledger = self._cluster.ledgers.get(room.node)
            if ledger and not ledger.nominations and (nearest := placement.nearest_cards(ask.request, room)):
                lacking_mib, devices = nearest[0], placement.shares_on(ask.request, nearest[1])
                if accounts_allow(ask, ledger, devices, (), left):
                    options.append((lacking_mib, room.node, devices, left.guarantees(cards_of(ledger, devices))))
        if options:
            _, node, devices, guaranteed = min(options, key=lambda option: option[0])
            nomination = replace(self._nomination(ask, devices, NominationReason.STARVATION), guaranteed=guaranteed)
            await self._write(ask, node, lambda ledger: None if ledger.nominations else nomination)
        await asyncio.sleep(0)

    def _headroom(self, ask: Ask) -> Headroom:
        """What the accounts leave once their other nominees are charged, and those nominees' victims refunded."""
        left, namespace = self._rooms.headroom(ask), ask.holder.namespace
        for uid, node, other in self._one_nomination_each() if left is not UNLIMITED else ():
            ledger, same = self._cluster.ledgers.items[node], other.holder.namespace == namespace
            if uid == ask.holder.uid or uid in ledger.holder_uids or other.reason is not NominationReason.PREEMPTION:
                continue
            cards = cards_of(ledger, other.devices) if other.holder.namespace in left.members else ()
            after = left.less(total_mib(other.devices) * same, same, cards)
            for victim in filter(None, map(ledger.grant, other.victims)):
                after = refunded(after, namespace, victim, ledger)
            left = left.least(after)
        return left

    def _one_nomination_each(self) -> Iterator[tuple[str, str, Nomination]]:
        """With the holder's UID and the node. A gang's comes in parts."""
        for uid, by_node in self._cluster.nominations.items():
            first = next(iter(by_node.values()))
            yield from ((uid, node, each) for node, each in by_node.items() if each.id == first.id)

    async def _write_claims(self, ask: Ask, claims: Claims | None, reason: NominationReason) -> bool:
        """Returns whether there were any. A rival's writes stop at the first node, and the operator drops a torso."""
        if claims is None or not self._may_nominate(ask):
            return claims is not None
        shared = replace(self._nomination(ask, (), reason), guaranteed=claims.guaranteed, parts=len(claims.by_node))

        def write(node: str) -> Awaitable[bool]:
            devices, victims = claims.by_node[node]
            part = replace(shared, devices=devices, victims=tuple(grant.id for grant in victims))
            keeps_room = reason is NominationReason.STARVATION
            return self._put(ask, node, lambda ledger: None if keeps_room and ledger.nominations else part)

        first, *others = claims.by_node
        if await write(first):
            await asyncio.gather(*map(write, others))
        return True

    def _nomination(
        self, ask: Ask, devices: Shares, reason: NominationReason, chosen: tuple[str, ...] = ()
    ) -> Nomination:
        return Nomination(ids.new_id(), ask.holder, devices, ask.priority, self._cluster.clock(), reason, chosen)

    async def _write(self, ask: Ask, node: str, nominate: Callable[[Ledger], Nomination | None]) -> None:
        if self._may_nominate(ask):
            await self._put(ask, node, nominate)

    async def _put(self, ask: Ask, node: str, nominate: Callable[[Ledger], Nomination | None]) -> bool:
        uid = ask.holder.uid
        made: list[Nomination] = []

        def edit(ledger: Ledger) -> Ledger:
            own = (each for each in ledger.nominations if each.holder.uid == uid)
            if any(_evicts(each, ledger) for each in own) or not (new := nominate(ledger)):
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
                victims = ",".join(str(grant.holder) for grant in map(ledger.grant, made[-1].victims) if grant)
                log_decision("nomination", ask.holder, node, made[-1].reason, id=made[-1].id, victims=victims)
                return True
        finally:
            self._writing_for = ""
        return False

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


def _evicts(nomination: Nomination, ledger: Ledger) -> bool:
    return nomination.reason is not NominationReason.STARVATION and not is_spent(nomination, ledger)
