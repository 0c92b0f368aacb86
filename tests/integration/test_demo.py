"""`gpulease demo`, installed outside the checkout. Only the dependencies are borrowed from this environment."""

import os
import re
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.cluster import KUBERNETES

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
def test_the_installed_demo_shows_sharing_and_waiting_and_cleans_up(tmp_path, source):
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
    assert [dict(re.findall(r"^(\w+)-\w+ +(\w+) ", table, re.MULTILINE)) for table in tables] == [
        {"chat": "Active", "embeddings": "Active"},
        {"chat": "Active", "embeddings": "Active", "trainer": "Pending"},
        {"chat": "Active", "embeddings": "Ended", "trainer": "Active"},
    ]
    assert "WaitingForMemory" in tables[1]
    assert list(scratch.iterdir()) == []
