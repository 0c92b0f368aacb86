"""The node agent's pure rules: usage, adoption and the loading order."""

import pytest
from msgspec.structs import replace

from gpulease.model.card import Health
from gpulease.model.grant import Parking
from gpulease.model.ledger import Scope
from gpulease.rules.booking import fits_now
from gpulease.settings import Settings
from gpulease_device_plugin.cards.inventory import with_cards
from gpulease_device_plugin.grants.adoption import Claims, with_adopted
from gpulease_device_plugin.grants.serial import LoadingOrder
from gpulease_device_plugin.machine import CardReading, PodUse
from gpulease_device_plugin.usage.accounting import with_figures, with_verdicts
from tests.unit.builders import GI, ask, grant, holder, ledger, pod, reservation, shares


def reading(used_gib, pods, uuid="a"):
    uses = pods and {f"uid-{name}": PodUse(gib and int(gib * GI), True) for name, gib in pods.items()}
    return {uuid: CardReading(uuid, 0, "A100", 16 * GI, 16 * GI, used_mib=int(used_gib * GI), pods=uses)}


BOOKS = ledger([16, 16], grant("p", 4), reservation("r", 4), grant("inner", 2, reservation="r"))
USAGE = {
    "within the grants": (reading(5, {"p": 4, "inner": 1}), 0, []),
    "noise": (reading(4.25, {"p": 4}), 0, []),
    "a host process beside an unused grant": (reading(3, {}), 3, []),
    "a pod without a grant": (reading(3, {"stray": 3}), 3, []),
    "overuse": (reading(6, {"p": 6}), 2, ["p"]),
    "overuse that its reservation covers": (reading(3, {"inner": 3}), 0, ["inner"]),
    "processes unknown": (reading(10, None), 2, []),
    "one pod's use unknown": (reading(5, {"p": None}), 1, []),
    "another's card": (reading(1, {"p": 1}, "b"), 1, ["p"]),
}


@pytest.mark.parametrize(("readings", "unaccounted_gib", "offenders"), USAGE.values(), ids=USAGE)
def test_usage(readings, unaccounted_gib, offenders):
    books = with_verdicts(BOOKS, readings, 7.0)
    assert sum(card.unaccounted_mib for card in books.cards) == unaccounted_gib * GI
    assert [each.id for each in books.grants if each.over_since == 7.0] == offenders


@pytest.mark.parametrize(("then_gib", "written_gib"), [(3.0625, 3.0625), (2.875, 3), (2.5, 2.5), (0.1, 0)])
def test_unaccounted_memory_rises_at_once_and_falls_in_notable_steps(then_gib, written_gib):
    books = with_verdicts(with_verdicts(BOOKS, reading(3, {}), 0), reading(then_gib, {}), 0)
    assert books.cards[0].unaccounted_mib == written_gib * GI


def test_an_excess_keeps_its_age_from_probe_to_probe():
    books, readings = BOOKS, reading(9, {"p": 9})
    for now in (1.0, 2.0):
        books = with_verdicts(with_cards(books, list(readings.values())), readings, now, [books.grants[0].holder])
    assert [(excess.memory_mib, excess.since) for excess in books.cards[0].excess] == [(5 * GI, 1.0)]


def test_a_small_change_in_use_changes_no_figure():
    books = with_figures(BOOKS, reading(3, {"p": 3}))
    assert books.grant("p").devices[0].used_mib == 3 * GI
    assert with_figures(books, reading(3.1, {"p": 3.1})) == books


def test_a_card_that_vanishes_or_fails_keeps_its_size_while_it_has_grants():
    assert [(card.uuid, card.health) for card in with_cards(BOOKS, []).cards] == [("a", Health.FAILED)]
    lost = CardReading("a", 0, "", 0, 0, Health.FAILED, "lost")
    assert with_cards(BOOKS, [lost]).cards[0].memory_mib == 16 * GI


@pytest.mark.parametrize(
    ("claimed", "refusal"),
    [
        (grant("new", 8), None),
        (grant("new", 2, reservation="r"), None),
        (grant("new", 9), "no room"),
        (grant("new", 1, compute=100), None),
        (grant("new", 1, compute=1, reservation="r"), "no room"),
        (grant("new", 3, reservation="r"), "no room"),
        (grant("new", 1, "z"), "no card z"),
        (grant("new", 1, reservation="gone"), None),
        (grant("new", 9, reservation="gone"), "reservation is gone"),
        (replace(grant("new", 1), id="p"), "another holder"),
        (None, "without a grant"),
    ],
)
def test_adoption(claimed, refusal):
    books = with_adopted(BOOKS, Claims(pods=[(holder("new"), claimed)]), 0)
    assert (books.grant("new") is None, len(books.refusals)) == (bool(refusal), bool(refusal))
    assert all(refusal in each.message for each in books.refusals)


@pytest.mark.parametrize(("compute", "adopted"), [(20, True), (90, False)])
def test_adoption_keeps_to_a_reservations_compute_as_booking_does(compute, adopted):
    books = ledger([16], replace(reservation("r", 8), devices=shares(8, compute=20)))
    claims = Claims(pods=[(holder("new"), grant("new", 1, compute=compute, reservation="r"))])
    assert (
        bool(with_adopted(books, claims, 0).grant("new"))
        == fits_now(ask(1, compute=compute, lease="r"), books)
        == adopted
    )


def test_adoption_takes_no_notice_of_cordons_and_unaccounted_memory():
    books = ledger([16], cordon=Scope(node=True))
    books = replace(books, cards=(replace(books.cards[0], unaccounted_mib=16 * GI),))
    assert with_adopted(books, Claims(pods=[(holder("new"), grant("new", 16))]), 0).grant("new")


def test_a_pod_that_may_have_been_parked_before_its_start_is_adopted_last():
    older, running = grant("older", 12, parking=Parking(), granted_at=1), grant("running", 12, granted_at=2)
    claims = Claims(pods=[(older.holder, older), (running.holder, running)], unstarted={older.holder.uid})
    assert with_adopted(ledger([16]), claims, 0).grants == (running,)


def test_the_loading_order():
    serial = {"gpulease.io/serial-start": "true"}
    books = ledger([16, 16], grant("first", 1), grant("serial", 1), grant("later", 1), grant("apart", 1, "b"))
    pods = {}
    order = LoadingOrder(Settings(serial_start_timeout=600), now=0)

    def blocker(name, now, **options):
        asking = pods[f"uid-{name}"] = pod(name, ready=False, **options)
        found = order.ask(asking, pods, books, now)
        return found and found.name

    assert blocker("first", 1) is None
    assert blocker("serial", 2, annotations=serial) == "first"
    assert blocker("later", 3) == "serial"
    assert blocker("apart", 4, annotations=serial) is None
    assert blocker("first", 5) is None  # its second container
    pods["uid-first"] = pod("first", version=2)
    assert blocker("later", 6) == "serial"
    assert blocker("serial", 7, annotations=serial) is None
    assert blocker("later", 606) == "serial"
    assert blocker("later", 607) is None
