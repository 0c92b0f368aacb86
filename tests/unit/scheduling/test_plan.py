"""The planner's four answers, for every kind of request. What comes of kept room over time is in test_kept_room."""

import random

import pytest

from gpulease.model.grant import Parking, ParkState
from gpulease.model.request import Policy
from gpulease.model.volumes import Volume, VolumeClaim
from gpulease.planner.answers import Fits, FitsAfter, NeverFits
from gpulease.planner.plan import plan
from gpulease.rules.amending import growth_ask
from tests.unit.builders import GI, HOST, ZONE, ask, gang, grant, ledger, nomination

LATE = 10_000.0
IDLE = {"idle_since": 1.0, "yield_after": 1}
PARKED = Parking(ParkState.PARKED, sizes=(6 * GI,), wake_at=0.0)


def summary(answer):
    if isinstance(answer, Fits):
        return "fits on " + " ".join(sorted(seat.node for seat in answer.seats))
    if isinstance(answer, FitsAfter):
        victims = sorted(victim.id for on_node in answer.victims.values() for victim in on_node)
        return f"fits on {' '.join(sorted(seat.node for seat in answer.seats))} after {' '.join(victims)}"
    if isinstance(answer, NeverFits):
        return f"never: {answer.reason}"
    kept = " ".join(sorted(seat.node for seat in answer.keep.seats)) if answer.keep else ""
    return f"{answer.reason}, keeps {kept}" if kept else str(answer.reason)


def further(own, gib):
    return growth_ask(ledger([8], own), own, (gib * GI,), 0.0)


GROWER, SLEEPER = grant("p", 2), grant("p", 0, parking=PARKED)
FULL = [grant("x", 8)]
# The grants on each node, which has one card of 8Gi; the request; the time; and the answer.
CASES = {
    "a pod fits": ({"m": FULL, "n": []}, ask(4), 0, "fits on n"),
    "a pod preempts": ({"n": FULL}, ask(4, priority=1), 0, "fits on n after x"),
    "a pod takes idle room": ({"m": FULL, "n": [grant("y", 8, **IDLE)]}, ask(4), 0, "fits on n after y"),
    "a pod waits": ({"n": FULL}, ask(4), 0, "WaitingForMemory"),
    "a pod starves": ({"m": FULL, "n": [grant("y", 6)]}, ask(4), LATE, "WaitingForMemory, keeps n"),
    "a pod is too large": ({"n": []}, ask(9), LATE, "never: NeverFits"),
    "a gang fits": ({"m": [], "n": []}, gang(2), 0, "fits on m n"),
    "a gang shares a card": ({"m": [], "n": []}, gang(2, 4), 0, "fits on m m"),
    "a gang preempts": ({"m": FULL, "n": []}, gang(2, priority=1), 0, "fits on m n after x"),
    "a gang evicts nobody for half of its room": (
        {"m": FULL, "n": [grant("y", 8, priority=5)]},
        gang(2, priority=1),
        0,
        "WaitingForMemory",
    ),
    "a gang starves": ({"m": FULL, "n": []}, gang(2), LATE, "WaitingForMemory, keeps m n"),
    "a gang is too large": ({"m": [], "n": []}, gang(3), LATE, "never: NeverFits"),
    "a growth fits": ({"n": [GROWER, grant("x", 2)]}, further(GROWER, 6), 0, "fits on n"),
    "a growth evicts nobody": (
        {"n": [GROWER, grant("x", 6, priority=-1)]},
        further(GROWER, 6),
        LATE,
        "WaitingForMemory",
    ),
    "a wake fits": ({"n": [SLEEPER, grant("x", 2)]}, further(SLEEPER, 6), 0, "fits on n"),
    "a wake preempts": ({"n": [SLEEPER, grant("x", 6, priority=-1)]}, further(SLEEPER, 6), 0, "fits on n after x"),
    "nobody joins all of the compute": ({"n": [grant("x", 1, compute=100)]}, ask(1), 0, "WaitingForCompute"),
    "all of the compute joins nobody": ({"n": [grant("x", 1)]}, ask(1, compute=100), 0, "WaitingForCompute"),
    "all of the compute clears the card": (
        {"n": [grant("x", 1), grant("y", 1)]},
        ask(1, compute=100, priority=1),
        0,
        "fits on n after x y",
    ),
    "most of the compute can be joined": ({"n": [grant("x", 1, compute=99)]}, ask(1), 0, "fits on n"),
}


@pytest.mark.parametrize(("nodes", "request_", "now", "expected"), CASES.values(), ids=CASES)
def test_the_answer(bench, nodes, request_, now, expected):
    for name, grants in nodes.items():
        bench.node(name, [8], *grants)
    bench.now = now
    assert summary(bench.plan(request_)) == expected


