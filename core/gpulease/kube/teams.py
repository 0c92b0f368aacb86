"""The watches that tell who is in which team."""

import asyncio
import contextlib

from gpulease.kube.api import NAMESPACES, TEAMS, Api
from gpulease.kube.cache import Cache
from gpulease.kube.errors import ApiError
from gpulease.model.store import Store
from gpulease.model.team import Namespace, Team
from gpulease.planner.standings import following


class TeamWatch:
    """Knows who is in which team, for a service that watches no ledgers."""

    def __init__(self, api: Api) -> None:
        self.teams = Cache(api, TEAMS, Team.from_json, stand_in=Team.stand_in)
        self.namespaces = Cache(api, NAMESPACES, Namespace.from_json)
        self.standings = following(self.teams, self.namespaces, Store())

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
