"""One cluster and one `helm install` for the whole run. Each test gets a namespace, and leaves the cards empty."""

import itertools
import json
import os
from pathlib import Path

import pytest
from pytest_kubernetes.options import ClusterOptions

from e2e.harness import images
from e2e.harness.cards import FAKE_DRIVER_ENV, healthy_cards
from e2e.harness.cluster import SYSTEM, Cluster, eventually
from e2e.harness.nodes import KindNode, LocalNode
from e2e.harness.pods import Team
from tests.support import nvml
from tests.support.libcuda import build_fake_driver, copy_libcuda

_team_numbers = itertools.count()
_FIGURES = pytest.StashKey[list[str]]()


@pytest.fixture(scope="session")
def folder():
    if "GPULEASE_E2E_FOLDER" not in os.environ:
        pytest.exit("run these tests with `make e2e` or `python -m e2e`, which prepare their images and their node")
    return Path(os.environ["GPULEASE_E2E_FOLDER"])


@pytest.fixture(scope="session")
def session_driver(folder):
    """The folder that stands for the node's driver: the stand-in NVML, NVIDIA's libcuda and the fake kernel driver."""
    driver = nvml.Driver(nvml.build(folder / "nvml"), healthy_cards(), books=True)
    copy_libcuda(driver.folder)
    build_fake_driver(driver.folder)
    return driver


@pytest.fixture(scope="session")
def manager(k8s_manager, pytestconfig, folder, session_driver):
    manager = k8s_manager()(folder.name)
    options = None
    if pytestconfig.getoption("k8s_provider") == "kind":
        mount = {"hostPath": str(session_driver.folder), "containerPath": str(session_driver.folder)}
        config = {"apiVersion": "kind.x-k8s.io/v1alpha4", "kind": "Cluster", "name": "gpulease-e2e"}
        config["nodes"] = [{"role": "control-plane", "extraMounts": [mount]}]
        (folder / "kind.yaml").write_text(json.dumps(config))
        options = ClusterOptions(provider_config=folder / "kind.yaml", cluster_timeout=600)
    try:
        manager.create(options, timeout=180)
        manager.load_image(images.PRODUCT)
        yield manager
    finally:
        manager.delete()


@pytest.fixture(scope="session")
def node(manager, pytestconfig, folder):
    if pytestconfig.getoption("k8s_provider") == "kind":
        return KindNode(manager.cluster_name)
    return LocalNode(int(os.environ["GPULEASE_E2E_NODE_PID"]), folder)


@pytest.fixture(scope="session")
def cluster(manager, node, session_driver, folder):
    repository, tag = images.PRODUCT.split(":")
    values = {
        "image": {"repository": repository, "tag": tag},
        "devicePlugin": {
            "extraEnv": [*FAKE_DRIVER_ENV, {"name": "LD_LIBRARY_PATH", "value": "/nvml"}],
            "extraVolumes": [{"name": "nvml", "hostPath": {"path": str(session_driver.folder)}}],
            "extraVolumeMounts": [{"name": "nvml", "mountPath": "/nvml", "readOnly": True}],
        },
    }
    (folder / "values.json").write_text(json.dumps(values | node.chart_values))
    cluster = Cluster(manager, folder / "values.json")
    node_name = eventually(lambda: cluster.get("nodes")["items"])[0]["metadata"]["name"]
    cluster.kubectl("label", "--overwrite", "node", node_name, "gpulease.io/enabled=true")
    try:
        cluster.install()
    except (AssertionError, ChildProcessError, RuntimeError) as error:
        pytest.fail(f"gpulease did not come up in {SYSTEM}: {error}\n{cluster.report()}", pytrace=False)
    return cluster


@pytest.fixture
def team(cluster, node):
    name = f"team-{next(_team_numbers)}-{os.getpid()}"
    cluster.kubectl("create", "namespace", name)
    team = Team(cluster, name, node.workload_image)
    eventually(lambda: team.get("serviceaccount", "default"))
    yield team
    if cluster.kubectl("get", "namespace", name, "--ignore-not-found"):
        team.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")
        cluster.kubectl("delete", "namespace", name, "--wait=false")
    eventually(lambda: cluster.books() == {})


@pytest.fixture
def driver(cluster, session_driver):
    yield session_driver
    with session_driver.changing():
        session_driver.cards = healthy_cards()
    usable = {("Healthy", 0)}
    eventually(lambda: {(card["health"], card.get("unaccountedMiB", 0)) for card in cluster.cards().values()} == usable)


@pytest.fixture
def figure(pytestconfig):
    """Takes a measurement to print after the run. Times depend on the machine's load, so no test asserts one."""
    return pytestconfig.stash.setdefault(_FIGURES, []).append


def pytest_terminal_summary(terminalreporter, config):
    for line in config.stash.get(_FIGURES, []):
        terminalreporter.write_line(f"measured: {line}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when == "call" and "cluster" in item.funcargs:
        report.sections.append(("the cluster", item.funcargs["cluster"].report()))
    return report
