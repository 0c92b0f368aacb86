"""Holds others' evictions, such as those of `kubectl drain`, to what a PodDisruptionBudget means with parked pods.

A parked pod is Ready, so the API server counts it as available even while it cannot wake. It would let the last replica
that can answer be evicted.
"""

import asyncio
import contextlib
from http import HTTPStatus
from typing import Any

from gpulease.kube.api import BUDGETS, LEDGERS, PODS, Api
from gpulease.kube.errors import ApiError
from gpulease.model.budgets import Budget
from gpulease.model.ledger import Ledger
from gpulease.model.names import Json
from gpulease.model.pod import MANAGED_PODS, Pod
from gpulease.model.stored import Unreadable
from gpulease.rules.disruption import objection, spent_by_evicting
from gpulease.rules.parking import is_down
from gpulease_webhook.review import MalformedReview, reply_to


async def review_eviction(api: Api, review: Any) -> Json:
    """Refuses as a budget does, with a status on which a drain tries again. A failed read refuses nothing."""
    try:
        uid, namespace, name = (str(review["request"][key]) for key in ("uid", "namespace", "name"))
    except (LookupError, TypeError) as error:
        raise MalformedReview("the body is not an admission.k8s.io/v1 AdmissionReview of an eviction") from error
    verdict: Json = {"allowed": True}
    with contextlib.suppress(ApiError, Unreadable):
        if why := await _objection(api, namespace, name):
            status = {"code": HTTPStatus.TOO_MANY_REQUESTS, "reason": "TooManyRequests", "message": why}
            verdict = {"allowed": False, "status": status}
    return reply_to(uid, verdict)


async def _objection(api: Api, namespace: str, name: str) -> str:
    pod = Pod.from_json(await api.get(PODS, name, namespace))
    if not pod.managed:
        return ""
    budgets = list(map(Budget.from_json, (await api.list(BUDGETS, namespace)).items))
    if not (spent := spent_by_evicting(pod, budgets)):
        return ""
    others = map(Pod.from_json, (await api.list(PODS, namespace, labels=MANAGED_PODS)).items)
    may_park = [
        other
        for other in others
        if other.node and other.request and other.request.park and spent_by_evicting(other, spent)
    ]
    nodes = sorted({other.node for other in may_park})
    ledgers = map(Ledger.from_json, await asyncio.gather(*(api.get(LEDGERS, node) for node in nodes)))
    down = {grant.id for ledger in ledgers for grant in ledger.grants if is_down(ledger, grant)}
    stalled = [other for other in may_park if other.grant_id in down]
    return objection(pod, spent, stalled) if stalled else ""
