import pytest

from tests.cap.rig import Pod, build_library, build_program


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("cap"))


@pytest.fixture(scope="session")
def raw_program(tmp_path_factory):
    return build_program(tmp_path_factory.mktemp("program"))


@pytest.fixture
def pod(library, raw_program, tmp_path):
    pod = Pod(tmp_path, library, [raw_program])
    yield pod
    pod.close()
