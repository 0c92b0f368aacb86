"""Nodes that differ only in their features, in the scheduler's caches and its cycle."""

import pytest
from msgspec.structs import replace

from gpulease.model.reasons import Reason
from tests.unit.builders import ask, grant

CAP, BOTH = ("cap",), ("cap", "park")


@pytest.mark.parametrize("order", [("failed", "good"), ("good", "failed")])
def test_nodes_with_the_same_cards_are_not_taken_for_one_kind(bench, order):
    for name in order:
        bench.node(name, [8], features=BOTH if name == "good" else CAP)
    assert list(bench.scheduler.ranks(ask(8, needs=BOTH), order)) == ["good"]
    assert bench.place(ask(8, name="first", needs=BOTH)) == "good"
    refusals = bench.answer(ask(8, name="second", needs=BOTH)).by_node
    assert refusals == {"failed": Reason.NOT_OFFERED, "good": Reason.WAITING_FOR_MEMORY}
    assert bench.place(ask(8, name="third", needs=CAP)) == "failed"


async def test_a_waiter_is_woken_when_a_node_gains_the_feature(bench):
    bench.node("n", [8], features=CAP)
    assert bench.place(ask(4, needs=BOTH)) is Reason.NOT_OFFERED
    await bench.scheduler.cycle()
    assert bench.woken == []
    bench.node("n", [8], features=BOTH)
    await bench.scheduler.cycle()
    assert bench.woken == ["asker"]


async def test_a_waiter_is_told_when_its_last_hope_loses_the_feature(bench):
    bench.node("n", [8], grant("x", 8), features=CAP)
    assert bench.place(ask(4, needs=CAP)) is Reason.WAITING_FOR_MEMORY
    bench.node("n", [8], grant("x", 8))
    bench.now = 5
    await bench.scheduler.cycle()
    assert bench.woken == ["asker"] and bench.place(ask(4, needs=CAP)) is Reason.NOT_OFFERED


@pytest.mark.parametrize(("priority", "nominated"), [(10, ("good", "Preemption", "y")), (0, ("good", "Starvation"))])
async def test_room_is_made_only_where_the_feature_is(bench, priority, nominated):
    bench.node("failed", [8], grant("x", 1, priority=-1))
    bench.node("good", [8], grant("y", 8), features=CAP)
    bench.place(replace(ask(8, needs=CAP), priority=priority))
    bench.now = 0 if priority else bench.cluster.settings.starvation_after + 1
    await bench.scheduler.cycle()
    assert bench.nominations == {"asker": nominated}
