import ctypes
import shutil
import tempfile
from pathlib import Path

import pynvml
import pytest

from tests.support import nvml
from tests.unit.device_plugin.stand_ins import Kubelet, Proc


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("the stand-in NVML library needs a C compiler")
    return nvml.build(tmp_path_factory.mktemp("nvml")) / nvml.LIBRARY


@pytest.fixture
def driver(library, tmp_path, monkeypatch):
    """Four cards behind the real pynvml. Each test loads a copy of the library, with a state of its own."""
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(shutil.copy(library, tmp_path))))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    yield nvml.Driver(tmp_path, nvml.cards(4, total_mib=16384, reserved_mib=400))
    (tmp_path / "state").unlink()  # ends any hang


@pytest.fixture
def proc(tmp_path):
    return Proc(tmp_path / "proc")


@pytest.fixture
async def kubelet():
    with tempfile.TemporaryDirectory() as root:  # a socket's path must be short, and tmp_path is not
        kubelet = Kubelet(Path(root))
        await kubelet.start()
        yield kubelet
        await kubelet.stop()
