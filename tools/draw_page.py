"""Take docs/ui.png of `gpulease demo --ui`. Given a folder, also every view there, in the dark and on a phone."""

import os
import signal
import sys
from pathlib import Path

from playwright.sync_api import expect

from tests.support.browser import chromium, links
from tests.support.cli import SCRIPTS, Running
from tests.support.waiting import eventually

PICTURE = Path(__file__).parents[1] / "docs/ui.png"


def main(folder: Path | None) -> None:
    demo = Running([SCRIPTS / "gpulease", "demo", "--ui"], os.environ | {"BROWSER": "true"}, terminal=False)
    try:
        eventually(lambda: "Open " in demo.output, timeout=180, what=lambda: demo.output)
        with chromium() as browser:
            page = browser.new_page(viewport={"width": 1280, "height": 900})
            page.goto(links(demo)[0])
            expect(page.locator(".tag", has_text="idle 2").first).to_be_visible()
            page.screenshot(path=PICTURE, full_page=True)
            for tab in ("Cards", "Queue", "Teams", "Waste") if folder else ():
                page.get_by_role("link", name=tab, exact=True).first.click()
                for scheme, width in (("light", 1280), ("dark", 390)):
                    page.emulate_media(color_scheme=scheme)
                    page.set_viewport_size({"width": width, "height": 800})
                    page.wait_for_timeout(700)
                    page.screenshot(path=folder / f"{tab}-{scheme}.png")
    finally:
        demo.process.send_signal(signal.SIGINT)
        demo.wait()


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)
