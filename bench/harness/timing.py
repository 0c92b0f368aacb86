"""Creating pods, and timing them as a watch sees them."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from bench.harness.contenders import Contender
from bench.harness.rig import Rig
from gpulease.kube.api import LEASES, PODS, Resource
from gpulease.model.names import Json
from gpulease_sandbox.follower import Follower

CLIENTS = 16

_numbers = count()


def fresh_name() -> str:
    return f"pod-{next(_numbers)}"


def percentile(values: Sequence[float], percent: float) -> float:
    """By nearest rank."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


class Sightings:
    """When each pod was first seen in some state. `sighted` gives the pod's name for an object in that state."""

    def __init__(self, rig: Rig, resource: Resource, sighted: Callable[[Json], str | None]) -> None:
        self.times: dict[str, float] = {}
        self._rig, self._sighted = rig, sighted
        self._follower = Follower(rig.api, resource, self._changed)

    def __enter__(self) -> "Sightings":
        return self

    def __exit__(self, *_: object) -> None:
        self._follower.stop()

    def last_of(self, names: Collection[str]) -> float:
        self._rig.wait(lambda: all(name in self.times for name in names), "not every pod got that far")
        return max(self.times[name] for name in names)

    def number(self, rank: int) -> float:
        """The moment of the first sighting, or the second, and so on."""
        self._rig.wait(lambda: len(self.times) >= rank, "no further pod got that far")
        return list(self.times.values())[rank - 1]

    def _changed(self, _: Json | None, new: Json | None) -> None:
        if new and (name := self._sighted(new)):
            self.times.setdefault(name, time.perf_counter())


def bindings(rig: Rig) -> Sightings:
    return Sightings(rig, PODS, lambda pod: pod["metadata"]["name"] if pod["spec"].get("nodeName") else None)


def leases_with(rig: Rig, **status: str) -> Sightings:
    def sighted(lease: Json) -> str | None:
        return lease["spec"]["podRef"]["name"] if status.items() <= lease.get("status", {}).items() else None

    return Sightings(rig, LEASES, sighted)


def create_all(rig: Rig, pods: Sequence[Json]) -> list[str]:
    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(lambda pod: rig.api.create(PODS, pod)["metadata"]["name"], pods))


def burst(contender: Contender, size: int) -> tuple[list[str], float, float]:
    """The pods' names, the moment of the first create, and that of the last bind."""
    pods = [contender.pod(fresh_name()) for _ in range(size)]
    with bindings(contender.rig) as bound:
        start = time.perf_counter()
        names = create_all(contender.rig, pods)
        return names, start, bound.last_of(names)
