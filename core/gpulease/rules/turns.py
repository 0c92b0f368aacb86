"""When a working pod must give way to the wake of an equal, and how long pods take to copy."""

import math
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from gpulease.model.grant import Grant, Parking, ParkState
from gpulease.model.ledger import Ledger
from gpulease.model.shares import total_mib
from gpulease.rules.parking import is_untouched
from gpulease.rules.room import misfit, room_of
from gpulease.settings import Settings

# A pod works for at least this many times as long as its turn costs in copying.
_WORK_PER_COPY = 10
# Until a node has parked a pod, its copies are taken to be as fast as those on one H100.
_PARK_SECONDS_PER_MIB, _RESTORE_SECONDS_PER_MIB = 0.55 / 1024, 0.22 / 1024


class CopyTimes(NamedTuple):
    """The seconds that it takes to park a pod, and to restore it."""

    park: float
    restore: float


def copy_times(ledger: Ledger, grant: Grant) -> CopyTimes:
    """Returns what was last measured for the pod, or else what its neighbours' measurements come to for its size."""
    parking = grant.parking or Parking()
    if parking.park_ms is not None:
        park = parking.park_ms / 1000
    else:
        speeds = [
            other.parking.park_ms / 1000 / total_mib(other.entitled)
            for other in ledger.grants
            if other.parking and other.parking.park_ms is not None and total_mib(other.entitled)
        ]
        park = total_mib(grant.entitled) * median(speeds or [_PARK_SECONDS_PER_MIB])
    estimate = park * _RESTORE_SECONDS_PER_MIB / _PARK_SECONDS_PER_MIB
    return CopyTimes(park, estimate if parking.restore_ms is None else parking.restore_ms / 1000)


def awake_since(grant: Grant) -> float:
    return (grant.parking.since if grant.parking and grant.parking.id else None) or grant.granted_at


def turn_ends_at(ledger: Ledger, holder: Grant, sleeper: Grant, settings: Settings) -> float:
    """From when `holder` must give way to the wake of `sleeper`, if the two are of one rank. It may be never."""
    wake_at = sleeper.parking.wake_at if sleeper.parking else None
    if wake_at is None or holder.parking is None or holder is sleeper or not holder.shares_a_card_with(sleeper):
        return math.inf
    overdue_at = wake_at + settings.parking_turn
    if not holder.parks:
        return overdue_at if has_taken_room_of(holder, sleeper, settings) else math.inf
    if holder.park_state is not ParkState.AWAKE:
        return math.inf  # its own turn has yet to begin
    if is_untouched(holder):
        return wake_at
    least_run = max(settings.parking_turn, _WORK_PER_COPY * sum(copy_times(ledger, holder)))
    return max(overdue_at, awake_since(holder) + least_run)


def has_taken_room_of(holder: Grant, sleeper: Grant, settings: Settings) -> bool:
    """Whether it came to a parked pod's card, or grew there, while that pod had its right of return.

    It was let in because it had offered to be parked in its turn.
    """
    parking = sleeper.parking
    if holder.parking is None or parking is None or parking.away_since is None:
        return False
    booked_at = max(holder.granted_at, holder.parking.grew_at or 0)
    in_time = parking.away_since <= booked_at < (parking.worked_at or 0) + settings.return_for
    return in_time and holder.shares_a_card_with(sleeper)


def stands_to_be_evicted(ledger: Ledger, holder: Grant, settings: Settings) -> bool:
    """Whether it cannot be parked, and has room that a parked pod of its rank will need in order to wake."""
    if holder.parking is None or holder.parks:
        return False
    sleepers = (grant for grant in ledger.grants if grant.is_off_card and grant.priority == holder.priority)
    staying = tuple(grant for grant in ledger.grants if not grant.parks)
    cards = room_of(replace(ledger, grants=staying)).all_cards
    return any(has_taken_room_of(holder, sleeper, settings) and misfit(cards, sleeper.entitled) for sleeper in sleepers)
