"""Which cards and which node a request takes. Whole traces are replayed by bench/packing.py."""

import math
import random

import pytest
from msgspec.structs import replace

from gpulease.model import cpu
from gpulease.model.account import Headroom
from gpulease.model.card import Card
from gpulease.model.cards import CARD, CardBudget, Entry
from gpulease.model.grant import Grant
from gpulease.model.ledger import MAX_GRANTS, Ledger, Scope
from gpulease.model.reasons import Reason
from gpulease.model.request import Policy, Request
from gpulease.model.shares import POD, Holder, Share
from gpulease.model.team import Team
from gpulease.planner.room_table import RoomTable
from gpulease.rules import placement
from gpulease.rules.booking import explainer, refusal
from gpulease.rules.room import Room, room_of
from tests.unit.builders import ranks_of

SPREAD = Policy.SPREAD


def card(free, size=16384, model="Tesla T4", compute=0):
    return free, size, model, compute


def node(*cards, name="node", cpus=0, cordon=(), grants=0):
    """A room whose cards are named g0, g1 and so on. A number stands for a 16Gi card with that much free."""
    cards = [each if isinstance(each, tuple) else card(each) for each in cards]
    taken = tuple(Share(f"g{index}", size - free, compute) for index, (free, size, _, compute) in enumerate(cards))
    holder = Holder(POD, "team", "pod", "uid")
    ledger = Ledger(
        name,
        cordon=Scope(gpus=cordon),
        cards=tuple(Card(f"g{index}", index, model, size) for index, (_, size, model, _) in enumerate(cards)),
        grants=(Grant("taken", holder, taken), *[Grant("filler", holder, ())] * grants),
    )
    return room_of(ledger, cpu_milli=cpus * 1000)


def taken(shares):
    return {share.uuid: share.memory_mib for share in shares}


CHOICES = {
    "pack takes the tightest card": (Request(4000), node(9000, 5000, 3999), {"g1": 4000}),
    "an exact fit fits": (Request(4000), node(4000), {"g0": 4000}),
    "free memory does not add up across cards": (Request(4000), node(3999, 3999), {}),
    "spread takes the emptiest": (Request(4000, policy=SPREAD), node(5000, 9000), {"g1": 4000}),
    "several cards are distinct": (Request(4000, gpus=2), node(16384, 100, 4000), {"g0": 4000, "g2": 4000}),
    "one card does not count twice": (Request(4000, gpus=2), node(16384, 100), {}),
    "a whole card is an empty one": (Request(gpus=1), node(16383, 16384), {"g1": 16384}),
    "a percentage is of each card": (
        Request(memory_percent=50, gpus=2),
        node(16384, card(8193, 8193)),
        {"g0": 8192, "g1": 4096},
    ),
    "compute must fit too": (Request(1, compute=50), node(card(10, compute=51), card(20, compute=50)), {"g1": 1}),
    "A10 is not A100": (
        Request(1, models=("a10",)),
        node(card(1, model="A100"), card(9, model="NVIDIA A10")),
        {"g1": 1},
    ),
    "an excluded model": (Request(1, exclude_models=("t4",)), node(1, card(9, model="A10")), {"g1": 1}),
    "UUIDs match in any case": (Request(1, uuids=("G1",)), node(1, 9), {"g1": 1}),
    "an excluded UUID": (Request(1, exclude_uuids=("g0",)), node(1, 9), {"g1": 1}),
    "a cordoned card takes nothing": (Request(1), node(1, 9, cordon=("g0",)), {"g1": 1}),
    "a full ledger takes nothing": (Request(1), node(9, grants=MAX_GRANTS), {}),
}


@pytest.mark.parametrize(("wanted", "room", "expected"), CHOICES.values(), ids=CHOICES)
def test_the_cards_that_a_request_takes(wanted, room, expected):
    assert taken(placement.choose(wanted, room)) == expected


def test_a_tight_quota_moves_a_percentage_to_the_smaller_card():
    half, room = Request(memory_percent=50, policy=Policy.SPREAD), node(16384, card(8192, 8192))
    assert taken(placement.choose(half, room)) == {"g0": 8192}
    assert taken(placement.choose(half, room, Headroom(4096))) == {"g1": 4096}
    assert taken(placement.choose(half, room, Headroom(4095))) == {}


def test_a_preferred_card_is_taken_only_if_it_fits():
    room = node(4000, 9000, 3000)
    assert taken(placement.choose(Request(4000), room, prefer={"g1"})) == {"g1": 4000}
    assert taken(placement.choose(Request(4000), room, prefer={"g2"})) == {"g0": 4000}


