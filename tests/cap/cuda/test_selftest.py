"""`gpulease device-plugin --selftest`, with the stand-in NVML showing the fake driver's own books."""

import os
import subprocess
import sys
import uuid

import pytest

from tests.cap.cuda.node import environment
from tests.cap.rig import SOURCE, build_library
from tests.support import nvml

pytestmark = pytest.mark.slow


@pytest.fixture
def self_test(library, fake_driver, libcuda, tmp_path):
    """Each test has cards of its own, since /proc/locks shows the processes of all tests."""
    cards = [nvml.Card(f"GPU-{uuid.uuid4()}", other_mib=used_mib) for used_mib in (80_000, 0)]
    driver = nvml.Driver(nvml.build(tmp_path / "nvml"), cards, books=True)

    def run(library=library, libcuda=libcuda, **env):
        env = os.environ | environment(f"{libcuda}:{driver.folder}", fake_driver, [card.uuid for card in cards]) | env
        options = "--selftest", f"--cap-library={library}", f"--state-dir={tmp_path}"
        command = [sys.executable, "-m", "gpulease_cli", "device-plugin", *options]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        assert "Traceback" not in result.stderr and not list(tmp_path.glob("selftest-*"))
        return result.returncode, result.stdout + result.stderr

    run.driver = driver
    return run


def test_it_passes_on_the_emptiest_card_and_reports_each_step(self_test):
    status, report = self_test()
    assert (status, report.count("\n  ok "), "FAILED" in report) == (0, 5, False), report
    assert "GPU 1: NVIDIA A100-SXM4-80GB, 81920 MiB, driver 580.0.stand-in" in report
    assert "synchronizing returns; asking for the free memory wakes it; a free wakes it; a copy wakes it" in report
    assert report.endswith("The cap works. Parking works.\n")


@pytest.mark.parametrize(
    ("fault", "cause", "has_cap"),
    [
        ("hidden-memory", "MiB for a CUDA context, and NVML shows", False),
        ("checkpoint-fails", "was not parked: the driver answered Checkpoint with error", True),
        ("restore-loses-data", "found other bytes than were written", True),
    ],
)
def test_a_driver_that_misbehaves_fails_it_with_the_cause(self_test, fault, cause, has_cap):
    status, report = self_test(FAKE_FAULT=fault)
    assert status == 1 and cause in report, report
    assert f"The cap {'works' if has_cap else 'does not work here'}. Parking does not work here." in report


@pytest.mark.parametrize(
    ("file", "line", "broken", "cause"),
    [
        (
            "count.c",
            "return limits->card[card].limit_kib +",
            "return (1 << 30) +",
            "an allocation past the limit gave no error",
        ),
        ("mappings.c", '"/nvidia-uvm"', '"/other"', "a managed allocation past the limit gave no error"),
        ("libcuda.c", 'tell_plugin("work");', "", "did not see a copy as work"),
        ("mappings.c", '"/nvidiactl"', '"/other"', "synchronizing in a parked program ended the program (Segm"),
        ("libcuda.c", "wait_for(MUTEX, mutex)", "pthread_mutex_lock(mutex)", "a free in a parked program hangs"),
        ("mappings.c", "semaphores = address;", "(void)address;", "not parked: it uses managed memory"),
    ],
    ids=["no limit", "managed passes", "work unseen", "no status pages", "mutexes unwatched", "semaphores as managed"],
)
def test_a_library_that_misunderstands_the_driver_fails_it(self_test, tmp_path, file, line, broken, cause):
    """Each fault is what a driver that had changed in that point would do to the library as it is."""
    for source in SOURCE.glob("*.[ch]"):
        text = source.read_text()
        assert source.name != file or text.count(line) == 1
        (tmp_path / source.name).write_text(text.replace(line, broken) if source.name == file else text)
    status, report = self_test(build_library(tmp_path, source=tmp_path))
    assert status == 1 and cause in report, report


def test_without_libcuda_or_free_memory_it_says_so(self_test):
    status, report = self_test(libcuda="")
    assert status == 1 and "cannot load libcuda" in report, report
    with self_test.driver.changing():
        self_test.driver.cards[1].other_mib = 81_000
        self_test.driver.cards[0].other_mib = 81_500
    status, report = self_test()
    assert status == 1 and "It was not tested: that takes 1536 MiB, and 664 MiB are free." in report, report
