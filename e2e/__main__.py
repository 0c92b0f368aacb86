"""Choose where the end-to-end tests run, build their images, and hand over to pytest."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from e2e.harness import images
from e2e.harness.containerd import fetch_containerd
from e2e.harness.local_node import check_host, local_node
from e2e.harness.node_init import ADMIN
from gpulease_sandbox.programs import DEFAULT_KUBERNETES, fetch_kubernetes, minor_version, say_on_stderr
from tools.build_image import ROOT, build_with_docker, docker_answers


def run_on_kind(pytest: list[str]) -> int:
    say_on_stderr("Testing on kind")
    build_with_docker(images.PRODUCT)
    return subprocess.run([*pytest, "--k8s-provider=kind"], cwd=ROOT).returncode


def run_on_local_node(pytest: list[str], folder: Path, programs: Path) -> int:
    check_host()
    os.environ["PATH"] = f"{fetch_containerd()}{os.pathsep}{os.environ['PATH']}"
    version = subprocess.check_output([programs / "kubeadm", "version", "--output=short"], text=True).strip()
    images.build_archives(folder / "images", programs, version)
    say_on_stderr(f"Starting a Kubernetes {version} node in {folder}")
    with local_node(folder, version) as first_process:
        kubeconfig = shutil.copy(folder / ADMIN, folder / "kubeconfig")  # pytest-kubernetes may delete it
        options = ["--k8s-provider=external", f"--k8s-kubeconfig={kubeconfig}"]
        enter = ["nsenter", f"--target={first_process}", "--net"]
        environment = os.environ | {"GPULEASE_E2E_NODE_PID": str(first_process)}
        return subprocess.run([*enter, *pytest, *options], cwd=ROOT, env=environment).returncode


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--kubernetes", type=minor_version, default=DEFAULT_KUBERNETES, show_default=True)
@click.argument("pytest_args", nargs=-1, type=click.UNPROCESSED)
def command(kubernetes: str, pytest_args: tuple[str, ...]) -> None:
    """Run the tests on kind where it and a Docker engine exist, otherwise on a kubelet on this machine.

    On kind, the cluster has the version that kind defaults to. Other arguments go to pytest.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the node is cleaned up
    programs = fetch_kubernetes(kubernetes)
    os.environ["PATH"] = os.pathsep.join([str(programs), os.environ["PATH"], "/usr/sbin", "/sbin"])
    pytest = [sys.executable, "-m", "pytest", "--override-ini=testpaths=e2e", "--timeout=900", *pytest_args]
    with tempfile.TemporaryDirectory(prefix="gpulease-e2e-") as folder:
        os.environ["GPULEASE_E2E_FOLDER"] = folder
        os.environ["KUBECACHEDIR"] = f"{folder}/kubectl"
        on_kind = shutil.which("kind") and docker_answers()
        sys.exit(run_on_kind(pytest) if on_kind else run_on_local_node(pytest, Path(folder), programs))


command()
