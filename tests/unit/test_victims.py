"""Choosing victims on one node, and judging a nomination. Evicting them is in tests/integration."""

import itertools
import random

import pytest

from gpulease.model.account import Headroom
from gpulease.model.budgets import Budget
from gpulease.model.grant import Parking
from gpulease.model.ledger import Scope
from gpulease.model.nomination import NominationReason
from gpulease.planner.nominations import accounts_allow, can_succeed
from gpulease.planner.victims import Evictability, displacement_reason, room_without
from gpulease.rules import placement
from gpulease.rules.disruption import spent_by_evicting
from tests.unit.builders import GI, ask, cleared, grant, ledger, nomination, pod, reservation, shares


def victims(books, asking, **evictability):
    found = cleared(asking, books, Evictability(**evictability))
    return found and sorted(each.id for each in found.victims)


HIGH = {"priority": 10}
PLANS = {
    "never an equal": (ledger([8], grant("x", 8, priority=10)), ask(8, **HIGH), None),
    "an equal that has yielded": (ledger([8], grant("x", 8, priority=10, idle_since=1.0)), ask(8, **HIGH), ["x"]),
    "never a higher one, idle or not": (ledger([8], grant("x", 8, priority=11, idle_since=1.0)), ask(8, **HIGH), None),
    "not in vain": (ledger([8], grant("x", 4), grant("y", 4, priority=10)), ask(8, **HIGH), None),
    "one large before two small": (
        ledger([16], grant("s", 4), grant("t", 4), grant("large", 8, priority=5)),
        ask(8, **HIGH),
        ["large"],
    ),
    "the lowest priority": (ledger([8, 8], grant("x", 8, priority=2), grant("y", 8, "b")), ask(8, **HIGH), ["y"]),
    "the longest idle": (
        ledger([12], grant("x", 4, idle_since=9.0), grant("y", 4, idle_since=1.0), grant("busy", 4, granted_at=99.0)),
        ask(4, **HIGH),
        ["y"],
    ),
    "one that parks, before the longest idle": (
        ledger([8], grant("x", 4, idle_since=1.0), grant("parks", 4, idle_since=9.0, parking=Parking())),
        ask(4),
        ["parks"],
    ),
    "not one that only would like to park": (
        ledger([8], grant("x", 4, granted_at=9.0), grant("cannot", 4, parking=Parking(obstacle="RAM"))),
        ask(4, **HIGH),
        ["x"],
    ),
    "an idle one, before a busy one that parks": (
        ledger([8], grant("x", 4, idle_since=1.0), grant("parks", 4, parking=Parking())),
        ask(4, **HIGH),
        ["x"],
    ),
    "the least to copy": (
        ledger([10], grant("small", 4, parking=Parking()), grant("large", 6, parking=Parking(), granted_at=9.0)),
        ask(4, **HIGH),
        ["small"],
    ),
    "the newest": (ledger([8], grant("new", 4, granted_at=9.0), grant("old", 4)), ask(4, **HIGH), ["new"]),
    "for compute": (ledger([80], grant("x", 1, compute=80), grant("y", 40)), ask(1, compute=50, **HIGH), ["x"]),
    "only on allowed cards": (
        ledger([8, 8], grant("x", 8), grant("y", 8, "b", priority=5)),
        ask(8, uuids=("b",), **HIGH),
        ["y"],
    ),
    "not on a cordoned card": (ledger([8], grant("x", 8), cordon=Scope(node=True)), ask(8, **HIGH), None),
    "one that spans the cards": (
        ledger([8] * 4, grant("x", 8, "a"), grant("y", 8, "b"), grant("wide", 8, "cd", priority=5)),
        ask(gpus=2, **HIGH),
        ["wide"],
    ),
    "a reservation, not its pod": (
        ledger([8], reservation("r", 8), grant("inner", 8, reservation="r")),
        ask(8, **HIGH),
        ["r"],
    ),
    "not another's nominated room": (
        ledger([8], grant("x", 4), nominations=(nomination("n", 4, priority=10),)),
        ask(8, **HIGH),
        None,
    ),
}


@pytest.mark.parametrize(("books", "asking", "expected"), PLANS.values(), ids=PLANS)
def test_victims(books, asking, expected):
    assert victims(books, asking) == expected


