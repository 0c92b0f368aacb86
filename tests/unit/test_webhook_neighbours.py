"""Admission of the pods of Kueue, JobSet and DRA, and of other tools' priorities."""

import contextlib
import copy

import pytest

from gpulease.model import names
from gpulease.model.request import InvalidRequest
from gpulease.settings import Settings
from gpulease_webhook.kueue import Uncounted
from gpulease_webhook.pods import admit_foreign_pod, admit_pod
from gpulease_webhook.queued import admit_queued
from gpulease_webhook.references import References
from gpulease_webhook.surroundings import Surroundings

SETTINGS = Settings()
MEMORY, GPUS = "gpulease.io/memory", "gpulease.io/gpus"
OF_JOB, PLAIN = {"kueue.x-k8s.io/podset": "main"}, {"kueue.x-k8s.io/queue-name": "gpus"}
WITH_QUOTA = References(queue_resources={"cpu", "gpulease.io/total-memory"})


def pod_with(*limits, labels=None, annotations=None, **spec):
    containers = [{"name": f"c{n}", "resources": {"limits": dict(own)}} for n, own in enumerate(limits or [{}])]
    metadata = {"labels": dict(labels or {}), "annotations": dict(annotations or {})}
    return {"metadata": metadata, "spec": {"containers": containers, **spec}}


def admit(pod, references=WITH_QUOTA):
    """The webhook's second entry then sees the pod too, and must change nothing."""
    around = Surroundings(translates=True, references=references)
    warnings = admit_foreign_pod(pod, SETTINGS, around)
    again = copy.deepcopy(pod)
    admit_pod(again, SETTINGS, around)
    assert again == pod
    return warnings


@pytest.mark.parametrize(
    ("limits", "annotations", "labels", "refusal"),
    [
        ([{MEMORY: "8Gi", GPUS: "2"}], {}, OF_JOB, None),
        ([{MEMORY: "8G", GPUS: "3"}], {}, PLAIN, None),
        ([{MEMORY: "8Gi"}, {MEMORY: "4Gi"}], {}, OF_JOB, None),
        ([{GPUS: "1"}, {GPUS: "2"}], {}, PLAIN, None),
        ([{"nvidia.com/gpu": "2"}], {}, OF_JOB, None),
        ([{MEMORY: "8Gi", GPUS: "1"}] * 2, {}, OF_JOB, "count 32Gi, and the pod gets 16Gi.*memory: 16Gi.*containers"),
        ([{MEMORY: "8Gi"}], {GPUS: "2"}, OF_JOB, "count 8Gi, and the pod gets 16Gi.*gpus: 2 in the limits"),
        ([{MEMORY: "8000"}], {}, PLAIN, "memory: 8000Mi"),
        ([{GPUS: "1"}], {MEMORY: "8Gi"}, OF_JOB, "counts only limits"),
        ([{}], {MEMORY: "8Gi"}, PLAIN, "counts only limits"),
        ([{}], {"gpu-fraction": "0.5"}, OF_JOB, "counts only limits"),
        ([{"nvidia.com/gpu": "1", "nvidia.com/gpumem": "8192"}], {}, OF_JOB, "gpumem.*gpulease.io/memory: 8Gi"),
        ([{"nvidia.com/gpu": "2"}], {}, PLAIN, "write gpulease.io/gpus: 2"),
        ([{MEMORY: "8Gi"}], {"gpulease.io/park": "true"}, OF_JOB, 'add 8Gi to the RAM.*RAM_MIB="8192"'),
        ([{MEMORY: "8Gi"}], {"gpulease.io/park": "true"}, PLAIN, None),
        ([{GPUS: "1"}], {"kueue.x-k8s.io/podset-required-topology": "rack"}, OF_JOB, "podAffinity"),
    ],
)
def test_kueue_counts_what_the_pod_gets_or_it_is_refused(limits, annotations, labels, refusal):
    with pytest.raises(Uncounted, match=refusal) if refusal else contextlib.nullcontext():
        admit(pod_with(*limits, labels=labels, annotations=annotations))


def test_the_spelling_of_parkings_ram_is_admitted_as_it_is():
    pod = pod_with({MEMORY: "8Gi", "memory": "10Gi"}, labels=OF_JOB, annotations={"gpulease.io/park": "true"})
    pod["spec"]["containers"][0]["env"] = [{"name": "GPULEASE_PARKING_RAM_MIB", "value": "8192"}]
    admit(pod)
    assert pod["spec"]["containers"][0]["resources"]["limits"]["memory"] == "10Gi"


