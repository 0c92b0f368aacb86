"""A handle on a sandbox that runs: its parts, its logins, and its end."""

import contextlib
import json
import os
import signal
import ssl
import subprocess
import time
import urllib.request
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from gpulease.kube.errors import ApiError
from gpulease.model.names import Json
from gpulease.settings import Settings
from gpulease_sandbox.chart import NAMESPACE
from gpulease_sandbox.client import SERVICE_ACCOUNTS, Client
from gpulease_sandbox.credentials import Login
from gpulease_sandbox.errors import SandboxError
from gpulease_sandbox.folder import Folder
from gpulease_sandbox.part import Part
from gpulease_sandbox.services import SETTINGS

PATIENCE = 180.0

_POLL = 0.1
_SLOWEST_POLL = 3.0
_YEAR = 365 * 86400


class Sandbox:
    """Any process can make one from the folder, and so stop, start and call the parts."""

    def __init__(self, root: Path) -> None:
        self.folder = Folder(root.absolute())
        self.supervisor: subprocess.Popen[bytes] | None = None  # known only to the process that started it

    @property
    def kubeconfig(self) -> Path:
        return self.folder.kubeconfig

    @cached_property
    def api(self) -> Client:
        """Acts as the cluster's admin."""
        return Client(Login.load(self.kubeconfig))

    @property
    def state(self) -> Json:
        state: Json = json.loads(self.folder.state.read_text())
        return state

    @property
    def settings_file(self) -> Path:
        return self.folder.private / SETTINGS

    @property
    def settings(self) -> Settings:
        return Settings.load(self.settings_file)

    def kubectl(self, *arguments: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
        argv = [str(self.folder.bin / "kubectl"), f"--kubeconfig={self.kubeconfig}"]
        argv += [f"--cache-dir={self.folder.private / 'kubectl'}", *arguments]
        return subprocess.run(argv, input=stdin, capture_output=True, text=True, timeout=PATIENCE)

    def account_login(self, name: str, namespace: str = NAMESPACE) -> Login:
        request = {"metadata": {"name": name, "namespace": namespace}, "spec": {"expirationSeconds": _YEAR}}
        token = self.api.create(SERVICE_ACCOUNTS, request, sub="token")["status"]["token"]
        return replace(self.api.login, token=token)

    def kubeconfig_of(self, name: str) -> Path:
        return self.folder.private / f"{name}.kubeconfig"

    def part(self, name: str) -> Part:
        return Part.load(self.folder.parts, name)

    def pid(self, name: str) -> int | None:
        pid: int | None = self.state["pids"].get(name)
        return pid

    def add(self, part: Part) -> None:
        part.save(self.folder.parts)

    def send_signal(self, name: str, number: int) -> None:
        if pid := self.pid(name):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def stop(self, name: str, number: int = signal.SIGKILL) -> None:
        """End a part, and keep it down until `start`."""
        self.add(replace(self.part(name), wanted=False))
        self.wait(lambda: name in self.state["stopped"], "the supervisor did not answer", "supervisor")
        self.send_signal(name, number)
        self.wait(lambda: self.pid(name) is None, f"{name} did not stop", name)

    def start(self, *names: str) -> None:
        for name in names:
            self.add(replace(self.part(name), wanted=True))
        self.wait_ready(*names)

    def wait_ready(self, *names: str) -> None:
        for name in names:
            self._wait_ready(self.part(name))

    def wait(self, done: Callable[[], object], complaint: str, suspect: str) -> None:
        """Poll until `done`. Give up, with the end of the suspect's log, if it keeps dying or time runs out."""
        deadline = time.monotonic() + PATIENCE
        exits_before = self._exits()
        last_error = ""
        while True:
            asked_at = time.monotonic()
            try:
                if done():
                    return
            except (ApiError, OSError) as error:
                last_error = f" ({error})"
            if not self.folder.in_use():
                raise SandboxError(f"the sandbox has stopped. {self.folder.log_tail('supervisor')}")
            for name, exits in self._exits().items():
                if exits >= exits_before.get(name, 0) + 3:
                    raise SandboxError(f"{name} keeps exiting. {self.folder.log_tail(name)}")
            if time.monotonic() > deadline:
                raise SandboxError(f"{complaint} in {PATIENCE:.0f} s{last_error}. {self.folder.log_tail(suspect)}")
            # A costly check, such as a list of thousands of ledgers, must leave the servers time to get on.
            time.sleep(min(max(_POLL, 3 * (time.monotonic() - asked_at)), _SLOWEST_POLL))

    def read_url(self, url: str) -> str:
        # Of all the parts, only the API server's metrics need a login.
        login = self.api.login
        headers = {"Authorization": f"Bearer {login.token}"} if url.startswith(login.server + "/") else {}
        with self._opener.open(urllib.request.Request(url, headers=headers), timeout=10) as response:
            return str(response.read().decode())

    def samples(self, part: str, name: str) -> list[Sample]:
        """One metric of a part."""
        text = self.read_url(self.part(part).ready.rpartition("/")[0] + "/metrics")
        lines = "\n".join(line for line in text.splitlines() if line.startswith((name + " ", name + "{")))
        return [sample for family in text_string_to_metric_families(lines) for sample in family.samples]

    def metric(self, part: str, name: str, **labels: str) -> float:
        """The sum of the samples that have these labels."""
        return sum(sample.value for sample in self.samples(part, name) if labels.items() <= sample.labels.items())

    def down(self) -> bool:
        """Stop every part and remove all but the logs. Return whether anything was running."""
        was_running = self.folder.in_use()
        for number in (signal.SIGTERM, signal.SIGKILL):
            # While the lock is held its pid is the supervisor's, and cannot have passed to another process.
            if self.folder.in_use() and (pid := self.folder.lock.read_text()):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), number)
            deadline = time.monotonic() + 15
            while self.folder.in_use() and time.monotonic() < deadline:
                time.sleep(_POLL)
        if self.folder.in_use():
            raise SandboxError(f"the sandbox in {self.folder.root} does not stop; see what holds {self.folder.lock}")
        if self.supervisor:
            self.supervisor.wait()
        if self.folder.lock.exists():
            self.folder.clear(keep_logs=True)
        return was_running

    def _wait_ready(self, part: Part) -> None:
        def ready() -> bool:
            return self.pid(part.name) is not None and (not part.ready or self.read_url(part.ready) is not None)

        self.wait(ready, f"{part.name} was not ready", part.name)

    def _exits(self) -> dict[str, int]:
        return self.state["exits"] if self.folder.state.exists() else {}

    @cached_property
    def _opener(self) -> urllib.request.OpenerDirector:
        tls = ssl.create_default_context(cadata=self.api.login.authority)
        return urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
