"""Which workloads hold memory that they do not use, and what would give it back. Leases alone tell this."""

import math
from collections.abc import Sequence

from msgspec import Struct

from gpulease.model import lease_status
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.times import format_optional
from gpulease_cli.report.advice import Adviser, Hint, workload_of
from gpulease_cli.view import View
from gpulease_cli.words import counted, size, span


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
    advice: list[str]  # the steps, in order


class WasteReport(Struct, frozen=True):
    """Largest first."""

    namespace: str | None
    held_mib: int
    spare_mib: int
    judged: int
    unjudged: int  # holders that are too young, or whose use the driver does not tell
    workloads: list[Waste]


def waste_of(view: View, hint: Hint, now: float, min_age: float) -> WasteReport:
    adviser, gangs = Adviser(view, hint, now, min_age), {_key(lease) for lease in view.leases.values() if lease.gang}
    groups, held_mib, judged, unjudged = dict[tuple[str, str, int], list[Lease]](), 0, 0, 0
    for lease in view.leases.values():
        outer = lease.status.reservation
        # A reservation answers for the pods inside it, and a gang's members answer for the gang.
        if lease.phase is not Phase.ACTIVE or not lease.booked or (outer and (lease.namespace, outer) not in gangs):
            continue
        held_mib += sum(lease.booked)
        if lease_status.idle_since(lease) or adviser.has_shown_its_needs(lease):
            groups.setdefault((lease.namespace, workload_of(lease), max(lease.booked)), []).append(lease)
            judged += 1
        else:
            unjudged += 1
    found = filter(None, (_waste(leases, adviser) for leases in groups.values()))
    rows = sorted(found, key=lambda row: (-row.spare_mib, row.namespace, row.workload))
    return WasteReport(view.namespace, held_mib, sum(row.spare_mib for row in rows), judged, unjudged, rows)


def verdict_of(report: WasteReport, min_age: float) -> str:
    """Sums the report up, and never calls that well used which it could not judge."""
    scope = f" in {report.namespace}" if report.namespace else ""
    left_out = f"Not judged: {counted(report.unjudged, 'holder')} younger than {span(min_age)}, or of unknown use."
    if not report.judged:
        return left_out if report.unjudged else f"No GPU memory is held{scope}."
    spare = f"{size(report.spare_mib)} of the {size(report.held_mib)} held{scope} could be given back."
    return f"{spare} {left_out}" if report.unjudged else spare


def _key(lease: Lease) -> tuple[str, str]:
    return lease.namespace, lease.name


def _waste(leases: Sequence[Lease], adviser: Adviser) -> Waste | None:
    idle = {lease.name: since for lease in leases if (since := lease_status.idle_since(lease))}
    first = min(leases, key=lambda lease: (lease.name not in idle, lease.name))
    smaller = adviser.smaller(leases)
    if not idle and smaller is None:
        return None
    kept = [0 if lease.name in idle else smaller.mib if smaller else math.inf for lease in leases]
    return Waste(
        namespace=first.namespace,
        workload=workload_of(first),
        team=first.status.team or None,
        holders=len(leases),
        held_mib=sum(sum(lease.booked) for lease in leases),
        each_mib=max(first.booked),
        peak_mib=adviser.peak_mib(first) or None,
        idle_holders=len(idle),
        idle_since=format_optional(max(idle.values(), default=None)),
        spare_mib=int(
            sum(max(mib - keep, 0) for lease, keep in zip(leases, kept, strict=True) for mib in lease.booked)
        ),
        advice=[*(smaller.steps if smaller else ()), *([adviser.for_idleness(first)] if idle else ())],
    )
