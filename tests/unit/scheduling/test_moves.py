"""Movable pods: who is moved where to, what is kept for the replacement, and which nodes are emptied."""

import asyncio

import pytest
from msgspec.structs import replace

from gpulease.model.card import Card
from gpulease.model.move import Move
from gpulease.model.volumes import Volume, VolumeClaim
from gpulease.planner.answers import Fits, FitsAfter
from gpulease.planner.defrag import plan_defrag
from gpulease.planner.plan import plan
from gpulease.rules.amending import growth_ask
from gpulease.rules.asks import wake_ask
from gpulease.rules.booking import book
from gpulease_operator.moves.decide import MoveFacts, Step, next_step
from tests.unit.builders import GI, HOST, ask, gang, grant, holder, ledger, pod_body, shares
from tests.unit.scheduling.test_plan import rule
from tests.unit.scheduling.test_serving import NOW, OFFERS, idle, parked

MANAGED = {"gpulease.io/managed": "true", "app": "web"}


def body_of(name, gib, node, kind="ReplicaSet", spec=None, version=1000):
    annotations = {"gpulease.io/memory": f"{gib}Gi", "gpulease.io/movable": "true"}
    body = pod_body(name, node=node, annotations=annotations, labels=MANAGED, version=version)
    body["metadata"]["ownerReferences"] = [{"kind": kind, "name": "app", "uid": "app", "controller": True}]
    body["spec"] |= spec or {}
    return body


def cluster(bench, nodes, **movable):
    """Each node has one card of 8Gi. A grant whose name begins with m is movable, with `movable` for its pod."""
    bench.now = NOW
    for name, grants in nodes.items():
        # A replacement never takes its own pod's card, so each node's has a name of its own.
        own = [replace(held, devices=tuple(replace(share, uuid=name) for share in held.devices)) for held in grants]
        bench.node(name, [8], *own, zone=name, cards=(Card(name, 0, "A100", 8 * GI),), **OFFERS)
        for held in (held for held in grants if held.id.startswith("m")):
            body = body_of(held.id, sum(share.memory_mib for share in held.entitled) // GI, name, **movable)
            body["spec"]["priority"] = held.priority
            bench.cluster.pods.observe(body)
            bench.cluster.loads.pods.observe(body)


def outcome(answer):
    if not isinstance(answer, FitsAfter):
        return type(answer).__name__
    stopped = {victim.id for victims in answer.victims.values() for victim in victims} - answer.moved
    return ", ".join(sorted([*(f"{move.ask.holder.name} to {move.seat.node}" for move in answer.moves), *stopped]))


SCATTERED = {"a": [grant("m", 2)], "b": [grant("x", 5)]}
CASES = {
    "one is moved": (SCATTERED, ask(8), "m to b"),
    "the fewest are": (
        {"a": [grant("m1", 1), grant("m2", 1)], "b": [grant("m3", 3)], "c": [grant("x", 4)]},
        ask(8),
        "m3 to c",
    ),
    "all need room together": ({"a": [grant("m1", 2), grant("m2", 2)], "b": [grant("x", 5)]}, ask(8), "Waits"),
    "not without room": ({"a": [grant("m", 4)], "b": [grant("x", 5)]}, ask(8), "Waits"),
    "not for a lower priority": (SCATTERED, ask(8, priority=-1), "Waits"),
    "a move goes before a preemption": (SCATTERED, ask(8, priority=1), "m to b"),
    "a preemption where no move does": (
        {"a": [grant("m", 4)], "b": [grant("x", 5, priority=2)]},
        ask(8, priority=1),
        "m",
    ),
    "an idle pod goes before a move": (SCATTERED | {"c": [idle("y", 8)]}, ask(8, park=True), "y"),
    "an idle pod and a move together": (
        {"a": [grant("m", 2), idle("y", 2)], "b": [grant("x", 5)]},
        ask(8, park=True),
        "m to b, y",
    ),
    "not twice in an hour": ({"a": [grant("m", 2, moved_at=NOW - 3599)], "b": [grant("x", 5)]}, ask(8), "Waits"),
    "but after that": ({"a": [grant("m", 2, moved_at=NOW - 3600)], "b": [grant("x", 5)]}, ask(8), "m to b"),
    "for a gang": ({"a": [grant("m1", 2)], "b": [grant("m2", 2)], "c": [grant("x", 4)]}, gang(2), "m1 to c, m2 to c"),
    "not into the gang's own room": ({"a": [grant("m", 2)], "b": []}, gang(2), "Waits"),
}


@pytest.mark.parametrize(("nodes", "request_", "expected"), CASES.values(), ids=CASES)
def test_who_is_moved(bench, nodes, request_, expected):
    cluster(bench, nodes)
    assert outcome(bench.plan(request_)) == expected


@pytest.mark.parametrize(
    "spec",
    [
        {"nodeSelector": {HOST: "a"}},
        {"containers": [{"resources": {"requests": {"cpu": "10"}}}]},
        {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "local"}}]},
        rule("podAntiAffinity", "cache", HOST),
        rule("podAffinity", "absent", HOST),
    ],
    ids=["selector", "CPU", "volume", "anti-affinity", "affinity"],
)
def test_nobody_is_moved_to_room_that_it_could_not_use(bench, spec):
    cluster(bench, SCATTERED, spec=spec)
    bench.load("cache", "b", cpus=60, labels={"app": "cache"})
    on_a = [{"matchExpressions": [{"key": HOST, "operator": "In", "values": ["a"]}]}]
    bench.cluster.loads.claims.put("team/local", VolumeClaim(1, "disk", ""))
    bench.cluster.loads.volumes.put("disk", Volume(1, on_a))
    assert outcome(bench.plan(ask(8))) == "Waits"


