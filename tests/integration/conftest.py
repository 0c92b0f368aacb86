"""Each pytest worker has one real cluster, and each test a `scene` in it. A failure shows the objects and the logs."""

import pytest

from tests.support.cluster import SERVICES, Cluster
from tests.support.prometheus import scraping
from tests.support.scene import Scene

_LOG_LINES = 40


def chart_values(item):
    return marker.args if (marker := item.get_closest_marker("chart_values")) else ()


def pytest_collection_modifyitems(items):
    """Tests with chart values of their own go last, so that the services need no restart to go back to the usual."""
    items.sort(key=chart_values)


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster", numbered=False))
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(shared_cluster, request):
    """Every part is up and no fault is in force. Other values than the last test's cost a restart."""
    marker = request.node.get_closest_marker("chart_values")
    shared_cluster.prepare(chart_values(request.node), **marker.kwargs if marker else {})
    yield shared_cluster
    shared_cluster.proxy.drop_faults()
    for part in shared_cluster.crashes():
        pytest.fail(f"{part} crashed. {shared_cluster.sandbox.folder.log_tail(part, _LOG_LINES)}", pytrace=False)


@pytest.fixture
def proxy(cluster):
    return cluster.proxy


@pytest.fixture
def scene(cluster):
    scene = Scene(cluster)
    yield scene
    cluster.proxy.drop_faults()
    cluster.start("apiserver")
    try:
        scene.assert_never_overbooked()
    finally:
        scene.clean_up()


@pytest.fixture
def prometheus(cluster, scene, tmp_path):
    with scraping(cluster, scene, tmp_path) as server:
        yield server


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    fixtures = getattr(item, "funcargs", None) or {}
    cluster = fixtures.get("cluster")
    if report.failed and isinstance(cluster, Cluster):
        if call.when == "call" and "scene" in fixtures and cluster.sandbox.pid("apiserver"):
            report.sections.append(("objects", fixtures["scene"].describe()))
        for part in (*SERVICES, "scheduler", "supervisor"):
            if lines := cluster.log(part).splitlines()[-_LOG_LINES:]:
                report.sections.append((str(cluster.sandbox.folder.log(part)), "\n".join(lines)))
    return report
