"""What other objects say of a gang: its size, and whether all of its members will ever exist together."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from gpulease.kube.api import Api
from gpulease.kube.neighbours import ForeignKind
from gpulease.model.names import Json
from gpulease.model.times import Clock
from gpulease_operator.gangs.facts import Findings

# A gang is reconciled for each member that appears, and one read serves them all.
_FRESH = 1.0
_EXCLUSIVE_TOPOLOGY = "leaderworkerset.sigs.k8s.io/exclusive-topology"
_PARTIAL_ADMISSION = "kueue.x-k8s.io/job-min-parallelism"
_ROLLOUT_REPLICAS = "deployment.kubernetes.io/desired-replicas"
_SIZE_ON_AN_OWNER = ("scheduling.volcano.sh/group-min-member", "kai.scheduler/batch-min-member")


class _Source(NamedTuple):
    """A kind of object that a pod can name. It is read live, since its CRD may be absent."""

    kind: ForeignKind
    read: Callable[[Json], dict[str, Any]]


def _pod_group(body: Json) -> dict[str, Any]:
    return {"size": _number(body.get("spec", {}).get("minMember", 1))}


def _native_pod_group(body: Json) -> dict[str, Any]:
    return {"size": _number(body["spec"].get("schedulingPolicy", {}).get("gang", {}).get("minCount", 1))}


def _owner(body: Json) -> dict[str, Any]:
    annotations = body["metadata"].get("annotations") or {}
    return {"size": next((_number(annotations[key]) for key in _SIZE_ON_AN_OWNER if key in annotations), 1)}


def _job(body: Json) -> dict[str, Any]:
    succeeded = body.get("status", {}).get("succeeded", 0)
    return {"remaining": body["spec"].get("completions", succeeded) - succeeded if succeeded else None, "of_job": True}


def _job_replicas(body: Json) -> dict[str, Any]:
    is_partial = _PARTIAL_ADMISSION in (body["metadata"].get("annotations") or {})
    return {"replicas": body["spec"]["parallelism"], "partly_admitted": is_partial}


def _replicas(body: Json) -> dict[str, Any]:
    in_the_end = (body["metadata"].get("annotations") or {}).get(_ROLLOUT_REPLICAS, "")
    return {"replicas": body["spec"]["replicas"], "rollout_replicas": _number(in_the_end)}


def _leader_worker_set(body: Json) -> dict[str, Any]:
    return {
        "leader_first": body.get("spec", {}).get("startupPolicy") == "LeaderReady",
        "bound_leader_first": _EXCLUSIVE_TOPOLOGY in (body["metadata"].get("annotations") or {}),
    }


def _number(value: object) -> int:
    text = str(value).strip()
    return max(int(text), 1) if text.isdecimal() and len(text) < 10 else 0


_JOBS = ForeignKind("batch", ("v1",), "jobs")
_REPLICA_SETS = ForeignKind("apps", ("v1",), "replicasets")
_STATEFUL_SETS = ForeignKind("apps", ("v1",), "statefulsets")
_SOURCES = {
    "coscheduling": _Source(ForeignKind("scheduling.x-k8s.io", ("v1alpha1",), "podgroups"), _pod_group),
    "volcano": _Source(ForeignKind("scheduling.volcano.sh", ("v1beta1",), "podgroups"), _pod_group),
    "kai": _Source(ForeignKind("scheduling.run.ai", ("v2alpha2",), "podgroups"), _pod_group),
    "kubernetes": _Source(
        ForeignKind("scheduling.k8s.io", ("v1", "v1beta1", "v1alpha3", "v1alpha2"), "podgroups"), _native_pod_group
    ),
    "leaderworkerset": _Source(
        ForeignKind("leaderworkerset.x-k8s.io", ("v1",), "leaderworkersets"), _leader_worker_set
    ),
    "completions": _Source(_JOBS, _job),
    "Job": _Source(_JOBS, _owner),
    "ReplicaSet": _Source(_REPLICA_SETS, _owner),
    "StatefulSet": _Source(_STATEFUL_SETS, _owner),
    "replicas-of-Job": _Source(_JOBS, _job_replicas),
    "replicas-of-ReplicaSet": _Source(_REPLICA_SETS, _replicas),
    "replicas-of-StatefulSet": _Source(_STATEFUL_SETS, _replicas),
}


class GangSources:
    """An object that is missing, or that may not be read, says nothing. Any other failure is raised."""

    def __init__(self, api: Api, clock: Clock) -> None:
        self._api, self._clock = api, clock
        self._recent: dict[tuple[str, str], tuple[float, dict[str, Any]]] = {}

    async def findings(self, namespace: str, sources: Iterable[str]) -> Findings:
        now, found = self._clock(), dict[str, Any]()
        self._recent = {key: entry for key, entry in self._recent.items() if now < entry[0] + _FRESH}
        for source in sources:
            recent = self._recent.get((namespace, source)) or (now, await self._read(namespace, source))
            self._recent[namespace, source] = recent
            found |= recent[1]
        return Findings(**found)

    async def _read(self, namespace: str, written: str) -> dict[str, Any]:
        kind, _, name = written.partition("/")
        if (source := _SOURCES.get(kind)) is None:
            return {"unknown_owner": True}
        body = await source.kind.get(self._api, name, namespace)
        return source.read(body) if body else {}
