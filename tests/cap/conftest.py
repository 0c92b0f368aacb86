import pytest

from tests.cap.rig import Pod, build_library, build_program


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cap")
    return build_library(folder), build_program(folder)


@pytest.fixture
def pod(built, tmp_path):
    library, program = built
    pod = Pod(tmp_path, [program], {"LD_PRELOAD": str(library)})
    yield pod
    pod.close()
