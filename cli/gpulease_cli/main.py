"""The `gpulease` command. A subcommand is imported only when it runs, which keeps `--help` quick."""

import importlib
import os
import sys
from typing import NamedTuple

import click


class Subcommand(NamedTuple):
    target: str  # "module:attribute" of a click command
    summary: str


SUBCOMMANDS = {
    "demo": Subcommand("gpulease_sandbox.demo:command", "Show pods sharing a GPU, on a throwaway local cluster."),
    "sandbox": Subcommand("gpulease_sandbox.main:command", "Run a local cluster with simulated GPU nodes."),
    "extender": Subcommand("gpulease_extender.main:command", "Run the scheduler extender."),
    "webhook": Subcommand("gpulease_webhook.main:command", "Run the admission webhook."),
    "operator": Subcommand("gpulease_operator.main:command", "Run the operator."),
    "device-plugin": Subcommand("gpulease_device_plugin.main:command", "Run the device plugin of one node."),
}

_SANDBOX_EXTRA = ("psutil", "rattler")


class LazyGroup(click.Group):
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

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, subcommand.summary) for name, subcommand in SUBCOMMANDS.items()])


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gpulease")
def cli() -> None:
    """Share Kubernetes GPUs by memory, and never book a card twice."""


def main() -> None:
    try:
        cli()
    except Exception as error:
        if os.environ.get("GPULEASE_DEBUG"):
            raise
        reason = " ".join(str(error).split()) or type(error).__name__
        sys.exit(f"Error: {reason} (set GPULEASE_DEBUG=1 for the traceback)")
