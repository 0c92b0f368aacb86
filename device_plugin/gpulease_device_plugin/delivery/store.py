"""The plugin's folder on the node. It outlasts the plugin, the kubelet and a reboot, as the kubelet's memory of
`Allocate` does.

    libgpulease.so, ld.so.preload   replaced by renaming, so a container's hard links keep the copy that it has mapped
    slots/SLOT                      a link to the name that the slot was last allocated under
    containers/NAME/run/            mounted at /run/gpulease; all files in it are hard links
    containers/NAME/dev/            the device nodes, under `devices`
    containers/NAME/grant           a link to its grant's id, once the gate has been passed
    grants/ID/                      `limits`, `count` and the pipes
    grants/ID/CONTAINER.part/       the same for a container with a part of its own, and a link that says which part

`Allocate` cannot know its pod, so it names what the gate will fill in. The name is never used again, and so a gate that
is skipped cannot hand over the last pod's cards or limit.
"""

import os
import secrets
import shutil
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from gpulease.model.grant import Grant
from gpulease.model.names import Json
from gpulease.model.request import Part
from gpulease.settings import Settings
from gpulease_device_plugin.capping import cap_files
from gpulease_device_plugin.capping.cap_files import LIBRARY
from gpulease_device_plugin.capping.folders import CapFolders
from gpulease_device_plugin.capping.limits import limits_of
from gpulease_device_plugin.delivery.host import CDI_KIND, CannotDeliver, Host

POD_FOLDER = "/run/gpulease"
_PRELOAD = "ld.so.preload"
# It ends the name of a container that was allocated without the library's mounts, which cannot be added later.
_BARE = "-bare"
_DRIVER_MOUNT = "/usr/local/nvidia"


class Store:
    """Makes and removes each container's files. `caps` has those of the grants."""

    def __init__(self, folder: Path, library: Path | None, host: Host, settings: Settings) -> None:
        self._folder, self._host, self._settings = folder, host, settings
        self._slots, self._containers = folder / "slots", folder / "containers"
        for subfolder in (self._slots, self._containers):
            subfolder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
        self.caps = CapFolders(folder / "grants", available=library is not None)
        if library:
            _install(folder / LIBRARY, library.read_bytes())
            _install(folder / _PRELOAD, f"{POD_FOLDER}/{LIBRARY}\n".encode())

    def allocate(self, slot: str, *, capped: bool) -> Json:
        """The kubelet's reply for one container. What it mounts must exist, or the runtime makes it a folder."""
        delivery = self._settings.delivery
        if (self._slots / slot).is_symlink():
            (self._slots / slot).unlink()
        has_library = capped and self.caps.available
        if delivery == "env" and not has_library:
            return {}
        name = f"{delivery}-{secrets.token_hex(16)}{'' if has_library else _BARE}"
        folder, mounts, reply = self._containers / name, {}, {}
        folder.mkdir()
        if has_library:
            self._make_pod_folder(folder / "run")
            mounts = {POD_FOLDER: folder / "run", f"/etc/{_PRELOAD}": folder / "run" / _PRELOAD}
        if delivery == "cdi":
            reply["cdi_devices"] = [{"name": f"{CDI_KIND}={name}"}]
        elif delivery == "devices":
            reply["devices"] = [{"container_path": "/dev", "host_path": str(folder / "dev"), "permissions": "rw"}]
            mounts[_DRIVER_MOUNT] = Path(self._settings.driver_dir)
        (self._slots / slot).symlink_to(name)
        for parent in (folder, self._containers, self._slots):
            _sync(parent)
        listed = [{"container_path": at, "host_path": str(path), "read_only": True} for at, path in mounts.items()]
        return reply | {"mounts": listed}

    def furnish(
        self,
        slot: str,
        grant: Grant,
        device_nodes: Callable[[str], Sequence[str]],
        *,
        capped: bool,
        part: Part | None = None,
    ) -> None:
        """Creates what is missing, before each start. A slot without a name was allocated with nothing to fill in."""
        name = self._name_of(slot)
        has_library = capped and name is not None and not name.endswith(_BARE)
        if capped and grant.is_capped and not has_library:
            raise CannotDeliver(f"the node has lost the cap's files in {self._folder}; create the pod again")
        if name is None:
            return
        folder, delivery = self._containers / name, name.partition("-")[0]
        folder.mkdir(exist_ok=True)
        if (owner := _target(folder / "grant")) is None:
            # An earlier plugin may have answered `Allocate`, and the grant's new files are for this one's library.
            (folder / "run" / LIBRARY).unlink(missing_ok=True)
            (folder / "grant").symlink_to(grant.id)
        elif owner != grant.id:
            raise CannotDeliver("its slot was allocated for another pod; create the pod again")
        limits = part.of(limits_of(grant)) if part else limits_of(grant)
        if has_library and not grant.allows_library:
            # The mounts were promised before the pod was known. An empty list of libraries makes them harmless.
            self._make_pod_folder(folder / "run")
            _install(folder / "run" / _PRELOAD, b"")
        elif has_library:
            self._make_pod_folder(folder / "run")
            for file in cap_files.files_in(self.caps.make(grant, part)):
                _link(file, folder / "run" / file.name)
        if delivery == "cdi":
            self._host.write_spec(name, list(map(device_nodes, limits)))
        elif delivery == "devices":
            self._host.copy_device_nodes(folder / "dev", [node for uuid in limits for node in device_nodes(uuid)])

    def unfurnished(self) -> list[str]:
        """The slots of the containers that have not been through the gate."""
        named = ((slot.name, self._containers / (_target(slot) or "")) for slot in self._slots.iterdir())
        return sorted(slot for slot, folder in named if _target(folder / "grant") is None)

    def sweep(self, live_grants: Collection[str], unowned_slots: Collection[str]) -> None:
        """Removes all that belongs to no live grant, and to no container that may yet come to the gate."""
        slots = {_target(slot): slot for slot in self._slots.iterdir()}
        for folder in list(self._containers.iterdir()):
            grant_id, slot = _target(folder / "grant"), slots.get(folder.name)
            if grant_id not in live_grants if grant_id else slot is None or slot.name in unowned_slots:
                if folder.name.startswith("cdi-"):
                    self._host.remove_spec(folder.name)
                if slot:
                    slot.unlink()
                shutil.rmtree(folder)
        for name, slot in slots.items():
            if slot.name in unowned_slots and slot.is_symlink() and not (self._containers / (name or "")).exists():
                slot.unlink()
        self.caps.sweep(live_grants)

    def _name_of(self, slot: str) -> str | None:
        return _target(self._slots / slot)

    def _make_pod_folder(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
        for name in (LIBRARY, _PRELOAD):
            _link(self._folder / name, folder / name)
        _sync(folder)


def _target(link: Path) -> str | None:
    """A symbolic link is made in one step, so it is whole after any crash."""
    return str(link.readlink()) if link.is_symlink() else None


def _link(source: Path, link: Path) -> None:
    if not link.exists():
        link.hardlink_to(source)


def _install(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        draft = path.with_name("draft")
        draft.write_bytes(content)
        draft.chmod(0o644)
        _sync(draft)
        draft.rename(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
