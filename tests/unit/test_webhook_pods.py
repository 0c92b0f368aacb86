"""Pods go through the real wire format, and the patch is applied by an independent library."""

import base64
import json

import jsonpatch
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulease.settings import Settings
from gpulease_webhook.pods import admit_foreign_pod, admit_pod
from gpulease_webhook.review import answer

TOLERATION = {"key": "nvidia.com/gpu", "operator": "Exists", "value": ""}
SETTINGS = Settings(tolerations=[TOLERATION], runtime_class_name="nvidia", cap_default=False, cap_translated=False)
MEMORY = {"gpulease.io/memory": "8Gi"}
VOID = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]


class Refused(Exception):
    pass


def container(name="main", limits=None, **fields):
    return {"name": name, "resources": {"limits": dict(limits), "requests": dict(limits)} if limits else {}, **fields}


def sidecar(name, limits=None):
    return container(name, limits, restartPolicy="Always")


def pod(annotations=None, *containers, labels=None, **spec):
    metadata = {key: value for key, value in {"annotations": annotations, "labels": labels}.items() if value}
    return {"metadata": metadata, "spec": {"containers": list(containers) or [container()], **spec}}


def admitted(sent, admit=admit_pod, config=SETTINGS):
    review = {"request": {"uid": "1", "object": sent}}
    response = answer(review, lambda admission: admit(admission.new, config))["response"]
    if not response["allowed"]:
        raise Refused(response["status"]["message"])
    patch = json.loads(base64.b64decode(response["patch"])) if "patch" in response else []
    return jsonpatch.apply_patch(sent, patch), response.get("warnings", [])


def every(result):
    return [*result["spec"].get("initContainers", []), *result["spec"]["containers"]]


def seeing(result):
    return [each["name"] for each in every(result) if each["env"][:1] != VOID]


def with_slot(result):
    return [each["name"] for each in every(result) if "gpulease.io/slot" in each["resources"].get("limits", {})]


def request_of(result):
    return {key.removeprefix("gpulease.io/"): value for key, value in result["metadata"]["annotations"].items()}


