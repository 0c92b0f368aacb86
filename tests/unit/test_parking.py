"""The ledger's edits for parking and waking, in any order and however late."""

import contextlib
import random
from functools import partial

import pytest
from msgspec.structs import replace

from gpulease.model.account import UNLIMITED, Headroom
from gpulease.model.grant import Amendment, Parking, ParkState
from gpulease.model.lease_fields import Action, Order
from gpulease.model.ledger import Ledger, Scope
from gpulease.model.reasons import Reason, Refused
from gpulease.model.shares import Share
from gpulease.planner.nominations import accounts_allow
from gpulease.rules import amending, parking
from gpulease.rules.booking import parking_obstacle
from tests.unit.builders import GI, ask, grant, ledger, shares


def step(edit, books, *arguments):
    return edit(books, books.grant("p"), *arguments)


def parked(books):
    return step(parking.parked, step(parking.start_parking, books, "one", Reason.PREEMPTED, "", 10), 12)


def test_a_parked_grant_books_nothing_and_gets_all_back():
    before = grant("p", 6, "ab", compute=70, parking=Parking())
    books = parked(ledger([8, 8], before))
    books = step(parking.wants_to_wake, books, 15)
    assert books.booked == {"a": (0, 0), "b": (0, 0)} and books.grant("p").entitled == before.devices
    assert Ledger.from_json(stored := Ledger.to_json(books)) == books and stored["status"]["requires"] == ["park"]

    begun = step(amending.begun, books, before.sizes, "wake", 20, UNLIMITED)
    assert begun.booked == {"a": (6 * GI, 70), "b": (6 * GI, 70)} and begun.grant("p").vacated
    undone = amending.decided(begun, "p", "wake", committed=False).grant("p")
    assert replace(undone, parking=replace(undone.parking, grew_at=None)) == books.grant("p")
    woken = step(parking.woken, amending.decided(begun, "p", "wake", committed=True), 21, 22).grant("p")
    assert (woken.devices, woken.park_state, woken.parking.wake_at) == (before.devices, ParkState.AWAKE, None)


@pytest.mark.parametrize(
    ("others", "fields", "left", "expected"),
    [
        ((), {"cordon": Scope(node=True)}, UNLIMITED, None),
        ((), {"drain": Scope(gpus=("a",))}, UNLIMITED, Reason.GPUS_UNAVAILABLE),
        ((grant("x", 1, "b"),), {}, UNLIMITED, Reason.WAITING_FOR_MEMORY),
        ((grant("x", 1, "a", compute=40),), {}, UNLIMITED, Reason.WAITING_FOR_MEMORY),
        ((grant("x", 2, "a", compute=30),), {}, UNLIMITED, None),
        ((), {}, Headroom(21 * GI), Reason.WAITING_FOR_QUOTA),
    ],
)
def test_waking_needs_its_own_size_on_each_of_its_cards(others, fields, left, expected):
    unequal = replace(grant("p", 1, parking=Parking()), devices=(Share("a", 6 * GI, 70), Share("b", 16 * GI, 70)))
    books = parked(ledger([8, 16], unequal))
    books = replace(books, grants=(*books.grants, *others), **fields)
    assert step(amending.refusal, books, unequal.sizes, left) == expected


@pytest.mark.parametrize(
    ("idle_since", "used_mib", "ready", "wake_at"),
    [(None, GI, True, 10), (1.0, GI, True, None), (None, None, True, None), (None, GI, False, None)],
    ids=["working", "idle", "untouched", "not ready"],
)
def test_only_a_pod_that_was_serving_needs_no_sign(idle_since, used_mib, ready, wake_at):
    pod = replace(grant("p", 4, idle_since=idle_since, parking=Parking()), devices=(Share("a", 4 * GI, 0, used_mib),))
    books = parking.start_parking(ledger([8], pod), pod, "one", Reason.PREEMPTED, "", 10, ready=ready)
    books = step(parking.parked, books, 12)
    assert (books.grant("p").parking.wake_at, books.grant("p").idle_since) == (wake_at, None)
    assert step(parking.wants_to_wake, books, 30).grant("p").parking.wake_at == (wake_at or 30)


