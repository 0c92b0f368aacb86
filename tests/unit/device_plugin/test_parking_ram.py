"""Whether there is RAM for a copy, on cgroup trees as the kubelet's two drivers and both cgroup versions make them."""

import pytest

from gpulease_device_plugin.parking.ram import shortage

MIB = 1 << 20
UID = "0a1b2c3d-0000-4000-8000-00000000abcd"
V2 = ("memory.max", "memory.current", "inactive_file", "max")
V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file", 2**63 - 4096)
LAYOUTS = {
    "v2": (V2, "", f"0::/kubepods/burstable/pod{UID}/app"),
    "v2, seen from a cgroup namespace": (V2, "", f"0::/../../pod{UID}/app"),
    "v1": (V1, "memory", f"5:cpu,cpuacct:/\n4:memory:/kubepods/burstable/pod{UID}/app\n0::/"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("free", "promised", "expected"),
    [
        ({}, 0, ""),
        ({"app": 2052, "pod": 2052, "kubepods": 2052, "node": 3076}, 0, ""),
        ({"app": 2051}, 0, "raise resources.limits.memory"),
        ({"pod": 2051}, 0, "raise resources.limits.memory"),
        ({"app": 2052}, 500, ""),
        ({"kubepods": 2500}, 500, "the node's pods have too little"),
        ({"node": 3075}, 0, "the node has too little"),
        ({"node": 3500}, 500, "the node has too little"),
    ],
)
def test_two_processes_of_1000_mib(tmp_path, layout, free, promised, expected):
    (limit_file, use_file, droppable, no_limit), top, listing = LAYOUTS[layout]
    proc, folder = tmp_path / "proc", tmp_path / "cgroup" / top
    for name in ("kubepods", "burstable", "pod", "app"):
        folder = folder / (f"pod{UID}" if name == "pod" else name)
        folder.mkdir(parents=True)
        (folder / limit_file).write_text(f"{(free[name] + 100) * MIB if name in free else no_limit}\n")
        (folder / use_file).write_text(f"{400 * MIB}\n")
        (folder / "memory.stat").write_text(f"anon 1\n{droppable} {300 * MIB}\n")
    for pid in (7, 8):
        (proc / str(pid)).mkdir(parents=True)
        (proc / f"{pid}/cgroup").write_text(listing + "\n")
    (proc / "meminfo").write_text(
        f"MemTotal: 1 kB\nMemAvailable:  {free.get('node', 10**6) * 1024} kB\nHugePages_Total: 0\n"
    )

    found = shortage({7: 1000, 8: 1000, 9: 0}, promised, proc, tmp_path / "cgroup")
    assert expected in found and bool(found) == bool(expected)


def test_a_cgroup_that_is_not_there_is_no_proof_of_room(tmp_path):
    (tmp_path / "7").mkdir()
    (tmp_path / "7/cgroup").write_text("0::/elsewhere\n")
    with pytest.raises(FileNotFoundError):
        shortage({7: 1}, 0, tmp_path, tmp_path)
