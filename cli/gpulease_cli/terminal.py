"""All output passes through here, as text that is never read as markup or as control characters."""

import io
import json
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import yaml
from msgspec import Struct
from rich.console import Console
from rich.text import Text

from gpulease_cli.words import printable

Part = str | tuple[str, str] | Text  # plain, (text, style), or the result of `line`

# A longer cell pushes only its own row out of line.
_WIDEST_COLUMN = 56


def line(*parts: Part) -> Text:
    text = Text()
    for part in parts:
        if isinstance(part, Text):
            text.append_text(part)
        elif isinstance(part, str):
            text.append(printable(part))
        else:
            text.append(printable(part[0]), part[1])
    return text


def heading(*titles: str) -> list[Part]:
    return [(title, "bold dim") for title in titles]


def table(rows: Sequence[Sequence[Part]], right: Collection[int] = ()) -> list[Text]:
    """Aligned columns. A row's last cell may run on, so a row of one cell is a heading."""
    cells = [[line(cell) for cell in row] for row in rows]
    widths: dict[int, int] = {}
    for row in cells:
        for column, cell in enumerate(row):
            if column < len(row) - 1 or column in right:
                widths[column] = max(widths.get(column, 0), min(cell.cell_len, _WIDEST_COLUMN))
    for row in cells:
        for column, cell in enumerate(row):
            (cell.pad_left if column in right else cell.pad_right)(max(0, widths.get(column, 0) - cell.cell_len))
    lines = [Text("  ").join(row) for row in cells]
    for wrapped in lines:
        wrapped.rstrip()
    return lines


class Terminal:
    """Keeps results on stdout apart from progress and warnings, so that `-o json` can be piped."""

    def __init__(self, output: str | None) -> None:
        self.output = output
        self.console = _console(stderr=False)
        self._aside = _console(stderr=True)

    def say(self, *parts: Part) -> None:
        """Progress. It goes to stderr when stdout carries data."""
        (self._aside if self.output else self.console).print(line(*parts))

    def warn(self, text: str) -> None:
        self._aside.print(line(("Warning: ", "yellow"), text))

    def result(self, data: Any, lines: Iterable[Text] = ()) -> None:
        if self.output == "json":
            print(json.dumps(plain(data), indent=2), flush=True)
        elif self.output == "yaml":
            print(yaml.safe_dump(plain(data), sort_keys=False), end="", flush=True)
        elif not self.console.is_terminal:
            print("".join(f"{line.plain}\n" for line in lines), end="", flush=True)  # far quicker on a large cluster
        elif shown := list(lines):
            self.console.print(Text("\n").join(shown))


def _console(*, stderr: bool) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def plain(value: Any) -> Any:
    """Structs as JSON, with Kubernetes' camelCase keys and without unset fields."""
    if isinstance(value, Struct):
        fields = ((camel_case(name), getattr(value, name)) for name in value.__struct_fields__ if name != "unknown")
        return {key: plain(item) for key, item in fields if item is not None}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if key != "managedFields"}  # as kubectl does
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, str) else value


def camel_case(name: str) -> str:
    return re.sub(r"_(.)", lambda match: match[1].upper(), name.replace("_mib", "MiB"))