def test_a_requesting_pod_is_prepared():
    own = [{"name": "ARGS", "value": "$(GPULEASE_MEMORY_MIB)"}, {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]
    result, warnings = admitted(pod(MEMORY, container(env=own), schedulerName="default-scheduler"))
    assert warnings == []
    assert result["metadata"]["labels"] == {"gpulease.io/managed": "true", "gpulease.io/serving": "true"}
    assert result["spec"]["schedulerName"] == "gpulease-scheduler"
    assert result["spec"]["runtimeClassName"] == "nvidia"
    assert result["spec"]["tolerations"] == [{"key": "nvidia.com/gpu", "operator": "Exists"}]
    *ours, last = result["spec"]["containers"][0]["env"]
    assert last == own[0]
    assert {each["name"]: each["valueFrom"]["fieldRef"]["fieldPath"] for each in ours} == {
        "NVIDIA_VISIBLE_DEVICES": "metadata.annotations['grant.gpulease.io/visible-devices']",
        "GPULEASE_DEVICES": "metadata.annotations['grant.gpulease.io/devices']",
        "GPULEASE_MEMORY_MIB": "metadata.annotations['grant.gpulease.io/memory-mib']",
        "GPULEASE_MEMORY_FRACTION": "metadata.annotations['grant.gpulease.io/memory-fraction']",
    }


@pytest.mark.parametrize(
    ("annotations", "see", "slots"),
    [
        ({}, ["a"], ["a"]),
        ({"kubectl.kubernetes.io/default-container": "b"}, ["b"], ["b"]),
        ({"kubectl.kubernetes.io/default-container": "gone"}, ["a"], ["a"]),
        ({"gpulease.io/containers": "a,b"}, ["a", "b"], ["a", "b"]),
        ({"gpulease.io/containers": "init,b"}, ["init", "b"], ["b"]),
        ({"gpulease.io/containers": "side"}, ["side"], ["side"]),
        ({"gpulease.io/containers": "init"}, ["init"], ["a"]),
    ],
)
def test_which_containers_see_the_gpus(annotations, see, slots):
    apps = container("istio-proxy"), container("a"), container("b")
    inits = [container("init", {"gpulease.io/slot": "3"}), sidecar("side")]
    result, _ = admitted(pod(MEMORY | annotations, *apps, initContainers=inits))
    assert (seeing(result), with_slot(result)) == (see, slots)


def test_a_container_injected_in_front_does_not_take_the_gpus():
    first, _ = admitted(pod(MEMORY))
    first["spec"]["containers"].insert(0, container("injected"))
    second, _ = admitted(first)
    assert seeing(second) == with_slot(second) == ["main"]


def test_a_copy_of_a_running_pod_loses_the_grant():
    fresh, _ = admitted(pod(MEMORY))
    running = json.loads(json.dumps(fresh))
    running["metadata"]["annotations"] |= {"grant.gpulease.io/id": "1", "grant.gpulease.io/anything": "x"}
    running["metadata"]["labels"]["gpulease.io/node"] = "a"
    assert admitted(running) == (fresh, [])


def test_a_pod_without_a_request_only_loses_what_it_forged():
    labels = {"gpulease.io/managed": "true", "gpulease.io/node": "a", "app": "x"}
    result, _ = admitted(pod({"grant.gpulease.io/id": "1"}, labels=labels, nodeName="a"))
    assert result["metadata"] == {"annotations": {}, "labels": {"app": "x"}}
    assert result["spec"] == {"containers": [container()], "nodeName": "a"}


def test_warnings():
    _, warnings = admitted(pod({"gpulease.io/memory": "8G"}, schedulerName="volcano", runtimeClassName="kata"))
    for warning, part in zip(warnings, ["7630 MiB", "'volcano' was replaced", "'kata' was kept"], strict=True):
        assert part in warning


def test_an_nvidia_limit_beside_a_request_is_its_number_of_cards():
    result, _ = admitted(pod(MEMORY, container("a"), container("b", {"nvidia.com/gpu": "2"})))
    assert request_of(result) == {"memory": "8Gi", "gpus": "2", "containers": "b"}
    assert "nvidia.com/gpu" not in json.dumps(result["spec"]["containers"])


@pytest.mark.parametrize(
    ("sent", "advice"),
    [
        (pod(MEMORY, nodeName="a"), "spec.nodeName skips the scheduler"),
        (pod(MEMORY | {"gpulease.io/containers": "mian"}), "no container 'mian'; it has 'main'"),
        (pod(labels=MEMORY), "move it to metadata.annotations"),
        (pod({"gpulease.io/gpus": "1"}, container(limits={"nvidia.com/gpu": "2"})), "keep one"),
        (pod(MEMORY, container(limits={"nvidia.com/gpumem": "3k"})), "gpulease.io/translate=true"),
        ({"metadata": {"annotations": MEMORY}, "spec": {"containers": None}}, "no containers"),
    ],
)
def test_refusals(sent, advice):
    with pytest.raises(Refused, match=advice):
        admitted(sent)


def limited(limits, annotations=None):
    return pod(annotations, container(limits=limits))


def hami(name, mib, make=container):
    return make(name, {"nvidia.com/gpu": "1", "nvidia.com/gpumem": str(mib)})


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (limited({"nvidia.com/gpu": "2"}), {"gpus": "2"}),
        (
            limited({"nvidia.com/gpu": "2", "nvidia.com/gpumem": "3k", "nvidia.com/gpucores": "30"}),
            {"memory": "3000Mi", "gpus": "2", "compute": "30"},
        ),
        (
            limited({"nvidia.com/gpumem": "4Ki", "nvidia.com/gpucores": "100"}),
            {"memory": "4Gi", "gpus": "1", "compute": "100"},
        ),
        (limited({"nvidia.com/gpumem": "4Ki"}), {"memory": "4Gi", "gpus": "1"}),
        (limited({"nvidia.com/gpumem": "3e3"}), {"memory": "3000Mi", "gpus": "1"}),
        (limited({"nvidia.com/gpumem-percentage": "50"}), {"memory": "50%", "gpus": "1"}),
        (
            limited(
                {"nvidia.com/gpu": "1"},
                {
                    "nvidia.com/use-gputype": "A100,V100",
                    "nvidia.com/nouse-gputype": "PCIE",
                    "nvidia.com/use-gpuuuid": "GPU-a",
                    "nvidia.com/nouse-gpuuuid": "GPU-b",
                    "hami.io/gpu-scheduler-policy": "binpack",
                },
            ),
            {
                "gpus": "1",
                "models": "A100,V100",
                "exclude-models": "PCIE",
                "uuids": "GPU-a",
                "exclude-uuids": "GPU-b",
                "policy": "pack",
            },
        ),
        (
            limited({"volcano.sh/vgpu-number": "2", "volcano.sh/vgpu-memory": "1024", "volcano.sh/vgpu-cores": "5"}),
            {"memory": "1Gi", "gpus": "2", "compute": "5"},
        ),
        (limited({"aliyun.com/gpu-mem": "3"}), {"memory": "3Gi", "gpus": "1"}),
        (limited({"volcano.sh/gpu-number": "2"}), {"gpus": "2"}),
        (limited({"volcano.sh/vgpu-memory-percentage": "30"}), {"memory": "30%", "gpus": "1"}),
        (pod({"gpu-memory": "2000"}), {"memory": "2000Mi", "gpus": "1"}),
        (pod({"gpu-fraction": "0.07", "gpu-fraction-num-devices": "2"}), {"memory": "7%", "gpus": "2"}),
        (limited({"nvidia.com/gpu": "1"}, MEMORY), {"memory": "8Gi", "gpus": "1"}),
    ],
)
def test_translation(sent, expected):
    result, warnings = admitted(sent, admit_foreign_pod)
    assert request_of(result) | {"containers": "main"} == expected | {"containers": "main"}
    assert result["spec"]["containers"][0]["resources"]["requests"] == {"gpulease.io/slot": "1"}
    assert warnings[0].startswith("translated ")
    assert admitted(result, admit_foreign_pod) == (result, [])


