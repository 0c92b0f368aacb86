"""Each alert fires on its fault and on nothing else, as Prometheus' own rule tester judges it."""

import json
import shutil
import subprocess

import pytest
import yaml

from tests.chart.render import CHART

pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="needs Debian's package prometheus")

RULES = CHART / "files/alerts.yaml"
CARD = '{node="n",uuid="GPU-0"}'
BUCKET = 'gpulease_verb_duration_seconds_bucket{{verb="filter",le="{}"}}'.format
UP = 'up{{job="gpulease",component="{}",node="n"}}'.format

# Each series' first value, and its step per minute.
HEALTHY = {
    **{UP(component): "1+0" for component in ("webhook", "scheduler", "operator", "device-plugin")},
    f"gpulease_gpu_capacity_bytes{CARD}": "100+0",
    f"gpulease_gpu_booked_bytes{CARD}": "100+0",
    f"gpulease_gpu_unaccounted_bytes{CARD}": "5+0",
    f"gpulease_gpu_healthy{CARD}": "1+0",
    'gpulease_gpu_capacity_bytes{node="n",uuid="GPU-mig"}': "0+0",
    'gpulease_gpu_unaccounted_bytes{node="n",uuid="GPU-mig"}': "5+0",
    'gpulease_gpu_healthy{node="n",uuid="GPU-mig"}': "0+0",
    'gpulease_ledger_closed{node="n"}': "0+0",
    'gpulease_grants_total{kind="Pod"}': "0+10",
    "gpulease_bind_failures_total": "0+1",
    'gpulease_set_aside_objects{resource="gpuledgers"}': "0+0",
    BUCKET("0.25"): "0+100",
    BUCKET("1.0"): "0+100",
    BUCKET("+Inf"): "0+100",
    "gpulease_webhook_certificate_expiry_timestamp_seconds": f"{100 * 86400}+0",
    'gpulease_over_budget_leases{namespace="team"}': "0+0",
    'gpulease_longest_wait_seconds{namespace="team"}': "0+60",
}
FAULTS = [
    ("GPULeaseServiceDown", UP("webhook"), "0+0"),
    ("GPULeaseServiceDown", UP("scheduler"), "0+0"),
    ("GPULeaseServiceDown", UP("operator"), "0+0"),
    ("GPULeasePluginDown", UP("device-plugin"), "0+0"),
    ("GPULeaseBindsFailing", "gpulease_bind_failures_total", "0+20"),
    ("GPULeaseFilterSlow", BUCKET("0.25"), "0+90"),
    ("GPULeaseObjectSetAside", 'gpulease_set_aside_objects{resource="gpuledgers"}', "1+0"),
    ("GPULeaseCertificateExpiring", "gpulease_webhook_certificate_expiry_timestamp_seconds", "86400+0"),
    ("GPULeaseCardOverbooked", f"gpulease_gpu_booked_bytes{CARD}", "101+0"),
    ("GPULeaseCardUnhealthy", f"gpulease_gpu_healthy{CARD}", "0+0"),
    ("GPULeaseNodeClosed", 'gpulease_ledger_closed{node="n"}', "1+0"),
    ("GPULeaseSelfTestFailed", 'gpulease_self_test_failed{node="n",model="A100"}', "1+0"),
    ("GPULeaseUnaccountedMemory", f"gpulease_gpu_unaccounted_bytes{CARD}", "11+0"),
    ("GPULeaseOverBudget", 'gpulease_over_budget_leases{namespace="team"}', "1+0"),
    ("GPULeaseLongWait", 'gpulease_longest_wait_seconds{namespace="team"}', "3000+60"),
    ("GPULeaseCannotWake", 'gpulease_longest_stall_seconds{namespace="team",purpose="wake"}', "600+60"),
    ("GPULeaseCannotGrow", 'gpulease_longest_stall_seconds{namespace="team",purpose="grow"}', "3000+60"),
]


def assert_firing(folder, series, alerts):
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "40m",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alerts],
    }
    inputs = [{"series": name, "values": f"{values}x40"} for name, values in series.items()]
    tests = [{"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}]
    (folder / "test.json").write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}))
    result = subprocess.run(["promtool", "test", "rules", folder / "test.json"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_healthy_cluster_raises_no_alert(tmp_path):
    assert_firing(tmp_path, HEALTHY, [])


@pytest.mark.parametrize(("alert", "name", "values"), FAULTS)
def test_a_fault_raises_its_alert_alone(tmp_path, alert, name, values):
    assert_firing(tmp_path, HEALTHY | {name: values}, [alert])


def test_every_alert_has_a_fault_here_and_a_line_in_the_manual():
    alerts = [rule["alert"] for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]]
    manual = (CHART.parents[1] / "docs/monitoring.md").read_text()

    assert alerts == [alert for alert, _, _ in FAULTS]
    assert [alert for alert in alerts if f"`{alert}`" not in manual] == []
