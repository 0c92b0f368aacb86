"""Decides which holders are idle, and marks their grants. It has no I/O and no clock.

A pod is idle while the cap's library sees no call that launches, copies or allocates, and NVML shows no work. Whatever
is unknown counts as work, and so does the time before this process began.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from gpulease.model.backoff import Backoff
from gpulease.model.grant import Grant, Parking, ParkState
from gpulease.model.ledger import Ledger
from gpulease.model.pod import Pod
from gpulease.model.shares import POD
from gpulease.rules.parking import resumed
from gpulease_device_plugin.usage.accounting import Readings

# A pod that keeps failing stays marked for this long into each attempt. After that it may be loading in earnest, so
# the mark comes off, and returns with its old date if the attempt fails too.
BRIEF_ATTEMPT = 10.0
# An attempt that lasts this long was a recovery, and a later failure starts the count from nothing.
RECOVERY = 300.0
# A replica that has worked at every probe for this long is marked as busy, so that a parked sibling is woken.
BUSY_AFTER = 30.0

# By grant id: whether the library has seen a call since the last probe. A pod without the library is left out.
Calls = Mapping[str, bool]


@dataclass(slots=True)
class _Failing:
    """A run of failed attempts, which counts as one stretch of idleness."""

    idle_since: float
    blocks_gpu: bool  # the GPU container is the one that fails, so its attempts may touch the GPU
    attempt_began: float | None = None


@dataclass(slots=True)
class _Activity:
    """What the probes have shown of one grant."""

    reservation: str  # the id of the grant that it is inside
    last_busy: float  # the last probe at which it worked, started or loaded, or could not be judged
    last_unwatched: float  # the last one at which it had a GPU process that runs without the library
    failing: _Failing | None = None
    working_since: float | None = None  # for a controller's Ready pod, the first probe of an unbroken run of work

    def quiet_since(self, now: float) -> float:
        failing = self.failing
        if failing and (failing.attempt_began is None or now - failing.attempt_began < BRIEF_ATTEMPT):
            return failing.idle_since
        return self.last_busy

    def idle_since(self, now: float) -> float:
        """NVML alone misses light work. That is good enough for a report, and not for taking a pod's room."""
        return max(self.quiet_since(now), self.last_unwatched)


