"""This build replaces the release part by part, under load, with old and new side by side."""

import json
import random
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpulease.kube.api import LEASES, LEDGERS, PODS
from gpulease.kube.errors import ApiError
from gpulease_cli.main import cli
from gpulease_sandbox.chart import Chart
from gpulease_sandbox.folder import write_whole
from gpulease_sandbox.follower import Follower
from gpulease_sandbox.plan import Plan
from tests.chart.render import render, settings_of
from tests.soak.auditor import Auditor
from tests.support.calls import EVICTION, matching
from tests.support.cluster import KUBERNETES, QUICK_VALUES, SPARES
from tests.support.scene import Scene
from tests.support.waiting import eventually, eventually_equal
from tests.upgrade.release import NoHistory, Release, upgrade

# No node may count as lost while the process that simulates it is replaced.
VALUES = (*QUICK_VALUES, "leases.nodeLostAfter=10m")
# So that each new part meets old ones of its own kind and of the others.
ORDER = ("operator", "extender-0", "webhook", "nodes", "extender-1", "operator-1")
LOAD_QUOTA_MIB, LOAD_PODS, PODS_PER_STEP = 24 * 1024, 12, 12


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    try:
        return Release(tmp_path_factory.mktemp("release"))
    except NoHistory as error:
        pytest.skip(str(error))


@pytest.fixture
def cluster(release, tmp_path):
    cluster = release.install(tmp_path, VALUES)
    yield cluster
    cluster.close()


class Load:
    """Short pods that ask for more than their cards and their quota have. Nothing gives cause to evict one."""

    def __init__(self, scene):
        self._scene, self._rng, self._stop = scene, random.Random(0), threading.Event()
        self.namespaces = scene.new_namespace(), scene.new_namespace()
        scene.quota(f"{LOAD_QUOTA_MIB}Mi", namespace=self.namespaces[0])
        for _ in range(2):
            scene.node("16Gi", "16Gi", labels={"pool": "load"})
        self.auditor, self.succeeded, self.failed = Auditor(), set(), set()
        self._pods = Follower(scene.api, PODS, self._pod_changed)
        self._followers = self._pods, Follower(scene.api, LEDGERS, self.auditor.ledger_changed)

    def run(self):
        while not self._stop.wait(0.1):
            if len(self.unfinished()) < LOAD_PODS:
                self._submit()

    def stop(self):
        self._stop.set()

    def unfinished(self):
        pods = (pod for pod in self._pods.objects.copy().values() if pod["metadata"]["namespace"] in self.namespaces)
        return [pod["metadata"]["name"] for pod in pods if pod["metadata"]["uid"] not in self.succeeded]

    def wait_for_progress(self):
        wanted = len(self.succeeded) + PODS_PER_STEP
        eventually(lambda: len(self.succeeded) >= wanted, what="pods no longer get through")

    def faults(self):
        assert all(follower.alive for follower in self._followers)
        return self.auditor.faults({self.namespaces[0]: (LOAD_QUOTA_MIB, 100)}, ())

    def _submit(self):
        options = {"namespace": self._rng.choice(self.namespaces), "spec": {"nodeSelector": {"pool": "load"}}}
        try:
            self._scene.pod(self._rng.choice(["4Gi", "7Gi", "12Gi", "50%"]), run_for="1s", **options)
        except ApiError as error:
            assert "failed calling webhook" in error.message  # the sandbox has one, and it is being replaced

    def _pod_changed(self, old, new):
        self.auditor.pod_changed(old, new, self._pods.version)
        if (
            new
            and (ended := {"Succeeded": self.succeeded, "Failed": self.failed}.get(new["status"]["phase"])) is not None
        ):
            ended.add(new["metadata"]["uid"])


def metric_names(cluster, part):
    text = cluster.sandbox.read_url(cluster.sandbox.part(part).ready.replace("/readyz", "/metrics"))
    return {family.name for family in text_string_to_metric_families(text) if not family.name.endswith("_created")}


