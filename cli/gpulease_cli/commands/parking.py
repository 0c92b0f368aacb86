"""`park` and `wake`."""

import click

from gpulease_cli.invocation import Invocation
from gpulease_cli.options import all_namespaces_option, cluster_options, completing, timeout_option


@click.command()
@click.argument("name", metavar="POD", shell_complete=completing("holders"))
@click.option("--hold", is_flag=True, help="Keep it parked until `wake`, even if it has GPU work to do.")
@timeout_option
@cluster_options
def park(invocation: Invocation, name: str, hold: bool, timeout: int) -> None:
    """Move the GPU memory of a pod with gpulease.io/park to host RAM. Its next CUDA call wakes it.

    \b
    Examples:
      kubectl gpulease park notebook
      kubectl gpulease park training --hold
    """
    from gpulease_cli import parking
    from gpulease_cli.session import run

    run(invocation, lambda session: parking.park(session, name, hold=hold, timeout=timeout))


@click.command()
@click.argument("name", metavar="[POD]", required=False, shell_complete=completing("holders"))
@click.option("--wait", is_flag=True, help="Also wait for room on its cards.")
@click.option("--all", "every", is_flag=True, help="Wake every parked pod, and wait for them.")
@all_namespaces_option
@click.option(
    "--delete-the-rest", is_flag=True, help="With --all and --timeout: delete those that are still parked then."
)
@timeout_option
@cluster_options
def wake(
    invocation: Invocation,
    name: str | None,
    wait: bool,
    every: bool,
    all_namespaces: bool,
    delete_the_rest: bool,
    timeout: int,
) -> None:
    """Give a parked pod its room back. It queues for its own cards, and may displace others as any request may."""
    from gpulease_cli import parking
    from gpulease_cli.session import run

    if bool(name) == every:
        raise click.UsageError("name one pod, or give --all")
    if name and (all_namespaces or delete_the_rest):
        raise click.UsageError("--all-namespaces and --delete-the-rest go with --all")
    if delete_the_rest and not timeout:
        raise click.UsageError("say with --timeout how long they may take to wake")
    if name:
        run(invocation, lambda session: parking.wake(session, name, wait=wait, timeout=timeout))
    else:
        run(
            invocation,
            lambda session: parking.wake_all(
                session, everywhere=all_namespaces, delete=delete_the_rest, timeout=timeout
            ),
        )
