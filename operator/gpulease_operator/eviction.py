"""Telling a pod to stop. Nothing here waits for it, and nothing here frees its memory."""

import contextlib

from gpulease.decision_log import log_decision
from gpulease.kube.api import PODS, Api
from gpulease.kube.errors import ApiError, Conflict, NotFound, Throttled, Unavailable
from gpulease.model.pod import Pod
from gpulease.model.reasons import Reason


async def evict(api: Api, pod: Pod, reason: Reason, grace: int) -> str:
    """Returns what blocks the eviction, or nothing."""
    if not (obstacle := await _ask_to_evict(api, pod, grace, dry_run=False)):
        log_decision("eviction", pod.holder, pod.node, reason, id=pod.grant_id)
    return obstacle


async def obstacle_to(api: Api, pod: Pod) -> str:
    """What would block an eviction."""
    return await _ask_to_evict(api, pod, pod.grace, dry_run=True)


async def delete(api: Api, pod: Pod, reason: Reason, grace: int) -> None:
    """In spite of its disruption budget, but with a grace period. This also shortens one that is running."""
    with contextlib.suppress(NotFound):
        await api.delete(PODS, pod.name, pod.namespace, uid=pod.uid, grace=grace)
        log_decision("eviction", pod.holder, pod.node, reason, id=pod.grant_id, forced="true")


async def _ask_to_evict(api: Api, pod: Pod, grace: int, *, dry_run: bool) -> str:
    body = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"namespace": pod.namespace, "name": pod.name},
        "deleteOptions": {"preconditions": {"uid": pod.uid}, "gracePeriodSeconds": grace},
    }
    try:
        await api.create(PODS, body, sub="eviction", dry_run=dry_run)
    except NotFound:
        pass
    except (Conflict, Throttled, Unavailable):
        raise
    except ApiError as refusal:
        return refusal.message.rstrip(".") + "."
    return ""
