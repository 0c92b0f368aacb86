"""The archive that krew installs, and the manifest that names it."""

import hashlib
import tarfile
from pathlib import Path

import yaml

from tools.build_image import ROOT

LAUNCHER = "kubectl-gpulease"


def write_plugin(wheel: Path, version: str, downloads: str) -> None:
    """Writes both beside the wheel. `downloads` is the address under which the release's files will be."""
    archive = wheel.with_name(f"kubectl-gpulease-{version}.tar.gz")
    with tarfile.open(archive, "w:gz") as files:
        files.add(ROOT / "tools/krew-launcher.sh", LAUNCHER)
        for path in (wheel, ROOT / "requirements.txt"):
            files.add(path, path.name)
    platform = {
        "selector": {"matchExpressions": [{"key": "os", "operator": "In", "values": ["linux", "darwin"]}]},
        "uri": f"{downloads.rstrip('/')}/{archive.name}",
        "sha256": hashlib.sha256(archive.read_bytes()).hexdigest(),
        "bin": LAUNCHER,
    }
    spec = {
        "version": f"v{version}",
        "shortDescription": "See and manage shared GPUs",
        "description": "Shows who holds which GPU memory under gpulease, who waits and why, and what is wasted.",
        "caveats": "It needs Python 3.11 or later, and installs its dependencies at its first run.",
        "platforms": [platform],
    }
    manifest = {"apiVersion": "krew.googlecontainertools.github.com/v1alpha2", "kind": "Plugin"}
    wheel.with_name("gpulease.yaml").write_text(
        yaml.safe_dump(manifest | {"metadata": {"name": "gpulease"}, "spec": spec}, sort_keys=False)
    )
