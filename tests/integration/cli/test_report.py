import csv
import io
import shlex
import time

import pytest

from gpulease.model.times import parse_time
from gpulease_sandbox.part import free_port
from tests.support.waiting import consistently, eventually, eventually_equal

pytestmark = pytest.mark.chart_values(
    "devicePlugin.idleAfter=2s", "prices.perCardHour.A100=3600", "prices.currency=EUR", of=("nodes", "operator")
)


def rows(gpulease, *options):
    report = gpulease.data("report", "--min-age=0s", *options)
    keys = "holders", "heldMiB", "peakMiB", "idleHolders", "spareMiB"
    return [(each["workload"], *map(each.get, keys)) for each in report["workloads"]]


def test_waste_is_listed_largest_first_and_its_advice_gives_it_back(scene, gpulease, member):
    scene.node("80Gi", "80Gi", "80Gi")
    forgotten = scene.running_pod(gpus=1, name="forgotten", uses="2Gi", idle=True)
    app = scene.deployment(2, "16Gi", uses="4Gi")
    scene.running_pod("8Gi", name="tight", uses="7Gi")
    scene.reservation("10Gi", name="desk").wait_active()
    scene.running_pod("6Gi", name="theirs", uses="1Gi", namespace=scene.new_namespace())
    own = [
        ("Pod/forgotten", 1, 81920, 2048, 1, 81920),
        (f"Deployment/{app.name}", 2, 32768, 4096, 0, 22528),
        ("Reservation/desk", 1, 10240, None, 1, 10240),
    ]
    eventually_equal(lambda: rows(gpulease), [*own, ("Pod/theirs", 1, 6144, 1024, 0, 4096)])
    assert rows(member) == own
    assert [each["workload"] for each in member.data("report")["workloads"]] == ["Pod/forgotten", "Reservation/desk"]
    assert "Not judged: 3 holders younger than 10m" in member("report")
    assert "In its pod template, ask for gpulease.io/memory: 5Gi" in member("report", "--min-age=0s")
    table = list(csv.DictReader(io.StringIO(member("report", "--min-age=0s", "-o", "csv"))))
    assert [(each["workload"], int(each["spareMiB"])) for each in table] == [(each[0], each[-1]) for each in own]

    assert [len(each["advice"]) for each in member.data("report")["workloads"]] == [1, 1]  # no size, at that age
    for each in member.data("report", "--min-age=0s")["workloads"][::2]:
        for command in each["advice"][:1]:
            member(*shlex.split(command)[1:])
    forgotten.play(idle=False)
    eventually_equal(lambda: rows(member), [own[1]])
    assert forgotten.lease.status["memory"] == "3Gi"


def test_a_gang_is_one_workload_and_a_reservation_answers_for_its_pods(scene, gpulease):
    scene.node("16Gi", "16Gi", "16Gi")
    job = scene.job(2, "16Gi", uses="15Gi", idle=True)
    scene.reservation("16Gi", name="desk").wait_active()
    scene.running_pod("8Gi", lease="desk", uses="4Gi")
    expected = [(f"Job/{job.name}", 2, 32768, 15360, 2, 32768), ("Reservation/desk", 1, 16384, 4096, 0, 11264)]
    eventually_equal(lambda: rows(gpulease), expected)


def test_idleness_costs_no_steady_write_and_outlasts_the_plugin(cluster, scene, gpulease):
    first, second = scene.node("16Gi"), scene.node("16Gi")
    busy, idle = scene.running_pod("12Gi", on=first), scene.running_pod("4Gi", on=second, idle=True)
    since = eventually(lambda: idle.lease.condition("Idle"))["lastTransitionTime"]
    eventually(lambda: busy.lease.status.get("usedMiB") and idle.lease.status.get("usedMiB"))
    assert not busy.lease.condition("Idle") and "idle for " in gpulease("top")
    assert "It has done no GPU work for " in gpulease("why", idle.name)
    for order, node in {"idle": second, "free": second, "booked": first, "used": first, "name": first}.items():
        assert gpulease.data("top", "--sort-by", order)["nodes"][0]["name"] == node.name

    def versions():
        return [
            each.get()["metadata"]["resourceVersion"] for each in (first.ledger, second.ledger, busy.lease, idle.lease)
        ]

    before = versions()
    consistently(lambda: versions() == before, 4)
    assert parse_time(since) < time.time() - 4

    second.play(fault="no-plugin")
    time.sleep(1)
    second.play(fault=None)
    consistently(lambda: idle.lease.condition("Idle")["lastTransitionTime"] == since, 4)


