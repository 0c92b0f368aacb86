"""What the extender and the operator both watch, and their one way to write ledgers, quotas and teams."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from gpulease.kube.api import BUDGETS, LEDGERS, NODES, PODS, QUOTAS, Api
from gpulease.kube.cache import Cache, Index, key_of
from gpulease.kube.cas import StatusWriter
from gpulease.kube.errors import NotFound
from gpulease.kube.loads import Loads
from gpulease.kube.teams import TeamWatch
from gpulease.model.ask import Ask
from gpulease.model.budgets import Budget
from gpulease.model.ledger import Grant, Holder, Ledger, Nomination, total_mib
from gpulease.model.ledger_format import read_ledger, write_ledger
from gpulease.model.node import Node
from gpulease.model.pod import MANAGED_PODS, Pod, same_pod
from gpulease.model.quota import Quota
from gpulease.model.team import Team, cards_of
from gpulease.model.times import Clock
from gpulease.rules.quota import UNLIMITED, Account, Headroom, accounts, headroom, is_chargeable
from gpulease.rules.victims import Standing
from gpulease.settings import Settings


class Cluster:
    """A process's picture of the cluster: its watch caches, their indexes, the settings and the clock."""

    def __init__(self, api: Api, settings: Settings, clock: Clock) -> None:
        self.api, self.settings, self.clock = api, settings, clock
        self.pods = Cache(api, PODS, Pod.from_json, labels=MANAGED_PODS, selected=lambda pod: pod.managed)
        self.nodes = Cache(api, NODES, Node.from_json)
        self.ledgers = Cache(api, LEDGERS, read_ledger)
        self.quotas = Cache(api, QUOTAS, Quota.from_json, stand_in=Quota.stand_in)
        self.budgets = Cache(api, BUDGETS, Budget.from_json)
        self.team_watch = TeamWatch(api, self.ledgers)
        self.teams, self.standings = self.team_watch.teams, self.team_watch.standings
        self.caches: list[Cache[Any]] = [self.pods, self.nodes, self.ledgers, self.quotas, self.budgets]
        self.caches += [self.teams, self.team_watch.namespaces]
        self.ledger_writer = StatusWriter(self.ledgers, write_ledger)
        self.quota_writer = StatusWriter(self.quotas, Quota.to_json)
        self.team_writer = StatusWriter(self.teams, Team.to_json)
        self.quotas_in = Index(self.quotas, lambda quota: quota.namespace, lambda quota: quota.name)
        self.budgets_in = Index(self.budgets, lambda budget: budget.namespace, lambda budget: budget.name)
        self.members = Index(self.pods, gang_key, lambda pod: pod.uid)  # by `key_of` the gang's lease
        self.loads = Loads(api)
        self.nominations: dict[str, dict[str, Nomination]] = {}  # by holder UID, then node
        self._with_quota_nominations: set[str] = set()  # nodes
        self.ledgers.listen(self._index_nominations)

    @property
    def ready(self) -> bool:
        return all(cache.synced.is_set() for cache in self.caches)

    @property
    def current(self) -> bool:
        return all(cache.current for cache in self.caches)

    async def synced(self) -> None:
        for cache in self.caches:
            await cache.synced.wait()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for cache in self.caches:
                group.create_task(cache.run())

    def pod(self, holder: Holder) -> Pod | None:
        return same_pod(self.pods.get(holder.name, holder.namespace), holder)

    async def read_pod(self, holder: Holder) -> Pod | None:
        return same_pod(await self.pods.read(holder.name, holder.namespace), holder)

    def usable(self, node: str) -> bool:
        known = self.nodes.get(node)
        return known is not None and known.usable

    def standing(self, grant: Grant, ask: Ask) -> Standing:
        return self.standings.standing(grant, ask.holder.namespace)

    def accounts(self, ask: Ask) -> list[Account]:
        return accounts(ask, self.quotas_in[ask.holder.namespace], self.standings.team_of(ask.holder.namespace))

    def accounts_of(self, namespace: str) -> list[Account]:
        team = self.standings.team_of(namespace)
        return [*self.quotas_in[namespace], *([team] if team and team.has_limit else [])]

    async def change_account(self, account: Account, edit: Callable[[Any], Any]) -> None:
        """One that has been deleted needs no change."""
        with contextlib.suppress(NotFound):
            if isinstance(account, Team):
                await self.team_writer.change(account.name, None, edit)
            else:
                await self.quota_writer.change(account.name, account.namespace, edit)

    def headroom(self, ask: Ask) -> Headroom:
        """What its accounts admit, less the room that is being made in them for requests ahead of it."""
        left, namespace = headroom(self.accounts(ask)), ask.holder.namespace
        if (team := self.standings.team_of(namespace)) and is_chargeable(ask):
            if not self.standings.is_known(namespace):
                return Headroom(-math.inf)
            if team.has_limit or team.has_guarantee:
                left = replace(left, guarantee=self.standings.spare(ask), members=self.standings.members(team))
        return self.less_kept(ask, left)

    def less_kept(self, ask: Ask, left: Headroom) -> Headroom:
        for _, nomination in self.quota_nominations_ahead(ask) if left is not UNLIMITED else ():
            same = nomination.holder.namespace == ask.holder.namespace
            target = self.ledgers.get(nomination.target) if nomination.holder.namespace in left.members else None
            cards = cards_of(target, nomination.devices) if target else ()
            left = left.less(total_mib(nomination.devices) * same, same, cards)
        return left

    def quota_nominations_ahead(self, ask: Ask) -> list[tuple[Ledger, Nomination]]:
        """The latest of each other request's, until that has its grant. Among equal priorities the older is ahead."""
        if not self._with_quota_nominations:
            return []
        ledgers = (self.ledgers.items[node] for node in sorted(self._with_quota_nominations))
        found = ((ledger, each) for ledger in ledgers for each in ledger.nominations if each.target)
        latest = {each.holder.uid: (ledger, each) for ledger, each in sorted(found, key=lambda e: e[1].created_at)}
        own = latest.pop(ask.holder.uid, None)
        place = (-ask.priority, own[1].created_at, own[1].id) if own else (-ask.priority, math.inf, "")
        return [
            (ledger, each)
            for ledger, each in latest.values()
            if (-each.priority, each.created_at, each.id) < place
            and each.holder.uid not in self.ledgers.items.get(each.target, ledger).holder_uids
        ]

    def _index_nominations(self, old: Ledger | None, new: Ledger | None) -> None:
        if old:
            self._with_quota_nominations.discard(old.name)
            for uid in {nomination.holder.uid for nomination in old.nominations}:
                del self.nominations[uid][old.name]
                if not self.nominations[uid]:
                    del self.nominations[uid]
        if new:
            for nomination in new.nominations:
                self.nominations.setdefault(nomination.holder.uid, {})[new.name] = nomination
                if nomination.target:
                    self._with_quota_nominations.add(new.name)


def gang_key(pod: Pod) -> str:
    return key_of(pod.namespace, pod.member.gang) if pod.member else ""
