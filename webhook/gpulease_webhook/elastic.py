"""Admission of a pod whose grant grows as it allocates."""

from gpulease.model import names
from gpulease.model.names import Json
from gpulease.model.pod import is_counted_by_kueue
from gpulease.model.request import InvalidRequest, Request
from gpulease_webhook.containers import all_containers, resources_of

MAX_MEMORY = names.REQUEST_PREFIX + "max-memory"
# JAX and TensorFlow take most of the card that they see at their start, which for an elastic pod is its maximum.
_TAKE_ONLY_WHAT_IS_NEEDED = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


def admit_elastic(pod: Json, request: Request) -> list[str]:
    """Call it once the containers have their slots. Returns the warnings."""
    if request.cap is False:
        raise InvalidRequest(f"{MAX_MEMORY} needs the cap; remove {names.REQUEST_PREFIX}cap, or ask for a fixed size")
    for container in all_containers(pod["spec"]):
        if names.CAPPED_SLOT_RESOURCE in resources_of(container):
            own = {variable["name"] for variable in container["env"]}
            container["env"] += [
                {"name": name, "value": value} for name, value in _TAKE_ONLY_WHAT_IS_NEEDED.items() if name not in own
            ]
    if is_counted_by_kueue(pod):
        return [f"{MAX_MEMORY} has no effect, since a pod may not grow past what Kueue has admitted it with"]
    if names.GRANT_GANG in pod["metadata"]["annotations"]:
        return [f"{MAX_MEMORY} has no effect in a gang, whose members have places of a fixed size"]
    return []
