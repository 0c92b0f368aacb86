"""A provisioner of local disks. Each volume can be used only on the node that its first pod was scheduled to."""

import contextlib

from gpulease.kube.api import VOLUMES, Api
from gpulease.kube.errors import Conflict, NotFound
from gpulease.model.labels import safe_label
from gpulease.model.names import HOSTNAME_LABEL, Json

PROVISIONER = "sandbox.gpulease.io/local"
STORAGE_CLASS = {
    "apiVersion": "storage.k8s.io/v1",
    "kind": "StorageClass",
    "metadata": {"name": "local", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
    "provisioner": PROVISIONER,
    "volumeBindingMode": "WaitForFirstConsumer",
}


async def provision(api: Api, claim: Json) -> None:
    """Makes a claim's volume, if it is this provisioner's turn. Kubernetes' own controller then binds the two."""
    metadata, spec = claim["metadata"], claim["spec"]
    annotations = metadata.get("annotations") or {}
    node = annotations.get("volume.kubernetes.io/selected-node")
    if spec.get("volumeName") or not node or annotations.get("volume.kubernetes.io/storage-provisioner") != PROVISIONER:
        return
    on_node = {"key": HOSTNAME_LABEL, "operator": "In", "values": [safe_label(node)]}
    volume = {
        "capacity": spec["resources"]["requests"],
        "accessModes": spec["accessModes"],
        "volumeMode": spec["volumeMode"],
        "storageClassName": spec["storageClassName"],
        "claimRef": {key: metadata[key] for key in ("namespace", "name", "uid")},
        "local": {"path": f"/volumes/{metadata['uid']}"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
    }
    with contextlib.suppress(Conflict):
        await api.create(VOLUMES, {"metadata": {"name": _volume_name(claim)}, "spec": volume})


async def release(api: Api, claim: Json) -> None:
    with contextlib.suppress(NotFound):
        await api.delete(VOLUMES, _volume_name(claim), None)


def _volume_name(claim: Json) -> str:
    return f"pvc-{claim['metadata']['uid']}"
