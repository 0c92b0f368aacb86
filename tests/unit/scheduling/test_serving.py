"""The planner with pods that park: the right of return, turns, placement and parking ahead."""

import asyncio
import random
from functools import partial
from statistics import fmean

import pytest
from msgspec.structs import replace

from bench.harness.replay import Replay, Tenant
from gpulease.model.grant import Elastic, Parking, ParkState
from gpulease.model.nomination import NominationReason
from gpulease.model.request import Policy
from gpulease.planner.parking_ahead import to_park_ahead
from gpulease.rules.amending import growth_ask
from gpulease.rules.asks import wake_ask
from tests.unit.builders import GI, ask, gang, grant, ledger, nomination, pod_body
from tests.unit.scheduling.test_plan import summary

NOW, DAY = 1_000_000.0, 86400.0
OFFERS = {"features": ("cap", "park")}


def parked(name, gib, on="a", *, ago=100.0, waits=None, priority=0, namespace="team", **parking):
    """It went idle and was parked `ago` seconds ago. `waits` is for how long it has wanted to wake."""
    times = {"since": NOW - ago, "worked_at": NOW - ago, "away_since": NOW - ago}
    wake_at = None if waits is None else NOW - waits
    state = Parking(ParkState.PARKED, "once", sizes=(gib * GI,), wake_at=wake_at, **times | parking)
    return grant(name, 0, on, parking=state, priority=priority, namespace=namespace)


def working(name, gib, on="a", *, since=1000.0, used=True, priority=0, namespace="team", **parking):
    made = grant(
        name, gib, on, parking=Parking(**parking), granted_at=NOW - since, priority=priority, namespace=namespace
    )
    return replace(made, devices=tuple(replace(share, used_mib=gib * GI if used else None) for share in made.devices))


def idle(name, gib, on="a", *, ago=100.0, **fields):
    return replace(working(name, gib, on, **fields), idle_since=NOW - ago, yield_after=30)


def answer(bench, grants, request_=None, cards=(8,), **fields):
    """Without a request, it is the answer for the wake of the first grant."""
    bench.now = NOW
    bench.node("n", list(cards), *grants, **OFFERS | fields)
    return summary(bench.plan(request_ or wake_ask(ledger(cards, *grants), grants[0], grants[0].parking.wake_at)))


WAITS = "WaitingForMemory"
YIELDED = {"idle_since": 1.0, "yield_after": 1}
RIGHTS = {
    "an equal that does not park is kept out": ([parked("p", 6)], ask(4), WAITS),
    "and has no idle pod parked for it": ([idle("p", 6)], ask(4), WAITS),
    "it may have what is left": ([parked("p", 6)], ask(2), "fits on n"),
    "parked pods share their room": ([parked("p", 4), parked("q", 4), idle("r", 4)], ask(4), "fits on n"),
    "it has one parked that can come back": ([idle("p", 4), working("q", 4)], ask(4), "fits on n after p"),
    "an equal that parks gets in": ([parked("p", 6)], ask(8, park=True), "fits on n"),
    "a higher priority gets in": ([parked("p", 6)], ask(8, priority=1), "fits on n"),
    "a lower priority gets in": ([parked("p", 6)], ask(8, priority=-1), "fits on n"),
    "unless the wake may not preempt": ([parked("p", 6, may_preempt=False)], ask(4, priority=-1), WAITS),
    "a gang is kept out": ([parked("p", 6)], gang(2, 2), WAITS),
    "its compute is kept too": ([parked("p", 1, compute=80)], ask(1, compute=50), "WaitingForCompute"),
    "a held pod has no right": ([parked("p", 6, held=True)], ask(8), "fits on n"),
    "nor has one that has not worked for a day": ([parked("p", 6, ago=DAY + 1)], ask(8), "fits on n"),
    "until it wants to wake": ([parked("p", 6, ago=DAY + 1, waits=1)], ask(8), WAITS),
    "one that yields is evicted for the right": (
        [parked("p", 4), grant("y", 2, **YIELDED)],
        ask(4),
        "fits on n after y",
    ),
    "a shut-out pod keeps only its own room": ([parked("p", 5), grant("h", 5, priority=1)], ask(3), "fits on n"),
}


@pytest.mark.parametrize(("grants", "request_", "expected"), RIGHTS.values(), ids=RIGHTS)
def test_the_right_of_return(bench, grants, request_, expected):
    assert answer(bench, grants, request_) == expected


def test_a_growth_leaves_a_parked_pod_its_room(bench):
    grants = [parked("p", 5), grower := grant("g", 2)]
    sizes = {gib: answer(bench, grants, growth_ask(ledger([8]), grower, (gib * GI,), NOW)) for gib in (3, 4)}
    assert sizes == {3: "fits on n", 4: WAITS}


