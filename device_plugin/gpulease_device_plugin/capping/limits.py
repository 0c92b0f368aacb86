"""Keeps each cap at its grant's size, checks its count against the driver's, and frees what a shrink gives up."""

import logging
from collections.abc import Mapping

from msgspec.structs import replace

from gpulease.model.grant import Grant, Library, ParkState
from gpulease.model.ledger import Ledger
from gpulease.model.quantities import format_mib
from gpulease.model.shares import POD
from gpulease.rules.amending import is_shrinking, lowered
from gpulease_device_plugin.machine import Caps, Mode, ProbeFailed
from gpulease_device_plugin.metrics import CAP_REFUSALS
from gpulease_device_plugin.usage.accounting import Readings

log = logging.getLogger(__name__)

# On the one card that was measured, the two figures agreed to the MiB.
TOLERANCE_MIB = 64
# The library shows a program the smaller of the card and its limit. With this one the program sees the real card, and
# it is the driver that refuses what does not fit, so the library never advises a resize that would change nothing.
NO_LIMIT_MIB = 1 << 40

Counts = Mapping[str, Mapping[str, int] | None]  # by grant id; None where it is capped and the count cannot be read


def first_mode(grant: Grant) -> Mode:
    """Returns the library's mode for a pod whose first container starts. It may have been parked before that."""
    return Mode.AWAKE if grant.park_state is ParkState.AWAKE else Mode.PARKED


def limits_of(grant: Grant) -> dict[str, int]:
    """A parked pod keeps them. What stops it is its `Mode`."""
    only_watches = grant.library is Library.WATCHES
    return {share.uuid: NO_LIMIT_MIB if only_watches else share.memory_mib for share in grant.entitled}


def maxima_of(grant: Grant) -> dict[str, int]:
    maxima = grant.elastic.maximum if grant.elastic else ()
    return {share.uuid: mib for share, mib in zip(grant.devices, maxima, strict=False)}


class Capping:
    """Keeps the caps right.

    Each probe calls `follow` and `count`, reads the cards, and then calls `compare`.
    `applied` puts the findings into a ledger.
    """

    def __init__(self, caps: Caps) -> None:
        self._caps = caps
        self._in_force: dict[str, Grant] = {}  # the pods' grants, as their limits were last set
        self._suspected: dict[str, str] = {}  # by grant id: what the last probe showed
        self._bypasses: dict[str, str] = {}  # what two in a row showed; empty for a grant that is found in order
        self._shrinks: list[tuple[Grant, Mapping[str, int]]] = []  # each with what it uses
        self._counted_namespaces: set[str] = set()

    def follow(self, ledger: Ledger) -> bool:
        """Returns whether a shrink has come that is yet to be measured."""
        before, self._in_force = self._in_force, {}
        for grant in ledger.grants:
            known = before.get(grant.id)
            has_changed = known is None or (
                known is not grant and (limits_of(known), maxima_of(known)) != (limits_of(grant), maxima_of(grant))
            )
            if grant.holder.kind == POD and has_changed:
                try:
                    self._caps.set_limits(grant.id, limits_of(grant), maxima_of(grant))
                except ProbeFailed as error:
                    log.warning("the cap of %s stays as it is: %s", grant.holder, error)
                    continue
            self._in_force[grant.id] = grant
        return any(
            is_shrinking(grant) and (grant.id not in before or before[grant.id].amendment != grant.amendment)
            for grant in self._in_force.values()
        )

    def count(self) -> Counts:
        counts: dict[str, Mapping[str, int] | None] = {}
        for grant in self._on_cards():
            try:
                if (counted := self._caps.counted(grant.id)) is not None:
                    counts[grant.id] = counted
            except ProbeFailed:
                counts[grant.id] = None
        return counts

    def count_refusals(self) -> None:
        """Zeros too, since a series that first appeared with its first refusal would show no increase."""
        before, self._counted_namespaces = self._counted_namespaces, set()
        for grant in self._on_cards():
            CAP_REFUSALS.labels(grant.holder.namespace).inc(self._caps.refusals(grant.id))
            self._counted_namespaces.add(grant.holder.namespace)
        for namespace in before - self._counted_namespaces:
            CAP_REFUSALS.remove(namespace)

    def compare(self, before: Counts, readings: Readings) -> None:
        """The count moves while the cards are read, so it is taken on both sides, and the larger one counts."""
        after, suspected = self.count(), {}
        self._shrinks = []
        for grant in self._on_cards():
            seen, counts = _seen(grant, readings), [counts.get(grant.id, {}) for counts in (before, after)]
            counted = {uuid: max((count or {}).get(uuid, 0) for count in counts) for uuid in limits_of(grant)}
            if grant.id in after and seen is not None:
                suspected[grant.id] = _bypass(seen, counted, readings)
            if is_shrinking(grant) and None not in counts and (seen is not None or grant.id in after):
                self._shrinks.append(
                    (grant, {uuid: max(mib, (seen or {}).get(uuid, 0)) for uuid, mib in counted.items()})
                )
        # A process that is ending has left the count before the driver lets go of its memory.
        self._bypasses = {key: text for key, text in suspected.items() if not text or self._suspected.get(key)}
        self._suspected = suspected

    def applied(self, ledger: Ledger, now: float) -> Ledger:
        for grant, used in self._shrinks:
            ledger = lowered(ledger, grant, used)
        if not self._bypasses:
            return ledger
        return replace(ledger, grants=tuple(self._judged(grant, now) for grant in ledger.grants))

    def _on_cards(self) -> list[Grant]:
        """A parked pod holds nothing to count, and a node may have hundreds, so their files are not read."""
        return [grant for grant in self._in_force.values() if not grant.vacated]

    def _judged(self, grant: Grant, now: float) -> Grant:
        bypass = self._bypasses.get(grant.id, grant.bypass)
        if bool(bypass) == bool(grant.bypass):
            return grant
        return replace(grant, bypass=bypass, bypassed_since=round(now, 3) if bypass else None)


def _seen(grant: Grant, readings: Readings) -> dict[str, int] | None:
    """What the driver shows for the grant's own pod, or None if it cannot tell. A reservation has no processes."""
    seen = {}
    for uuid in limits_of(grant) if grant.holder.kind == POD else ():
        pods = readings[uuid].pods if uuid in readings else None
        if pods is None or (mib := pods[grant.holder.uid].memory_mib if grant.holder.uid in pods else 0) is None:
            return None
        seen[uuid] = mib
    return seen


def _bypass(seen: Mapping[str, int], counted: Mapping[str, int], readings: Readings) -> str:
    for uuid, mib in seen.items():
        if mib > counted[uuid] + TOLERANCE_MIB:
            return (
                f"The driver shows {format_mib(mib)} for it, and the cap has counted {format_mib(counted[uuid])}. A "
                f"program in it runs without the cap's library, or that does not understand "
                f"driver {readings[uuid].driver}."
            )
    return ""
