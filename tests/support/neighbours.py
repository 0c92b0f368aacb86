"""Stand-ins for the CRDs of other tools, whose controllers cannot be installed in CI."""

import contextlib

from gpulease.kube.api import Resource
from gpulease.kube.errors import Conflict

CRDS = Resource("apiextensions.k8s.io", "v1", "customresourcedefinitions", False)


def stand_in_crd(scene, group, version, kind, *, namespaced=True):
    """Of the same name and version as the real one, with any fields. Returns a function that creates an object."""
    plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    versions = [{"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}]
    scope = "Namespaced" if namespaced else "Cluster"
    spec = {"group": group, "scope": scope, "names": {"plural": plural, "kind": kind}, "versions": versions}
    metadata = {"name": f"{plural}.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}}
    with contextlib.suppress(Conflict):  # an earlier test has made it
        crd = scene.create(CRDS, {"metadata": metadata, "spec": spec})
        crd.wait(lambda: crd.status.get("conditions") and crd.condition("Established").get("status") == "True")

    def create(name, namespace, annotations=None, labels=None, **spec):
        metadata = {"name": name, "namespace": namespace, "annotations": annotations, "labels": labels}
        body = {"apiVersion": f"{group}/{version}", "kind": kind, "metadata": metadata, "spec": spec}
        made = scene.create(Resource(group, version, plural, namespaced), body)
        scene.foreign.append(made)
        return made

    return create
