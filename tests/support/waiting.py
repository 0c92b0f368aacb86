"""Polling. A check fails by returning something false or by raising AssertionError, whose text is then shown."""

import time

from gpulease.kube.errors import NotFound, Unavailable

PATIENCE = 60


def eventually(check, timeout=PATIENCE, what=""):
    """Return the check's first true result. `what` describes the wait, and may be a function that is called late."""
    __tracebackhide__ = True
    deadline, pause = time.monotonic() + timeout, 0.02
    while True:
        try:
            if result := check():
                return result
            last = f"it returned {result!r}"
        except (AssertionError, NotFound, Unavailable) as error:
            last = str(error)
        if time.monotonic() > deadline:
            raise AssertionError(f"{(what() if callable(what) else what) or 'not true'} after {timeout} s: {last}")
        time.sleep(pause)
        pause = min(0.25, pause * 1.3)


def eventually_equal(read, expected, timeout=PATIENCE):
    __tracebackhide__ = True

    def check():
        found = read()
        assert found == expected, f"{found!r} is not {expected!r}"
        return True

    eventually(check, timeout)


def consistently(check, seconds=2):
    __tracebackhide__ = True
    start = time.monotonic()
    while (passed := time.monotonic() - start) < seconds:
        result = check()
        assert result, f"it returned {result!r} after {passed:.1f} s"
        time.sleep(0.1)
