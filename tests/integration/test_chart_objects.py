"""The API server accepts what the chart renders beyond the sandbox's part of it."""

import json

import pytest

from tests.chart.render import CHART, MONITORING, render

WORKLOADS = ("Deployment", "DaemonSet", "Pod", "Service", "PodDisruptionBudget", "ConfigMap")


def dry_run(scene, namespace, *options):
    objects = [each for (kind, _), each in render(f"--namespace={namespace}", *options).items() if kind in WORKLOADS]
    scene.cluster.kubectl("create", "serviceaccount", "gpulease-test", f"--namespace={namespace}")
    listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    return scene.cluster.kubectl("create", "--dry-run=server", "--validate=strict", "--filename=-", stdin=listing)


@pytest.mark.parametrize(
    "options",
    [
        [f"--values={CHART / 'values-gpu-operator.yaml'}", *MONITORING],
        [f"--values={CHART / 'values-k3s.yaml'}", "--set=webhook.hostNetwork=true,devicePlugin.maxUnavailable=10%"],
        ["--set=scheduler.attach.enabled=true,scheduler.attach.clusterIP=10.96.0.77,image.pullSecrets[0].name=pull"],
    ],
    ids=["gpu-operator", "k3s", "attach"],
)
def test_the_workloads_are_valid(scene, options):
    result = dry_run(scene, scene.namespace, *options)
    assert (result.returncode, result.stderr) == (0, "")


def test_only_the_device_plugin_needs_more_than_the_restricted_standard(scene):
    result = dry_run(scene, scene.new_namespace({"pod-security.kubernetes.io/warn": "restricted"}))
    (warning,) = result.stderr.splitlines()
    assert 'container "device-plugin"' in warning
