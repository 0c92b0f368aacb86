"""Where every team stands, kept up as ledgers and teams change. Without a GPUTeam it keeps nothing and costs nothing.

Borrowing needs no object of its own: any process can tell from the ledgers who is guaranteed and who borrows.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from msgspec.structs import replace

from gpulease.model.account import cards_of
from gpulease.model.ask import Ask
from gpulease.model.cards import CardBudget, Cards
from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger
from gpulease.model.nomination import Nomination, NominationReason
from gpulease.model.shares import Sizes, resized
from gpulease.model.store import Store
from gpulease.model.team import Namespace, Team
from gpulease.planner.victims import Standing
from gpulease.rules import placement
from gpulease.rules.accounts import is_chargeable, is_charged
from gpulease.rules.room import room_of
from gpulease.rules.teams import Holding, Position, alone, claimants

_ByNamespace = dict[str, dict[str, Holding]]


class Standings:
    """It reads the three mappings as they are, and must be told of each change to them."""

    def __init__(
        self, teams: Mapping[str, Team], namespaces: Mapping[str, Namespace], ledgers: Mapping[str, Ledger]
    ) -> None:
        self._teams, self._namespaces, self._ledgers = teams, namespaces, ledgers
        self._held: _ByNamespace | None = None  # by grant id; filled when it is first needed
        self._nominated: _ByNamespace = {}  # by nomination id and node
        self._assumed: _ByNamespace = {}  # by the assumption's key
        self._team_names: dict[str, str] = {}  # by namespace; empty for one in none
        self._members: dict[str, list[str]] = {}  # by team name
        self._positions: dict[str, Position] = {}  # by team name
        self.assumptions_made = 0  # a rank that was worked out at another count may be stale
        self.on_new_terms: list[Callable[[], None]] = []

    @property
    def active(self) -> bool:
        return bool(self._teams)

    def team_of(self, namespace: str) -> Team | None:
        """Returns the namespace's team, which is None only while there is no GPUTeam at all."""
        if not self._teams:
            return None
        if namespace not in self._team_names:
            self._team_names[namespace] = next((team.name for team in self.claimants(namespace)), "")
        return self._teams.get(self._team_names[namespace]) or alone(namespace)

    def claimants(self, namespace: str) -> list[Team]:
        known = self._namespaces.get(namespace)
        return claimants(namespace, known.labels if known else None, self._teams.values())

    def is_known(self, namespace: str) -> bool:
        """Whether its team is known. It is not while a selector might take it and its labels have not been seen."""
        return namespace in self._namespaces or all(team.selector is None for team in self._teams.values())

    def members(self, team: Team) -> list[str]:
        if team.name not in self._members:
            named = {*team.namespaces, *(self._namespaces if team.selector is not None else ())}
            own = (namespace for namespace in named if (found := self.team_of(namespace)) and found.name == team.name)
            self._members[team.name] = sorted(own)
        return self._members[team.name]

    def held_in(self, namespaces: Iterable[str]) -> list[Holding]:
        if self._held is None:
            self._held = {}
            for ledger in self._ledgers.values():
                self.ledger_changed(None, ledger)
        return [holding for namespace in namespaces for holding in self._held.get(namespace, {}).values()]

    def position(self, team: Team) -> Position:
        """It outlasts the versions of the team that only change its charges, and so has none."""
        if team.name not in self._positions:
            self._positions[team.name] = Position(team.with_status(charges={}), self.held_in(self.members(team)))
        return self._positions[team.name]

    def is_borrowed(self, grant: Grant) -> bool:
        team = self.team_of(grant.holder.namespace) if is_charged(grant) and grant.memory_mib else None
        return team is not None and grant.id not in self.position(team).guaranteed

    def is_guaranteed(self, grant: Grant) -> bool:
        team = self.team_of(grant.holder.namespace)
        return team is not None and grant.id in self.position(team).guaranteed

    def keeps_guarantees(self, ledger: Ledger, grant: Grant, sizes: Sizes) -> bool:
        """Whether all of its team's guaranteed grants would stay so if this one had these sizes."""
        if (team := self.team_of(grant.holder.namespace)) is None or not team.has_guarantee:
            return True
        now, cards = self.position(team), cards_of(ledger, resized(grant.devices, sizes))
        held = [holding._replace(cards=cards) if holding.id == grant.id else holding for holding in now.held]
        return now.guaranteed.keys() <= Position(now.team, held).guaranteed.keys()

    def standing(self, grant: Grant, rival_namespace: str) -> Standing:
        own, rivals = self.team_of(grant.holder.namespace), self.team_of(rival_namespace)
        if own is None or rivals is None or own.name == rivals.name:
            return Standing.OWN
        return Standing.GUARANTEED if grant.id in self.position(own).guaranteed else Standing.BORROWED

    def nodes_lent(self, namespace: str) -> set[str]:
        """Returns the nodes on which another team borrows."""
        self.held_in(())
        teams = {team.name: team for team in map(self.team_of, self._held or ()) if team}
        teams.pop(own.name if (own := self.team_of(namespace)) else "", None)
        return {holding.node for team in teams.values() for holding in self.position(team).borrowed}

    def spare(self, ask: Ask) -> CardBudget | None:
        """What of its team's guarantee is left for it. None where there is none."""
        team = self.team_of(ask.holder.namespace)
        if team is None or not team.has_guarantee or not is_chargeable(ask):
            return None
        return self.position(team).spare(ask.priority, self._expected(team, ask.holder.uid))

    def ranked(self, ask: Ask, costs: Collection[Cards]) -> Ask:
        """Returns the ask with its rank among teams. `costs` are what it could come to on the nodes that it may use."""
        if (team := self.team_of(ask.holder.namespace)) is None:
            return ask
        spare, borrowing = self.spare(ask), self.position(team).borrowing(self._expected(team, ask.holder.uid))
        guaranteed = spare is not None and not ask.after_yield and any(map(spare.admits, costs))
        return replace(ask, guaranteed=guaranteed, borrowing=borrowing)

    def ranked_on(self, ask: Ask, ledger: Ledger) -> Ask:
        """Returns the ask with the rank at which it passes the nominations of one node.

        A growth has a rank there only through a nomination of its own.

        A gang is ranked whole, by whoever seats it.
        """
        if not (self._teams and ledger.nominations) or ask.grows or ask.is_gang:
            return ask
        return self.ranked(ask, placement.possible_costs(ask.request, room_of(ledger)))

    def assume(self, key: str, ask: Ask, node: str, cards: Cards) -> None:
        holding = Holding(-ask.priority, ask.created_at, key, ask.holder.uid, node, cards, ask.is_gang, grows=ask.grows)
        _put(self._assumed, ask.holder.namespace, key, holding)
        self.assumptions_made += 1

    def forget(self, key: str, ask: Ask) -> None:
        _put(self._assumed, ask.holder.namespace, key, None)

    def assumed_by(self, team: Team) -> Cards:
        assumed = (holding for namespace in self.members(team) for holding in self._assumed.get(namespace, {}).values())
        return tuple(part for holding in assumed for part in holding.cards)

    def membership_changed(self) -> None:
        """Call it when a namespace's labels have changed, or a team's spec."""
        self._team_names, self._members, self._positions = {}, {}, {}
        for listener in self.on_new_terms:
            listener()

    def ledger_changed(self, old: Ledger | None, new: Ledger | None) -> None:
        if self._held is None:
            return
        before, after = (dict(_holdings(ledger)) if ledger else {} for ledger in (old, new))
        for namespace, key in before | after:
            if before.get((namespace, key)) != (holding := after.get((namespace, key))):
                _put(self._held, namespace, key, holding)
                self._positions.pop(team.name if (team := self.team_of(namespace)) else "", None)
        for ledger, present in ((old, False), (new, True)):
            for nomination in ledger.nominations if ledger else ():
                holding = _nominated(nomination, ledger) if ledger and present else None
                _put(self._nominated, nomination.holder.namespace, f"{nomination.id}/{ledger and ledger.name}", holding)

    def _expected(self, team: Team, except_uid: str) -> list[Holding]:
        """Nominations and assumptions count as use, once for each request and only until it has its grant."""
        served, found = self.position(team).holder_uids, dict[str, list[Holding]]()
        for index in (self._nominated, self._assumed):
            latest: dict[str, list[Holding]] = {}
            for part in (holding for namespace in self.members(team) for holding in index.get(namespace, {}).values()):
                latest[part.uid] = [*latest.get(part.uid, ()), part] if part.gang else [part]
            found |= latest
        others = (holding for uid, parts in found.items() if uid != except_uid for holding in parts)
        return [holding for holding in others if holding.grows or holding.uid not in served]


