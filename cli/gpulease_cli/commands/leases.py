"""`reserve`, `resize`, `renew` and `release`."""

import click

from gpulease_cli.invocation import Invocation
from gpulease_cli.options import cluster_options, completing, force_option, timeout_option


@click.command()
@click.argument("name")
@click.option("-m", "--memory", metavar="SIZE", help="Per GPU, such as 8Gi or 50%. Default: whole cards.")
@click.option("-g", "--gpus", metavar="COUNT", help="Distinct cards on one node. Default: 1.")
@click.option("--ttl", metavar="DURATION", help="End this long after the grant or the last renewal, such as 2h.")
@click.option("--yield-when-idle", metavar="DURATION", help="Give way to waiters after this long without GPU work.")
@click.option("--compute", metavar="PERCENT", help="Of each card. Booked, not enforced.")
@click.option("--models", metavar="LIST", help="Allowed models, such as A100,H100.")
@click.option("--uuids", metavar="LIST", help="Allowed cards.")
@click.option("--exclude-models", metavar="LIST", help="Models to avoid.")
@click.option("--exclude-uuids", metavar="LIST", help="Cards to avoid.")
@click.option("--policy", type=click.Choice(["pack", "spread"]), help="Take the fullest cards, or the emptiest.")
@click.option("--node-selector", multiple=True, metavar="KEY=VALUE", help="A label that the node needs. Repeatable.")
@click.option("--tolerate", multiple=True, metavar="KEY[=VALUE][:EFFECT]", help="A taint to tolerate. Repeatable.")
@click.option("--priority-class", metavar="NAME", help="Its place in the queue, and whom it may preempt.")
@click.option("--wait", is_flag=True, help="Return once it is granted, and fail if it never can be.")
@timeout_option
@click.option("--dry-run", is_flag=True, help="Have the API server check it, and create nothing.")
@cluster_options
def reserve(
    invocation: Invocation,
    name: str,
    node_selector: tuple[str, ...],
    tolerate: tuple[str, ...],
    priority_class: str | None,
    wait: bool,
    timeout: int,
    dry_run: bool,
    **request: str | None,
) -> None:
    """Set GPU memory aside. Pods run inside it with the annotation gpulease.io/lease: NAME.

    \b
    Examples:
      kubectl gpulease reserve notebook --memory 16Gi --ttl 8h --wait
      kubectl gpulease reserve training --gpus 4 --models H100
    """
    from gpulease_cli import reserving
    from gpulease_cli.session import run

    spec = reserving.spec_from_options(request, node_selector, tolerate, priority_class)
    run(invocation, lambda session: reserving.reserve(session, name, spec, wait=wait, timeout=timeout, dry_run=dry_run))


@click.command()
@click.argument("name", metavar="LEASE|POD", shell_complete=completing("holders"))
@click.option("-m", "--memory", metavar="SIZE", help="Per GPU, such as 36Gi, 50% of the card, or a change: +4Gi, -10%.")
@click.option("--max-memory", metavar="SIZE", help="The most that a pod may grow to as it allocates; or none.")
@click.option("--ttl", metavar="DURATION", help="End this long from now, or from the next renewal; or none.")
@click.option("--wait", is_flag=True, help="Also wait for room to grow into, or for memory to go out of use.")
@timeout_option
@cluster_options
def resize(
    invocation: Invocation,
    name: str,
    memory: str | None,
    max_memory: str | None,
    ttl: str | None,
    wait: bool,
    timeout: int,
) -> None:
    """Grow or shrink a running pod or a reservation, or change its ttl. A cap follows, with no restart.

    \b
    Examples:
      kubectl gpulease resize notebook --memory 36Gi
      kubectl gpulease resize notebook --memory +4Gi
      kubectl gpulease resize notebook --max-memory 60Gi
      kubectl gpulease resize training --ttl 3d
    """
    from gpulease_cli import reserving, resizing
    from gpulease_cli.session import run

    if memory is None and max_memory is None and ttl is None:
        raise click.UsageError("give --memory, --max-memory or --ttl")
    change = resizing.parse_change(memory or "")
    # The options are read as `reserve` reads them, which needs a size.
    spec = reserving.spec_from_options({"memory": None if change else memory, "ttl": ttl, "gpus": "1"}, (), (), None)
    terms = {key: value for key, value in spec.items() if key != "gpus"}
    terms |= {} if max_memory is None else {"maxMemory": resizing.parse_maximum(max_memory)}
    run(invocation, lambda session: resizing.resize(session, name, terms, change, wait=wait, timeout=timeout))


@click.command()
@click.argument("name", metavar="LEASE|POD", shell_complete=completing("holders"))
@cluster_options
def renew(invocation: Invocation, name: str) -> None:
    """Start the ttl of a reservation or of a pod's lease again. One that has expired cannot be renewed."""
    from gpulease_cli import renew_release
    from gpulease_cli.session import run

    run(invocation, lambda session: renew_release.renew(session, name))


@click.command()
@click.argument("name", metavar="LEASE|POD", shell_complete=completing("holders"))
@click.option("--delete-pod", is_flag=True, help="For a pod's own lease: delete the pod, since nothing else frees it.")
@force_option
@click.option("--wait", is_flag=True, help="Return once its pods have stopped.")
@timeout_option
@cluster_options
def release(invocation: Invocation, name: str, delete_pod: bool, force: bool, wait: bool, timeout: int) -> None:
    """Give a reservation back. Pods inside it are evicted, and the memory is free once they have stopped."""
    from gpulease_cli import renew_release
    from gpulease_cli.session import run

    run(
        invocation,
        lambda session: renew_release.release(
            session, name, delete_pod=delete_pod, force=force, wait=wait, timeout=timeout
        ),
    )
