"""A real Prometheus that scrapes the test cluster's services."""

import contextlib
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
from tests.support.waiting import eventually_equal

RULES = CHART / "files/alerts.yaml"
COMPONENTS = {
    "extender-0": "scheduler",
    "operator": "operator",
    "operator-1": "operator",
    "webhook": "webhook",
    "nodes": "device-plugin",
}


class Prometheus:
    def __init__(self, port, scene):
        self.url = f"http://{LOOPBACK}:{port}"
        self._client = httpx.Client(base_url=f"{self.url}/api/v1", trust_env=False)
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

    def alerts(self):
        """Those whose condition holds. tests/chart checks that they go on to fire."""
        return {alert["labels"]["alertname"]: alert for alert in self.ask("alerts")["alerts"]}


@contextlib.contextmanager
def scraping(cluster, scene, tmp_path):
    """Its targets have the labels that the ServiceMonitor gives them."""
    if not shutil.which("prometheus"):
        pytest.skip("needs Debian's package prometheus")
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
