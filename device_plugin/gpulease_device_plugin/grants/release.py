"""Finding the grants that may go: the pod is gone or finished, and no process of it is left."""

from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger
from gpulease.model.pod import same_pod
from gpulease.model.shares import POD
from gpulease_device_plugin.machine import Machine
from gpulease_device_plugin.watch import NodeWatch

# A pod that the watch has not shown is most likely still being bound.
_BINDING_TIME = 5.0
_QUICKEST_POLL = 0.1
_SLOWEST_POLL = 2.0


class Departures:
    """Tracks each pod with a grant until it has ended and its processes are gone. Everything is keyed by pod UID."""

    def __init__(self, watch: NodeWatch, machine: Machine) -> None:
        self._watch = watch
        self._machine = machine
        self._ask_at: dict[str, float] | None = None  # when to look it up, should the watch not show it
        self._over_since: dict[str, float] = {}

    async def released(self, ledger: Ledger, now: float) -> set[str]:
        """The ids of grants to remove. Processes are listed after the pods are read, so none can start unseen."""
        grants = [grant for grant in ledger.grants if grant.holder.kind == POD]
        first_read_at = now if self._ask_at is None else now + _BINDING_TIME
        self._ask_at = {grant.holder.uid: (self._ask_at or {}).get(grant.holder.uid, first_read_at) for grant in grants}
        # A restore of etcd can bring a pod back.
        gone = {grant.holder.uid for grant in grants if not self._shows_running(grant)}
        self._over_since = {uid: since for uid, since in self._over_since.items() if uid in gone}
        for grant in grants:
            if grant.holder.uid not in self._over_since and await self._is_over(grant, self._ask_at, now):
                self._over_since[grant.holder.uid] = now
        if not self._over_since:
            return set()
        stopped = self._over_since.keys() - await self._machine.live_pods()
        return {grant.id for grant in grants if grant.holder.uid in stopped}

    def poll_interval(self, now: float) -> float:
        """Says in how many seconds to call `released` again, even if nothing changes."""
        if self._over_since:
            return min(max((now - max(self._over_since.values())) / 4, _QUICKEST_POLL), _SLOWEST_POLL)
        return min((at - now for at in (self._ask_at or {}).values() if at > now), default=float("inf"))

    def _shows_running(self, grant: Grant) -> bool:
        pod = same_pod(self._watch.pods.get(grant.holder.name, grant.holder.namespace), grant.holder)
        return pod is not None and not pod.finished

    async def _is_over(self, grant: Grant, ask_at: dict[str, float], now: float) -> bool:
        holder, pods = grant.holder, self._watch.pods
        if holder.uid in pods.set_aside.mentioned:
            return False
        if pod := same_pod(pods.get(holder.name, holder.namespace), holder):
            ask_at[holder.uid] = now
        elif now >= ask_at[holder.uid]:
            pod = same_pod(await pods.read(holder.name, holder.namespace), holder)
            ask_at[holder.uid] = now + _BINDING_TIME
        else:
            return False
        return pod is None or pod.finished
