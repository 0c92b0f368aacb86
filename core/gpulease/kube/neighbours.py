"""The kinds of other tools that gpulease reads. Their CRDs may be absent, or served in another version."""

import contextlib
from typing import NamedTuple

from gpulease.kube.api import Api, Resource
from gpulease.kube.errors import Forbidden, NotFound
from gpulease.model.names import Json


class ForeignKind(NamedTuple):
    """A kind, with its versions from the newest."""

    group: str
    versions: tuple[str, ...]
    plural: str
    namespaced: bool = True

    async def get(self, api: Api, name: str, namespace: str | None = None) -> Json | None:
        """Returns None for an object that is missing or may not be read. Any other failure is raised."""
        for resource in self._resources():
            with contextlib.suppress(NotFound, Forbidden):
                return await api.get(resource, name, namespace)
        return None

    async def list(self, api: Api, namespace: str | None = None) -> tuple[Json, ...]:
        """Returns nothing if the kind is not served. Raises Forbidden."""
        for resource in self._resources():
            with contextlib.suppress(NotFound):
                return tuple((await api.list(resource, namespace)).items)
        return ()

    def _resources(self) -> tuple[Resource, ...]:
        return tuple(Resource(self.group, version, self.plural, self.namespaced) for version in self.versions)


_KUEUE, _DRA = ("kueue.x-k8s.io", ("v1beta2", "v1beta1")), ("resource.k8s.io", ("v1", "v1beta2", "v1beta1"))

JOB_SETS = ForeignKind("jobset.x-k8s.io", ("v1alpha2",), "jobsets")
LOCAL_QUEUES = ForeignKind(*_KUEUE, "localqueues")
CLUSTER_QUEUES = ForeignKind(*_KUEUE, "clusterqueues", namespaced=False)
RESOURCE_FLAVORS = ForeignKind(*_KUEUE, "resourceflavors", namespaced=False)
RESOURCE_CLAIMS = ForeignKind(*_DRA, "resourceclaims")
CLAIM_TEMPLATES = ForeignKind(*_DRA, "resourceclaimtemplates")
RESOURCE_SLICES = ForeignKind(*_DRA, "resourceslices", namespaced=False)
VOLCANO_JOBS = ForeignKind("batch.volcano.sh", ("v1alpha1",), "jobs")


def covered_resources(cluster_queue: Json) -> set[str]:
    return {name for group in cluster_queue["spec"].get("resourceGroups") or () for name in group["coveredResources"]}


async def devices_claimed(api: Api, namespace: str, claim: Json) -> Json | None:
    """Reads what one of a pod's `resourceClaims` asks for. Returns None if the claim or its template is missing."""
    if template := claim.get("resourceClaimTemplateName"):
        body = await CLAIM_TEMPLATES.get(api, template, namespace)
        return body and (body["spec"]["spec"].get("devices") or {})
    body = await RESOURCE_CLAIMS.get(api, name, namespace) if (name := claim.get("resourceClaimName")) else None
    return body and (body["spec"].get("devices") or {})


def device_classes(devices: Json) -> set[str]:
    """Before the API's v1beta2, a request had the fields of `exactly` itself."""
    ways = (way for request in devices.get("requests") or () for way in request.get("firstAvailable") or [request])
    return {way.get("exactly", way).get("deviceClassName", "") for way in ways}
