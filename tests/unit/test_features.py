"""A pod that asks for the cap or for parking goes only where that is offered, and any other takes what it finds.

The scheduler's caches and its cycle are in scheduling/test_features.py, and admission is in test_webhook_cap.py.
"""

import pytest
from msgspec.structs import replace

from gpulease.model import lease_status, names
from gpulease.model.account import UNLIMITED
from gpulease.model.card import Card, Instance, SelfTest
from gpulease.model.demands import Demands
from gpulease.model.gang import Member
from gpulease.model.grant import Library, Parking, ParkState
from gpulease.model.grant_annotations import from_annotations, size_annotations, to_annotations
from gpulease.model.ledger import Ledger
from gpulease.model.pod import Pod
from gpulease.model.reasons import Reason, Refused, failure_text
from gpulease.model.scheduler_message import explain_scheduler_message
from gpulease.rules import amending
from gpulease.rules.booking import book, book_places, parking_obstacle, room_for
from gpulease_cli.why.features import not_offered_lines
from gpulease_device_plugin.capping.limits import NO_LIMIT_MIB, limits_of
from tests.unit.builders import GI, ask, grant, holder, lease, ledger, pod, pod_body, reservation

CAP, BOTH = ("cap",), ("cap", "park")
INSTANCE = Card("MIG-a", 100, "A100 MIG 1g.10gb", 10 * GI, 10 * GI, instance=Instance("parent", "1g.10gb", 80 * GI))
GOOD, WITHOUT_PARKING = ledger([80], features=BOTH), ledger([80], features=CAP)
FAILED = ledger([80], self_tests=(SelfTest("999", "A100", "b", 0, True, "it got past the limit", "it needs the cap"),))
SLICED, MIXED = replace(GOOD, cards=(INSTANCE,)), replace(GOOD, cards=(*GOOD.cards, INSTANCE))


def with_reservation(books, **fields):
    return books.with_grant(reservation("desk", 8, **fields))


@pytest.mark.parametrize(
    ("annotations", "needs"),
    [
        ({}, ()),
        ({"gpulease.io/cap": "false"}, ()),
        ({"gpulease.io/cap": "true"}, CAP),
        ({"gpulease.io/park": "true"}, BOTH),
        ({"gpulease.io/park": "true", "gpulease.io/lease": "desk"}, CAP),
        ({"gpulease.io/park": "true", names.GRANT_GANG: "gang"}, CAP),
        ({"gpulease.io/cap": "true", names.GRANT_DEFAULTS: "cap"}, ()),
        ({"gpulease.io/cap": "true", "gpulease.io/park": "true", names.GRANT_DEFAULTS: "park"}, CAP),
        ({"gpulease.io/cap": "true", "gpulease.io/park": "true", names.GRANT_DEFAULTS: "cap"}, BOTH),
    ],
)
def test_a_pod_needs_only_what_it_asks_for_itself(annotations, needs):
    assert pod("p", annotations=annotations).request.needs == needs


# The ledger and the request; then the card that is booked, or the reason.
BOOKINGS = {
    "both are offered": (GOOD, ask(4, needs=BOTH), "a"),
    "the cap alone is enough": (WITHOUT_PARKING, ask(4, needs=CAP), "a"),
    "no parking": (WITHOUT_PARKING, ask(4, needs=BOTH), Reason.NOT_OFFERED),
    "no cap": (FAILED, ask(4, needs=CAP), Reason.NOT_OFFERED),
    "a default goes anywhere": (FAILED, ask(4, cap=True, park=True), "a"),
    "an instance is the tightest fit": (MIXED, ask(4), "MIG-a"),
    "and is passed over for the cap": (MIXED, ask(4, needs=CAP), "a"),
    "only instances": (SLICED, ask(4, needs=CAP), Reason.NOT_OFFERED),
    "too large anyway": (FAILED, ask(81, needs=CAP), Reason.NEVER_FITS),
    "the wrong model anyway": (FAILED, ask(4, needs=CAP, models=("T4",)), Reason.NO_MATCHING_GPU),
    "inside a reservation": (with_reservation(WITHOUT_PARKING), ask(4, needs=CAP, lease="desk"), "a"),
    "inside one without the cap": (with_reservation(FAILED), ask(4, needs=CAP, lease="desk"), Reason.NOT_OFFERED),
}


@pytest.mark.parametrize(("books", "asker", "expected"), BOOKINGS.values(), ids=BOOKINGS)
def test_what_is_booked(books, asker, expected):
    try:
        outcome = book(books, asker, "new", 0).grant("new").devices[0].uuid
    except Refused as refusal:
        outcome = refusal.reason
    assert outcome == expected


def test_a_gang_is_not_booked_on_a_node_that_has_lost_the_cap_since_it_was_seated():
    member = Member(holder("m"), ask(4, needs=CAP).request, Demands((), {}, (), ()))
    gang, places = replace(ask(), members=(member,)), [reservation("place", 4, gang=2)]
    assert book_places(ledger([8], features=("gang", "cap")), gang, places).grant("place")
    with pytest.raises(Refused):
        book_places(ledger([8], features=("gang",)), gang, places)


def test_a_grant_grows_and_wakes_on_a_node_that_has_lost_its_features():
    running = grant("running", 4, library=Library.CAPS)
    parked = grant("parked", 0, parking=Parking(ParkState.PARKED, sizes=(8 * GI,), wake_at=1.0))
    books = replace(FAILED, grants=(running, parked))
    for seen in books.grants:
        assert amending.begun(books, seen, (8 * GI,), "x", 0, UNLIMITED).grant(seen.id).booked == (8 * GI,)


