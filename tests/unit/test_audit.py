"""The auditor behind the integration tests and the soak can fail."""

import ast
from pathlib import Path

import pytest

from tests.soak import auditor
from tests.support import audit


def grant(id, mib, **fields):
    holder = {"kind": "Pod", "namespace": "team", "name": id, "uid": f"uid-{id}"}
    return {"id": id, "holder": holder, "devices": [{"uuid": "GPU-0", "memoryMiB": mib}], **fields}


def ledger(*grants, mib=100, **status):
    gpus = [{"uuid": "GPU-0", "memoryMiB": mib}]
    return {"metadata": {"name": "node"}, "status": {"gpus": gpus, "grants": list(grants), **status}}


def pod(id, phase="Running", node="node"):
    metadata = {"uid": f"uid-{id}", "annotations": {audit.GRANT_ID: id}}
    return {"metadata": metadata, "spec": {"nodeName": node}, "status": {"phase": phase}}


def quota(**charges):
    status = {"charges": charges, "usedMiB": sum(charges.values())}
    return {"metadata": {"namespace": "team", "name": "quota"}, "status": status}


A, B = grant("a", 60), grant("b", 40)


@pytest.mark.parametrize(
    ("before", "after", "faults"),
    [
        pytest.param(None, ledger(A, B), 0, id="exactly full"),
        pytest.param(ledger(A), ledger(A, grant("b", 41)), 1, id="one MiB over"),
        pytest.param(ledger(A, B), ledger(A, B, mib=50), 0, id="a card that shrank"),
        pytest.param(None, ledger(B, B), 1, id="an id twice"),
        pytest.param(None, ledger(A, grant("in", 60, reservation="a")), 0, id="a full reservation"),
        pytest.param(None, ledger(A, grant("in", 61, reservation="a")), 1, id="an overfull reservation"),
        pytest.param(
            ledger(A, grant("in", 9, reservation="a")), ledger(grant("in", 9, reservation="a")), 1, id="an orphan"
        ),
    ],
)
def test_overbooking(before, after, faults):
    assert len(audit.overbookings(after, before)) == faults


@pytest.mark.parametrize(
    ("books", "charges", "pods", "fault"),
    [
        (ledger(A), quota(a=60), [pod("a")], None),
        (ledger(A), quota(a=60), [], "does not claim it"),
        (ledger(A), quota(a=60), [pod("a", "Succeeded")], "does not claim it"),
        (ledger(A), quota(a=60), [pod("a", node="other")], "does not claim it"),
        (ledger(), quota(), [pod("a")], "lacks grant a"),
        (ledger(), quota(a=60), [], "charges 60 MiB for grant a, and 0 MiB are due"),
        (ledger(A), quota(), [pod("a")], "charges 0 MiB for grant a, and 60 MiB are due"),
        (ledger(nominations=[A]), quota(), [], "keeps a nomination"),
    ],
)
def test_leaks(books, charges, pods, fault):
    found = audit.leaks([books], [charges], pods, [])
    assert [fault in each for each in found] == ([True] if fault else [])


@pytest.mark.parametrize("module", [audit, auditor])
def test_it_shares_no_code_with_gpulease(module):
    nodes = ast.walk(ast.parse(Path(module.__file__).read_text()))
    imports = {ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)}
    assert {line for line in imports if "gpulease" in line or "tests" in line} <= {"from tests.support import audit"}
