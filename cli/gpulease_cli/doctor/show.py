"""Runs the checks, and prints each finding as it comes."""

import functools
from collections.abc import AsyncIterator, Callable

import click

from gpulease.kube.errors import ApiError, Forbidden
from gpulease_cli.doctor import audit, install, limits, neighbours, nodes, probe, teams
from gpulease_cli.doctor.finding import Finding, Status
from gpulease_cli.doctor.trial import Trial
from gpulease_cli.doctor.trial import check as check_trial
from gpulease_cli.session import Session, explained
from gpulease_cli.words import counted

_STYLES = {Status.OK: "green", Status.SKIPPED: "dim", Status.WARNING: "yellow", Status.FAULT: "bold red"}
_MOST_LINES = 10


async def show(session: Session, *, read_only: bool, patience: float, trial: Trial | None) -> None:
    findings: list[Finding] = []

    async def run(name: str, check: Callable[[Session], AsyncIterator[Finding]]) -> None:
        found: list[Finding] = []
        async for finding in _guarded(name, check(session)):
            found.append(finding)
            if len(found) <= _MOST_LINES:
                _print(session, finding)
        if len(found) > _MOST_LINES:
            _print(session, Finding(name, Status.SKIPPED, f"{len(found) - _MOST_LINES} more; -o yaml lists all"))
        findings.extend(found)

    await run("resources", install.resources)
    if not _count(findings, Status.FAULT):
        await run("policies", install.policies)
        await run("workloads", install.workloads)
        await run("runtime", install.runtime_class)
        await run("webhook", functools.partial(probe.follow_a_pod, read_only=read_only, patience=patience))
        await run("nodes", nodes.check)
        await run("teams", teams.check)
        await run("quotas", limits.check)
        await run("kueue", neighbours.check_kueue)
        await run("volcano", neighbours.check_volcano)
        if trial:
            await run("run", functools.partial(check_trial, trial=trial))
        await run("books", functools.partial(audit.check, patience=patience))
    faults, warnings, skipped = (_count(findings, status) for status in (Status.FAULT, Status.WARNING, Status.SKIPPED))
    if not session.terminal.output:
        verdict = (counted(faults, "fault"), "bold red") if faults else ("No fault found", "bold green")
        rest = (f", {counted(warnings, 'warning')}" if warnings else "", f", {skipped} skipped" if skipped else "")
        session.terminal.say()
        session.terminal.say(verdict, *rest, ".")
    session.terminal.result({"healthy": not faults, "findings": findings})
    if faults:
        raise click.exceptions.Exit(1)


async def _guarded(name: str, check: AsyncIterator[Finding]) -> AsyncIterator[Finding]:
    try:
        async for finding in check:
            yield finding
    except Forbidden:
        yield Finding(name, Status.SKIPPED, "needs rights that you do not have")
    except ApiError as error:
        yield Finding(name, Status.FAULT, explained(error))


def _count(findings: list[Finding], status: Status) -> int:
    return sum(finding.status is status for finding in findings)


def _print(session: Session, finding: Finding) -> None:
    if session.terminal.output:
        return
    session.terminal.say((f"{finding.status:<9}", _STYLES[finding.status]), f"{finding.check:<11}", finding.message)
    if finding.fix:
        session.terminal.say(" " * 20, (f"fix: {finding.fix}", "cyan"))