def test_a_queue_without_a_quota_of_gpus_admits_a_request_in_annotations():
    (warning,) = admit(pod_with(labels=OF_JOB, annotations={MEMORY: "8Gi"}), References(queue_resources={"cpu"}))
    assert "Kueue does not count" in warning


def test_a_workload_of_any_kind_is_refused_before_kueue_admits_it():
    worker = pod_with({MEMORY: "8Gi"}, annotations={GPUS: "2"})
    spec = {"replicatedJobs": [{"template": {"spec": {"template": template}}} for template in (pod_with(), worker)]}
    with pytest.raises(Uncounted, match="gets 16Gi"):
        admit_queued({"kind": "JobSet", "metadata": {"labels": PLAIN}, "spec": spec}, SETTINGS, Surroundings())


def gangs_of(jobs, **spec):
    """For each replicated Job, (name, replicas, pods each, pod annotations, more fields), its pods' gang and size."""
    marker = {"scheduling.x-k8s.io/pod-group": "train"} if spec.pop("pod_group", False) else {}
    replicated = [
        {"name": name, "replicas": replicas, **more}
        | {"template": {"spec": {"parallelism": pods, "template": pod_with(labels=marker, annotations=ours)}}}
        for name, replicas, pods, ours, more in jobs
    ]
    job_set = {"metadata": {"name": "train", "uid": "1"}, "spec": {"replicatedJobs": replicated, **spec}}
    found = []
    for job in replicated:
        pod = copy.deepcopy(job["template"]["spec"]["template"])
        pod["metadata"]["labels"]["jobset.sigs.k8s.io/replicatedjob-name"] = job["name"]
        pod["metadata"]["ownerReferences"] = [{"kind": "Job", "name": "j", "uid": job["name"], "controller": True}]
        admit_pod(pod, SETTINGS, Surroundings(references=References(job_set=job_set)))
        found.append([pod["metadata"]["annotations"].get(key) for key in (names.GRANT_GANG, names.GRANT_GANG_SIZE)])
    numbers = list(dict.fromkeys(gang for gang, _ in found if gang))
    return [(numbers.index(gang), int(size)) if gang else None for gang, size in found]


def sized(size):
    return {MEMORY: "1Gi", "gpulease.io/gang-size": str(size)}


AFTER_A = {"dependsOn": [{"name": "a", "status": "Complete"}]}


@pytest.mark.parametrize(
    ("jobs", "spec", "expected"),
    [
        ([("a", 1, 2, sized(2), {}), ("b", 3, 2, sized(2), {})], {}, [(0, 8), (0, 8)]),
        ([("a", 1, 1, sized(5), {}), ("b", 2, 2, sized(5), {})], {}, [(0, 5), (0, 5)]),
        ([("a", 1, 1, {}, {}), ("b", 2, 2, sized(2), {})], {}, [None, (0, 4)]),
        (
            [("a", 1, 2, sized(2), {}), ("b", 2, 2, sized(2), {})],
            {"startupPolicy": {"startupPolicyOrder": "InOrder"}},
            [(0, 2), (1, 4)],
        ),
        (
            [("a", 1, 2, sized(2), {}), ("b", 1, 2, sized(2), AFTER_A), ("c", 1, 3, sized(3), AFTER_A)],
            {},
            [(0, 2), (1, 5), (1, 5)],
        ),
        ([("a", 1, 1, {}, {}), ("node", 1, 4, {GPUS: "1"}, AFTER_A)], {"pod_group": True}, [None, (0, 4)]),
    ],
    ids=["each Job's size", "the whole size", "a driver outside", "in order", "dependsOn", "Trainer's initializer"],
)
def test_a_job_sets_gang_is_the_jobs_that_start_together(jobs, spec, expected):
    assert gangs_of(jobs, **spec) == expected


def test_a_job_set_with_exclusive_placement_cannot_be_a_gang():
    with pytest.raises(InvalidRequest, match="remove exclusive-topology"):
        gangs_of([("a", 1, 2, sized(2) | {"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"}, {})])


def gpus(*expressions, name="gpu", **fields):
    selectors = [{"cel": {"expression": expression}} for expression in expressions]
    return {"name": name, "exactly": {"deviceClassName": "gpu.nvidia.com", "selectors": selectors, **fields}}


