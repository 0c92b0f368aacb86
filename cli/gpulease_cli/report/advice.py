"""What would give a holder's spare memory back. Following it in order must leave every pod able to run."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpulease.model import lease_status
from gpulease.model.ask import Ask
from gpulease.model.lease import Lease
from gpulease.model.names import REQUEST_PREFIX, SPLIT_LABEL
from gpulease.model.quantities import format_mib
from gpulease.model.shares import POD, Holder
from gpulease.planner.answers import Fits
from gpulease.planner.plan import plan
from gpulease_cli.view import View
from gpulease_cli.words import listed

# An uncapped pod's peak is sampled, and any pod's next may be higher, so a size that is advised leaves room above it.
_HEADROOM = 1.25
_STEP_MIB = 1024
_ONE_AT_A_TIME = "set maxSurge: 0 and maxUnavailable: 1 in spec.strategy.rollingUpdate, which stops each old pod first"

Hint = Callable[[str, str], str]  # a command that can be pasted, from its words and the namespace


class Smaller(NamedTuple):
    """A size for each card, and the steps that lead to it."""

    mib: int
    steps: list[str]


def workload_of(lease: Lease) -> str:
    return lease.workload or f"{'Reservation' if lease.is_reservation else 'Pod'}/{lease.holder.name}"


class Adviser:
    """Made for one moment."""

    def __init__(self, view: View, hint: Hint, now: float, min_age: float) -> None:
        self._view, self._hint, self._old_enough_by = view, hint, now - min_age
        self._peaks = Counter[tuple[str, str]]()  # by namespace and workload
        self._inside = defaultdict[tuple[str, str], list[Lease]](list)  # by namespace and reservation
        self._waiting_for = {
            (pod.namespace, pod.request.lease): pod
            for pod in (view.unbound_pods.values() if view.unbound_pods else ())
            if pod.waiting and pod.request and pod.request.lease
        }
        for lease in view.leases.values():
            key = lease.namespace, workload_of(lease)
            self._peaks[key] = max(self._peaks[key], lease.peak_mib)
            if lease.has_grant and lease.status.reservation:
                self._inside[lease.namespace, lease.status.reservation].append(lease)

    def peak_mib(self, lease: Lease) -> int:
        """The highest of any replica, be that young, parked, ended or of another size."""
        return self._peaks[lease.namespace, workload_of(lease)]

    def has_shown_its_needs(self, lease: Lease) -> bool:
        return bool(lease.peak_mib) and (lease.status.granted_at or math.inf) <= self._old_enough_by

    def smaller(self, leases: Sequence[Lease]) -> Smaller | None:
        """For the holders of one workload that have one size."""
        first = leases[0]
        if not any(map(self.has_shown_its_needs, leases)):
            return None
        if first.is_reservation:
            return self._smaller_reservation(first)
        enough = math.ceil(self.peak_mib(first) * _HEADROOM / _STEP_MIB) * _STEP_MIB
        # An elastic pod gives back by itself all but what is certain.
        asked = first.status.certain_mib or max(share.memory_mib for share in first.status.devices)
        return Smaller(enough, [self._for_size(first, enough)]) if enough <= asked - _STEP_MIB else None

    def for_idleness(self, lease: Lease) -> str:
        if lease.is_reservation:
            if pods := sorted(inner.holder.name for inner in self._inside[lease.namespace, lease.name]):
                return f"Stop {listed(pods)} inside it, and then release it. Releasing it now would evict them."
            if waiter := self._waiting_for.get((lease.namespace, lease.name)):
                return (
                    f"{waiter.name} waits to run inside it; see `{self._hint(f'why {waiter.name}', lease.namespace)}`"
                )
            return self._hint(f"release lease/{lease.name}", lease.namespace)
        if lease.status.reservation:
            return "End it. A gang neither yields nor parks."
        if lease.status.is_true(lease_status.PARKABLE):
            return self._hint(f"park pod/{lease.holder.name}", lease.namespace)
        if lease.request and lease.request.yield_when_idle:
            return "Nothing: it has offered to yield when its room is needed."
        keys = f'{REQUEST_PREFIX}yield-when-idle: 30m, and {REQUEST_PREFIX}park: "true" to keep its state'
        return f"{_where(lease)}, add {keys}.{self._rollout_note(lease, max(lease.booked))}"

    def _smaller_reservation(self, reservation: Lease) -> Smaller | None:
        """It needs what its pods ask for, whatever they use. So they shrink first, and an empty one tells nothing."""
        key = reservation.namespace, reservation.name
        if not self._inside[key] or key in self._waiting_for:
            return None
        groups, steps, need = defaultdict[str, list[Lease]](list), list[str](), Counter[str]()
        for inner in self._inside[key]:
            groups[workload_of(inner)].append(inner)
        for leases in groups.values():
            smaller = None if SPLIT_LABEL in leases[0].labels else self.smaller(leases)
            steps += smaller.steps if smaller else []
            for lease in leases:
                for share in lease.status.devices:
                    need[share.uuid] += lease.status.max_mib or (smaller.mib if smaller else share.memory_mib)
        if (enough := max(need.values())) > max(share.memory_mib for share in reservation.status.devices) - _STEP_MIB:
            return None
        steps += ["Once its pods run at those sizes, shrink the reservation:"] if steps else []
        resize = f"resize lease/{reservation.name} --memory {format_mib(enough)}"
        return Smaller(enough, [*steps, self._hint(resize, reservation.namespace)])

    def _for_size(self, lease: Lease, mib: int) -> str:
        if SPLIT_LABEL in lease.labels:
            return (
                f"{_where(lease)}, lower the containers' parts that are too large, and any {REQUEST_PREFIX}memory "
                f"by as much. Only the peak of their sum is known, for which {format_mib(mib)} would do."
            )
        outer = self._view.leases.get(lease.status.reservation, lease.namespace)
        if lease.workload or (outer and outer.gang):
            return (
                f"{_where(lease)}, ask for {REQUEST_PREFIX}memory: {format_mib(mib)}.{self._rollout_note(lease, mib)}"
            )
        return self._hint(f"resize pod/{lease.holder.name} --memory {format_mib(mib)}", lease.namespace)

    def _rollout_note(self, lease: Lease, mib: int) -> str:
        """A rolling update starts a new pod before it stops an old one, and hangs if that has no room."""
        if not lease.workload.startswith("Deployment/") or lease.request is None:
            return ""
        if not lease.status.reservation and self._view.ledgers is not None:
            extra = Ask.of(
                Holder(POD, lease.namespace, "", ""), replace(lease.request, memory_mib=mib, memory_percent=None)
            )
            # The lease does not say which other nodes its pods accept.
            if isinstance(plan(self._view.snapshot, extra, [lease.node], displace=False, keep=False), Fits):
                return ""
        return f" There may be no room for an extra pod, so also {_ONE_AT_A_TIME}."


def _where(lease: Lease) -> str:
    """A Job's template cannot change."""
    if lease.workload.startswith("Job/"):
        return "For its next run"
    return "In its pod template" if lease.workload else "When it is next created"
