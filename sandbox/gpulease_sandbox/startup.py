"""Bringing a sandbox up: the control plane, then the chart's objects, then everything else side by side."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from gpulease.kube.api import LEDGERS, NODES, PODS
from gpulease.model.names import MANAGED_LABEL, REQUEST_PREFIX
from gpulease_sandbox import control_plane, credentials, services, supervisor
from gpulease_sandbox.chart import AGENT_USER, NAMESPACE, Chart
from gpulease_sandbox.client import SERVICE_ACCOUNTS
from gpulease_sandbox.credentials import Login
from gpulease_sandbox.errors import SandboxError
from gpulease_sandbox.folder import write_whole
from gpulease_sandbox.nodes.description import CardSpec, node_object
from gpulease_sandbox.nodes.volumes import STORAGE_CLASS
from gpulease_sandbox.part import Part
from gpulease_sandbox.plan import Plan
from gpulease_sandbox.programs import PROGRAMS, Say, fetch_kubernetes, say_on_stderr
from gpulease_sandbox.sandbox import Sandbox

# Who is not a ServiceAccount of the chart: the name of the kubeconfig, the user, and its group.
_STATIC_USERS = {
    "admin": ("admin", "system:masters"),
    "controller-manager": ("system:kube-controller-manager", "system:masters"),
    "default-scheduler": ("system:kube-scheduler", ""),
    "kubelet": ("gpulease-sandbox:kubelet", "system:masters"),
    "nodes": (AGENT_USER, ""),
}


def up(root: Path, plan: Plan, say: Say = say_on_stderr, *, tethered: bool = False) -> Sandbox:
    """Return once all is ready. A tethered sandbox ends with the calling process; a failed start leaves only logs."""
    programs = fetch_kubernetes(plan.kubernetes, say)
    chart = Chart(programs / "helm", plan)
    sandbox = Sandbox(root)
    lock = sandbox.folder.claim()
    try:
        sandbox.supervisor = supervisor.spawn(sandbox.folder, lock, tethered=tethered)
    finally:
        os.close(lock)
    try:
        _Startup(sandbox, plan, programs, chart).run(say)
    except BaseException:
        sandbox.down()
        raise
    return sandbox


class _Startup:
    def __init__(self, sandbox: Sandbox, plan: Plan, programs: Path, chart: Chart) -> None:
        self._sandbox = sandbox
        self._private = sandbox.folder.private
        self._plan = plan
        self._programs = programs
        self._chart = chart
        self._started: list[str] = []

    def run(self, say: Say) -> None:
        say(f"Starting etcd and kube-apiserver {self._plan.kubernetes}")
        self._write_files()
        self._start_api_server()
        say("Installing the chart's CRDs, roles, policies and webhook")
        webhook = services.webhook()
        self._install_chart(webhook.url)
        say("Starting the schedulers, gpulease and the simulated nodes")
        self._start_services(webhook)
        self._create_nodes()
        self._sandbox.wait_ready(*self._started)
        self._wait_until_usable()

    def _write_files(self) -> None:
        for program in PROGRAMS:
            (self._sandbox.folder.bin / program).symlink_to(self._programs / program)
        for name, text in self._chart.settings.items():
            write_whole(self._private / name, text)

    def _start_api_server(self) -> None:
        authority = credentials.write_keys(self._private)
        tokens = credentials.write_tokens(self._private, dict(_STATIC_USERS.values()))
        server = control_plane.api_server(self._programs, self._plan)
        for name, (user, _) in _STATIC_USERS.items():
            path = self._sandbox.kubeconfig if name == "admin" else self._sandbox.kubeconfig_of(name)
            Login(server.url, authority, tokens[user]).save(path)
        self._start(control_plane.etcd(self._programs))
        self._sandbox.wait((self._private / control_plane.ETCD_SOCKET).exists, "etcd did not listen", "etcd")
        self._start(server)
        self._sandbox.wait_ready(server.name)

    def _install_chart(self, webhook_url: str) -> None:
        everything = {"apiVersion": "v1", "kind": "List", "items": [*self._chart.objects(webhook_url), STORAGE_CLASS]}
        result = self._sandbox.kubectl("create", "--validate=false", "--filename=-", stdin=json.dumps(everything))
        if result.returncode:
            raise SandboxError(f"the API server refuses the chart: {result.stderr.strip()}")

    def _start_services(self, webhook: Part) -> None:
        self._start(webhook, account="gpulease-webhook")
        for number in range(self._plan.operators):
            self._start(services.operator(_numbered("operator", number)), account="gpulease-operator")
        self._start(services.nodes())
        for number in range(self._plan.extenders):
            extender = services.extender(f"extender-{number}")
            self._start(extender, account="gpulease-scheduler")
            if number < self._plan.schedulers:
                self._start_scheduler(_numbered("scheduler", number), extender.url)
        self._start_default_scheduler()
        self._start(control_plane.controller_manager(self._programs, self._plan, self._sandbox.settings))

    def _start_scheduler(self, name: str, extender_url: str) -> None:
        config = self._chart.scheduler_config(f"{name}.kubeconfig", extender_url)
        write_whole(self._private / f"{name}.json", json.dumps(config, indent=2))
        self._start(control_plane.scheduler(self._programs, self._plan, name), account="gpulease-scheduler")

    def _start_default_scheduler(self) -> None:
        name = "default-scheduler"
        config = self._chart.plain_scheduler_config(f"{name}.kubeconfig")
        write_whole(self._private / f"{name}.json", json.dumps(config, indent=2))
        self._start(control_plane.scheduler(self._programs, self._plan, name))

    def _start(self, part: Part, account: str = "") -> None:
        if account:
            self._sandbox.account_login(account).save(self._sandbox.kubeconfig_of(part.name))
        wanted = part.name.partition("-")[0] not in self._plan.without
        self._sandbox.add(replace(part, wanted=wanted))
        if wanted:
            self._started.append(part.name)

    def _create_nodes(self) -> None:
        slots = self._sandbox.settings.slots
        nodes = [
            node_object(name, [CardSpec(group.model, group.memory_mib)] * group.gpus, slots)
            for group in self._plan.nodes
            for name in group.node_names
        ]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda node: self._sandbox.api.create(NODES, node), nodes))

    def _wait_until_usable(self) -> None:
        sandbox, api = self._sandbox, self._sandbox.api
        for namespace in ("default", NAMESPACE):
            account = partial(api.get, SERVICE_ACCOUNTS, "default", namespace)
            sandbox.wait(account, "no default ServiceAccount appeared", "controller-manager")
        if "webhook" in self._started:
            sandbox.wait(self._webhook_answers, "the webhook admitted no pod", "webhook")
        if "nodes" in self._started:
            sandbox.wait(self._cards_published, "the nodes did not publish their cards", "nodes")

    def _webhook_answers(self) -> bool:
        metadata = {"name": "probe", "namespace": "default", "annotations": {REQUEST_PREFIX + "memory": "1Gi"}}
        pod = {"metadata": metadata, "spec": {"containers": [{"name": "probe", "image": "none"}]}}
        return MANAGED_LABEL in self._sandbox.api.create(PODS, pod, dry_run=True)["metadata"].get("labels", {})

    def _cards_published(self) -> bool:
        expected = sum(group.count for group in self._plan.nodes if group.gpus)
        return (
            sum(bool(ledger.get("status", {}).get("gpus")) for ledger in self._sandbox.api.items(LEDGERS)) >= expected
        )


def _numbered(name: str, number: int) -> str:
    return f"{name}-{number}" if number else name
