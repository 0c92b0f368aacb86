"""`gpulease webhook`."""

import time
from pathlib import Path

import click

from gpulease.kube.client import connect
from gpulease.service import health_options, run, running, serve_health, service_options, stop_signal
from gpulease.settings import Settings
from gpulease_webhook import metrics
from gpulease_webhook.app import make_app
from gpulease_webhook.certificates import canonical_name
from gpulease_webhook.server import serve
from gpulease_webhook.surroundings import SurroundingsWatch
from gpulease_webhook.trust import Installation, TrustKeeper


@click.command("webhook")
@service_options
@health_options(9402)
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", default=8443, show_default=True, help="HTTPS, for the API server.")
@click.option("--namespace", default="gpulease-system", show_default=True, help="Where the Secret is kept.")
@click.option("--secret", default="gpulease-webhook-tls", show_default=True, help="Holds the certificates.")
@click.option("--configuration", default="gpulease", show_default=True, help="The MutatingWebhookConfiguration.")
@click.option(
    "--dns-name",
    "dns_names",
    multiple=True,
    type=canonical_name,
    metavar="NAME",
    help="A name or address that the API server calls; repeatable. Default: gpulease-webhook.NAMESPACE.svc.",
)
def command(
    kubeconfig: Path | None,
    settings: Settings,
    health_host: str,
    health_port: int,
    host: str,
    port: int,
    namespace: str,
    secret: str,
    configuration: str,
    dns_names: tuple[str, ...],
) -> None:
    """Admit pods, reservations and renewals."""
    names = frozenset(dns_names or [f"gpulease-webhook.{namespace}.svc"])

    async def main() -> None:
        stop = stop_signal()
        async with connect(kubeconfig, settings) as api:
            keeper = TrustKeeper(api, Installation(namespace, secret, configuration, names))
            metrics.CERTIFICATE_EXPIRY.set_function(
                lambda: keeper.serving.expires.timestamp() if keeper.serving else float("nan")
            )
            watch = SurroundingsWatch(api, time.time)
            health = serve_health(health_host, health_port, lambda: keeper.trusted and watch.ready)
            async with health, running(keeper.run(), watch.run()):
                await serve(make_app(settings, watch.around, api), host, port, stop, keeper.ssl_context)

    run(main())
