"""Parks an idle pod before anybody needs its room, where that shortens the wait that can be expected.

A wake that finds no room waits for a park and a restore. If an idle pod is parked ahead, the card's other pods wait
only for their restore, and the idle one waits for a restore that it would have been spared. So it pays where the others
together come back often enough, against how often the idle one does.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import takewhile
from statistics import fmean

from msgspec.structs import replace

from gpulease.model.grant import Grant, ParkState
from gpulease.model.ledger import Ledger
from gpulease.planner.answers import FitsAfter
from gpulease.planner.plan import plan
from gpulease.planner.snapshot import Snapshot
from gpulease.rules.asks import wake_ask
from gpulease.rules.parking import can_start_parking, is_stalled
from gpulease.rules.room import misfit, room_of
from gpulease.rules.turns import copy_times

# Older returns to work say nothing of the next one. Without a newer one, a card is quiet.
_RECENT = 86400.0
# A few returns are thin evidence, so this much of each pod's rate is taken from the average of the card's pods.
_WEIGHT_OF_AVERAGE = 0.25
_SHORTEST_RECHECK = 10.0
# What gpulease adds to a wake, beyond the copying.
_OWN_SECONDS = 1.0


def to_park_ahead(snapshot: Snapshot, ledger: Ledger) -> Iterator[Grant]:
    """The idle pods of one node to park now. Each is one that the likeliest wake on its cards would have parked."""
    now = snapshot.clock()
    sleepers = sorted(filter(_may_wake, ledger.grants), key=lambda grant: -_rate_of_return(grant, now))
    # A card on which pods are being moved is looked at again when they have been.
    decided = {share.uuid for grant in ledger.grants if _is_moving(grant) for share in grant.devices}
    decided |= {share.uuid for kept in ledger.nominations for share in kept.devices}
    for sleeper in takewhile(lambda grant: _rate_of_return(grant, now), sleepers):
        if not decided.isdisjoint(uuids := {share.uuid for share in sleeper.devices}):
            continue
        decided |= uuids
        answer = plan(snapshot, wake_ask(ledger, sleeper, now), [ledger.name], keep=False)
        idle = answer.victims.get(ledger.name, ()) if isinstance(answer, FitsAfter) else ()
        are_all_idle = idle and all(grant.has_yielded and can_start_parking(grant) for grant in idle)
        if are_all_idle and _pays(ledger, idle, list(_helped_by(idle, sleepers, ledger)), now):
            yield from idle


def next_look(ledger: Ledger, now: float) -> float:
    """When time alone may have changed the answer. The rates change ever more slowly after the last event."""
    idle_since = [grant.idle_since for grant in ledger.grants if grant.parks and grant.idle_since is not None]
    if not idle_since or not any(_may_wake(grant) and _rate_of_return(grant, now) for grant in ledger.grants):
        return math.inf
    return now + max(_SHORTEST_RECHECK, (now - max(idle_since)) / 4)


def _may_wake(grant: Grant) -> bool:
    return grant.is_off_card and not is_stalled(grant)


def _is_moving(grant: Grant) -> bool:
    return grant.park_state is ParkState.PARKING or (grant.park_state is ParkState.PARKED and not grant.is_off_card)


def _rate_of_return(grant: Grant, now: float) -> float:
    """How many times a second it goes back to work, by the last few times that it did."""
    times = [time for time in (grant.parking.resumed_at if grant.parking else ()) if now - time < _RECENT]
    return len(times) / max(now - times[0], 1.0) if times else 0.0


def _helped_by(idle: Sequence[Grant], sleepers: Sequence[Grant], ledger: Ledger) -> Iterator[Grant]:
    """Those that lack room now, and would have it once the idle pods are parked."""
    before = room_of(ledger).all_cards
    after = room_of(replace(ledger, grants=tuple(grant for grant in ledger.grants if grant not in idle))).all_cards
    return (grant for grant in sleepers if misfit(before, grant.entitled) and not misfit(after, grant.entitled))


def _pays(ledger: Ledger, idle: Sequence[Grant], helped: Sequence[Grant], now: float) -> bool:
    """Compares the seconds of waiting that are saved and added, for each second that the idle pods stay parked."""
    observed = {grant.id: _rate_of_return(grant, now) for grant in (*idle, *helped)}
    average = fmean(observed.values())
    rates = {grant_id: rate + _WEIGHT_OF_AVERAGE * (average - rate) for grant_id, rate in observed.items()}
    rate_of_others = sum(rates[grant.id] for grant in helped)
    saved, added = rate_of_others * max(copy_times(ledger, grant).park for grant in idle), 0.0
    for grant in idle:
        park, restore = copy_times(ledger, grant)
        # A call that comes during the parking waits for the rest of that too.
        while_parking = min((rates[grant.id] + rate_of_others) * park, 1.0) * park / 2
        added += rates[grant.id] * (while_parking + restore + _OWN_SECONDS)
    return saved > added
