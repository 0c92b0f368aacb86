"""Admission of the cap and of parking: which pods get the cap's library, and which could never have what they ask for.

A pod that itself asks for either goes only where it is offered. One that has it by default takes what its cards offer.
The scheduler decides that when it grants, from the marks that are written here.
"""

import re

from gpulease.model import names
from gpulease.model.card import is_instance
from gpulease.model.names import Json
from gpulease.model.parsing import defaulted_keys
from gpulease.model.quantities import quoted
from gpulease.model.request import InvalidRequest, Request
from gpulease.settings import Settings

# The model of an instance is that of its card, then the word MIG, then a profile such as 1g.10gb.
_MIG_MODEL = re.compile(r"(?i)\bmig\b|\b[0-9]+g\.[0-9]+gb\b")


def set_by_default(annotations: dict[str, str], key: str) -> None:
    """Turns `cap` or `park` on unless the pod says something itself, and notes that this was only a default."""
    if names.REQUEST_PREFIX + key not in annotations:
        annotations[names.GRANT_DEFAULTS] = ",".join([*defaulted_keys(annotations), key])
        annotations[names.REQUEST_PREFIX + key] = "true"


def takes_only_instances(request: Request) -> bool:
    by_model = bool(request.models) and all(map(_MIG_MODEL.search, request.models))
    return by_model or (bool(request.uuids) and all(is_instance(uuid.upper()) for uuid in request.uuids))


def check_needs(pod: Json, request: Request, settings: Settings) -> None:
    """Refuses a pod that asks for the cap or for parking, and that no node could ever serve."""
    if not request.needs:
        return
    annotations = pod["metadata"]["annotations"]
    own_keys = (key for key in ("cap", "park") if getattr(request, key) and key not in defaulted_keys(annotations))
    asked = " and ".join(names.REQUEST_PREFIX + key for key in (*own_keys, *["max-memory"] * request.is_elastic))
    if names.GRANT_SANDBOXED in annotations:
        raise InvalidRequest(
            f"{asked} cannot work under the runtime class {quoted(pod['spec']['runtimeClassName'])}, whose sandbox "
            f"hides the pod's processes from the node; remove {asked}, or use another runtime class"
        )
    if takes_only_instances(request):
        raise InvalidRequest(
            f"{asked} cannot work on a MIG instance, and the pod allows no other GPU; remove {asked}, "
            "or ask for a share of a whole card"
        )
    if names.PARK_FEATURE in request.needs and not settings.parking_enabled:
        raise InvalidRequest(
            f"{names.REQUEST_PREFIX}park: parking is off in this cluster, so no node would take the pod; "
            "remove the annotation, or have an admin set the chart's parking.enabled"
        )


def library_purpose(request: Request, settings: Settings) -> str:
    """What the pod wants the cap's library for, or nothing."""
    wants_cap = settings.cap_default if request.cap is None else request.cap
    # Whole cards have no neighbour to protect.
    if request.park or request.is_elastic or (wants_cap and (request.lease or not request.whole)):
        return names.FOR_CAP
    # Its reservation need not exist yet, so whether that yields is known only when the pod is granted.
    return names.FOR_IDLENESS if request.yield_when_idle or request.lease else ""
