"""The chart's alert rules and dashboard, on a real Prometheus that scrapes the real services."""

import json
import re
import shutil
import subprocess
import time
from urllib.parse import urlsplit

import httpx
import pytest

from gpulease_sandbox.part import LOOPBACK, free_port
from tests.chart.render import CHART
from tests.support.waiting import eventually, eventually_equal

pytestmark = pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Debian's package prometheus")

GIB = 2**30
RULES = CHART / "files/alerts.yaml"
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
QUERIES = {panel["title"]: [target["expr"] for target in panel["targets"]] for panel in DASHBOARD["panels"]}
COMPONENTS = {
    "extender-0": "scheduler",
    "operator": "operator",
    "operator-1": "operator",
    "webhook": "webhook",
    "nodes": "device-plugin",
}


class Prometheus:
    def __init__(self, port, scene):
        self._client = httpx.Client(base_url=f"http://{LOOPBACK}:{port}/api/v1", trust_env=False)
        self._variables = {"__rate_interval": "5m", "__range": "1h"}
        self._variables |= {"node": f"{scene.id}.*", "namespace": scene.namespace}

    def ask(self, path, **parameters):
        try:
            response = self._client.get(path, params=parameters)
        except httpx.TransportError as error:
            raise AssertionError("Prometheus does not answer") from error
        assert response.is_success, response.text
        return response.json()["data"]

    def values(self, query):
        """A subquery steps on whole minutes, so it is asked about the next one."""
        query = re.sub(r"\$(\w+)", lambda match: self._variables[match[1]], query)
        result = self.ask("query", query=query, time=time.time() + (60 if ":1m]" in query else 0))["result"]
        return sorted(float(each["value"][1]) for each in result if each["value"][1] != "NaN")

    def panel(self, title):
        return [self.values(query) for query in QUERIES[title]]

    def alerts(self):
        """Those whose condition holds. tests/chart checks that they go on to fire."""
        return {alert["labels"]["alertname"]: alert for alert in self.ask("alerts")["alerts"]}


@pytest.fixture
def prometheus(cluster, scene, tmp_path):
    """Its targets have the labels that the ServiceMonitor gives them."""
    cluster.start("operator-1")
    targets = [
        {
            "targets": [urlsplit(cluster.sandbox.part(part).ready).netloc],
            "labels": {"component": component, "namespace": "gpulease-system", "node": f"host-of-{part}"},
        }
        for part, component in COMPONENTS.items()
    ]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "gpulease", "honor_labels": True, "static_configs": targets}],
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    port = free_port()
    flags = ["--config.file=config.json", "--storage.tsdb.path=data", f"--web.listen-address={LOOPBACK}:{port}"]
    with subprocess.Popen(["prometheus", "--log.level=warn", *flags], cwd=tmp_path) as process:
        try:
            server = Prometheus(port, scene)
            eventually_equal(lambda: server.values("sum(up)"), [len(COMPONENTS)])
            yield server
        finally:
            process.kill()


def test_every_panel_has_data_and_two_operators_count_nothing_twice(scene, prometheus):
    scene.node("16Gi", "16Gi")
    scene.quota("80Gi", leases=8)
    scene.team({"guaranteed": 1}, namespaces=[scene.namespace])
    scene.running_pod("1Gi", ttl="1s").wait_gone()
    scene.running_pod("12Gi", uses="4Gi")
    scene.running_pod("8Gi", uses="4Gi")
    scene.pod("10Gi").wait_pending("WaitingForMemory")

    expected = {
        "Grantable memory": [[32 * GIB]],
        "Booked": [[20 / 32]],
        "In use": [[8 / 32]],
        "Waiting": [[1]],
        "Cards out of service": [[0]],
        "Closed nodes": [[0]],
        "GPU memory": [[32 * GIB], [20 * GIB], [8 * GIB], [0]],
        "Fullest cards": [[8 / 16, 12 / 16]],
        "Booked by namespace": [[20 * GIB]],
        "Quota use": [[20 / 80], [2 / 8]],
        "Waiting, by reason": [[1]],
        "Cards by team": [[1.25], [1]],
        "Borrowed cards": [[0.5]],
        "Waiting, by team": [[1]],
    }
    eventually_equal(lambda: {title: prometheus.panel(title) for title in expected}, expected)
    eventually_equal(lambda: [title for title in QUERIES if not all(prometheus.panel(title))], [])
    for title in QUERIES.keys() - expected.keys():
        eventually(lambda title=title: max(prometheus.panel(title)[0]) > 0, what=f"{title} shows only zeros")

    per_second = "max(rate(gpulease_memory_byte_seconds_total{namespace='$namespace'}[10s]))"
    eventually_equal(lambda: prometheus.values(per_second), [pytest.approx(20 * GIB, rel=0.1)])
    named = set(re.findall(r"gpulease_\w+", RULES.read_text() + json.dumps(DASHBOARD)))
    assert named <= set(prometheus.ask("label/__name__/values"))


def test_faults_raise_their_alerts(cluster, scene, prometheus):
    sick, closed = scene.node("16Gi", "16Gi", "16Gi"), scene.node("16Gi")
    scene.running_pod("4Gi", uses="5Gi", uuids=sick.uuid(2))
    sick.play(failed_cards="0", host_uses="1=8Gi")
    closed.play(fault="probe-failed")
    cluster.stop("webhook")

    def raised():
        return {name: alert["annotations"]["summary"] for name, alert in prometheus.alerts().items()}

    expected = {
        "GPULeaseServiceDown": "No gpulease webhook answers, so new GPU pods are refused.",
        "GPULeaseCardUnhealthy": f"{sick.uuid(0)} of {sick.name} is not healthy and takes no pods.",
        "GPULeaseNodeClosed": f"{closed.name} grants no GPU memory.",
        "GPULeaseUnaccountedMemory": f"50% of {sick.uuid(1)} on {sick.name} is used without a grant.",
        "GPULeaseOverBudget": f"Pods in {scene.namespace} use more GPU memory than they were granted.",
    }
    eventually_equal(lambda: {name: text for name, text in raised().items() if name in expected}, expected)
    assert {rule["health"] for group in prometheus.ask("rules")["groups"] for rule in group["rules"]} == {"ok"}
