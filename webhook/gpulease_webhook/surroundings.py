"""What admission knows beside the object itself: its namespace's terms, and the cluster's runtimes and models."""

import asyncio
import contextlib
import math
import re
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import NamedTuple

from kubernetes.utils.quantity import parse_quantity
from msgspec import Struct

from gpulease.kube.api import LEDGERS, Api, Resource, pages
from gpulease.kube.cache import Cache
from gpulease.kube.errors import ApiError
from gpulease.kube.teams import TeamWatch
from gpulease.model.names import TRANSLATE_LABEL, Json
from gpulease.model.store import Index
from gpulease.model.team import Team
from gpulease.model.times import Clock
from gpulease_webhook.dialects import is_foreign
from gpulease_webhook.references import References

_LIMIT_RANGES = Resource("", "v1", "limitranges", True)
RUNTIME_CLASSES = Resource("node.k8s.io", "v1", "runtimeclasses", False)
# gVisor's handler is runsc, or gvisor on GKE. Kata's are kata, kata-qemu, kata-qemu-nvidia-gpu and the like.
_SANDBOX_HANDLER = re.compile(r"runsc|gvisor|kata")
# Ledgers change with every grant, so they are listed when a warning needs them, and not watched.
_MODELS_PATIENCE, _REST_FACTOR = 1.5, 50


class Maximum(NamedTuple):
    """A LimitRange's bound on another tool's resource. It is infinite where the range has only a default."""

    limit_range: str
    per_pod: bool
    resource: str
    most: Decimal


class Surroundings(Struct, frozen=True):
    """What admission knows of the cluster while it reviews one object."""

    team: Team | None = None
    translates: bool = False
    maxima: Sequence[Maximum] = ()
    models: Collection[str] = ()  # empty if they are not known
    sandboxed_classes: Collection[str] = ()  # the names of the RuntimeClasses of gVisor and Kata
    references: References = References()


class _RuntimeClass(NamedTuple):
    name: str
    version: int
    is_sandboxed: bool

    @classmethod
    def from_json(cls, body: Json) -> "_RuntimeClass":
        metadata = body["metadata"]
        return cls(metadata["name"], int(metadata["resourceVersion"]), bool(_SANDBOX_HANDLER.search(body["handler"])))


class _LimitRange(NamedTuple):
    """The part of one that concerns GPUs."""

    namespace: str
    name: str
    version: int
    maxima: list[Maximum]

    @classmethod
    def from_json(cls, body: Json) -> "_LimitRange":
        metadata = body["metadata"]
        maxima = [
            Maximum(
                metadata["name"], limit["type"] == "Pod", resource, parse_quantity(most) if most else Decimal("inf")
            )
            for limit in body["spec"].get("limits") or ()
            for resource, most in (dict.fromkeys(limit.get("default") or ()) | (limit.get("max") or {})).items()
            if is_foreign(resource)
        ]
        return cls(metadata["namespace"], metadata["name"], int(metadata["resourceVersion"]), maxima)


class SurroundingsWatch:
    """Keeps them current."""

    def __init__(self, api: Api, clock: Clock) -> None:
        self._api, self._clock, self._teams = api, clock, TeamWatch(api)
        self._limit_ranges = Cache(api, _LIMIT_RANGES, _LimitRange.from_json)
        self._ranges_in = Index(
            self._limit_ranges, lambda limit_range: limit_range.namespace, lambda limit_range: limit_range.name
        )
        self._runtime_classes = Cache(api, RUNTIME_CLASSES, _RuntimeClass.from_json)
        self._models, self._list_at = frozenset[str](), -math.inf
        self._listing: asyncio.Task[None] | None = None

    @property
    def ready(self) -> bool:
        return self._teams.ready and self._limit_ranges.synced.is_set() and self._runtime_classes.synced.is_set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._teams.run())
            group.create_task(self._limit_ranges.run())
            group.create_task(self._runtime_classes.run())

    async def around(self, namespace: str, runtime_class: str, thorough: bool) -> Surroundings:
        """`thorough` is for advice to a person, who may have labelled the namespace a moment ago."""
        if runtime_class and self._runtime_classes.get(runtime_class) is None:
            with contextlib.suppress(ApiError):  # it may have been applied together with the pod
                await self._runtime_classes.read(runtime_class)
        if thorough:
            with contextlib.suppress(ApiError):
                await self._teams.namespaces.read(namespace)
        team, known = await self._teams.team_of(namespace), self._teams.namespaces.get(namespace)
        translates = known is not None and known.labels.get(TRANSLATE_LABEL) == "true"
        maxima = [maximum for limit_range in self._ranges_in[namespace] for maximum in limit_range.maxima]
        sandboxed = [runtime.name for runtime in self._runtime_classes.values() if runtime.is_sandboxed]
        return Surroundings(team, translates, maxima, await self._current_models() if thorough else (), sandboxed)

    async def _current_models(self) -> frozenset[str]:
        if self._clock() >= self._list_at and (self._listing is None or self._listing.done()):
            self._listing = asyncio.create_task(self._list_models())
        if self._listing:
            await asyncio.wait([self._listing], timeout=_MODELS_PATIENCE)
        return self._models

    async def _list_models(self) -> None:
        started, found = self._clock(), set[str]()
        with contextlib.suppress(ApiError):
            async for page in pages(self._api, LEDGERS):
                found |= {card["model"] for body in page.items for card in body.get("status", {}).get("gpus", ())}
            self._models = frozenset(found)
        self._list_at = self._clock() + _REST_FACTOR * (self._clock() - started)
