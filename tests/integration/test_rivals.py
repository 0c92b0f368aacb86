"""A node whose cards another system hands out too is closed, and says why."""

import pytest

from gpulease.kube.api import Resource
from gpulease.kube.errors import NotFound
from tests.support.waiting import consistently, eventually, eventually_equal

SLICES = Resource("resource.k8s.io", "v1", "resourceslices", False)


def closed(node):
    return node.ledger.status.get("closed", "")


def advertise(node, resource, amount):
    node.patch({"status": {"capacity": {resource: amount}, "allocatable": {resource: amount}}}, sub="status")


def test_another_device_plugin(scene):
    resources = (
        "nvidia.com/gpu",
        "nvidia.com/gpu.shared",
        "volcano.sh/vgpu-number",
        "volcano.sh/gpu-memory",
        "aliyun.com/gpu-mem",
    )
    nodes = {resource: scene.node("8Gi") for resource in resources}
    for resource, node in nodes.items():
        advertise(node, resource, "1")
    for resource, node in nodes.items():
        eventually(lambda: f"still advertises {resource};" in closed(node))  # noqa: B023
    pod = scene.pod("4Gi").wait_pending("GPUsUnavailable")
    advertise(node, resource, "0")
    assert pod.wait_running().node == node.name


def test_its_pods_count_only_where_it_has_been(scene):
    node, resource = scene.node("8Gi"), "volcano.sh/vgpu-number"
    container = {"name": "main", "image": "none", "resources": {"limits": {resource: "1"}}}
    pod = scene.running_pod(spec={"nodeName": node.name, "containers": [container]})
    consistently(lambda: not closed(node), 1)
    advertise(node, resource, "0")
    eventually(lambda: f"{pod.name} still holds {resource}" in closed(node))
    pod.delete()
    eventually_equal(lambda: closed(node), "")


def test_nvidias_dra_driver(scene):
    try:
        scene.api.items(SLICES)
    except NotFound:
        pytest.skip("this version of Kubernetes serves no ResourceSlices")
    shared, other = scene.node("8Gi"), scene.node("8Gi")

    def offer(node, driver):
        spec = {
            "driver": driver,
            "nodeName": node.name,
            "pool": {"name": "p", "generation": 1, "resourceSliceCount": 1},
        }
        return scene.create(SLICES, {"metadata": {"name": node.name}, "spec": spec})

    slices = offer(other, "net.example.com"), offer(shared, "gpu.nvidia.com")
    eventually(lambda: "the DRA driver gpu.nvidia.com" in closed(shared))
    assert not closed(other)
    for each in slices:
        each.delete()
    eventually_equal(lambda: closed(shared), "")
