"""What the operator decides for one reservation, and whether a pod goes before it."""

import math

import pytest
from msgspec.structs import replace

from gpulease.model import lease_status
from gpulease.model.account import headroom_of
from gpulease.model.card import Health
from gpulease.model.demands import Demands
from gpulease.model.ledger import Scope
from gpulease.model.reasons import Reason
from gpulease.planner.seating import Seat
from gpulease.settings import Settings
from gpulease_operator.leases.assessment import GrantFacts
from gpulease_operator.reservations.decide import ReservationFacts, decide_reservation
from gpulease_operator.waiting.head_start import goes_first
from gpulease_operator.waiting.turn import Turn
from tests.unit.builders import GI, ask, grant, lease, ledger, node, nomination, pod, quota, reservation
from tests.unit.operator.outline import outline, preemptor

NOW, NEVER = 1000.0, math.inf
NEW = lease("r", of_pod=False)
TOLD = replace(NEW, status=lease_status.pending_status(NEW, Reason.WAITING_FOR_MEMORY, "", 0))
PENDING = {
    "it fits": ({"turn": Turn(ask(4), [Seat(ask(4).members[0], "node")])}, None, ["GrantReservation"], NEVER),
    "a pod goes first": ({"turn": Turn(ask(4))}, None, [], NOW + 0.2),
    "there is no room": (
        {"turn": Turn(ask(4), refusal=Reason.WAITING_FOR_MEMORY)},
        "Pending WaitingForMemory",
        [],
        NEVER,
    ),
    "its class does not exist": ({"turn": None}, "Pending InvalidRequest", [], NEVER),
    "the cluster has no GPUs": ({"turn": Turn(ask(4), refusal=Reason.NO_GPUS)}, "Pending NoGPUs", [], NEVER),
    "it selects no GPU node": (
        {"turn": Turn(ask(4), refusal=Reason.NO_GPUS), "excludes_gpu_nodes": True},
        "Pending Unschedulable",
        [],
        NEVER,
    ),
    "the queue is full": (
        {"turn": Turn(ask(4), refusal=Reason.TOO_MANY_WAITERS)},
        "Pending TooManyWaiters",
        [],
        NOW + 60,
    ),
    "only our queue may be full": (
        {"turn": Turn(ask(4), refusal=Reason.TOO_MANY_WAITERS), "lease": TOLD},
        None,
        [],
        NOW + 60,
    ),
}


@pytest.mark.parametrize(("changes", "status", "actions", "requeue_at"), PENDING.values(), ids=PENDING)
def test_a_pending_reservation(changes, status, actions, requeue_at):
    decision = decide_reservation(replace(ReservationFacts(NEW, Settings(), NOW), **changes))
    assert (*outline(decision), decision.requeue_at) == (status, actions, requeue_at)


OWN, INNER = reservation("r", 4), grant("inner", 2, reservation="r")
ACTIVE = replace(NEW, status=lease_status.granted_status(NEW, OWN, "node", 0))
DRAIN, RIVAL = {"drain": Scope(node=True)}, nomination("rival", 8, priority=10, victims=("r",))
LOST = {"node": replace(node(), down_since=0.0), "abandoned": True}


def revoking(reason):
    return replace(NEW, status=lease_status.revoking_status(ACTIVE, ACTIVE.status, reason, "Recorded.", NOW - 1))


def granted(*grants, cards=(8,), books=None, **changes):
    own = next((each for each in grants if each.id == "r"), None)
    return replace(GrantFacts("node", node(), ledger(list(cards), *grants, **books or {}), own), **changes)


def closed(reason, **fields):
    return replace(OWN, closing=reason, **fields)


