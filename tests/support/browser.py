"""A real chromium, and `gpulease ui` for it to open."""

import contextlib
import re
import shutil

from playwright.sync_api import expect, sync_playwright

from tests.support.waiting import eventually

CHROMIUM = shutil.which("chromium")
_OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
expect.set_options(timeout=60_000)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=_OFFLINE)


def links(running):
    """Those that a `Running` command has printed. Only the last is unused."""
    return eventually(lambda: re.findall(r"(http://127\S+)\s", running.output), what=lambda: running.output)
