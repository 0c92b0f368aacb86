"""Admission of a pod that offers to be parked. The copy of its GPU memory will be charged to its own containers."""

import math
from collections import Counter

from kubernetes.utils.quantity import parse_quantity

from gpulease.model import names
from gpulease.model.names import Json
from gpulease.model.parsing import whole_number
from gpulease.model.quantities import format_mib, quoted
from gpulease.model.request import InvalidRequest, Request
from gpulease.settings import Settings
from gpulease_webhook.containers import all_containers, is_sidecar, resources_of

PARK = names.REQUEST_PREFIX + "park"
# It is part of the container, so it is still there when the webhook is called again, and in a copy of the pod.
RAM_ADDED = "GPULEASE_PARKING_RAM_MIB"
LIMIT_ADDED = "GPULEASE_PARKING_RAM_LIMIT_MIB"  # only where it differs, as in an elastic pod
_MIB = 1 << 20


def check_parking(spec: Json, request: Request) -> None:
    if request.cap is False:
        raise InvalidRequest(f"{PARK} needs the cap; remove {names.REQUEST_PREFIX}cap, or do not park the pod")
    for container in spec.get("initContainers", ()):
        if container["name"] in request.containers and not is_sidecar(container):
            raise InvalidRequest(
                f"the init container {quoted(container['name'])} runs without the cap, so {PARK} could not stop it; "
                "do its GPU work in the app's container, or do not park the pod"
            )


def add_parking_ram(spec: Json, request: Request, settings: Settings) -> list[str]:
    """Any container with the GPU may come to hold all of the grant. Returns the warnings."""
    if request.lease:
        return [f"{PARK} has no effect inside a reservation, which would keep the room"]
    if not settings.parking_enabled:  # it is a copy of a pod that had its team's default; any other was refused
        return [f"{PARK} has no effect until an admin sets the chart's parking.enabled"]
    if request.memory_mib is None or request.max_percent:
        return [
            f"{PARK}: the grant's size is not known yet, so add it to the container's RAM request and limit yourself"
        ]
    mib, most_mib = (size * (request.gpus or 1) for size in (request.memory_mib, request.max_mib or request.memory_mib))
    added = []
    for container in all_containers(spec):
        is_new = all(variable["name"] != RAM_ADDED for variable in container.get("env", ()))
        if is_new and names.CAPPED_SLOT_RESOURCE in resources_of(container):
            _raise_memory(container["resources"], mib, most_mib, always_request=True)
            container["env"].append({"name": RAM_ADDED, "value": str(mib)})
            container["env"] += [{"name": LIMIT_ADDED, "value": str(most_mib)}] if most_mib != mib else []
            added.append(container["name"])
    _raise_memory(spec.get("resources") or {}, mib * len(added), most_mib * len(added), always_request=False)
    return [f"{PARK}: {format_mib(mib)} of RAM was added to container {name}, for when it is parked" for name in added]


def parking_ram(spec: Json) -> dict[str, int]:
    """MiB that the pod's containers say they have for parking, by container."""
    return {container["name"]: mib for container in all_containers(spec) if (mib := _added_to(container)["requests"])}


def keep_parking_ram(spec: Json, old_spec: Json) -> None:
    """Keeps the raised RAM when a manifest is applied again with the amounts from before `add_parking_ram`."""
    containers = zip(all_containers(spec), all_containers(old_spec), strict=False)
    pairs = [(container, stored, _added_to(stored)) for container, stored in containers]
    for owner, stored, added in (*pairs, (spec, old_spec, sum((added for *_, added in pairs), Counter[str]()))):
        for side, mib in (+added).items():
            sent, kept = ((source.get("resources") or {}).get(side, {}).get("memory") for source in (owner, stored))
            if sent and kept and parse_quantity(sent) + mib * _MIB == parse_quantity(kept):
                owner["resources"][side]["memory"] = kept


def _added_to(container: Json) -> Counter[str]:
    values = {variable["name"]: variable.get("value") for variable in container.get("env", ())}
    requested, limited = (
        whole_number(values.get(name) or "0", 0, 10**9 - 1, f"{name} counts MiB") for name in (RAM_ADDED, LIMIT_ADDED)
    )
    return Counter(requests=requested, limits=limited or requested)


def _raise_memory(resources: Json, request_mib: int, limit_mib: int, *, always_request: bool) -> None:
    for side, mib in (("requests", request_mib), ("limits", limit_mib)) if request_mib else ():
        amounts = resources.get(side) or {}
        if "memory" in amounts or (always_request and side == "requests"):
            total = math.ceil(parse_quantity(amounts.get("memory", "0"))) + mib * _MIB
            resources[side] = {**amounts, "memory": f"{total // _MIB}Mi" if total % _MIB == 0 else str(total)}
