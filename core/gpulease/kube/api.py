"""The few API calls that gpulease makes. Objects are plain JSON, since models cost 15 times as much to build."""

from collections.abc import AsyncIterator, Sequence
from enum import StrEnum
from typing import NamedTuple, Protocol
from urllib.parse import quote

from msgspec import Struct

from gpulease.model.names import GROUP, VERSION, Json


class Resource(Struct, frozen=True):
    """A kind of object, as the API server's paths name it."""

    group: str
    version: str
    plural: str
    namespaced: bool

    def path(self, namespace: str | None = None, name: str | None = None, sub: str | None = None) -> str:
        parts = ["apis", self.group, self.version] if self.group else ["api", self.version]
        if self.namespaced and namespace:
            parts += ["namespaces", namespace]
        parts += [part for part in (self.plural, name, sub) if part]
        return "/" + "/".join(quote(part, safe="") for part in parts)


PODS = Resource("", "v1", "pods", True)
NODES = Resource("", "v1", "nodes", False)
NAMESPACES = Resource("", "v1", "namespaces", False)
EVENTS = Resource("", "v1", "events", True)
SECRETS = Resource("", "v1", "secrets", True)
RESOURCE_QUOTAS = Resource("", "v1", "resourcequotas", True)
BUDGETS = Resource("policy", "v1", "poddisruptionbudgets", True)
PRIORITY_CLASSES = Resource("scheduling.k8s.io", "v1", "priorityclasses", False)
LEDGERS = Resource(GROUP, VERSION, "gpuledgers", False)
LEASES = Resource(GROUP, VERSION, "gpuleases", True)
HISTORIES = Resource(GROUP, VERSION, "gpuhistories", True)
HEARTBEATS = Resource("coordination.k8s.io", "v1", "leases", True)
QUOTAS = Resource(GROUP, VERSION, "gpuquotas", True)
VOLUME_CLAIMS = Resource("", "v1", "persistentvolumeclaims", True)
VOLUMES = Resource("", "v1", "persistentvolumes", False)
STORAGE_CLASSES = Resource("storage.k8s.io", "v1", "storageclasses", False)
TEAMS = Resource(GROUP, VERSION, "gputeams", False)


class Listing(NamedTuple):
    """One page of a list."""

    items: Sequence[Json]
    version: str
    next_page: str = ""


class PatchType(StrEnum):
    """The forms of a patch, by their media types."""

    MERGE = "application/merge-patch+json"
    STRATEGIC = "application/strategic-merge-patch+json"  # it can change one of a pod's conditions and keep the others
    JSON = "application/json-patch+json"  # a list of steps, which can test single fields


class Api(Protocol):
    """Every read is a live read. Failures are `gpulease.kube.errors.ApiError`s."""

    async def get(self, resource: Resource, name: str, namespace: str | None = None) -> Json: ...

    async def list(
        self,
        resource: Resource,
        namespace: str | None = None,
        *,
        labels: str = "",
        fields: str = "",
        limit: int = 0,
        page: str = "",
    ) -> Listing: ...

    async def create(self, resource: Resource, body: Json, *, sub: str | None = None, dry_run: bool = False) -> Json:
        """With `sub` (binding, eviction), the body's metadata names the object that it belongs to."""

    async def replace(self, resource: Resource, body: Json, *, sub: str | None = None) -> Json: ...

    async def patch(
        self,
        resource: Resource,
        name: str,
        namespace: str | None,
        body: Json | Sequence[Json],
        *,
        sub: str | None = None,
        form: PatchType = PatchType.MERGE,
    ) -> Json:
        """A `uid` or `resourceVersion` in a merge patch's metadata is a precondition."""

    async def delete(
        self,
        resource: Resource,
        name: str,
        namespace: str | None = None,
        *,
        uid: str | None = None,
        version: int | None = None,
        grace: int | None = None,
    ) -> None: ...

    def watch(
        self, resource: Resource, version: str, namespace: str | None = None, *, labels: str = "", fields: str = ""
    ) -> AsyncIterator[tuple[str, Json]]:
        """Events after `version`, as (ADDED | MODIFIED | DELETED | BOOKMARK, object), until the server hangs up."""


async def pages(api: Api, resource: Resource, *, labels: str = "", fields: str = "") -> AsyncIterator[Listing]:
    """One consistent list in pieces, so that a large cluster never sits in memory as JSON."""
    page = ""
    while True:
        listing = await api.list(resource, labels=labels, fields=fields, limit=250, page=page)
        yield listing
        if not (page := listing.next_page):
            return
