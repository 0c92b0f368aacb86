"""Which gang a new pod is in, in gpulease's words and in other tools'."""

import copy
from pathlib import Path

import pytest

from gpulease.model import names
from gpulease.model.request import InvalidRequest
from gpulease.settings import Settings
from gpulease_webhook.gangs import MARKERS
from gpulease_webhook.pods import admit_foreign_pod, admit_pod

GPU, SIZE = {"gpulease.io/memory": "1Gi"}, {names.GANG_SIZE: "4"}
JOB = {"kind": "Job", "name": "train", "uid": "uid-1", "controller": True}
READING, IGNORING = Settings(cap_default=False), Settings(gang_other_markers=False)
LWS = "leaderworkerset.sigs.k8s.io/"
FOREIGN = [
    ({"labels": {"scheduling.x-k8s.io/pod-group": "g"}}, "", "coscheduling/g"),
    ({"annotations": {"scheduling.k8s.io/group-name": "g"}}, "", "volcano/g"),
    ({"annotations": {"scheduling.volcano.sh/group-name": "g"}}, "", "volcano/g"),
    ({"annotations": {"pod-group-name": "g"}}, "", "kai/g"),
    (
        {"labels": {LWS + "group-key": "k", LWS + "name": "s"}, "annotations": {LWS + "size": "3"}},
        "3",
        "leaderworkerset/s",
    ),
    (
        {
            "labels": {"kueue.x-k8s.io/pod-group-name": "g"},
            "annotations": {"kueue.x-k8s.io/pod-group-total-count": "2"},
        },
        "2",
        "",
    ),
    ({"annotations": {"kueue.x-k8s.io/pod-group-name": "g", "kueue.x-k8s.io/pod-group-total-count": "2"}}, "2", ""),
    ({"spec": {"schedulingGroup": {"podGroupName": "g"}}}, "", "kubernetes/g"),
]


def admitted(ours, settings=READING, *, annotations=None, labels=None, owner=None, spec=None, admit=admit_pod):
    """The pod and its warnings. The webhook's second entry then sees it too, and must change nothing."""
    metadata = {"annotations": ours | (annotations or {}), "labels": dict(labels or {})}
    metadata["ownerReferences"] = [owner] if owner else []
    pod = {"metadata": metadata, "spec": {"containers": [{"name": "main"}], **copy.deepcopy(spec or {})}}
    warnings = admit(pod, settings)
    again = copy.deepcopy(pod)
    admit_pod(again, settings)
    assert again == pod
    return pod, warnings


def gang_of(pod):
    written, gated = pod["metadata"]["annotations"], {"name": names.GANG_GATE} in pod["spec"].get("schedulingGates", ())
    assert gated == (names.GRANT_GANG in written)
    return [written.get(key, "") for key in (names.GRANT_GANG, names.GRANT_GANG_SIZE, names.GRANT_GANG_SOURCES)]


def test_a_controller_names_the_gang_and_a_name_joins_controllers():
    def name(ours, **owner):
        return gang_of(admitted(GPU | SIZE | ours, owner=JOB | owner)[0])[0]

    assert gang_of(admitted(GPU | {names.GANG_SIZE: " 4\n"}, owner=JOB)[0]) == [name({}), "4", "completions/train"]
    assert name({}).startswith("train-") and name({}) != name({}, uid="uid-2")
    assert name({names.GANG: "My Run"}) == name({names.GANG: " My Run "}, uid="uid-2") != name({names.GANG: "my run"})
    assert name({names.GANG: "My Run"}).startswith("my-run-") and name({names.GANG: "学习"}).startswith("gang-")


def test_a_member_without_a_gpu_is_gated_and_gets_no_slot():
    pod, _ = admitted(SIZE, owner=JOB, spec={"schedulingGates": [{"name": "other"}]})
    assert pod["spec"] == {
        "containers": [{"name": "main"}],
        "schedulingGates": [{"name": "other"}, {"name": names.GANG_GATE}],
        "schedulerName": "gpulease-scheduler",
    }
    assert pod["metadata"]["labels"] == {names.MANAGED_LABEL: "true"}


@pytest.mark.parametrize("ours", [GPU, GPU | {names.GANG_SIZE: "1"}])
def test_a_copy_that_is_in_no_gang_loses_the_gate_and_the_place(ours):
    copied = {names.GRANT_GANG: "old", names.GRANT_PLACE: "a-0"}
    pod, _ = admitted(ours, annotations=copied, owner=JOB, spec={"schedulingGates": [{"name": names.GANG_GATE}]})
    assert (gang_of(pod), pod["metadata"]["annotations"]) == (["", "", ""], ours)


@pytest.mark.parametrize(
    ("ours", "options", "advice"),
    [
        *(({names.GANG_SIZE: size}, {"owner": JOB}, "from 1 to 512") for size in ("", "0", "2.5", "four", "513")),
        (SIZE, {}, "no controller to name its gang"),
        ({names.GANG: "g"}, {}, "add gpulease.io/gang-size"),
        (SIZE | {names.GANG: " "}, {}, "write a name"),
        (SIZE | {"gpulease.io/lease": "desk"}, {"owner": JOB}, "reserves its own room"),
        (GPU | {"gpulease.io/gangsize": "4"}, {}, "did you mean gpulease.io/gang-size"),
        (GPU, {"labels": SIZE}, "written as a label"),
        (SIZE, {"owner": JOB, "spec": {"nodeName": "n"}}, "skips the scheduler"),
        (
            SIZE,
            {"owner": JOB, "spec": {"containers": [{"name": "c", "resources": {"limits": {"nvidia.com/gpu": "1"}}}]}},
            "add the annotation gpulease.io/gpus",
        ),
    ],
)
def test_what_could_never_start_is_refused_with_the_fix(ours, options, advice):
    with pytest.raises(InvalidRequest, match=advice):
        admitted(ours, **options)


@pytest.mark.parametrize(("marker", "size", "source"), FOREIGN)
def test_other_markers_make_a_gang_or_a_warning(marker, size, source):
    worker, head = admitted(GPU, **marker)[0], admitted({}, admit=admit_foreign_pod, **marker)[0]
    assert gang_of(worker)[1:] == [size, source] and gang_of(worker)[0] == gang_of(head)[0] != ""
    assert gang_of(admitted({}, **marker)[0])[0] == "", "it asks for no GPU, and its namespace does not translate"
    pod, (warning,) = admitted(GPU, IGNORING, **marker)
    assert gang_of(pod)[0] == "" and "starts by itself" in warning
    assert gang_of(admitted(GPU | SIZE, IGNORING, **marker)[0])[:2] == [gang_of(worker)[0], "4"]


def test_the_owner_is_asked_for_a_pod_of_a_scheduler_that_would_ask_it():
    pod, _ = admitted(GPU, owner=JOB, spec={"schedulerName": "volcano"})
    assert gang_of(pod)[1:] == ["", "Job/train completions/train"]


def test_a_gang_is_told_that_it_neither_parks_nor_yields():
    offers = {"gpulease.io/park": "true", "gpulease.io/yield-when-idle": "1m"}
    _, warnings = admitted(GPU | SIZE | offers, Settings(parking_enabled=True), owner=JOB)
    assert [each.partition(" has no effect in a gang")[0] for each in warnings] == list(offers)


def test_the_webhook_configuration_knows_every_marker():
    template = (Path(__file__).parents[2] / "charts/gpulease/templates/webhook-configuration.yaml").read_text()
    assert [key for _, key, *_ in MARKERS if f"'{key}'" not in template] == []
