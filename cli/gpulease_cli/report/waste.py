"""Which workloads hold memory that they do not use, and what would give it back. Leases alone tell this."""

import math
from collections.abc import Callable, Sequence

from msgspec import Struct

from gpulease.model import lease_status
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.names import REQUEST_PREFIX
from gpulease.model.quantities import format_mib
from gpulease.model.times import format_optional
from gpulease_cli.view import View

# An uncapped pod's peak is sampled, and any pod's next may be higher, so a size that is advised leaves room above it.
_HEADROOM = 1.25
_STEP_MIB = 1024

Hint = Callable[[str, str], str]  # a command that can be pasted, from its words and the namespace


class Waste(Struct, frozen=True):
    """The holders of one workload that have one size. `-o json` prints it as it is, so the names are public."""

    namespace: str
    workload: str  # such as Deployment/chat, Pod/notebook or Reservation/desk
    team: str | None
    holders: int
    held_mib: int  # by all of them
    each_mib: int  # on one card
    peak_mib: int | None  # on one card
    idle_holders: int
    idle_since: str | None  # the latest of theirs
    spare_mib: int  # all that the idle ones hold, and what the others would not miss
    advice: list[str]


class WasteReport(Struct, frozen=True):
    """Largest first."""

    namespace: str | None
    held_mib: int
    spare_mib: int
    unjudged: int  # holders that are too young, or whose use the driver does not tell
    workloads: list[Waste]


def waste_of(view: View, hint: Hint, now: float, min_age: float) -> WasteReport:
    gangs = {(lease.namespace, lease.name) for lease in view.leases.values() if lease.gang}
    groups, held_mib, unjudged = dict[tuple[str, str, int], list[Lease]](), 0, 0
    for lease in view.leases.values():
        outer = lease.status.reservation
        # A reservation answers for the pods inside it, and a gang's members answer for the gang.
        if lease.phase is not Phase.ACTIVE or not _sizes(lease) or (outer and (lease.namespace, outer) not in gangs):
            continue
        held_mib += sum(_sizes(lease))
        if lease_status.idle_since(lease) or (now - (lease.status.granted_at or now) >= min_age and lease.peak_mib):
            own = f"{'Reservation' if lease.is_reservation else 'Pod'}/{lease.holder.name}"
            groups.setdefault((lease.namespace, lease.workload or own, max(_sizes(lease))), []).append(lease)
        else:
            unjudged += 1
    found = filter(None, (_waste(workload, mib, leases, hint) for (_, workload, mib), leases in groups.items()))
    rows = sorted(found, key=lambda row: (-row.spare_mib, row.namespace, row.workload))
    return WasteReport(view.namespace, held_mib, sum(row.spare_mib for row in rows), unjudged, rows)


def _sizes(lease: Lease) -> list[int]:
    return [share.memory_mib for share in lease.status.devices]


def _waste(workload: str, each_mib: int, leases: Sequence[Lease], hint: Hint) -> Waste | None:
    peak = max(lease.peak_mib for lease in leases)
    enough = math.ceil(peak * _HEADROOM / _STEP_MIB) * _STEP_MIB
    # An elastic pod gives back by itself all but what is certain.
    too_large = peak > 0 and enough <= (leases[0].status.certain_mib or each_mib) - _STEP_MIB
    idle = {lease.name: since for lease in leases if (since := lease_status.idle_since(lease))}
    if not idle and not too_large:
        return None
    kept = [0 if lease.name in idle else enough if too_large else each_mib for lease in leases]
    first = min(leases, key=lambda lease: (lease.name not in idle, lease.name))
    return Waste(
        namespace=first.namespace,
        workload=workload,
        team=first.status.team or None,
        holders=len(leases),
        held_mib=sum(sum(_sizes(lease)) for lease in leases),
        each_mib=each_mib,
        peak_mib=peak or None,
        idle_holders=len(idle),
        idle_since=format_optional(max(idle.values(), default=None)),
        spare_mib=sum(max(mib - keep, 0) for lease, keep in zip(leases, kept, strict=True) for mib in _sizes(lease)),
        advice=[_for_idleness(first, hint)] * bool(idle) + [_for_size(first, format_mib(enough), hint)] * too_large,
    )


def _for_idleness(lease: Lease, hint: Hint) -> str:
    if lease.is_reservation:
        return hint(f"release lease/{lease.name}", lease.namespace)
    if lease.status.reservation:
        return "End it. A gang neither yields nor parks."
    if lease.status.is_true(lease_status.PARKABLE):
        return hint(f"park pod/{lease.holder.name}", lease.namespace)
    if lease.request and lease.request.yield_when_idle:
        return "Nothing: it has offered to yield when its room is needed."
    where = "In its pod template" if lease.workload else "When it is next created"
    return f'{where}, add {REQUEST_PREFIX}yield-when-idle: 30m, and {REQUEST_PREFIX}park: "true" to keep its state.'


def _for_size(lease: Lease, size: str, hint: Hint) -> str:
    if lease.workload or lease.status.reservation:
        return f"In its pod template, ask for {REQUEST_PREFIX}memory: {size}"
    name = f"{'lease' if lease.is_reservation else 'pod'}/{lease.holder.name}"
    return hint(f"resize {name} --memory {size}", lease.namespace)
