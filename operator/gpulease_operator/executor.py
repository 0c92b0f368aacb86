"""Applies a `Decision`: the one way in which a reconcile of a lease writes anything."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from gpulease.model.lease import Lease
from gpulease.model.lease_fields import LeaseStatus
from gpulease_operator.decision import Action, Decision

A = TypeVar("A", bound=Action)
# An applier returns the obstacle, if it meets one.
Applier = Callable[[Lease, A], Awaitable[str | None]]


class Applied(NamedTuple):
    """What came of a decision."""

    lease: Lease  # as it was written
    obstacle: str  # why an eviction, or parking, was refused


class Executor:
    """An `ApiError` stops it where it is. The work queue then has the holder read and decided on again."""

    def __init__(self, write_status: Callable[[Lease, LeaseStatus], Awaitable[Lease]]) -> None:
        self._write_status = write_status
        self._appliers: dict[type[Action], Applier[Any]] = {}

    def on(self, kind: type[A], applier: Applier[A]) -> None:
        self._appliers[kind] = applier

    async def apply(self, lease: Lease, decision: Decision) -> Applied:
        if decision.status is not None:
            lease = await self._write_status(lease, decision.status)
        if not decision.together:
            return Applied(lease, max([await self._perform(lease, action) for action in decision.actions], default=""))
        performing = (self._perform(lease, action) for action in decision.actions)
        for outcome in await asyncio.gather(*performing, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        return Applied(lease, "")

    async def _perform(self, lease: Lease, action: Action) -> str:
        return await self._appliers[type(action)](lease, action) or ""
