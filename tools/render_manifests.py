"""Write manifests/install.yaml and manifests/crds.yaml from the chart, for those who install without Helm."""

import subprocess

from gpulease_sandbox.programs import fetch_helm
from tools.build_image import ROOT

MANIFESTS = ROOT / "manifests"
# The scheduler's image tag follows this.
KUBERNETES_VERSION = "1.34.3"

_HEADER = "# Rendered from charts/gpulease by `make manifests`. Do not edit. See docs/install.md before you apply it.\n"
_NAMESPACE = """---
apiVersion: v1
kind: Namespace
metadata:
  name: gpulease-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
"""


def render_manifests() -> dict[str, str]:
    return {
        "install.yaml": _HEADER + _NAMESPACE + _helm_template(),
        "crds.yaml": _HEADER + _helm_template("--show-only=templates/crds.yaml"),
    }


def _helm_template(*options: str) -> str:
    command = [fetch_helm(), "template", "gpulease", ROOT / "charts/gpulease", "--namespace=gpulease-system"]
    rendered = subprocess.check_output([*command, f"--kube-version={KUBERNETES_VERSION}", "--no-hooks", *options])
    lines = rendered.decode().splitlines(keepends=True)
    return "".join(line for line in lines if line.strip() != "app.kubernetes.io/managed-by: Helm")


if __name__ == "__main__":
    for name, text in render_manifests().items():
        (MANIFESTS / name).write_text(text)
