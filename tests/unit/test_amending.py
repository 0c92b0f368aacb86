"""Resizing: what a size comes to, what refuses it, and the ledger at each step."""

import contextlib
import random

import pytest
from msgspec.structs import replace

from gpulease.model.account import UNLIMITED, Cost
from gpulease.model.ledger import Ledger, Scope
from gpulease.model.reasons import Reason, Refused
from gpulease.model.request import Request
from gpulease.rules import amending
from gpulease.rules.booking import fits_now
from gpulease_operator.accounts.corrections import AccountFacts, decide_corrections
from tests.unit.builders import GI, ask, grant, ledger, nomination, quota, reservation, snapshot_of

BOOKS = ledger([40], grant("p", 30))
INSIDE = ledger([40], reservation("r", 10), grant("p", 4, reservation="r"), grant("q", 4, reservation="r"))


def begin(books, gib, name="x", of="p"):
    return amending.begun(books, books.grant(of), (gib * GI,), name, 0, UNLIMITED)


@pytest.mark.parametrize(
    ("books", "gib", "quotas", "reason"),
    [
        (BOOKS, 40, [], None),
        (BOOKS, 41, [], Reason.NEVER_FITS),
        (BOOKS.with_grant(grant("q", 5)), 36, [], Reason.WAITING_FOR_MEMORY),
        (replace(BOOKS, nominations=(nomination("n", 5),)), 36, [], Reason.WAITING_FOR_MEMORY),
        (replace(BOOKS, nominations=(nomination("n", 5, priority=-1),)), 36, [], None),
        (replace(BOOKS, cordon=Scope(node=True)), 36, [], Reason.GPUS_UNAVAILABLE),
        (replace(BOOKS, cordon=Scope(node=True)), 20, [quota(1, {"p": 30 * GI})], None),
        (BOOKS, 36, [quota(36, {"p": 30 * GI}, leases=1)], None),
        (BOOKS, 36, [quota(36, {"p": 30 * GI, "q": 1})], Reason.WAITING_FOR_QUOTA),
        (BOOKS, 36, [quota(35, {"p": 30 * GI})], Reason.EXCEEDS_QUOTA),
        (INSIDE, 6, [quota(1)], None),
        (INSIDE, 7, [], Reason.WAITING_FOR_MEMORY),
        (INSIDE, 11, [], Reason.EXCEEDS_RESERVATION),
    ],
)
def test_a_refusal(books, gib, quotas, reason):
    growth = amending.growth_ask(books, books.grant("p"), (gib * GI,), 0)
    left = snapshot_of(quotas=quotas).headroom(growth) if growth else UNLIMITED
    assert amending.refusal(books, books.grant("p"), (gib * GI,), left) == reason


def test_a_percentage_is_of_each_card():
    books = ledger([8, 16], grant("p", 6, "ab"))
    assert amending.target_of(Request(memory_percent=50), books, books.grant("p")) == (4 * GI, 8 * GI)


def test_a_growth_is_booked_at_once_and_allowed_only_when_it_is_committed():
    booked = begin(BOOKS, 36)
    assert (booked.grant("p").booked, booked.grant("p").sizes) == ((36 * GI,), (30 * GI,))
    assert Ledger.from_json(Ledger.to_json(booked)).grants == booked.grants
    assert begin(booked, 38, "y") == amending.decided(booked, "p", "y", committed=False) == booked
    assert amending.decided(booked, "p", "x", committed=False) == BOOKS
    assert amending.decided(booked, "p", "x", committed=True) == ledger([40], grant("p", 36))


def test_a_reservation_takes_no_pod_beyond_its_new_size_and_stays_as_large_as_those_inside():
    shrunk = amending.decided(begin(INSIDE, 6, of="r"), "r", "x", committed=True)
    assert fits_now(ask(1, lease="r"), INSIDE) and not fits_now(ask(1, lease="r"), shrunk)
    assert amending.lowered(shrunk, shrunk.grant("r"), {}).grant("r").booked == (8 * GI,)
    assert amending.lowered(shrunk.without("q"), shrunk.grant("r"), {}).grant("r") == reservation("r", 6)


@pytest.mark.parametrize("seed", range(20))
def test_no_order_of_steps_books_less_than_is_allowed_or_used_or_more_than_the_card(seed):
    rng, books, measured = random.Random(seed), ledger([16], grant("p", 4), grant("q", 4)), []
    used = {"p": 0, "q": 0}
    for step in range(300):
        key, some_id = rng.choice("pq"), str(step - rng.randrange(6))
        own = books.grant(key)
        match rng.randrange(5):
            case 0:
                with contextlib.suppress(Refused):
                    books = begin(books, rng.randint(1, 14), str(step), key)
            case 1:
                books = amending.decided(books, key, some_id, committed=rng.random() < 0.6)
            case 2:
                used[key] = rng.randint(0, max(used[key], own.sizes[0]))
            case 3:
                measured.append((own, {"a": used[key]}))
            case 4 if measured:
                books = amending.lowered(books, *rng.choice(measured[-4:]))
        assert books.booked["a"][0] <= 16 * GI
        assert all(each.booked[0] >= max(each.sizes[0], used[each.id]) for each in books.grants)


def test_a_growths_charge_never_lowers_one_and_always_changes_the_quota():
    stale = quota(40, {"p": 38 * GI})
    assert stale.charged_for_growth("p", Cost(36 * GI, 1), "x") == stale.with_status(amendment_id="x")
    with pytest.raises(Refused):
        quota(40, {"p": 30 * GI, "q": 5 * GI}).charged_for_growth("p", Cost(36 * GI, 1), "x")


@pytest.mark.parametrize(
    ("charged", "booked", "undecided", "after"), [(8, 4, False, 4), (4, 8, False, 8), (4, 8, True, 4), (9, 8, True, 8)]
)
def test_the_sweep_corrects_an_amount_unless_an_attempt_is_about_to(charged, booked, undecided, after):
    judged = quota(charges={"p": charged})
    corrections = decide_corrections(
        AccountFacts(judged, {"p": booked}, 0, 30, amounts={"p": booked}, undecided={"p"} if undecided else set())
    )
    assert corrections.applied(judged, judged).charges == {"p": after}
    assert corrections.applied(replace(judged, version=2), judged).charges == {"p": charged}
