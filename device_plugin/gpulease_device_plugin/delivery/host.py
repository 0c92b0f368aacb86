"""The node's own NVIDIA files: its device nodes, its CDI spec and libraries. The plugin sees them under `root`."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

import orjson
import yaml

from gpulease.model.names import Json

CDI_KIND = "gpulease.io/gpu"
_SPEC_FOLDERS = ("run/cdi", "etc/cdi")  # the runtime lets the first win
_CONTROL_NODES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset")
_CARD_NODE = re.compile(r"/dev/nvidia(-caps/nvidia-cap)?[0-9]+")
_OLDEST_CDI = "0.5.0"  # the first in which a device's name may hold anything that ours do


class CannotDeliver(Exception):
    """The text names what the node lacks, and reaches the pod's events."""


class Host:
    """Reads what NVIDIA's driver and toolkit have put on the node, and writes our CDI specs there."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def mig_nodes(self, minor: int, gpu_instance: int, compute_instance: int) -> list[str]:
        """The two capabilities that open a MIG instance."""
        minors = dict(map(str.split, (self._root / "proc/driver/nvidia-caps/mig-minors").read_text().splitlines()))
        instance = f"gpu{minor}/gi{gpu_instance}"
        return [
            f"nvidia-caps/nvidia-cap{minors[f'{name}/access']}"
            for name in (instance, f"{instance}/ci{compute_instance}")
        ]

    def copy_device_nodes(self, folder: Path, cards: Sequence[str]) -> None:
        """The runtime follows no links in a folder of devices. A node's numbers can change with a reboot."""
        folder.mkdir(exist_ok=True)
        for name in (*_CONTROL_NODES, *cards):
            source, copy = self._root / "dev" / name, folder / name
            if not source.exists():
                if name in (*cards, *_CONTROL_NODES[:2]):
                    raise CannotDeliver(f"the node has no /dev/{name}; load the driver's modules")
            elif not copy.exists() or copy.stat().st_rdev != source.stat().st_rdev:
                copy.parent.mkdir(exist_ok=True)
                copy.unlink(missing_ok=True)
                os.mknod(copy, stat.S_IFCHR, source.stat().st_rdev)
            if copy.exists():
                copy.chmod(0o666)

    def write_spec(self, name: str, cards: Sequence[Sequence[str]]) -> None:
        """One device with these cards, and all that NVIDIA's spec gives to any container with a card."""
        spec, edits = self._nvidia_spec(), dict[str, list[Json]]()
        for part in (spec.get("containerEdits") or {}, *(_edits_of_card(spec, nodes) for nodes in cards)):
            for kind, entries in part.items():
                if isinstance(entries, list):
                    edits[kind] = [
                        *edits.get(kind, ()),
                        *(entry for entry in entries if entry not in edits.get(kind, ())),
                    ]
        version = max(spec["cdiVersion"], _OLDEST_CDI, key=lambda text: [int(part) for part in text.split(".")])
        content = orjson.dumps(
            {"cdiVersion": version, "kind": CDI_KIND, "devices": [{"name": name, "containerEdits": edits}]}
        )
        path = self._spec_path(name)
        if not path.exists() or path.read_bytes() != content:
            path.parent.mkdir(exist_ok=True)
            path.with_suffix(".tmp").write_bytes(content)
            path.with_suffix(".tmp").rename(path)

    def remove_spec(self, name: str) -> None:
        for suffix in (".json", ".tmp"):
            self._spec_path(name).with_suffix(suffix).unlink(missing_ok=True)

    def library(self, name: str, driver_dir: str) -> Path:
        """Finds a library in the driver's folder if there is one, and otherwise where NVIDIA's spec mounts it from."""
        if driver_dir:
            found = sorted((self._root / driver_dir.lstrip("/") / "lib64").glob(f"{name}.*"))
        else:
            mounts = (self._nvidia_spec().get("containerEdits") or {}).get("mounts") or ()
            found = [self._root / mount["hostPath"].lstrip("/") for mount in mounts if f"/{name}." in mount["hostPath"]]
        # An absolute link would lead out of the host's files and into our own.
        if (library := next((path for path in found if path.is_file() and not path.is_symlink()), None)) is None:
            raise CannotDeliver(f"there is no {name} in {driver_dir + '/lib64' if driver_dir else 'the CDI spec'}")
        return library

    def _spec_path(self, name: str) -> Path:
        return self._root / _SPEC_FOLDERS[0] / f"gpulease-{name}.json"

    def _nvidia_spec(self) -> Json:
        """GPU Operator writes only one for management, whose one device is all cards."""
        if (spec := min(self._nvidia_specs(), key=lambda spec: spec["kind"] != "nvidia.com/gpu", default=None)) is None:
            raise CannotDeliver("the node has no CDI spec of NVIDIA's; run `nvidia-ctk cdi generate` on it")
        return spec

    def _nvidia_specs(self) -> Iterator[Json]:
        paths = (path for folder in _SPEC_FOLDERS for path in sorted((self._root / folder).glob("*")))
        for path in (
            path for path in paths if path.suffix in (".json", ".yaml") and not path.name.startswith("gpulease-")
        ):
            try:
                spec = yaml.load(path.read_bytes(), yaml.CSafeLoader)
            except (OSError, yaml.YAMLError):
                continue  # another vendor's, or one that is being written
            if isinstance(spec, dict) and str(spec.get("kind")).endswith("nvidia.com/gpu"):
                yield spec


def _edits_of_card(spec: Json, own_nodes: Sequence[str]) -> Json:
    """A spec names its devices by index, by UUID or both, so a card is found by its nodes."""

    def nodes(edits: Json) -> list[Json]:
        return list(edits.get("deviceNodes") or ())

    own = {f"/dev/{name}" for name in own_nodes}
    candidates = (device.get("containerEdits") or {} for device in spec.get("devices") or ())
    having = (edits for edits in candidates if own <= {node["path"] for node in nodes(edits)})
    if (edits := min(having, key=lambda device: len(nodes(device)), default=None)) is None:
        raise CannotDeliver(
            f"NVIDIA's CDI spec has no {max(own, key=len)}; run `nvidia-ctk cdi generate` on the node again"
        )
    cards = {node["path"] for node in nodes(edits) if _CARD_NODE.fullmatch(node["path"])}
    if spec["kind"] == "nvidia.com/gpu" and cards == own:
        return edits
    wanted = {*own, *(f"/dev/{name}" for name in _CONTROL_NODES)}
    return {"deviceNodes": [node for node in nodes(edits) if node["path"] in wanted]}