def following(teams: Store[Team], namespaces: Store[Namespace], ledgers: Store[Ledger]) -> Standings:
    """Standings that are told of every change to these stores."""
    standings = Standings(teams.items, namespaces.items, ledgers.items)

    def team_changed(old: Team | None, new: Team | None) -> None:
        if old is None or new is None or (old.uid, old.generation) != (new.uid, new.generation):
            standings.membership_changed()

    def namespace_changed(old: Namespace | None, new: Namespace | None) -> None:
        if standings.active and (old is None or new is None or old.labels != new.labels):
            standings.membership_changed()

    teams.listen(team_changed)
    namespaces.listen(namespace_changed)
    ledgers.listen(standings.ledger_changed)
    return standings


def _holdings(ledger: Ledger) -> Iterator[tuple[tuple[str, str], Holding]]:
    for grant in filter(is_charged, ledger.grants):
        cards = cards_of(ledger, grant.devices)
        holding = Holding(
            -grant.priority, grant.granted_at, grant.id, grant.holder.uid, ledger.name, cards, bool(grant.gang)
        )
        yield (grant.holder.namespace, grant.id), holding


def _nominated(kept: Nomination, ledger: Ledger) -> Holding | None:
    if kept.reason is NominationReason.QUOTA:
        return None  # it only takes the place of its team's own grants
    holding = Holding(
        -kept.priority, kept.created_at, kept.id, kept.holder.uid, ledger.name, cards_of(ledger, kept.devices)
    )
    preempts = kept.reason is NominationReason.PREEMPTION and not kept.guaranteed
    borrows = kept.reason is NominationReason.STARVATION and not kept.guaranteed
    return holding._replace(gang=bool(kept.parts), preempts=preempts, grows=kept.grows, borrows=borrows)


def _put(index: _ByNamespace, namespace: str, key: str, holding: Holding | None) -> None:
    if holding:
        index.setdefault(namespace, {})[key] = holding
    elif namespace in index:
        index[namespace].pop(key, None)
        if not index[namespace]:
            del index[namespace]
