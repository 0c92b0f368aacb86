"""The chart's alert rules and dashboard, on a real Prometheus that scrapes the real services."""

import json
import re

import pytest

from tests.chart.render import CHART
from tests.support.prometheus import RULES
from tests.support.waiting import eventually, eventually_equal

GIB = 2**30
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
QUERIES = {panel["title"]: [target["expr"] for target in panel["targets"]] for panel in DASHBOARD["panels"]}


def panel(prometheus, title):
    return [prometheus.values(query) for query in QUERIES[title]]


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
    eventually_equal(lambda: {title: panel(prometheus, title) for title in expected}, expected)
    eventually_equal(lambda: [title for title in QUERIES if not all(panel(prometheus, title))], [])
    for title in QUERIES.keys() - expected.keys():
        eventually(lambda title=title: max(panel(prometheus, title)[0]) > 0, what=f"{title} shows only zeros")

    per_second = "max(rate(gpulease_memory_byte_seconds_total{namespace='$namespace'}[10s]))"
    eventually_equal(lambda: prometheus.values(per_second), [pytest.approx(20 * GIB, rel=0.1)])
    named = set(re.findall(r"gpulease_\w+", RULES.read_text() + json.dumps(DASHBOARD)))
    assert named <= set(prometheus.ask("label/__name__/values"))


def test_faults_raise_their_alerts(cluster, scene, prometheus):
    sick, closed = scene.node("16Gi", "16Gi", "16Gi"), scene.node("16Gi")
    scene.running_pod("4Gi", cap=False, uses="5Gi", uuids=sick.uuid(2))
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
