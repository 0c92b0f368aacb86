"""What every service's process has: options, logging, signals, and the port for probes and metrics."""

import asyncio
import functools
import gc
import logging
import signal
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import click
import prometheus_client
import uvloop
from aiohttp import web

from gpulease.kube.errors import NoCredentials
from gpulease.settings import InvalidSettings, Settings

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def service_options(function: Callable[..., None]) -> Callable[..., None]:
    """Adds the options of every service, and passes `kubeconfig` and `settings` to the command."""

    @click.option("--kubeconfig", type=EXISTING_FILE, help="Default: $KUBECONFIG, or the pod's service account.")
    @click.option("--config", type=EXISTING_FILE, help="The settings file that the chart renders.")
    @click.option("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info")
    @functools.wraps(function)
    def with_settings(config: Path | None, log_level: str, **options: Any) -> None:
        logging.basicConfig(level=log_level.upper(), format="%(asctime)s %(levelname)s %(name)s: %(message)s")
        try:
            function(settings=Settings.load(config), **options)
        except (InvalidSettings, NoCredentials) as error:
            raise click.ClickException(str(error)) from error

    return with_settings


def health_options(port: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds `health_host` and `health_port`."""
    host_option = click.option("--health-host", default="127.0.0.1", show_default=True)
    port_option = click.option("--health-port", default=port, show_default=True, help="/healthz, /readyz, /metrics.")
    return lambda function: host_option(port_option(function))


def run(main: Coroutine[Any, Any, None]) -> None:
    # The caches hold many long-lived objects and few cycles; default thresholds spend the time rescanning them.
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)
    uvloop.run(main)


def stop_signal() -> asyncio.Event:
    """An event that SIGTERM or SIGINT sets."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


@asynccontextmanager
async def running(*loops: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Keeps endless loops going beside a block. If one of them fails, so does the block."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(loop) for loop in loops]
            yield
            for task in tasks:
                task.cancel()
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


@asynccontextmanager
async def serve_health(host: str, port: int, ready: Callable[[], bool]) -> AsyncIterator[None]:
    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def readyz(_: web.Request) -> web.Response:
        return web.Response(text="ok") if ready() else web.Response(status=503, text="not ready")

    async def metrics(_: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=prometheus_client.generate_latest(), headers=headers)

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise click.ClickException(f"cannot listen on {host}:{port} ({error}); set --health-port") from error
        yield
    finally:
        await runner.cleanup()
