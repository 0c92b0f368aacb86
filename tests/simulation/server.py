"""An API server in memory, with the semantics that the protocol leans on: versions, preconditions, bindings, evictions.

It has no schemas, roles or admission; tests/integration covers those on the real one.
"""

import itertools
import math
from functools import reduce
from typing import NamedTuple

import orjson

from gpulease.kube.api import BUDGETS, PODS, Listing, PatchType, Resource
from gpulease.kube.errors import ApiError, Conflict, DisruptionBlocked, NotFound
from gpulease.model.times import format_time
from tests.simulation.books import finished
from tests.simulation.loop import clock

GRACE = 30


class Change(NamedTuple):
    version: int
    resource: Resource
    old: dict | None
    new: dict | None


def copy(body):
    return orjson.loads(orjson.dumps(body))


def merged(target, patch):
    if not isinstance(patch, dict):
        return patch
    result = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merged(result.get(key), value)
    return result


def _tested_and_replaced(body, steps):
    """As much of a JSON patch as the product uses."""
    for step in steps:
        first, *rest = step["path"].strip("/").split("/")
        if step["op"] == "replace" and not rest:
            body = {**body, first: step["value"]}
        elif step["op"] != "test" or reduce(dict.get, rest, body.get(first)) != step["value"]:
            raise ApiError(422, "the server rejected our request due to an error in our request")
    return body


def selects(body, namespace, labels, fields):
    if body is None or (namespace and body["metadata"].get("namespace") != namespace):
        return False
    have = body["metadata"].get("labels") or {}
    return _meets(labels, have.get) and _meets(fields, lambda path: _field(body, path))


def _meets(selector, value_of):
    for term in filter(None, selector.split(",")):
        key, equals, wanted = term.partition("=")
        if not equals:
            if (value_of(key.lstrip("!")) is None) != key.startswith("!"):
                return False
        elif ((value_of(key.rstrip("!")) or "") == wanted) == key.endswith("!"):
            return False
    return True


def _field(body, path):
    section, key = path.split(".")
    return (body.get(section) or {}).get(key)


