"""What the operator decides for one pod. Applying it is in tests/integration."""

import math

import pytest
from msgspec.structs import replace

from gpulease.model import lease_status
from gpulease.model.ledger import Scope
from gpulease.model.reasons import Reason, failure_text
from gpulease.model.times import format_time
from gpulease.rules.replacement import demand_at, yields_before
from gpulease.settings import Settings
from gpulease_operator.leases.assessment import GrantFacts
from gpulease_operator.pods.decide import PodFacts, decide_pod
from gpulease_operator.waiting.choice import Choice, DropNomination
from tests.unit.builders import grant, lease, ledger, node, nomination, pod
from tests.unit.operator.outline import outline, preemptor

NOW, NEVER = 1000.0, math.inf
SETTINGS = Settings(eviction_grace=300, lease_retention=3600, expiry_warning=60)
POD, OWN = pod("p"), grant("p", 4)
UNBOUND = replace(POD, node="", scheduler_message=failure_text(Reason.WAITING_FOR_MEMORY))
SLOW_TO_STOP = replace(POD, stop_by=1e9, grace=10**9)
RIVAL = nomination("rival", 8, priority=10, victims=("p",))


def granted(own=OWN, preemptor=None, **books):
    return GrantFacts("node", node(), ledger([8], *filter(None, [own]), **books), own, preemptor)


def active(own=OWN, **spec):
    return lease(status=lease_status.granted_status(lease(**spec), own, "node", 0), **spec)


def revoking(reason, at=NOW - 1):
    return lease(status=lease_status.revoking_status(active(), active().status, reason, "Recorded.", at))


def ended(at):
    return lease(status=lease_status.ended_status(active(), Reason.POD_DELETED, "", at))


RUNNING = PodFacts(POD, active(), SETTINGS, NOW, granted())
WAITING = {"pod": UNBOUND, "lease": lease(), "granted": None}
EXPIRED = {"granted": granted(replace(OWN, expires_at=NOW - 10))}
DRAINED = {"granted": granted(drain=Scope(node=True))}
PREEMPTED = {"granted": granted(preemptor=preemptor(RIVAL))}
LOST = {"granted": replace(granted(), node=node(ready=False))}
STOPPING = replace(POD, stop_by=NOW)
REPLACEMENT = replace(UNBOUND, refused=True, created_at=NOW - 10, request=replace(POD.request, yield_when_idle=60))
BLOCKED = {"obstacle": "The budget allows none."}

