"""Warnings for the person who applies a workload or a pod. Nothing here changes or refuses anything.

A controller's pods are admitted long after `kubectl apply` has returned, so their template is tried out now.
"""

import re
from collections.abc import Iterator

from gpulease.model.names import MANAGED_LABEL, REQUEST_PREFIX, Json
from gpulease.model.parsing import has_request, likely_key, request_from_annotations
from gpulease.model.quantities import quoted
from gpulease.model.request import InvalidRequest, names_model
from gpulease.settings import Settings
from gpulease_webhook.jobs import backoff_warnings
from gpulease_webhook.references import KAI_PRIORITY_LABEL
from gpulease_webhook.surroundings import Surroundings
from gpulease_webhook.templates import pod_of, template_holders, try_admission

# The webhook configuration sends objects here by the same beginning.
_NEAR_MISS = re.compile(r"(?i)gpu[-_.]?leases?(?:[.-]?io\b|\.\w+(?=/))?[-_./]*(.*)")
_MOST_WARNINGS = 12


def advise(body: Json, settings: Settings, around: Surroundings) -> list[str]:
    if body.get("kind") == "Pod":
        return [*_misspelt(body["metadata"]), *_unknown_models(body, around)][:_MOST_WARNINGS]
    outer, pod = template_holders(body), pod_of(body)
    warnings = list(_misspelt(pod["metadata"]))
    for metadata in (container.get("metadata") or {} for container in outer):
        warnings += _misplaced(metadata, pod["metadata"], "spec.jobTemplate." * (len(outer) - 1))
    if (
        around.translates
        and KAI_PRIORITY_LABEL
        in (body["metadata"].get("labels") or {}).keys() - (pod["metadata"].get("labels") or {}).keys()
    ):
        warnings.append(
            f"the label {KAI_PRIORITY_LABEL} is not on the pods, so it has no effect; move it to their template"
        )
    try:
        warnings += try_admission(pod, settings, around)
        warnings += _unknown_models(pod, around)
        if body.get("kind") in ("Job", "CronJob") and MANAGED_LABEL in pod["metadata"].get("labels", {}):
            warnings += backoff_warnings(outer[-1]["spec"])
    except InvalidRequest as refusal:
        warnings.insert(0, f"its pods will be refused: {refusal}")
    return warnings[:_MOST_WARNINGS]


def _misspelt(metadata: Json) -> Iterator[str]:
    for key in metadata.get("annotations") or ():
        if not key.startswith(REQUEST_PREFIX) and (match := _NEAR_MISS.fullmatch(key)):
            yield f"the annotation {quoted(key)} means nothing to gpulease; {likely_key(match[1])}"


def _misplaced(metadata: Json, of_pod: Json, path: str) -> Iterator[str]:
    """Some controllers copy their annotations to the template, and then nothing is wrong."""
    for key in sorted((metadata.get("annotations") or {}).keys() - (of_pod.get("annotations") or {}).keys()):
        if _NEAR_MISS.fullmatch(key):
            where = f"{path}spec.template.metadata.annotations"
            yield f"{quoted(key)} is not on the pods, so it has no effect; move it to {where}"


def _unknown_models(pod: Json, around: Surroundings) -> Iterator[str]:
    annotations = pod["metadata"].get("annotations") or {}
    try:
        request = request_from_annotations(annotations) if around.models and has_request(annotations) else None
    except InvalidRequest:  # refusing it is another entry's job
        return
    for name in (*request.models, *request.exclude_models) if request else ():
        if not any(names_model((name,), model) for model in around.models):
            known = ", ".join(map(quoted, sorted(around.models)[:6]))
            yield f"the model {quoted(name)} matches no card; whole words match, and the cards are {known}"
