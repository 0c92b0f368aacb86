"""The objects that a new pod names, and that its admission depends on.

They are read live, since they are often applied together with the pod. A pod that names none causes no read.
"""

from collections.abc import Mapping, Set
from typing import Any

from msgspec import Struct

from gpulease.kube.api import Api
from gpulease.kube.neighbours import (
    CLUSTER_QUEUES,
    JOB_SETS,
    LOCAL_QUEUES,
    ForeignKind,
    covered_resources,
    devices_claimed,
)
from gpulease.model.names import KUEUE_PREFIX, KUEUE_QUEUE_LABEL, Json

JOB_SET_PREFIX = "jobset.sigs.k8s.io/"
KAI_PRIORITY_LABEL = "priorityClassName"
_PRIORITY_CLASSES = ForeignKind("scheduling.k8s.io", ("v1",), "priorityclasses", namespaced=False)
MOST_CLAIMS = 32  # each is one read


class References(Struct, frozen=True):
    """What was found. An object that does not exist is left out."""

    job_set: Json | None = None
    claimed: Mapping[str, Json] = {}  # the `devices` of each of the pod's resourceClaims, by its name in the pod
    has_priority_class: bool = False  # the one that KAI's label names
    queue_resources: Set[str] = frozenset()  # those that its ClusterQueue has a quota of


async def read_references(api: Api, namespace: str, pod: Json, *, translates: bool) -> References:
    """Raises ApiError."""
    labels, claims = pod["metadata"].get("labels") or {}, pod["spec"].get("resourceClaims") or ()
    found: dict[str, Any] = {}
    if job_set := labels.get(JOB_SET_PREFIX + "jobset-name"):
        found["job_set"] = await JOB_SETS.get(api, job_set, namespace)
    if queue := labels.get(KUEUE_QUEUE_LABEL) or labels.get(KUEUE_PREFIX + "local-queue-name"):
        found["queue_resources"] = await _queue_resources(api, namespace, queue)
    if translates and (priority_class := labels.get(KAI_PRIORITY_LABEL)):
        found["has_priority_class"] = await _PRIORITY_CLASSES.get(api, priority_class) is not None
    if translates and 0 < len(claims) <= MOST_CLAIMS:
        read = {claim["name"]: await devices_claimed(api, namespace, claim) for claim in claims}
        found["claimed"] = {name: devices for name, devices in read.items() if devices is not None}
    return References(**found)


async def _queue_resources(api: Api, namespace: str, name: str) -> Set[str]:
    local = await LOCAL_QUEUES.get(api, name, namespace)
    cluster_queue = await CLUSTER_QUEUES.get(api, local["spec"]["clusterQueue"]) if local else None
    return covered_resources(cluster_queue) if cluster_queue else set()
