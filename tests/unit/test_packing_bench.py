"""The packing benchmark, on traces small enough to work out on paper."""

import pytest
from click.testing import CliRunner

from bench import packing

PODS = "name,cpu_milli,memory_mib,num_gpu,gpu_milli\n"
NODES = "sn,cpu_milli,memory_mib,gpu,model\na,8000,1000,2,T4\nb,8000,1000,2,T4\n"


def replay(folder, pods, nodes=NODES):
    (folder / "pods.csv").write_text(pods)
    if nodes:
        (folder / packing.NODE_LIST).write_text(nodes)
    return CliRunner().invoke(packing.command, [str(folder / "pods.csv")])


@pytest.mark.parametrize(
    ("pods", "allocated"),
    [
        pytest.param("p,1,1,1,500", "100.00", id="halves fill every card"),
        pytest.param("p,1,1,1,400", "80.00", id="a share never spans cards"),
        pytest.param("p,1,1,2,1000", "100.00", id="whole cards"),
        pytest.param("p,1,1,4,1000", "0.00", id="a pod never spans nodes"),
        pytest.param("p,5000,1,1,1000", "50.00", id="CPU runs out"),
        pytest.param("p,1,600,1,500", "25.00", id="RAM runs out"),
        pytest.param("p,1,1,1,500\nq,8000,1000,0,0", "100.00", id="pods without a GPU stay away"),
    ],
)
def test_the_last_line_is_the_share_allocated(tmp_path, pods, allocated):
    assert replay(tmp_path, PODS + pods).output.splitlines()[-1] == f"allocated: {allocated}%"


@pytest.mark.parametrize(
    ("pods", "rest"),
    [
        pytest.param("p,1,1,1,800", ["0.00", "20.00", "0.00"], id="nothing is small enough"),
        pytest.param("p,1,1,1,400", ["0.00", "0.00", "20.00"], id="other gaps"),
        pytest.param("p,5000,1,1,1000", ["50.00", "0.00", "0.00"], id="empty cards"),
    ],
)
def test_it_says_what_strands_the_rest(tmp_path, pods, rest):
    assert [line.split()[-1] for line in replay(tmp_path, PODS + pods).output.splitlines()[-4:-1]] == [
        f"{x}%" for x in rest
    ]


def test_small_pods_count_only_against_the_gaps_that_they_fit():
    large, small, medium = (packing.TracePod(1, 1, 1, milli) for milli in (800, 150, 300))
    assert packing.unfillable_milli([large] * 3, [large, small, medium]) == 3 * 200 - 150


def test_every_pod_arrives_and_more_are_drawn_up_to_130_percent():
    pods = [packing.TracePod(number, 1, 1, 500) for number in range(10)]
    arrived = list(packing.arrivals(pods, gpus=10, seed=1))
    assert sorted(arrived[:10]) == pods != arrived[:10]
    assert len(arrived) == 26
    assert arrived == list(packing.arrivals(pods, gpus=10, seed=1))


@pytest.mark.parametrize(
    ("pods", "nodes", "complaint"),
    [
        (PODS + "p,1,1,1,500", None, "cannot read"),
        (NODES, NODES, "whole numbers in cpu_milli, memory_mib, num_gpu, gpu_milli"),
        (PODS + "p,1,1,1,half", NODES, "whole numbers"),
        (PODS + "p,1,1,1,1500", NODES, "over 1000"),
        (PODS + "p,1,1,0,0", NODES, "nothing to pack"),
    ],
)
def test_a_bad_trace_is_refused(tmp_path, pods, nodes, complaint):
    result = replay(tmp_path, pods, nodes)
    assert result.exit_code == 1
    assert complaint in result.output
