"""Which pods are capped, and what each of their containers is given under each delivery."""

import copy

import pytest

from gpulease.model import names
from gpulease.model.grant_annotations import size_annotations
from gpulease.model.parsing import request_from_annotations
from gpulease.model.request import InvalidRequest
from gpulease.model.team import Team
from gpulease.settings import Settings
from gpulease_webhook.pods import admit_foreign_pod
from gpulease_webhook.surroundings import Surroundings
from tests.unit.builders import grant, ledger

ON = Settings()
OFF = Settings(cap_default=False, cap_translated=False, parking_enabled=False)
TRANSLATED = Settings(cap_default=False)


def admitted(settings, limits=None, init=None, **request):
    return admitted_pod(settings, limits, init, **request)[0]["spec"]


def admitted_pod(settings, limits=None, init=None, team=None, runtime=None, **request):
    """And the warnings. The runtime class `gvisor` is sandboxed."""
    spec = {"containers": [{"name": "main", "resources": {"limits": dict(limits or {})}}], "initContainers": init or []}
    annotations = {f"gpulease.io/{key.replace('_', '-')}": value for key, value in request.items()}
    pod = {"metadata": {"annotations": annotations}, "spec": spec | ({"runtimeClassName": runtime} if runtime else {})}
    around = Surroundings(team, sandboxed_classes=["gvisor"])
    warnings = admit_foreign_pod(pod, settings, around)
    again = copy.deepcopy(pod)
    admit_foreign_pod(again, settings, around)
    assert again == pod
    return pod, warnings


def source_of(variable, container):
    (found,) = (each for each in container["env"] if each["name"] == variable)
    return found.get("value") or found["valueFrom"]["fieldRef"]["fieldPath"].split("'")[1]


@pytest.mark.parametrize(
    ("settings", "written", "capped"),
    [
        (OFF, {"memory": "8Gi"}, False),
        (OFF, {"memory": "8Gi", "cap": "True"}, True),
        (ON, {"memory": "50%"}, True),
        (ON, {"limits": {"nvidia.com/gpumem": "8000"}}, True),
        (ON, {"memory": "8Gi", "cap": "false"}, False),
        (ON, {"gpus": "1", "cap": "true"}, False),
        (ON, {"lease": "desk"}, True),
        (OFF, {"memory": "8Gi", "limits": {names.CAPPED_SLOT_RESOURCE: "9"}}, False),
        (OFF, {"limits": {"nvidia.com/gpumem": "3000"}}, False),
        (TRANSLATED, {"limits": {"nvidia.com/gpumem": "3000"}}, True),
        (TRANSLATED, {"limits": {"volcano.sh/vgpu-memory": "3000"}}, True),
        (TRANSLATED, {"limits": {"nvidia.com/gpumem": "3000"}, "cap": "false"}, False),
        (TRANSLATED, {"limits": {"aliyun.com/gpu-mem": "3"}}, False),
    ],
)
def test_who_is_capped(settings, written, capped):
    (main,) = admitted(settings, **written)["containers"]
    assert main["resources"]["limits"] == {names.CAPPED_SLOT_RESOURCE if capped else names.SLOT_RESOURCE: "1"}
    expected = names.GRANT_CAPPED_FRACTION if capped else names.GRANT_MEMORY_FRACTION
    assert source_of("GPULEASE_MEMORY_FRACTION", main) == expected


def test_an_init_container_runs_uncapped_and_sizes_itself_by_the_whole_card():
    init = [{"name": "load"}, {"name": "side", "restartPolicy": "Always"}]
    load, side = admitted(ON, init=init, memory="8Gi", containers="load,side,main")["initContainers"]
    assert (source_of("GPULEASE_MEMORY_FRACTION", load), "resources" in load) == (names.GRANT_MEMORY_FRACTION, False)
    assert source_of("GPULEASE_MEMORY_FRACTION", side) == names.GRANT_CAPPED_FRACTION


@pytest.mark.parametrize("delivery", ["cdi", "devices"])
def test_without_nvidias_runtime(delivery):
    settings = Settings(delivery=delivery, driver_dir="/driver", runtime_class_name="nvidia")
    spec = admitted(settings, init=[{"name": "fetch"}], memory="8Gi")
    assert "runtimeClassName" not in spec and source_of("NVIDIA_VISIBLE_DEVICES", spec["containers"][0]) == "void"
    with pytest.raises(InvalidRequest, match=r"init container 'load' .* restartPolicy: Always"):
        admitted(settings, init=[{"name": "load"}], memory="8Gi", containers="load,main")


@pytest.mark.parametrize(
    ("gib", "context_mib", "of_card", "of_grant"),
    [(8, 768, "0.0906", "0.9062"), (1, 768, "0.0062", "0.5"), (8, 0, "0.1", "1.0")],
)
def test_the_fraction_leaves_room_for_cudas_own_memory(gib, context_mib, of_card, of_grant):
    written = size_annotations(grant("p", gib), ledger([80]), context_mib, capped=True)
    assert (written[names.GRANT_MEMORY_FRACTION], written[names.GRANT_CAPPED_FRACTION]) == (of_card, of_grant)


PARKING = Settings(cap_default=False, cap_translated=False)


