"""Telling a pod to stop. Nothing here waits for it, and nothing here frees its memory."""

import contextlib

from gpulease.kube.api import PODS, Api
from gpulease.kube.errors import ApiError, Conflict, NotFound, Throttled, Unavailable
from gpulease.model.pod import Pod


async def evict(api: Api, pod: Pod, *, dry_run: bool = False) -> str:
    """Returns what blocks the eviction, or nothing."""
    body = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"namespace": pod.namespace, "name": pod.name},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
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


async def delete(api: Api, pod: Pod) -> None:
    """Past its disruption budget, but with its own grace period."""
    with contextlib.suppress(NotFound):
        await api.delete(PODS, pod.name, pod.namespace, uid=pod.uid)
