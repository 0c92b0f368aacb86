"""Running `gpulease` against the test cluster: in this process where that will do, since a start costs a second."""

import contextlib
import json
import os
import pty
import subprocess
import sys
import threading
from pathlib import Path

from click.testing import CliRunner

from gpulease.kube.api import LEASES, Resource
from gpulease.kube.errors import Forbidden
from gpulease_cli.main import cli
from gpulease_sandbox.client import SERVICE_ACCOUNTS
from tests.support.waiting import eventually

SCRIPTS = Path(sys.executable).parent
ROLE_BINDINGS = Resource("rbac.authorization.k8s.io", "v1", "rolebindings", True)


def grant_role(scene, role):
    """Makes the ServiceAccount `member`, with this built-in role in the scene's namespace only. Returns its user."""
    scene.create(SERVICE_ACCOUNTS, {"metadata": {"name": "member"}})
    subject = {"kind": "ServiceAccount", "name": "member", "namespace": scene.namespace}
    reference = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role}
    scene.create(ROLE_BINDINGS, {"metadata": {"name": "member"}, "subjects": [subject], "roleRef": reference})
    user = f"system:serviceaccount:{scene.namespace}:member"

    def in_force():
        with contextlib.suppress(Forbidden):
            return scene.cluster.api_as(user).items(LEASES, scene.namespace) is not None

    eventually(in_force)
    return user


class Cli:
    """Its kubeconfig names the scene's namespace."""

    def __init__(self, scene, folder, role=None):
        if role:
            grant_role(scene, role)
        login = scene.cluster.sandbox.account_login("member", scene.namespace) if role else scene.api.login
        self.kubeconfig = login.save(folder / f"{role or 'cluster-admin'}.kubeconfig")
        config = json.loads(self.kubeconfig.read_text())
        config["contexts"][0]["context"]["namespace"] = scene.namespace
        self.kubeconfig.write_text(json.dumps(config))
        path = os.pathsep.join(map(str, (SCRIPTS, scene.cluster.sandbox.folder.bin, os.environ["PATH"])))
        self.env = {"KUBECONFIG": str(self.kubeconfig), "PATH": path, "HOME": str(folder), "TERM": "xterm"}

    def invoke(self, *arguments):
        return CliRunner().invoke(cli, arguments, env=self.env | {"FORCE_COLOR": None}, catch_exceptions=False)

    def __call__(self, *arguments):
        """The output of a command that succeeds."""
        result = self.invoke(*arguments)
        assert result.exit_code == 0, result.output
        return result.stdout

    def data(self, *arguments):
        return json.loads(self(*arguments, "-o", "json"))

    def error(self, *arguments):
        """The one line of a command that fails."""
        result = self.invoke(*arguments)
        assert result.exit_code == 1, result.output
        (line,) = result.stderr.splitlines()
        assert line.startswith("Error: ") and line.isprintable()
        return line

    def shell(self, *argv, **env):
        return subprocess.run(argv, env=self.env | env, capture_output=True, text=True, timeout=120)

    @contextlib.contextmanager
    def started(self, *arguments, terminal=False):
        running = Running([SCRIPTS / "gpulease", *arguments], self.env | {"COLUMNS": "200", "LINES": "50"}, terminal)
        try:
            yield running
        finally:
            running.process.kill()
            running.wait()


class Running:
    def __init__(self, argv, env, terminal):
        ours, theirs = pty.openpty() if terminal else os.pipe()
        # A shell starts its background jobs with SIGINT ignored, and the command would inherit that from pytest.
        argv = ["/usr/bin/env", "--default-signal=INT", *argv]
        self.process = subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs)
        os.close(theirs)
        self._read = bytearray()
        self._reader = threading.Thread(target=self._collect, args=[ours])
        self._reader.start()

    @property
    def output(self):
        return self._read.decode(errors="replace")

    def expect(self, text):
        __tracebackhide__ = True
        eventually(lambda: text in self.output, what=lambda: f"{text!r} is not in {self.output[-3000:]!r}")

    def wait(self):
        status = self.process.wait(120)
        self._reader.join()
        return status

    def _collect(self, descriptor):
        with contextlib.suppress(OSError):  # how a terminal ends
            while chunk := os.read(descriptor, 65536):
                self._read += chunk
        os.close(descriptor)
