"""The pod statuses that the stand-in kubelet writes. All containers of a pod act as one."""

import time
from ipaddress import IPv4Network
from uuid import UUID

from msgspec import Struct

from gpulease.model.names import Json
from gpulease.model.times import format_time

# This range is set aside for tests, and is routed nowhere.
_ADDRESSES = IPv4Network("198.18.0.0/15")
_OWN_CONDITIONS = ("Initialized", "ContainersReady", "Ready")


class Report(Struct, frozen=True):
    phase: str
    state: Json
    ready: bool = False
    restarts: int = 0

    def _resources(self, container: Json) -> Json:
        """What a running container really has. An in-place resize takes effect at once."""
        resources = container.get("resources") or {}
        return (
            {"resources": resources, "allocatedResources": resources.get("requests")} if "running" in self.state else {}
        )

    def status(self, pod: Json) -> Json:
        """Returns the status as a merge patch. That replaces lists whole, so it repeats the conditions of others."""
        before = pod.get("status", {})
        now = format_time(time.time())
        conditions = {condition["type"]: condition for condition in before.get("conditions", ())}
        for kind in _OWN_CONDITIONS:
            value = str(self.ready or kind == "Initialized")
            if conditions.get(kind, {}).get("status") != value:
                conditions[kind] = {"type": kind, "status": value, "lastTransitionTime": now}
        shared = {"state": self.state, "ready": self.ready, "restartCount": self.restarts, "imageID": ""}
        return {
            "phase": self.phase,
            "startTime": before.get("startTime", now),
            "podIP": (address := before.get("podIP") or _address_of(pod)),
            "podIPs": [{"ip": address}],
            "conditions": list(conditions.values()),
            "containerStatuses": [
                {"name": container["name"], "image": container["image"], **shared, **self._resources(container)}
                for container in pod["spec"]["containers"]
            ],
        }


def _address_of(pod: Json) -> str:
    """Nothing listens there. It lets EndpointSlices show which pods a Service would send traffic to."""
    return str(_ADDRESSES[UUID(pod["metadata"]["uid"]).int % _ADDRESSES.num_addresses])


def waiting(reason: str, message: str = "", restarts: int = 0) -> Report:
    phase = "Running" if restarts else "Pending"
    return Report(phase, {"waiting": {"reason": reason, "message": message}}, restarts=restarts)


def running(since: float, ready: bool, restarts: int) -> Report:
    return Report("Running", {"running": {"startedAt": format_time(since)}}, ready, restarts)


def ended(exit_code: int, restarts: int) -> Report:
    phase, reason = ("Failed", "Error") if exit_code else ("Succeeded", "Completed")
    state = {"exitCode": exit_code, "reason": reason, "finishedAt": format_time(time.time())}
    return Report(phase, {"terminated": state}, restarts=restarts)