FAILED_CARD = {"cards": (replace(ledger([8]).cards[0], health=Health.FAILED),)}
GRANTED = {
    "all is well": (ACTIVE, granted(OWN, INNER), "Active Granted", []),
    "it has expired": (ACTIVE, granted(replace(OWN, expires_at=NOW)), "Revoking Expired", ["Close"]),
    "it is preempted": (ACTIVE, granted(OWN, INNER, preemptor=preemptor(RIVAL)), "Revoking Preempted", ["Close"]),
    "its card has failed": (ACTIVE, granted(OWN, books=FAILED_CARD), "Revoking GPUFailed", ["Close"]),
    "its pods are stopping": (
        revoking(Reason.DRAINED),
        granted(closed("Drained"), INNER, books=DRAIN),
        "Revoking Drained",
        [],
    ),
    "its last pod has stopped": (
        revoking(Reason.DRAINED),
        granted(closed("Drained"), books=DRAIN),
        "Revoking Drained",
        ["Close"],
    ),
    "it has been removed": (revoking(Reason.EXPIRED), granted(), "Ended Expired", ["MarkLease"]),
    "it has been drained": (revoking(Reason.DRAINED), granted(), "Pending Drained", []),
    "it queues again after a failed card": (revoking(Reason.GPU_FAILED), granted(), "Pending GPUFailed", []),
    "its drain was cancelled": (
        revoking(Reason.DRAINED),
        granted(closed("Drained"), INNER),
        "Active Granted",
        ["Reopen"],
    ),
    "a nomination still names it": (
        revoking(Reason.PREEMPTED),
        granted(closed("Preempted"), INNER, books={"nominations": (RIVAL,)}),
        None,
        [],
    ),
    "its node is lost": (ACTIVE, granted(OWN, INNER, **LOST), "Revoking NodeLost", ["Close"]),
    "its pods on the lost node were told to stop": (
        revoking(Reason.NODE_LOST),
        granted(closed("NodeLost"), INNER, **LOST),
        "Revoking NodeLost",
        ["Strand"],
    ),
    "it leaves its stranded grant behind": (
        revoking(Reason.NODE_LOST),
        granted(closed("NodeLost", stranded=True), INNER, **LOST),
        "Pending NodeLost",
        [],
    ),
    "its ledger is being rebuilt": (ACTIVE, granted(cards=()), None, []),
    "its ledger has lost it": (ACTIVE, granted(), "Pending GrantLost", []),
    "its node and its ledger are gone": (ACTIVE, granted(node=None, ledger=None), "Revoking NodeLost", []),
}


@pytest.mark.parametrize("name", GRANTED)
def test_a_granted_reservation(name):
    stored, facts, status, actions = GRANTED[name]
    decision = decide_reservation(ReservationFacts(stored, Settings(), NOW, facts))
    assert (outline(decision), decision.needs_live_read) == ((status, actions), name != "all is well")


def test_it_names_the_pods_that_cannot_be_evicted():
    facts = ReservationFacts(ACTIVE, Settings(), NOW, granted(OWN, INNER, books=DRAIN), {"inner": "A budget."})
    assert decide_reservation(facts).status.condition("EvictionBlocked").message == "Pod inner: A budget."


WAITER = replace(pod("waiter", node=""), created_at=1.0)
HEAD_STARTS = {
    "an older pod that fits": ({}, [], True),
    "a younger pod": ({"created_at": 9.0}, [], False),
    "a younger pod of a higher priority": ({"created_at": 9.0, "priority": 1}, [], True),
    "a pod that is too large": ({"request": ask(9).request}, [], False),
    "a pod that waits for a reservation": ({"request": ask(1, lease="r").request}, [], False),
    "a pod that selects other nodes": ({"demands": Demands(selector={"pool": "other"})}, [], False),
    "a pod whose quota is full": ({}, [quota(8, {"x": 8 * GI})], False),
    "whatever kube-scheduler's message says": ({"scheduler_message": "0/3 Knoten sind frei"}, [], True),
}


@pytest.mark.parametrize(("changes", "quotas", "expected"), HEAD_STARTS.values(), ids=HEAD_STARTS)
def test_whether_a_pod_goes_first(changes, quotas, expected):
    reserving = replace(ask(4), created_at=5.0)
    waiter = replace(WAITER, **changes)
    assert goes_first(waiter.ask, headroom_of(quotas), reserving, node(), ledger([8])) == expected
