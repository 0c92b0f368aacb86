"""What gpulease keeps only for people to see stays small: endings, utilisation and the meter's series."""

import random

import pytest

from gpulease.model import history
from gpulease.model.card import Card
from gpulease.model.grant import Grant
from gpulease.model.history import Ending, History
from gpulease.model.ledger import Ledger
from gpulease.model.shares import Holder, Share
from gpulease.settings import Settings
from gpulease_device_plugin.machine import CardReading
from gpulease_device_plugin.usage.utilisation import Utilisation
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.metrics.meter import LINGER, Meter

NOW = 10 * history.KEPT_FOR


def ending(name, age=0, reason="PodSucceeded", workload=""):
    return Ending(Holder("Pod", "team", name, name), NOW - age, reason, workload=workload)


def test_a_failure_outlasts_any_number_of_successes_and_another_workloads_crashes():
    crashes = [ending(f"crash-{n}", n, "PodFailed", "Job/loop") for n in range(1000)]
    successes = [ending(f"done-{n}", n) for n in range(1000)]
    last_night, last_month = ending("train", 40_000, "Preempted", "Job/train"), ending("old", 30 * 86400, "Expired")
    kept = History().with_endings([last_night, last_month], NOW).with_endings([*crashes, *successes], NOW)
    assert len(kept.endings) == history.MOST_ENDINGS and kept.endings[-1] == last_night
    assert sum(each.workload == "Job/loop" for each in kept.endings) == history.MOST_OF_A_WORKLOAD
    assert kept.with_endings([*successes, *crashes], NOW) == kept
    assert kept.with_endings([], NOW + history.KEPT_FOR) == History()


def changes_of(percents):
    """At which probes the ledger would be written, and what it says of the card in the end."""
    utilisation, ledger, written = Utilisation(), Ledger("node", cards=(Card("a", 0, "A100", 1024),)), []
    for probe, percent in enumerate(percents):
        utilisation.record(ledger, {"a": CardReading("a", 0, "A100", 1024, 1024, utilisation=percent)})
        if (shown := utilisation.applied(ledger)) is not ledger:
            ledger, written = shown, [*written, probe]
    return written, ledger.cards[0].utilisation


@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_steady_load_causes_no_steady_writes(seed):
    rng = random.Random(seed)
    written, shown = changes_of(rng.randint(40, 80) for _ in range(17_280))
    assert len(written) <= 4 and 50 <= shown <= 70


def test_a_load_that_swings_is_written_once_an_hour_and_one_that_ends_goes_to_zero():
    written, _ = changes_of(100 * (probe // 30 % 2) for probe in range(17_280))
    assert len([probe for probe in written if probe > 1440]) <= 22
    assert changes_of([90] * 100 + [0] * 100)[1] == 0


def test_the_meter_forgets_namespaces_and_workloads_that_have_gone():
    now = [0.0]
    cluster = OperatorCluster(None, Settings(), lambda: now[0])
    meter, card = Meter(cluster), Card("a", 0, "A100", 1024)
    for number in range(200):
        grant = Grant(str(number), Holder("Pod", f"namespace-{number}", "pod", str(number)), (Share("a", 512),), 0)
        cluster.ledgers.put("node", Ledger("node", cards=(card,), grants=(grant,)))
        now[0] += LINGER / 10
        meter.read()
    assert len(meter.card_seconds) < 30 and len(meter.mib_seconds) < 15
    assert {total.seconds for total in meter.card_seconds.values()} == {0, LINGER / 20}
