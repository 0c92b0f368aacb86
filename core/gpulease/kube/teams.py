"""The watches that tell who is in which team, for every part that needs to know."""

import asyncio
import contextlib
from collections.abc import Callable

from gpulease.kube.api import NAMESPACES, TEAMS, Api
from gpulease.kube.cache import Cache
from gpulease.kube.errors import ApiError
from gpulease.model.ledger import Ledger
from gpulease.model.team import Namespace, Team
from gpulease.rules.standings import Standings


class TeamWatch:
    """Keeps `standings` true to the caches. Without `ledgers`, that only knows who is in which team."""

    def __init__(self, api: Api, ledgers: Cache[Ledger] | None = None) -> None:
        self.teams = Cache(api, TEAMS, Team.from_json, stand_in=Team.stand_in)
        self.namespaces = Cache(api, NAMESPACES, Namespace.from_json)
        self.standings = Standings(self.teams.items, self.namespaces.items, ledgers.items if ledgers else {})
        self.on_new_terms: list[Callable[[], None]] = [self.standings.membership_changed]
        self.teams.listen(self._team_changed)
        self.namespaces.listen(self._namespace_changed)
        if ledgers:
            ledgers.listen(self.standings.ledger_changed)

    @property
    def ready(self) -> bool:
        return self.teams.synced.is_set() and self.namespaces.synced.is_set()

    async def team_of(self, namespace: str) -> Team | None:
        """A namespace that was made a moment ago is read live. If that fails, only a team that names it has it."""
        await self.teams.synced.wait()
        if namespace and not self.standings.is_known(namespace):
            with contextlib.suppress(ApiError):
                await self.namespaces.read(namespace)
        return next(iter(self.standings.claimants(namespace)), None)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.teams.run())
            group.create_task(self.namespaces.run())

    def _team_changed(self, old: Team | None, new: Team | None) -> None:
        if old is None or new is None or (old.uid, old.generation) != (new.uid, new.generation):
            self._announce()

    def _namespace_changed(self, old: Namespace | None, new: Namespace | None) -> None:
        if self.standings.active and (old is None or new is None or old.labels != new.labels):
            self._announce()

    def _announce(self) -> None:
        for listener in self.on_new_terms:
            listener()
