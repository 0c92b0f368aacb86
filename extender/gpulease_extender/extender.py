"""The scheduler's four verbs, on JSON in kube-scheduler's wire format. Only bind does any I/O."""

import asyncio
import logging
import time
from collections.abc import Mapping

from gpulease import metrics
from gpulease.kube.api import Api
from gpulease.kube.cluster import Cluster
from gpulease.kube.errors import ApiError
from gpulease.model.ask import Ask
from gpulease.model.names import Json
from gpulease.model.pod import Pod, has_soft_preferences
from gpulease.model.reasons import REFUSALS, TEXT_PREFIX, Reason, Refused, failure_text
from gpulease.model.shares import Holder
from gpulease.model.times import Clock
from gpulease.planner.answers import Fits
from gpulease.planner.nominations import accounts_allow
from gpulease.planner.victims import room_without
from gpulease.rules import placement
from gpulease.rules.ranking import queue_key
from gpulease.scheduling.scheduler import Scheduler
from gpulease.settings import Settings
from gpulease_extender import wire
from gpulease_extender.binder import CannotBind, bind
from gpulease_extender.waker import Waker

log = logging.getLogger(__name__)

_NOT_READY = {"Error": TEXT_PREFIX + "the extender is still reading the cluster"}
_TEXTS = {reason: failure_text(reason) for reason in REFUSALS}
_TOP_SCORE = 10
# Time for the victims of kube-scheduler's own preemption to stop, before ours looks for others.
_LEFT_TO_KUBE_SCHEDULER = 60.0


class Extender:
    """Puts a `Scheduler` and the grant protocol behind kube-scheduler's verbs."""

    def __init__(self, api: Api, settings: Settings, clock: Clock = time.time) -> None:
        self.cluster = Cluster(api, settings, clock)
        self.scheduler = Scheduler(self.cluster, lambda ask: self._waker.wake(ask.holder), self._is_waiting)
        self.ready = False
        self._waker: Waker = Waker(self.cluster, self.scheduler.forget)
        self.cluster.pods.listen(self._pod_changed)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for loop in (self.cluster.run(), self.scheduler.run(), self._waker.run()):
                group.create_task(loop)
            # Pods take far the longest to list, and only the search for victims needs them all. A bind reads its own.
            for cache in self.cluster.caches:
                if cache is not self.cluster.pods:
                    await cache.synced.wait()
            self.scheduler.rooms.refresh()
            self.ready = True
            await self.cluster.synced()
            # The queue of an earlier process is lost, so every waiting pod is woken and filtered again.
            asks = [
                pod.ask for pod in self.cluster.pods.values() if pod.waiting and not (pod.member and pod.member.gates)
            ]
            for ask in sorted(filter(None, asks), key=queue_key):
                self._waker.wake(ask.holder)

    @property
    def is_serving(self) -> bool:
        """It has become ready, and none of its watches has failed since."""
        return self.ready and all(cache.current for cache in self.cluster.caches if cache.complete)

    def filter(self, args: Json) -> Json:
        pod, offered = wire.pod_in(args), wire.offered_in(args)
        if not self.ready:
            return _NOT_READY
        if (ask := pod.ask) is None:
            return self._refusing(args, dict.fromkeys(offered, Reason.INVALID_REQUEST))
        has_preferences, answer = _prefers(args), self.scheduler.place(ask, offered)
        self._waker.cancel(pod.uid)
        if not isinstance(answer, Fits):
            return self._refusing(args, answer.by_node)
        node = answer.seats[0].node
        is_nominated = node in self.cluster.nominations.get(pod.uid, ()) or answer.ask.move is not None
        if not is_nominated and (has_preferences or self.cluster.nodes.items[node].discouraged):
            return wire.passing(args, self.scheduler.fitting(ask, offered))
        return wire.passing(args, [node])

    def prioritize(self, args: Json) -> list[Json]:
        ask, offered = wire.pod_in(args).ask, wire.offered_in(args)
        ranks = self.scheduler.ranks(ask, offered) if ask and self.ready else {}
        # Points are spread evenly by rank. The most stays well below what kube-scheduler gives a preferred affinity.
        count = max(ranks.values(), default=0) + 1
        return [{"Host": node, "Score": _TOP_SCORE * (count - ranks.get(node, count)) // count} for node in offered]

    async def bind(self, args: Json) -> Json:
        holder, node = wire.binding_in(args)
        if not self.ready:
            return _NOT_READY
        try:
            await bind(self.cluster, holder, node)
        except (CannotBind, Refused, ApiError) as error:
            metrics.BIND_FAILURES.inc()
            log.info("did not bind %r/%r to %r: %s", holder.namespace, holder.name, node, error)
            return {"Error": str(error) if isinstance(error, Refused) else TEXT_PREFIX + str(error)}
        finally:
            self.scheduler.rooms.forget(holder.uid)
        return {"Error": ""}

    def preempt(self, args: Json) -> Json:
        """Keeps only the nodes where kube-scheduler's victims would also leave the GPU memory."""
        ask, proposed = wire.pod_in(args).ask, wire.victims_in(args)
        if ask is None or not self.ready or self.scheduler.nominator.preempts_for(ask.holder.uid):
            return {"NodeNameToMetaVictims": {}}
        helpful = {node: victims for node, victims in proposed.items() if self._would_fit(ask, node, victims["Pods"])}
        if helpful:
            self.scheduler.nominator.defer(ask.holder, _LEFT_TO_KUBE_SCHEDULER)
        return {"NodeNameToMetaVictims": helpful}

    def _would_fit(self, ask: Ask, node: str, victims: list[Json]) -> bool:
        ledger, uids = self.cluster.ledgers.get(node), {victim["UID"] for victim in victims}
        if ledger is None or not uids or not self.cluster.usable(node):
            return False
        ending = [grant for grant in ledger.grants if grant.holder.uid in uids]
        room = room_without(self.cluster.rooms.as_on(ask, ledger), ledger, {grant.id for grant in ending})
        devices = placement.choose(ask.request, room)
        return bool(devices) and accounts_allow(
            ask, ledger, devices, ending, self.cluster.headroom_after_assumptions(ask)
        )

    def _refusing(self, args: Json, refusals: Mapping[str, Reason]) -> Json:
        """The nodes are marked unresolvable, since kube-scheduler's own preemption cannot see GPU memory."""
        texts = {node: _TEXTS[reason] for node, reason in refusals.items()}
        return {**wire.passing(args, []), "FailedAndUnresolvableNodes": texts}

    def _is_waiting(self, holder: Holder) -> bool:
        pod = self.cluster.pod(holder)
        return pod is not None and pod.waiting

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old and (new is None or new.uid != old.uid):
            self._forget(old.uid)
        if new and not new.waiting:
            self._forget(new.uid)
        elif new and new.refused:
            self._queue_if_never_offered(new)

    def _queue_if_never_offered(self, pod: Pod) -> None:
        """kube-scheduler calls no filter for a pod that lacks CPU or RAM everywhere, which victims may free."""
        is_known = self.scheduler.waiters.get(pod.uid) or pod.uid in self.scheduler.rooms.assumptions
        if not is_known and pod.demands and pod.demands.takes_resources and (ask := pod.ask) and not ask.request.lease:
            self.scheduler.enqueue(ask, ())

    def _forget(self, uid: str) -> None:
        self.scheduler.forget(uid)
        self._waker.cancel(uid)


def _prefers(args: Json) -> bool:
    try:
        return has_soft_preferences(args["Pod"]["spec"])
    except (TypeError, AttributeError):
        raise wire.Malformed("the affinity or the spread constraints of Pod are not those of a pod") from None
