"""The answer to one request."""

from unittest import mock

import pytest
from msgspec.structs import replace

from gpulease.model.reasons import Reason
from gpulease.rules import placement
from tests.unit.builders import ask, grant, nomination

FULL = ([8], grant("x", 8))
# The nodes, and the requests in the order of their arrival; then each one's node, or its reason.
CASES = {
    "the tightest node": ({"big": ([16],), "small": ([8],)}, [ask(4)], ["small"]),
    "room that is assumed is taken": ({"m": ([8],), "n": ([8],)}, [ask(6, name="1"), ask(6, name="2")], ["m", "n"]),
    "the last of the room": ({"n": ([8],)}, [ask(6, name="1"), ask(6, name="2")], ["n", Reason.WAITING_FOR_MEMORY]),
    "a request is not in its own way": ({"n": ([8],)}, [ask(6), ask(6)], ["n", "n"]),
    "the reason nearest to success": ({"full": FULL, "small": ([4],)}, [ask(6)], [Reason.WAITING_FOR_MEMORY]),
    "unequal cards compete with alike ones": ({"alike": ([8, 8],), "mixed": ([4, 16],)}, [ask(4)], ["mixed"]),
    "no reservation": ({"n": ([8],)}, [ask(1, lease="r")], [Reason.WAITING_FOR_RESERVATION]),
}


@pytest.mark.parametrize(("nodes", "asks", "expected"), CASES.values(), ids=CASES)
def test_where_requests_go(bench, nodes, asks, expected):
    for name, books in nodes.items():
        bench.node(name, *books)
    assert list(map(bench.place, asks)) == expected


def test_a_node_that_is_down_takes_nothing(bench):
    bench.node("n", [8], ready=False)
    assert bench.answer(ask(1)).by_node == {"n": Reason.GPUS_UNAVAILABLE}


def test_assumptions_count_against_the_quota(bench):
    bench.node("n", [80])
    bench.quota("8Gi")
    assert [bench.place(ask(6, name=name)) for name in "12"] == ["n", Reason.WAITING_FOR_QUOTA]


def test_a_nominee_takes_the_room_that_was_made_for_it(bench):
    bench.node("tighter", [4])
    bench.node("nominated", [16, 8], nominations=(nomination("asker", 4, "a"),))
    assert bench.place(ask(4)) == "nominated"
    assert bench.scheduler.rooms.assumptions["uid-asker"].seat.devices[0].uuid == "a"


def test_a_newcomer_cannot_take_the_room_that_a_waiter_waited_for(bench):
    bench.node("n", *FULL)
    bench.place(ask(8, name="waiter"))
    bench.node("n", [8])
    assert (bench.place(ask(8, name="newcomer")), bench.woken) == (Reason.WAITING_FOR_MEMORY, ["waiter"])


def test_all_fitting_nodes_and_their_ranks(bench):
    for name, books in {"alike": ([8],), "full": FULL, "mixed": ([4, 16],), "tiny": ([1, 2],)}.items():
        bench.node(name, *books)
    assert bench.place(ask(4)) == "mixed"
    assert bench.scheduler.ranks(ask(4), ["alike", "full", "mixed", "tiny"]) == {"alike": 1, "mixed": 0}
    assert sorted(bench.scheduler.fitting(ask(4), ["alike", "full", "mixed", "tiny"])) == ["alike", "mixed"]
    assert bench.scheduler.rooms.assumptions["uid-asker"].seat.node == "mixed"


@pytest.mark.parametrize("bench", [{"max_waiters": 2}], indirect=True)
@pytest.mark.parametrize(
    ("fields", "queue"),
    [({"created_at": 3.0}, ["1", "2"]), ({"created_at": 0.0}, ["3", "1"]), ({"priority": 1}, ["3", "1"])],
)
def test_a_full_queue_keeps_those_that_come_first(bench, fields, queue):
    bench.node("n", *FULL)
    for name in "12":
        bench.place(replace(ask(8, name=name), created_at=float(name)))
    reason = bench.place(replace(ask(8, name="3"), **fields))
    assert (bench.queue, reason is Reason.TOO_MANY_WAITERS) == (queue, "3" not in queue)


def test_ordinary_nodes_are_not_judged_one_by_one(bench):
    for number in range(100):
        bench.node(f"n{number}", [8, 8])
    with mock.patch.object(placement, "score", wraps=placement.score) as score:
        assert bench.place(ask(4)) in bench.cluster.nodes.items
        assert len(bench.scheduler.ranks(ask(4), list(bench.cluster.nodes.items))) == 100
    assert score.call_count == 1
