"""When each grant last did GPU work. Unknown use counts as work, and so does the time before this process began."""

from collections.abc import Set as AbstractSet
from dataclasses import replace

from gpulease.model.ledger import Grant, Ledger, ParkState
from gpulease_device_plugin.usage import Readings, pods_of


class Idleness:
    """Marks a grant as quiet after `idle_after` without GPU work, and as yielding after its own `yield-when-idle`.

    Only the change between busy and idle is written, so a holder that stays either costs no write.
    """

    def __init__(self, idle_after: float) -> None:
        self._idle_after = idle_after
        self._last_busy: dict[str, float] = {}  # by grant id
        self._seen_busy: set[str] = set()  # by this process; the others keep the mark that its predecessor made
        self._probed_at = 0.0

    def record(self, ledger: Ledger, readings: Readings, ready_pods: AbstractSet[str], now: float) -> None:
        self._probed_at = now
        busy = {grant.id for grant in ledger.grants if not _idle(ledger, grant, readings, ready_pods)}
        self._last_busy = {
            grant.id: now if grant.id in busy else self._last_busy.get(grant.id, now) for grant in ledger.grants
        }
        self._seen_busy = (self._seen_busy | busy) & self._last_busy.keys()

    def marked(self, ledger: Ledger) -> Ledger:
        """The same object, if no mark changes."""
        grants = tuple(map(self._marked, ledger.grants))
        return ledger if grants == ledger.grants else replace(ledger, grants=grants)

    def _marked(self, grant: Grant) -> Grant:
        yielded = self._idle_for(grant, None if grant.reservation else grant.yield_after)
        quiet = self._idle_for(grant, self._idle_after)
        if grant.id not in self._seen_busy and grant.park_state is not ParkState.PARKED:
            quiet = grant.quiet_since or quiet
        if (yielded is None) != (grant.idle_since is None):
            grant = replace(grant, idle_since=yielded)
        return grant if (quiet is None) == (grant.quiet_since is None) else replace(grant, quiet_since=quiet)

    def _idle_for(self, grant: Grant, seconds: float | None) -> float | None:
        """Since when it is idle, if that is so long ago."""
        since = self._last_busy.get(grant.id)
        if since is None or seconds is None or grant.park_state is ParkState.PARKED:
            return None
        return round(since, 3) if self._probed_at - since >= seconds else None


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
