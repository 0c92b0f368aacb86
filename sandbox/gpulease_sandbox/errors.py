"""The one error that the sandbox shows to its user."""

import click


class SandboxError(click.ClickException):
    """Says what went wrong and what to do about it. The command line prints it without a traceback."""
