"""The scheduler's cycle, step by step."""

import logging

import pytest
from msgspec.structs import replace

from gpulease.scheduling.scheduler import ASSUMPTION_TTL
from tests.unit.builders import GI, ask, grant


def waiter(name, gib, *, since=0.0, may_preempt=True, **request):
    return replace(ask(gib, name=name, **request), created_at=since, may_preempt=may_preempt)


async def test_an_assumption_that_no_bind_came_for_expires(bench):
    bench.node("n", [8])
    bench.place(ask(8, name="first"))
    bench.place(ask(8, name="second"))
    for bench.now, woken in ((ASSUMPTION_TTL - 1, []), (ASSUMPTION_TTL, ["second"])):
        await bench.scheduler.cycle()
        assert bench.woken == woken


async def test_a_waiter_that_the_cache_never_shows_is_dropped(bench):
    bench.node("n", [4])
    bench.place(ask(8))
    bench.gone.add("asker")
    for bench.now, queue in ((59, ["asker"]), (61, [])):
        await bench.scheduler.cycle()
        assert bench.queue == queue


# The waiters for a full 8Gi card, in the order of their arrival; then those that are woken once it is empty.
ADMISSIONS = {
    "only as many as fit": ([waiter(name, 4) for name in "abc"], ["a", "b"]),
    "by priority": ([waiter("low", 8), waiter("high", 8, priority=1)], ["high"]),
    "then by age": ([waiter("young", 8, since=2), waiter("old", 8, since=1)], ["old"]),
    "then by arrival": ([waiter("z", 8), waiter("a", 8)], ["z"]),
    "a small one passes one that does not fit": ([waiter("a", 6), waiter("b", 6), waiter("c", 2)], ["a", "c"]),
    "not one that can never fit": ([waiter("huge", 9)], []),
}


@pytest.mark.parametrize(("waiters", "woken"), ADMISSIONS.values(), ids=ADMISSIONS)
async def test_who_gets_room_that_appears(bench, waiters, woken):
    bench.node("n", [8], grant("x", 8, priority=99))
    for each in waiters:
        bench.place(each)
    bench.node("n", [8])
    await bench.scheduler.cycle()
    assert (bench.woken, list(bench.scheduler.rooms.assumptions)) == (woken, [f"uid-{name}" for name in woken])


@pytest.mark.parametrize("nodes", [1, 40])
async def test_a_refund_admits_a_waiter_on_a_node_that_has_not_changed(bench, nodes):
    for number in range(nodes):
        bench.node(f"n{number}", [8 if number == nodes // 2 else 16])
    bench.quota("8Gi", x=8 * GI)
    bench.place(ask(8))
    await bench.scheduler.cycle()
    bench.quota("8Gi")
    await bench.scheduler.cycle()
    assert (bench.woken, bench.scheduler.rooms.assumptions["uid-asker"].seat.node) == (["asker"], f"n{nodes // 2}")


HIGH = {"priority": 10}
ONE, TWO = ([8], grant("x", 8)), ([8], grant("y", 4), grant("z", 4))
# The settings, the nodes, the waiters and the time; then the nominations.
NOMINATIONS = {
    "a higher priority preempts": ({}, {"n": ONE}, [waiter("w", 8, **HIGH)], 0, {"w": ("n", "Preemption", "x")}),
    "on the node with the fewest victims": (
        {},
        {"m": TWO, "n": ONE},
        [waiter("w", 8, **HIGH)],
        0,
        {"w": ("n", "Preemption", "x")},
    ),
    "one victim serves one request": (
        {},
        {"n": ONE},
        [waiter("first", 8, **HIGH), waiter("second", 8, **HIGH)],
        0,
        {"first": ("n", "Preemption", "x")},
    ),
    "not an equal": ({}, {"n": ONE}, [waiter("w", 8)], 0, {}),
    "an equal that has yielded": (
        {},
        {"n": ([8], grant("x", 8, idle_since=1.0))},
        [waiter("w", 8)],
        0,
        {"w": ("n", "Preemption", "x")},
    ),
    "not with preemptionPolicy Never": ({}, {"n": ONE}, [waiter("w", 8, may_preempt=False, **HIGH)], 0, {}),
    "not with preemption off": ({"preemption": False}, {"n": ONE}, [waiter("w", 8, **HIGH)], 0, {}),
    "not for what can never fit": ({}, {"n": ONE}, [waiter("w", 9, **HIGH)], 999, {}),
    "not yet starving": ({}, {"n": ONE}, [waiter("w", 8)], 299, {}),
    "starving, where it lacks the least": (
        {},
        {"m": ONE, "n": ([8], grant("y", 2))},
        [waiter("w", 8)],
        300,
        {"w": ("n", "Starvation")},
    ),
    "one of equivalent starvers at a time": (
        {},
        {"m": ONE, "n": TWO},
        [waiter("first", 8), waiter("second", 8)],
        300,
        {"first": ("m", "Starvation")},
    ),
}


@pytest.mark.parametrize(
    ("bench", "nodes", "waiters", "now", "expected"), NOMINATIONS.values(), ids=NOMINATIONS, indirect=["bench"]
)
async def test_who_is_nominated(bench, nodes, waiters, now, expected):
    for name, books in nodes.items():
        bench.node(name, *books)
    for each in waiters:
        bench.place(each)
    bench.now = now
    for _ in range(2):  # a second cycle adds nothing
        await bench.scheduler.cycle()
        assert bench.nominations == expected


async def test_a_lapsed_nomination_is_made_again_after_a_growing_pause(bench):
    bench.node("n", *ONE)
    bench.place(waiter("w", 8, **HIGH))
    made_at = []
    for bench.now in range(15):
        await bench.scheduler.cycle()
        if bench.nominations:
            made_at.append(bench.now)
            bench.node("n", *ONE)
    assert made_at == [0, 2, 6, 14]


async def test_a_nomination_is_logged(bench, caplog):
    bench.node("n", *ONE)
    bench.place(waiter("w", 8, **HIGH))
    with caplog.at_level(logging.INFO):
        await bench.scheduler.cycle()
    (line,) = caplog.messages
    assert line.startswith("decision=nomination holder=Pod/team/w node=n reason=Preemption id=")
    assert line.endswith(" victims=Pod/team/x")


async def test_a_waiter_is_woken_when_its_reason_changes_and_not_before(bench):
    bench.node("n", *ONE)
    bench.place(ask(8))
    bench.now = 5
    bench.node("n", *TWO)
    await bench.scheduler.cycle()
    assert bench.woken == []
    bench.node("n", *TWO, ready=False)
    await bench.scheduler.cycle()
    assert (bench.woken, bench.scheduler.rooms.assumptions) == (["asker"], {})
