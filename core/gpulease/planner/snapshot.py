"""All that the planner reads: the cards, grants, kept room, accounts, budgets, and the nodes' CPU and RAM.

A service's snapshot follows its watches. The command line and the tests fill one from lists.
"""

import math
from collections.abc import Iterator, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from gpulease.model.account import UNLIMITED, Account, Cost, Headroom, headroom_of
from gpulease.model.ask import Ask
from gpulease.model.budgets import Budget
from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger
from gpulease.model.node import Node
from gpulease.model.nomination import Nomination, NominationReason
from gpulease.model.pod import Pod, same_pod
from gpulease.model.quota import Quota
from gpulease.model.shares import Holder
from gpulease.model.store import Index, Store, key_of
from gpulease.model.team import Namespace, Team
from gpulease.model.times import Clock
from gpulease.planner.holders import Holders
from gpulease.planner.loads import Loads
from gpulease.planner.moves import Moves
from gpulease.planner.rights import Rights
from gpulease.planner.rooms import Rooms
from gpulease.planner.standings import following
from gpulease.rules.accounts import is_chargeable, refund_for
from gpulease.rules.ranking import is_served
from gpulease.settings import Settings


class Stores(Struct, frozen=True):
    """These hold a snapshot's objects. They must be empty when it is made, so that its indexes see each one come."""

    nodes: Store[Node] = field(default_factory=Store)
    ledgers: Store[Ledger] = field(default_factory=Store)
    pods: Store[Pod] = field(default_factory=Store)
    quotas: Store[Quota] = field(default_factory=Store)
    teams: Store[Team] = field(default_factory=Store)
    namespaces: Store[Namespace] = field(default_factory=Store)
    budgets: Store[Budget] = field(default_factory=Store)
    loads: Loads = field(default_factory=lambda: Loads(Store(), Store(), Store(), Store()))


