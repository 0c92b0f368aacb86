"""`gpulease operator`."""

import asyncio
import logging
from pathlib import Path
from typing import Any

import click
import kopf
import prometheus_client

from gpulease.kube.client import connect
from gpulease.service import health_options, run, running, serve_health, service_options, stop_signal
from gpulease.settings import Settings
from gpulease_operator.controller import Operator
from gpulease_operator.handlers import kopf_settings, registry_for
from gpulease_operator.heartbeat import keep_beating
from gpulease_operator.leases.recorder import EndingRecorder
from gpulease_operator.metrics.collector import ClusterCollector


@click.command()
@service_options
@health_options(9403)
def command(kubeconfig: Path | None, settings: Settings, health_host: str, health_port: int) -> None:
    """Keep a lease for every pod, grant reservations, evict, and sweep."""
    if not logging.getLogger().isEnabledFor(logging.DEBUG):
        logging.getLogger("kopf").setLevel(logging.WARNING)  # it logs a line for every event
    config = click.get_current_context().params["config"]
    run(_serve(kubeconfig, config, settings, health_host, health_port))


async def _serve(
    kubeconfig: Path | None, config: Path | None, settings: Settings, health_host: str, health_port: int
) -> None:
    stop, watching = stop_signal(), asyncio.Event()
    async with connect(kubeconfig, settings) as api:
        operator = Operator(api, settings)
        prometheus_client.REGISTRY.register(ClusterCollector(operator.cluster, config))
        registry = registry_for(api, operator.watched_by_kopf)
        loops = asyncio.create_task(operator.run())
        loops.add_done_callback(lambda _: stop.set())

        @kopf.on.cleanup(registry=registry)
        async def stop_loops(**_: Any) -> None:
            loops.cancel()

        def ready() -> bool:
            return operator.ready and operator.cluster.current and watching.is_set()

        records = running(EndingRecorder(operator.cluster).run(), keep_beating(operator.cluster))
        async with serve_health(health_host, health_port, ready), records:
            # kopf looks for the CRDs only once, so it starts when they have been listed.
            waits = [asyncio.create_task(operator.cluster.synced()), asyncio.create_task(stop.wait())]
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            if not stop.is_set():
                await kopf.operator(
                    registry=registry,
                    settings=kopf_settings(operator.watched_by_kopf),
                    clusterwide=True,
                    standalone=True,
                    stop_flag=stop,
                    ready_flag=watching,
                )
        loops.cancel()
        await asyncio.wait([loops])
        if not loops.cancelled():
            loops.result()