def test_the_lease_says_that_a_feature_is_not_offered():
    refusals = " ".join(map(failure_text, (Reason.WAITING_FOR_RESERVATION, Reason.NOT_OFFERED)))
    status = lease_status.pending_status(lease(), *explain_scheduler_message(refusals), 0)
    assert (status.reason, status.conditions[0].reason) == ("NotOffered", "NotOffered")
    assert "asks for the cap or for parking" in status.message


@pytest.mark.parametrize(
    ("books", "asker", "lines"),
    [
        (GOOD, ask(4, needs=BOTH), []),
        (FAILED, ask(4), []),
        (FAILED, ask(81, needs=CAP), []),
        (FAILED, ask(4, needs=BOTH), ["Not on node, because the node's self-test of the cap failed: it got past"]),
        (WITHOUT_PARKING, ask(4, needs=BOTH), ["Not on node, because parking.enabled is off"]),
        (SLICED, ask(4, needs=CAP), ["Not on node, because a MIG instance has neither"]),
        (MIXED, ask(4, needs=CAP), ["Not on the MIG instances of node, because"]),
    ],
)
def test_why_names_only_the_nodes_that_would_otherwise_do(books, asker, lines):
    said = not_offered_lines(asker.request, [(books, room_for(asker, books))])
    assert [line[: len(start)] for line, start in zip(said, lines, strict=True)] == lines


CAPPED, YIELDING = {names.GRANT_WANTS_LIBRARY: "cap"}, {names.GRANT_WANTS_LIBRARY: "idleness"}
YIELDS, INSIDE = {"gpulease.io/yield-when-idle": "1m"}, {"gpulease.io/lease": "desk"}
OF_GRANT, OF_CARD = ("1.0", "1.0"), ("0.05", "0.1")
# The ledger and the pod's annotations; then the library, a part of why it is uncapped, and the fraction that the pod
# gets for 4Gi, and for 8Gi after a resize.
LIBRARIES = {
    "capped": (GOOD, CAPPED, Library.CAPS, "", OF_GRANT),
    "capped and yielding": (GOOD, CAPPED | YIELDS, Library.CAPS, "", OF_GRANT),
    "a failed self-test": (FAILED, CAPPED, Library.ABSENT, "it got past the limit", OF_CARD),
    "no library": (ledger([80]), CAPPED, Library.ABSENT, "no usable library", OF_CARD),
    "an instance": (SLICED, CAPPED, Library.ABSENT, "MIG instance", ("0.4", "0.8")),
    "a sandbox": (GOOD, CAPPED | {names.GRANT_SANDBOXED: "true"}, Library.ABSENT, "sandboxed runtime", OF_CARD),
    "it only yields": (GOOD, YIELDING | YIELDS, Library.WATCHES, "", OF_CARD),
    "it yields where there is no library": (ledger([80]), YIELDING | YIELDS, Library.ABSENT, "no usable", OF_CARD),
    "its reservation yields": (with_reservation(GOOD, yield_after=60), YIELDING | INSIDE, Library.WATCHES, "", OF_CARD),
    "its reservation does not": (with_reservation(GOOD), YIELDING | YIELDS | INSIDE, Library.ABSENT, "", OF_CARD),
}


@pytest.mark.parametrize(("books", "marks", "library", "why", "fractions"), LIBRARIES.values(), ids=LIBRARIES)
def test_the_library_is_decided_once(books, marks, library, why, fractions):
    annotations = marks | {"gpulease.io/memory": "4Gi"}
    books = book(books, pod("p", annotations=annotations).ask, "p", 5)
    booked = Ledger.from_json(Ledger.to_json(books)).grant("p")
    assert (booked.library, bool(booked.uncapped)) == (library, bool(why)) and why in booked.uncapped

    written = to_annotations(booked, books, "", 0, capped=True)["annotations"]
    adopted = from_annotations(pod_body("p", annotations=annotations | {k: v for k, v in written.items() if v}))
    assert adopted == booked

    opposite = replace(books, features=() if books.features else BOTH)
    grown = replace(adopted, devices=adopted.booking([8 * GI]))
    after_resize = size_annotations(grown, opposite, 0, capped=True)
    assert (written[names.GRANT_CAPPED_FRACTION], after_resize[names.GRANT_CAPPED_FRACTION]) == fractions
    assert list(limits_of(grown).values()) == [NO_LIMIT_MIB if library is Library.WATCHES else 8 * GI]


def test_a_pod_that_the_last_release_admitted_with_a_capped_slot_is_capped():
    body = pod_body("p")
    body["spec"]["containers"] = [{"name": "main", "resources": {"limits": {names.CAPPED_SLOT_RESOURCE: "1"}}}]
    asker = Pod.from_json(body).ask
    assert book(GOOD, asker, "p", 0).grant("p").library is Library.CAPS


def test_a_pod_that_started_uncapped_cannot_be_parked_once_its_node_has_recovered():
    asker = replace(ask(4, park=True), wants_library=names.FOR_CAP)
    books = book(FAILED, asker, "p", 0)
    assert "self-test of parking failed" in books.grant("p").parking.obstacle
    assert "started without the cap" in parking_obstacle(replace(books, features=BOTH), books.grant("p"))
