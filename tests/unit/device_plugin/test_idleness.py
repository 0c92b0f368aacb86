"""Who is idle, probe by probe. That an idle pod then gives way is in tests/integration/test_idleness.py."""

from typing import NamedTuple

import pytest
from msgspec.structs import replace

from gpulease.model.backoff import Backoff, backoff_of
from gpulease.model.grant import Parking, ParkState
from gpulease_device_plugin.machine import CardReading, PodUse
from gpulease_device_plugin.usage.idleness import Idleness
from tests.unit.builders import GI, grant, ledger, pod, reservation

NO_PROCESS = object()


class Probe(NamedTuple):
    """What one probe shows of the pod p."""

    busy: object = False  # by NVML
    called: bool | None = False  # by the library; None without one
    ready: bool = True
    backoff: Backoff = Backoff.NONE
    card: str = "readable"


QUIET, WORKS, COPIES = Probe(), Probe(busy=True, called=True), Probe(called=True)
STARTING, LOADING = Probe(NO_PROCESS, None, ready=False), Probe(called=True, ready=False)
CRASHED = Probe(NO_PROCESS, ready=False, backoff=Backoff.BLOCKS_GPU)
SIDECAR_DOWN = Probe(ready=False, backoff=Backoff.BESIDE_GPU)


def record(idleness, books, now, probe):
    uses = {} if probe.busy is NO_PROCESS else {"uid-p": PodUse(GI, probe.busy)}
    reading = CardReading("a", 0, "A100", 16 * GI, 16 * GI, pods=uses if probe.card == "readable" else None)
    pods = {"uid-p": replace(pod("p", ready=probe.ready), backoff=probe.backoff)}
    calls = {} if probe.called is None else {"p": probe.called}
    idleness.record(books, {} if probe.card == "lost" else {"a": reading}, pods, calls, now)
    return idleness.marked(books)


def after(probes, books=None):
    """The ledger after these probes, which are by time. Both marks take 60 s."""
    books, idleness = books or ledger([16], grant("p", 4, yield_after=60)), Idleness(60)
    for now, probe in probes.items():
        books = record(idleness, books, now, probe)
    return books


def marks(marked_grant):
    return marked_grant.idle_since, marked_grant.quiet_since


BETWEEN_QUIET_PROBES = {
    "nothing": (QUIET, (100, 100)),
    "no GPU process": (Probe(NO_PROCESS), (100, 100)),
    "no GPU process and no library": (Probe(NO_PROCESS, None), (100, 100)),
    "a copy that NVML misses": (COPIES, (None, None)),
    "a long kernel, or work under the library of 5ffce4e": (Probe(busy=True), (None, None)),
    "a process that has come and gone": (Probe(NO_PROCESS, True), (None, None)),
    "a process without the library": (Probe(called=None), (None, 100)),
    "work without the library": (Probe(True, None), (None, None)),
    "a driver without samples": (Probe(busy=None), (None, None)),
    "unknown processes": (Probe(card="hides its processes"), (None, None)),
    "a failed probe": (Probe(card="lost"), (None, None)),
    "not Ready": (Probe(ready=False), (None, None)),
}


@pytest.mark.parametrize(("between", "expected"), BETWEEN_QUIET_PROBES.values(), ids=BETWEEN_QUIET_PROBES)
def test_only_known_idleness_counts(between, expected):
    assert marks(after({100: QUIET, 159: between}).grant("p")) == (None, None)
    assert marks(after({100: QUIET, 130: between, 160: QUIET}).grant("p")) == expected


@pytest.mark.parametrize(
    "unseen", [{"bypass": "The driver shows more."}, {"sandboxed": True}, {"parking": Parking(ParkState.PARKED)}]
)
def test_a_pod_that_the_node_cannot_watch_or_has_parked_is_not_idle(unseen):
    books = ledger([16], grant("p", 4, yield_after=60, **unseen))
    assert marks(after({100: QUIET, 900: QUIET}, books).grant("p")) == (None, None)


STORIES = {
    "it pulls its image for an hour": ({100: STARTING, 3700: STARTING}, None),
    "it loads for an hour": ({100: LOADING, 3700: Probe(ready=False)}, None),
    "its image cannot be pulled": ({100: STARTING, 110: CRASHED, 160: CRASHED}, 100),
    "it has only just crashed": ({100: WORKS, 900: WORKS, 905: CRASHED}, None),
    "short attempts touch the GPU": ({100: CRASHED, 120: WORKS, 125: CRASHED, 150: LOADING, 160: CRASHED}, 100),
    "it is in a short attempt": ({100: CRASHED, 160: CRASHED, 165: WORKS, 170: WORKS}, 100),
    "an attempt goes on loading": ({100: CRASHED, 160: CRASHED, 165: LOADING, 175: LOADING}, None),
    "an attempt goes on working": ({100: CRASHED, 160: CRASHED, 165: WORKS, 175: WORKS}, None),
    "it works while its status still says otherwise": (
        {100: CRASHED, 160: CRASHED, 165: CRASHED._replace(busy=True), 175: CRASHED._replace(busy=True)},
        None,
    ),
    "an attempt loads for a while and fails": ({100: CRASHED, 165: LOADING, 300: LOADING, 305: CRASHED}, 100),
    "it recovered, and crashes again": ({100: CRASHED, 165: WORKS, 465: WORKS, 470: CRASHED}, None),
    "it recovered, and rests": ({100: CRASHED, 165: WORKS, 175: WORKS, 235: QUIET}, 175),
    "the probe fails while it backs off": ({100: CRASHED, 130: CRASHED._replace(card="lost"), 160: CRASHED}, None),
    "it works beside a crashing sidecar": (
        {100: SIDECAR_DOWN, 160: SIDECAR_DOWN, 165: SIDECAR_DOWN._replace(called=True), 170: SIDECAR_DOWN},
        None,
    ),
    "it rests beside a crashing sidecar": ({100: SIDECAR_DOWN, 130: Probe(ready=False), 160: SIDECAR_DOWN}, 100),
}