def test_rights_keep_no_more_than_the_quota_admits_and_the_latest_first(bench):
    bench.quota("8Gi")
    grants = [parked("old", 6, "a", ago=500), parked("new", 6, "b", ago=100)]
    stranger = {uuid: ask(8, namespace="other", uuids=(uuid,)) for uuid in "ab"}
    assert [answer(bench, grants, stranger[uuid], cards=(8, 8)) for uuid in "ab"] == ["fits on n", WAITS]


def test_a_charge_that_is_not_refunded_yet_costs_no_right(bench):
    bench.quota("8Gi", p=6 * GI)
    assert answer(bench, [parked("p", 6)], ask(8, namespace="other")) == WAITS


@pytest.mark.parametrize(
    ("own", "rivals", "expected"),
    [(1, 0, "fits on n"), (0, 1, "fits on n"), (1, 1, WAITS), (0, 0, WAITS)],
    ids=["a borrower can be reclaimed", "an owner outranks", "two owners are equal", "so are two borrowers"],
)
def test_a_parked_pod_ranks_as_its_wake_would(bench, own, rivals, expected):
    bench.team("team", guaranteed=own)
    bench.team("other", guaranteed=rivals)
    assert answer(bench, [parked("p", 6)], ask(8, namespace="other")) == expected


def test_a_waiter_gets_in_when_the_right_lapses(bench):
    answer(bench, [parked("p", 6)], ask(8))
    assert bench.place(ask(8)) == WAITS
    for bench.now, woken in ((NOW + 1, []), (NOW + DAY, ["asker"])):
        asyncio.run(bench.scheduler.cycle())
        assert bench.woken == woken


FAST = {"id": "once", "park_ms": 100, "restore_ms": 100}
STUCK = {"obstacle": "it uses managed memory"}
TURNS = {
    "a wake waits for a turn": ([parked("p", 4, waits=119), working("x", 8)], WAITS),
    "and then takes it": ([parked("p", 4, waits=120), working("x", 8)], "fits on n after x"),
    "from the newest": ([parked("p", 4, waits=120), working("x", 4), working("y", 4, since=200)], "fits on n after y"),
    "an idle pod goes first": (
        [parked("p", 4, waits=120), working("x", 4), idle("y", 2), idle("z", 2)],
        "fits on n after y z",
    ),
    "room is kept until the holder has run for a turn": (
        [parked("p", 4, waits=120), working("x", 8, since=119, **FAST)],
        f"{WAITS}, keeps n",
    ),
    "or for ten times its copying": (
        [parked("p", 4, waits=120), working("x", 8, since=399, id="once", park_ms=30_000, restore_ms=10_000)],
        f"{WAITS}, keeps n",
    ),
    "a pod that has not touched the GPU goes at once": (
        [parked("p", 4, waits=0), working("x", 8, since=1, used=False)],
        "fits on n after x",
    ),
    "a higher priority takes no turns": ([parked("p", 4, waits=999), working("x", 8, priority=1)], WAITS),
    "nor does a pod that does not park": ([parked("p", 4, waits=999), grant("x", 8)], WAITS),
    "one that took the room and cannot park is evicted": (
        [parked("p", 4, waits=120, ago=500), working("x", 8, since=400, **STUCK)],
        "fits on n after x",
    ),
    "but not while another can be parked": (
        [parked("p", 4, waits=120, ago=500), working("x", 4, since=400, **STUCK), working("y", 2), working("z", 2)],
        "fits on n after y z",
    ),
    "nor if it was there first": ([parked("p", 4, waits=120, ago=500), working("x", 8, since=600, **STUCK)], WAITS),
    "nor if the right had lapsed when it came": (
        [parked("p", 4, waits=120, ago=2 * DAY), working("x", 8, **STUCK)],
        WAITS,
    ),
}


@pytest.mark.parametrize(("grants", "expected"), TURNS.values(), ids=TURNS)
def test_turns(bench, grants, expected):
    assert answer(bench, grants) == expected


def test_a_turn_never_parks_another_teams_guaranteed_grant(bench):
    bench.team("other", guaranteed=1)
    assert answer(bench, [parked("p", 4, waits=999), working("x", 8, namespace="other")]) == WAITS


def test_a_wake_passes_an_equal_that_starves_to_start(bench):
    starving = nomination("new", 8, reason=NominationReason.STARVATION)
    assert answer(bench, [parked("p", 4, waits=0)], nominations=(starving,)) == "fits on n"


def card_for(bench, request_):
    (share,) = bench.plan(request_).seats[0].devices
    return share.uuid


SERVER = ask(4, park=True, policy=Policy.SPREAD)


