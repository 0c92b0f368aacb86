"""Whether the kubelet is waiting to try one of a pod's containers again, read from the pod's container statuses."""

from enum import Enum, auto

from gpulease.model.names import SLOT_RESOURCES, Json

# The last two are what the kubelet shows for a while after a failed attempt, before it names the backoff.
_RETRY_REASONS = frozenset({"CrashLoopBackOff", "ImagePullBackOff", "ErrImagePull", "RunContainerError"})


class Backoff(Enum):
    """What a container that keeps failing means for the pod's use of its GPUs."""

    NONE = auto()  # no container waits to be tried again, or another one is still starting or loading
    BESIDE_GPU = auto()  # one waits, while a GPU container is ready and may be working
    BLOCKS_GPU = auto()  # one waits, and no GPU container runs


def backoff_of(spec: Json, status: Json) -> Backoff:
    statuses = (*(status.get("initContainerStatuses") or ()), *(status.get("containerStatuses") or ()))
    if all("running" in state.get("state", ()) for state in statuses):
        return Backoff.NONE
    init_containers = spec.get("initContainers") or ()
    containers = {container["name"]: container for container in (*init_containers, *spec.get("containers", ()))}
    setup_steps = {container["name"] for container in init_containers if container.get("restartPolicy") != "Always"}
    retries = gpu_is_ready = False
    for container_status in statuses:
        name, state = container_status["name"], container_status.get("state") or {}
        limits = (containers.get(name, {}).get("resources") or {}).get("limits") or {}
        has_gpu = any(slot in limits for slot in SLOT_RESOURCES)
        waiting_for = state.get("waiting", {}).get("reason")
        if waiting_for in _RETRY_REASONS:
            retries = True
        elif "terminated" in state:
            runs_once = name in setup_steps or spec.get("restartPolicy") == "OnFailure"
            is_done = runs_once and not state["terminated"].get("exitCode")
            retries |= bool(container_status.get("restartCount")) and not is_done
        elif (has_gpu or name in setup_steps) and ("running" in state or waiting_for == "ContainerCreating"):
            if not container_status.get("ready"):
                return Backoff.NONE
            gpu_is_ready |= has_gpu
    if not retries:
        return Backoff.NONE
    return Backoff.BESIDE_GPU if gpu_is_ready else Backoff.BLOCKS_GPU
