"""The quick set of seeds, and proof that the simulation can fail. It runs as a command, which fixes the hash seed."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.simulation.driver import DRIVER_FAULTS
from tests.simulation.network import FAULTS, WATCH_FAULTS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
QUICK_SET = "0..69"
MUST_HAPPEN = (
    *(f"fault: {kind}" for kind in (*FAULTS, *WATCH_FAULTS, *DRIVER_FAULTS)),
    *(f"revoked: {reason}" for reason in ("Expired", "Preempted", "Reclaimed", "Drained", "NodeLost", "GPUFailed")),
    *(f"parking: {state}" for state in ("Parked", "Awake", "NotParked", "Lost")),
    *(f"gangs taken down: {reason}" for reason in ("StartDeadline", "Preempted", "Released")),
    "gangs granted across nodes",
    "nominations for gangs",
    "members replaced",
    "members let go",
    "members without a GPU bound",
    *(f"self-tests {how}" for how in ("on an empty node", "on a busy node", "cut short", "failed")),
    "containers started",
    "turns taken",
    "revoked: Moved",
    "replacements given their room",
    "moves to empty a node",
    "held allocations served",
    "growths refused",
    "pods parked ahead",
    "parked pods taken out of their Service",
    "nominations for quota",
    "grants adopted",
    "objects given unknown fields",
    "objects set aside",
    "pods bound inside reservations",
    "pods evicted",
    "processes killed",
    "renewals",
    "writes that an owner got in before",
    "grants grown",
    "grants shrunk",
    "resizes rolled back",
    "restores of etcd",
    "evicted pods replaced",
    "undisturbed binds that failed",
)


def simulate(*arguments, hash_seed="random"):
    command = [sys.executable, "-m", "tests.simulation", "--json", *arguments]
    environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert result.stdout, result.stderr
    outcomes = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.returncode == any(outcome["failure"] for outcome in outcomes), result.stderr
    return outcomes


def test_the_invariants_hold_and_everything_converges():
    outcomes = simulate(QUICK_SET)
    failures = {outcome["seed"]: outcome["failure"] for outcome in outcomes if outcome["failure"]}
    assert not failures, "replay one with: python -m tests.simulation SEED --trace"
    seen = sum((Counter(outcome["seen"]) for outcome in outcomes), Counter())
    assert [what for what in MUST_HAPPEN if not seen[what]] == []


def test_a_seed_replays_alone_and_under_another_hash_seed():
    first, *_, last = simulate("0..3", hash_seed="1")
    assert simulate("3", hash_seed="2") == [last]
    assert first["digest"] != last["digest"]


@pytest.mark.parametrize(
    "safeguard",
    ["fence", "ledger-version", "pod-version", "rollback", "process-check", "parked-check", "takedown", "test-room"],
)
def test_a_missing_safeguard_is_caught(safeguard):
    """It searches, since any change to the product's timing changes what a given seed does."""
    caught = simulate("0..199", "--first", "--without", safeguard)[-1]
    assert caught["failure"], f"no seed noticed that the {safeguard} is missing"
    assert caught["failure"][0] != "crash", "an invariant must catch it, not an error in the sabotage"
    assert simulate(str(caught["seed"]))[0]["failure"] is None, "the seed fails with the safeguard too"