# The facts that differ from a pod that runs undisturbed; then the status, the actions and the next deadline.
CASES = {
    "it runs": ({}, "Active Granted", [], NEVER),
    "it has just been bound": ({"lease": lease()}, "Active Granted", [], NEVER),
    "it waits": (WAITING, "Pending WaitingForMemory", [], NEVER),
    "its request is invalid": (WAITING | {"pod": replace(UNBOUND, request=None)}, "Pending InvalidRequest", [], NEVER),
    "it waits for its victims": (
        WAITING | {"choice": Choice(RIVAL, "node", True, NOW + 5, drops=(DropNomination("other", RIVAL, ""),))},
        "Pending WaitingForPreemption",
        ["DropNomination"],
        NOW + 5,
    ),
    "our cache has not seen its bind": ({"pod": UNBOUND, "granted": None}, None, [], NOW + 2),
    "its ledger is being rebuilt": ({"granted": granted(None)}, "Active Granted", [], NEVER),
    "it is due a warning": (
        {"lease": active(ttl="1h"), "granted": granted(replace(OWN, expires_at=NOW + 100))},
        "Active Granted",
        [],
        NOW + 40,
    ),
    "it was renewed": (
        {
            "lease": active(replace(OWN, expires_at=NOW + 10), ttl="1h", renewTime=format_time(NOW)),
            "granted": granted(replace(OWN, expires_at=NOW + 10)),
        },
        "Active Granted",
        ["AnnotatePod", "Extend"],
        NOW + 3540,
    ),
    "it has expired": (EXPIRED, "Revoking Expired", ["Evict"], NOW + 2),
    "another replica revoked it and died": (
        EXPIRED | {"lease": revoking(Reason.EXPIRED)},
        "Revoking Expired",
        ["RepeatEvents", "Evict"],
        NOW + 2,
    ),
    "a budget keeps it": (EXPIRED | BLOCKED, "Revoking Expired", ["AnnotatePod"], NOW + 2),
    "the budget's time is nearly up": (
        EXPIRED | BLOCKED | {"now": NOW + 289},
        "Revoking Expired",
        ["AnnotatePod"],
        NOW + 290,
    ),
    "the budget's time is up": (EXPIRED | BLOCKED | {"now": NOW + 290}, "Revoking Expired", ["DeletePod"], NOW + 292),
    "a drain without a deadline never forces": (DRAINED | BLOCKED | {"now": 1e9}, "Revoking Drained", [], 1e9 + 2),
    "it is preempted": (PREEMPTED, "Revoking Preempted", ["Evict"], NOW + 2),
    "a budget ends its preemption": (PREEMPTED | BLOCKED, "Revoking Preempted", ["DropNomination"], NOW + 2),
    "its drain was cancelled": ({"lease": revoking(Reason.DRAINED)}, "Active Granted", [], NEVER),
    "its owner deletes it": ({"pod": replace(POD, stop_by=NOW)}, "Revoking PodDeleted", [], NEVER),
    "it stops after an eviction": (
        {"pod": replace(POD, stop_by=NOW), "lease": revoking(Reason.PREEMPTED)},
        "Revoking Preempted",
        [],
        NEVER,
    ),
    "it is gone and its processes may not be": ({"pod": None}, "Revoking PodDeleted", [], NEVER),
    "its node has released it": ({"pod": None, "granted": granted(None)}, "Ended PodDeleted", [], NOW + 3600),
    "it has succeeded": (
        {"pod": replace(POD, phase="Succeeded"), "granted": granted(None)},
        "Ended PodSucceeded",
        [],
        NOW + 3600,
    ),
    "it went before it had a lease": (
        WAITING | {"pod": replace(UNBOUND, stop_by=NOW), "gone": True},
        "Ended PodDeleted",
        [],
        NOW + 3600,
    ),
    "it ended a while ago": ({"pod": None, "lease": ended(NOW - 100)}, "Ended PodDeleted", [], NOW + 3500),
    "it is stopping, and is given its time": ({"pod": SLOW_TO_STOP}, "Revoking PodDeleted", [], NEVER),
    "it is stopping, and its time is cut": (
        EXPIRED | {"pod": SLOW_TO_STOP},
        "Revoking PodDeleted",
        ["DeletePod"],
        NEVER,
    ),
    "its cause has passed while it had no lease": (
        {"pod": replace(POD, revoked_at=NOW - 9)},
        "Active Granted",
        ["AnnotatePod"],
        NEVER,
    ),
    "its lease has lost its labels": ({"lease": replace(active(), labels={})}, "Active Granted", ["MarkLease"], NEVER),
    "it replaces a pod that yielded": (
        WAITING | {"pod": REPLACEMENT, "yields": 2},
        "Pending WaitingForMemory",
        ["AnnotatePod"],
        NOW + 110,
    ),
    "its wait as a replacement is over": (
        WAITING
        | {
            "pod": replace(REPLACEMENT, after_yield=True, yields=1),
            "yields": 1,
            "now": NOW + 50,
            "lease": replace(lease(), yields=1),
        },
        "Pending WaitingForMemory",
        ["AnnotatePod"],
        NEVER,
    ),
    "it was to be evicted, and the cause has passed": (
        {"pod": replace(POD, interrupted_at=1.0)},
        "Active Granted",
        ["ClearInterruption"],
        NEVER,
    ),
    "it is a Job's, and stops on a lost node": (
        {"pod": replace(STOPPING, workload="Job/train"), "lease": replace(active(), workload="Job/train")} | LOST,
        "Revoking NodeLost",
        ["FailPod"],
        NEVER,
    ),
    "it is no Job's, and stops on a lost node": ({"pod": STOPPING} | LOST, "Revoking NodeLost", [], NEVER),
    "it tolerates its node's outage": (
        {"granted": replace(LOST["granted"], tolerated_outage=3600)},
        "Active Granted",
        [],
        3600,
    ),
    "it ended long ago": ({"pod": None, "lease": ended(NOW - 3600)}, "Ended PodDeleted", ["DeleteLease"], NEVER),
}


