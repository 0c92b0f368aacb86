"""`top`, `why` and `doctor`."""

import click

from gpulease_cli.invocation import Invocation
from gpulease_cli.options import Duration, all_namespaces_option, cluster_options, completing


@click.command()
@click.argument("nodes", nargs=-1, metavar="[NODE]...", shell_complete=completing("nodes"))
@click.option("-w", "--watch", is_flag=True, help="Keep the picture current until Ctrl-C.")
@all_namespaces_option
@cluster_options
def top(invocation: Invocation, nodes: tuple[str, ...], watch: bool, all_namespaces: bool) -> None:
    """Show every card as a bar of booked and used memory, with its holders, the quotas and the queue.

    It shows all namespaces if you may read them, and otherwise your own. With -n, it names the holders of that
    namespace only.
    """
    from gpulease_cli.session import run
    from gpulease_cli.top.show import show

    run(invocation, lambda session: show(session, nodes, watch=watch, everywhere=all_namespaces))


@click.command()
@click.argument("name", required=False, metavar="[POD|LEASE|KIND/NAME]", shell_complete=completing("holders"))
@all_namespaces_option
@cluster_options
def why(invocation: Invocation, name: str | None, all_namespaces: bool) -> None:
    """Explain why a pod or a lease waits or ended, in figures, and what would fix it.

    Without a name, it explains everything that waits in the namespace. Write pod/NAME or lease/NAME where both exist.
    It also takes a workload, such as deploy/chat or job/train.
    """
    from gpulease_cli.session import run
    from gpulease_cli.why.show import show

    run(invocation, lambda session: show(session, name, everywhere=all_namespaces))


@click.command()
@click.option("--read-only", is_flag=True, help="Create no test pod, and so leave the scheduler and operator untested.")
@click.option("--run", "for_real", is_flag=True, help="Also start a pod on a card, and check its card and its cap.")
@click.option("--node", default="", shell_complete=completing("nodes"), help="With --run: the node. Default: any.")
@click.option("--image", default="", help="With --run: gpulease's image. Default: the device plugin's.")
@click.option(
    "--timeout", type=Duration(), default="15s", show_default=True, help="How long each part may take to react."
)
@cluster_options
def doctor(invocation: Invocation, read_only: bool, for_real: bool, node: str, image: str, timeout: int) -> None:
    """Check the install from end to end, and audit ledgers and quotas against the pods.

    It sends one test pod through the webhook, the scheduler and the operator. That pod asks for a card that does not
    exist, so it never runs. Checks that need rights you lack are skipped. The exit status is 1 on a fault.
    """
    from gpulease_cli.doctor.show import show
    from gpulease_cli.doctor.trial import Trial
    from gpulease_cli.session import run

    if for_real and read_only:
        raise click.UsageError("--run creates a pod, and --read-only forbids that; give one of them")
    if (node or image) and not for_real:
        raise click.UsageError("--node and --image say how to run a pod; add --run")
    trial = Trial(node, image) if for_real else None
    run(invocation, lambda session: show(session, read_only=read_only, patience=timeout, trial=trial))
