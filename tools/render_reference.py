"""Fill the generated parts of docs/reference.md from the CRDs, the chart's values and the services' metrics."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import Mock

import yaml
from prometheus_client.metrics import MetricWrapperBase

from gpulease import metrics as scheduling_metrics
from gpulease_device_plugin import metrics as plugin_metrics
from gpulease_operator.metrics import collector as operator_metrics
from gpulease_webhook import metrics as webhook_metrics
from tools.render_crds import KINDS, schema_of

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs/reference.md"

_CHART = ROOT / "charts/gpulease"
_GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_LONGEST_DEFAULT = 60

Row = tuple[str, ...]


def render_reference() -> str:
    parts = {"resources": _resources, "values": _values, "metrics": _metrics}
    return _GENERATED.sub(lambda match: f"{match[1]}{parts[match[2]]()}{match[3]}", REFERENCE.read_text())


def _table(headings: Row, rows: Iterable[Row]) -> str:
    lines = [headings, ("---",) * len(headings), *rows]
    return "".join(f"| {' | '.join(cell.replace('|', '&#124;') for cell in row)} |\n" for row in lines)


def _resources() -> str:
    sections = []
    for kind in KINDS:
        scope = "In a namespace" if kind.namespaced else "Cluster-wide"
        table = _table(("field", "type", "meaning"), _fields(schema_of(kind), ""))
        sections.append(f"### {kind.name}\n\n{kind.description} {scope}; short name `{kind.short_name}`.\n\n{table}")
    return "\n".join(sections)


def _fields(schema: dict[str, Any], prefix: str) -> Iterator[Row]:
    for name, field in schema.get("properties", {}).items():
        kind = ", ".join(field.get("enum", ())) or field.get("format") or field.get("type", "integer or string")
        yield f"`{prefix}{name}`", kind, field["description"]
        # These repeat Kubernetes' own types.
        if name not in ("tolerations", "conditions", "namespaceSelector"):
            yield from _fields(field.get("items", field), f"{prefix}{name}{'[]' if 'items' in field else ''}.")


def _values() -> str:
    text = (_CHART / "values.yaml").read_text()
    rows = _documented(yaml.compose(text), yaml.safe_load(text), text.splitlines(), "")
    return _table(("value", "default", "meaning"), rows)


def _documented(node: yaml.MappingNode, values: dict[str, Any], lines: list[str], prefix: str) -> Iterator[Row]:
    """A value's meaning is the comment above it. A mapping whose keys have no comments is one value."""
    for key, child in node.value:
        value, comment = values[key.value], _comment(key, lines)
        is_group = isinstance(value, dict) and any(_comment(inner, lines) for inner, _ in child.value)
        if comment:
            yield f"`{prefix}{key.value}`", "" if is_group else _default(value), comment
        if is_group:
            yield from _documented(child, value, lines, f"{prefix}{key.value}.")


def _comment(key: yaml.Node, lines: list[str]) -> str:
    start = end = key.start_mark.line
    if not lines[end].lstrip().startswith(f"{key.value}:"):
        return ""  # inside a {flow: mapping}
    while lines[start - 1].lstrip().startswith("#"):
        start -= 1
    return " ".join(line.strip(" #") for line in lines[start:end])


def _default(value: Any) -> str:
    text = value if value and isinstance(value, str) else json.dumps(value)
    return f"`{text}`" if len(text) <= _LONGEST_DEFAULT else "see values.yaml"


def _metrics() -> str:
    collected = operator_metrics.ClusterCollector(Mock(), None).describe()
    exporters = {
        "The operator, the same from every replica": [_metric(metric, metric._labelnames) for metric in collected],
        "The extender and the operator, each process its own share": _declared(scheduling_metrics),
        "The webhook": _declared(webhook_metrics),
        "The device plugin": _declared(plugin_metrics),
    }
    headings = ("metric", "type", "labels", "meaning")
    return "\n".join(f"### {title}\n\n{_table(headings, rows)}" for title, rows in exporters.items())


def _declared(module: ModuleType) -> list[Row]:
    declared = (value for value in vars(module).values() if isinstance(value, MetricWrapperBase))
    return [_metric(family, metric._labelnames) for metric in declared for family in metric.describe()]


def _metric(family: Any, labels: Iterable[str]) -> Row:
    name = family.name + ("_total" if family.type == "counter" else "")
    return f"`{name}`", family.type, ", ".join(labels), family.documentation


if __name__ == "__main__":
    REFERENCE.write_text(render_reference())
