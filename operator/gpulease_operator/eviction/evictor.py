"""Telling a pod to stop. Nothing here waits for it, and nothing here frees its memory."""

import asyncio
import contextlib
from weakref import WeakValueDictionary

from gpulease.decision_log import log_decision
from gpulease.kube.api import PODS, PatchType
from gpulease.kube.errors import ApiError, Conflict, NotFound, Throttled, Unavailable
from gpulease.model.names import INTERRUPTED_CONDITION, Json
from gpulease.model.pod import Pod
from gpulease.model.reasons import OWN_FAULT, Reason
from gpulease.model.times import format_time
from gpulease.rules import disruption
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.eviction.actions import ClearInterruption, DeletePod, Evict, FailPod
from gpulease_operator.executor import Executor


class Evictor:
    """Asks a pod's disruption budget, says on the pod whether its end is its own fault, and stops it."""

    def __init__(self, cluster: OperatorCluster, executor: Executor) -> None:
        self._cluster, self._api = cluster, cluster.api
        executor.on(Evict, lambda _, action: self.evict(action.pod, action.reason, action.grace))
        executor.on(DeletePod, lambda _, action: self.delete(action.pod, action.reason, action.grace))
        executor.on(FailPod, lambda _, action: self._fail(action.pod, action.reason))
        executor.on(ClearInterruption, lambda _, action: self._clear_interruption(action.pod))
        self._turns = WeakValueDictionary[str, asyncio.Lock]()  # by namespace

    def turn_for(self, pod: Pod) -> asyncio.Lock:
        """The API server does not count a parked pod against its budget, so we must see each stop before the next."""
        own = asyncio.Lock()
        return self._turns.setdefault(pod.namespace, own) if self._cluster.budgets_in[pod.namespace] else own

    async def evict(self, pod: Pod, reason: Reason, grace: int) -> str:
        """Returns what blocks the eviction, or nothing."""
        await self._say_whose_fault(pod, reason)
        async with self.turn_for(pod):
            obstacle = await self._objection_for_parked(pod) or await self._ask_to_evict(pod, grace, dry_run=False)
        if not obstacle:
            log_decision("eviction", pod.holder, pod.node, reason, id=pod.grant_id)
        return obstacle

    async def obstacle_to(self, pod: Pod) -> str:
        """What would block an eviction."""
        return await self._ask_to_evict(pod, pod.grace, dry_run=True) or await self._objection_for_parked(pod)

    async def delete(self, pod: Pod, reason: Reason, grace: int) -> None:
        """Deletes a pod in spite of its disruption budget, but with a grace period.

        This also shortens one that is running.
        """
        await self._say_whose_fault(pod, reason)
        with contextlib.suppress(NotFound):
            await self._api.delete(PODS, pod.name, pod.namespace, uid=pod.uid, grace=grace)
            log_decision("eviction", pod.holder, pod.node, reason, id=pod.grant_id, forced="true")

    async def _fail(self, pod: Pod, reason: Reason) -> None:
        await self._say_whose_fault(pod, reason)
        message = f"Node {pod.node} is lost, so gpulease has given the pod up. It may still be running there."
        await self._patch_status(pod, {"phase": "Failed", "reason": Reason.NODE_LOST.value, "message": message})

    async def _clear_interruption(self, pod: Pod) -> None:
        await self._set_condition(pod, "Reprieved", interrupted=False)

    async def _say_whose_fault(self, pod: Pod, reason: Reason) -> None:
        """This must come first, since a Job judges its pod as soon as that has stopped."""
        if (interrupted := reason not in OWN_FAULT) != pod.interrupted:
            await self._set_condition(pod, reason.value, interrupted=interrupted)

    async def _set_condition(self, pod: Pod, reason: str, *, interrupted: bool) -> None:
        condition = {"type": INTERRUPTED_CONDITION, "status": str(interrupted), "reason": reason}
        now = format_time(int(self._cluster.clock()))
        await self._patch_status(pod, {"conditions": [condition | {"lastTransitionTime": now}]})

    async def _patch_status(self, pod: Pod, status: Json) -> None:
        body = {"metadata": {"uid": pod.uid}, "status": status}
        with contextlib.suppress(NotFound):
            self._cluster.pods.observe(
                await self._api.patch(PODS, pod.name, pod.namespace, body, sub="status", form=PatchType.STRATEGIC)
            )

    async def _objection_for_parked(self, pod: Pod) -> str:
        """Where no pod is stalled, the API server's own answer is the same. A cached budget may be one stop behind."""
        cluster, stalled = self._cluster, self._cluster.holders.stalled_in(pod.namespace)
        if not stalled:
            return ""
        for budget in disruption.spent_by_evicting(pod, cluster.budgets_in[pod.namespace]) or ():
            await cluster.budgets.read(budget.name, budget.namespace)
        return disruption.objection(pod, cluster.budgets_in[pod.namespace], stalled)

    async def _ask_to_evict(self, pod: Pod, grace: int, *, dry_run: bool) -> str:
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": pod.namespace, "name": pod.name},
            "deleteOptions": {"preconditions": {"uid": pod.uid}, "gracePeriodSeconds": grace},
        }
        try:
            await self._api.create(PODS, body, sub="eviction", dry_run=dry_run)
        except NotFound:
            pass
        except (Conflict, Throttled, Unavailable):
            raise
        except ApiError as refusal:
            return refusal.message.rstrip(".") + "."
        return ""
