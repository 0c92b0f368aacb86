"""values.yaml, its schema and the services' Settings say the same."""

import json
import tomllib

import pytest
import yaml
from msgspec.structs import replace

from gpulease.settings import Settings
from tests.chart.render import CHART, Refused, render, render_text, settings_of

VALUES = (CHART / "values.yaml").read_text()
SCHEMA = json.loads((CHART / "values.schema.json").read_text())


def described(schema, values, path=()):
    """Yield the path and default of each value that the schema names."""
    if "properties" not in schema:
        yield path, values
        return
    assert schema["additionalProperties"] is False, path
    assert schema["properties"].keys() - {"global"} == values.keys(), path
    for key, value in values.items():
        yield from described(schema["properties"][key], value, (*path, key))


def load(folder, *options):
    for name, text in render(*options)["ConfigMap", "gpulease"]["data"].items():
        (folder / name).write_text(text)
    return Settings.load(folder / "settings.json")


def test_every_value_is_in_the_schema_and_has_a_comment():
    lines = VALUES.splitlines()
    for path, _ in described(SCHEMA, yaml.safe_load(VALUES)):
        node = yaml.compose(VALUES, yaml.CSafeLoader)
        for name in path:
            key, node = next(pair for pair in node.value if pair[0].value == name)
        assert lines[key.start_mark.line - 1].lstrip().startswith("#"), path


def test_the_defaults_are_those_of_the_services(tmp_path):
    assert len(settings_of(render())) == len(Settings.__struct_fields__)
    assert replace(load(tmp_path), tolerations=[]) == Settings()


@pytest.mark.parametrize(
    ("value", "field", "expected"),
    [
        ("preemption.enabled=false", "preemption", False),
        ("leases.retention=1h30m", "lease_retention", 5400),
        ("leases.evictionGrace=0", "eviction_grace", 0),
        ("queue.maxWaiters=2000000", "max_waiters", 2_000_000),
        ("overuse.policy=evict", "overuse_policy", "evict"),
        ("scheduler.attach.enabled=true", "scheduler_name", "default-scheduler"),
        ("tolerations=null", "tolerations", []),
        ("leases.maxTerminationGrace=2h", "max_termination_grace", 7200),
        ("parking.wakeDeadline=1h", "wake_deadline", 3600),
        ("devicePlugin.fatalXids={79,74}", "fatal_xids", (79, 74)),
    ],
)
def test_a_value_reaches_its_setting(tmp_path, value, field, expected):
    assert getattr(load(tmp_path, f"--set={value}"), field) == expected


def test_a_large_number_from_a_file_stays_whole(tmp_path):
    """Helm reads a file's numbers as floats."""
    (tmp_path / "values.yaml").write_text("queue: {maxWaiters: 2000000}")
    assert load(tmp_path, f"--values={tmp_path / 'values.yaml'}").max_waiters == 2_000_000


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("preemption.enable=false", "enable"),
        ("replicas=3", "replicas"),
        ("overuse.policy=kill", "policy"),
        ("leases.retention=soon", "retention"),
        ("leases.retention=-5", "retention"),
        ("leases.retention=null", "retention"),
        ("leases.sweepInterval=0s", "sweepInterval"),
        ("devicePlugin.slots=0", "slots"),
        ("leases.maxTerminationGrace=0", "maxTerminationGrace"),
        ("devicePlugin.ignoredXids=13", "ignoredXids"),
        ("devicePlugin.marginMiB=1Gi", "marginMiB"),
        ("devicePlugin.kubeletDir=var/lib/kubelet", "kubeletDir"),
        ("scheduler.name=GPU Scheduler", "name"),
        ("webhook.port=70000", "port"),
        ("image.repository=", "repository"),
        ("image.repository=registry.example/gpulease:0.1.0", "repository"),
    ],
)
def test_a_wrong_value_is_refused_by_name(value, named):
    with pytest.raises(Refused, match=f"(?s)schema.*{named}"):
        render_text(f"--set={value}")


def test_a_cluster_without_admission_policies_is_refused():
    with pytest.raises(Refused, match="kubeVersion"):
        render_text("--kube-version=1.29.9")


def test_the_chart_has_the_version_of_the_project():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    project = tomllib.loads((CHART.parents[1] / "pyproject.toml").read_text())["project"]
    assert chart["version"] == chart["appVersion"] == project["version"]