def test_a_pod_that_parks_takes_the_least_oversubscribed_card(bench):
    answer(bench, [parked("p", 4), parked("q", 4), working("x", 4, "b")], SERVER, cards=(8, 8))
    assert card_for(bench, SERVER) == "b"
    full = [idle("long idle", 8, "a", ago=900), parked("p", 4, "a"), idle("y", 8, "b")]
    assert answer(bench, full, SERVER, cards=(8, 8)) == "fits on n after y"


@pytest.mark.parametrize("nodes", [1, 20], ids=["one by one", "by the room table"])
def test_replicas_take_different_cards_though_one_is_much_emptier(bench, nodes):
    bench.node("n", [80, 8, 8], **OFFERS)
    for number in range(1, nodes):
        bench.node(f"small-{number}", [2], **OFFERS)
    cards = []
    for name in ("one", "two", "three"):
        body = pod_body(
            name,
            node="",
            annotations={"gpulease.io/park": "true", "gpulease.io/memory": "4Gi"},
            labels={"gpulease.io/managed": "true"},
        )
        body["metadata"]["ownerReferences"] = [{"kind": "ReplicaSet", "name": "app", "uid": "app", "controller": True}]
        cards += bench.answer(bench.cluster.pods.observe(body).ask).seats[0].devices
    assert sorted(share.uuid for share in cards) == ["a", "b", "c"]


def returns(*ago):
    return {"resumed_at": tuple(NOW - seconds for seconds in ago)}


AHEAD = {
    "a lone notebook stays awake": ([idle("x", 8)], []),
    "so does one beside pods that never wake": ([idle("x", 8), parked("p", 8), parked("q", 8)], []),
    "or that woke long ago": ([idle("x", 8), parked("p", 8, **returns(2 * DAY))], []),
    "one that is wanted less than its neighbours is parked": (
        [idle("x", 8), parked("p", 8, **returns(900, 300))],
        ["x"],
    ),
    "one that is wanted far more is not": (
        [idle("x", 8, **returns(400, 300, 200)), parked("p", 8, **returns(50_000))],
        [],
    ),
    "the longest idle goes": ([idle("x", 4), idle("y", 4, ago=900), parked("p", 4, **returns(300))], ["y"]),
    "nobody goes where a wake has room": ([idle("x", 4), parked("p", 4, **returns(300))], []),
    "nobody goes who works": ([working("x", 8, used=False), parked("p", 4, **returns(300))], []),
    "nobody goes for a pod that is held": ([idle("x", 8), parked("p", 8, held=True, **returns(300))], []),
    "nobody is evicted ahead": ([grant("x", 8, **YIELDED), parked("p", 8, **returns(300))], []),
}


@pytest.mark.parametrize(("grants", "expected"), AHEAD.values(), ids=AHEAD)
def test_parking_ahead(bench, grants, expected):
    answer(bench, grants, ask(1))
    assert [victim.id for victim in to_park_ahead(bench.cluster, bench.cluster.ledgers.get("n"))] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "pauses",
    [(100, 20_000), (600, 600), (3000,) * 6, (100, 100, 100, 9000, 9000), (200, 400, 800, 1600, 3200, 6400)],
    ids=["one is hot", "two alike", "six alike", "the hot ones fit", "each half as hot"],
)
def test_parking_ahead_does_not_lengthen_the_mean_wait(pauses):
    """Each server's requests come at random, with one of the mean `pauses` between them.

    The claim is about the expected wait, so there must be enough requests for the rarest server to get a few dozen.
    """

    def mean_wait(seed, parks_ahead):
        rng, cards = random.Random(seed), Replay(1, 30, parks_ahead=parks_ahead)
        end = 600 / sum(1 / pause for pause in pauses)
        for number, pause in enumerate(pauses):
            server, at = Tenant(str(number), (24 if len(pauses) > 2 else 48) * GI), 500.0
            cards.at(0, partial(cards.create, server))
            while (at := at + rng.expovariate(1 / pause)) < end:
                cards.at(at, partial(cards.call, server, 3))
        cards.play(end + 1000)
        return fmean(cards.waits)

    assert fmean(mean_wait(seed, True) - mean_wait(seed, False) for seed in range(4)) <= 0


GROWER = replace(working("g", 2), elastic=Elastic((GI,), (8 * GI,), (6 * GI,), NOW))
GROWTHS = {
    "it takes free room": ([grant("x", 2)], "fits on n"),
    "it has an idle pod parked": ([idle("x", 6)], "fits on n after x"),
    "but none of a higher priority": ([idle("x", 6, priority=1)], WAITS),
    "nor one that works": ([working("x", 6, priority=-1)], WAITS),
    "and nobody is evicted": ([grant("x", 6, priority=-1, **YIELDED)], WAITS),
}


@pytest.mark.parametrize(("others", "expected"), GROWTHS.values(), ids=GROWTHS)
def test_a_growth(bench, others, expected):
    assert answer(bench, [GROWER, *others], growth_ask(ledger([8]), GROWER, (6 * GI,), 0)) == expected
