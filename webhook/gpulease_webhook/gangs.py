"""Admission of a gang's member: which gang it is in, in our words or another tool's, and its scheduling gate."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gpulease.model import names
from gpulease.model.gang import MAX_MEMBERS, gang_name
from gpulease.model.names import GANG, GANG_GATE, GANG_SIZE, Json
from gpulease.model.parsing import has_request, whole_number
from gpulease.model.quantities import quoted
from gpulease.model.request import InvalidRequest
from gpulease.settings import Settings
from gpulease_webhook.containers import all_containers, resources_of
from gpulease_webhook.job_sets import binds_leader_first, stage_of
from gpulease_webhook.surroundings import Surroundings

_LEADER_WORKER_SET = "leaderworkerset.sigs.k8s.io/"
# Where each tool names the group, and the kind of PodGroup that then has its size, or the annotation that does.
# The webhook configuration sends pods here by these same keys.
MARKERS = (
    ("labels", _LEADER_WORKER_SET + "group-key", "", _LEADER_WORKER_SET + "size"),
    ("labels", "kueue.x-k8s.io/pod-group-name", "", "kueue.x-k8s.io/pod-group-total-count"),
    ("annotations", "kueue.x-k8s.io/pod-group-name", "", "kueue.x-k8s.io/pod-group-total-count"),
    ("labels", "scheduling.x-k8s.io/pod-group", "coscheduling", ""),
    ("annotations", "scheduling.k8s.io/group-name", "volcano", ""),
    ("annotations", "scheduling.volcano.sh/group-name", "volcano", ""),
    ("annotations", "pod-group-name", "kai", ""),
)
# These make a gang of a controller's pods, and take its size from the controller.
_SCHEDULERS = ("volcano", "kai-scheduler")
_WRITTEN = (names.GRANT_GANG, names.GRANT_GANG_SIZE, names.GRANT_GANG_SOURCES)
_LONGEST_NAME = 253


class _Gang(NamedTuple):
    """One way in which a pod names a gang."""

    name: str
    identity: str  # tells gangs of one name apart
    size: str = ""
    source: str = ""
    marker: str = ""  # another tool's key


def earlier_verdict(pod: Json) -> dict[str, str]:
    """What an earlier pass wrote. That pass has replaced the schedulerName, so it cannot always be worked out again."""
    annotations = pod["metadata"].get("annotations", {})
    gated = {"name": GANG_GATE} in (pod["spec"].get("schedulingGates") or ())
    return {key: annotations[key] for key in _WRITTEN if key in annotations} if gated else {}


def admit_member(
    pod: Json, settings: Settings, around: Surroundings, earlier: dict[str, str], *, reads_markers: bool
) -> list[str]:
    """Gates the pod if it is in a gang. Returns the warnings."""
    metadata, spec = pod["metadata"], pod["spec"]
    annotations, marked = metadata.get("annotations", {}), next(_marked(pod), None)
    if GANG_SIZE in annotations or GANG in annotations:
        gang: _Gang | None = _own(pod, marked)
    elif marked and reads_markers and not settings.gang_other_markers:
        return _singly(spec, f"{marked.marker} has no effect, so the pod starts by itself; for a gang, add {GANG_SIZE}")
    else:
        gang = marked or _by_owner(pod, earlier) if reads_markers and settings.gang_other_markers else None
    if gang and binds_leader_first(pod) and _size(gang) != 1:
        cause = "with exclusive placement, a JobSet makes a Job's other pods only once its first is bound"
        if gang.marker:
            return _singly(spec, f"{gang.marker} has no effect, because {cause}")
        raise InvalidRequest(f"the gang could never start, because {cause}; remove exclusive-topology or {GANG_SIZE}")
    if gang and around.references.job_set and GANG not in annotations and _size(gang) != 1:
        gang = _of_job_set(pod, gang, around)
    size = _size(gang) if gang else 0
    if gang is None or size == 1:
        return _singly(spec)
    if names.REQUEST_PREFIX + "lease" in annotations:
        if gang.marker:
            return _singly(spec, f"{gang.marker} has no effect inside a reservation, so the pod starts by itself")
        raise InvalidRequest(f"a gang reserves its own room; remove {names.REQUEST_PREFIX}lease or {GANG_SIZE}")
    owner = _controller(metadata)
    sources = [gang.source, _source("completions", owner["name"]) if owner.get("kind") == "Job" else ""]
    written = gang_name(gang.name, gang.identity), str(size or ""), " ".join(sources).strip()
    metadata.setdefault("annotations", {}).update(
        (key, text) for key, text in zip(_WRITTEN, written, strict=True) if text
    )
    if {"name": GANG_GATE} not in (gates := spec.get("schedulingGates") or []):
        spec["schedulingGates"] = [*gates, {"name": GANG_GATE}]
    idle = [
        key
        for key in ("park", "yield-when-idle")
        if annotations.get(names.REQUEST_PREFIX + key, "false") not in ("false", "none")
    ]
    return [f"{names.REQUEST_PREFIX}{key} has no effect in a gang, whose other members would wait" for key in idle]


def _own(pod: Json, marked: _Gang | None) -> _Gang:
    annotations, owner = pod["metadata"]["annotations"], _controller(pod["metadata"])
    if GANG_SIZE not in annotations:
        raise InvalidRequest(f'{GANG} names a gang and does not say how large it is; add {GANG_SIZE}, such as "4"')
    size, source = annotations[GANG_SIZE] or " ", marked.source if marked and marked.size else ""
    if GANG in annotations:
        if not 0 < len(name := annotations[GANG].strip()) <= _LONGEST_NAME:
            raise InvalidRequest(f"{GANG}: write a name of 1 to {_LONGEST_NAME} characters, the same on every member")
        return _Gang(name, name, size, source)
    if marked:
        return _Gang(marked.name, marked.identity, size, source)
    if not owner:
        raise InvalidRequest(f"the pod has no controller to name its gang; add {GANG}, the same on every member")
    return _Gang(owner["name"], owner["uid"], size)


def _of_job_set(pod: Json, gang: _Gang, around: Surroundings) -> _Gang:
    """A PodGroup's size is of no use here, since it also counts the Jobs that start earlier or later."""

    def members_in(template: Json, pods: int) -> int:
        made = {"metadata": template.get("metadata") or {}, "spec": template["spec"]}
        annotations = made["metadata"].get("annotations") or {}
        if GANG_SIZE in annotations:
            stated = _size(_Gang("", "", annotations[GANG_SIZE]))
            return min(stated, pods) if stated > 1 and GANG not in annotations else 0
        limits = (name for container in all_containers(made["spec"]) for name in resources_of(container))
        is_seen = (
            around.translates or has_request(annotations) or any(name in names.REQUEST_RESOURCES for name in limits)
        )
        return pods if is_seen and any(_marked(made)) else 0

    stage = stage_of(pod, around.references.job_set or {}, members_in)
    return _Gang(stage.name, stage.identity, str(stage.size), marker=gang.marker) if stage and stage.size else gang


