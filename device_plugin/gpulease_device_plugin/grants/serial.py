"""`serial-start`: whose turn it is to load on a card. Pure.

Two pods clash if they share a card and either asks to load alone. A pod waits for those that it clashes with: the ones
past the gate and not yet Ready, and the ones that came to the gate before it.
"""

from collections.abc import Mapping

from msgspec import Struct

from gpulease.model.ledger import Ledger
from gpulease.model.pod import Pod
from gpulease.settings import Settings

# The kubelet asks again within seconds. A pod that stays away for this long has lost its place.
_PLACE_KEPT = 60.0


class _Passage(Struct, frozen=True):
    """When a pod passed the gate."""

    at: float
    pod_version: int  # Ready counts only after this, since a restarting container may still be shown as Ready


class LoadingOrder:
    """The queue at one node's start gate."""

    def __init__(self, settings: Settings, now: float) -> None:
        self._settings = settings
        self._born = now
        self._passed: dict[str, _Passage] = {}
        self._last_asked: dict[str, float] = {}  # in order of arrival

    def ask(self, pod: Pod, pods: Mapping[str, Pod], ledger: Ledger, now: float) -> Pod | None:
        """Lets the pod pass, or returns one that it must wait for. `pods` are the node's, by UID."""
        self._forget(pods, now)
        if pod.uid not in self._passed:
            self._last_asked[pod.uid] = now
            queue = list(self._last_asked)
            ahead = [other for other in pods.values() if other.uid != pod.uid and self._loading(other, now)]
            ahead += [pods[uid] for uid in queue[: queue.index(pod.uid)]]
            if blocker := next((other for other in ahead if self._clash(pod, other, ledger)), None):
                return blocker
            del self._last_asked[pod.uid]
            self._passed[pod.uid] = _Passage(now, pod.version)
        return None

    def _forget(self, pods: Mapping[str, Pod], now: float) -> None:
        self._passed = {
            uid: passage
            for uid, passage in self._passed.items()
            if uid in pods and not (pods[uid].ready and pods[uid].version > passage.pod_version)
        }
        self._last_asked = {
            uid: at
            for uid, at in self._last_asked.items()
            if uid in pods and not pods[uid].leaving and now - at < _PLACE_KEPT
        }

    def _loading(self, pod: Pod, now: float) -> bool:
        if pod.uid in self._passed:
            since = self._passed[pod.uid].at
        elif pod.started_at is not None and pod.started_at < self._born and not pod.ready:
            since = pod.started_at  # it passed the gate of an earlier plugin process
        else:
            return False
        return not pod.finished and now - since < self._settings.serial_start_timeout

    def _clash(self, one: Pod, other: Pod, ledger: Ledger) -> bool:
        return (self._serial(one) or self._serial(other)) and bool(_cards(one, ledger) & _cards(other, ledger))

    def _serial(self, pod: Pod) -> bool:
        wish = pod.request.serial_start if pod.request else False
        return self._settings.serial_start if wish is None else wish


def _cards(pod: Pod, ledger: Ledger) -> set[str]:
    grant = ledger.grant(pod.grant_id)
    return {share.uuid for share in grant.devices} if grant else set()
