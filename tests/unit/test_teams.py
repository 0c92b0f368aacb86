"""Who is guaranteed, who may displace whom, and the order of the queue among teams."""

import random

import pytest
from msgspec.structs import replace

from gpulease.model.account import Headroom
from gpulease.model.cards import CARD, CardBudget, Entry, as_cards
from gpulease.model.grant import Parking
from gpulease.model.reasons import Reason
from gpulease.model.team import Namespace, Team
from gpulease.planner.queue import in_turn
from gpulease.planner.standings import Standings
from gpulease.planner.victims import Standing, displacement_reason
from gpulease.rules import placement
from gpulease.rules.ranking import nominations_ahead, queue_key
from gpulease.rules.room import room_of
from tests.unit.builders import ask, grant, holder, ledger, nomination

HALF = (("A100", CARD // 2),)


def team(name, guaranteed=0, **fields):
    return Team(
        name, f"uid-{name}", **{"namespaces": (name,), "entries": (Entry((), int(guaranteed * CARD)),)} | fields
    )


def standings(books, *teams, namespaces=()):
    return Standings({each.name: each for each in teams}, {each.name: each for each in namespaces}, {"node": books})


def asking(namespace, name="asker", **fields):
    return replace(ask(4), holder=holder(name, namespace=namespace), **fields)


@pytest.mark.parametrize(
    ("grants", "guaranteed"),
    [
        ([("old", 4, 0, 1), ("new", 8, 0, 2)], ["old"]),
        ([("old", 4, 0, 1), ("urgent", 8, 5, 2)], ["urgent"]),
        ([("old", 4, 0, 1), ("large", 6, 0, 2), ("small", 4, 0, 3)], ["old", "small"]),
    ],
)
def test_grants_that_fit_whole_are_guaranteed_by_priority_and_then_age(grants, guaranteed):
    held = [grant(name, gib, priority=priority, granted_at=at) for name, gib, priority, at in grants]
    known = standings(ledger([8], *held), team("team", 1))
    assert [each.id for each in held if not known.is_borrowed(each)] == guaranteed


def test_thirds_of_a_card_are_no_more_than_one():
    assert as_cards([("A100", 27_000, 81_001)] * 3)[0][1] <= CARD


def test_a_namespace_is_the_oldest_claimants_and_otherwise_alone():
    selector = {"matchLabels": {"group": "ml"}}
    teams = team("young", namespaces=("a",), created_at=2), team("old", selector=selector, created_at=1)
    known = standings(ledger([8]), *teams, namespaces=[Namespace("a", 1, {"group": "ml"}), Namespace("b", 1, {})])
    assert [known.team_of(each).name for each in "ab"] == ["old", "namespace/b"]
    assert (known.is_known("b"), known.is_known("c"), standings(ledger([8])).team_of("a")) == (True, False, None)


UNPARKABLE = {"parking": Parking(obstacle="it uses managed memory")}
IDLE = {"idle_since": 1.0}


@pytest.mark.parametrize(
    ("rival", "held", "standing", "reason"),
    [
        ({"guaranteed": True}, {"priority": 9}, Standing.BORROWED, Reason.RECLAIMED),
        ({"guaranteed": True}, {}, Standing.OWN, None),
        ({"guaranteed": True, "priority": 9}, {}, Standing.GUARANTEED, None),
        ({"priority": 1}, {}, Standing.BORROWED, Reason.PREEMPTED),
        ({}, {}, Standing.BORROWED, None),
        ({}, IDLE, Standing.GUARANTEED, Reason.YIELDED),
        ({"priority": -1}, IDLE, Standing.GUARANTEED, None),
        ({"priority": 9, "after_yield": True}, IDLE, Standing.GUARANTEED, None),
        ({}, IDLE | {"parking": Parking()}, Standing.OWN, Reason.YIELDED),
        ({}, IDLE | UNPARKABLE, Standing.OWN, None),
        ({}, IDLE | {"parking": Parking(failure="the driver refused")}, Standing.OWN, None),
        ({"priority": 9}, IDLE | UNPARKABLE, Standing.GUARANTEED, None),
        ({"priority": 1}, IDLE | UNPARKABLE, Standing.OWN, Reason.PREEMPTED),
        ({"guaranteed": True}, IDLE | UNPARKABLE, Standing.BORROWED, Reason.RECLAIMED),
    ],
)
def test_who_may_displace_whom(rival, held, standing, reason):
    assert displacement_reason(replace(ask(4), **rival), grant("x", 4, **held), standing) == reason


def test_nominations_count_as_use_and_a_replacement_reclaims_only_once_it_is_demand():
    known = standings(ledger([8], nominations=(nomination("other", 6),)), team("team", 1))
    assert [known.ranked(asking("team", priority=each), [HALF]).guaranteed for each in (0, 1)] == [False, True]
    assert known.ranked(asking("team", name="other"), [HALF]).guaranteed
    back = [replace(ask(4, priority=1), after_yield=after_yield) for after_yield in (True, False)]
    assert [known.ranked(replacement, [HALF]).guaranteed for replacement in back] == [False, True]


def test_a_guaranteed_nomination_is_ahead_of_any_priority_and_keeps_its_rank():
    books = ledger([8], nominations=(nomination("urgent", 4, priority=9), nomination("owner", 4, guaranteed=True)))
    ahead = {name: nominations_ahead(books, ask(4, name=name, priority=5)) for name in ("asker", "owner")}
    assert (len(ahead["asker"]), ahead["owner"]) == (2, [])


def test_the_queue_serves_guarantees_then_priority_then_by_weight():
    known = standings(ledger([8]), team("a", 0.5), team("b"), team("c", weight=2), team("d"))
    lines = [[asking(name, f"{name}{n}", created_at=n) for n in range(4)] for name in "abc"]
    served = []
    for each in in_turn([*lines, [asking("d", "urgent", priority=1)]], lambda a: queue_key(known.ranked(a, [HALF]))):
        known.assume(each.holder.uid, each, "node", HALF)
        served.append(each.holder.name)
    assert served[:10] == ["a0", "urgent", "b0", "c0", "a1", "c1", "b1", "a2", "c2", "c3"]


def test_on_one_node_the_guaranteed_model_comes_first_then_the_smallest_within_the_limit():
    books = ledger([80, 24])
    room = room_of(replace(books, cards=(books.cards[0], replace(books.cards[1], model="L4"))))
    own = Team("t", entries=(Entry(("A100",)), Entry()))
    lefts = (
        Headroom(),
        Headroom(guarantee=CardBudget(own.entries, (CARD, 0))),
        Headroom(limit=CardBudget(own.entries, (CARD, 0))),
    )
    assert [placement.choose(ask(8).request, room, left)[0].uuid for left in lefts] == ["b", "a", "a"]


@pytest.mark.parametrize("seed", range(20))
def test_standings_that_are_kept_up_equal_those_worked_out_afresh(seed):
    rng, teams, ledgers = random.Random(seed), {"a": team("a", 1, namespaces=("a", "b"))}, {"node": ledger([8, 8])}
    kept = Standings(teams, {}, ledgers)
    for number in range(100):
        old = ledgers["node"]
        new = grant(
            f"g{number}",
            rng.choice((0, 2, 4)),
            namespace=rng.choice("abc"),
            priority=rng.randrange(2),
            granted_at=number,
        )
        grants = tuple(each for each in (*old.grants, new) if rng.random() < 0.8)
        ledgers["node"] = replace(old, grants=grants, nominations=(nomination(f"n{number}", 2),) * rng.randrange(2))
        kept.ledger_changed(old, ledgers["node"])
        fresh, rival = Standings(teams, {}, ledgers), asking(rng.choice("abc"))
        assert list(map(kept.is_borrowed, grants)) == list(map(fresh.is_borrowed, grants))
        assert kept.ranked(rival, [HALF]) == fresh.ranked(rival, [HALF])
