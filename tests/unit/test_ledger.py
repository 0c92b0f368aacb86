"""Ledger arithmetic, its stored form, and quotas. Races between writers are in tests/integration."""

import random

import pytest
from msgspec.structs import replace

from gpulease.model.account import UNLIMITED, Cost, headroom_of
from gpulease.model.card import Health
from gpulease.model.grant_annotations import from_annotations, to_annotations
from gpulease.model.ledger import MAX_GRANTS, Ledger, Refusal, Scope
from gpulease.model.names import GRANT_MEMORY_FRACTION, GRANT_VISIBLE_DEVICES
from gpulease.model.quota import MAX_CHARGES
from gpulease.model.reasons import Reason, Refused
from gpulease.model.shares import per_card
from gpulease.rules.booking import book, explainer, refusal, room_for
from tests.unit.builders import GI, ask, grant, holder, ledger, nomination, pod_body, quota, reservation


def card_changed(books, **fields):
    return replace(books, cards=(replace(books.cards[0], **fields),))


def outcome(books, asking, left=UNLIMITED):
    try:
        return "".join(share.uuid for share in book(books, asking, "new", 0.0, left).grant("new").devices)
    except Refused as refused:
        return refused.reason


ROOMY = ledger([8])
RESERVED = ledger([16], reservation("r", 8), grant("inner", 6, reservation="r"))
NOMINATED = ledger([8], nominations=(nomination("nominee", 6, priority=5),))
BOOKINGS = {
    "an exact fit": (ledger([8], grant("x", 2)), ask(6), "a"),
    "one MiB short": (ledger([8], grant("x", 2)), ask(6 + 1 / GI), Reason.WAITING_FOR_MEMORY),
    "cards do not add up": (ledger([8, 8]), ask(9), Reason.NEVER_FITS),
    "unaccounted memory": (card_changed(ROOMY, unaccounted_mib=3 * GI), ask(6), Reason.WAITING_FOR_MEMORY),
    "compute": (ledger([8], grant("x", 1, compute=60)), ask(1, compute=41), Reason.WAITING_FOR_COMPUTE),
    "no cards": (ledger([]), ask(1), Reason.NO_GPUS),
    "an unknown card": (card_changed(ROOMY, health=Health.UNKNOWN), ask(1), Reason.GPUS_UNAVAILABLE),
    "a closed ledger": (replace(ROOMY, closed="the probe failed"), ask(1), Reason.GPUS_UNAVAILABLE),
    "one card cordoned": (ledger([8, 16], cordon=Scope(gpus=("a",))), ask(1), "b"),
    "a drain": (replace(ROOMY, drain=Scope(node=True)), ask(1), Reason.GPUS_UNAVAILABLE),
    "too many grants": (ledger([999], *(grant(f"g{i}", 1) for i in range(MAX_GRANTS))), ask(1), Reason.TOO_MANY_GRANTS),
    "an inner grant is booked once": (RESERVED, ask(8), "a"),
    "inside a reservation": (RESERVED, ask(2, lease="r"), "a"),
    "a reservation is full": (RESERVED, ask(3, lease="r"), Reason.WAITING_FOR_MEMORY),
    "a reservation is too small": (RESERVED, ask(9, lease="r"), Reason.EXCEEDS_RESERVATION),
    "a reservation is closing": (RESERVED.without("r"), ask(1, lease="r"), Reason.WAITING_FOR_RESERVATION),
    "nominated for an equal": (NOMINATED, ask(4, priority=5), Reason.WAITING_FOR_MEMORY),
    "beside a nomination": (NOMINATED, ask(2), "a"),
    "nominated for a lower one": (NOMINATED, ask(8, priority=6), "a"),
    "its own nomination": (NOMINATED, ask(6, name="nominee", priority=5), "a"),
}


@pytest.mark.parametrize(("books", "asking", "expected"), BOOKINGS.values(), ids=BOOKINGS)
def test_booking(books, asking, expected):
    assert outcome(books, asking) == expected


def test_two_equal_nominees_do_not_block_each_other():
    books = ledger([8], nominations=(nomination("first", 6), nomination("second", 6)))
    assert [outcome(books, ask(6, name=name)) for name in ("first", "second")] == ["a", Reason.WAITING_FOR_MEMORY]


def test_a_repeated_booking_or_removal_changes_nothing():
    once = book(ledger([8], grant("x", 2)), ask(2), "new", 0.0)
    assert book(once, ask(2), "new", 1.0) == once
    assert once.without("new").without("new") == ledger([8], grant("x", 2))


def test_a_reservation_goes_only_once_it_is_empty():
    closed = RESERVED.without("r", "Expired").without("r", "Drained")
    assert closed.grant("r").closing == "Expired"
    assert closed.without("inner").without("r").grants == ()


