"""`gpulease demo`, installed outside the checkout. Only the dependencies are borrowed from this environment."""

import os
import re
import signal
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import CHROMIUM, chromium, links
from tests.support.cli import SCRIPTS, Running
from tests.support.cluster import KUBERNETES
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]


def run(*argv, **options):
    result = subprocess.run([str(each) for each in argv], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(folder):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", f"--outdir={folder}", CHECKOUT)
    return next(folder.glob("*.whl"))


def git_url(_):
    if not (CHECKOUT / ".git").exists():
        pytest.skip("this is no git checkout")
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_installed_demo_tells_its_story_and_cleans_up(tmp_path, source):
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    packages = Path(run(python, "-c", "import site; print(site.getsitepackages()[0])").strip())
    # A folder named in a .pth file has its own .pth files ignored, the one of the editable install among them.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    flags = "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"
    run(python, "-m", "pip", "install", *flags, source(tmp_path), cwd=tmp_path)
    where = "from gpulease_sandbox.bundled import bundled; print(bundled('charts/gpulease'))"
    assert run(python, "-c", where, cwd=tmp_path).startswith(str(packages))

    (scratch := tmp_path / "scratch").mkdir()
    demo = tmp_path / "venv/bin/gpulease", "demo", f"--kubernetes={KUBERNETES}"
    output = run(*demo, cwd=scratch, env=os.environ | {"TMPDIR": str(scratch)})

    tables = output.split("$ kubectl get gpuleases")[1:]
    assert [dict(re.findall(r"(\w+)-\w{6} +([A-Z]\w+) ", table)) for table in tables[:3]] == [
        {"chat": "Active", "embeddings": "Active"},
        {"chat": "Active", "embeddings": "Active", "trainer": "Pending"},
        {"chat": "Active", "embeddings": "Ended", "trainer": "Active"},
    ]
    assert "WaitingForMemory" in tables[1]
    assert re.search(r"greedy +8Gi +8192", tables[3])
    parked = [re.findall(r"Parked +(first|second)", table) for table in tables[4:6]]
    assert sorted(parked) == [["first"], ["second"]]
    assert re.search(r"Ended +borrower .* Reclaimed .*\n.*Active +owner", tables[7])
    (serving,) = re.findall(r"model-\S+ +(\S+) +true", output)
    assert re.search(rf"IPv4 +80 +{serving} ", output)
    assert (packages / "gpulease_cli/ui/static/vendor/lit-html.js").exists()
    assert list(scratch.iterdir()) == []


@pytest.mark.skipif(not CHROMIUM, reason="needs Debian's package chromium")
def test_the_page_of_the_demo_has_teams_a_gang_and_a_parked_pod_and_ctrl_c_cleans_up(tmp_path):
    argv = [SCRIPTS / "gpulease", "demo", "--ui", f"--kubernetes={KUBERNETES}"]
    demo = Running(argv, os.environ | {"BROWSER": "true", "TMPDIR": str(tmp_path)}, terminal=False)
    try:
        eventually(lambda: "Open " in demo.output, timeout=200, what=lambda: demo.output)
        with chromium() as browser:
            (page := browser.new_page()).goto(links(demo)[0])
            for text in ("gang of 3", "in host RAM", "borrowed", "sweep-4"):
                expect(page.locator("main")).to_contain_text(text)
    finally:
        demo.process.send_signal(signal.SIGINT)
    assert demo.wait() == 0 and list(tmp_path.iterdir()) == []
