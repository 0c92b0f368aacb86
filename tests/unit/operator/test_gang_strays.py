"""How a gang's member without a GPU is stopped. It has no lease of its own to keep the time."""

import pytest
from msgspec.structs import replace

from gpulease.model.lease import Lease
from gpulease.model.reasons import Reason
from gpulease.model.shares import LEASE, Holder
from gpulease.settings import Settings
from gpulease_operator.eviction.actions import DeletePod, Evict
from gpulease_operator.gangs.facts import GangFacts
from gpulease_operator.gangs.holding import stopping_pods
from tests.unit.builders import pod


@pytest.mark.parametrize(("first_try", "expected"), [(None, Evict), (941.0, Evict), (940.0, DeletePod)])
def test_a_budget_buys_only_so_much_time_when_the_gangs_lease_is_gone(first_try, expected):
    launcher = replace(pod("launcher"), interrupted_at=first_try)
    lease = Lease.stand_in(Holder(LEASE, "team", "gang", ""), gang=True)
    facts = GangFacts(lease, [launcher], Settings(eviction_grace=60.0), now=1000.0)
    assert [type(action) for action in stopping_pods(facts, [launcher], Reason.RELEASED)] == [expected]
