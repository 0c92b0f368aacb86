"""`gpulease sandbox up` and `down`."""

import shlex
from pathlib import Path

import click

from gpulease_sandbox import startup
from gpulease_sandbox.plan import DEFAULT_NODES, SERVICES, NodeGroup, Plan
from gpulease_sandbox.programs import DEFAULT_KUBERNETES, cache_dir, minor_version
from gpulease_sandbox.sandbox import Sandbox

kubernetes_option = click.option(
    "--kubernetes",
    type=minor_version,
    metavar="VERSION",
    default=DEFAULT_KUBERNETES,
    show_default=True,
    help="The control plane's version: any from 1.30 on that conda-forge has.",
)
_dir_option = click.option(
    "--dir",
    "root",
    type=click.Path(file_okay=False, path_type=Path),
    default=lambda: cache_dir() / "sandbox",
    help="The folder for the kubeconfig, programs and logs.  [default: ~/.cache/gpulease/sandbox]",
)
_REPLICAS = click.IntRange(1, 16)


@click.group("sandbox")
def command() -> None:
    """Run a real Kubernetes control plane and gpulease on this machine, with simulated GPU nodes."""


@command.command(context_settings={"show_default": True})
@_dir_option
@click.option(
    "--nodes",
    multiple=True,
    default=[DEFAULT_NODES],
    metavar="NAME:COUNT:GPUS:MODEL:MIB",
    help="COUNT nodes, NAME-0 onwards, each with GPUS cards of MIB grantable MiB. Repeat for more kinds.",
)
@click.option("--extenders", type=_REPLICAS, default=1, help="Extender processes.")
@click.option("--schedulers", type=_REPLICAS, default=1, help="Active kube-schedulers, each with its own extender.")
@click.option("--operators", type=_REPLICAS, default=1, help="Operator processes.")
@kubernetes_option
@click.option("--set", "values", multiple=True, metavar="KEY=VALUE", help="A chart value, as for helm. Repeatable.")
@click.option("--without", multiple=True, type=click.Choice(SERVICES), help="Leave this part for you to run.")
def up(
    root: Path,
    nodes: tuple[str, ...],
    extenders: int,
    schedulers: int,
    operators: int,
    kubernetes: str,
    values: tuple[str, ...],
    without: tuple[str, ...],
) -> None:
    """Start a sandbox, and return when it is ready."""
    groups = [NodeGroup.parse(text) for text in nodes]
    folder = startup.up(
        root, Plan(groups, extenders, schedulers, operators, kubernetes, values, without=without)
    ).folder
    click.echo("The sandbox is ready. To use it:\n")
    click.echo(f'  export KUBECONFIG={shlex.quote(str(folder.kubeconfig))} PATH={shlex.quote(str(folder.bin))}:"$PATH"')
    click.echo("  kubectl get gpuledgers\n")
    click.echo(f"To stop it: gpulease sandbox down --dir {shlex.quote(str(folder.root))}")


@command.command()
@_dir_option
def down(root: Path) -> None:
    """Stop a sandbox and delete its cluster. The logs stay."""
    sandbox = Sandbox(root)
    if sandbox.down():
        click.echo(f"Stopped. The logs are in {sandbox.folder.logs}")
    else:
        click.echo(f"No sandbox is running in {sandbox.folder.root}")
