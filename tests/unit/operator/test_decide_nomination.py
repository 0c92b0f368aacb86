"""Which of a request's nominations stands, and why the others are dropped."""

import pytest
from msgspec.structs import replace

from gpulease.model.account import UNLIMITED, Headroom
from gpulease.model.nomination import NominationReason
from gpulease.planner.victims import Evictability
from gpulease.settings import Settings
from gpulease_operator.waiting.choice import Candidate, NominationFacts, choose
from tests.unit.builders import GI, ask, grant, ledger, nomination

NOW = 1000.0
VICTIM = grant("victim", 8, namespace="other")
STARVING = {"reason": NominationReason.STARVATION, "victims": ()}


def candidate(name, *grants, cards=(8,), usable=True, **fields):
    """On a node of the same name."""
    made = replace(nomination("asker", 8, priority=10, victims=("victim",)), id=name, **fields)
    return Candidate(
        made, replace(ledger(list(cards), *grants, nominations=(made,)), name=name), usable, Evictability()
    )


A, B = candidate("a", VICTIM, created_at=1.0), candidate("b", VICTIM, created_at=2.0)
# The facts; then the node of the one that stands, whether it is pinned, and the reasons to drop the others.
CASES = {
    "there is none": ({"candidates": []}, "", False, {}),
    "there is one": ({}, "a", True, {}),
    "the oldest of two": ({"candidates": [B, A]}, "a", True, {"b": "Superseded"}),
    "the pinned one stays": ({"candidates": [A, B], "pinned_id": "b"}, "b", True, {"a": "Superseded"}),
    "preemption before starvation": (
        {"candidates": [candidate("s", VICTIM, **STARVING), B], "pinned_id": "s"},
        "b",
        True,
        {"s": "Superseded"},
    ),
    "a budget protects a victim": ({"candidates": [A, B], "blocked": ["a"]}, "b", True, {"a": "EvictionBlocked"}),
    "its node is down": ({"candidates": [candidate("a", VICTIM, usable=False)]}, "", False, {"a": "CannotSucceed"}),
    "our caches may be behind": (
        {"candidates": [candidate("a", VICTIM, usable=False, created_at=NOW - 1)]},
        "a",
        False,
        {},
    ),
    "its node has lost the cap": ({"ask": ask(8, priority=10, needs=("cap",))}, "", False, {"a": "CannotSucceed"}),
    "preemption is off": ({"settings": Settings(preemption=False)}, "", False, {"a": "CannotSucceed"}),
    "its quota is full": ({"headroom": Headroom(0)}, "", False, {"a": "CannotSucceed"}),
    "its quota is full once victims leave": ({"headroom": Headroom(0), "pinned_id": "a"}, "a", True, {}),
    "the room is there": ({"candidates": [candidate("a")], "pinned_id": "a"}, "a", True, {}),
    "room that is there pins nothing": ({"candidates": [candidate("a")]}, "a", False, {}),
    "the nominee never comes": (
        {"candidates": [candidate("a")], "fits_since": ("a", NOW - 30)},
        "",
        False,
        {"a": "Unclaimed"},
    ),
    "a free card that its quota cannot pay for is not its room": (
        {
            "ask": ask(gpus=1, priority=10),
            "candidates": [candidate("a", VICTIM, cards=(8, 16))],
            "headroom": Headroom(12 * GI),
        },
        "a",
        True,
        {},
    ),
    "it has starved for too long": (
        {"candidates": [candidate("s", VICTIM, **STARVING)], "settings": Settings(starvation_hold=NOW)},
        "",
        False,
        {"s": "CannotSucceed"},
    ),
}


@pytest.mark.parametrize(("changes", "node", "pinned", "dropped"), CASES.values(), ids=CASES)
def test_the_nomination_that_stands(changes, node, pinned, dropped):
    facts = NominationFacts(ask(8, priority=10), [A], "", False, UNLIMITED, Settings(), NOW)
    choice = choose(replace(facts, **changes))
    assert (choice.node, choice.pinned, {drop.node: drop.reason for drop in choice.drops}) == (node, pinned, dropped)


def test_the_time_to_claim_the_room_runs_from_when_it_was_first_there():
    facts = NominationFacts(ask(8, priority=10), [candidate("a")], "a", False, UNLIMITED, Settings(), NOW)
    first = choose(facts)
    later = choose(replace(facts, now=NOW + 29, fits_since=first.fits_since))
    assert first.requeue_at == later.requeue_at == NOW + 30
