import pytest

from gpulease_device_plugin.hardware.processes import ProcessTable, pod_uid
from gpulease_device_plugin.machine import ProbeFailed
from tests.unit.device_plugin.stand_ins import POD_A, POD_B

SLICE = POD_A.replace("-", "_")
IN_POD_A = {
    "v2, systemd": f"0::/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{SLICE}.slice/crio-1f.scope",
    "v2, systemd, guaranteed": f"0::/kubepods.slice/kubepods-pod{SLICE}.slice/cri-containerd-1f.scope",
    "v2, cgroupfs": f"0::/kubepods/besteffort/pod{POD_A}/1f",
    "v1, cgroupfs": f"12:rdma:/\n11:cpu,cpuacct:/kubepods/pod{POD_A}/1f\n0::/system.slice/containerd.service",
    "v1, mixed drivers": f"4:memory:/system.slice/containerd.service/kubepods-pod{SLICE}.slice:cri-containerd:1f",
    "private namespace, cgroupfs": f"0::/../../pod{POD_A}/1f",
    "private namespace, systemd": f"0::/../../kubepods-burstable-pod{SLICE}.slice/cri-containerd-1f.scope",
    "on a node that runs in a pod": f"0::/kubepods/pod{POD_B}/2e/kubelet/kubepods/pod{POD_A}/1f",
    "in a cgroup of the container's own": f"0::/kubepods/pod{POD_A}/1f/init.scope",
}


@pytest.mark.parametrize("cgroups", IN_POD_A.values(), ids=IN_POD_A)
def test_a_pods_process(cgroups):
    assert pod_uid(cgroups) == POD_A


@pytest.mark.parametrize("cgroups", ["", "0::/", "0::/../1f", "0::/system.slice/podman.service", "0::/kubepods.slice"])
def test_a_process_of_the_host(cgroups):
    assert pod_uid(cgroups) is None


def test_a_process_stays_its_pods_while_it_exits(proc):
    table = ProcessTable(proc.path)
    proc.start(100, POD_A)
    table.scan()
    proc.write(100, "4:memory:/")
    assert table.scan() == {1: None, 100: POD_A}
    proc.end(100)
    assert table.scan() == {1: None}


def test_a_new_process_may_yet_be_moved_into_its_pod(proc):
    table = ProcessTable(proc.path)
    proc.write(100, "0::/system.slice/containerd.service")
    table.scan()
    proc.start(100, POD_A)
    assert table.scan()[100] == POD_A


def test_a_reused_pid_is_read_again(proc):
    table = ProcessTable(proc.path)
    proc.start(100, POD_A)
    table.scan()
    (proc.path / "100").rename(proc.path / "keeps-the-inode")
    proc.start(100, POD_B)
    assert table.scan()[100] == POD_B


def test_a_process_that_ends_during_the_scan_is_skipped(proc):
    (proc.path / "100").mkdir()
    assert ProcessTable(proc.path).scan() == {1: None}


def test_an_unreadable_process_fails_the_scan(proc):
    (proc.path / "100" / "cgroup").mkdir(parents=True)
    with pytest.raises(ProbeFailed, match="cannot read"):
        ProcessTable(proc.path).scan()


def test_an_empty_folder_is_not_a_node_without_pods(tmp_path):
    with pytest.raises(ProbeFailed, match="cannot read"):
        ProcessTable(tmp_path).scan()