RIVALS = {
    "the tightest card beats the fullest node": (Request(4000), 0, node(4000, 16384), node(4001)),
    "among equal cards, the fullest node": (Request(4000), 0, node(5000, 0), node(5000, 9000)),
    "whole cards leave an empty node alone": (Request(gpus=1), 0, node(16384, 0), node(16384, 16384)),
    "spread takes the emptiest card": (Request(1, policy=SPREAD), 0, node(9000, 0), node(8000, 8000)),
    "spread ignores CPU": (Request(1, policy=SPREAD), 8000, node(9000, 1, cpus=1), node(9000, 0, cpus=99)),
    "a light pod leaves the node rich in CPU": (Request(gpus=1), 2000, node(16384, cpus=8), node(16384, cpus=32)),
    "a heavy pod leaves the node poor in CPU": (Request(gpus=1), 9000, node(16384, cpus=32), node(16384, cpus=8)),
    "half a card comes with half its CPU": (Request(8192), 5000, node(16384, cpus=32), node(16384, cpus=8)),
    "CPU counts per card": (Request(gpus=1), 9000, node(16384, cpus=32), node(16384, 0, cpus=16)),
    "the tightest card beats CPU": (Request(8192), 5000, node(8192, cpus=8), node(8193, cpus=32)),
}


@pytest.mark.parametrize(("wanted", "cpu_milli", "winner", "loser"), RIVALS.values(), ids=RIVALS)
def test_the_node_that_a_request_takes(wanted, cpu_milli, winner, loser):
    assert placement.best(wanted, [loser], cpu_milli=cpu_milli) is loser
    assert placement.best(wanted, [loser, winner], cpu_milli=cpu_milli) is winner


@pytest.mark.parametrize(
    ("wanted", "room", "reason"),
    [
        (Request(4000), node(3999), Reason.WAITING_FOR_MEMORY),
        (Request(1, compute=50), node(card(9, compute=60)), Reason.WAITING_FOR_COMPUTE),
        (Request(1), node(9, grants=MAX_GRANTS), Reason.TOO_MANY_GRANTS),
        (Request(1), node(9, cordon=("g0",)), Reason.GPUS_UNAVAILABLE),
        (Request(16385), node(16384), Reason.NEVER_FITS),
        (Request(gpus=2), node(16384), Reason.NEVER_FITS),
        (Request(1, models=("H100",)), node(9), Reason.NO_MATCHING_GPU),
        (Request(1), node(), Reason.NO_GPUS),
        (Request(1, lease="notebook"), node(), Reason.WAITING_FOR_RESERVATION),
    ],
)
def test_why_a_request_does_not_fit(wanted, room, reason):
    assert placement.best(wanted, [room]) is None
    assert placement.why_not(wanted, room) is reason


@pytest.mark.parametrize(
    ("quantity", "milli"), [("2", 2000), ("1500m", 1500), ("1k", 1_000_000), (None, 0), ("", 0), ("-1", 0), ("1Gi", 0)]
)
def test_cpu_quantities(quantity, milli):
    assert cpu.milli(quantity) == milli


def test_a_pod_asks_for_the_cpu_of_what_keeps_running():
    def asking(quantity, **more):
        return {"resources": {"requests": {"cpu": quantity}}, **more}

    spec = {"containers": [asking("2"), {}], "initContainers": [asking("9"), asking("100m", restartPolicy="Always")]}
    assert cpu.requested_milli(spec) == 2100
    assert cpu.requested_milli(asking("4", **spec)) == 4000