@pytest.mark.parametrize(
    ("inits", "memory"),
    [
        ([], "3000Mi"),
        ([hami("side", 500, sidecar)], "3500Mi"),
        ([hami("one", 2500), hami("two", 2500)], "3000Mi"),
        ([hami("big", 4000), hami("side", 500, sidecar)], "4000Mi"),
        ([hami("side", 500, sidecar), hami("big", 4000)], "4500Mi"),
    ],
)
def test_containers_add_up_and_init_containers_count_at_their_peak(inits, memory):
    sent = pod(None, hami("a", 1000), hami("b", 2000), container("log"), initContainers=inits)
    result, _ = admitted(sent, admit_foreign_pod)
    assert (request_of(result)["memory"], request_of(result)["gpus"]) == (memory, "1")
    assert seeing(result) == [*(each["name"] for each in inits), "a", "b"]


def test_whole_cards_add_up_to_more_cards():
    sent = pod(None, container("a", {"nvidia.com/gpu": "1"}), container("b", {"nvidia.com/gpu": "2"}))
    result, warnings = admitted(sent, admit_foreign_pod)
    assert request_of(result) == {"gpus": "3", "containers": "a,b", "split": "a=1,b=2"}
    assert len(warnings) == 1
    shared, warnings = admitted(sent | {"metadata": {"annotations": MEMORY}})
    assert "split" not in request_of(shared) and "sees all of its cards" in warnings[1]


@pytest.mark.parametrize(
    ("written", "policy", "warned"),
    [
        ("spread", "spread", 0),
        ("topology-aware", "pack", 0),
        ("numa, Spread", "spread", 0),
        ("mutex,binpack", "spread", 1),
    ],
)
def test_hamis_policies_come_as_near_as_they_can(written, policy, warned):
    result, warnings = admitted(
        limited({"nvidia.com/gpu": "1"}, {"hami.io/gpu-scheduler-policy": written}), admit_foreign_pod
    )
    assert (request_of(result)["policy"], len(warnings)) == (policy, 1 + warned)


def test_an_amount_wins_over_a_percentage_with_a_warning():
    result, warnings = admitted(
        limited({"nvidia.com/gpumem": "1k", "nvidia.com/gpumem-percentage": "5"}), admit_foreign_pod
    )
    assert request_of(result)["memory"] == "1000Mi" and "gpumem-percentage has no effect" in warnings[1]


@pytest.mark.parametrize(
    ("written", "advice"),
    [
        ({"gpus": "2", "split": "a=1,b=2"}, "add up to more"),
        ({"memory": "4Gi", "split": "a=1x3Gi,b=1x2Gi"}, "add up to more"),
        ({"memory": "4Gi", "split": "a=1x50%,b=1x2Gi"}, "same unit"),
        ({"gpus": "2", "split": "a=1,a=1x1Gi"}, "same unit"),
        ({"gpus": "2", "split": "a"}, "CONTAINER=CARDS"),
        ({"gpus": "2", "split": "a=1,c=1"}, "no container 'c'"),
        ({"gpus": "2", "split": "a=1", "containers": "b"}, "see 'b'"),
    ],
)
def test_a_split_that_cannot_hold_is_refused(written, advice):
    with pytest.raises(Refused, match=advice):
        admitted(pod({f"gpulease.io/{key}": value for key, value in written.items()}, container("a"), container("b")))


