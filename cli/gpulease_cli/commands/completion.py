"""Tab completion: for `gpulease` through the shell, and for `kubectl gpulease` through kubectl."""

import sys

import click
from click.shell_completion import BashComplete, FishComplete, ShellComplete, ZshComplete

from gpulease_cli.main import COMPLETE_VARIABLE, cli
from gpulease_cli.words import one_line

_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}
# kubectl's directives: let the shell offer file names, or do not.
_FILES, _NO_FILES = ":0", ":4"


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
def completion(shell: str) -> None:
    """Print the script that completes `gpulease`. `kubectl gpulease` needs only kubectl's own completion.

    \b
    bash, zsh:  source <(gpulease completion bash)
    fish:       gpulease completion fish | source
    """
    click.echo(_SHELLS[shell](cli, {}, "gpulease", COMPLETE_VARIABLE).source())


def complete_for_kubectl() -> None:
    """`kubectl_complete-gpulease`, which kubectl calls with the words so far. The last one is unfinished."""
    *words, incomplete = sys.argv[1:] or [""]
    items = ShellComplete(cli, {}, "gpulease", COMPLETE_VARIABLE).get_completions(words, incomplete)
    for item in items:
        if item.type == "plain":
            print(f"{item.value}\t{one_line(item.help)}" if item.help else item.value)
    print(_NO_FILES if all(item.type == "plain" for item in items) else _FILES)
