"""The examples in docs/leases.md work as they are printed."""

import re
from pathlib import Path

from gpulease.kube.api import LEASES, PODS, PRIORITY_CLASSES
from tests.support.waiting import eventually

PAGE = Path(__file__).parents[2] / "docs/leases.md"


def test_every_example_runs(cluster, scene):
    scene.node("80Gi", "80Gi")
    examples = re.findall(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL)
    try:
        applied = cluster.kubectl("apply", "-n", scene.namespace, "-f", "-", stdin="---\n".join(examples))
        assert (applied.returncode, applied.stderr) == (0, "")
        pods = {pod.name: pod.wait_running() for pod in scene.find(PODS)}
    finally:
        cluster.api.delete(PRIORITY_CLASSES, "serving")
    assert len(pods) == len(examples)
    eventually(lambda: [lease.phase for lease in scene.find(LEASES)] == ["Active"] * (len(pods) + 1))
    assert pods["inside"].lease.status["reservation"] == "notebook"
    assert "expiresAt" in pods["experiment"].lease.status
    pods["greedy"].lease.wait_event("OverBudget")
