"""The pods that a workload would make, tried out long before its controller makes one."""

import copy

from gpulease.model.names import Json
from gpulease.settings import Settings
from gpulease_webhook.pods import admit_foreign_pod, admit_pod
from gpulease_webhook.surroundings import Surroundings


def template_holders(workload: Json) -> list[Json]:
    """The workload, and for a CronJob its Job too. The last one has the pod template."""
    return [workload, workload["spec"]["jobTemplate"]] if workload.get("kind") == "CronJob" else [workload]


def pod_of(workload: Json) -> Json:
    template = copy.deepcopy(template_holders(workload)[-1]["spec"].get("template") or {})
    name = workload["metadata"].get("name") or "new"
    owner = {"kind": workload.get("kind"), "name": name, "uid": "", "controller": True}
    metadata = {**(template.get("metadata") or {}), "ownerReferences": [owner]}
    return {"metadata": metadata, "spec": template.get("spec") or {}}


def try_admission(pod: Json, settings: Settings, around: Surroundings) -> list[str]:
    """Edits the pod as its namespace's webhooks would. Returns the warnings, or raises InvalidRequest."""
    return (admit_foreign_pod if around.translates else admit_pod)(pod, settings, around)