def test_a_pod_goes_inside_the_grant_that_its_reservation_holds_and_no_other():
    rivals = ledger([16], replace(reservation("r", 6), id="loser"), reservation("r", 6))
    inner = replace(ask(1, lease="r"), reservation_id="r")
    assert book(rivals, inner, "inner", 0).grant("inner").reservation == "r"
    with pytest.raises(Refused):
        book(rivals.without("r"), inner, "inner", 0)


@pytest.mark.parametrize("seed", range(30))
def test_no_sequence_of_bookings_overbooks_a_card(seed):
    rng = random.Random(seed)
    books = ledger([rng.choice([8, 16, 24]) for _ in range(3)], reservation("r", 6))
    for step in range(150):
        if rng.random() < 0.3 and books.grants[1:]:
            books = books.without(rng.choice(books.grants[1:]).id)
        options = {"gpus": rng.randint(1, 2), "compute": rng.choice([0, 30]), "lease": rng.choice([None, None, "r"])}
        asking, left = ask(rng.randint(1, 9), **options), headroom_of([quota(rng.randint(0, 20))])
        room = room_for(asking, books)
        try:
            books = book(books, asking, f"g{step}", 0.0, left)
        except Refused:
            assert explainer(asking.request, left)(room) == refusal(asking.request, room, left)
        outer = per_card(share for each in books.grants if not each.reservation for share in each.devices)
        for card in books.cards:
            memory, compute = outer.get(card.uuid, (0, 0))
            assert (memory <= card.memory_mib, compute <= 100) == (True, True)
        assert sum(each.memory_mib for each in books.inside("r")) <= 6 * GI


def test_a_ledger_reads_back_as_it_was_written():
    times = {"granted_at": 1.5, "expires_at": 90.25, "idle_since": 3.0, "over_since": 4.0}
    books = ledger(
        [8, 16],
        reservation("r", 4, closing="Expired", stranded=True, priority=-3, yield_after=60),
        grant("inner", 2, compute=10, reservation="r", **times),
        nominations=(nomination("n", 8, "ab", victims=("r",)),),
        refusals=(Refusal(holder("stray"), "no room"),),
        closed="stopped",
    )
    assert Ledger.from_json(Ledger.to_json(books)) == books


@pytest.mark.parametrize(
    ("gib", "fraction"), [(80, "1.0"), (40, "0.5"), (8, "0.1"), (80 / 3, "0.3333"), (53.3333, "0.6666")]
)
def test_a_grant_reads_back_from_its_pods_annotations(gib, fraction):
    granted = grant("p", gib, "ab", granted_at=5.0)
    notes = to_annotations(granted, ledger([80, 80]), "vendor/gpu=", 0, False)["annotations"]
    assert (notes[GRANT_MEMORY_FRACTION], notes[GRANT_VISIBLE_DEVICES]) == (fraction, "vendor/gpu=a,vendor/gpu=b")
    written = {key: value for key, value in notes.items() if value}
    assert from_annotations(pod_body("p", annotations=written)) == granted
    assert from_annotations(pod_body("p", annotations=written, node="another")) is None


QUOTAS = {
    "an exact fit": ([quota(8, {"x": 2 * GI})], 6, "a"),
    "full": ([quota(8, {"x": 3 * GI})], 6, Reason.WAITING_FOR_QUOTA),
    "too small": ([quota(4)], 6, Reason.EXCEEDS_QUOTA),
    "the tightest of two": ([quota(80), quota(8, {"x": 3 * GI})], 6, Reason.WAITING_FOR_QUOTA),
    "out of leases": ([quota(leases=1, charges={"x": 1})], 1, Reason.WAITING_FOR_QUOTA),
    "no leases": ([quota(leases=0)], 1, Reason.EXCEEDS_QUOTA),
    "not swept": ([quota(80, swept=False)], 1, Reason.WAITING_FOR_QUOTA),
    "too many charges": ([quota(charges=dict.fromkeys(map(str, range(MAX_CHARGES)), 1))], 1, Reason.TOO_MANY_CHARGES),
    "the cards could never do": ([quota(4)], 9, Reason.NEVER_FITS),
}


@pytest.mark.parametrize(("quotas", "gib", "expected"), QUOTAS.values(), ids=QUOTAS)
def test_quotas(quotas, gib, expected):
    assert outcome(ROOMY, ask(gib), headroom_of(quotas)) == expected


def test_a_charge_counts_once_and_is_checked_even_if_a_sweep_added_it():
    cost = Cost(6 * GI, 1)
    assert quota(8).charged("x", cost).charged("x", cost).status.used_mib == 6 * GI
    with pytest.raises(Refused):
        quota(8, {"x": 6 * GI, "y": 6 * GI}).charged("y", cost)
