"""An elastic grant's bounds, wishes and trims, and what its pod is told."""

import pytest
from msgspec.structs import replace

from gpulease.model.account import UNLIMITED
from gpulease.model.grant import Elastic, Library, Parking
from gpulease.model.grant_annotations import size_annotations
from gpulease.model.names import GRANT_CAPPED_FRACTION, GRANT_MEMORY_FRACTION
from gpulease.model.parsing import request_from_annotations
from gpulease.model.reasons import Reason
from gpulease.model.request import InvalidRequest
from gpulease.rules import amending, elastic, parking
from gpulease_device_plugin.machine import Use
from gpulease_device_plugin.usage.peaks import Peaks
from tests.unit.builders import GI, grant, lease, ledger

OFFERS = {"features": ("cap", "park", "elastic")}


def notebook(gib=4, **wish):
    return grant("p", gib, elastic=Elastic((4 * GI,), (40 * GI,), **wish), parking=Parking())


def request(**terms):
    return request_from_annotations({f"gpulease.io/{key.replace('_', '-')}": value for key, value in terms.items()})


@pytest.mark.parametrize(
    ("terms", "admitted_gib", "expected"),
    [
        ({"memory": "4Gi", "max_memory": "40Gi"}, 0, (4, 40)),
        ({"memory": "5%", "max_memory": "100%"}, 0, (4, 80)),
        ({"memory": "4Gi", "max_memory": "500Gi"}, 0, (4, 80)),
        ({"memory": "60Gi", "max_memory": "50%"}, 0, (60, 60)),
        ({"memory": "4Gi", "max_memory": "40Gi"}, 4, (4, 4)),
    ],
)
def test_the_bounds(terms, admitted_gib, expected):
    bounds = elastic.bounds_of(request(**terms), ledger([80], **OFFERS), grant("p", 4, admitted_mib=admitted_gib * GI))
    assert (*bounds.certain, *bounds.maximum) == tuple(gib * GI for gib in expected)


@pytest.mark.parametrize(
    ("terms", "complaint"),
    [
        ({"gpus": "1", "max_memory": "8Gi"}, "needs memory too"),
        ({"memory": "9Gi", "max_memory": "8Gi"}, "less than memory"),
    ],
)
def test_a_maximum_that_makes_no_sense_is_refused(terms, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        request(**terms)


def test_a_load_of_20_gib_takes_few_steps():
    size, steps = 4 * GI, 0
    while size < 24 * GI:
        (size,), steps = next(elastic.steps_ahead(notebook(size / GI), (size + 2,))), steps + 1
    assert steps <= 7 and size < 32 * GI


def test_a_wish_ends_with_the_amendment_that_meets_it_and_a_late_refusal_changes_nothing():
    asked = elastic.held(ledger([80], notebook()), "p", "a", 9 * GI, 5.0)
    seen = asked.grant("p")
    assert seen.holds_a_call and not parking.can_start_parking(seen)
    assert amending.wanted_sizes(None, asked, seen) == (9 * GI,)
    begun = amending.begun(asked, seen, (12 * GI,), "one", 6.0, UNLIMITED)
    grown = amending.decided(begun, "p", "one", committed=True)
    assert [elastic.refused(books, seen, "full") for books in (begun, grown)] == [begun, grown]
    assert amending.decided(begun, "p", "one", committed=False).grant("p").holds_a_call
    assert amending.wanted_sizes(None, grown, grown.grant("p")) == (12 * GI,)
    assert not elastic.refused(asked, seen, "full").grant("p").holds_a_call


@pytest.mark.parametrize(
    ("size_gib", "used_mib", "expected_mib"),
    [(30, 10_000, 10_240), (30, 100, 4096), (10, 10_000, 10_240), (10, 10_240, 10_240), (4.1, 0, 4096), (4, 0, 4096)],
)
def test_a_trim_leaves_a_little_to_spare_and_then_rests(size_gib, used_mib, expected_mib):
    books = ledger([80], notebook(size_gib))
    asked = elastic.trimmed(books, books.grant("p"), {"a": used_mib})
    assert amending.wanted_sizes(None, asked, asked.grant("p")) == (expected_mib,)
    settled = ledger([80], notebook(expected_mib / GI))
    assert elastic.trimmed(settled, settled.grant("p"), {"a": used_mib}) is settled


def parked(own, needed_mib):
    books = parking.start_parking(ledger([80], own), own, "one", Reason.YIELDED, "", 1.0)
    return parking.parked(books, books.grant("p"), 2.0, needed_mib=needed_mib)


@pytest.mark.parametrize(("copied", "expected"), [({"a": 10_000}, 10_240), ({}, 4 * GI), (None, 30 * GI)])
def test_it_wakes_at_the_size_of_its_copy(copied, expected):
    assert parked(notebook(30), copied).grant("p").parking.sizes == (expected,)


@pytest.mark.parametrize(("memory", "expected"), [("12Gi", 12), ("2Gi", 10), ("60Gi", 60), ("90Gi", 30)])
def test_a_parked_pod_is_resized_within_its_copy_and_its_card(memory, expected):
    books = parked(grant("p", 30, parking=Parking()), {"a": 10_000})
    resized = lease(memory=memory, resizeTime="2026-01-01T00:00:00Z", status={"grantId": "p"})
    assert amending.parked_sizes(resized, books, books.grant("p"), UNLIMITED) == (expected * GI,)


def test_the_fraction_stays_within_what_is_certain():
    told = size_annotations(replace(notebook(30), library=Library.CAPS), ledger([80]), 1024, capped=True)
    assert (told[GRANT_CAPPED_FRACTION], told[GRANT_MEMORY_FRACTION]) == ("0.075", "0.0375")


class Counts:
    """A pod's `Caps`, as far as `Peaks` reads them."""

    mib = 0

    def use(self, grant_id, highest):
        return Use({"a": self.mib}, {"a": self.mib})


def test_room_goes_back_a_minute_after_its_last_use_and_the_peak_stays():
    counts, books, asked_at = Counts(), ledger([80], notebook(30)), []
    peaks = Peaks(counts)
    for now in range(0, 200, 5):
        counts.mib = 30 * GI - 100 if now in (0, 50) else 1000
        peaks.record(books, now)
        asked_at += [now] * bool(peaks.with_trims(books).grant("p").elastic.wanted)
    assert asked_at[0] == 110 and peaks.with_peaks(books).grant("p").peak_mib == 30 * GI - 100
