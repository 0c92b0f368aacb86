"""The one real cluster that integration tests share: its parts, its settings and its logs."""

import contextlib
import json
import os
import re
import signal

from msgspec.structs import replace

from gpulease_sandbox import services, startup
from gpulease_sandbox.chart import Chart
from gpulease_sandbox.client import Client
from gpulease_sandbox.folder import write_whole
from gpulease_sandbox.plan import Plan
from gpulease_sandbox.programs import DEFAULT_KUBERNETES
from tests.support.extender import ExtenderClient
from tests.support.faults import is_among
from tests.support.proxy import EVERYONE, Proxy
from tests.support.waiting import eventually

KUBERNETES = os.environ.get("GPULEASE_TEST_KUBERNETES") or DEFAULT_KUBERNETES
QUICK_VALUES = (
    "leases.settleAfter=3s",
    "leases.sweepInterval=2s",
    "leases.nodeLostAfter=3s",
    "devicePlugin.probeInterval=1s",
)

EXTENDERS = ("extender-0", "extender-1")  # the scheduler calls the first
SPARES = ("operator-1", "scheduler-1")  # stopped until a test starts them; this scheduler calls the second extender
SERVICES = (*EXTENDERS, "operator", "operator-1", "webhook", "nodes")
_PROXIED = (*EXTENDERS, "operator", "nodes", "scheduler", *SPARES)
_FAR_FROM_UTC = {"TZ": "XXX-13:45"}  # with an odd offset, so that any use of local time shows


class Cluster:
    def __init__(self, root, values=QUICK_VALUES, **options):
        self._plan = Plan((), 2, 2, 2, KUBERNETES, values, without=EVERYONE, **options)
        self.sandbox = startup.up(root, self._plan, tethered=True)
        self.api, self.kubectl, self.kubeconfig = self.sandbox.api, self.sandbox.kubectl, self.sandbox.kubeconfig
        self.proxy = Proxy(self.sandbox)
        for part in _PROXIED:
            self.proxy.route(part)
        self.extenders = [ExtenderClient(url) for url in self.sandbox.state["extenders"]]
        self._values, self._configured = (), ()
        for part in SERVICES:
            self.sandbox.add(replace(self.sandbox.part(part), env=services.ENV | _FAR_FROM_UTC))
        self._log_starts = {}

    @property
    def settings(self):
        return self.sandbox.settings

    def prepare(self, values=(), of=SERVICES):
        """Undo what the last test did to the parts, and run the services in `of` with these chart values."""
        self.proxy.drop_faults()
        if tuple(values) != self._values:
            self._configure(tuple(values), [part for part in SERVICES if values and is_among(part, of)])
        state = self.sandbox.state
        self.stop(*(part for part in SPARES if part not in state["stopped"]))
        self.start(*(part for part in state["ready"] if part not in SPARES))
        self.proxy.forget_calls()
        self._log_starts = {log.stem: log.stat().st_size for log in self.sandbox.folder.logs.iterdir()}

    def close(self):
        self.sandbox.down()
        self.proxy.close()

    def stop(self, *parts, how=signal.SIGKILL):
        """They stay down until `start`, or the next test."""
        for part in parts:
            self.sandbox.stop(part, how)

    def start(self, *parts):
        """Return when they are ready."""
        self.sandbox.start(*parts)

    def restart(self, *parts, how=signal.SIGKILL):
        self.stop(*parts, how=how)
        self.start(*parts)

    def kill(self, part):
        """kill -9, returning once it is dead. It comes back by itself."""
        pid = self.sandbox.pid(part)
        self.sandbox.send_signal(part, signal.SIGKILL)
        eventually(lambda: self.sandbox.pid(part) != pid or pid is None, what=f"{part} is alive")

    @contextlib.contextmanager
    def frozen(self, part):
        """Meanwhile it keeps its connections, and answers nothing."""
        self.sandbox.send_signal(part, signal.SIGSTOP)
        try:
            yield
        finally:
            self.sandbox.send_signal(part, signal.SIGCONT)

    @contextlib.contextmanager
    def chart_objects(self, *values):
        """For a while, the chart's roles and webhook conditions are those of these values."""
        self._apply_chart(values)
        try:
            yield
        finally:
            self._apply_chart(())

    def _apply_chart(self, values):
        chart = Chart(self.sandbox.folder.bin / "helm", replace(self._plan, values=values))
        changing = {("ClusterRole", "gpulease-operator"), ("MutatingWebhookConfiguration", "gpulease")}
        objects = (each for each in chart.objects(self.sandbox.part("webhook").url))
        changing |= {(kind, "gpulease-autoscaling") for kind in ("ConfigMap", "Role", "RoleBinding")}
        items = [each for each in objects if (each["kind"], each["metadata"]["name"]) in changing]
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        result = self.kubectl("apply", "--server-side", "--force-conflicts", "--filename=-", stdin=listing)
        assert result.returncode == 0, result.stderr

    def api_as(self, user):
        """A client with the rights of this user, who has none until a RoleBinding names it."""
        return Client(self.api.login, {"Impersonate-User": user})

    def metric(self, part, name, **labels):
        """The sum of the samples with this name and these labels. Counters run on from earlier tests."""
        return self.sandbox.metric(part, name, **labels)

    def log(self, part):
        """What the part has logged during this test."""
        path = self.sandbox.folder.log(part)
        if not path.exists():
            return ""
        with path.open("rb") as log:
            log.seek(self._log_starts.get(part, 0))
            return log.read().decode(errors="replace")

    def crashes(self):
        """The parts that have failed by themselves during this test, rather than by a signal."""
        return re.findall(r"^(\S+) exited with status [1-9]", self.log("supervisor"), re.MULTILINE)

    def _configure(self, values, parts):
        plan = replace(self._plan, values=(*self._plan.values, *values))
        settings = Chart(self.sandbox.folder.bin / "helm", plan).settings
        self._values = None
        self.stop(*{*self._configured, *parts})
        for name, text in settings.items():
            write_whole(self.sandbox.folder.private / name, text)
        self._values, self._configured = values, parts
