"""Why a lease must end, and why it waits, on an injected clock."""

import math

import pytest
from msgspec.structs import replace

from gpulease.model.card import Health
from gpulease.model.grant import Library
from gpulease.model.labels import lease_name, safe_label
from gpulease.model.ledger import Scope
from gpulease.model.node import Node
from gpulease.model.reasons import Reason, failure_text
from gpulease.model.scheduler_message import explain_scheduler_message
from gpulease.settings import Settings
from gpulease_operator.eviction.causes import CauseFacts, judge
from tests.unit.builders import grant, ledger, nomination, reservation
from tests.unit.operator.outline import preemptor

NEVER = math.inf
NOW = 1000.0
SETTINGS = Settings(eviction_grace=300, node_lost_after=120, overuse_grace=60)
NODE = Node.from_json({"metadata": {"name": "node", "resourceVersion": "1"}})
OWN = grant("own", 4)
BOOKS = ledger([8, 8], OWN)
CALM = CauseFacts(OWN.holder, "node", replace(NODE, down_since=None), BOOKS, OWN, None, None, NOW, SETTINGS)
EVICTING = replace(SETTINGS, overuse_policy="evict")
INNER = replace(OWN, reservation="r")


def with_health(health, index=0):
    return replace(BOOKS, cards=(replace(BOOKS.cards[index], health=health),))


def inside(closing):
    return {"grant": INNER, "ledger": ledger([8], reservation("r", 8, closing=closing), INNER)}


# The changed facts; then the reason, when a budget stops counting, and when to look again.
CASES = {
    "all is well": ({}, None, None, NEVER),
    "just before expiry": ({"deadline": NOW + 0.001}, None, None, NOW + 0.001),
    "at expiry": ({"deadline": NOW}, Reason.EXPIRED, NOW + 300, NEVER),
    "briefly down": ({"node": replace(NODE, down_since=NOW - 100)}, None, None, NOW + 20),
    "long down": ({"node": replace(NODE, down_since=NOW - 130)}, Reason.NODE_LOST, NOW + 290, NEVER),
    "node deleted": ({"node": None}, Reason.NODE_LOST, NOW + 300, NEVER),
    "its card failed": ({"ledger": with_health(Health.FAILED)}, Reason.GPU_FAILED, NOW + 300, NEVER),
    "another card failed": ({"ledger": with_health(Health.FAILED, 1)}, None, None, NEVER),
    "its card is unknown": ({"ledger": with_health(Health.UNKNOWN)}, None, None, NEVER),
    "no ledger": ({"ledger": None, "grant": None}, None, None, NEVER),
    "drained": ({"ledger": replace(BOOKS, drain=Scope(gpus=("a",)))}, Reason.DRAINED, NEVER, NEVER),
    "another card drained": ({"ledger": replace(BOOKS, drain=Scope(gpus=("b",)))}, None, None, NEVER),
    "the earliest force wins": (
        {"deadline": NOW, "ledger": replace(BOOKS, drain=Scope(node=True, deadline=NOW + 5))},
        Reason.DRAINED,
        NOW + 5,
        NEVER,
    ),
    "getting round the cap": (
        {"grant": replace(OWN, bypass="It does.", bypassed_since=NOW - 60), "settings": EVICTING},
        Reason.OVER_BUDGET,
        NOW + 300,
        NEVER,
    ),
    "getting round a library that only watches": (
        {"grant": replace(OWN, bypass="It does.", bypassed_since=0.0, library=Library.WATCHES), "settings": EVICTING},
        None,
        None,
        NEVER,
    ),
    "overuse only warns": ({"grant": replace(OWN, over_since=0.0)}, None, None, NEVER),
    "overuse in its grace": ({"grant": replace(OWN, over_since=NOW - 1), "settings": EVICTING}, None, None, NOW + 59),
    "overuse": (
        {"grant": replace(OWN, over_since=NOW - 60), "settings": EVICTING},
        Reason.OVER_BUDGET,
        NOW + 300,
        NEVER,
    ),
    "preempted": ({"preemptor": preemptor(nomination("n", 8, priority=1))}, Reason.PREEMPTED, NEVER, NEVER),
    "yielded": (
        {"preemptor": preemptor(nomination("n", 8)), "grant": replace(OWN, idle_since=1.0)},
        Reason.YIELDED,
        NEVER,
        NEVER,
    ),
    "idle, but above its rival": (
        {"preemptor": preemptor(nomination("n", 8)), "grant": replace(OWN, idle_since=1.0, priority=1)},
        None,
        None,
        NEVER,
    ),
    "no longer idle": ({"preemptor": preemptor(nomination("n", 8))}, None, None, NEVER),
    "its reservation expired": (inside("Expired"), Reason.EXPIRED, NOW + 300, NEVER),
    "its reservation's drain was cancelled": (inside("Drained"), None, None, NEVER),
    "its reservation's preemptor went away": (inside("Preempted"), None, None, NEVER),
}


@pytest.mark.parametrize(("changes", "reason", "force_at", "requeue_at"), CASES.values(), ids=CASES)
def test_causes(changes, reason, force_at, requeue_at):
    cause, found_requeue_at = judge(replace(CALM, **changes), NOW)
    assert (cause and cause.reason, cause and cause.force_at, found_requeue_at) == (reason, force_at, requeue_at)


def message(*parts):
    texts = (failure_text(part) if isinstance(part, Reason) else part for part in parts)
    return f"0/9 nodes are available: {', '.join(f'1 {text}' for text in texts)}. preemption: 0/9 nodes are available."


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", Reason.SCHEDULING),
        (message(Reason.NEVER_FITS, Reason.WAITING_FOR_MEMORY), Reason.WAITING_FOR_MEMORY),
        (message(Reason.NEVER_FITS, "Insufficient gpulease.io/slot"), Reason.NEVER_FITS),
        (message(Reason.NEVER_FITS, "Insufficient cpu"), Reason.UNSCHEDULABLE),
        (message("node(s) had untolerated taint"), Reason.UNSCHEDULABLE),
    ],
)
def test_a_waiting_pods_reason(text, reason):
    found, sentence = explain_scheduler_message(text)
    assert (found, "preemption" in sentence) == (reason, False)


@pytest.mark.parametrize("name", ["a" * 64, "a" * 45 + "." + "b" * 200, "a" * 245 + ".bcdefgh", "é" * 70])
def test_long_names_get_valid_and_distinct_labels(name):
    labels = {safe_label(name), safe_label(name + "x")}
    assert len(labels) == 2
    assert all(len(label) <= 63 and safe_label(label) == label for label in labels)
    assert len(lease_name(name, "uid")) <= 253
    assert ".-" not in lease_name(name, "uid")
