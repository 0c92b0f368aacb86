"""Placement on cards with links, and on MIG instances."""

import random
from itertools import combinations

import pytest
from msgspec.structs import replace

from gpulease.model.account import UNLIMITED, cards_of
from gpulease.model.card import Card, Instance
from gpulease.model.cards import CARD
from gpulease.model.ledger import Scope
from gpulease.model.links import Link, links_from
from gpulease.model.reasons import Reason
from gpulease.model.request import Request
from gpulease.planner.room_table import RoomTable
from gpulease.rules import placement, topology
from gpulease.rules.booking import explainer
from gpulease.rules.room import room_of
from tests.unit.builders import GI, ask, cleared, grant, ledger, ranks_of, shares

NVLINK, SWITCH, NUMA = Link.NVLINK, Link.SWITCH, Link.NUMA
PAIRS = {NUMA: ["abcd", "efgh"], NVLINK: ["ab", "cd", "ef", "gh"]}
MESH = {NVLINK: ["abcd", "efgh", "ae", "bf", "cg", "dh"]}  # NVLink is not transitive there


def wired(wiring, *grants, count=8):
    def links(card):
        groups = ((link, group) for link in sorted(wiring) for group in wiring[link] if card.uuid in group)
        return links_from({ord(each) - 97: link for link, group in groups for each in group if each != card.uuid})

    plain = ledger([16] * count, *grants)
    return replace(plain, cards=tuple(card.with_links(links(card)) for card in plain.cards))


def chosen(node, **request):
    return "".join(share.uuid for share in placement.choose(Request(**request), room_of(node)))


@pytest.mark.parametrize(
    ("wiring", "taken", "wanted", "expected"),
    [
        (PAIRS, "a", {"gpus": 2}, "cd"),
        (PAIRS, "a", {"gpus": 4}, "efgh"),
        (PAIRS, "ac", {"gpus": 2}, "ef"),
        (PAIRS, "aceg", {"gpus": 2}, "bd"),
        (PAIRS, "aceg", {"gpus": 2, "link": NVLINK}, ""),
        (PAIRS, "aceg", {"gpus": 2, "link": NUMA}, "bd"),
        (PAIRS, "c", {"gpus": 1}, "d"),
        (PAIRS, "ef", {"gpus": 1}, "g"),
        (PAIRS, "ef", {"gpus": 2}, "gh"),
        (PAIRS, "g", {"memory_mib": GI}, "h"),
        (PAIRS, "", {"gpus": 1, "link": NVLINK}, "a"),
        (MESH, "b", {"gpus": 4, "link": NVLINK}, "efgh"),
        (MESH, "bg", {"gpus": 4, "link": NVLINK}, ""),
        (MESH, "acdegh", {"gpus": 2, "link": SWITCH}, "bf"),
        ({}, "a", {"gpus": 2}, "bc"),
        ({}, "", {"gpus": 2, "link": NUMA}, ""),
    ],
)
def test_which_cards_are_taken(wiring, taken, wanted, expected):
    assert chosen(wired(wiring, grant("other", 16, taken)), **wanted) == expected


def test_on_a_large_node_the_set_is_grown_card_by_card():
    node = wired({NVLINK: ["acegikmo", "bdfhjlnp"]}, grant("other", 16, "c"), count=16)
    assert chosen(node, gpus=8, link=NVLINK) == "bdfhjlnp"


def test_a_node_with_a_linked_set_beats_a_fuller_one():
    full, empty = room_of(wired(PAIRS, grant("other", 16, "aceg"))), room_of(wired(PAIRS))
    assert placement.best(Request(gpus=2), [full, empty]) is empty
    assert placement.best(Request(gpus=1), [empty, full]) is full


@pytest.mark.parametrize(("gpus", "reason"), [(2, Reason.WAITING_FOR_MEMORY), (3, Reason.NEVER_FITS)])
def test_why_a_link_is_not_met(gpus, reason):
    room = room_of(wired(PAIRS, grant("other", 16, "aceg")))
    assert placement.why_not(Request(gpus=gpus, link=NVLINK), room) is reason


