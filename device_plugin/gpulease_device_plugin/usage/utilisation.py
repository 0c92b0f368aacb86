"""How hard each card and each holder works, for people to see. It has no I/O and no clock.

The driver's figure changes at every probe, and a ledger must not. So it is averaged, shown in coarse steps, and changed
ever more rarely for as long as it keeps changing.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from gpulease.model.grant import Grant, ParkState
from gpulease.model.ledger import Ledger
from gpulease_device_plugin.usage.accounting import Readings, pods_of

_AVERAGED_PROBES = 12
_STEP, _NOTABLE = 10, 20  # percent
_LEAST_PAUSE, _LONGEST_PAUSE = 2, 720  # probes

_Key = tuple[str, str]  # a card's UUID, with a grant's id or nothing


class Utilisation:
    """Each probe calls `record`."""

    def __init__(self) -> None:
        self._averages: dict[_Key, float] = {}
        self._shown: dict[_Key, int] = {}
        self._pause, self._probes_since_change = _LEAST_PAUSE, _LONGEST_PAUSE

    def record(self, ledger: Ledger, readings: Readings) -> None:
        before, samples = self._averages, dict(_samples(ledger, readings))
        # A holder's average begins with its first work, or a busy one would look quiet for a minute.
        self._averages = {
            key: before[key] + (percent - before[key]) / _AVERAGED_PROBES if key in before else percent
            for key, percent in samples.items()
            if percent or key in before
        }
        self._shown = {key: shown for key, shown in self._shown.items() if key in self._averages}
        self._probes_since_change += 1
        if self._probes_since_change >= self._pause and any(map(self._is_notable, self._averages)):
            has_calmed = self._probes_since_change >= 2 * self._pause + _AVERAGED_PROBES * 5
            self._pause = _LEAST_PAUSE if has_calmed else min(2 * self._pause, _LONGEST_PAUSE)
            self._probes_since_change = 0
        # A first figure goes out with its holder's first use of memory, and so need not wait.
        for key, average in self._averages.items():
            if key not in before or not self._probes_since_change:
                self._shown[key] = _rounded(average)

    def _is_notable(self, key: _Key) -> bool:
        shown, average = self._shown.get(key, 0), self._averages[key]
        return abs(average - shown) >= _NOTABLE or (shown > 0 and average < 1)

    def applied(self, ledger: Ledger) -> Ledger:
        """The same object, if no figure changes."""

        def shown_for(grant: Grant) -> Grant:
            percents = [self._shown.get((share.uuid, grant.id), 0) for share in grant.devices]
            if percents == [share.utilisation for share in grant.devices]:
                return grant
            shares = zip(grant.devices, percents, strict=True)
            return replace(grant, devices=tuple(replace(share, utilisation=percent) for share, percent in shares))

        cards = tuple(replace(card, utilisation=self._shown.get((card.uuid, ""), 0)) for card in ledger.cards)
        grants = tuple(map(shown_for, ledger.grants))
        return (
            ledger if (cards, grants) == (ledger.cards, ledger.grants) else replace(ledger, cards=cards, grants=grants)
        )


def _rounded(percent: float) -> int:
    return round(percent / _STEP) * _STEP


def _samples(ledger: Ledger, readings: Readings) -> Iterator[tuple[_Key, int]]:
    yield from (((uuid, ""), reading.utilisation) for uuid, reading in readings.items())
    for grant in ledger.grants:
        for share in grant.devices if grant.park_state is ParkState.AWAKE else ():
            uses = (readings[share.uuid].pods or {}) if share.uuid in readings else {}
            percent = sum(uses[uid].utilisation for uid in pods_of(ledger, grant) if uid in uses)
            yield (share.uuid, grant.id), min(percent, 100)
