"""`gpulease extender`."""

import gc
import ipaddress
import ssl
from pathlib import Path

import click

from gpulease.kube.client import connect
from gpulease.service import EXISTING_FILE, health_options, run, running, serve_health, service_options, stop_signal
from gpulease.settings import Settings
from gpulease.web import serve
from gpulease_extender.app import create_app
from gpulease_extender.extender import Extender
from gpulease_extender.tls import mutual_tls


@click.command()
@service_options
@click.option("--host", default="127.0.0.1", show_default=True, help="Beyond loopback, mutual TLS is required.")
@click.option("--port", default=8888, show_default=True)
@click.option("--tls-cert", type=EXISTING_FILE, help="The extender's certificate. It is read again when it changes.")
@click.option("--tls-key", type=EXISTING_FILE)
@click.option("--client-ca", type=EXISTING_FILE, help="Only clients with a certificate from this CA are served.")
@health_options(9401)
def command(
    kubeconfig: Path | None,
    settings: Settings,
    host: str,
    port: int,
    tls_cert: Path | None,
    tls_key: Path | None,
    client_ca: Path | None,
    health_host: str,
    health_port: int,
) -> None:
    """Answer kube-scheduler's filter, prioritize, bind and preempt calls."""
    context = None
    if tls_cert and tls_key and client_ca:
        try:
            context = mutual_tls(tls_cert, tls_key, client_ca)
        except OSError as error:
            raise click.UsageError(f"--tls-cert, --tls-key and --client-ca must be PEM files: {error}") from error
    elif tls_cert or tls_key or client_ca:
        raise click.UsageError("give --tls-cert, --tls-key and --client-ca together")
    elif not _is_loopback(host):
        raise click.UsageError(
            f"anybody who can reach {host} could bind pods; add --tls-cert, --tls-key and --client-ca, or use 127.0.0.1"
        )
    run(_serve(kubeconfig, settings, (host, port), context, (health_host, health_port)))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


async def _serve(
    kubeconfig: Path | None,
    settings: Settings,
    address: tuple[str, int],
    context: ssl.SSLContext | None,
    health_address: tuple[str, int],
) -> None:
    stop = stop_signal()
    async with connect(kubeconfig, settings) as api:
        extender = Extender(api, settings)
        health = serve_health(*health_address, lambda: extender.is_serving and not stop.is_set())
        async with health, running(extender.run(), _freeze_when_synced(extender)):
            await serve(create_app(extender), *address, stop, context)


async def _freeze_when_synced(extender: Extender) -> None:
    """A full collection over a large cluster's caches would hold up filter for a second."""
    await extender.cluster.synced()
    gc.freeze()
