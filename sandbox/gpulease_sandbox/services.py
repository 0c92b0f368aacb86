"""The command lines of gpulease's own services and of the simulated nodes."""

import sys

from gpulease_sandbox.chart import NAMESPACE
from gpulease_sandbox.part import LOOPBACK, Part, free_port

SETTINGS = "settings.json"
KUBELET_KUBECONFIG = "kubelet.kubeconfig"
ENV = {"GPULEASE_DEBUG": "1"}  # a crash leaves its traceback in the log


def extender(name: str) -> Part:
    port = free_port()
    return _service(
        name, "gpulease_cli", "extender", f"--host={LOOPBACK}", f"--port={port}", url=f"http://{LOOPBACK}:{port}"
    )


def webhook() -> Part:
    port = free_port()
    flags = f"--host={LOOPBACK}", f"--port={port}", f"--dns-name={LOOPBACK}", f"--namespace={NAMESPACE}"
    return _service("webhook", "gpulease_cli", "webhook", *flags, url=f"https://{LOOPBACK}:{port}")


def operator(name: str) -> Part:
    return _service(name, "gpulease_cli", "operator")


def nodes() -> Part:
    return _service("nodes", "gpulease_sandbox.nodes.main", f"--kubelet-kubeconfig={KUBELET_KUBECONFIG}")


def _service(name: str, module: str, *arguments: str, url: str = "") -> Part:
    port = free_port()
    common = [f"--kubeconfig={name}.kubeconfig", f"--config={SETTINGS}", f"--health-port={port}"]
    argv = [sys.executable, "-m", module, *arguments, *common]
    return Part(name, argv, ready=f"http://{LOOPBACK}:{port}/readyz", url=url, env=ENV)