def test_a_jobs_pod_is_moved_only_once(bench):
    cluster(bench, {"a": [grant("m", 2, moved_at=1.0)], "b": [grant("x", 5)]}, kind="Job")
    assert outcome(bench.plan(ask(8))) == "Waits"


@pytest.mark.parametrize(("namespace", "expected"), [("other", "m to b"), ("team", "Waits")])
def test_a_replacement_is_charged_net_and_its_charge_is_no_room_for_the_waiter(bench, namespace, expected):
    cluster(bench, {"a": [grant("m", 2)], "b": [grant("x", 5, namespace="third")]})
    bench.quota("8Gi" if namespace == "team" else "2Gi", m=2 * GI)
    assert outcome(bench.plan(ask(8, namespace=namespace))) == expected


def test_a_growth_and_a_wake_have_pods_moved_and_an_overdue_wake_its_own(bench):
    grower, sleeper, overdue = grant("g", 2), parked("p", 8, waits=0), parked("m", 3, waits=120)
    nodes = {"a": [grower, grant("m1", 2)], "b": [grant("x", 5)], "c": [sleeper, grant("m2", 2)]}
    cluster(bench, nodes | {"d": [overdue, grant("y", 8)]})
    grower, sleeper, overdue = (bench.cluster.ledgers.get(node).grants[0] for node in "acd")
    assert outcome(bench.plan(growth_ask(ledger([8]), grower, (8 * GI,), NOW), ["a"])) == "m1 to b"
    assert outcome(bench.plan(wake_ask(ledger([8]), sleeper, NOW), ["c"])) == "m2 to b"
    waits = [outcome(bench.plan(wake_ask(ledger([8]), overdue, NOW - seconds), ["d"])) for seconds in (119, 120)]
    assert waits == ["Waits", "m to b"]


def test_the_room_is_kept_for_the_replacement_against_any_priority(bench):
    cluster(bench, SCATTERED)
    assert bench.place(ask(8)) == "WaitingForMemory"
    asyncio.run(bench.scheduler.cycle())
    (kept,) = (books := bench.cluster.ledgers.get("b")).moves
    assert bench.cluster.ledgers.get("a").nominations[0].moved == ("m",)
    urgent = ask(3, name="urgent", priority=9)
    assert not isinstance(plan(bench.cluster, urgent, ["b"], displace=False), Fits)

    bench.node("b", [8], *books.grants, cards=books.cards, moves=(replace(kept, begun_at=NOW),))
    first, second = (bench.cluster.pods.observe(body_of(name, 2, "")).ask for name in ("next", "scaled-up"))
    assert [bench.place(first), bench.place(second)] == ["b", "WaitingForMemory"]
    booked = book(bench.cluster.ledgers.get("b"), bench.cluster.as_replacement(first), "new", NOW).grant("new")
    assert (booked.succeeds, booked.moved_at) == ("m", NOW)


def test_defrag_empties_the_lightest_nodes_and_names_who_is_in_the_way(bench):
    cluster(
        bench,
        {
            "a": [grant("m1", 1)],
            "b": [grant("m2", 2)],
            "c": [grant("x", 3)],
            "d": [grant("m3", 4)],
            "e": [grant("m4", 7)],
            "empty": [],
        },
    )
    plans = {
        plan.node: [move.seat.node for move in plan.moves] or [*plan.in_the_way.values()]
        for plan in plan_defrag(bench.cluster)
    }
    assert plans == {"a": ["e"], "b": ["d"], "c": ["it has no controller"]}


MOVE = Move("id", holder("m"), "m", "a", "lineage", shares(2), 100.0)
BEGUN = replace(MOVE, begun_at=101.0)
STEPS = {
    "it waits for its waiter's nomination": (MOVE, 110, {"is_due": False}, Step.WAIT),
    "it begins": (MOVE, 110, {}, Step.BEGIN),
    "a cache may lag": (MOVE, 101, {"is_wanted": False}, Step.WAIT),
    "nobody needs it": (MOVE, 103, {"is_wanted": False}, Step.DROP),
    "once begun, it outlasts the need": (BEGUN, 150, {"is_wanted": False}, Step.WAIT),
    "its pod was never evicted": (BEGUN, 200, {}, Step.DROP),
    "its pod takes long to stop": (BEGUN, 999, {"is_leaving": True}, Step.WAIT),
    "its pod is gone": (BEGUN, 120, {"is_leaving": True, "is_gone": True}, Step.NOTE_GONE),
    "its replacement may yet come": (replace(BEGUN, gone_at=120.0), 149, {"is_gone": True}, Step.WAIT),
    "it never came": (replace(BEGUN, gone_at=120.0), 150, {"is_gone": True}, Step.DROP),
    "it is bound": (BEGUN, 102, {"is_replaced": True}, Step.DROP),
}


@pytest.mark.parametrize(("move", "now", "facts", "expected"), STEPS.values(), ids=STEPS)
def test_the_steps_of_a_move(move, now, facts, expected):
    usual = {"is_leaving": False, "is_gone": False, "is_replaced": False, "is_wanted": True, "is_due": True}
    assert next_step(MoveFacts(move, now, **usual | facts)) is expected
