"""The `gpulease` command. A subcommand is imported only when it runs, which keeps `--help` quick."""

import importlib
import os
import sys
from typing import NamedTuple

import click
from click.shell_completion import CompletionItem

from gpulease_cli.options import SHARED_FLAGS, SHARED_OPTIONS
from gpulease_cli.words import one_line, program


class Subcommand(NamedTuple):
    """Where a command lives, and its line in `--help`."""

    target: str  # "module:attribute" of a click command
    summary: str


def _own(target: str, summary: str) -> Subcommand:
    return Subcommand(f"gpulease_cli.commands.{target}", summary)


SECTIONS = {
    "See what is going on": {
        "top": _own("inspection:top", "Show every card with its holders, and the queue."),
        "why": _own("inspection:why", "Explain why a pod or a lease waits or ended."),
        "report": _own("inspection:report", "Show who wastes what, or card-hours and costs."),
        "ui": _own("inspection:ui", "Open a live page in your browser."),
        "doctor": _own("inspection:doctor", "Check the install, and audit the books."),
    },
    "Hold GPU memory": {
        "reserve": _own("leases:reserve", "Set memory aside for pods to come."),
        "park": _own("parking:park", "Move a pod's GPU memory to host RAM, and free its room."),
        "wake": _own("parking:wake", "Give a parked pod its room back."),
        "resize": _own("leases:resize", "Change the memory or the ttl of a running pod or a reservation."),
        "renew": _own("leases:renew", "Start a lease's ttl again."),
        "release": _own("leases:release", "Give a reservation back."),
    },
    "Maintain nodes": {
        "cordon": _own("nodes:cordon", "Stop new grants on a node or on single cards."),
        "drain": _own("nodes:drain", "Stop new grants, and evict the holders."),
        "uncordon": _own("nodes:uncordon", "End a cordon or a drain."),
        "defrag": _own("nodes:defrag", "Empty nodes by moving pods that offer it."),
    },
    "Try it and set it up": {
        "demo": Subcommand("gpulease_sandbox.demo:command", "Take a tour, on a throwaway local cluster."),
        "sandbox": Subcommand("gpulease_sandbox.main:command", "Run a local cluster with simulated GPU nodes."),
        "completion": _own("completion:completion", "Print the completion script for a shell."),
    },
    "Services, which the chart runs": {
        "extender": Subcommand("gpulease_extender.main:command", "Run the scheduler extender."),
        "webhook": Subcommand("gpulease_webhook.main:command", "Run the admission webhook."),
        "operator": Subcommand("gpulease_operator.main:command", "Run the operator."),
        "device-plugin": Subcommand("gpulease_device_plugin.main:command", "Run the device plugin of one node."),
    },
}
SUBCOMMANDS = {name: subcommand for section in SECTIONS.values() for name, subcommand in section.items()}
COMPLETE_VARIABLE = "_GPULEASE_COMPLETE"

_SANDBOX_EXTRA = ("psutil", "rattler")


class LazyGroup(click.Group):
    """Imports a command only when it runs, and takes kubectl's options before the command's name too."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUBCOMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in SUBCOMMANDS:
            return None
        module, attribute = SUBCOMMANDS[cmd_name].target.split(":")
        try:
            command: click.Command = getattr(importlib.import_module(module), attribute)
        except ModuleNotFoundError as error:
            if error.name in _SANDBOX_EXTRA:
                raise click.ClickException(
                    f"`gpulease {cmd_name}` needs the sandbox extra: install gpulease as 'gpulease[sandbox]'"
                ) from error
            raise
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """As in kubectl, `-n team top` means `top -n team`."""
        start = 0
        while start < len(args) and (args[start] in SHARED_FLAGS or args[start].startswith(SHARED_OPTIONS)):
            start += 2 if args[start] in SHARED_OPTIONS else 1
        if start < len(args):
            args = [args[start], *args[:start], *args[start + 1 :]]
        return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in SUBCOMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            import difflib

            close = difflib.get_close_matches(args[0], SUBCOMMANDS, n=1)
            ctx.fail(f"No such command {args[0]!a}." + (f" Did you mean {close[0]}?" if close else ""))
        return super().resolve_command(ctx, args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        names = [name for name in SUBCOMMANDS if name.startswith(incomplete)]
        commands = [CompletionItem(name, help=SUBCOMMANDS[name].summary) for name in names]
        return commands + click.Command.shell_complete(self, ctx, incomplete)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, SUBCOMMANDS))
        for title, section in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), subcommand.summary) for name, subcommand in section.items()])


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="gpulease")
def cli() -> None:
    """Share Kubernetes GPUs by memory, and never book a card twice."""


def main() -> None:
    try:
        cli(prog_name=program(), complete_var=COMPLETE_VARIABLE)
    except Exception as error:
        if os.environ.get("GPULEASE_DEBUG"):
            raise
        sys.exit(f"Error: {one_line(str(error)) or type(error).__name__} (set GPULEASE_DEBUG=1 for the traceback)")
