"""Handles on what a test has made. Every property is a live read, and values are plain JSON."""

import time

import orjson

from gpulease.kube.api import EVENTS, LEASES, LEDGERS, NODES, PODS, QUOTAS
from gpulease.model.labels import lease_name
from gpulease.model.names import GRANT_DEVICES, GRANT_GANG, GRANT_ID, GRANT_MEMORY_MIB
from gpulease.model.times import format_time
from gpulease_sandbox.nodes.description import PREFIX, card_uuid
from tests.support import audit
from tests.support.waiting import eventually


def annotations(prefix, options):
    """`run_for="2s"` becomes PREFIX/run-for. None removes the annotation in a patch."""
    return {prefix + key.replace("_", "-"): _text(value) for key, value in options.items()}


def _text(value):
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return value if value is None else str(value).lower() if isinstance(value, bool) else str(value)


class Handle:
    def __init__(self, api, resource, metadata):
        self.api, self.resource = api, resource
        self.name, self.namespace, self.uid = metadata["name"], metadata.get("namespace"), metadata.get("uid")

    def __repr__(self):
        return f"<{self.resource.plural}/{self.name}>"

    def get(self):
        return self.api.get(self.resource, self.name, self.namespace)

    @property
    def exists(self):
        """Another object under the same name does not count."""
        found = self.api.find(self.resource, self.name, self.namespace)
        return bool(found) and self.uid in (None, found["metadata"]["uid"])

    @property
    def status(self):
        return self.get().get("status", {})

    @property
    def phase(self):
        return self.status.get("phase")

    def condition(self, kind):
        return next((each for each in self.status.get("conditions", ()) if each["type"] == kind), {})

    def events(self, reason=None):
        about = f"involvedObject.uid={self.get()['metadata']['uid'] if self.uid is None else self.uid}"
        return [
            each for each in self.api.items(EVENTS, self.namespace, fields=about) if reason in (None, each["reason"])
        ]

    def patch(self, body, sub=""):
        return self.api.patch(self.resource, self.name, self.namespace, body, sub)

    def nest_managed_fields(self, depth):
        nested = orjson.Fragment(b'{"f:a":' * depth + b"{}" + b"}" * depth)
        entry = {"manager": "deep", "operation": "Update", "fieldsType": "FieldsV1", "fieldsV1": nested}
        return self.patch({"metadata": {"managedFields": [entry | {"apiVersion": self.get()["apiVersion"]}]}})

    def delete(self, grace=None):
        self.api.delete(self.resource, self.name, self.namespace, grace)

    def wait(self, check, what="is not as expected"):
        __tracebackhide__ = True
        eventually(check, what=lambda: f"{self} {what}; its status is {self.status if self.exists else 'gone'}")
        return self

    def wait_gone(self):
        __tracebackhide__ = True
        return self.wait(lambda: not self.exists, "still exists")

    def wait_event(self, reason):
        __tracebackhide__ = True
        return eventually(lambda: self.events(reason), what=f"{self} has no event {reason}")[0]


class Simulated(Handle):
    def play(self, **options):
        """Set sandbox.gpulease.io/ annotations: `pod.play(idle=True)`, `node.play(fault="offline")`."""
        self.patch({"metadata": {"annotations": annotations(PREFIX, options)}})


class Lease(Handle):
    @property
    def reason(self):
        return self.status.get("reason")

    @property
    def node(self):
        return self.status.get("node")

    def wait_phase(self, phase, reason=None):
        __tracebackhide__ = True
        wanted = {"phase": phase} | ({"reason": reason} if reason else {})
        return self.wait(lambda: wanted.items() <= self.status.items(), f"is not {phase} {reason or ''}")

    def wait_active(self):
        __tracebackhide__ = True
        return self.wait_phase("Active")

    def wait_pending(self, reason):
        __tracebackhide__ = True
        return self.wait_phase("Pending", reason)

    def wait_message(self, text):
        __tracebackhide__ = True
        return self.wait(lambda: text in self.status.get("message", ""), f"does not say {text!r}")

    def renew(self):
        """Raises ApiError if the webhook refuses. It replaces the time, which only has to differ from the last."""
        return self.patch({"spec": {"renewTime": format_time(time.time() + 1)}})


