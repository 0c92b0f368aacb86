"""The webhook, the admission policies and the CRDs' own rules, on the real API server."""

import json

import pytest

from gpulease.kube.api import LEASES, PODS, QUOTAS
from gpulease.kube.errors import ApiError, Forbidden
from gpulease.model.names import API_VERSION, CAPPED_SLOT_RESOURCE, GRANT_ID, MANAGED_LABEL, NODE_LABEL, SERVING_LABEL
from tests.support.cli import grant_role

SIZES = {
    "8Gi": 8192,
    "8192Mi": 8192,
    "1.5Gi": 1536,
    "0.1Gi": 103,
    "8 gib": 8192,
    "8GiB": 8192,
    "8192": 8192,
    "8G": 7630,
    "500M": 477,
    "50%": 40960,
}
SLIPS = [
    ({"memory": "8"}, "did you mean 8Gi?"),
    ({"memory": "500m"}, "did you mean 500Mi?"),
    ({"memory": "1,5Gi"}, "did you mean 1.5Gi?"),
    ({"memory": "0"}, "is zero"),
    ({"memory": "-8Gi"}, "did you mean 8Gi?"),
    ({"memory": "8192Gi"}, "more than 1 TiB for each GPU; did you mean 8192Mi?"),
    ({"memory": "150%"}, "more than a card"),
    ({"memory": "8Gi\x1b[2J"}, "U+001B"),
    ({"memroy": "8Gi"}, "did you mean gpulease.io/memory?"),
    ({"ttl": "2h"}, "does not say how much it needs"),
    ({"memory": "8Gi", "ttl": "2"}, "did you mean 2s, 2m or 2h?"),
    ({"gpus": "0.5"}, "for part of a card set memory"),
    ({"memory": "8Gi", "containers": "mian"}, "has no container 'mian'; it has 'main'"),
    ({"memory": "8Gi", "spec": {"nodeName": "some-node"}}, "spec.nodeName skips the scheduler"),
]


def apply(scene, *objects):
    manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    return scene.cluster.kubectl("apply", "--validate=false", "-f", "-", stdin=manifest)


def refusal(write, *arguments, **options):
    with pytest.raises(ApiError) as refused:
        write(*arguments, **options)
    return refused.value.message


def custom(kind, scene, **spec):
    return {
        "apiVersion": API_VERSION,
        "kind": kind,
        "metadata": {"name": "x", "namespace": scene.namespace},
        "spec": spec,
    }


def test_each_way_of_typing_a_size_gives_that_size(scene):
    scene.node("80Gi", "80Gi")
    result = apply(scene, *(scene.pod_body(text) for text in SIZES))
    assert result.returncode == 0, result.stderr
    assert result.stderr.splitlines() == [
        "Warning: gpulease.io/memory: '8G' is a decimal size, 7630 MiB; write 8Gi for the binary one",
        "Warning: gpulease.io/memory: '500M' is a decimal size, 477 MiB; write 500Mi for the binary one",
    ]
    pods = [pod.wait_running() for pod in scene.find(PODS)]
    assert {pod.annotations["gpulease.io/memory"]: sum(pod.devices.values()) for pod in pods} == SIZES


def test_each_slip_is_refused_at_kubectl_apply_with_its_fix(scene):
    result = apply(scene, *(scene.pod_body(**options) for options, _ in SLIPS))
    errors = result.stderr.splitlines()
    assert (result.returncode, len(errors), scene.find(PODS)) == (1, len(SLIPS), [])
    for error, (_, advice) in zip(errors, SLIPS, strict=True):
        assert advice in error and error.isprintable()