@pytest.mark.parametrize(("probes", "since"), STORIES.values(), ids=STORIES)
def test_starting_and_failing(probes, since):
    assert marks(after(probes).grant("p")) == (since, since)


INSIDE_A_RESERVATION = {
    "its pod rests": ({100: WORKS, 130: WORKS, 190: QUIET}, (130, 130)),
    "its pod copies": ({100: QUIET, 190: COPIES}, (None, None)),
    "its pod has no library": ({100: Probe(called=None), 190: Probe(called=None)}, (None, 100)),
    "its pod keeps crashing": ({100: CRASHED, 130: WORKS, 190: CRASHED}, (100, 100)),
}


@pytest.mark.parametrize(("probes", "expected"), INSIDE_A_RESERVATION.values(), ids=INSIDE_A_RESERVATION)
def test_a_reservation_follows_its_pod_and_yields_in_its_place(probes, expected):
    books = ledger([16], reservation("r", 8, yield_after=60), grant("p", 4, reservation="r", yield_after=60))
    books = after(probes, books)
    assert (marks(books.grant("r")), books.grant("p").idle_since) == (expected, None)


def test_an_emptied_reservation_is_idle_since_its_last_pod_worked():
    books, idleness = ledger([16], reservation("r", 8, yield_after=60), grant("p", 4, reservation="r")), Idleness(60)
    for now in (100, 200):
        record(idleness, books, now, WORKS)
    emptied = books.without("p")
    assert [record(idleness, emptied, now, QUIET).grant("r").idle_since for now in (205, 260)] == [None, 200]


def test_after_a_restart_nobody_yields_yet_and_only_work_takes_the_quiet_mark_off():
    books, successor = after({100: QUIET, 160: QUIET}), Idleness(60)
    books = record(successor, books, 1000, QUIET)
    assert marks(books.grant("p")) == (None, 100)
    assert record(successor, books, 1001, QUIET) is books
    assert marks(record(successor, books, 1005, COPIES).grant("p")) == (None, None)


READY, UNREADY = ({"state": {"running": {}}, "ready": ready} for ready in (True, False))


def waiting(reason):
    return {"state": {"waiting": {"reason": reason}}}


def exited(code, restarts):
    return {"state": {"terminated": {"exitCode": code}}, "restartCount": restarts}


CRASHING, NOT_YET = waiting("CrashLoopBackOff"), waiting("PodInitializing")
STATUSES = {
    "all is well": ({"gpu": READY, "sidecar": READY}, Backoff.NONE),
    "it pulls": ({"gpu": waiting("ContainerCreating")}, Backoff.NONE),
    "it waits at the gate": ({"gpu": waiting("CreateContainerConfigError")}, Backoff.NONE),
    "it crashes": ({"gpu": CRASHING}, Backoff.BLOCKS_GPU),
    "it has just crashed again": ({"gpu": exited(1, 3)}, Backoff.BLOCKS_GPU),
    "it has exited for the first time": ({"gpu": exited(1, 0)}, Backoff.NONE),
    "a pull has just failed": ({"gpu": waiting("ErrImagePull")}, Backoff.BLOCKS_GPU),
    "it waits to pull again": ({"gpu": waiting("ImagePullBackOff")}, Backoff.BLOCKS_GPU),
    "it crashes beside a sidecar": ({"gpu": CRASHING, "sidecar": UNREADY}, Backoff.BLOCKS_GPU),
    "an init container crashes": ({"init": CRASHING, "gpu": NOT_YET}, Backoff.BLOCKS_GPU),
    "an init container has passed at last": ({"init": exited(0, 3), "gpu": READY}, Backoff.NONE),
    "an init container loads": ({"init": UNREADY, "sidecar": CRASHING, "gpu": NOT_YET}, Backoff.NONE),
    "a sidecar crashes": ({"gpu": READY, "sidecar": CRASHING}, Backoff.BESIDE_GPU),
    "it loads while a sidecar crashes": ({"gpu": UNREADY, "sidecar": CRASHING}, Backoff.NONE),
    "it pulls while a sidecar crashes": ({"gpu": waiting("ContainerCreating"), "sidecar": CRASHING}, Backoff.NONE),
}


@pytest.mark.parametrize(("states", "expected"), STATUSES.values(), ids=STATUSES)
def test_what_the_containers_statuses_mean(states, expected):
    gpu = {"name": "gpu", "resources": {"limits": {"gpulease.io/capped-slot": "1"}}}
    spec = {"initContainers": [{"name": "init"}], "containers": [gpu, {"name": "sidecar"}]}
    status = {"initContainerStatuses": [], "containerStatuses": []}
    for name, state in states.items():
        status["initContainerStatuses" if name == "init" else "containerStatuses"].append({"name": name, **state})
    assert backoff_of(spec, status) is expected
