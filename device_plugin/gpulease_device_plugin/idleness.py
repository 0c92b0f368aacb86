"""When each grant last did GPU work. Unknown use counts as work, and so does the time before this process began."""

from collections.abc import Set as AbstractSet
from dataclasses import replace

from gpulease.model.ledger import Grant, Ledger, ParkState
from gpulease_device_plugin.usage import Readings, pods_of


class Idleness:
    """Marks a grant with `yield-when-idle` as idle once its pods have done no GPU work for that long."""

    def __init__(self) -> None:
        self._last_busy: dict[str, float] = {}  # by grant id
        self._probed_at = 0.0

    @property
    def is_counting(self) -> bool:
        return bool(self._last_busy)

    def record(self, ledger: Ledger, readings: Readings, ready_pods: AbstractSet[str], now: float) -> None:
        self._probed_at = now
        self._last_busy = {
            grant.id: self._last_busy.get(grant.id, now) if _idle(ledger, grant, readings, ready_pods) else now
            for grant in ledger.outer_grants
            if grant.yield_after is not None
        }

    def marked(self, ledger: Ledger) -> Ledger:
        return replace(ledger, grants=tuple(map(self._marked, ledger.grants)))

    def _marked(self, grant: Grant) -> Grant:
        since = self._last_busy.get(grant.id)
        parked = grant.park_state is ParkState.PARKED
        yielded = not parked and since is not None and self._probed_at - since >= (grant.yield_after or 0)
        if yielded == (grant.idle_since is not None):
            return grant
        return replace(grant, idle_since=round(since, 3) if since is not None and yielded else None)


def _idle(ledger: Ledger, grant: Grant, readings: Readings, ready_pods: AbstractSet[str]) -> bool:
    if grant.park_state is ParkState.PARKED:
        return False  # its idle time starts again when it has woken, or two pods would swap without end
    pods = pods_of(ledger, grant)
    if not ready_pods >= set(pods):
        return False  # it pulls its image or loads its model
    for share in grant.devices:
        uses = readings[share.uuid].pods if share.uuid in readings else None
        if uses is None or any(uses[uid].busy is not False for uid in pods if uid in uses):
            return False
    return True
