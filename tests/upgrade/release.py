"""The last release, taken from this clone's history and run with this environment's dependencies."""

import contextlib
import io
import subprocess
import tarfile
from pathlib import Path
from unittest import mock

from msgspec.structs import replace

from gpulease_sandbox import chart, services
from tests.support.cluster import SERVICES, Cluster

COMMIT = "5ffce4e"
CHECKOUT = Path(__file__).parents[2]
RECORDED = Path(__file__).parent / "recorded"

_PACKAGE_FOLDERS = ("core", "extender", "webhook", "operator", "device_plugin", "cli", "sandbox")


class NoHistory(Exception):
    pass


class Release:
    def __init__(self, folder):
        archive = subprocess.run(["git", "archive", COMMIT], cwd=CHECKOUT, capture_output=True)
        if archive.returncode:
            raise NoHistory(f"needs commit {COMMIT}; in a shallow clone, run `git fetch --unshallow`")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
        self.chart = folder / "charts/gpulease"
        self._path = ":".join(str(folder / name) for name in _PACKAGE_FOLDERS)

    @contextlib.contextmanager
    def in_sandboxes(self):
        """A sandbox that starts meanwhile gets the release's chart and code."""
        old_code = services.ENV | {"PYTHONPATH": self._path}
        with mock.patch.object(chart, "bundled", lambda _: self.chart), mock.patch.object(services, "ENV", old_code):
            yield

    def install(self, root, values):
        """A cluster with the release's chart objects and settings, in which every service runs the release's code."""
        with self.in_sandboxes():
            cluster = Cluster(root, (*values, "parking.enabled=true"))
        try:
            cluster.stop("webhook")
            for part in SERVICES:
                _set_path(cluster, part, self._path)
            cluster.prepare()
        except BaseException:
            cluster.close()
            raise
        return cluster


def upgrade(cluster, part, how):
    """Replaces one service by this build, with the same flags."""
    cluster.stop(part, how=how)
    _set_path(cluster, part, "")
    cluster.start(part)


def _set_path(cluster, name, path):
    part = cluster.sandbox.part(name)
    cluster.sandbox.add(replace(part, env=part.env | {"PYTHONPATH": path}))
