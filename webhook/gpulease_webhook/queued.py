"""Refuses a workload that Kueue would count wrongly. Refusing only its pods would leave it holding its quota."""

from collections.abc import Iterator

from gpulease.model.names import KUEUE_QUEUE_LABEL, Json
from gpulease.model.request import InvalidRequest
from gpulease.settings import Settings
from gpulease_webhook.kueue import POD_SET_LABEL, Uncounted
from gpulease_webhook.surroundings import Surroundings
from gpulease_webhook.templates import pod_of, try_admission

# Kueue counts the pods of these kinds one by one, once they are admitted.
_COUNTED_BY_POD = ("Deployment",)
_DEEPEST = 8


def queued_pod(workload: Json) -> Json:
    """Stands for all of the workload's pods where only its queue matters."""
    return {"metadata": {"labels": {KUEUE_QUEUE_LABEL: workload["metadata"]["labels"][KUEUE_QUEUE_LABEL]}}, "spec": {}}


def admit_queued(workload: Json, settings: Settings, around: Surroundings) -> list[str]:
    marks = queued_pod(workload)["metadata"]["labels"]
    if workload.get("kind") not in _COUNTED_BY_POD:
        marks[POD_SET_LABEL] = "main"
    for template in _pod_templates(workload["spec"], _DEEPEST):
        pod = pod_of(workload | {"spec": {"template": template}})
        pod["metadata"]["labels"] = (pod["metadata"].get("labels") or {}) | marks
        try:
            try_admission(pod, settings, around)
        except Uncounted:
            raise
        except InvalidRequest:  # its controller may yet add what is missing
            continue
    return []


def _pod_templates(part: object, depth: int) -> Iterator[Json]:
    """Each kind keeps its templates under other names, so they are found by their shape."""
    if isinstance(part, dict) and isinstance(part.get("spec"), dict) and "containers" in part["spec"]:
        yield part
    elif depth and isinstance(part, dict | list):
        for child in part.values() if isinstance(part, dict) else part:
            yield from _pod_templates(child, depth - 1)
