"""`cordon`, `drain`, `uncordon` and `defrag`."""

import click

from gpulease_cli.invocation import Invocation
from gpulease_cli.options import Duration, cluster_options, completing, force_option, timeout_option

_node_argument = click.argument("node", shell_complete=completing("nodes"))
_gpu_option = click.option(
    "--gpu",
    "gpus",
    multiple=True,
    metavar="INDEX|UUID",
    shell_complete=completing("cards"),
    help="Only this card. Repeat it, or separate cards with commas. Default: the whole node.",
)


@click.command()
@_node_argument
@_gpu_option
@cluster_options
def cordon(invocation: Invocation, node: str, gpus: tuple[str, ...]) -> None:
    """Stop new grants on a node or on single cards. Running pods stay."""
    from gpulease_cli import maintenance
    from gpulease_cli.session import run

    run(invocation, lambda session: maintenance.cordon(session, node, gpus))


@click.command()
@_node_argument
@_gpu_option
@click.option(
    "--deadline",
    type=Duration(),
    help="After this long, delete pods that a PodDisruptionBudget protects. Default: honour budgets for ever.",
)
@click.option("--wait/--no-wait", default=True, help="Show progress until the cards are empty, or return at once.")
@timeout_option
@click.option("--dry-run", is_flag=True, help="List the holders and what stands in their way; change nothing.")
@force_option
@cluster_options
def drain(
    invocation: Invocation,
    node: str,
    gpus: tuple[str, ...],
    deadline: int | None,
    wait: bool,
    timeout: int,
    dry_run: bool,
    force: bool,
) -> None:
    """Stop new grants on a node or on single cards, and evict their holders. Pods without a GPU stay.

    The operator does the work, so the drain goes on after Ctrl-C. `uncordon` cancels it.
    """
    from gpulease_cli import draining
    from gpulease_cli.session import run

    run(
        invocation,
        lambda session: draining.drain(
            session, node, gpus, deadline, wait=wait, timeout=timeout, dry_run=dry_run, force=force
        ),
    )


@click.command()
@_node_argument
@_gpu_option
@cluster_options
def uncordon(invocation: Invocation, node: str, gpus: tuple[str, ...]) -> None:
    """Allow grants again, and cancel what a drain or a defrag has not done yet."""
    from gpulease_cli import maintenance
    from gpulease_cli.session import run

    run(invocation, lambda session: maintenance.uncordon(session, node, gpus))


@click.command()
@click.option("--apply", is_flag=True, help="Make the moves, and show their progress.")
@timeout_option
@cluster_options
def defrag(invocation: Invocation, apply: bool, timeout: int) -> None:
    """Show which nodes could be emptied by moving pods, and which pods stand in the way of more.

    Only pods with the annotation gpulease.io/movable are moved, each once its replacement has room.
    """
    from gpulease_cli import defrag as defragging
    from gpulease_cli.session import run

    run(invocation, lambda session: defragging.defrag(session, apply=apply, timeout=timeout))
