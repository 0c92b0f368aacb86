"""Passes on what the operator has found wrong with the teams' terms."""

from collections.abc import AsyncIterator

from gpulease.model.conditions import find_condition
from gpulease_cli.doctor.finding import Finding, Status
from gpulease_cli.reading import load_teams
from gpulease_cli.session import Session


async def check(session: Session) -> AsyncIterator[Finding]:
    teams = await load_teams(session.api)
    for team in teams.values() if teams else ():
        if (ready := find_condition(team.status.conditions, "Ready")) and not ready.is_true:
            yield Finding("teams", Status.WARNING, f"the GPUTeam {team.name} has {ready.reason}", ready.message)
