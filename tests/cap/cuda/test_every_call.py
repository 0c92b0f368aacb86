"""In a parked process, a call gives its right result at once, or it waits and gives the sign."""

import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).with_name("calls.py")
ROWS = [row for row in PROGRAM.with_suffix(".txt").read_text().splitlines() if not row.startswith("#")]
PARTS = 6


def assert_each_call_returns_or_wakes(node, rows=ROWS):
    tenant = node.start(
        "start()", "work()", "keep_pool_memory()", "allocate(8)", program=(sys.executable, "-I", "-S", PROGRAM)
    )
    for row in rows:
        assert tenant(f"prepare({row!r})") == 0, row
        awake = tenant(f"make({row!r})")
        assert awake[0] == tenant(f"prepare({row!r})") == 0, row
        node.park()
        parked, has_woken = node.ask_parked(tenant, f"make({row!r})")
        assert parked == awake, row
        # A call that has changed something behind the checkpoint's back would show only now.
        assert has_woken or node.restore(), row
        assert tenant("write('a', 1) or launch() or cuda.cuStreamSynchronize(stream) or holds('a', 1)") is True, row


@pytest.mark.parametrize("part", range(PARTS))
def test_each_call_in_a_parked_process_returns_or_wakes_it(node, part):
    assert_each_call_returns_or_wakes(node, ROWS[part::PARTS])