def test_those_that_are_leaving_count_first_whatever_their_priority():
    books = ledger([8, 8], grant("low", 8), grant("leaving", 8, "b", priority=99))
    assert victims(books, ask(8, **HIGH), leaving={"leaving"}) == []


@pytest.mark.parametrize(("allowed", "expected"), [(2, ["x", "y"]), (1, ["other", "x"]), (0, None)])
def test_a_disruption_budget_limits_the_whole_set(allowed, expected):
    books = ledger([12], grant("x", 4), grant("y", 4), grant("other", 4, priority=5))
    assert victims(books, ask(8, **HIGH), spends={"x": ["db"], "y": ["db"]}, allowed={"db": allowed}) == expected


def random_case(rng, gpus):
    grants = []
    for uuid in "abc":
        free = 24
        while (gib := rng.randint(2, 12)) <= free:
            grants.append(grant(f"g{len(grants)}", gib, uuid, priority=rng.randint(0, 4), granted_at=rng.random()))
            free -= gib
    return ledger([24] * 3, *grants), ask(rng.randint(6, 24), priority=4, gpus=gpus)


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize("seed", range(40))
def test_the_victims_are_as_few_as_a_search_of_all_sets_finds(seed, gpus):
    books, asking = random_case(random.Random(seed), gpus)
    candidates = [each.id for each in books.grants if displacement_reason(asking, each)]
    sets = (each for size in range(len(candidates) + 1) for each in itertools.combinations(candidates, size))
    fewest = next((each for each in sets if placement.choose(asking.request, room_without(asking, books, each))), None)
    found = cleared(asking, books, Evictability())
    assert (found and len(found.victims)) == (None if fewest is None else len(fewest))
    if found:
        chosen, cards = {each.id for each in found.victims}, {share.uuid for share in found.devices}
        assert chosen <= set(candidates)
        assert all(each.devices[0].uuid in cards for each in found.victims)
        assert placement.choose(asking.request, room_without(asking, books, chosen), prefer=cards) == found.devices


PREEMPTING = nomination("asker", 8, priority=10, victims=("x",))
STARVING = nomination("asker", 8, priority=10, reason=NominationReason.STARVATION)
NOMINATIONS = {
    "its victim is still there": (PREEMPTING, [grant("x", 8)], {}, True),
    "a higher priority took the room": (PREEMPTING, [grant("x", 4), grant("y", 4, priority=20)], {}, False),
    "its victim woke up": (PREEMPTING, [grant("x", 8, priority=10)], {}, False),
    "its victim woke up too late": (PREEMPTING, [grant("x", 8, priority=10)], {"leaving": {"x"}}, True),
    "its victim is stuck": (PREEMPTING, [grant("x", 8)], {"unevictable": {"x"}}, False),
    "a starving one waits for anybody": (STARVING, [grant("y", 8, priority=20)], {}, True),
}


@pytest.mark.parametrize(("made", "grants", "evictability", "expected"), NOMINATIONS.values(), ids=NOMINATIONS)
def test_whether_a_nomination_can_succeed(made, grants, evictability, expected):
    books = ledger([8], *grants, nominations=(made,))
    assert can_succeed(made, ask(8, **HIGH), books, Evictability(**evictability)) == expected


@pytest.mark.parametrize(("namespace", "expected"), [("team", True), ("another", False)])
def test_only_victims_of_its_own_namespace_make_room_in_its_quota(namespace, expected):
    full = Headroom(memory_mib=0, leases=0, limit_mib=8 * GI)
    assert accounts_allow(ask(8), ledger([8]), shares(8), [grant("x", 8, namespace=namespace)], full) == expected


DB = Budget("team", "db", 1, {"matchLabels": {"app": "db"}}, 0, spares_unready=True)


@pytest.mark.parametrize(
    ("options", "budgets", "expected"),
    [
        ({}, [DB], [DB]),
        ({"labels": {"app": "web"}}, [DB], []),
        ({"phase": "Pending"}, [DB], []),
        ({"ready": False}, [DB], []),
        ({}, [DB, DB], None),
    ],
)
def test_what_an_eviction_spends(options, budgets, expected):
    assert spent_by_evicting(pod("p", **{"labels": {"app": "db"}} | options), budgets) == expected