@pytest.mark.parametrize(
    ("borrowers", "cpus", "expected"),
    [
        ({"hog": (8, 60)}, 8, "fits on n after hog"),
        ({"card": (8, 1), "cpus": (1, 60)}, 8, "fits on n after card cpus"),
        ({"card": (8, 1), "cpus": (1, 60)}, 2, "fits on n after card"),
        ({"hog": (8, 60)}, 65, "never: NoGPUs"),
    ],
)
def test_an_owner_reclaims_cards_and_cpus_together(bench, borrowers, cpus, expected):
    """kube-scheduler offers a pod no node that lacks its CPUs."""
    bench.team("owner", guaranteed=1)
    held = (grant(name, gib, "a" if gib == 8 else "b") for name, (gib, _) in borrowers.items())
    bench.node("n", [8, 4], *held)
    for name, (_, taken) in borrowers.items():
        bench.load(name, "n", cpus=taken)
    offered = ["n"] if cpus + sum(taken for _, taken in borrowers.values()) <= 64 else []
    assert summary(bench.plan(ask(8, namespace="owner", cpus=cpus), offered)) == expected


def test_no_victim_dies_for_cpus_that_its_end_would_not_free(bench):
    bench.node("n", [8], grant("x", 8))
    bench.load("x", "n", cpus=1)
    bench.load("not a GPU pod", "n", cpus=60)
    assert not isinstance(bench.plan(ask(8, priority=1, cpus=8), []), FitsAfter)


def test_nobody_is_displaced_for_a_card_that_is_free_already(bench):
    bench.node("n", [8, 8], grant("x", 6, "b", **IDLE))
    bench.quota("8Gi", x=6 * GI)
    assert summary(bench.plan(ask(6, park=True, policy=Policy.SPREAD))) == "WaitingForQuota"


def rule(kind, app, key):
    term = {"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}}
    return {"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}


def spread(when):
    selector = {"matchLabels": {"app": "gang"}}
    constraint = {"maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": when, "labelSelector": selector}
    return {"topologySpreadConstraints": [constraint]}


def volume(claim):
    return {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({}, "fits on east east east east"),
        (spread("DoNotSchedule"), "fits on east east west-1 west-1"),
        (spread("ScheduleAnyway"), "fits on east east east east"),
        (rule("podAffinity", "cache", ZONE), "fits on west-1 west-1 west-2 west-2"),
        (rule("podAffinity", "cache", HOST), "Unschedulable"),
        (rule("podAntiAffinity", "web", ZONE), "fits on west-1 west-1 west-2 west-2"),
        (rule("podAntiAffinity", "gang", HOST), "never: NeverFits"),
        (volume("in-the-west"), "fits on west-1 west-1 west-2 west-2"),
    ],
)
def test_a_gang_is_placed_where_kube_scheduler_will_accept_it(bench, spec, expected):
    bench.node("east", [8] * 4, zone="east")
    for name in ("west-1", "west-2"):
        bench.node(name, [8] * 2, zone="west")
    bench.load("cache", "west-2", labels={"app": "cache"})
    bench.load("web", "east", labels={"app": "web"})
    west = [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["west"]}]}]
    bench.cluster.loads.claims.put("team/in-the-west", VolumeClaim(1, "disk", ""))
    bench.cluster.loads.volumes.put("disk", Volume(1, west))
    assert summary(bench.plan(gang(4, spec=spec))) == expected


def test_a_gang_keeps_away_from_a_pod_that_shuns_it(bench):
    bench.node("m", [8, 8])
    bench.node("n", [8] * 4)
    bench.load("loner", "m", **rule("podAntiAffinity", "gang", HOST))
    assert summary(bench.plan(gang(2))) == "fits on n n"


@pytest.mark.parametrize("seed", range(20))
def test_the_fast_path_agrees_with_the_general_seating(bench, seed):
    """With this many nodes a lone pod is served by the room table, and a gang of one never is."""
    rng = random.Random(seed)
    for number in range(20):
        cards = [rng.choice((8, 16))] * rng.randint(1, 3) if rng.random() < 0.7 else [8, 16]
        computes = (0, 0, 50, 100)
        held = (
            grant(f"{number}{uuid}", rng.randint(gib // 2, gib), uuid, compute=rng.choice(computes))
            for uuid, gib in zip("abc", cards, strict=False)
            if rng.random() < 0.95
        )
        kept = (nomination(f"k{number}", 4, priority=rng.randrange(2)),) if rng.random() < 0.2 else ()
        bench.node(f"n{number}", cards, *held, nominations=kept, ready=rng.random() < 0.9)
    if rng.random() < 0.3:
        bench.quota("7Gi")
    fitted = set()
    for _ in range(30):
        wanted = {"gpus": rng.choice((1, 1, 2)), "compute": rng.choice((0, 0, 60, 100)), "priority": rng.randrange(2)}
        gib, offered = rng.choice((None, 1, 3, 7, 12)), sorted(bench.cluster.nodes.items)
        lone = plan(bench.cluster, ask(gib, **wanted), offered, displace=False)
        general = plan(bench.cluster, gang(1, gib, **wanted), offered, displace=False)
        assert isinstance(lone, Fits) == isinstance(general, Fits)
        if isinstance(lone, Fits):
            (seat,) = lone.seats
            assert bench.plan(gang(1, gib, **wanted), [seat.node]).seats[0].devices == seat.devices
        fitted.add(isinstance(lone, Fits))
    assert fitted == {True, False}
