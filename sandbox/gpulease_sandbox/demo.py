"""`gpulease demo`: pods share a card, one waits, and it starts when room is freed."""

import shutil
import tempfile
from pathlib import Path

import click

from gpulease.kube.api import LEASES, PODS
from gpulease.model.lease import Phase
from gpulease.model.reasons import Reason
from gpulease_sandbox import startup
from gpulease_sandbox.bundled import bundled
from gpulease_sandbox.errors import SandboxError
from gpulease_sandbox.main import kubernetes_option
from gpulease_sandbox.plan import NodeGroup, Plan
from gpulease_sandbox.sandbox import Sandbox

_NODE = NodeGroup("a100", count=1, gpus=1, model="A100-80GB", memory_mib=81920)
_NAMESPACE = "default"


@click.command("demo")
@kubernetes_option
def command(kubernetes: str) -> None:
    """Show pods sharing a GPU, on a throwaway local cluster.

    The control plane and gpulease are real, and the GPU node is simulated. It needs no root and no container engine.
    """
    root = Path(tempfile.mkdtemp(prefix="gpulease-demo-"))
    logs_matter = False
    try:
        sandbox = startup.up(root, Plan([_NODE], kubernetes=kubernetes), tethered=True)
        try:
            _Demo(sandbox).play()
        finally:
            sandbox.down()
    except SandboxError:
        logs_matter = (root / "logs").exists()
        raise
    finally:
        if logs_matter:
            click.echo(f"The logs are in {root / 'logs'}", err=True)
        else:
            shutil.rmtree(root)
    click.echo("\nThe cluster is gone again. For one that stays: gpulease sandbox up")


class _Demo:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox

    def play(self) -> None:
        _heading("1. One simulated node has one 80Gi card.")
        self._kubectl("get", "gpuledgers")

        _heading("2. Two pods ask for 40Gi and 24Gi with the annotation gpulease.io/memory, and share the card.")
        self._apply("sharing.yaml")
        self._wait_running("chat")
        self._wait_running("embeddings")
        self._kubectl("get", "gpuleases")

        _heading("3. A third asks for 32Gi. Only 16Gi are free, so it waits, and its lease says why.")
        self._apply("waiting.yaml")
        self._wait_lease("trainer", Phase.PENDING, Reason.WAITING_FOR_MEMORY)
        self._kubectl("get", "gpuleases")

        _heading("4. One pod goes. Once it has stopped, the waiting pod gets its memory and starts.")
        self._kubectl("delete", "pod", "embeddings")
        self._wait_lease("embeddings", Phase.ENDED)
        self._wait_running("trainer")
        self._kubectl("get", "gpuleases")
        self._kubectl("get", "pods")

    def _apply(self, file: str) -> None:
        path = f"manifests/demo/{file}"
        self._kubectl("apply", "-f", str(bundled(path)), shown=f"apply -f {path}")

    def _kubectl(self, *arguments: str, shown: str = "") -> None:
        click.secho(f"\n$ kubectl {shown or ' '.join(arguments)}", fg="cyan")
        result = self._sandbox.kubectl(*arguments)
        if result.returncode:
            raise SandboxError(f"kubectl failed: {result.stderr.strip()}")
        click.echo(result.stdout, nl=False)

    def _wait_running(self, pod: str) -> None:
        def running() -> bool:
            return bool(self._sandbox.api.get(PODS, pod, _NAMESPACE)["status"].get("phase") == "Running")

        self._sandbox.wait(running, f"pod {pod} did not start", "extender-0")
        self._wait_lease(pod, Phase.ACTIVE)

    def _wait_lease(self, pod: str, phase: Phase, reason: Reason | None = None) -> None:
        def reached() -> bool:
            leases = self._sandbox.api.items(LEASES, _NAMESPACE)
            statuses = (lease.get("status", {}) for lease in leases if lease["spec"]["podRef"]["name"] == pod)
            return any(each.get("phase") == phase and reason in (None, each.get("reason")) for each in statuses)

        self._sandbox.wait(reached, f"the lease of pod {pod} did not become {phase}", "operator")


def _heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)