@pytest.mark.parametrize(("changes", "status", "actions", "requeue_at"), CASES.values(), ids=CASES)
def test_a_pod(changes, status, actions, requeue_at):
    decision = decide_pod(replace(RUNNING, **changes))
    assert (*outline(decision), decision.requeue_at) == (status, actions, requeue_at)


@pytest.mark.parametrize("name", CASES)
def test_only_an_eviction_or_a_reprieve_needs_a_live_read(name):
    facts = replace(RUNNING, **CASES[name][0])
    runs_on = facts.pod is not None and not facts.pod.leaving
    expected = runs_on and "Revoking" in (facts.lease.phase, (CASES[name][1] or "").partition(" ")[0])
    expected |= bool({"DeletePod", "FailPod", "ClearInterruption"} & set(CASES[name][2])) or (
        runs_on and facts.pod.revoked_at is not None
    )
    assert decide_pod(facts).needs_live_read == expected


@pytest.mark.parametrize("name", CASES)
def test_deciding_again_on_the_result_changes_no_status(name):
    facts = replace(RUNNING, **CASES[name][0])
    if status := decide_pod(facts).status:
        assert decide_pod(replace(facts, lease=replace(facts.lease, status=status))).status == status


def test_a_blocked_eviction_says_what_blocks_it_and_until_when():
    status = decide_pod(replace(RUNNING, **EXPIRED | BLOCKED)).status
    message = status.condition(lease_status.EVICTION_BLOCKED).message
    assert message == f"The budget allows none. The pod will be deleted at {format_time(NOW + 290)}."


YIELDED = revoking(Reason.YIELDED, at=500)
LONG_YIELDED = lease(status=lease_status.ended_status(YIELDED, Reason.YIELDED, "", 530))
DELETED_REPLACEMENT = replace(lease("gone"), created_at=501)


@pytest.mark.parametrize(
    ("created_at", "siblings", "follows"),
    [
        (500, [YIELDED], True),
        (490, [YIELDED], False),
        (600, [LONG_YIELDED], True),
        (700, [LONG_YIELDED], False),
        (500, [revoking(Reason.EXPIRED, at=500)], False),
        (510, [YIELDED, DELETED_REPLACEMENT], False),
        (510, [YIELDED, YIELDED, DELETED_REPLACEMENT], True),
    ],
)
def test_which_pod_replaces_one_that_yielded(created_at, siblings, follows):
    replacement = replace(pod("new", node=""), created_at=created_at)
    assert yields_before(replacement, siblings, lambda holder: holder.name == "gone") == follows


@pytest.mark.parametrize(
    ("yields", "held", "wait"),
    [(0, 70, 60), (1, 70, 120), (3, 500, 480), (30, 500, 86400), (3, 3601, 60), (30, 4 * 86400 - 10, 86400)],
)
def test_a_replacement_waits_twice_as_long_each_time_until_its_workload_has_settled(yields, held, wait):
    earlier = lease(status=revoking(Reason.YIELDED, NOW - 10).status, yieldWhenIdle="1m")
    earlier = replace(earlier, yields=yields, status=replace(earlier.status, granted_at=NOW - 11 - held))
    assert demand_at(REPLACEMENT, yields_before(REPLACEMENT, [earlier], bool)) == REPLACEMENT.created_at + wait