def test_card_hours_count_once_through_the_loss_of_each_operator(cluster, scene, gpulease, prometheus):
    scene.node("16Gi", "16Gi", ("T4", "16Gi"))
    team = scene.team({"guaranteed": 1}, namespaces=[scene.namespace])
    scene.running_pod("16Gi", uses="4Gi", models="A100")
    parked = scene.running_pod("4Gi", park=True, idle=True, models="A100")
    parked.lease.wait_active().patch({"spec": {"parking": {"action": "Hold", "id": "1"}}})
    parked.lease.wait_phase("Parked")
    idle = scene.running_pod("8Gi", uses="8Gi", idle=True, models="T4")
    eventually(lambda: idle.lease.condition("Idle"))
    time.sleep(4)
    began = time.time()

    def report(*options):
        window = "--since", f"{int(time.time() - began)}s", "--prometheus", prometheus.url, "-n", scene.namespace
        return "report", *window, *options

    def cards(by):
        """On average, over the time that is covered."""
        data = gpulease.data(*report("--by", by))
        hours = (parse_time(data["end"]) - parse_time(data["start"])) * data["coveredPercent"] / 100 / 3600
        states = "granted", "used", "idle", "parked", "borrowed"
        return {row["name"]: [row[state] / hours for state in states] for row in data["rows"]}, data

    def about(*figures):
        return pytest.approx(figures, rel=0.2, abs=0.05)

    for part in ("operator", "operator-1"):
        time.sleep(3)
        cluster.stop(part)
        cluster.start(part)
    time.sleep(max(3, began + 25 - time.time()))
    found, data = cards("model")
    assert found == {"A100": about(1, 0.25, 0, 0.25, 0), "T4": about(0.5, 0.5, 0.5, 0, 0.5)}
    assert (data["gaps"], data["currency"], data["unpricedModels"]) == ([], "EUR", ["T4"])
    assert [row.get("cost") for row in data["rows"]] == [pytest.approx(data["rows"][0]["granted"] * 3600, abs=1), None]

    assert cards("workload")[0][f"{scene.namespace}/Pod/{idle.name}"] == about(0.5, 0.5, 0.5, 0, 0.5)

    cluster.stop("operator", "operator-1")
    time.sleep(4)
    cluster.start("operator")
    time.sleep(4)
    found, data = cards("team")
    assert found == {team.name: about(1.5, 0.75, 0.5, 0.25, 0.5)}
    assert len(data["gaps"]) == 1 and data["gaps"][0]["seconds"] >= 4
    result = gpulease.invoke(*report("-o", "csv"))
    assert "Nothing is known of " in result.stderr and "leave out T4" in result.stderr
    assert [row["name"] for row in csv.DictReader(io.StringIO(result.stdout))] == [scene.namespace]
    assert "COST EUR" in gpulease(*report())
    assert "has no card-seconds" in gpulease.error(*report("--match", 'cluster=a"}b'))
    assert "does not answer as Prometheus" in gpulease.error(*report("--prometheus", f"{prometheus.url}/graph"))


def test_refusals_of_the_cap_are_counted(cluster, scene):
    def refusals():
        return cluster.sandbox.metric("nodes", "gpulease_plugin_cap_refusals_total", namespace=scene.namespace)

    scene.node("16Gi")
    pod = scene.running_pod("4Gi", cap=True, uses="4Gi")
    consistently(lambda: refusals() == 0, 2)
    pod.play(uses="5Gi")
    eventually(refusals)


def test_a_server_that_is_not_there_is_named_without_its_password(gpulease):
    line = gpulease.error("report", "--since=7d", f"--prometheus=http://me:secret@127.0.0.1:{free_port()}")
    assert "cannot reach Prometheus" in line and "secret" not in line
    assert "is not an address" in gpulease.error("report", "--since=7d", "--prometheus=ftp://x")
    for options in (["--since=7d"], ["--by=team"], ["--since=7"], ["--since=1d", "--prometheus=x", "--match=a"]):
        assert gpulease.invoke("report", *options).exit_code == 2