class Idleness:
    """Marks a grant as quiet after `idle_after` without GPU work, and as yielding after its own `yield-when-idle`.

    Only the change between busy and idle is written, so a holder that stays either costs no write.
    """

    def __init__(self, idle_after: float) -> None:
        self._idle_after = idle_after
        self._activities: dict[str, _Activity] = {}  # by grant id; a parked grant has none
        self._seen_busy: set[str] = set()  # by this process; the others keep the mark that its predecessor made
        self._quiet_since: dict[str, float] = {}  # by grant id, as of the last probe
        self._idle_since: dict[str, float] = {}
        self._probed_at = 0.0

    def record(self, ledger: Ledger, readings: Readings, pods: Mapping[str, Pod], calls: Calls, now: float) -> None:
        """Takes in one probe. `pods` are the node's, by UID."""
        # A parked pod's count starts again when it has woken, or two pods would swap without end.
        awake = [grant for grant in ledger.grants if grant.park_state is not ParkState.PARKED]
        before, self._activities, self._probed_at = self._activities, {}, now
        for grant in awake:
            activity = before.pop(grant.id, None) or _Activity(grant.reservation, now, 0.0)
            self._activities[grant.id], activity.reservation = activity, grant.reservation
            if _observe(activity, grant, readings, pods.get(grant.holder.uid), calls.get(grant.id), now):
                self._seen_busy.update((grant.id, grant.reservation))
        self._seen_busy &= self._activities.keys()
        for departed in before.values():
            if reservation := self._activities.get(departed.reservation):
                reservation.last_busy = max(reservation.last_busy, departed.quiet_since(now))
                reservation.last_unwatched = max(reservation.last_unwatched, departed.last_unwatched)
        self._quiet_since = {grant_id: activity.quiet_since(now) for grant_id, activity in self._activities.items()}
        self._idle_since = {grant_id: activity.idle_since(now) for grant_id, activity in self._activities.items()}
        for grant in awake:
            if grant.reservation in self._activities:
                for since in (self._quiet_since, self._idle_since):
                    since[grant.reservation] = max(since[grant.reservation], since[grant.id])

    def marked(self, ledger: Ledger) -> Ledger:
        """The same object, if no mark changes."""
        grants = tuple(map(self._marked, ledger.grants))
        return ledger if grants == ledger.grants else replace(ledger, grants=grants)

    def _marked(self, grant: Grant) -> Grant:
        yielded = quiet = None
        if grant.park_state is not ParkState.PARKED:
            if grant.yield_after is not None and not grant.reservation:
                yielded = self._if_as_old_as(self._idle_since.get(grant.id), grant.yield_after)
            quiet = self._if_as_old_as(self._quiet_since.get(grant.id), self._idle_after)
            if grant.id not in self._seen_busy:
                quiet = grant.quiet_since or quiet
        if grant.parking and grant.park_state is ParkState.AWAKE:
            grant = self._with_work_noted(grant, grant.parking, has_yielded=yielded is not None)
        if (yielded is None) != (grant.idle_since is None):
            grant = replace(grant, idle_since=yielded)
        return grant if (quiet is None) == (grant.quiet_since is None) else replace(grant, quiet_since=quiet)

    def _with_work_noted(self, grant: Grant, parking: Parking, *, has_yielded: bool) -> Grant:
        activity, noted = self._activities.get(grant.id), parking
        if grant.idle_since is not None and not has_yielded and grant.id in self._seen_busy:
            noted = resumed(noted, round(self._probed_at, 3))
        busy_since = self._if_as_old_as(activity.working_since if activity else None, BUSY_AFTER)
        if (busy_since is None) != (noted.busy_since is None):
            noted = replace(noted, busy_since=busy_since)
        return grant if noted is parking else replace(grant, parking=noted)

    def _if_as_old_as(self, since: float | None, seconds: float) -> float | None:
        return round(since, 3) if since is not None and self._probed_at - since >= seconds else None


def _observe(
    activity: _Activity, grant: Grant, readings: Readings, pod: Pod | None, called: bool | None, now: float
) -> bool:
    """Adds one probe to a grant's activity, and returns whether the grant was busy at it."""
    by_card = [readings[share.uuid].pods if share.uuid in readings else None for share in grant.devices]
    # The node cannot see what a pod does under a sandboxed runtime, nor all that one does which gets round the library.
    if None in by_card or grant.sandboxed or grant.bypass or (pod is None and grant.holder.kind == POD):
        activity.last_busy, activity.failing, activity.working_since = now, None, None
        return True
    if pod is None:
        return False  # a reservation has no processes of its own, and follows the pods inside it
    uses = [users[pod.uid] for users in by_card if users and pod.uid in users]
    works = bool(called) or any(use.busy is not False for use in uses)
    activity.working_since = (activity.working_since or now) if works and pod.ready and pod.controller else None
    if uses and called is None:
        activity.last_unwatched = now
    # A pod's status lags, so a GPU process means that the next attempt has begun, whatever the status says.
    blocked = pod.backoff is Backoff.BLOCKS_GPU and not uses
    backs_off = not works and (blocked or pod.backoff is Backoff.BESIDE_GPU)
    if backs_off:
        activity.failing = _Failing(activity.failing.idle_since if activity.failing else activity.last_busy, blocked)
    elif failing := activity.failing:
        if failing.attempt_began is None:
            failing.attempt_began = now
        if now - failing.attempt_began >= RECOVERY or (works and not failing.blocks_gpu):
            activity.failing = None
    if busy := works or not (pod.ready or backs_off):
        activity.last_busy = now
    return busy
