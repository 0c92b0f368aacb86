"""A JobSet's gang. It is all the Jobs that the JobSet starts together, whichever of them a pod belongs to."""

import math
from collections.abc import Callable
from typing import NamedTuple

from gpulease.model.names import Json
from gpulease_webhook.references import JOB_SET_PREFIX

_EXCLUSIVE, _BY_NODE_SELECTOR = "alpha.jobset.sigs.k8s.io/exclusive-topology", "alpha.jobset.sigs.k8s.io/node-selector"


class Stage(NamedTuple):
    """The replicated Jobs that start at one time."""

    name: str
    identity: str
    size: int


def stage_of(pod: Json, job_set: Json, members_in: Callable[[Json, int], int]) -> Stage | None:
    """`members_in` says how many of a Job's pods are members, from their template and their number."""
    labels, replicated = pod["metadata"]["labels"], job_set["spec"]["replicatedJobs"]
    own = next((job for job in replicated if job["name"] == labels.get(JOB_SET_PREFIX + "replicatedjob-name")), None)
    if own is None:
        return None
    start = _start_of(job_set, own)
    size = 0
    for job in (job for job in replicated if _start_of(job_set, job) == start):
        spec = job["template"]["spec"]
        at_once = min(spec.get("parallelism", 1), spec.get("completions", math.inf))
        size += job.get("replicas", 1) * members_in(spec["template"], at_once)
    metadata, attempt = job_set["metadata"], labels.get(JOB_SET_PREFIX + "restart-attempt", "")
    return Stage(metadata["name"], f"jobset/{metadata['uid']}/{attempt}/{start}", size)


def binds_leader_first(pod: Json) -> bool:
    """With exclusive placement, JobSet refuses a Job's other pods until its first is bound."""
    annotations = pod["metadata"].get("annotations", {})
    return _EXCLUSIVE in annotations and _BY_NODE_SELECTOR not in annotations


def _start_of(job_set: Json, job: Json) -> list[str]:
    """Describes when a replicated Job starts. It is the same for those that start together."""
    if (job_set["spec"].get("startupPolicy") or {}).get("startupPolicyOrder") == "InOrder":
        return [job["name"]]
    return sorted(f"{earlier['name']}={earlier['status']}" for earlier in job.get("dependsOn") or ())