class Snapshot:
    """The objects, their indexes, the settings and the clock."""

    def __init__(self, settings: Settings, clock: Clock, stores: Stores | None = None) -> None:
        stores = stores or Stores()
        self.settings, self.clock = settings, clock
        self.nodes, self.ledgers, self.pods, self.loads = stores.nodes, stores.ledgers, stores.pods, stores.loads
        self.quotas, self.teams, self.namespaces, self.budgets = (
            stores.quotas,
            stores.teams,
            stores.namespaces,
            stores.budgets,
        )
        self.standings = following(self.teams, self.namespaces, self.ledgers)
        self.quotas_in = Index(self.quotas, lambda quota: quota.namespace, lambda quota: quota.name)
        self.budgets_in = Index(self.budgets, lambda budget: budget.namespace, lambda budget: budget.name)
        self.members = Index(self.pods, _gang_key, lambda pod: pod.uid)  # by `key_of` the gang's lease
        self.nominations: dict[str, dict[str, Nomination]] = {}  # by holder UID, then node
        self._with_account_nominations: set[str] = set()  # nodes
        self.ledgers.listen(self._index_nominations)
        self.rights = Rights(self.ledgers, self.pods, self.standings, self.accounts_of, settings, clock)
        self.quotas.listen(self.rights.reconsider)
        self.teams.listen(self.rights.reconsider)
        self.replicas = Index(
            self.pods, replica_key, lambda pod: pod.uid
        )  # those that park, by `key_of` their controller
        self.rooms = Rooms(self.nodes, self.ledgers, self.standings, self.loads, self.rights, self.replicas)
        self.moves = Moves(self.pods, self.ledgers, settings, clock)
        self.holders = Holders(
            self.pods, self.ledgers, self.members, self.budgets_in, self.standings, self.moves, settings, clock
        )

    def pod(self, holder: Holder) -> Pod | None:
        return same_pod(self.pods.get(holder.name, holder.namespace), holder)

    def as_replacement(self, ask: Ask) -> Ask:
        """Returns a waiting pod's ask with the move whose room is kept for it, if there is one."""
        if not ask.lineage:
            return ask
        others = (made.ask for uid, made in self.rooms.assumptions.items() if uid != ask.holder.uid)
        return self.moves.claimed_by(ask, {other.move.grant_id for other in others if other.move})

    def usable(self, node: str) -> bool:
        known = self.nodes.get(node)
        return known is not None and known.usable

    def accounts_of(self, namespace: str) -> list[Account]:
        """Quotas in name order, and then the team, so that two attempts cannot each take one and both lose."""
        quotas, team = (
            sorted(self.quotas_in[namespace], key=lambda quota: quota.name),
            self.standings.team_of(namespace),
        )
        return [*quotas, team] if team and team.has_limit else [*quotas]

    def accounts(self, ask: Ask) -> list[Account]:
        """Returns the accounts that the request is charged to.

        The charge of a grant that it takes over or replaces counts as its own.
        """
        accounts = self.accounts_of(ask.holder.namespace) if is_chargeable(ask) else []
        return [account.refunded({ask.inherited_charge}) for account in accounts]

    def namespaces_of(self, account: Account) -> Sequence[str]:
        return [account.namespace] if account.namespace else self.standings.members(self.teams.items[account.name])

    def is_in_accounts(self, grant: Grant) -> bool:
        return all(grant.id in account.charges for account in self.accounts_of(grant.holder.namespace))

    def cost_of(self, nomination: Nomination, node: str) -> Cost:
        """What a nomination's room on this node would cost. Each of a gang's members is one more lease."""
        return Cost.of(self.ledgers.get(node) or Ledger(node), nomination.devices, leases=int(not nomination.grows))

    def headroom(self, ask: Ask) -> Headroom:
        """What its accounts admit, less the room that is being made in them for requests ahead of it."""
        left, namespace = headroom_of(self.accounts(ask)), ask.holder.namespace
        if ask.grows and left is not UNLIMITED:  # it needs no further lease
            left = replace(left, leases=left.leases + 1)
        if (team := self.standings.team_of(namespace)) and is_chargeable(ask):
            if not self.standings.is_known(namespace):
                return Headroom(-math.inf)
            if team.has_limit or team.has_guarantee:
                left = replace(left, guarantee=self.standings.spare(ask), members=self.standings.members(team))
        for nomination in self.account_nominations_ahead(ask) if left.is_bounded else ():
            left = left.less_of(self.cost_of(nomination, nomination.target), nomination.holder.namespace, namespace)
        # A moved pod's charge goes with it, and is kept for its replacement.
        for node, move in self.moves.awaited() if left.is_bounded else ():
            is_charged = all(move.grant_id in account.charges for account in self.accounts_of(move.pod.namespace))
            if not is_charged and move.grant_id != ask.inherited_charge:
                left = left.less_of(Cost.of(self.ledgers.items[node], move.devices), move.pod.namespace, namespace)
        return left

    def headroom_after_assumptions(self, ask: Ask) -> Headroom:
        """What the accounts leave once this process's assumptions have become charges."""
        left, namespace = self.headroom(ask), ask.holder.namespace
        if not left.is_bounded:
            return left
        team = self.standings.team_of(namespace) if left.limit else None
        return left.less(Cost(*self.rooms.assumed_in(namespace), self.standings.assumed_by(team) if team else ()))

    def headroom_for_nominating(self, ask: Ask) -> Headroom:
        """What they leave once the other preempting nominees are charged too, and those nominees' victims refunded."""
        left, namespace = self.headroom_after_assumptions(ask), ask.holder.namespace
        for ledger, other in self._others_nominations(ask, NominationReason.PREEMPTION) if left.is_bounded else ():
            after = left.less_of(self.cost_of(other, ledger.name), other.holder.namespace, namespace)
            for victim in filter(None, map(ledger.grant, sorted({*other.victims} - {*other.moved}))):
                after = after.less_of(-refund_for(victim, ledger), victim.holder.namespace, namespace)
            left = left.least(after)
        return left

    def headroom_for_keeping(self, ask: Ask, left: Headroom, own: Nomination | None = None) -> Headroom:
        """Takes off the room that is kept for the starving requests ahead of this one. `own` is its nomination."""
        place = _place_among_starving(own) if own else (-ask.priority, ask.created_at, math.inf, "")
        for ledger, other in self._others_nominations(ask, NominationReason.STARVATION) if left.is_bounded else ():
            if _place_among_starving(other) < place:
                left = left.less_of(self.cost_of(other, ledger.name), other.holder.namespace, ask.holder.namespace)
        return left

    def account_nominations_ahead(self, ask: Ask) -> list[Nomination]:
        """The latest of each other request's, until that has its grant. Among equal priorities the older is ahead."""
        if not self._with_account_nominations:
            return []
        ledgers = (self.ledgers.items[node] for node in sorted(self._with_account_nominations))
        found = (nomination for ledger in ledgers for nomination in ledger.nominations if nomination.target)
        latest = {kept.holder.uid: kept for kept in sorted(found, key=lambda nomination: nomination.created_at)}
        own = latest.pop(ask.holder.uid, None)
        place = (-ask.priority, own.created_at, own.id) if own else (-ask.priority, math.inf, "")
        return [
            kept
            for kept in latest.values()
            if (-kept.priority, kept.created_at, kept.id) < place
            and not is_served(kept, self.ledgers.get(kept.target) or Ledger())
        ]

    def _others_nominations(self, ask: Ask, reason: NominationReason) -> Iterator[tuple[Ledger, Nomination]]:
        """One nomination for each other request that still waits. A gang's comes in parts."""
        for uid, by_node in self.nominations.items():
            first = next(iter(by_node.values()))
            for node, part in by_node.items() if uid != ask.holder.uid and first.reason is reason else ():
                if part.id == first.id and not is_served(part, ledger := self.ledgers.items[node]):
                    yield ledger, part

    def _index_nominations(self, old: Ledger | None, new: Ledger | None) -> None:
        if old:
            self._with_account_nominations.discard(old.name)
            for uid in {nomination.holder.uid for nomination in old.nominations}:
                del self.nominations[uid][old.name]
                if not self.nominations[uid]:
                    del self.nominations[uid]
        if new:
            for nomination in new.nominations:
                self.nominations.setdefault(nomination.holder.uid, {})[new.name] = nomination
                if nomination.target:
                    self._with_account_nominations.add(new.name)


def _place_among_starving(nomination: Nomination) -> tuple[int, float, float, str]:
    return -nomination.priority, nomination.waiting_since or nomination.created_at, nomination.created_at, nomination.id


def _gang_key(pod: Pod) -> str:
    return key_of(pod.namespace, pod.member.gang) if pod.member else ""


def replica_key(pod: Pod) -> str:
    return key_of(pod.namespace, pod.controller) if pod.controller and pod.request and pod.request.park else ""
