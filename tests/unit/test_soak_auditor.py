"""The soak's auditor tells holdings that overlap from those that follow each other."""

import pytest

from tests.soak.auditor import Auditor


def ledger(version, *ids, parked=()):
    grants = [{"id": id, "devices": [{"uuid": "GPU-0", "memoryMiB": int(id not in parked)}]} for id in ids]
    status = {"gpus": [{"uuid": "GPU-0", "memoryMiB": 100}], "grants": grants}
    return {"metadata": {"name": "node", "resourceVersion": str(version)}, "status": status}


def hold(auditor, name, mib, start, end, annotations=()):
    notes = {"id": name, "devices": "GPU-0", "memory-mib": str(mib)}
    metadata = {"name": name, "uid": name, "namespace": "team", "resourceVersion": str(start)}
    metadata["annotations"] = {f"grant.gpulease.io/{key}": value for key, value in notes.items()} | dict(annotations)
    pod = {"metadata": metadata, "spec": {"nodeName": "node"}}
    auditor.pod_changed(None, pod, start)
    auditor.pod_changed(pod, None, end)


@pytest.mark.parametrize(
    ("second_start", "mib", "limits", "fault"),
    [
        (21, 60, (100, 1), None),
        (19, 50, (100, 2), None),
        (19, 60, (200, 2), "120 MiB of pods on card GPU-0 at version 19"),
        (19, 50, (99, 2), "100 MiB in team"),
        (19, 50, (100, 1), "2 leases in team"),
    ],
)
def test_limits_are_judged_at_every_version(second_start, mib, limits, fault):
    auditor = Auditor()
    auditor.ledger_changed(None, ledger(1, "first", "second"))
    hold(auditor, "first", mib, 10, 20)
    hold(auditor, "second", mib, second_start, 30)
    assert [fault in each for each in auditor.faults({"team": limits}, ())] == ([True] if fault else [])


@pytest.mark.parametrize(("released_at", "faults"), [(21, 0), (19, 1)])
def test_a_grant_must_outlive_its_pod(released_at, faults):
    auditor = Auditor()
    auditor.ledger_changed(None, ledger(1, "pod"))
    auditor.ledger_changed(None, ledger(released_at))
    hold(auditor, "pod", 1, 10, 20)
    assert len(auditor.faults({}, ())) == faults


@pytest.mark.parametrize(("parked", "faults"), [(["first"], 0), ([], 1)])
def test_a_parked_pod_holds_nothing(parked, faults):
    auditor = Auditor()
    auditor.ledger_changed(None, ledger(16, "first", "second", parked=parked))
    hold(auditor, "first", 60, 10, 20, {"gpulease.io/park": "true"})
    hold(auditor, "second", 60, 15, 30)
    assert len(auditor.faults({}, ())) == faults
