import contextlib
import random

import pytest

from gpulease_cli.report.history import Prices, Reading, Series, merged
from gpulease_cli.report.prometheus import check_one_cluster
from gpulease_cli.report.show import cell
from gpulease_cli.session import Failure

ONE = Series("granted", "team", "A100")


def run(started, *times, cards=2):
    return {started: [Reading(at, {ONE: cards * (at - started)}) for at in times]}


@pytest.mark.parametrize(
    ("runs", "seconds", "gaps"),
    [
        (run(-50, 0, 500, 1000), 1000, []),
        (run(-50, 0, 500, 1000) | run(-20, -5, 480, 990), 1000, []),
        (run(-50, 0, 400) | run(300, 600, 1000), 1000, []),
        (run(-50, 0, 400) | run(700, 1000), 700, [(400, 700)]),
        (run(-50, 0, 1000), 1000, []),
        (run(-9000, 600, 1000), 400, [(0, 600)]),
        (run(-9000, 600, 1000) | run(-10, 0, 700), 1000, []),
        (run(-50, 0, 950), 950, []),
        (run(-50, 0, 500, 500), 500, [(500, 1000)]),
        (run(-50, -10), 0, [(0, 1000)]),
    ],
    ids=[
        "one replica",
        "two at once",
        "a rollout",
        "both down",
        "only Prometheus down",
        "older than the data",
        "the younger was seen first",
        "the last scrape lags",
        "down until now",
        "nothing",
    ],
)
def test_each_moment_counts_once_or_is_a_gap(runs, seconds, gaps):
    totals, found = merged(runs, 0, 1000)
    assert (totals[ONE], found) == (pytest.approx(2 * seconds), gaps)


def test_a_short_job_that_replicas_see_in_different_steps_counts_once():
    def seen(*times):
        return [Reading(at, {ONE: 10 * (at > 500)}) for at in times]

    assert merged({-2: seen(0, 495, 1000), -1: seen(0, 505, 1000)}, 0, 1000)[0][ONE] == 10


@pytest.mark.parametrize("seed", range(50))
def test_gaps_and_what_is_counted_make_up_the_whole_time(seed):
    rng, runs = random.Random(seed), {}
    for started in rng.sample(range(-500, 1000), rng.randint(1, 6)):
        runs |= run(started, *sorted(rng.sample(range(started + 1, started + 600), 4)))
    totals, gaps = merged(runs | run(990, 1000), 0, 1000)
    assert totals[ONE] / 2 + sum(to - since for since, to in gaps) == pytest.approx(1000)


def test_the_longest_name_that_matches_sets_the_price():
    prices = Prices({"A100": 2, "A100-80GB": 3, "A10": 1, "L4": 0}, "USD")
    models = "NVIDIA A100-80GB", "NVIDIA A100-40GB", "NVIDIA L4", "NVIDIA L40"
    assert list(map(prices.of, models)) == [3, 2, 0, None]


@pytest.mark.parametrize("text", ["=1+1", "+a", "-a", "@a", " =a", "007", "1e5", "2024-01", "true", "mar-1", "Dec12"])
def test_what_a_spreadsheet_would_convert_stays_text(text):
    assert cell(text) == f"'{text}"


def test_ordinary_text_and_numbers_are_left_alone():
    assert list(map(cell, ["marketing", "", -1.5, None, ["a", "b"], "a\n=1"])) == [
        "marketing",
        "",
        -1.5,
        None,
        "a | b",
        "a\\n=1",
    ]


def replica(started, **labels):
    return {"started": started, "job": "gpulease", "instance": f"10.0.0.{started}:9403", "pod": started} | labels


@pytest.mark.parametrize(
    ("series", "choices"),
    [
        ([replica("1"), replica("2", node="b", helm_sh_chart="0.2")], None),
        ([replica("1", cluster="a", prometheus_replica=str(number)) for number in range(2)], None),
        ([replica("1"), replica("1", cluster="added later")], None),
        ([replica("1", cluster="a", env="x"), replica("2", cluster="b c", env="y")], "cluster=a or 'cluster=b c'"),
        ([replica("1", site="north"), replica("1", site="south")], "site=north or site=south"),
        ([replica("1"), replica("2", cluster="remote")], "cluster= or cluster=remote"),
    ],
)
def test_several_clusters_are_never_taken_for_replicas(series, choices):
    with pytest.raises(Failure, match=f"--match {choices}") if choices else contextlib.nullcontext():
        check_one_cluster(series)
