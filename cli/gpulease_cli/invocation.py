"""The options that every command shares, once parsed."""

from pathlib import Path
from typing import NamedTuple


class Invocation(NamedTuple):
    """Which cluster and namespace a command is for, and in which form it prints."""

    kubeconfig: Path | None = None
    context: str | None = None
    namespace: str | None = None  # unset: the context's
    output: str | None = None  # unset: text
    as_user: str | None = None
    as_groups: tuple[str, ...] | None = None
