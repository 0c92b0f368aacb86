"""etcd goes back to an older copy, or the CRDs are made again. These spoil a cluster, so they have one of their own."""

import json
import shutil
import urllib.error

import pytest

from gpulease.kube.api import NAMESPACES, Resource
from gpulease_sandbox.folder import write_whole
from tests.chart.render import render, scheduler_config_of
from tests.support.cluster import Cluster
from tests.support.waiting import eventually, eventually_equal

pytestmark = pytest.mark.slow

CRDS = Resource("apiextensions.k8s.io", "v1", "customresourcedefinitions", False)
OURS = ("operator", "extender-0", "extender-1")


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    """Its kube-scheduler elects a leader as the chart's does, and so exits when the API server is down."""
    cluster = Cluster(tmp_path_factory.mktemp("disasters"))
    path, chart = cluster.sandbox.folder.private / "scheduler.json", scheduler_config_of(render())
    write_whole(
        path,
        json.dumps(
            json.loads(path.read_text()) | {key: chart[key] for key in ("leaderElection", "delayCacheUntilActive")}
        ),
    )
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.prepare()
    yield shared_cluster
    assert set(shared_cluster.crashes()) <= {"scheduler"}


def readiness(cluster, *parts):
    def is_ready(part):
        try:
            return cluster.sandbox.read_url(cluster.sandbox.part(part).ready) == "ok"
        except urllib.error.HTTPError:
            return False

    return set(map(is_ready, parts))


def test_the_crds_are_deleted_and_made_again(cluster, scene):
    node = scene.node("8Gi")
    holder = scene.running_pod("4Gi")
    crds = [body for (kind, _), body in render().items() if kind == "CustomResourceDefinition"]
    for crd in crds:
        scene.api.delete(CRDS, crd["metadata"]["name"])
    eventually_equal(lambda: scene.api.items(CRDS), [])
    eventually_equal(lambda: readiness(cluster, *OURS), {False})

    for crd in crds:
        scene.api.create(CRDS, crd)
    eventually_equal(lambda: readiness(cluster, *OURS), {True})
    holder.lease.wait_active()
    scene.quota("8Gi")
    scene.reservation("2Gi").wait_active()
    scene.running_pod("2Gi").lease.wait_active()
    assert len(node.grants) == 3
    scene.assert_books_right()


def test_etcd_goes_back_to_an_older_copy(cluster, scene):
    data, node = cluster.sandbox.folder.private / "etcd", scene.node("8Gi")
    quota, holder = scene.quota("8Gi"), scene.running_pod("2Gi")
    reservation = scene.reservation("2Gi").wait_active()
    cluster.stop("etcd")
    shutil.copytree(data, data.with_name("backup"))
    cluster.start("etcd", "apiserver")

    reservation.delete()
    scene.running_pod("6Gi")
    for number in range(1000):  # further than the restored cluster gets in this test
        scene.api.patch(NAMESPACES, scene.namespace, None, {"metadata": {"annotations": {"count": str(number)}}})
    scheduler = cluster.sandbox.pid("scheduler")
    cluster.stop("apiserver", "etcd")
    eventually_equal(lambda: readiness(cluster, *OURS), {False})
    eventually(lambda: cluster.sandbox.pid("scheduler") != scheduler)
    shutil.rmtree(data)
    data.with_name("backup").rename(data)
    cluster.start("etcd", "apiserver")

    eventually_equal(lambda: readiness(cluster, *OURS), {True})
    scene.reservation("2Gi").wait_active()
    pod = scene.running_pod("2Gi")
    pod.lease.wait_active()
    scene.pod("2Gi").wait_pending("WaitingForQuota")
    assert {holder.name, reservation.name, pod.name} < set(node.holders) and quota.used_mib == 8192
    scene.assert_books_right()
