"""The count beside the driver's figure, and what a shrink frees."""

import pytest
from msgspec.structs import replace

from gpulease.model.grant import Amendment
from gpulease_device_plugin.capping.limits import Capping
from gpulease_device_plugin.machine import CardReading, PodUse, ProbeFailed
from tests.unit.builders import GI, grant, ledger

SHRUNK = ledger([8], grant("p", 6, amendment=Amendment("x", (2 * GI,))))


class Node:
    available = True

    def __init__(self):
        self.limits, self.counts, self.capping = {}, [], Capping(self)

    def set_limits(self, grant_id, limits, maxima):
        self.limits[grant_id] = limits

    def refusals(self, grant_id):
        return 0

    def counted(self, grant_id):
        if (mib := self.counts.pop(0)) == "unreadable":
            raise ProbeFailed(mib)
        return None if mib is None else {"a": mib}

    def probe(self, books, counts, seen):
        self.counts = list(counts)
        self.capping.follow(books)
        pods = None if seen is None else {"uid-p": PodUse(seen, True)}
        self.capping.compare(self.capping.count(), {"a": CardReading("a", 0, "", 0, 0, pods=pods, driver="999.1")})
        return self.capping.applied(books, 50)


@pytest.mark.parametrize(
    ("probes", "bypassed"),
    [
        ([((500, 500), 500)] * 2, False),
        ([((500, 500), 900)] * 2, True),
        ([((500, 900), 900), ((900, 500), 900)], False),
        ([((500, 500), 500), ((0, 0), 500)], False),
        ([((None, None), 900)] * 2, False),
        ([(("unreadable", "unreadable"), 900)] * 2, True),
        ([((0, 0), 900)] * 2 + [((0, 0), None)], True),
        ([((0, 0), 900)] * 2 + [((900, 900), 900)], False),
    ],
    ids=["equal", "more", "it moved", "ending", "uncapped", "unreadable", "no reading", "equal again"],
)
def test_a_bypass(probes, bypassed):
    node, books = Node(), ledger([8], grant("p", 6))
    for counts, seen in probes:
        books = node.probe(books, counts, seen)
    assert (books.grants[0].bypassed_since, "driver 999.1" in books.grants[0].bypass) == (
        50 if bypassed else None,
        bypassed,
    )


@pytest.mark.parametrize(
    ("counts", "seen", "booked_mib"),
    [
        ((GI, GI), GI, 2 * GI),
        ((3 * GI, 3 * GI), GI, 3 * GI),
        ((GI, GI), 4 * GI, 4 * GI),
        ((GI, GI), None, 2 * GI),
        ((None, None), 7 * GI, 6 * GI),
        ((None, None), None, 6 * GI),
        (("unreadable", GI), GI, 6 * GI),
    ],
)
def test_a_shrink_frees_only_what_is_known_to_be_free(counts, seen, booked_mib):
    node = Node()
    (after,) = node.probe(SHRUNK, counts, seen).grants
    assert (after.booked, after.sizes, node.limits) == ((booked_mib,), (2 * GI,), {"p": {"a": 2 * GI}})
    assert (after.amendment is None) == (booked_mib == 2 * GI)


def test_a_measurement_applies_only_to_the_amendment_that_it_was_made_under():
    node = Node()
    node.probe(SHRUNK, (0, 0), 0)
    later = SHRUNK.changed("p", amendment=replace(SHRUNK.grants[0].amendment, id="y"))
    assert node.capping.applied(later, 60) == later
