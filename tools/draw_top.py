"""Write docs/top.svg: start a sandbox, give it a day's workload, and draw what `gpulease top` prints."""

import io
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from gpulease.kube.api import LEASES, NAMESPACES, PODS, QUOTAS
from gpulease.model.labels import lease_name
from gpulease.model.names import API_VERSION, REQUEST_PREFIX, Json
from gpulease_sandbox import startup
from gpulease_sandbox.client import SERVICE_ACCOUNTS
from gpulease_sandbox.nodes.description import PREFIX
from gpulease_sandbox.plan import NodeGroup, Plan
from gpulease_sandbox.sandbox import Sandbox

PICTURE = Path(__file__).parents[1] / "docs/top.svg"

_NODES = [NodeGroup("a100", 1, 3, "A100-80GB", 81920), NodeGroup("l4", 1, 1, "L4", 24576)]
# The pod, its request, and the memory that it uses. Those that use none have to wait.
_PODS = [
    ("serving/chat", {"memory": "48Gi"}, "44Gi"),
    ("serving/code", {"memory": "28Gi"}, "19Gi"),
    ("research/finetune", {"gpus": "1", "ttl": "12h", "models": "A100"}, "62Gi"),
    ("research/notebook", {"lease": "desk", "memory": "16Gi"}, "11Gi"),
    ("serving/embeddings", {"memory": "8Gi", "models": "L4"}, "6Gi"),
    ("serving/speech", {"memory": "6Gi", "models": "L4"}, "7Gi"),
    ("serving/chat-canary", {"memory": "56Gi"}, ""),
    ("research/sweep", {"memory": "24Gi"}, ""),
]


def populate(sandbox: Sandbox) -> None:
    api = sandbox.api
    for namespace in ("serving", "research"):
        api.create(NAMESPACES, {"metadata": {"name": namespace}})
        account = partial(api.get, SERVICE_ACCOUNTS, "default", namespace)
        sandbox.wait(account, "no default ServiceAccount appeared", "controller-manager")
    api.create(QUOTAS, _custom("GPUQuota", "team", memory="128Gi", leases=8))
    for name, request, uses in _PODS:
        if "lease" in request:
            api.create(LEASES, _custom("GPULease", request["lease"], memory="32Gi", ttl="8h"))
        _run_pod(sandbox, name, request, uses)


def _custom(kind: str, name: str, **spec: object) -> Json:
    return {"apiVersion": API_VERSION, "kind": kind, "metadata": {"namespace": "research", "name": name}, "spec": spec}


def _run_pod(sandbox: Sandbox, full_name: str, request: dict[str, str], uses: str) -> None:
    namespace, name = full_name.split("/")
    annotations = {REQUEST_PREFIX + key: value for key, value in request.items()} | {PREFIX + "uses": uses or "0"}
    metadata = {"namespace": namespace, "name": name, "annotations": annotations}
    pod = sandbox.api.create(PODS, {"metadata": metadata, "spec": {"containers": [{"name": "main", "image": "none"}]}})

    def settled() -> bool:
        status = sandbox.api.get(LEASES, lease_name(name, pod["metadata"]["uid"]), namespace).get("status", {})
        return "usedMiB" in status if uses else status.get("reason", "").startswith("Waiting")

    sandbox.wait(settled, f"{full_name} did not settle", "operator")


def draw(sandbox: Sandbox) -> str:
    command = [sys.executable, "-m", "gpulease_cli", "top", f"--kubeconfig={sandbox.kubeconfig}"]
    env = {"PATH": os.environ["PATH"], "FORCE_COLOR": "1", "TERM": "xterm", "PYTHONUTF8": "1"}
    text = Text.from_ansi(subprocess.check_output(command, env=env, encoding="utf-8").rstrip())
    console = Console(record=True, file=io.StringIO(), width=max(line.cell_len for line in text.split()) + 1)
    console.print(text)
    svg = console.export_svg(title="kubectl gpulease top", theme=MONOKAI, unique_id="top")
    return re.sub(r"@font-face \{.*?\}", "", svg, flags=re.DOTALL)  # they would be fetched from another site


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        running = startup.up(Path(folder), Plan(_NODES, values=["devicePlugin.probeInterval=1s"]), tethered=True)
        try:
            populate(running)
            PICTURE.write_text(draw(running))
        finally:
            running.down()
