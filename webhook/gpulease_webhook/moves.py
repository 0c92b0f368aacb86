"""Admission of a pod that may be moved, which means that its controller makes another in its place."""

from gpulease.model import names
from gpulease.model.names import Json
from gpulease.model.request import InvalidRequest, Request

MOVABLE = names.REQUEST_PREFIX + "movable"
# A team's default covers only these, since their pods lose no finished work by starting again. A Deployment's own
# template is tried out under its kind.
_STATELESS_KINDS = ("Deployment", "ReplicaSet", "StatefulSet")


def _controller_kind(pod: Json) -> str:
    return next(
        (str(owner.get("kind")) for owner in pod["metadata"].get("ownerReferences") or () if owner.get("controller")),
        "",
    )


def takes_default(pod: Json) -> bool:
    return _controller_kind(pod) in _STATELESS_KINDS


def check_movable(pod: Json, request: Request) -> list[str]:
    """Returns the warnings, or raises InvalidRequest."""
    if not (kind := _controller_kind(pod)):
        raise InvalidRequest(f"{MOVABLE} needs a controller that makes the pod again; use a Deployment, or remove it")
    if request.lease or names.GRANT_GANG in pod["metadata"]["annotations"] or kind == "DaemonSet":
        return [f"{MOVABLE} has no effect in a reservation, a gang or a DaemonSet, whose pods are not moved"]
    return []
