"""The most that the cap's library has counted: ever, as a grant's peak, and lately, to trim an elastic grant."""

import contextlib
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpulease.model.grant import Grant, ParkState
from gpulease.model.ledger import Ledger
from gpulease.model.shares import POD
from gpulease.rules import elastic
from gpulease.rules.amending import is_undecided
from gpulease_device_plugin.machine import Caps, ProbeFailed, Use

# What an elastic pod has not used for this long goes back.
TRIM_AFTER = 60.0


@dataclass
class _History:
    """What the probes have shown of one grant since it was last unknown, or parked."""

    known_since: float
    needs: deque[tuple[float, Mapping[str, int]]] = field(default_factory=deque)  # the sizes of grant, with their times


class Peaks:
    """Each probe calls `record`. The other two put the findings into a ledger, which is the same if none is new."""

    def __init__(self, caps: Caps) -> None:
        self._caps, self._probed = caps, Ledger()
        self._peaks: dict[str, int] = {}  # by grant id
        self._histories: dict[str, _History] = {}
        self._lately: dict[str, Mapping[str, int]] = {}  # for those that have been known for long enough

    def record(self, ledger: Ledger, now: float) -> None:
        before, self._histories, self._lately, self._probed = self._histories, {}, {}, ledger
        self._peaks = {grant_id: mib for grant_id, mib in self._peaks.items() if ledger.grant(grant_id)}
        for grant in ledger.grants:
            with contextlib.suppress(ProbeFailed):
                is_counted = grant.holder.kind == POD and grant.park_state is ParkState.AWAKE
                if is_counted and (use := self._caps.use(grant.id, highest=True)):
                    self._note(ledger, grant, use, before.get(grant.id) or _History(now), now)

    def _note(self, ledger: Ledger, grant: Grant, use: Use, history: _History, now: float) -> None:
        cards = filter(None, map(ledger.card, use.used_mib))
        highest = max((min(use.used_mib[card.uuid], card.memory_mib) for card in cards), default=0)
        self._peaks[grant.id] = max(highest, self._peaks.get(grant.id, 0))
        if grant.elastic is None:
            return
        self._histories[grant.id] = history
        history.needs.append((now, use.needed_mib))
        while history.needs[0][0] <= now - TRIM_AFTER:
            history.needs.popleft()
        if now - history.known_since >= TRIM_AFTER:
            self._lately[grant.id] = {
                uuid: max(need.get(uuid, 0) for _, need in history.needs) for uuid in use.needed_mib
            }
        # Room that has just been booked is for an allocation that the count does not show yet.
        if grant.holds_a_call or is_undecided(grant):
            history.known_since = now
            self._lately.pop(grant.id, None)

    def with_peaks(self, ledger: Ledger) -> Ledger:
        for grant in ledger.grants:
            if (peak_mib := self._peaks.get(grant.id, 0)) > grant.peak_mib:
                ledger = ledger.changed(grant.id, peak_mib=peak_mib)
        return ledger

    def with_trims(self, ledger: Ledger) -> Ledger:
        """A grant that has changed its size since the last probe is judged at the next."""
        for grant_id, needed_mib in self._lately.items():
            grant, seen = ledger.grant(grant_id), self._probed.grant(grant_id)
            if grant and seen and grant.sizes == seen.sizes:
                ledger = elastic.trimmed(ledger, grant, needed_mib)
        return ledger