def random_cases(seed):
    rng = random.Random(seed)
    for _ in range(500):
        sizes = rng.choices((0, 8192, 16384), (1, 5, 5), k=rng.randrange(5))
        cards = [card(rng.choice((size, size // 2, rng.randint(-9, size))), size) for size in sizes]
        full = MAX_GRANTS * (rng.random() < 0.05)
        room = node(*cards, cpus=rng.choice((0, 4, 64)), cordon=(f"g{rng.randrange(9)}",), grants=full)
        memory = rng.choice(({}, {"memory_mib": rng.choice((1, 4096, 8192))}, {"memory_percent": rng.choice((25, 50))}))
        wanted = Request(**memory, gpus=rng.choice((None, 1, 2)), policy=rng.choice(list(Policy)))
        yield wanted, room, rng.choice((math.inf, rng.randrange(30_000))), rng.choice((0, 1000, 8000))


@pytest.mark.parametrize("seed", range(4))
def test_a_request_is_placed_exactly_when_it_fits(seed):
    for wanted, room, budget, _ in random_cases(seed):
        needs = {
            each.uuid: max(wanted.memory_mib or each.size_mib * (wanted.memory_percent or 100) // 100, 1)
            for each in room.cards
        }
        fitting = {each.uuid: needs[each.uuid] for each in room.cards if needs[each.uuid] <= each.free_mib}
        count = wanted.gpus or 1
        fits = not room.full and len(fitting) >= count and sum(sorted(fitting.values())[:count]) <= budget
        chosen = taken(placement.choose(wanted, room, Headroom(budget)))
        assert len(chosen) == (count if fits else 0)
        assert chosen.items() <= fitting.items()
        assert sum(chosen.values()) <= budget
        assert (placement.score(wanted, room, Headroom(budget)) is not None) == fits


@pytest.mark.parametrize("seed", range(4))
def test_the_shortcut_explains_as_the_general_rule_does(seed):
    rng = random.Random(seed)
    for plain, room, budget, _ in random_cases(seed):
        wanted = replace(plain, compute=rng.choice((0, 100, 101)), models=rng.choice(((), ("T4",), ("A10",))))
        wanted = replace(wanted, **rng.choice(({}, {"uuids": ("G1", "g7")}, {"exclude_uuids": ("g2",)})))
        if not placement.choose(wanted, room, Headroom(budget)):
            assert explainer(wanted, Headroom(budget))(room) == refusal(wanted, room, Headroom(budget))


FAST, SLOW = "fast", "slow"
PATHS = {
    "alike cards": (Request(1), node(9, 16384), FAST),
    "whole cards": (Request(gpus=2), node(16384, 16384), FAST),
    "a percentage": (Request(memory_percent=50), node(16384), FAST),
    "spread": (Request(1, policy=SPREAD), node(9), FAST),
    "a model": (Request(1, models=("T4",)), node(9), FAST),
    "compute that every card has": (Request(1, compute=40), node(9, card(9, compute=60)), FAST),
    "compute that one card lacks": (Request(1, compute=41), node(9, card(9, compute=60)), SLOW),
    "cards of two sizes": (Request(1), node(9, card(9, 8192)), SLOW),
    "cards of two models": (Request(1), node(9, card(9, model="A10")), SLOW),
    "a cordoned card": (Request(1), node(9, 9, cordon=("g0",)), SLOW),
    "a named card": (Request(1, uuids=("g0",)), node(9), SLOW),
    "inside a reservation": (Request(1, lease="r"), node(9), SLOW),
}


@pytest.mark.parametrize(("wanted", "room", "path"), PATHS.values(), ids=PATHS)
def test_which_rooms_the_fast_path_judges(wanted, room, path):
    table = RoomTable()
    table.put(room)
    scan = table.scan(wanted, ["node"], Headroom(), 0)
    assert (scan.fitting, scan.slow_path) == ((["node"], []) if path == FAST else ([], ["node"]))


def random_team(rng, left):
    team = Team("team", entries=(Entry(("A10",), limit=9 * CARD), Entry(limit=9 * CARD)))
    budgets = (CardBudget(team.entries, (rng.randrange(3 * CARD), rng.randrange(3 * CARD))) for _ in range(2))
    limit, guarantee = (rng.choice((None, each)) for each in budgets)
    return replace(left, limit=limit, guarantee=guarantee)


@pytest.mark.parametrize("seed", range(4))
def test_the_table_ranks_and_groups_rooms_as_the_rules_do(seed):
    rng, table, rooms, compared = random.Random(seed), RoomTable(), {}, 0
    names = [f"node-{number}" for number in range(30)]
    for plain, room, budget, cpu_milli in random_cases(seed):
        room.node = rng.choice(names)
        table.put(room, fast_path=rng.random() < 0.9)
        rooms[room.node] = room
        if rng.random() < 0.2:
            table.remove(gone := rng.choice(names))
            rooms.pop(gone, None)
        particulars = ({}, {}, {"compute": 101}, {"gpus": 9}, {"models": ("A10",)}, {"uuids": ("g1",)})
        wanted, offered = replace(plain, **rng.choice(particulars)), rng.sample(names, rng.randrange(30))
        left = random_team(rng, Headroom(budget))
        scan = table.scan(wanted, offered, left, cpu_milli)
        fast = [rooms.get(name, Room(name)) for name in offered if name not in scan.slow_path]
        scores = {each.node: score for each in fast if (score := placement.score(wanted, each, left, cpu_milli))}
        assert scan.fitting == list(scores)
        assert list(zip(*scan.keys, strict=True)) == list(scores.values())
        slow = {
            name: score for name in scan.slow_path if (score := placement.score(wanted, rooms[name], left, cpu_milli))
        }
        assert scan.ranks(slow) == ranks_of(scores | slow)
        assert rooms.get(scan.best) is placement.best(wanted, fast, left, cpu_milli)
        kinds, explain = dict(zip(offered, scan.kinds.tolist(), strict=True)), explainer(wanted, left)
        assert len({(kinds[each.node], explain(each)) for each in fast}) == len({kinds[each.node] for each in fast})
        compared += len(scores)
    assert compared > 100, "the fast path judged too few rooms for this test to mean anything"
