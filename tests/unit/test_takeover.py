"""A reservation that comes back from a backup takes over the pods that ran inside the lost one."""

import pytest
from msgspec.structs import replace

from gpulease.model.account import UNLIMITED
from gpulease.model.shares import LEASE
from gpulease.rules.booking import book, can_take_over
from gpulease_device_plugin.grants.adoption import Claims, with_adopted
from tests.unit.builders import GI, ask, grant, holder, ledger, quota, reservation, shares, snapshot_of

INNER = grant("p", 2, "b", reservation="old"), grant("q", 3, "b", reservation="old")
ORPHANED = ledger([8, 8], reservation("old", 5, "b", closing="GrantLost"), *INNER)


def heir(gib, **request):
    return replace(ask(gib, **request), holder=holder("desk", LEASE), replaces="old")


def adopted(books, *grants):
    names = {each.holder.uid: "desk" for each in grants}
    return with_adopted(books, Claims([], [(each.holder, each) for each in grants], names), 50)


def test_it_goes_to_the_cards_of_the_pods():
    booked = book(ORPHANED, heir(8), "new", 0)
    assert booked.grant("new").devices == shares(8, "b") and booked.grant("old") is None
    assert [each.id for each in booked.inside("new")] == ["p", "q"]


@pytest.mark.parametrize(
    ("books", "asking"),
    [
        (ORPHANED, heir(4)),
        (ORPHANED, heir(8, uuids=("a",))),
        (ORPHANED.with_grant(grant("neighbour", 1, "b")), heir(8)),
        (ORPHANED.changed("old", closing="Expired"), heir(8)),
        (ORPHANED.changed("old", closing=""), heir(8)),
    ],
    ids=["too small", "another card", "no room to grow", "ending", "not lost"],
)
def test_it_cannot(books, asking):
    assert not can_take_over(asking, books, UNLIMITED)


@pytest.mark.parametrize(("others_gib", "allowed"), [(0, True), (1, False)])
def test_the_charge_of_the_lost_one_is_its_own(others_gib, allowed):
    left = snapshot_of(quotas=[quota(8, {"old": 5 * GI, "other": others_gib * GI})]).headroom(heir(8))
    assert can_take_over(heir(8), ORPHANED, left) == allowed


def test_a_failed_takeover_leaves_the_pods_running():
    undone = book(ORPHANED, heir(8), "new", 0).orphaning("new", 60)
    assert undone.grant("new").orphaned and len(undone.inside("new")) == 2


def test_pods_whose_reservation_is_lost_are_adopted_into_an_orphaned_one():
    books = adopted(ledger([8, 8]), *INNER)
    (outer,) = books.outer_grants
    assert (outer.orphaned, outer.granted_at, outer.devices, outer.holder.name) == (True, 50, shares(5, "b"), "desk")
    assert books.inside("old") == INNER and not books.refusals


def test_only_as_far_as_the_card_has_room():
    books = adopted(ledger([8, 8], grant("neighbour", 4, "b")), *INNER)
    assert books.grant("old").devices == shares(2, "b") and [each.holder.name for each in books.refusals] == ["q"]


def test_an_ending_reservation_is_adopted_only_while_a_pod_is_inside():
    emptied, ending = reservation("emptied", 8, "a", closing="Expired"), reservation("old", 5, "b", closing="Expired")
    pods = [(each.holder, each) for each in (*INNER, grant("successor", 8, "a"))]
    books = with_adopted(ledger([8, 8]), Claims([emptied, ending], pods), 50)
    assert {each.id for each in books.grants} == {"old", "p", "q", "successor"}
    assert books.grant("old").closing == "Expired" and not books.refusals


def test_pods_that_were_taken_over_are_adopted_into_the_new_reservation():
    books = adopted(ledger([8, 8], replace(reservation("desk", 8, "b"), id="new")), *INNER)
    assert len(books.inside("new")) == 2 and len(books.outer_grants) == 1