def test_victims_and_kept_room_are_on_linked_cards():
    node = wired(PAIRS, grant("firm", 16, "ace", priority=9), grant("low", 4, "g"))
    wanted = ask(gpus=2, link=NVLINK, priority=5)
    plan = cleared(wanted, node)
    assert (plan.devices, [each.id for each in plan.victims]) == (shares(16, "gh"), ["low"])
    assert {card.uuid for card in placement.nearest_cards(wanted.request, room_of(node))[1]} == set("gh")


@pytest.mark.parametrize("seed", range(4))
def test_the_best_set_is_taken_and_the_table_agrees(seed):
    rng, table, rooms = random.Random(seed), RoomTable(), {}
    for number in range(40):
        wiring = rng.choice([PAIRS, MESH, {}, {NVLINK: ["abcdefgh"]}])
        node = wired(wiring, grant("other", 16, rng.sample("abcdefgh", rng.randrange(8))))
        table.put(rooms.setdefault(f"n{number}", room_of(replace(node, name=f"n{number}"))))
    for _ in range(20):
        wanted = Request(gpus=rng.randint(1, 5), link=rng.choice(list(Link)))
        scan, explain = table.scan(wanted, list(rooms), UNLIMITED, 0), explainer(wanted, UNLIMITED)
        scores = {name: score for name, room in rooms.items() if (score := placement.score(wanted, room))}
        assert scan.ranks({name: scores[name] for name in scan.slow_path if name in scores}) == ranks_of(scores)
        for name, room in rooms.items():
            free = [card for card in room.cards if card.free_mib]
            best = max(map(topology.weakest, combinations(free, wanted.gpus)), default=None)
            assert (name in scores) == (best is not None and (wanted.gpus == 1 or best >= wanted.link))
            if name in scores:
                taken = {share.uuid for share in placement.choose(wanted, room)}
                assert topology.weakest([card for card in free if card.uuid in taken]) == best
            else:
                assert explain(room) is placement.why_not(wanted, room)


def instances(**fields):
    cards = (
        Card(f"MIG-{at}", 100 + at, f"A100 MIG {profile}", 10 * GI, instance=Instance("gpu", profile, 80 * GI))
        for at, profile in enumerate(["1g.10gb+me", "1g.10gb", "1g.10gb"])
    )
    return ledger([], cards=tuple(cards), **fields)


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ({"memory_mib": GI}, "MIG-0"),
        ({"memory_mib": GI, "models": ("A100",)}, "MIG-0"),
        ({"memory_mib": GI, "exclude_models": ("MIG",)}, ""),
        ({"memory_mib": GI, "gpus": 2}, ""),
        ({"memory_mib": GI, "compute": 50}, ""),
        ({"memory_percent": 50}, ""),
        ({"gpus": 1}, ""),
        ({"gpus": 1, "models": ("A100",)}, ""),
        ({"gpus": 1, "models": ("MIG",)}, ""),
        ({"gpus": 1, "models": ("1g.10gb",)}, "MIG-1"),
        ({"gpus": 1, "models": ("1g.10gb+me",)}, "MIG-0"),
        ({"gpus": 2, "models": ("A100 MIG 1g.10gb",)}, "MIG-1MIG-2"),
        ({"gpus": 1, "uuids": ("MIG-2",)}, "MIG-2"),
    ],
)
def test_who_gets_an_instance(wanted, expected):
    assert chosen(instances(), **wanted) == expected


def test_an_instance_follows_its_parents_cordon_and_counts_as_a_part_of_it():
    assert chosen(instances(cordon=Scope(gpus=("gpu",))), memory_mib=GI) == ""
    assert chosen(instances(cordon=Scope(gpus=("MIG-0",))), memory_mib=GI) == "MIG-1"
    cost = (("A100 MIG 1g.10gb", CARD // 8),)
    assert cards_of(instances(), shares(10, ["MIG-1"])) == cost
    assert placement.cost_of(Request(gpus=1), room_of(instances()).cards[1:2]) == cost