def test_units_are_settings():
    result, _ = admitted(limited({"aliyun.com/gpu-mem": "3"}), admit_foreign_pod, Settings(gpushare_memory_unit_mib=10))
    assert request_of(result)["memory"] == "30Mi"


def test_a_limit_of_zero_stays_an_ordinary_pod():
    result, warnings = admitted(limited({"nvidia.com/gpu": "0"}), admit_foreign_pod)
    assert (result["metadata"], warnings) == ({}, [])
    assert "schedulerName" not in result["spec"]

    assert result["spec"]["containers"][0]["env"] == VOID


@pytest.mark.parametrize(
    ("sent", "advice"),
    [
        (limited({"nvidia.com/mig-small": "1"}), "names no MIG profile"),
        (limited({"nvidia.com/mig-1g.5gb": "1", "nvidia.com/mig-2g.10gb": "1"}), "of one profile"),
        (limited({"nvidia.com/gpu": "1", "nvidia.com/priority": "1"}), "nothing like 'nvidia.com/priority'"),
        (limited({"nvidia.com/gpu": "1"}, {"nvidia.com/vgpu-mode": "mig"}), "nvidia.com/vgpu-mode"),
        (limited({"nvidia.com/gpu": "500m"}), "not a whole number"),
        (limited({"nvidia.com/gpumem": "8Gi"}), "counts units of 1 MiB"),
        (limited({"nvidia.com/gpu.shared": "1"}), "annotation gpulease.io/memory"),
        (limited({"volcano.sh/gpu-other": "1"}), "nothing like 'volcano.sh/gpu-other'"),
        (pod({"gpu-memory": "1000", "gpu-fraction": "0.5"}), "keep one"),
        (limited({"nvidia.com/gpumem-percentage": "150"}), "after translating nvidia.com/gpumem-percentage"),
        (limited({"nvidia.com/gpumem": "3k"}, MEMORY), "gpulease.io/memory is '8Gi'"),
        (limited({"nvidia.com/gpu": "1"}, {"gpu-memory": "2000"}), "both size the pod"),
        (pod({"gpu-fraction": "50"}), "between 0 and 1"),
        (pod({"gpu-fraction": "0"}), "is zero"),
        (pod({"gpu-memory": "1e999999999"}), "not a number"),
        (pod({"gpu-fraction-num-devices": "2"}), "gives no size"),
        (pod(None, hami("a", 100), container("b", {"nvidia.com/gpu": "1"})), "ask in the same way"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(sent, advice):
    with pytest.raises(Refused, match=advice):
        admitted(sent, admit_foreign_pod)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(["init", "sidecar", "app"]), st.booleans(), st.integers(0, 2)), max_size=5),
    st.sampled_from([admit_pod, admit_foreign_pod]),
)
def test_any_pod_reaches_the_extender_and_a_second_pass_changes_nothing(shapes, admit):
    apps, inits, named = [container()], [], []
    for index, (kind, is_named, cards) in enumerate(shapes):
        made = (sidecar if kind == "sidecar" else container)(
            f"{kind}-{index}", cards and {"nvidia.com/gpu": str(cards)}
        )
        (apps if kind == "app" else inits).append(made)
        named += [made["name"]] * is_named
    annotations = MEMORY | ({"gpulease.io/containers": ",".join(named)} if named else {})
    result, _ = admitted(pod(annotations, *apps, initContainers=inits), admit)
    assert with_slot(result) and not any(name.startswith("init") for name in with_slot(result))
    assert set(named) <= set(seeing(result))
    assert admitted(result, admit) == (result, [])


@pytest.mark.parametrize(
    ("limits", "annotations", "meant"),
    [
        ({"nvidia.com/mig-1g.10gb": "2"}, None, {"gpus": "2", "models": "1g.10gb"}),
        ({"nvidia.com/mig-1g.10gb.me": "1"}, None, {"gpus": "1", "models": "1g.10gb+me"}),
        ({"nvidia.com/gpu": "2"}, {"nvidia.com/numa-bind": "true"}, {"gpus": "2", "link": "numa"}),
    ],
)
def test_mig_resources_and_numa_binding_translate(limits, annotations, meant):
    result, _ = admitted(limited(limits, annotations), admit_foreign_pod)
    assert meant.items() <= request_of(result).items()
