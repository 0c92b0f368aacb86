"""Room that is kept for starving requests: how much, against whom, and in which order."""

import pytest

from gpulease.planner.answers import Fits
from tests.unit.builders import GI, ask, gang, grant


async def starve(bench, *requests):
    bench.now = max(bench.now, *(request.created_at + bench.cluster.settings.starvation_after for request in requests))
    for request in requests:
        assert not isinstance(bench.answer(request), Fits)
    for _ in requests:
        await bench.scheduler.cycle()


def fill(bench, nodes, cards, gib):
    """Every card of 16Gi gets one holder of this size, who is in no team's namespace and cannot be reclaimed."""
    for number in range(nodes):
        held = (grant(f"{number}{uuid}", gib, uuid, namespace="other") for uuid in "abcdefgh"[:cards])
        bench.node(f"n{number}", [16] * cards, *held)


@pytest.mark.parametrize("account", ["quota", "team"])
async def test_a_tenant_keeps_no_more_room_than_its_account_admits(bench, account):
    fill(bench, nodes=8, cards=1, gib=4)
    if account == "quota":
        bench.quota("16Gi")
    else:
        bench.team("team", limit=1)
    await starve(bench, *(ask((15_000 + more) / GI, name=f"p{more}", at=1) for more in range(8)))
    assert bench.kept_cards == {"p0": 1}
    others = [bench.answer(ask(12, name=f"o{number}", namespace="other")) for number in range(8)]
    assert [isinstance(answer, Fits) for answer in others] == [True] * 7 + [False]


@pytest.mark.parametrize("bench", [{"preemption": False}], indirect=True)
async def test_room_beyond_a_guarantee_is_not_kept_against_another_guarantee(bench):
    fill(bench, nodes=4, cards=8, gib=1)
    for team in ("team", "rival"):
        bench.team(team, guaranteed=16)
    await starve(bench, gang(2, gpus=8, name="first", at=1), gang(2, gpus=8, name="second", at=2, compute=1))
    assert bench.kept_cards == {"first": 16, "second": 16}
    rivals = [bench.answer(ask(15, name=f"r{number}", namespace="rival")) for number in range(17)]
    assert sum(isinstance(answer, Fits) for answer in rivals) == 16


async def test_an_old_gang_takes_the_kept_room_of_younger_pods(bench):
    fill(bench, nodes=2, cards=1, gib=8)
    await starve(bench, ask(15, name="young", at=5), ask(14, name="younger", at=6))
    assert bench.kept_cards == {"young": 1, "younger": 1}
    await starve(bench, gang(2, at=1))
    await bench.scheduler.cycle()
    assert bench.kept_cards == {"gang": 2}


async def test_a_young_gang_leaves_an_older_pod_its_kept_room(bench):
    fill(bench, nodes=2, cards=1, gib=8)
    await starve(bench, ask(15, name="old", at=1), gang(2, at=5))
    assert bench.kept_cards == {"old": 1}
