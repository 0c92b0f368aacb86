"""The library as it ships: its layouts, and what it needs and exports."""

import json
import re
import subprocess
import sys

import pytest

from tests.cap.rig import SOURCE
from tools.record_driver_layouts import LAYOUTS, OUR_HEADER, measure


def test_the_layouts_are_those_of_every_driver_series_that_the_manual_claims():
    oldest, rest = json.loads(LAYOUTS.read_text())
    ours = measure(f'#include "{OUR_HEADER}"')
    assert ours == rest["layout"] and all(version < "580" for version in oldest["versions"])
    only_for_parking = {f"offsetof(UVM_MAP_EXTERNAL_ALLOCATION_PARAMS, {field})" for field in ("hClient", "hMemory")}
    assert {name for name in ours if ours[name] != oldest["layout"][name]} == only_for_parking
    series = ", ".join(version.partition(".")[0] for version in oldest["versions"] + rest["versions"])
    assert f"series {series}." in " ".join((SOURCE.parents[1] / "docs/tested.md").read_text().split())


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "machine"), [("x86_64", "X86-64"), ("aarch64", "AArch64")])
def test_it_needs_only_glibc_2_17_and_exports_only_what_it_wraps(tmp_path, architecture, machine):
    library = tmp_path / "libgpulease.so"
    subprocess.run([SOURCE / "build.sh", sys.executable, library, architecture], check=True)
    elf = subprocess.check_output(["readelf", "--wide", "--file-header", "--dynamic", "--dyn-syms", library], text=True)

    assert machine in elf
    assert set(re.findall(r"Shared library: \[(lib\S+)\]", elf)) <= {"libc.so.6", "libdl.so.2", "libpthread.so.0"}
    assert max(int(minor) for minor in re.findall(r"@GLIBC_2\.(\d+)", elf)) <= 17 and "GLIBC_PRIVATE" not in elf
    assert set(re.findall(r"(?:GLOBAL|WEAK) +\w+ +\d+ (\S+)", elf)) == {"ioctl", "__asan_default_options"}
