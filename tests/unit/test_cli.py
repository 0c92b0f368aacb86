"""What the CLI does without a cluster. Its commands are tested in tests/integration/cli."""

import json
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulease.model.card import Card
from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger
from gpulease.model.quantities import parse_memory
from gpulease.model.shares import LEASE, POD, Holder, Share
from gpulease_cli.doctor.audit import Books, mismatches
from gpulease_cli.main import SUBCOMMANDS, cli
from gpulease_cli.top.picture import CardPicture, HolderPicture, NodePicture, Picture, WaiterPicture
from gpulease_cli.top.screen import BAR_WIDTH, Screen, bar_cells
from gpulease_cli.words import printable, size, span

quick = settings(derandomize=True, deadline=None, max_examples=200, database=None)
EVERYDAY = [name for name, subcommand in SUBCOMMANDS.items() if subcommand.target.startswith("gpulease_cli.")]


def error_of(*arguments, kubeconfig):
    result = CliRunner().invoke(cli, arguments, env={"KUBECONFIG": str(kubeconfig)}, catch_exceptions=False)
    assert result.exit_code and not result.stdout
    return result.stderr.splitlines()[-1]


def test_help_loads_nothing_heavy():
    """These imports are what would make it slow."""
    script = f"""
import sys
from gpulease_cli.main import cli
for words in [[], *([name] for name in {EVERYDAY})]:
    cli([*words, "--help"], standalone_mode=False)
sys.exit(" ".join(sys.modules.keys() & {{"aiohttp", "asyncio", "kubernetes", "rich", "yaml"}}) or 0)"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr, result.stdout.count("Usage:")) == (0, "", len(EVERYDAY) + 1)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("tpo", "Did you mean top?"),
        ("reserve x", "--memory 8Gi for part of a card"),
        ("reserve x --memory 8", "--memory: '8' has no unit, so it would mean MiB; did you mean 8Gi?"),
        ("reserve x -g 1 --yield-when-idle 5", "--yield-when-idle: '5' has no unit"),
        ("reserve x -g 1 --node-selector gpu-1", "is not KEY=VALUE"),
        ("reserve x -g 1 --tolerate a:Never", "is not KEY[=VALUE][:EFFECT]"),
        ("drain x --deadline 10", "did you mean 10s, 10m or 10h?"),
        ("top -n ../x", "is not a namespace's name"),
        ("top", "set KUBECONFIG or pass --kubeconfig"),
    ],
)
def test_a_mistake_gets_its_fix(arguments, advice, tmp_path, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert advice in error_of(*arguments.split(), kubeconfig=tmp_path / "absent")


@pytest.mark.parametrize("text", ["{", "- a list", "contexts: [1]", "\xff\x00", "", "users: []"])
def test_a_broken_kubeconfig_gives_one_line(text, tmp_path):
    (tmp_path / "config").write_text(text)
    assert "kubeconfig" in error_of("top", kubeconfig=tmp_path / "config")


def test_a_server_that_is_down_gives_one_line(tmp_path):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        server = f"https://127.0.0.1:{not_listening.getsockname()[1]}"
        entries = {"context": {"cluster": "c", "user": "c"}, "cluster": {"server": server}, "user": {"token": "t"}}
        config = {f"{kind}s": [{"name": "c", kind: entry}] for kind, entry in entries.items()}
        (tmp_path / "config").write_text(json.dumps(config | {"current-context": "c"}))
        assert error_of("top", kubeconfig=tmp_path / "config").startswith(f"Error: no answer from {server}")


@quick
@given(st.text())
def test_printed_text_has_no_control_characters(text):
    assert printable(text).isprintable()


@quick
@given(st.integers(1, 1 << 20))
def test_a_size_shown_as_free_can_be_asked_for(mib):
    assert mib - 103 <= parse_memory(size(mib)).mib <= mib


@pytest.mark.parametrize(
    ("seconds", "text"), [(-3, "0s"), (59.6, "1m"), (95, "1m35s"), (3599, "59m"), (7260, "2h1m"), (90000, "1d1h")]
)
def test_spans(seconds, text):
    assert span(seconds) == text


@quick
@given(st.lists(st.integers(0, 50_000), min_size=4, max_size=4), st.integers(0, 100_000))
def test_a_bar_keeps_its_width_and_hides_nothing(amounts, whole):
    cells = bar_cells(amounts, whole)
    assert sum(cells) == BAR_WIDTH and min(cells) >= 0
    if 0 < sum(amounts) <= whole:
        assert [bool(count) for count in cells] == [*map(bool, amounts), sum(amounts) < whole]


@pytest.mark.parametrize("height", [15, 24, 80, 120])
def test_the_queue_stays_in_sight_on_a_short_screen(height):
    holder = HolderPicture(POD, "ns", "holder", 1024, None, None, 0, None, None, None, None, False, False)
    cards = [CardPicture(f"GPU-{index}", 1024, [holder], index, "T4", 8192) for index in range(40)]
    queue = [
        WaiterPicture(POD, "ns", f"waiter-{n}", "1Gi", 0, "2030-01-01T00:00:00Z", "Scheduling", "") for n in range(50)
    ]
    picture = Picture(None, True, [NodePicture("node", None, cards)], [], queue)
    lines = [each.plain for each in Screen(0).lines(picture, height)]
    assert len(lines) <= height and any("waiter-0" in each for each in lines)
    assert any("ns/holder" in each for each in lines) == (height == 120)


def test_the_audit_sees_overbooking_that_no_real_cluster_would_produce():
    def grant(name, mib, kind=POD, inside=""):
        return Grant(name, Holder(kind, "ns", name, name), (Share("GPU-0", mib),), reservation=inside)

    grants = grant("a", 6144), grant("desk", 4096, LEASE), grant("b", 5120, inside="desk"), grant("c", 1, inside="gone")
    ledger = Ledger("node", cards=(Card("GPU-0", 0, "T4", 8192),), grants=grants)
    messages = [finding.message for finding in mismatches(Books([ledger], [], [], []))]
    assert messages[0].startswith("node, GPU 0 is overbooked: 10Gi of 8Gi")
    assert messages[1] == "the pods inside reservation ns/desk hold more than it does"
    assert messages[-1].endswith("inside a reservation that is gone, so it is not booked")