def claiming(requests, uses=(["claim"],), source="resourceClaimTemplateName", **devices):
    """`uses` has, for each container, the claims that it names, as CLAIM or CLAIM/REQUEST."""
    pod = pod_with(*[{}] * len(uses), resourceClaims=[{"name": "claim", source: "single"}])
    for container, used in zip(pod["spec"]["containers"], uses, strict=True):
        container["resources"]["claims"] = [
            dict(zip(("name", "request"), use.split("/"), strict=False)) for use in used
        ]
    admit(pod, References(claimed={"claim": {"requests": requests, **devices}}))
    written = pod["metadata"]["annotations"].items()
    assert ("claim" in str(pod["spec"]).lower()) != bool(written)
    return {key.removeprefix("gpulease.io/"): value for key, value in written if key.startswith("gpulease.io/")}


PRODUCT, SIZE = "device.attributes['gpu.nvidia.com'].productName", 'device.capacity["gpu.nvidia.com"].memory'


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (gpus(), {}),
        (gpus(count=2, allocationMode="ExactCount"), {"gpus": "2"}),
        ({"name": "gpu", "deviceClassName": "gpu.nvidia.com", "count": 3}, {"gpus": "3"}),
        (gpus(f"{PRODUCT} == 'NVIDIA A100-SXM4-40GB'"), {"models": "NVIDIA A100-SXM4-40GB"}),
        (gpus(f"{PRODUCT}.lowerAscii().matches('^.*a100.*$')"), {"models": "a100"}),
        (gpus(f"{PRODUCT}.matches('A100|H100')"), {"models": "A100,H100"}),
        (gpus(f"{PRODUCT} in ['Tesla T4', 'NVIDIA L4']"), {"models": "Tesla T4,NVIDIA L4"}),
        (gpus(f"{SIZE}.compareTo(quantity('40Gi')) >= 0"), {"card-memory": "40Gi"}),
        (
            gpus(f'{PRODUCT}.contains("H100")\n&&\n({SIZE}.isGreaterThan(quantity("40Gi")))\n'),
            {"models": "H100", "card-memory": "40961Mi"},
        ),
    ],
)
def test_a_claim_becomes_whole_cards(request_, expected):
    assert claiming([request_]) == {"gpus": "1", "containers": "c0"} | expected


def test_containers_share_a_claim_or_have_their_own_requests():
    assert claiming([gpus()], [["claim"], [], ["claim"]]) == {"gpus": "1", "containers": "c0,c2"}
    apart = claiming([gpus(name="a"), gpus(name="b", count=2)], [["claim/a"], ["claim/b"]])
    assert apart == {"gpus": "3", "containers": "c0,c1", "split": "c0=1,c1=2"}
    assert claiming([gpus(deviceClassName="nic.example.com")]) == {}


@pytest.mark.parametrize(
    ("requests", "options", "named"),
    [
        ([gpus()], {"source": "resourceClaimName"}, "reservation"),
        ([gpus()], {"config": [{"opaque": {}}]}, "its config"),
        ([gpus()], {"constraints": [{}]}, "its constraints"),
        ([gpus()], {"uses": [[]]}, "no container uses"),
        ([gpus(allocationMode="All")], {}, "allocationMode: All"),
        ([gpus(adminAccess=True)], {}, "adminAccess"),
        ([gpus(deviceClassName="mig.nvidia.com")], {}, "mig.nvidia.com"),
        ([{"name": "gpu", "firstAvailable": [gpus()["exactly"]]}], {}, "firstAvailable"),
        ([gpus(), gpus(name="nic", deviceClassName="nic.example.com")], {}, "mixes GPUs"),
        ([gpus("device.attributes['gpu.nvidia.com'].index == 0")], {}, "selector.*index"),
        ([gpus(f"{PRODUCT} == 'T4' || true")], {}, "selector"),
        ([gpus(f"!({PRODUCT} == 'T4' && {PRODUCT} == 'T4')")], {}, "selector"),
        ([gpus(f"{SIZE}.compareTo(quantity('40Gi')) <= 0")], {}, "selector"),
        ([gpus(), gpus(f"{PRODUCT} == 'T4'", name="b")], {}, "same selectors"),
    ],
)
def test_the_rest_of_a_claim_is_refused_by_name(requests, options, named):
    with pytest.raises(InvalidRequest, match=f"'single'.*{named}"):
        claiming(requests, **options)


@pytest.mark.parametrize(
    ("markers", "fix"),
    [
        ({"labels": {"priorityClassName": "inference"}}, "kubectl create priorityclass inference"),
        ({"labels": {"kai.scheduler/preemptibility": "non-preemptible"}}, "PodDisruptionBudget"),
        ({"annotations": {"volcano.sh/preemptable": "false"}}, "PodDisruptionBudget"),
    ],
)
def test_a_priority_that_cannot_hold_is_refused(markers, fix):
    with pytest.raises(InvalidRequest, match=fix):
        admit(pod_with({"nvidia.com/gpu": "1"}, **markers))