def upgrade_chart(cluster):
    """What `helm upgrade` does to the objects that the sandbox has."""
    chart = Chart(cluster.sandbox.folder.bin / "helm", Plan(kubernetes=KUBERNETES, values=VALUES))
    objects = list(chart.objects(cluster.sandbox.part("webhook").url))
    listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    result = cluster.kubectl("apply", "--server-side", "--force-conflicts", "--filename=-", stdin=listing)
    assert result.returncode == 0, result.stderr
    write_whole(cluster.sandbox.settings_file, chart.settings[cluster.sandbox.settings_file.name])


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_an_upgrade_under_load_stops_no_pod_and_a_parked_one_wakes_after_it(cluster):
    cluster.start(*SPARES)
    scene = Scene(cluster)
    load = Load(scene)
    node, quota = scene.node("32Gi"), scene.quota("40Gi")
    reservation = scene.reservation("8Gi", on=node, ttl="1h").wait_active()
    holders = [
        scene.running_pod("16Gi", on=node, ttl="1h", compute=50),
        scene.running_pod("25%", on=node),
        scene.running_pod("4Gi", lease=reservation.name),
    ]
    waiting_pod = scene.pod("8Gi", on=node).wait_pending("WaitingForMemory")
    waiting_reservation = scene.reservation("8Gi", on=node).wait_pending("WaitingForMemory")
    parking_node, lab = scene.node("8Gi"), scene.new_namespace()
    notebook = {"on": parking_node, "namespace": lab, "park": True, "yield_when_idle": "1s", "idle": True}
    parked, awake = scene.running_pod("8Gi", **notebook), scene.running_pod("8Gi", **notebook)
    gang = scene.gang(2, "4Gi", on=scene.node("8Gi"), namespace=lab)
    bystanders = [awake, *(member.wait_running() for member in gang)]
    leases = [
        reservation,
        parked.lease.wait_phase("Parked"),
        *(pod.lease.wait_active() for pod in holders + bystanders),
    ]

    def holdings():
        held = [(each.uid, each.phase, each.status["grantId"], each.status.get("expiresAt")) for each in leases]
        return held, [grant["id"] for grant in node.grants], quota.charges

    before, old_metrics = holdings(), {part: metric_names(cluster, part) for part in ORDER}
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load.run)
        try:
            load.wait_for_progress()
            upgrade_chart(cluster)
            for part in ORDER:
                upgrade(cluster, part, signal.SIGTERM)
                load.wait_for_progress()
                assert holdings() == before, f"after {part} was replaced"
                assert not cluster.proxy.calls(EVICTION) + cluster.proxy.calls(matching("delete", "pods"), "operator")
                cluster.proxy.forget_calls()
        finally:
            load.stop()
        loading.result()

    eventually_equal(load.unfinished, [])
    assert (load.faults(), load.failed, cluster.crashes()) == ([], set(), [])
    assert not any(pod.told_to_stop for pod in (*holders, *bystanders, parked))
    assert [part for part in ORDER if "set aside" in cluster.log(part)] == []
    for part in ORDER:
        assert old_metrics[part] <= metric_names(cluster, part)
        assert cluster.sandbox.read_url(cluster.sandbox.part(part).ready.replace("/readyz", "/healthz")) == "ok"
    # Only this build has that metric, which shows that the two builds really were different ones.
    assert "gpulease_self_test_failed" in metric_names(cluster, "operator") - old_metrics["operator"]

    # What the release queued, granted and charged carries on under this build.
    parked.play(idle=False)
    parked.lease.wait_active()
    awake.lease.wait_phase("Parked")
    extender = cluster.extenders[0]
    assert extender.filter(waiting_pod, node)["NodeNames"] == []
    assert extender.prioritize(waiting_pod, node) == {node.name: 0}
    assert extender.preempt(waiting_pod, {node: holders[:1]}) == {node.name}
    expires_at = reservation.status["expiresAt"]
    reservation.renew()
    reservation.wait(lambda: reservation.status["expiresAt"] > expires_at)
    holders[0].delete()
    waiting_pod.wait_running()
    waiting_reservation.wait_active()
    assert scene.running_pod("4Gi", lease=reservation.name).node == node.name
    scene.assert_books_right()
    assert {lease.reason for lease in scene.find(LEASES)} <= {
        "Granted",
        "Yielded",
        "PodSucceeded",
        "PodDeleted",
        "PodFailed",
    }


@pytest.mark.parametrize("variant", [None, "values-recommended.yaml", "values-gpu-operator.yaml", "values-k3s.yaml"])
def test_the_releases_values_flags_and_routes_still_work(release, variant):
    files = [f"--values={release.chart / name}" for name in ("values.yaml", variant) if name]
    old, new = render(*files, chart=release.chart), render(*files)

    assert old.keys() <= new.keys()
    assert settings_of(old).items() <= settings_of(new).items()
    assert routes_in(old) and routes_in(old) <= routes_in(new)
    commands = [
        container["args"]
        for (kind, _), workload in old.items()
        if kind in ("Deployment", "DaemonSet")
        for container in workload["spec"]["template"]["spec"]["containers"]
        if container["name"] != "kube-scheduler"
    ]
    assert sorted(name for name, *_ in commands) == ["device-plugin", "extender", "operator", "webhook"]
    for name, *flags in commands:
        known = {option for parameter in cli.get_command(None, name).params for option in parameter.opts}
        assert {flag.partition("=")[0] for flag in flags} <= known


def routes_in(objects):
    return set(re.findall(r'"path": "(/[^"]*)"|\w+Verb: (\w+)', json.dumps(list(objects.values()))))