def _marked(pod: Json) -> Iterator[_Gang]:
    metadata = pod["metadata"]
    for where, key, kind, size_key in MARKERS:
        if name := metadata.get(where, {}).get(key, "").strip():
            gang = _Gang(name, f"{kind or key}/{name}", metadata.get("annotations", {}).get(size_key, ""), marker=key)
            if key.startswith(_LEADER_WORKER_SET) and (owner := metadata["labels"].get(_LEADER_WORKER_SET + "name")):
                index = metadata["labels"].get(_LEADER_WORKER_SET + "group-index", "")
                yield gang._replace(name=f"{owner}-{index}", source=_source("leaderworkerset", owner))
            else:
                yield gang._replace(source=_source(kind, name))
    if name := (pod["spec"].get("schedulingGroup") or {}).get("podGroupName"):
        yield _Gang(name, f"kubernetes/{name}", source=_source("kubernetes", name), marker="spec.schedulingGroup")


def _by_owner(pod: Json, earlier: dict[str, str]) -> _Gang | None:
    owner = _controller(pod["metadata"])
    source = _source(owner.get("kind", ""), owner.get("name", ""))
    was_theirs = source in earlier.get(names.GRANT_GANG_SOURCES, "").split()
    if source and (pod["spec"].get("schedulerName") in _SCHEDULERS or was_theirs):
        return _Gang(owner["name"], owner["uid"], source=source, marker="schedulerName")
    return None


def _source(kind: str, name: str) -> str:
    """Names an object that says more of a gang, or nothing for a name that no object can have."""
    return f"{kind}/{name}" if kind.isalnum() and re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,252}", name) else ""


def _size(gang: _Gang) -> int:
    try:
        advice = f"a gang has {MAX_MEMBERS} members at most"
        return whole_number(gang.size.strip(), 1, MAX_MEMBERS, advice) if gang.size else 0
    except InvalidRequest as error:
        raise InvalidRequest(f"{f'the size of {quoted(gang.name)}' if gang.marker else GANG_SIZE}: {error}") from None


def _controller(metadata: Json) -> Json:
    return next((owner for owner in metadata.get("ownerReferences") or () if owner.get("controller")), {})


def _singly(spec: Json, *warnings: str) -> list[str]:
    """A copy of a member's manifest brings the gate along, and nobody would lift it."""
    if {"name": GANG_GATE} in (spec.get("schedulingGates") or ()):
        spec["schedulingGates"].remove({"name": GANG_GATE})
    return list(warnings)
