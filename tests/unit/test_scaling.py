"""How many new nodes the waiters need, and what the autoscaler is shown of that."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from gpulease.model.account import UNLIMITED, Headroom
from gpulease.model.cards import CARD, CardBudget, Entry
from gpulease.model.demands import Demands
from gpulease.model.gang import Member
from gpulease.model.links import Link
from gpulease.model.names import KARPENTER, KEPT_ANNOTATION
from gpulease.model.request import Request
from gpulease.model.shape import Shape
from gpulease.planner.scaling import ScalingPlan, turn_of_doubtful
from gpulease.planner.seating import Site
from gpulease.rules.room import room_of
from gpulease.settings import Settings
from gpulease_operator.autoscaling.placeholders import keep_annotations, placeholders
from tests.unit.builders import GI, ZONE, ask, grant, holder, ledger, node

KEEP = "karpenter.sh/do-not-disrupt"
NO_SCALE_DOWN = "cluster-autoscaler.kubernetes.io/scale-down-disabled"
BOTH_KEPT = {NO_SCALE_DOWN: "true", KEEP: "true", KEPT_ANNOTATION: f"{NO_SCALE_DOWN},{KEEP}"}
TAINT = {"key": "big", "effect": "NoSchedule"}
SMALL = {"name": "small", "labels": {"pool": "s"}, "gpus": 1, "model": "A100", "memory": "80Gi"}
BIG = SMALL | {"name": "big", "labels": {"pool": "b"}, "gpus": 4, "model": "H100", "link": "nvlink"}


def pods(count, gib=None, *, cpu=0, selector=None, terms=(), tolerations=(), **request):
    wanted = Request(memory_mib=gib and gib * GI, **request)
    demands = Demands((("cpu", cpu * 1000),), selector or {}, terms, tolerations)
    return [[Member(holder(f"p{random.random()}"), wanted, demands)] for _ in range(count)]


def gang(*waiters):
    return [[member for each in waiters for (member,) in each]]


def site(*free_gib):
    taken = (grant(uuid, 80 - gib, uuid) for uuid, gib in zip("abcd", free_gib, strict=False))
    return Site(node(), room_of(ledger([80] * len(free_gib), *taken)), {"cpu": 64_000}, frozenset())


def planned(waiters, sites=(), shapes=(SMALL, BIG), left=UNLIMITED):
    plan = ScalingPlan(sites, [Shape.from_json(each) for each in shapes], {"cpu"})
    doubtful = [members for members in waiters if not plan.add(members, left)]
    plan.allow_doubtful_wishes()
    for members in doubtful:
        plan.add(members, left)
    return list(plan.new_nodes.values())


def term(key, *values):
    return {"matchExpressions": [{"key": key, "operator": "In", "values": list(values)}]}


def limit(cards):
    return Headroom(limit=CardBudget((Entry(limit=9 * CARD),), (cards * CARD,)))


CASES = {
    "twenty pods make two cards": (pods(20, 8), {}, {"small": 2}),
    "room that there is comes first": (pods(20, 8), {"sites": [site(80)]}, {"small": 1}),
    "free memory adds up, on no card": (pods(1, 40), {"sites": [site(30, 30)]}, {"small": 1}),
    "all fit": (pods(2, 30), {"sites": [site(30, 30)]}, {}),
    "no shape is large enough": (pods(1, 81) + pods(1, gpus=5), {}, {}),
    "no shape has the model or the card": (pods(1, 8, models=("T4",)) + pods(1, 8, uuids=("GPU-1",)), {}, {}),
    "a new node is expected to offer parking": (pods(1, 8, needs=("cap", "park")), {"sites": [site(80)]}, {"small": 1}),
    "small ones fill a large one's node": (pods(1, gpus=2) + pods(20, 8), {}, {"big": 1}),
    "a link": (pods(1, gpus=2, link=Link.NVLINK), {"shapes": [SMALL | {"gpus": 2}, BIG]}, {"big": 1}),
    "CPU runs out first": (pods(4, 8, cpu=4), {"shapes": [SMALL | {"allocatable": {"cpu": 8}}]}, {"small": 2}),
    "a full pool": (pods(3, 80), {"shapes": [SMALL | {"maxNodes": 1}, BIG]}, {"small": 1, "big": 1}),
    "a selector": (pods(1, 8, selector={"pool": "b"}), {}, {"big": 1}),
    "a selector that no shape meets": (pods(1, 8, selector={"pool": "c"}), {}, {}),
    "a pin to a node": (pods(1, 8, selector={"kubernetes.io/hostname": "node"}), {}, {}),
    "an affinity": (pods(1, 8, terms=[term("pool", "c"), term("pool", "b")]), {}, {"big": 1}),
    "zones do not mix": (pods(2, 8, selector={ZONE: "a"}) + pods(2, 8, terms=[term(ZONE, "b")]), {}, {"small": 2}),
    "a taint": (pods(1, gpus=2), {"shapes": [BIG | {"taints": [TAINT]}]}, {}),
    "a full quota": (pods(20, 8), {"left": Headroom(4 * GI)}, {}),
    "a quota admits some": (pods(40, 8), {"left": Headroom(80 * GI)}, {"small": 1}),
    "so many leases": (pods(9, 80), {"left": Headroom(leases=2)}, {"small": 2}),
    "a team's limit": (pods(9, 80), {"left": limit(3)}, {"small": 3}),
    "a gang": (gang(pods(4, gpus=2)), {}, {"big": 2}),
    "a gang uses room that there is": (gang(pods(3, gpus=2)), {"sites": [site(80, 80)]}, {"big": 1}),
    "a gang, beside two cards": (gang(pods(5, gpus=1)), {"sites": [site(80)], "shapes": [BIG]}, {"big": 1}),
    "a gang of two shapes": (gang(pods(1, gpus=4), pods(1, 8, models=("A100",))), {}, {"small": 1, "big": 1}),
    "a gang is served whole or not at all": (gang(pods(3, gpus=4)), {"shapes": [BIG | {"maxNodes": 2}]}, {}),
    "a gang beyond its limit": (gang(pods(4, gpus=1)), {"left": limit(3)}, {}),
}


@pytest.mark.parametrize(("waiters", "given", "expected"), CASES.values(), ids=CASES)
def test_how_many_nodes_are_needed(waiters, given, expected):
    assert Counter(each.shape.name for each in planned(waiters, **given)) == expected


@pytest.mark.parametrize("seed", range(10))
def test_every_waiter_has_room_and_no_two_nodes_could_be_one(seed):
    rng = random.Random(seed)
    waiters = [each for _ in range(12) for each in pods(rng.randrange(1, 6), rng.randrange(1, 81))]
    needed = planned(waiters, shapes=[SMALL])
    sizes = sorted(sum(member.request.memory_mib for member in each.members) for each in needed)
    assert sum(len(each.members) for each in needed) == len(waiters)
    assert sizes[-1] <= 80 * GI < sizes[0] + sizes[1]


def test_a_wish_that_no_node_meets_cannot_use_up_the_pool_before_others():
    present = replace(site(0), node=node(labels={"pool": "s", ZONE: "a"}))
    waiters = [*pods(3, 80, selector={ZONE: "nowhere"}), *pods(1, 80, selector={ZONE: "a"}), *pods(1, 80)]
    needed = planned(waiters, [present], [SMALL | {"maxNodes": 3}])
    assert [each.wishes.selector for each in needed] == [{ZONE: "a"}, {}, {ZONE: "nowhere"}]


def test_doubtful_wishes_take_turns_once_each_has_had_its_time():
    old, other, new = (
        replace(ask(), members=tuple(pods(1, 80, selector={ZONE: zone})[0]), created_at=created_at)
        for zone, created_at in (("a", 0), ("b", 0), ("c", 10_000))
    )

    def first(asks, now):
        return min(asks, key=lambda waiter: turn_of_doubtful(waiter, 900, now))

    assert first([old, other, new], 10_001) is new
    assert {id(first([old, other], now)) for now in range(900, 9000, 900)} == {id(old), id(other)}


def test_a_placeholder_carries_its_waiters_constraints():
    own = {"key": "big", "operator": "Exists"}, {"key": "spot", "operator": "Exists"}
    waiters = pods(2, gpus=4, selector={"pool": "b", "arch": "arm"}, terms=[term(ZONE, "a", "b")], tolerations=own)
    needed = planned(waiters, shapes=[BIG | {"taints": [TAINT]}])
    first, second = placeholders(needed, [], Settings(autoscaler=KARPENTER)).values()
    spec = first["spec"]
    assert spec == second["spec"] and spec["nodeSelector"] == {"pool": "b", "arch": "arm"}
    (only,) = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert only["matchExpressions"][0] == term(ZONE, "a", "b")["matchExpressions"][0]
    assert {each["key"] for each in spec["tolerations"]} == {"big", "spot"}


@pytest.mark.parametrize(
    ("marks", "must_stay", "change"),
    [
        ({}, True, BOTH_KEPT),
        (BOTH_KEPT, True, {}),
        (BOTH_KEPT, False, dict.fromkeys(BOTH_KEPT)),
        (
            {KEEP: "true", KEPT_ANNOTATION: KEEP},
            True,
            {NO_SCALE_DOWN: "true", KEPT_ANNOTATION: f"{NO_SCALE_DOWN},{KEEP}"},
        ),
        ({KEEP: "true"}, True, {NO_SCALE_DOWN: "true", KEPT_ANNOTATION: NO_SCALE_DOWN}),
        (BOTH_KEPT | {KEPT_ANNOTATION: NO_SCALE_DOWN}, False, {NO_SCALE_DOWN: None, KEPT_ANNOTATION: None}),
        ({KEEP: "true"}, False, {}),
    ],
)
def test_only_our_own_marks_are_taken_off_a_node(marks, must_stay, change):
    assert keep_annotations(replace(node(), marks=marks), must_stay=must_stay) == change
