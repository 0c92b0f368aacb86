"""The life of one move, from the moment that its room is kept.

    kept ──► begun ──► its pod is gone ──► its replacement is bound, or has not come in 30 s
      └────────┴──► dropped

To begin is a write of the ledger that has the room, so a move cannot be both begun and dropped as needless.
"""

from enum import Enum, auto

from msgspec import Struct

from gpulease.model.move import Move

# The caches of the process that planned a move may be ahead of ours by this much.
_CACHE_LAG = 2.0
# A pod is evicted only this soon after its move has begun, and its room outlasts that by far more than a call can take.
_EVICT_WITHIN, _GIVE_UP_AFTER = 10.0, 90.0
_AWAIT_REPLACEMENT = 30.0


class Step(Enum):
    WAIT = auto()
    BEGIN = auto()
    NOTE_GONE = auto()
    DROP = auto()


class MoveFacts(Struct, frozen=True):
    """One move, its pod and whoever it is for."""

    move: Move
    now: float
    is_leaving: bool  # its pod has been told to stop
    is_gone: bool
    is_replaced: bool  # a pod that succeeds it is bound
    is_wanted: bool  # somebody still needs it, and no rival move of the same pod comes first
    is_due: bool  # its waiter may evict, and has room kept for all that it moves


def next_step(facts: MoveFacts) -> Step:
    move, now = facts.move, facts.now
    if facts.is_replaced:
        return Step.DROP
    if move.begun_at is None:
        if facts.is_leaving or not facts.is_wanted or now >= move.created_at + _GIVE_UP_AFTER:
            return Step.WAIT if abs(now - move.created_at) < _CACHE_LAG else Step.DROP
        return Step.BEGIN if facts.is_due else Step.WAIT
    if move.gone_at is not None:
        return Step.DROP if now >= move.gone_at + _AWAIT_REPLACEMENT else Step.WAIT
    if facts.is_gone:
        return Step.NOTE_GONE
    return Step.WAIT if facts.is_leaving or now < move.begun_at + _GIVE_UP_AFTER else Step.DROP


def calls_for_eviction(move: Move, now: float) -> bool:
    return move.begun_at is not None and now < move.begun_at + _EVICT_WITHIN
