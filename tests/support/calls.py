"""API requests as the proxy sees them, and names for those that the grant protocol is made of."""

import json
from dataclasses import dataclass
from functools import cached_property

from gpulease.model.names import GRANT_ID

_WRITES = {"POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}


@dataclass
class Call:
    part: str
    verb: str  # get, list, watch, create, update, patch or delete
    resource: str  # such as pods or pods/binding; empty for discovery
    namespace: str
    name: str
    content: bytes = b""
    status: int | None = None  # what the API server answered, if the call has reached it

    @classmethod
    def parse(cls, part, method, path, query, content):
        steps = path.strip("/").split("/")
        steps = steps[{"api": 2, "apis": 3}.get(steps[0], len(steps)) :]
        namespace = ""
        if len(steps) > 2 and steps[0] == "namespaces":
            _, namespace, *steps = steps
        plural, name, sub = [*steps, "", "", ""][:3]
        read = "watch" if query.get("watch") in ("true", "1") else "get" if name else "list"
        return cls(part, _WRITES.get(method, read), f"{plural}/{sub}" if sub else plural, namespace, name, content)

    @cached_property
    def body(self):
        return json.loads(self.content) if self.content.startswith(b"{") else {}

    def __repr__(self):
        return f"<{self.part}: {self.verb} {self.resource} {self.namespace}/{self.name} -> {self.status}>"


def matching(verbs, resource=None):
    """A test for calls: `matching("get list", "gpuledgers")`."""
    return lambda call: call.verb in verbs.split() and resource in (None, call.resource)


def _sets(annotation):
    return lambda call: POD_PATCH(call) and bool(call.body.get("metadata", {}).get("annotations", {}).get(annotation))


ANY = matching("get list watch create update patch delete")
WRITE = matching("create update patch delete")

LEDGER_WRITE = matching("update patch", "gpuledgers/status")
QUOTA_WRITE = matching("update patch", "gpuquotas/status")
LEASE_WRITE = matching("update patch", "gpuleases/status")
POD_READ = matching("get", "pods")
POD_PATCH = matching("patch", "pods")
GRANT_PATCH = _sets(GRANT_ID)
BINDING = matching("create", "pods/binding")
EVICTION = matching("create", "pods/eviction")
