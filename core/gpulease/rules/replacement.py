"""When the replacement of a pod that has yielded counts as demand.

Its controller makes it at once, whether or not anybody needs it. If idle pods yielded to it, two idle workloads would
swap without a pause. If they never did, a workload could stay down for ever. So it waits, and longer each time.
"""

import math
from collections.abc import Callable, Sequence

from gpulease.model.lease import Lease
from gpulease.model.pod import Pod
from gpulease.model.reasons import Reason
from gpulease.model.request import Request
from gpulease.model.shares import Holder

# A controller replaces a pod as it is evicted, or within this time of its end.
_REPLACED_IN = 120.0
_LONGEST_WAIT = 86400.0
# A pod that has held its grant for this many times its own wait, and at least this long, was not just taking turns.
_SETTLED_FACTOR, _SETTLED_AFTER = 4, 3600.0


def yields_before(pod: Pod, siblings: Sequence[Lease], is_gone: Callable[[Holder], bool]) -> int:
    """How many pods of its controller have yielded in a row before this one, or 0 if it replaces none that has.

    `siblings` are the leases of that controller's pods. A user who deletes the replacement has asked anew.
    """
    yielded = [
        lease
        for lease in siblings
        if lease.reason == Reason.YIELDED
        and _yielded_at(lease) <= pod.created_at <= (lease.status.ended_at or math.inf) + _REPLACED_IN
    ]
    since = min(map(_yielded_at, yielded), default=math.inf)
    later = (lease for lease in siblings if lease.created_at >= since and lease.holder != pod.holder)
    if len(yielded) <= sum(bool(lease.grant_id) or is_gone(lease.holder) for lease in later):
        return 0
    latest = max(yielded, key=_yielded_at)
    held = _yielded_at(latest) - (latest.status.granted_at or math.inf)
    has_settled = held > max(_SETTLED_FACTOR * _wait(latest.request, latest.yields), _SETTLED_AFTER)
    return 1 if has_settled else latest.yields + 1


def demand_at(pod: Pod, yields: int) -> float:
    """Returns the time from which idle pods yield to this one."""
    return pod.created_at + _wait(pod.request, yields) if yields else -math.inf


def _wait(request: Request | None, yields: int) -> float:
    first = (request and request.yield_when_idle) or 0
    return min(first * 2.0 ** min(yields - 1, 32), max(first, _LONGEST_WAIT))


def _yielded_at(lease: Lease) -> float:
    """A second early, since the times of creation that it is compared with are cut to the second."""
    return (lease.status.revoked_at or math.inf) - 1
