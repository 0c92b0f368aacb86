"""The AdmissionReview wire format. Handlers edit a copy of the object; the JSON patch is worked out here."""

import base64
import re
from collections.abc import Callable, Iterator
from typing import Any

import orjson
from msgspec import Struct

from gpulease.model.names import Json
from gpulease.model.request import InvalidRequest
from gpulease_webhook.surroundings import Surroundings


class MalformedReview(ValueError):
    """A body that the API server would not send. It is answered with 400."""


class Admission(Struct, frozen=True):
    """`old` is set for an update."""

    new: Json
    old: Json | None

    around: Surroundings
    authored: frozenset[str]  # the names of a new pod's containers before any webhook ran


# Edits `new` in place and returns warnings, or raises InvalidRequest.
Handler = Callable[[Admission], list[str]]


def namespace_in(review: Any) -> str:
    """Returns the review's namespace, or nothing if the review is malformed, which `answer` then says."""
    try:
        namespace = review["request"]["namespace"]
    except (LookupError, TypeError):
        return ""
    return namespace if isinstance(namespace, str) else ""


def runtime_class_in(review: Any) -> str:
    """Returns the RuntimeClass that the reviewed pod names, if any."""
    try:
        name = review["request"]["object"]["spec"]["runtimeClassName"]
    except (LookupError, TypeError):
        return ""
    return name if isinstance(name, str) else ""


def answer(review: Any, handler: Handler, around: Surroundings | None = None) -> Json:
    try:
        request = review["request"]
        uid, sent = request["uid"], request["object"]
        if not isinstance(uid, str):
            raise TypeError("the uid is no string")
        authored = _authored(sent["metadata"].pop("managedFields", None))  # they may be nested too deep to copy
        edited = orjson.loads(orjson.dumps(sent))
        verdict = _verdict(
            handler, sent, Admission(edited, request.get("oldObject"), around or Surroundings(), authored)
        )
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise MalformedReview("the body is not an admission.k8s.io/v1 AdmissionReview of this path's kind") from error
    return reply_to(uid, verdict)


def reply_to(uid: str, verdict: Json) -> Json:
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": {"uid": uid, **verdict}}


def _authored(managed_fields: list[Json] | None) -> frozenset[str]:
    """The API server notes who wrote which fields before it calls a webhook, so injected containers are not there."""
    specs = ((entry.get("fieldsV1") or {}).get("f:spec") or {} for entry in managed_fields or ())
    keys = (re.fullmatch(r'k:\{"name":"([a-z0-9-]+)"\}', key) for spec in specs for key in spec.get("f:containers", ()))
    return frozenset(key[1] for key in keys if key)


def _verdict(handler: Handler, sent: Json, admission: Admission) -> Json:
    try:
        warnings = handler(admission)
    except InvalidRequest as refusal:
        return {"allowed": False, "status": {"code": 400, "reason": "BadRequest", "message": str(refusal)}}
    verdict: Json = {"allowed": True}
    if warnings:
        verdict["warnings"] = warnings
    if patch := list(_changes(sent, admission.new, "")):
        verdict |= {"patchType": "JSONPatch", "patch": base64.b64encode(orjson.dumps(patch)).decode()}
    return verdict


def _changes(before: Any, after: Any, path: str) -> Iterator[Json]:
    """Unlike a general diff, this never searches for moved items, which is where the time would go."""
    if before == after:
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before.keys() - after.keys():
            yield {"op": "remove", "path": _child(path, key)}
        for key, value in after.items():
            if key in before:
                yield from _changes(before[key], value, _child(path, key))
            else:
                yield {"op": "add", "path": _child(path, key), "value": value}
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for index, (old, new) in enumerate(zip(before, after, strict=True)):
            yield from _changes(old, new, f"{path}/{index}")
    else:
        yield {"op": "replace", "path": path, "value": after}


def _child(path: str, key: str) -> str:
    return f"{path}/{key.replace('~', '~0').replace('/', '~1')}"
