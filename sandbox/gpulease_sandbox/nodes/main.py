"""The one process that simulates every node of a sandbox."""

import asyncio
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click

from gpulease.kube.api import NODES, PODS, VOLUME_CLAIMS, Api
from gpulease.kube.cache import Cache
from gpulease.kube.client import connect
from gpulease.model.names import Json
from gpulease.service import EXISTING_FILE, health_options, run, serve_health, service_options
from gpulease.settings import Settings
from gpulease_device_plugin.watch import NodeWatch
from gpulease_sandbox.nodes import volumes
from gpulease_sandbox.nodes.host import Host, Shared
from gpulease_sandbox.nodes.kubelet import Kubelet
from gpulease_sandbox.nodes.retry import until_answered


class _Seen(NamedTuple):
    version: int
    body: Json

    @classmethod
    def of(cls, body: Json) -> "_Seen":
        body["metadata"].pop("managedFields", None)
        return cls(int(body["metadata"]["resourceVersion"]), body)


class Simulation:
    """Keeps a `Host` running for each simulated Node."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._kubelets: dict[str, Kubelet] = {}
        self._pods = Cache(shared.api, PODS, _Seen.of, fields="spec.nodeName!=")
        self._nodes = Cache(shared.api, NODES, _Seen.of)
        self._claims = Cache(shared.api, VOLUME_CLAIMS, _Seen.of)
        self._claims.listen(self._claim_changed)
        self._pods.listen(self._pod_changed)
        self._nodes.listen(self._node_changed)

    def ready(self) -> bool:
        return self._nodes.synced.is_set()

    async def run(self) -> None:
        self._shared.tasks.create_task(self._shared.watch.run())
        self._shared.tasks.create_task(self._pods.run())
        self._shared.tasks.create_task(self._claims.run())
        await self._pods.synced.wait()  # an agent must not see an empty machine where pods are running
        await self._nodes.run()

    def _node_changed(self, old: _Seen | None, new: _Seen | None) -> None:
        if known := new or old:
            self._kubelet(known.body["metadata"]["name"]).node_changed(new.body if new else None)

    def _claim_changed(self, old: _Seen | None, new: _Seen | None) -> None:
        if claim := new or old:
            step = partial(volumes.provision if new else volumes.release, self._shared.api, claim.body)
            self._shared.tasks.create_task(until_answered(step))

    def _pod_changed(self, old: _Seen | None, new: _Seen | None) -> None:
        if old and not (new and _uid(new) == _uid(old)):
            self._kubelet(old.body["spec"]["nodeName"]).pod_changed(_uid(old), None)
        if new:
            self._kubelet(new.body["spec"]["nodeName"]).pod_changed(_uid(new), new.body)

    def _kubelet(self, node: str) -> Kubelet:
        if node not in self._kubelets:
            self._kubelets[node] = Kubelet(Host(node, self._shared))
        return self._kubelets[node]


def _uid(seen: _Seen) -> str:
    return str(seen.body["metadata"]["uid"])


async def _simulate(agents_api: Api, kubelet_api: Api, settings: Settings, host: str, port: int) -> None:
    async with asyncio.TaskGroup() as tasks:
        simulation = Simulation(Shared(kubelet_api, NodeWatch(agents_api, None), settings, tasks))
        async with serve_health(host, port, simulation.ready):
            await simulation.run()


@click.command()
@service_options
@health_options(9405)
@click.option("--kubelet-kubeconfig", type=EXISTING_FILE, required=True)
def command(kubeconfig: Path, settings: Settings, health_host: str, health_port: int, kubelet_kubeconfig: Path) -> None:
    """Play every Node that has the annotation sandbox.gpulease.io/cards."""

    async def main() -> None:
        async with connect(kubeconfig, settings) as agents_api, connect(kubelet_kubeconfig, settings) as kubelet_api:
            await _simulate(agents_api, kubelet_api, settings, health_host, health_port)

    run(main())


if __name__ == "__main__":
    command()