class Pod(Simulated):
    @property
    def lease(self):
        return Lease(self.api, LEASES, {"name": lease_name(self.name, self.uid), "namespace": self.namespace})

    @property
    def gang(self):
        return Lease(self.api, LEASES, {"name": self.annotations[GRANT_GANG], "namespace": self.namespace})

    @property
    def node(self):
        return self.get()["spec"].get("nodeName")

    @property
    def annotations(self):
        return self.get()["metadata"].get("annotations", {})

    @property
    def grant_id(self):
        return self.annotations.get(GRANT_ID)

    @property
    def devices(self):
        """MiB by card UUID, from its annotations."""
        written = self.annotations
        uuids, sizes = (filter(None, written.get(key, "").split(",")) for key in (GRANT_DEVICES, GRANT_MEMORY_MIB))
        return dict(zip(uuids, map(int, sizes), strict=True))

    @property
    def told_to_stop(self):
        found = self.api.find(PODS, self.name, self.namespace)
        return not found or found["metadata"]["uid"] != self.uid or "deletionTimestamp" in found["metadata"]

    def wait_bound(self):
        __tracebackhide__ = True
        return self.wait(lambda: self.node, "is not bound")

    def wait_phase(self, phase):
        __tracebackhide__ = True
        return self.wait(lambda: self.phase == phase, f"is not {phase}")

    def wait_running(self):
        __tracebackhide__ = True
        return self.wait_phase("Running")

    def wait_unschedulable(self, text=""):
        """kube-scheduler has turned it down with this in its message. Needs no operator."""
        __tracebackhide__ = True

        def refused():
            scheduled = self.condition("PodScheduled")
            return scheduled.get("reason") == "Unschedulable" and text in scheduled["message"]

        return self.wait(refused, f"was not refused with {text!r}")

    def wait_pending(self, reason):
        """Its lease gives this reason."""
        __tracebackhide__ = True
        self.lease.wait_pending(reason)
        return self

    def wait_told_to_stop(self):
        __tracebackhide__ = True
        return self.wait(lambda: self.told_to_stop, "was not told to stop")


class Quota(Handle):
    @property
    def used_mib(self):
        return self.status.get("usedMiB", 0)

    @property
    def charges(self):
        return audit.charges_in(self.get())

    def set(self, **spec):
        self.patch({"spec": spec})


class Node(Simulated):
    @property
    def ledger(self):
        return Handle(self.api, LEDGERS, {"name": self.name})

    def uuid(self, index=0):
        return card_uuid(self.name, index)

    @property
    def cards(self):
        return self.ledger.status.get("gpus", [])

    @property
    def grants(self):
        return self.ledger.status.get("grants", [])

    @property
    def nominations(self):
        return self.ledger.status.get("nominations", [])

    @property
    def holders(self):
        """The names of the pods and reservations in its ledger, sorted."""
        return sorted(grant["holder"]["name"] for grant in self.grants)

    @property
    def booked_mib(self):
        return sum(audit.size_of(grant) for grant in self.grants if not grant.get("reservation"))

    def cordon(self, *indexes):
        """Those cards, or the whole node."""
        self.ledger.patch({"spec": {"cordon": self._scope(indexes)}})

    def drain(self, *indexes, deadline_in=None):
        deadline = {} if deadline_in is None else {"deadline": format_time(time.time() + deadline_in)}
        self.ledger.patch({"spec": {"drain": self._scope(indexes) | deadline}})

    def uncordon(self):
        """Also cancels a drain."""
        self.ledger.patch({"spec": {"cordon": None, "drain": None}})

    def _scope(self, indexes):
        return {"gpus": [self.uuid(index) for index in indexes]} if indexes else {"node": True}


HANDLES = {PODS: Pod, LEASES: Lease, QUOTAS: Quota, NODES: Node}
