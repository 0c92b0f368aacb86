"""Keeps the pods that gpulease interrupts from counting against their Job's `backoffLimit`. It refuses no Job."""

import contextlib

import orjson

from gpulease.model.names import INTERRUPTED_CONDITION, MANAGED_LABEL, Json
from gpulease.model.request import InvalidRequest
from gpulease.settings import Settings
from gpulease_webhook.surroundings import Surroundings
from gpulease_webhook.templates import pod_of, try_admission

POLICY = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": INTERRUPTED_CONDITION, "status": "True"}]}]}
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_COUNTS = "a preemption, a reclaim or a drain will count against the Job's backoffLimit"


def admit_job(job: Json, old: Json | None, settings: Settings, around: Surroundings) -> list[str]:
    """Kubernetes allows a failure policy only if pods are replaced once they have failed, and not while they stop.

    By now it has chosen the latter for any Job without a policy, so only kubectl's record shows an author's choice.
    """
    spec = job["spec"]
    if old is not None:
        # A manifest that is applied again lacks both, and the policy can never change.
        if has_our_policy(old["spec"]) and ("podFailurePolicy" not in spec or has_our_policy(spec)):
            spec.update(podFailurePolicy=POLICY, podReplacementPolicy="Failed")
        return []
    if "podFailurePolicy" in spec or not _allows_policy(spec) or not _has_gpu_pods(job, settings, around):
        return []
    if _applied_spec(job).get("podReplacementPolicy") == "TerminatingOrFailed":
        return [f"{_COUNTS}, since podReplacementPolicy: TerminatingOrFailed allows no podFailurePolicy; remove it"]
    spec.update(podFailurePolicy=POLICY, podReplacementPolicy="Failed")
    return []


def backoff_warnings(spec: Json) -> list[str]:
    """Warns of a Job with GPU pods that cannot be given the failure policy."""
    if not _allows_policy(spec):
        return [f"{_COUNTS}, since Kubernetes allows a podFailurePolicy only with restartPolicy: Never; write that"]
    rules = spec.get("podFailurePolicy", POLICY).get("rules") or ()
    handled = {condition.get("type") for rule in rules for condition in rule.get("onPodConditions") or ()}
    if handled.isdisjoint((INTERRUPTED_CONDITION, "DisruptionTarget")):
        return [f"{_COUNTS}; have the first rule of its podFailurePolicy ignore the condition {INTERRUPTED_CONDITION}"]
    return []


def has_our_policy(spec: Json) -> bool:
    """Kubernetes 1.30 returns the fields that a rule lacks as null."""
    rules = (spec.get("podFailurePolicy") or {}).get("rules") or ()
    return [{key: value for key, value in rule.items() if value is not None} for rule in rules] == POLICY["rules"]


def _allows_policy(spec: Json) -> bool:
    return bool(((spec.get("template") or {}).get("spec") or {}).get("restartPolicy") == "Never")


def _has_gpu_pods(job: Json, settings: Settings, around: Surroundings) -> bool:
    """Pods that are refused today ask for a GPU too, and may be admitted once an admin has changed something."""
    try:
        try_admission(pod := pod_of(job), settings, around)
    except InvalidRequest:
        return True
    return MANAGED_LABEL in pod["metadata"].get("labels", {})


def _applied_spec(job: Json) -> Json:
    with contextlib.suppress(LookupError, TypeError, ValueError):
        return dict(orjson.loads(job["metadata"]["annotations"][_LAST_APPLIED])["spec"])
    return {}
