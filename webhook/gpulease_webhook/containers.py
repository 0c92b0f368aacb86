"""Which of a pod's containers see the GPUs, and what each container is given."""

from gpulease.model import names
from gpulease.model.names import Json
from gpulease.model.quantities import quoted
from gpulease.model.request import InvalidRequest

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
_WITH_GPUS = [
    {"name": name, "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": f"metadata.annotations['{source}']"}}}
    for name, source in VARIABLES.items()
]
# CUDA images set this variable to `all` themselves.
_WITHOUT_GPUS = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]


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


def equip_containers(spec: Json, annotations: dict[str, str], named: tuple[str, ...]) -> None:
    if not spec.get("containers"):
        raise InvalidRequest("the pod has no containers; add one under spec.containers")
    if len(all_containers(spec)) > MAX_CONTAINERS:
        raise InvalidRequest(f"the pod has more than {MAX_CONTAINERS} containers; split it")
    _check_names(spec, named)
    chosen = set(named) or {_default_container(spec, annotations)}
    # A finished init container that holds a slot can fail its whole pod when the kubelet restarts.
    lasting = [*filter(is_sidecar, spec.get("initContainers", ())), *spec["containers"]]
    # Without a slot somewhere, kube-scheduler would not call the extender.
    with_slot = chosen & {each["name"] for each in lasting} or {_default_container(spec, annotations)}
    for container in all_containers(spec):
        own = [variable for variable in container.get("env", ()) if variable["name"] not in VARIABLES]
        container["env"] = (_WITH_GPUS if container["name"] in chosen else _WITHOUT_GPUS) + own
        if container["name"] in with_slot:
            for side in ("requests", "limits"):
                container.setdefault("resources", {}).setdefault(side, {})[names.SLOT_RESOURCE] = "1"
        else:
            remove_resource(container, names.SLOT_RESOURCE)


def _check_names(spec: Json, named: tuple[str, ...]) -> None:
    present = [container["name"] for container in all_containers(spec)]
    for name in named:
        if name not in present:
            raise InvalidRequest(
                f"{names.REQUEST_PREFIX}containers: the pod has no container {quoted(name)}; "
                f"it has {', '.join(map(quoted, present[:20]))}"
            )


def _default_container(spec: Json, annotations: dict[str, str]) -> str:
    def unsuitability(container: Json) -> tuple[bool, ...]:
        # An earlier pass's choice stands, even if another webhook has put a container in front of it since.
        chosen_before = any(variable["name"] == "GPULEASE_DEVICES" for variable in container.get("env", ()))
        name = container["name"]
        return name != annotations.get(DEFAULT_CONTAINER), not chosen_before, name in MESH_PROXIES

    return str(min(spec["containers"], key=unsuitability)["name"])
