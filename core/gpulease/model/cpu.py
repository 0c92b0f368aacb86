"""CPU as placement weighs it. kube-scheduler decides whether it fits; here it only breaks ties between nodes."""

import re
from functools import lru_cache

from gpulease.model.names import Json

_MILLI = {"m": 1, "": 1000, "k": 1_000_000}


@lru_cache(maxsize=1024)
def milli(quantity: str | None) -> int:
    """A CPU quantity as the API server stores it. Any other form counts as none."""
    match = re.fullmatch(r"([0-9]{1,12})(m|k|)", quantity or "")
    return int(match[1]) * _MILLI[match[2]] if match else 0


def requested_milli(pod_spec: Json) -> int:
    """What a pod asks for while it runs: its own figure, else that of its containers and sidecars."""
    sidecars = (
        container for container in pod_spec.get("initContainers") or () if container.get("restartPolicy") == "Always"
    )
    return _requested(pod_spec) or sum(map(_requested, (*(pod_spec.get("containers") or ()), *sidecars)))


def per_gib(cpu_milli: int, gpu_mib: int) -> int:
    return cpu_milli * 1024 // gpu_mib if gpu_mib > 0 else 0


def _requested(owner: Json) -> int:
    return milli(str(((owner.get("resources") or {}).get("requests") or {}).get("cpu", "")))
