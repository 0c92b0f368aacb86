"""What is cleared out of ledgers and quotas."""

import math

import pytest
from msgspec.structs import replace

from gpulease.model import lease_status
from gpulease.model.ask import Purpose
from gpulease_operator.accounts.corrections import AccountFacts, decide_corrections, needs_live_list
from gpulease_operator.leases.leftovers import BookedGrant, LeftoverFacts, decide_leftovers
from gpulease_operator.nodes.retention import LedgerFacts, decide_retention
from tests.unit.builders import ask, grant, lease, nomination, pod, quota, reservation
from tests.unit.operator.outline import outline

NOW, NEVER = 1000.0, math.inf
BOUND, UNBOUND, PENDING = pod("p"), pod("p", node=""), lease("r", of_pod=False)
ACTIVE = replace(PENDING, status=lease_status.granted_status(PENDING, reservation("r", 4), "node", 0))


def of_pod(age=0, grant_id="p", abandoned=False, **fields):
    made = replace(grant("p", 4, granted_at=NOW - age, **fields), id=grant_id)
    return BookedGrant("node", made, abandoned=abandoned)


def of_lease(age=0, occupied=False, abandoned=False, **fields):
    return BookedGrant("node", reservation("r", 4, granted_at=NOW - age, **fields), occupied, abandoned)


LEFTOVERS = {
    "a committed grant stays": (BOUND, of_pod(age=999), [], NEVER),
    "an attempt gets its time": (UNBOUND, of_pod(age=10), [], NOW + 20),
    "an old attempt is settled": (UNBOUND, of_pod(age=30), ["Settle"], NEVER),
    "the loser of a race is settled at once": (BOUND, of_pod(grant_id="loser"), ["Settle"], NEVER),
    "a pod that is gone is left to its node": (None, of_pod(age=999, abandoned=True), [], NEVER),
    "so is one that has finished": (replace(BOUND, phase="Failed"), of_pod(999, "loser", True), [], NEVER),
    "a stopping pod on a lost node is stranded": (BOUND, of_pod(abandoned=True), ["Strand"], NEVER),
    "but only once": (BOUND, of_pod(abandoned=True, stranded=True), [], NEVER),
    "a committed reservation stays": (ACTIVE, of_lease(999, True, True, closing="Expired"), [], NEVER),
    "a reservation's attempt gets its time": (PENDING, of_lease(age=10), [], NOW + 20),
    "a deleted reservation is settled at once": (None, of_lease(occupied=True), ["Settle"], NEVER),
    "a closed one waits for its pods": (None, of_lease(occupied=True, closing="Released"), [], NEVER),
    "a closed one goes when it is empty": (PENDING, of_lease(closing="NodeLost"), ["Settle"], NEVER),
    "a closed one on a lost node is stranded": (None, of_lease(0, True, True, closing="Released"), ["Strand"], NEVER),
}


@pytest.mark.parametrize(("holder", "booked", "actions", "requeue_at"), LEFTOVERS.values(), ids=LEFTOVERS)
def test_leftover_grants(holder, booked, actions, requeue_at):
    decision = decide_leftovers(LeftoverFacts(holder, None, [booked], {}, 30, NOW))
    assert (*outline(decision), decision.requeue_at) == (None, actions, requeue_at)


@pytest.mark.parametrize(
    ("waiting", "actions"),
    [(ask(4), []), (None, ["DropNomination"]), (replace(ask(4), purpose=Purpose.WAKE), ["DropNomination"])],
)
def test_only_a_waiter_keeps_its_nominations(waiting, actions):
    facts = LeftoverFacts(UNBOUND, waiting, [], {"node": nomination("p", 4)}, 30, NOW)
    assert outline(decide_leftovers(facts)) == (None, actions)


CHARGED, EMPTY, NEW = quota(8, {"x": 4}), quota(8), quota(8, swept=False)
X = {"grants": {"x": 4}}
# The quota and the other facts; then its charges, whether it is swept, and when to sweep again.
SWEEPS = {
    "the books match": (CHARGED, X, {"x": 4}, True, NEVER),
    "its pod has ended": (CHARGED, X | {"ended": {"x"}}, {}, True, NEVER),
    "its grant was seen to go": (CHARGED, {"removed": {"x"}}, {}, True, NEVER),
    "its grant went and was adopted again": (CHARGED, X | {"removed": {"x"}}, {"x": 4}, True, NEVER),
    "the ledgers' watch may lag": (CHARGED, {}, {"x": 4}, True, NOW + 2),
    "a live list has no such grant": (CHARGED, {"claimed": set()}, {}, True, NEVER),
    "its grant is about to be adopted": (CHARGED, {"claimed": {"x"}}, {"x": 4}, True, NOW + 30),
    "an attempt charges for itself": (EMPTY, X, {}, True, NEVER),
    "a committed grant lacks its charge": (EMPTY, X | {"committed": {"x"}}, {"x": 4}, True, NEVER),
    "a new quota counts what is there": (NEW, X | {"claimed": set()}, {"x": 4}, True, NEVER),
    "but not what has ended": (NEW, X | {"claimed": set(), "ended": {"x"}}, {}, True, NEVER),
    "and not while a ledger is unreadable": (NEW, X | {"incomplete": True}, {}, False, NEVER),
}


@pytest.mark.parametrize(("stored", "facts", "charges", "swept", "requeue_at"), SWEEPS.values(), ids=SWEEPS)
def test_the_quota_sweep(stored, facts, charges, swept, requeue_at):
    corrections = decide_corrections(replace(AccountFacts(stored, {}, NOW, 30), **facts))
    result = corrections.applied(stored, stored)
    assert (result.charges, result.swept, corrections.requeue_at) == (charges, swept, requeue_at)


def test_a_quota_that_has_changed_since_gets_the_refunds_and_no_charge():
    corrections = decide_corrections(AccountFacts(CHARGED, {"x": 4, "y": 2}, NOW, 30, ended={"x"}, committed={"y"}))
    assert corrections.applied(CHARGED, CHARGED).charges == {"y": 2}
    assert corrections.applied(replace(CHARGED, version=9), CHARGED).charges == {}


@pytest.mark.parametrize(
    ("stored", "orphans", "expected"),
    [(EMPTY, {}, False), (NEW, {}, True), (CHARGED, {}, False), (CHARGED, {"x": NOW}, True)],
)
def test_when_the_ledgers_are_listed_live(stored, orphans, expected):
    assert needs_live_list(AccountFacts(stored, {}, NOW, 30, orphans=orphans)) == expected


@pytest.mark.parametrize(
    ("has_ledger", "has_node", "gone_since", "expected"),
    [
        (True, True, 1.0, (False, None, NEVER)),
        (False, False, 1.0, (False, None, NEVER)),
        (True, False, None, (False, NOW, NOW + 60)),
        (True, False, NOW - 59, (False, NOW - 59, NOW + 1)),
        (True, False, NOW - 60, (True, NOW - 60, NEVER)),
    ],
)
def test_the_ledger_of_a_deleted_node_goes_after_its_retention(has_ledger, has_node, gone_since, expected):
    assert decide_retention(LedgerFacts(has_ledger, has_node, gone_since, 60, NOW)) == expected