@pytest.mark.parametrize(
    ("settings", "written", "limit", "expected"),
    [
        (PARKING, {"memory": "8Gi"}, None, ("8192Mi", None)),
        (PARKING, {"memory": "8Gi", "gpus": "2"}, "1.5Gi", ("16384Mi", "17920Mi")),
        (PARKING, {"memory": "1Gi"}, "1G", ("1024Mi", "2073741824")),
        (PARKING, {"memory": "50%"}, "1Gi", (None, "1Gi")),
        (PARKING, {"gpus": "1"}, None, (None, None)),
        (PARKING, {"memory": "1Gi", "lease": "desk"}, None, (None, None)),
        (OFF, {"memory": "8Gi", "lease": "desk"}, "1Gi", (None, "1Gi")),
    ],
)
def test_parking_brings_the_cap_and_adds_the_grant_to_the_ram_once(settings, written, limit, expected):
    resources = admitted(settings, limit and {"memory": limit}, park="true", **written)["containers"][0]["resources"]
    assert names.CAPPED_SLOT_RESOURCE in resources["limits"]
    assert (resources["requests"].get("memory"), resources["limits"].get("memory")) == expected


def test_the_pods_own_ram_grows_with_its_containers_and_the_author_is_told():
    own = {"requests": {"memory": "2Gi"}, "limits": {"memory": "4Gi"}}
    annotations = {"gpulease.io/memory": "1Gi", "gpulease.io/park": "true"}
    pod = {"metadata": {"annotations": annotations}, "spec": {"containers": [{"name": "a"}], "resources": own}}
    assert ["1Gi of RAM was added to container a" in each for each in admit_foreign_pod(pod, PARKING)] == [True]
    assert admit_foreign_pod(pod, PARKING) == []
    assert own == {"requests": {"memory": "3072Mi"}, "limits": {"memory": "5120Mi"}}


@pytest.mark.parametrize(
    ("written", "complaint"), [({"cap": "false"}, "needs the cap"), ({"containers": "setup,main"}, "without the cap")]
)
def test_what_parking_could_not_stop_is_refused(written, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        admitted(PARKING, init=[{"name": "setup"}], memory="1Gi", park="true", **written)


TEAM_THAT_PARKS = Team.from_json(
    {"metadata": {"name": "t", "uid": "t", "resourceVersion": "1"}, "spec": {"defaults": {"park": True}}}
)
HAMI = {"limits": {"nvidia.com/gpumem": "3000"}}
SMALL, YIELDS = {"memory": "1Gi"}, {"yield_when_idle": "1m"}
# The settings and the pod; then what it needs of its node, and what it wants the library for.
WISHES = {
    "nothing": (OFF, SMALL, (), None),
    "its own cap": (OFF, SMALL | {"cap": "true"}, ("cap",), "cap"),
    "the chart's cap": (ON, SMALL, (), "cap"),
    "a translated cap": (TRANSLATED, HAMI, (), "cap"),
    "its own cap, translated": (TRANSLATED, HAMI | {"cap": "true"}, ("cap",), "cap"),
    "its own parking": (PARKING, SMALL | {"park": "true"}, ("cap", "park"), "cap"),
    "its team's parking": (PARKING, SMALL | {"team": TEAM_THAT_PARKS}, (), "cap"),
    "its own and its team's": (PARKING, SMALL | {"team": TEAM_THAT_PARKS, "park": "true"}, ("cap", "park"), "cap"),
    "two defaults": (TRANSLATED, HAMI | {"team": TEAM_THAT_PARKS}, (), "cap"),
    "a default on an instance": (ON, SMALL | {"models": "1g.10gb"}, (), "cap"),
    "an instance or a card": (ON, SMALL | {"models": "1g.10gb,T4", "cap": "true"}, ("cap",), "cap"),
    "a gang is never parked": (OFF, SMALL | {"park": "true", "gang": "g", "gang_size": "2"}, ("cap",), "cap"),
    "it yields": (ON, SMALL | YIELDS | {"cap": "false"}, (), "idleness"),
    "whole cards that yield": (ON, YIELDS | {"gpus": "1"}, (), "idleness"),
    "its reservation may yield": (OFF, {"lease": "desk"}, (), "idleness"),
}


@pytest.mark.parametrize(("settings", "written", "needs", "purpose"), WISHES.values(), ids=WISHES)
def test_what_the_scheduler_is_told(settings, written, needs, purpose):
    pod, _ = admitted_pod(settings, **written)
    annotations, limits = pod["metadata"]["annotations"], pod["spec"]["containers"][0]["resources"]["limits"]
    assert (request_from_annotations(annotations).needs, annotations.get(names.GRANT_WANTS_LIBRARY)) == (needs, purpose)
    assert (names.CAPPED_SLOT_RESOURCE in limits) == bool(purpose)


@pytest.mark.parametrize(
    ("settings", "written", "complaint"),
    [
        (PARKING, {"cap": "true", "models": "1g.10gb,A100 MIG 3g.20gb"}, "MIG instance.* remove gpulease.io/cap,"),
        (PARKING, {"park": "true", "uuids": "MIG-1,mig-2"}, "MIG instance.* remove gpulease.io/park,"),
        (PARKING, {"cap": "true", "park": "true", "runtime": "gvisor"}, "'gvisor'.* remove .*cap and .*park,"),
        (Settings(runtime_class_name="gvisor"), {"cap": "true"}, "under the runtime class 'gvisor'"),
        (OFF, {"park": "true"}, "parking is off.* parking.enabled"),
    ],
)
def test_what_no_node_could_serve_is_refused_with_the_fix(settings, written, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        admitted(settings, memory="1Gi", **written)


def test_a_sandboxed_pod_gets_no_default_and_is_told():
    settings = Settings()
    pod, warnings = admitted_pod(settings, team=TEAM_THAT_PARKS, runtime="gvisor", **SMALL, **YIELDS)
    (main,) = pod["spec"]["containers"]
    assert main["resources"]["requests"] == {names.SLOT_RESOURCE: "1"}
    assert source_of("GPULEASE_MEMORY_FRACTION", main) == names.GRANT_MEMORY_FRACTION
    assert [line.partition(",")[0] for line in warnings] == [
        "the pod runs without the cap",
        "the pod never yields when idle",
    ]
