"""Whose excess the node records, and who must go for it."""

import pytest
from msgspec.structs import replace

from gpulease.model.card import Excess
from gpulease.model.ledger import Ledger
from gpulease.rules.overuse import offences
from gpulease.settings import Settings
from gpulease_device_plugin.machine import CardReading, PodUse
from gpulease_device_plugin.usage.accounting import answerable_pods, with_verdicts
from tests.unit.builders import GI, grant, holder, ledger, pod, reservation, shares

INSIDE = reservation("r", 8), grant("p", 2, reservation="r"), grant("q", 4, reservation="r")


def measured(grants, host_gib=0, **used_gib):
    """A card of 16Gi, after a probe."""
    pods = {f"uid-{name}": PodUse(int(gib * GI), True) for name, gib in used_gib.items()}
    used_mib = int((host_gib + sum(used_gib.values())) * GI)
    reading = CardReading("a", 0, "A100", 16 * GI, 16 * GI, used_mib=used_mib, pods=pods)
    return with_verdicts(ledger([16], *grants), {"a": reading}, 5.0, map(holder, used_gib))


@pytest.mark.parametrize(
    ("books", "excess_gib", "unaccounted_gib"),
    [
        (measured([grant("p", 4)], p=4.1), {}, 0),
        (measured([grant("p", 4)], 1, p=6, stray=3), {"p": 2, "stray": 3}, 6),
        (measured([grant("p", 4, "b")], p=1), {"p": 1}, 1),
        (measured(INSIDE, p=4, q=0), {}, 0),
        (measured(INSIDE, p=7, q=0), {"p": 3}, 3),
    ],
)
def test_whose_excess_is_recorded(books, excess_gib, unaccounted_gib):
    (card,) = books.cards
    assert card.excess == tuple(Excess(holder(name), gib * GI, 5.0) for name, gib in excess_gib.items())
    assert card.unaccounted_mib == unaccounted_gib * GI and Ledger.from_json(Ledger.to_json(books)) == books


CASES = {
    "it takes only free room": (measured([grant("p", 4), grant("q", 4)], p=12), 0, [], []),
    "it takes booked room": (measured([grant("p", 4), grant("q", 4)], p=13), 0, [], ["p"]),
    "that booking is on its way out": (measured([grant("p", 4), grant("q", 4)], p=13), 0, ["q"], []),
    "nobody else has booked": (measured([grant("p", 4)], 2, p=15), 0, [], []),
    "the largest is enough": (measured([grant("p", 2), grant("q", 2), grant("r", 8)], p=3, q=7), 0, [], ["q"]),
    "it takes both": (measured([grant("r", 14)], p=3, q=4), 0, [], ["q", "p"]),
    "one is going already": (measured([grant("p", 2), grant("q", 2), grant("r", 8)], p=3, q=7), 0, ["q"], []),
    "a waiter fits beside it": (measured([grant("p", 4)], p=8), 8, [], []),
    "a waiter needs its excess": (measured([grant("p", 4)], p=9), 8, [], ["p"]),
    "a waiter's victim is enough": (measured([grant("p", 4), grant("v", 6)], p=8), 8, ["v"], []),
}


@pytest.mark.parametrize("name", CASES)
def test_who_must_go(name):
    books, wanted_gib, going, expected = CASES[name]
    found = offences(books, shares(wanted_gib), [holder(each).uid for each in going])
    assert [offence.excess.holder.name for offence in found.values()] == expected


def test_which_pods_answer_for_their_use():
    def unmanaged(name, namespace="team", **fields):
        return replace(pod(name), holder=holder(name, namespace=namespace), request=None, **fields)

    pods = [
        unmanaged("stray"),
        unmanaged("exporter", "gpu-operator"),
        unmanaged("plugin", "gpulease-system"),
        unmanaged("of-nvidia", rival_resources=("nvidia.com/gpu",)),
        pod("to-adopt", labels={"gpulease.io/managed": "true"}),
    ]
    books = ledger([16], grant("granted", 1, namespace="kube-system"), reservation("r", 1))
    assert [each.name for each in answerable_pods(books, pods, Settings())] == ["granted", "stray"]
    assert answerable_pods(books, pods, Settings(overuse_policy="warn")) == []
