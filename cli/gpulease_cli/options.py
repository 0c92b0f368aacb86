"""The options that kubectl users expect on every command."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from gpulease_cli.invocation import Invocation

SHARED_FLAGS = ("-A", "--all-namespaces")
SHARED_OPTIONS = ("-n", "--namespace", "--context", "--kubeconfig", "-o", "--output", "--as", "--as-group")


def completing(kind: str) -> Callable[[click.Context, click.Parameter, str], list[CompletionItem]]:
    """Completes with the names that the function `kind` in `suggestions` finds."""

    def complete(ctx: click.Context, _: click.Parameter, incomplete: str) -> list[CompletionItem]:
        from gpulease_cli.suggestions import suggest

        return [CompletionItem(name) for name in suggest(kind, ctx) if name.startswith(incomplete)]

    return complete


def cluster_options(function: Callable[..., None], formats: Sequence[str] = ("json", "yaml")) -> Callable[..., None]:
    """Passes them to the command as its first argument."""

    @click.option(
        "-n", "--namespace", metavar="NAME", shell_complete=completing("namespaces"), help="Default: the context's."
    )
    @click.option("-o", "--output", type=click.Choice(formats), hidden=not formats, help="Print data instead of text.")
    @click.option("--context", metavar="NAME", shell_complete=completing("contexts"), help="The kubeconfig's context.")
    @click.option(
        "--kubeconfig",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="Default: $KUBECONFIG, or ~/.kube/config.",
    )
    @click.option("--as", "as_user", metavar="USER", help="Act as this user, if you may.")
    @click.option("--as-group", "as_groups", metavar="GROUP", multiple=True, help="With --as; repeatable.")
    @functools.wraps(function)
    def with_invocation(**options: Any) -> None:
        function(Invocation(*(options.pop(name) for name in Invocation._fields)), **options)

    return with_invocation


class Duration(click.ParamType[int]):
    """An option such as `10m`, as seconds."""

    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        from gpulease.model.quantities import parse_duration

        try:
            return value if isinstance(value, int) else parse_duration(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


all_namespaces_option = click.option("-A", "--all-namespaces", is_flag=True, help="Look in every namespace.")
force_option = click.option("--force", is_flag=True, help="Also stop pods that no controller would make again.")
timeout_option = click.option(
    "--timeout", type=Duration(), default=0, help="Stop waiting after this long, such as 10m. Default: never."
)
