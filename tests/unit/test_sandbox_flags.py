"""What the sandbox refuses before it starts anything."""

import pytest
from click.testing import CliRunner

from gpulease_sandbox.errors import SandboxError
from gpulease_sandbox.folder import Folder
from gpulease_sandbox.main import command
from gpulease_sandbox.nodes.description import PREFIX, Description
from gpulease_sandbox.nodes.workload import Workload
from gpulease_sandbox.plan import NodeGroup


def test_a_group_names_its_nodes_from_zero():
    group = NodeGroup.parse("a100:3:8:NVIDIA A100-80GB:81920")
    assert group == NodeGroup("a100", 3, 8, "NVIDIA A100-80GB", 81920)
    assert group.node_names == ["a100-0", "a100-1", "a100-2"]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--nodes", "a100:3"], "is not NAME:COUNT:GPUS:MODEL:MIB; write it like a100:2:2"),
        (["--nodes", "a:1:1::100"], "is not NAME:COUNT:GPUS:MODEL:MIB"),
        (["--nodes", "a:0:1:T4:100"], "COUNT is '0'; write a whole number from 1 to 5000"),
        (["--nodes", "a:1:-1:T4:100"], "GPUS is '-1'"),
        (["--nodes", "a:1:1:T4:16Gi"], "MIB is '16Gi'"),
        (["--nodes", "A_100:1:1:T4:100"], "is no node name"),
        (["--nodes", "n" * 252 + ":1:1:T4:100"], "makes 254 characters; the limit is 253"),
        (["--nodes", "a:1:1:T4:100", "--nodes", "a:2:1:L4:100"], "makes 'a-0' twice"),
        (["--extenders", "0"], "--extenders"),
        (["--schedulers", "2"], "add --extenders 2"),
        (["--kubernetes", "1.12"], "1.34"),
        (["--set", "preemption"], "has no value"),
    ],
)
def test_a_bad_flag_is_named_and_nothing_is_written(tmp_path, flags, complaint):
    result = CliRunner().invoke(command, ["up", "--dir", str(tmp_path), *flags])
    assert result.exit_code != 0
    assert complaint in result.stderr.replace('"', "'")
    assert list(tmp_path.iterdir()) == []


def test_a_folder_with_other_files_in_the_way_is_left_alone(tmp_path):
    (tmp_path / "kubeconfig").write_text("mine")
    with pytest.raises(SandboxError, match="is not a sandbox's"):
        Folder(tmp_path).claim()
    result = CliRunner().invoke(command, ["down", "--dir", str(tmp_path)])
    assert (result.exit_code, result.stdout) == (0, f"No sandbox is running in {tmp_path}\n")
    assert (tmp_path / "kubeconfig").read_text() == "mine"


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [("run-fro", "1s", "is unknown"), ("run-for", "soon", "run-for"), ("idle", "yes", "neither true nor false")],
)
def test_a_mistyped_workload_is_explained(key, value, complaint):
    with pytest.raises(ValueError, match=complaint):
        Workload.of({"metadata": {"annotations": {PREFIX + key: value}}})


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("fault", "down", "write offline, probe-failed or no-plugin"),
        ("cards", "2", "must be a list like"),
        ("failed-cards", "first", "failed-cards: .* is no card index"),
        ("host-uses", "6Gi", "host-uses: .* is no card index"),
        ("host-uses", "0=50%", "write a size, as in 0=6Gi"),
    ],
)
def test_a_mistyped_node_is_explained(key, value, complaint):
    with pytest.raises(ValueError, match=complaint):
        Description.parse({PREFIX + key: value})
