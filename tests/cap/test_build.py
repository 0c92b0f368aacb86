"""The library as it ships: its layouts, and what it needs and exports."""

import json
import re
import subprocess
import sys

import pytest

from tests.cap.rig import SOURCE
from tools.record_driver_layouts import LAYOUTS, OUR_HEADER, measure


def test_the_layouts_are_those_of_every_driver_series_that_the_manual_claims():
    (recorded,) = json.loads(LAYOUTS.read_text())
    assert measure(f'#include "{OUR_HEADER}"') == recorded["layout"]
    series = ", ".join(version.partition(".")[0] for version in recorded["versions"])
    assert f"series {series}." in " ".join((SOURCE.parents[1] / "docs/cap.md").read_text().split())


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "machine"), [("x86_64", "X86-64"), ("aarch64", "AArch64")])
def test_it_needs_only_glibc_2_17_and_exports_only_what_it_wraps(tmp_path, architecture, machine):
    library = tmp_path / "libgpulease.so"
    subprocess.run([SOURCE / "build.sh", sys.executable, library, architecture], check=True)
    elf = subprocess.check_output(["readelf", "--wide", "--file-header", "--dynamic", "--dyn-syms", library], text=True)

    assert machine in elf
    assert set(re.findall(r"Shared library: \[(lib\S+)\]", elf)) <= {"libc.so.6", "libdl.so.2", "libpthread.so.0"}
    assert max(int(minor) for minor in re.findall(r"@GLIBC_2\.(\d+)", elf)) <= 17 and "GLIBC_PRIVATE" not in elf
    wrapped = {"ioctl", "mmap", "mmap64", "munmap", "pthread_rwlock_rdlock", "pthread_rwlock_wrlock"}
    assert set(re.findall(r"(?:GLOBAL|WEAK) +\w+ +\d+ (\S+)", elf)) == wrapped
