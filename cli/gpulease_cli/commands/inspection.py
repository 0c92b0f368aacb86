"""`top`, `why`, `report`, `ui` and `doctor`."""

import functools
import re

import click

from gpulease_cli.invocation import Invocation
from gpulease_cli.options import Duration, all_namespaces_option, cluster_options, completing


@click.command()
@click.argument("nodes", nargs=-1, metavar="[NODE]...", shell_complete=completing("nodes"))
@click.option("-w", "--watch", is_flag=True, help="Keep the picture current until Ctrl-C.")
@click.option(
    "--sort-by",
    type=click.Choice(["name", "free", "booked", "used", "idle"], case_sensitive=False),
    default="name",
    help="Of nodes and of holders. Most comes first, or the longest idle.",
)
@all_namespaces_option
@cluster_options
def top(invocation: Invocation, nodes: tuple[str, ...], watch: bool, sort_by: str, all_namespaces: bool) -> None:
    """Show every card as a bar of booked and used memory, with its holders, the quotas and the queue.

    It shows all namespaces if you may read them, and otherwise your own. With -n, it names the holders of that
    namespace only.
    """
    from gpulease_cli.session import run
    from gpulease_cli.top.show import show

    run(invocation, lambda session: show(session, nodes, sort_by, watch=watch, everywhere=all_namespaces))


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


_min_age_option = click.option(
    "--min-age",
    type=Duration(),
    default="10m",
    show_default=True,
    help="Advise no size for a holder younger than this.",
)


@click.command()
@click.option("--since", type=Duration(), help="Add up this much of the past, such as 7d. It needs Prometheus.")
@click.option(
    "--by", type=click.Choice(["team", "namespace", "workload", "model"]), help="With --since. Default: namespace."
)
@click.option("--prometheus", metavar="URL", envvar="GPULEASE_PROMETHEUS", show_envvar=True, help="With --since.")
@click.option(
    "--match",
    multiple=True,
    metavar="LABEL=VALUE",
    help="Picks this cluster, where Prometheus has several. Repeatable.",
)
@_min_age_option
@all_namespaces_option
@functools.partial(cluster_options, formats=("json", "yaml", "csv"))
def report(
    invocation: Invocation,
    since: int | None,
    by: str | None,
    prometheus: str | None,
    match: tuple[str, ...],
    min_age: int,
    all_namespaces: bool,
) -> None:
    """Show who holds memory that they do not use, and how to get it back. With --since, show card-hours and costs.

    \b
    Examples:
      kubectl gpulease report
      kubectl gpulease report --since 30d --by team --prometheus http://localhost:9090 -o csv
    """
    import asyncio

    from gpulease_cli.report.prometheus import Question
    from gpulease_cli.report.show import show_usage, show_waste
    from gpulease_cli.session import run
    from gpulease_cli.terminal import Terminal

    if since is None:
        if by or match:
            raise click.UsageError("--by and --match are for a report of the past; add --since, such as --since 7d")
        run(invocation, lambda session: show_waste(session, min_age, everywhere=all_namespaces))
        return
    if not since or not prometheus:
        raise click.UsageError("give a time and a server, such as --since 7d --prometheus http://localhost:9090")
    pairs = [re.fullmatch(r"""\s*([A-Za-z_][A-Za-z0-9_]*)\s*=\s*(["']?)(.*?)\2\s*""", group) for group in match]
    if None in pairs:
        raise click.UsageError("write each --match like cluster=prod")
    labels, namespace = {pair[1]: pair[3] for pair in pairs if pair}, None if all_namespaces else invocation.namespace
    question = Question(prometheus, since, by or "namespace", labels, namespace)
    asyncio.run(show_usage(Terminal(invocation.output), question))


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), help="On 127.0.0.1. Default: 9410, or any if that is taken.")
@click.option("--no-browser", is_flag=True, help="Only print the link.")
@_min_age_option
@all_namespaces_option
@functools.partial(cluster_options, formats=())
def ui(invocation: Invocation, port: int | None, no_browser: bool, min_age: int, all_namespaces: bool) -> None:
    """Open a live page of the cards, the queue, the teams and the waste.

    It is served from this machine with your kubeconfig, changes nothing, and runs until Ctrl-C.
    """
    from gpulease_cli.session import run
    from gpulease_cli.ui.server import serve_page

    run(
        invocation, lambda session: serve_page(session, port, min_age, browse=not no_browser, everywhere=all_namespaces)
    )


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
