import pytest

from tests.cap.cuda.node import LIMIT_MIB, environment, node_around
from tests.cap.rig import Pod
from tests.support.libcuda import VERSIONS, build_fake_driver, fetch_libcuda


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    return build_fake_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="session", params=VERSIONS)
def libcuda(request):
    return fetch_libcuda(request.param)


@pytest.fixture
def node(library, fake_driver, libcuda, tmp_path, monkeypatch):
    pod = Pod(tmp_path, library, None)
    pod.grant(LIMIT_MIB, LIMIT_MIB)
    for name, value in environment(libcuda, fake_driver, pod.uuids[:2]).items():
        monkeypatch.setenv(name, value)
    with node_around(pod) as node:
        yield node
