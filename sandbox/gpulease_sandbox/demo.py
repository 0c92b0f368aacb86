"""`gpulease demo`: a tour in the terminal, or a busy cluster behind the web page."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from gpulease_sandbox import startup, tour, workday
from gpulease_sandbox.errors import SandboxError
from gpulease_sandbox.main import kubernetes_option
from gpulease_sandbox.plan import Plan
from gpulease_sandbox.sandbox import Sandbox

_QUICK = ("devicePlugin.probeInterval=1s", "devicePlugin.idleAfter=5s", "leases.retention=2m")
_STIR_SECONDS = 10


@click.command("demo")
@click.option("--ui", is_flag=True, help="Keep a busy cluster running until Ctrl-C, and open the web page on it.")
@kubernetes_option
def command(ui: bool, kubernetes: str) -> None:
    """Show sharing, the cap, parking and a reclaim, on a throwaway local cluster.

    The control plane and gpulease are real, and the GPU nodes are simulated. It needs no root and no container engine.
    """
    root = Path(tempfile.mkdtemp(prefix="gpulease-demo-"))
    logs_matter = False
    try:
        plan = Plan(workday.NODES if ui else tour.NODES, kubernetes=kubernetes, values=_QUICK)
        sandbox = startup.up(root, plan, tethered=True)
        try:
            if ui:
                with contextlib.suppress(KeyboardInterrupt):
                    _show_page(sandbox)
            else:
                tour.Tour(sandbox).play()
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


def _show_page(sandbox: Sandbox) -> None:
    day = workday.Workday(sandbox)
    day.begin()
    click.echo(f"For kubectl: export KUBECONFIG={sandbox.kubeconfig}")
    argv = [sys.executable, "-m", "gpulease_cli", "ui", "--min-age=10s"]
    with subprocess.Popen(argv, env=os.environ | {"KUBECONFIG": str(sandbox.kubeconfig)}) as page:
        try:
            for _ in day.changes():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    page.wait(_STIR_SECONDS)
                    return
        finally:
            page.terminate()
