"""What a release publishes."""

import hashlib
import tarfile
import zipfile

import pytest
import yaml
from click.testing import CliRunner

from tools import release

VERSION = yaml.safe_load((release.CHART / "Chart.yaml").read_text())["version"]


def run(folder, *step, tag=f"v{VERSION}", registry="Registry.example.com/ML/"):
    return CliRunner().invoke(release.command, [f"--tag={tag}", f"--registry={registry}", f"--folder={folder}", *step])


def test_the_wheel_is_pure_python_and_the_chart_names_the_released_image(tmp_path):
    assert run(tmp_path, "dist", "--downloads=https://example.com/v/").exit_code == 0
    (platform,) = yaml.safe_load((tmp_path / "gpulease.yaml").read_text())["spec"]["platforms"]
    archive = tmp_path / platform["uri"].removeprefix("https://example.com/v/")
    assert hashlib.sha256(archive.read_bytes()).hexdigest() == platform["sha256"]
    with tarfile.open(archive) as plugin:
        assert plugin.getmember(platform["bin"]).mode & 0o111 and len(plugin.getnames()) == 3
    with zipfile.ZipFile(tmp_path / f"gpulease-{VERSION}-py3-none-any.whl") as wheel:
        assert [name for name in wheel.namelist() if wheel.read(name).startswith(b"\x7fELF")] == []
        assert any(name.endswith("/index.html") for name in wheel.namelist())
    with tarfile.open(tmp_path / f"gpulease-{VERSION}.tgz") as chart:
        released = yaml.safe_load(chart.extractfile("gpulease/values.yaml"))
    values = yaml.safe_load((release.CHART / "values.yaml").read_text())
    values["image"]["repository"] = "registry.example.com/ml/gpulease"
    assert released == values


@pytest.mark.parametrize(
    ("step", "options", "complaint"),
    [
        ("dist", {"tag": "v99.0.0"}, f"the tag must be v{VERSION}"),
        ("image", {"tag": ""}, f"the tag must be v{VERSION}"),
        ("dist", {"registry": ""}, "name a registry"),
        ("publish", {}, "run `make dist` first"),
    ],
)
def test_a_step_that_cannot_succeed_does_nothing(tmp_path, step, options, complaint):
    result = run(tmp_path, step, **options)
    assert (result.exit_code, complaint in result.output, list(tmp_path.iterdir())) == (1, True, [])
