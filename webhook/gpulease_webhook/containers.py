"""Which of a pod's containers see the GPUs, and what each container is given."""

from collections.abc import Collection
from functools import cache

from gpulease.model import names
from gpulease.model.grant_annotations import part_suffix
from gpulease.model.names import Json
from gpulease.model.quantities import quoted
from gpulease.model.request import InvalidRequest, Request

MAX_CONTAINERS = 1000  # each adds to the patch, which the webhook builds in memory
DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
MESH_PROXIES = frozenset(
    {"istio-proxy", "linkerd-proxy", "kuma-sidecar", "consul-dataplane", "envoy", "envoy-sidecar", "queue-proxy"}
)

VARIABLES = {
    "NVIDIA_VISIBLE_DEVICES": names.GRANT_VISIBLE_DEVICES,
    "GPULEASE_DEVICES": names.GRANT_DEVICES,
    "GPULEASE_MEMORY_MIB": names.GRANT_MEMORY_MIB,
    "GPULEASE_MEMORY_FRACTION": names.GRANT_MEMORY_FRACTION,
}
# CUDA images set this variable to `all` themselves.
_NO_RUNTIME_DELIVERY = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}


@cache
def _gpu_variables(by_runtime: bool, capped: bool, suffix: str) -> list[Json]:
    sources = VARIABLES | ({"GPULEASE_MEMORY_FRACTION": names.GRANT_CAPPED_FRACTION} if capped else {})
    variables: list[Json] = [
        {
            "name": name,
            "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": f"metadata.annotations['{key}{suffix}']"}},
        }
        for name, key in sources.items()
    ]
    return variables if by_runtime else [_NO_RUNTIME_DELIVERY, *variables[1:]]


def all_containers(spec: Json) -> list[Json]:
    return [*spec.get("initContainers", ()), *(spec.get("containers") or ())]


def is_sidecar(init_container: Json) -> bool:
    return init_container.get("restartPolicy") == "Always"


def resources_of(container: Json) -> dict[str, str]:
    resources = container.get("resources", {})
    return {**resources.get("requests", {}), **resources.get("limits", {})}


def remove_resource(container: Json, name: str) -> None:
    for side in ("requests", "limits"):
        container.get("resources", {}).get(side, {}).pop(name, None)


def equip_containers(
    spec: Json,
    annotations: dict[str, str],
    request: Request,
    authored: Collection[str],
    *,
    capped: bool,
    by_runtime: bool,
) -> None:
    """`authored` are the containers that were there before any webhook ran, if that is known."""
    split = [part.container for part in request.split]
    named = (*request.containers, *split)
    if not spec.get("containers"):
        raise InvalidRequest("the pod has no containers; add one under spec.containers")
    if len(all_containers(spec)) > MAX_CONTAINERS:
        raise InvalidRequest(f"the pod has more than {MAX_CONTAINERS} containers; split it")
    _check_names(spec, named)
    chosen = set(named) or {_default_container(spec, annotations, authored)}
    # A finished init container that holds a slot can fail its whole pod when the kubelet restarts.
    lasting = [*filter(is_sidecar, spec.get("initContainers", ())), *spec["containers"]]
    # Without a slot somewhere, kube-scheduler would not call the extender.
    with_slot = chosen & {container["name"] for container in lasting} or {
        _default_container(spec, annotations, authored)
    }
    if not by_runtime and (slotless := chosen - with_slot):
        raise InvalidRequest(
            f"the init container {quoted(min(slotless))} cannot be given a GPU on this cluster; do its GPU work in "
            "the app's container, or make it a sidecar with restartPolicy: Always"
        )
    if split and (odd := with_slot ^ set(split)):
        raise InvalidRequest(
            f"{names.REQUEST_PREFIX}split is for all GPU containers but ordinary init ones; see {quoted(min(odd))}"
        )
    slot = names.CAPPED_SLOT_RESOURCE if capped else names.SLOT_RESOURCE
    for container in all_containers(spec):
        name, own = (
            container["name"],
            [variable for variable in container.get("env", ()) if variable["name"] not in VARIABLES],
        )
        suffix = part_suffix(request.split, name)
        ours = (
            _gpu_variables(by_runtime, capped and name in with_slot, suffix)
            if name in chosen
            else [_NO_RUNTIME_DELIVERY]
        )
        container["env"] = ours + own
        for resource in names.SLOT_RESOURCES:
            remove_resource(container, resource)
        for side in ("requests", "limits") if name in with_slot else ():
            container.setdefault("resources", {}).setdefault(side, {})[slot] = "1"


def hide_cards(container: Json) -> None:
    """Hides the node's cards from a container, unless its manifest says which it sees."""
    if all(variable["name"] != _NO_RUNTIME_DELIVERY["name"] for variable in container.get("env", ())):
        container["env"] = [_NO_RUNTIME_DELIVERY, *container.get("env", ())]


def _check_names(spec: Json, named: tuple[str, ...]) -> None:
    present = [container["name"] for container in all_containers(spec)]
    for name in named:
        if name not in present:
            raise InvalidRequest(
                f"{names.REQUEST_PREFIX}containers: the pod has no container {quoted(name)}; "
                f"it has {', '.join(map(quoted, present[:20]))}"
            )


def _default_container(spec: Json, annotations: dict[str, str], authored: Collection[str]) -> str:
    def unsuitability(container: Json) -> tuple[bool, ...]:
        # An earlier pass's choice stands, even if another webhook has put a container in front of it since.
        chosen_before = any(variable["name"] == "GPULEASE_DEVICES" for variable in container.get("env", ()))
        name = container["name"]
        return name != annotations.get(DEFAULT_CONTAINER), not chosen_before, name not in authored, name in MESH_PROXIES

    return str(min(spec["containers"], key=unsuitability)["name"])


def admit_debug_containers(pod: Json, old: Json) -> list[str]:
    """An ephemeral container can take no slot, so it would get round the cap. It sees no card."""
    present = {container["name"] for container in old["spec"].get("ephemeralContainers") or ()}
    added = [
        container for container in pod["spec"].get("ephemeralContainers") or () if container["name"] not in present
    ]
    for container in added:
        own = (variable for variable in container.get("env") or () if variable["name"] not in VARIABLES)
        container["env"] = [_NO_RUNTIME_DELIVERY, *own]
    return ["a debug container sees no GPU; to use the pod's cards, `kubectl exec` into its GPU container"] * bool(
        added
    )
