"""The pure rules of gangs: what a member demands, where members go, and what a gang costs and is guaranteed."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from gpulease.model.account import Headroom
from gpulease.model.cards import CARD, Entry
from gpulease.model.demands import Demands
from gpulease.model.gang import GangRecord, Member
from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger
from gpulease.model.reasons import Refused
from gpulease.model.request import Request
from gpulease.model.shares import LEASE
from gpulease.model.stored import decode, encode
from gpulease.model.team import Team
from gpulease.planner.seating import Site, by_node, seat_all
from gpulease.planner.victims import headcount
from gpulease.rules.booking import book, book_places
from gpulease.rules.room import room_of
from gpulease.rules.teams import Holding, Position
from tests.unit.builders import GI, ask, cleared, grant, holder, ledger, node, shares


def demands(labels=None, **spec):
    return Demands.from_json({"metadata": {"namespace": "team", "labels": labels}, "spec": spec})


def asking(**requests):
    return {"resources": {"requests": requests}}


def members(count, gib=None, *, cpu=0, name="m", **request):
    wish = Request(memory_mib=gib and gib * GI, **request) if gib or request else None
    return [Member(holder(f"{name}{n}"), wish, demands(containers=[asking(cpu=str(cpu))])) for n in range(count)]


def seats(gang, *nodes, label="", left=None):
    """Each node is its cards in GiB, then perhaps its CPUs and its zone."""
    sites, kinds = [], frozenset(member.kind for member in gang)
    for number, (cards, cpu, zone) in enumerate((*each, 64, "")[:2] + (*each[2:], "")[:1] for each in nodes):
        room = room_of(replace(ledger(cards), name=f"n{number}"))
        sites.append(Site(node(room.node, labels={"zone": zone}), room, {"cpu": cpu * 1000, "pods": 110_000}, kinds))
    found = seat_all(gang, sites, label=label, **({"left": left} if left else {}))
    return {name: len(each) for name, each in by_node(found).items()}


def place(number, gib, on="a", *, size, name="gang"):
    return Grant(f"{name}-{number}", holder(name, LEASE), shares(gib, on), gang=size)


@pytest.mark.parametrize(
    ("spec", "amounts"),
    [
        ({"containers": [asking(cpu="500m", memory="1Gi"), asking(cpu="1")]}, {"cpu": 1500, "memory": 1000 << 30}),
        ({"containers": [asking(cpu="1")], "initContainers": [asking(cpu="4")]}, {"cpu": 4000}),
        (
            {
                "containers": [asking(cpu="1")],
                "initContainers": [asking(cpu="2") | {"restartPolicy": "Always"}, asking(cpu="1500m")],
            },
            {"cpu": 3500},
        ),
        ({"containers": [asking(cpu="1")], **asking(cpu="2"), "overhead": {"cpu": "100m"}}, {"cpu": 2100}),
        ({"containers": [{"ports": [{"hostPort": 80}, {"containerPort": 81}]}]}, {"one:TCP/80": 1000}),
    ],
)
def test_a_pod_demands_what_kube_scheduler_counts(spec, amounts):
    assert dict(demands(**spec).amounts) == amounts | {"pods": 1000}


@pytest.mark.parametrize(("labels", "apart"), [({"app": "x"}, True), ({"app": "y"}, False)])
def test_a_pod_that_shuns_its_like_takes_a_node_for_itself(labels, apart):
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "x"}}}
    found = demands(labels, affinity={"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}})
    assert any(name.startswith("one:") for name, _ in found.amounts) == apart


@pytest.mark.parametrize(
    ("terms", "accepted"),
    [
        ([{"matchExpressions": [{"key": "gen", "operator": "Gt", "values": ["7"]}]}], True),
        ([{"matchExpressions": [{"key": "gen", "operator": "Lt", "values": ["8"]}]}], False),
        ([{"matchExpressions": [{"key": "none", "operator": "Gt", "values": ["0"]}]}], False),
        ([{}, {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node"]}]}], True),
        ([{}], False),
    ],
)
def test_node_affinity_holds_before_and_after_pinning(terms, accepted):
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    before = demands(affinity={"nodeAffinity": required})
    pinned = demands(**before.pinned_to("node"))
    assert [each.accept(node(labels={"gen": "8"})) for each in (before, pinned)] == [accepted] * 2
    assert not pinned.accept(node("other", labels={"gen": "8"}))


@pytest.mark.parametrize(
    ("gang", "nodes", "expected"),
    [
        (members(4, 8), [([8, 8],), ([8] * 4,), ([8] * 8,)], {"n1": 4}),
        (members(5, 8), [([8],), ([8, 8],), ([8] * 4,)], {"n0": 1, "n2": 4}),
        (members(3, 8), [([8],), ([8],)], {}),
        (members(4, 8, cpu=3), [([8] * 4, 7), ([8] * 4, 7)], {"n0": 2, "n1": 2}),
        (members(2, 2) + members(2, 6, name="big"), [([8, 8],)], {"n0": 4}),
        (members(2, gpus=2) + members(1, name="head"), [([],), ([8] * 4,)], {"n1": 3}),
        (members(2, 8, cpu=2) + members(1, cpu=4, name="head"), [([], 4), ([8, 8], 4)], {"n0": 1, "n1": 2}),
    ],
)
def test_members_take_the_fewest_and_tightest_nodes(gang, nodes, expected):
    assert seats(gang, *nodes) == expected


def test_one_zone_is_preferred_but_not_at_the_cost_of_more_nodes():
    nodes = ([8, 8], 64, "east"), ([8, 8], 64, "west"), ([8, 8, 8], 64, "west"), ([8], 64, "south"), ([8], 64, "south")
    assert seats(members(4, 8), *nodes) == {"n2": 3, "n3": 1}
    assert seats(members(4, 8), *nodes, label="zone") == {"n1": 1, "n2": 3}
    assert seats(members(2, 8), *nodes, label="zone") == {"n0": 2}


@pytest.mark.parametrize(
    ("left", "fits"), [(Headroom(16 * GI, 2), True), (Headroom(15 * GI), False), (Headroom(leases=1), False)]
)
def test_the_accounts_must_admit_all_members(left, fits):
    assert bool(seats(members(2, 8) + members(1, name="head"), ([8],), ([8],), left=left)) == fits


@pytest.mark.parametrize("seed", range(100))
def test_like_members_are_seated_whenever_they_can_be_and_on_the_fewest_nodes(seed):
    rng = random.Random(seed)
    nodes = [([rng.choice((4, 8, 16)) for _ in range(rng.randint(0, 4))], rng.randint(1, 8)) for _ in range(6)]
    size, gib, cpu = rng.randint(2, 14), rng.choice((3, 8)), rng.randint(1, 2)
    most = {f"n{n}": min(sum(card // gib for card in cards), cpus // cpu) for n, (cards, cpus) in enumerate(nodes)}
    found, best = seats(members(size, gib, cpu=cpu), *nodes), sorted(most.values(), reverse=True)
    assert not Counter(found) - Counter(most)
    assert sum(found.values()) == (size if sum(best) >= size else 0)
    assert len(found) == next((count for count in range(7) if sum(best[:count]) >= size), 0)


def test_places_are_booked_all_or_none_and_only_their_member_gets_in():
    gang, empty = replace(ask(), holder=holder("gang", LEASE)), ledger([8], features=("gang",))
    booked = book_places(empty, gang, [place(0, 4, size=2), place(1, 4, size=2)])
    assert Ledger.to_json(booked)["status"]["requires"] == ["gang"]
    assert Ledger.from_json(Ledger.to_json(booked)).grants == booked.grants
    assert book(booked, ask(4, lease="gang/gang-1"), "inner", 0).grant("inner").reservation == "gang-1"
    for refused in (
        lambda: book_places(empty, gang, [place(0, 4, size=2), place(1, 5, size=2)]),
        lambda: book_places(book_places(empty, gang, [place(0, 1, size=2)]), gang, [place(7, 1, size=2)]),
        lambda: book(booked, ask(4, lease="gang"), "intruder", 0),
    ):
        with pytest.raises(Refused):
            refused()


@pytest.mark.parametrize(
    ("grants", "chosen", "cost"),
    [
        ([place(0, 4, size=3), grant("x", 2), grant("y", 2)], {"x", "y"}, 2),
        ([place(0, 4, size=2), *(grant(name, 4 / 3) for name in "xyz")], {"uid-gang"}, 2),
        ([place(0, 2, size=2), place(1, 2, size=2), grant("x", 4, priority=9)], {"uid-gang"}, 2),
    ],
)
def test_a_place_costs_all_members_of_its_gang(grants, chosen, cost):
    plan = cleared(ask(3.9, priority=5), ledger([8], *grants))
    assert ({victim.unit for victim in plan.victims}, headcount(plan.victims)) == (chosen, cost)


def test_a_gang_is_guaranteed_or_borrowed_whole():
    def holding(name, since, uid=""):
        return Holding(0, since, name, uid or name, "node", (("A100", CARD),), bool(uid))

    held = [holding("early", 0), holding("g-0", 1, "g"), holding("g-1", 1, "g"), holding("late", 2)]
    found = [set(Position(Team("t", entries=(Entry((), cards * CARD),)), held).guaranteed) for cards in (2, 3)]
    assert found == [{"early", "late"}, {"early", "g-0", "g-1"}]


def test_a_record_keeps_what_a_later_build_wrote():
    stored = {"id": "a-0", "node": "n", "shape": "s", "role": "0", "pod": "p", "podUID": "u", "later": 1}
    record = {"size": 2, "places": [stored], "startBy": "2027-01-01T00:00:00Z", "avoid": ["n"], "later": 2}
    assert encode(decode(GangRecord, record)) == record