def test_a_held_pod_wakes_only_by_hand():
    books = step(parking.obey_order, ledger([8], grant("p", 4, parking=Parking())), Order(Action.HOLD, "1"), "one", 10)
    books = step(parking.wants_to_wake, step(parking.parked, books, 11), 12)
    assert not amending.wants_room(books.grant("p"))
    assert amending.wants_room(step(parking.obey_order, books, Order(Action.WAKE, "2"), "two", 13).grant("p"))


def test_a_pod_that_uses_more_than_it_was_shrunk_to_is_not_parked():
    shrunk = grant("p", 3, amendment=Amendment("shrink", (2 * GI,), in_use=True), parking=Parking())
    books = ledger([8], shrunk, features=("park",))
    assert step(parking.start_parking, books, "one", Reason.PREEMPTED, "", 10) == books
    assert step(parking.obey_order, books, Order(Action.PARK, "1"), "one", 10) == books
    books = step(parking.with_obstacle, books, parking_obstacle(books, shrunk))
    refused = step(parking.obey_order, books, Order(Action.PARK, "1"), "one", 10).grant("p")
    assert not refused.parks and "not parked: it uses more than it was shrunk to" in refused.parking.message


@pytest.mark.parametrize(("card_gi", "obstacle"), [(8, ""), (7, "its card can now grant less than it holds")])
def test_a_pod_is_not_parked_where_its_card_has_become_too_small_to_wake_on(card_gi, obstacle):
    holder = grant("p", 8, parking=Parking())
    assert parking_obstacle(ledger([card_gi], holder, features=("park",)), holder).partition(",")[0] == obstacle


def test_a_victim_that_parks_frees_memory_in_a_quota_and_no_lease():
    victim = grant("p", 4, parking=Parking())
    assert accounts_allow(ask(4), ledger([8]), shares(4), [victim], Headroom(0, 1))
    assert not accounts_allow(ask(4), ledger([8]), shares(4), [victim], Headroom(0, 0))


@pytest.mark.parametrize("seed", range(60))
def test_late_and_repeated_edits_never_overbook_or_lose_a_size(seed):
    """Each edit is made from the ledger as it was, and applied at any later time, any number of times."""
    rng, books, edits = random.Random(seed), ledger([8], grant("p", 6, compute=60, parking=Parking())), []
    states = set()
    for now in range(1, 400):
        seen, name = books.grant("p"), f"id{now}"
        made = {
            ParkState.AWAKE: [
                partial(parking.start_parking, parking_id=name, reason=Reason.YIELDED, message="", now=now)
            ],
            ParkState.PARKING: [partial(parking.parked, now=now)] * 3
            + [partial(parking.not_parked, failure="x", now=now)],
            ParkState.PARKED: [partial(amending.begun, target=(6 * GI,), amendment_id=name, now=now, left=UNLIMITED)]
            if seen.vacated
            else [partial(parking.woken, restore_began=now, now=now)],
        }[seen.park_state]
        order = partial(parking.obey_order, order=Order(rng.choice(list(Action)), name), parking_id=name, now=now)
        edits.append(partial(rng.choice([*made, *made, order]), seen=seen))
        if seen.amendment:
            edits.append(
                partial(amending.decided, grant_id="p", amendment_id=seen.amendment.id, committed=rng.random() < 0.7)
            )
        with contextlib.suppress(Refused):
            books = rng.choice(edits[-rng.choice((1, 1, 5, 400)) :])(books)
        if rng.random() < 0.3:
            books = books.without("x")
        elif not books.grant("x") and books.booked["a"] == (0, 0):
            books = books.with_grant(grant("x", 6, compute=60))

        pod = books.grant("p")
        assert books.booked["a"] in ((0, 0), (6 * GI, 60)) and pod.entitled == shares(6, compute=60)
        assert pod.park_state is ParkState.PARKED or (pod.devices, pod.amendment) == (pod.entitled, None)
        states.add(pod.park_state)
    assert states == {ParkState.AWAKE, ParkState.PARKING, ParkState.PARKED}