def test_an_admitted_pod_is_equipped_and_loses_a_forged_grant(scene):
    containers = [{"name": name, "image": "none"} for name in ("istio-proxy", "app")]
    body = scene.pod_body("1Gi", spec={"containers": containers}, annotations={GRANT_ID: "x"}, labels={NODE_LABEL: "x"})
    pod = scene.api.create(PODS, body, dry_run=True)
    proxy, app = pod["spec"]["containers"]
    assert pod["metadata"]["annotations"] == {"gpulease.io/memory": "1Gi", "grant.gpulease.io/wants-library": "cap"}
    assert pod["metadata"]["labels"] == {MANAGED_LABEL: "true", SERVING_LABEL: "true"}
    assert pod["spec"]["schedulerName"] == "gpulease-scheduler"
    assert app["resources"]["limits"] == {CAPPED_SLOT_RESOURCE: "1"}
    assert proxy["env"] == [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    assert {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"} in pod["spec"]["tolerations"]


def test_with_the_webhook_down_only_gpu_requests_are_refused(scene):
    scene.cluster.stop("webhook")
    assert scene.pod().get()["spec"]["schedulerName"] == "default-scheduler"
    assert "failed calling webhook" in refusal(scene.pod, "1Gi")
    assert "failed calling webhook" in refusal(scene.reservation, "1Gi")


@pytest.mark.parametrize(
    ("metadata", "complaint"),
    [
        ({"annotations": {"gpulease.io/memory": "2Gi"}}, "request .* cannot change"),
        ({"annotations": {"gpulease.io/ttl": None}}, "request .* cannot change"),
        ({"annotations": {"gpulease.io/gpus": "2"}}, "request .* cannot change"),
        ({"labels": {MANAGED_LABEL: None}}, "request .* cannot change"),
        ({"annotations": {"grant.gpulease.io/devices": "GPU-other"}}, "only gpulease writes"),
        ({"annotations": {GRANT_ID: None}}, "only gpulease writes"),
        ({"labels": {NODE_LABEL: "other"}}, "only gpulease writes"),
    ],
)
def test_not_even_an_admin_changes_a_request_or_a_grant(scene, metadata, complaint):
    scene.node("8Gi")
    pod = scene.running_pod("1Gi", ttl="1h")
    pod.patch({"metadata": {"annotations": {"note": "fine"}, "labels": {"team": "fine"}}})
    with pytest.raises(Forbidden, match=complaint):
        pod.patch({"metadata": metadata})


def test_an_ordinary_pod_cannot_gain_a_request_later(scene):
    with pytest.raises(Forbidden, match="create the pod again"):
        scene.pod().patch({"metadata": {"annotations": {"gpulease.io/memory": "1Gi"}}})


def test_an_editor_makes_reservations_but_no_pod_leases_statuses_or_quotas(scene):
    user = scene.cluster.api_as(grant_role(scene, "edit"))
    lease = user.create(LEASES, custom("GPULease", scene, memory="1Gi"))
    forged = custom("GPULease", scene, podRef={"name": "other", "uid": "1"})
    assert "only the gpulease operator" in refusal(user.create, LEASES, forged, dry_run=True)
    assert "forbidden" in refusal(user.replace, LEASES, lease | {"status": {"phase": "Active"}}, "status")
    assert "forbidden" in refusal(user.create, QUOTAS, custom("GPUQuota", scene, memory="1Ti"))


@pytest.mark.parametrize(
    ("resource", "kind", "spec", "advice"),
    [
        (LEASES, "GPULease", {"memory": "8"}, "spec.memory: '8' has no unit"),
        (LEASES, "GPULease", {"ttl": "1h"}, "set spec.memory (such as 8Gi) or spec.gpus"),
        (LEASES, "GPULease", {"gpus": 1, "ttl": "soon"}, "spec.ttl: 'soon' is not a duration"),
        (QUOTAS, "GPUQuota", {}, "set memory, leases or both"),
        (QUOTAS, "GPUQuota", {"memory": 8}, "did you mean 8Gi?"),
        (QUOTAS, "GPUQuota", {"memory": "500m"}, "did you mean 500Mi?"),
        (QUOTAS, "GPUQuota", {"leases": -1}, "greater than or equal to 0"),
    ],
)
def test_a_bad_lease_or_quota_is_refused(scene, resource, kind, spec, advice):
    assert advice in refusal(scene.create, resource, custom(kind, scene, **spec))


def test_a_reservation_can_be_applied_again_but_not_moved(scene):
    body = custom("GPULease", scene, memory="1Gi", tolerations=[{"key": "mine", "operator": "Exists"}])
    assert [apply(scene, body).returncode for _ in range(2)] == [0, 0]
    (lease,) = scene.find(LEASES)
    for change in ({"nodeSelector": {"a": "b"}}, {"models": ["T4"]}):
        assert "only memory, maxMemory, ttl, renewTime and parking can change" in refusal(lease.patch, {"spec": change})


def test_a_cordon_must_cover_something(scene):
    assert "set node to true or list UUIDs" in refusal(scene.node("8Gi").ledger.patch, {"spec": {"cordon": {}}})


def test_the_columns_answer_at_a_glance(scene):
    def rows(*arguments):
        return [row.split()[:-1] for row in scene.cluster.kubectl("get", *arguments).stdout.splitlines()]

    node, quota = scene.node("8Gi"), scene.quota("20Gi", leases=3)
    holder = scene.running_pod("6Gi", name="holder").lease.wait_active()
    waiter = scene.pod("4Gi", name="waiter").lease.wait_pending("WaitingForMemory")
    assert rows("gl", "-n", scene.namespace) == [
        ["NAME", "PHASE", "POD", "NODE", "GPUS", "MEMORY", "REASON", "AGE", "PARKED"],
        [holder.name, "Active", "holder", node.name, "1", "6Gi", "Granted"],
        [waiter.name, "Pending", "waiter", "1", "4Gi", "WaitingForMemory"],
    ]
    assert rows("gq", "-n", scene.namespace)[1] == [quota.name, "20Gi", "6144", "3", "1"]
    assert rows("gld", node.name)[1] == [node.name, "1", "8192", "6144", "1"]
