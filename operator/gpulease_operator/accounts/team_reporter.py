"""Keeps each GPUTeam's report current, and has the leases whose team or borrowing has changed reconciled."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from functools import partial

from gpulease.kube.errors import ApiError
from gpulease.model.card import Health
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.names import Json
from gpulease.model.reasons import Reason
from gpulease.model.shares import Holder
from gpulease.model.team import Team
from gpulease.wakeup import Wakeup
from gpulease_operator.accounts.team_report import TeamFacts, report
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.leases.reading import team_facts
from gpulease_operator.work import LONGEST_DEFERRAL

log = logging.getLogger(__name__)

# A pass looks at every grant, and a report competes with charges for the team's object.
_SHORTEST_REST, _LONGEST_REST, _REST_FACTOR = 1.0, 10.0, 20


class TeamReports:
    """Nothing is decided on a report, so it may lag. Like the leases, it waits for a burst of pods to end."""

    def __init__(
        self, cluster: OperatorCluster, reconcile_lease: Callable[[Holder], None], busy: Callable[[], bool]
    ) -> None:
        self._cluster, self._reconcile_lease, self._busy = cluster, reconcile_lease, busy
        self._due = Wakeup()
        cluster.ledgers.listen(self._due.set)
        cluster.leases.listen(self._lease_changed)
        cluster.namespaces.listen(self._due.set)
        cluster.standings.on_new_terms.append(self._due.set)

    async def run(self) -> None:
        cluster, had_teams = self._cluster, False
        while True:
            started, has_teams = cluster.clock(), cluster.standings.active
            if has_teams or had_teams:
                self._reconcile_stale_leases()
            had_teams, reports = has_teams, self._reports() if has_teams else []
            worked = cluster.clock() - started
            await asyncio.gather(*(self._write(team, said) for team, said in reports))
            await asyncio.sleep(min(max(_SHORTEST_REST, _REST_FACTOR * worked), _LONGEST_REST))
            await self._due.wait(cluster.settings.sweep_interval)
            while self._busy() and cluster.clock() < started + LONGEST_DEFERRAL:
                await asyncio.sleep(_SHORTEST_REST)

    def _lease_changed(self, old: Lease | None, new: Lease | None) -> None:
        if any(lease and lease.phase is Phase.PENDING for lease in (old, new)):
            self._due.set()

    def _reconcile_stale_leases(self) -> None:
        for _, grant in self._cluster.bookings.values():
            if (lease := self._cluster.lease(grant.holder)) and lease.committed(grant.id):
                recorded = lease.status.team, lease.status.borrowed
                if recorded != team_facts(self._cluster, grant):
                    self._reconcile_lease(grant.holder)

    async def _write(self, team: Team, said: Json) -> None:
        edit = partial(_reported, generation=team.generation, said=said)
        try:
            if edit(team) != team and team.name not in self._cluster.teams.set_aside:
                await self._cluster.change_account(team, edit)
        except ApiError as error:
            log.warning("the status of the GPUTeam %s is not current yet: %s", team.name, error)
            self._due.set()

    def _reports(self) -> list[tuple[Team, Json]]:
        cluster, standings = self._cluster, self._cluster.standings
        teams, waiting = list(cluster.teams.values()), waiting_by_team(cluster)
        every_card = (card for ledger in cluster.ledgers.values() for card in ledger.cards)
        cards = Counter(
            {card.physical: card.model for card in every_card if card.health is not Health.EXCLUDED}.values()
        )
        lost: dict[str, dict[str, str]] = {team.name: {} for team in teams}
        for namespace in {*cluster.namespaces.items, *(namespace for team in teams for namespace in team.namespaces)}:
            claimants = standings.claimants(namespace)
            for loser in claimants[1:]:
                lost[loser.name][namespace] = claimants[0].name

        def facts(team: Team) -> TeamFacts:
            absent = sorted(name for name in team.namespaces if name not in cluster.namespaces.items)
            own = standings.position(team), standings.members(team), lost[team.name], absent, waiting[team.name]
            return TeamFacts(*own, teams, cards, team.status, cluster.clock())

        return [(team, report(facts(team))) for team in teams]


def waiting_by_team(cluster: OperatorCluster) -> Counter[str]:
    namespaces = (
        lease.namespace
        for lease in cluster.leases.values()
        if lease.waiting and lease.reason != Reason.WAITING_FOR_GANG
    )
    return Counter(team.name for team in map(cluster.standings.team_of, namespaces) if team)


def _reported(team: Team, generation: int, said: Json) -> Team:
    """A team that has lost its limit is no longer charged, so it must be swept again if it gets one back."""
    if team.generation != generation:
        return team
    return team.with_status(**said) if team.has_limit else team.with_status(**said, charges={}, swept=False)
