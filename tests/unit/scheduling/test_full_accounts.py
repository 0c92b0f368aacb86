"""Who gives way to a request whose own account is full."""

import pytest

from gpulease.model.reasons import Reason
from gpulease.planner.answers import FitsAfter
from tests.unit.builders import GI, ask, gang, grant

URGENT = ask(8, priority=10)


def with_free_cards(bench, beside, elsewhere):
    """The namespace's only holder fills one card."""
    bench.node("n0", [8] + [16] * beside, grant("own", 8))
    for number in range(elsewhere):
        bench.node(f"other-{number}", [8])


@pytest.mark.parametrize(("beside", "elsewhere"), [(1, 0), (0, 1)])
def test_a_full_quota_evicts_nobody_while_a_card_is_free(bench, beside, elsewhere):
    with_free_cards(bench, beside, elsewhere)
    bench.quota("8Gi", own=8 * GI)
    answer = bench.plan(URGENT)
    assert not isinstance(answer, FitsAfter)
    assert answer.reason is Reason.WAITING_FOR_QUOTA


def test_nor_does_it_for_a_gang(bench):
    with_free_cards(bench, beside=0, elsewhere=2)
    bench.quota("8Gi", own=8 * GI)
    assert not isinstance(bench.plan(gang(2, 4, priority=10)), FitsAfter)


def test_a_victim_whose_card_is_needed_makes_room_in_the_quota_too(bench):
    with_free_cards(bench, beside=0, elsewhere=0)
    bench.quota("8Gi", own=8 * GI)
    answer = bench.plan(URGENT)
    assert ([victim.id for victim in answer.victims["n0"]], answer.in_account) == (["own"], False)


@pytest.mark.parametrize(("beside", "elsewhere"), [(1, 0), (0, 1)])
def test_a_quota_that_opts_in_takes_its_victim_for_the_account(bench, beside, elsewhere):
    with_free_cards(bench, beside, elsewhere)
    bench.quota("8Gi", preempt_within=True, own=8 * GI)
    answer = bench.plan(URGENT)
    assert ([victim.id for victim in answer.victims["n0"]], answer.in_account) == (["own"], True)