class Server:
    """Stored objects are never changed in place. Callers must not change what they get, either."""

    def __init__(self):
        self.version = 1
        self.last_change = 0.0
        self.history = {}  # by resource
        self.listeners = []
        self.before_update = []  # each is given the stored object, and may write it first
        self._objects = {}
        self._uids = itertools.count(1)

    def all(self, resource):
        return list(self._objects.get(resource, {}).values())

    def find(self, resource, name, namespace=None):
        return self._objects.get(resource, {}).get((namespace or "", name))

    def get(self, resource, name, namespace=None):
        if (body := self.find(resource, name, namespace)) is None:
            raise NotFound(404, f"{resource.plural} {name!r} not found")
        return body

    def list(self, resource, namespace=None, labels="", fields=""):
        in_order = (body for _, body in sorted(self._objects.get(resource, {}).items()))
        return Listing([body for body in in_order if selects(body, namespace, labels, fields)], str(self.version))

    def create(self, resource, body, sub=None, dry_run=False):
        if sub:
            return {"binding": self._bind, "eviction": self._evict}[sub](body, dry_run)
        uid = f"uid-{next(self._uids)}"
        name = body["metadata"].get("name") or body["metadata"]["generateName"] + uid
        if self.find(resource, name, body["metadata"].get("namespace")):
            raise Conflict(409, f"{resource.plural} {name!r} already exists")
        metadata = {"name": name, "uid": uid, "generation": 1, "creationTimestamp": format_time(int(clock()))}
        return self._store(resource, None, merged(body, {"metadata": metadata, "status": None}))

    def replace(self, resource, body, sub=None):
        self._announce_update(resource, body["metadata"]["name"], body["metadata"].get("namespace"))
        return self._update(resource, self._checked(resource, body["metadata"]), body, sub)

    def patch(self, resource, name, namespace, body, sub=None, form=PatchType.MERGE):
        self._announce_update(resource, name, namespace)
        if form is PatchType.JSON:
            old = self.get(resource, name, namespace)
            return self._update(resource, old, _tested_and_replaced(old, body), sub)
        wanted = body.get("metadata", {})
        old = self._checked(resource, {**wanted, "name": name, "namespace": namespace, "uid": None})
        if wanted.get("uid") not in (None, old["metadata"]["uid"]):
            raise ApiError(422, "metadata.uid: field is immutable")
        if form is PatchType.STRATEGIC and "conditions" in body["status"]:
            conditions = (*old.get("status", {}).get("conditions", ()), *body["status"]["conditions"])
            body = merged(body, {"status": {"conditions": list({each["type"]: each for each in conditions}.values())}})
        return self._update(resource, old, merged(old, body), sub)

    def touch(self, resource, stored):
        """Changes nothing but its version."""
        self._store(resource, stored, stored)

    def _announce_update(self, resource, name, namespace):
        for listener in self.before_update:
            listener(resource, self.get(resource, name, namespace))

    def delete(self, resource, name, namespace=None, uid=None, version=None, grace=None):
        old = self._checked(resource, {"name": name, "namespace": namespace, "uid": uid, "resourceVersion": version})
        running = resource == PODS and old["spec"].get("nodeName") and not finished(old)
        if not old["metadata"].get("finalizers") and (not running or grace == 0):
            self._store(resource, old, None)
            return
        grace = (old["spec"].get("terminationGracePeriodSeconds", GRACE) if grace is None else grace) * bool(running)
        if grace < old["metadata"].get("deletionGracePeriodSeconds", math.inf):
            deleting = {"deletionTimestamp": format_time(int(clock()) + grace), "deletionGracePeriodSeconds": grace}
            self._store(resource, old, merged(old, {"metadata": deleting}))

    def remove(self, resource, body):
        """As when its last finalizer goes."""
        if (stored := self.find(resource, body["metadata"]["name"], body["metadata"].get("namespace"))) and (
            stored["metadata"]["uid"] == body["metadata"]["uid"]
        ):
            self._store(resource, stored, None)

    def _bind(self, binding, dry_run):
        pod = self._checked(PODS, binding["metadata"])
        if pod["spec"].get("nodeName"):
            raise Conflict(409, "the pod is already assigned to a node")
        annotations = binding["metadata"].get("annotations") or {}
        bound = {"metadata": {"annotations": annotations}, "spec": {"nodeName": binding["target"]["name"]}}
        self._store(PODS, pod, merged(pod, {**bound, "status": {"conditions": []}}))
        return {"kind": "Status", "status": "Success"}

    def _evict(self, eviction, dry_run):
        name, namespace = eviction["metadata"]["name"], eviction["metadata"]["namespace"]
        preconditions = eviction.get("deleteOptions", {}).get("preconditions", {})
        pod = self._checked(PODS, {"name": name, "namespace": namespace, **preconditions})
        if pod.get("status", {}).get("phase") == "Running" and "deletionTimestamp" not in pod["metadata"]:
            for budget in self.list(BUDGETS, namespace).items:
                covers = budget["spec"]["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
                if covers and not budget["status"]["disruptionsAllowed"]:
                    raise DisruptionBlocked(429, "the disruption budget allows no eviction")
        if not dry_run:
            self.delete(PODS, name, namespace, grace=eviction["deleteOptions"].get("gracePeriodSeconds"))
        return {"kind": "Status", "status": "Success"}

    def _checked(self, resource, wanted):
        stored = self.get(resource, wanted["name"], wanted.get("namespace"))
        for key in ("uid", "resourceVersion"):
            if wanted.get(key) and str(wanted[key]) != stored["metadata"][key]:
                raise Conflict(409, f"the {key} of {resource.plural} {wanted['name']!r} has changed")
        return stored

    def _update(self, resource, old, body, sub):
        if sub == "status":
            new = {**old, "status": body.get("status") or {}}
        else:
            metadata = {**old["metadata"], **{key: body["metadata"].get(key, {}) for key in ("labels", "annotations")}}
            metadata["generation"] += body.get("spec") != old.get("spec")
            new = {**old, "metadata": metadata, "spec": body.get("spec")}
        return old if new == old else self._store(resource, old, new)  # an idle write moves no version

    def _store(self, resource, old, new):
        self.version, self.last_change = self.version + 1, clock()
        metadata = (new or old)["metadata"]
        key, objects = (metadata.get("namespace") or "", metadata["name"]), self._objects.setdefault(resource, {})
        if new is None:
            del objects[key]
        else:
            objects[key] = new = {**new, "metadata": {**metadata, "resourceVersion": str(self.version)}}
        change = Change(self.version, resource, old, new)
        self.history.setdefault(resource, []).append(change)
        for listener in self.listeners:
            listener(change)
        return new
