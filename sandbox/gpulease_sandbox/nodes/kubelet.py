"""The stand-in kubelet of one node. It also marks its Node while offline, as the node-lifecycle controller would."""

import logging
import time
from typing import Any

from msgspec.structs import replace

from gpulease.kube.api import NODES
from gpulease.model.names import SLOT_RESOURCE, SLOT_RESOURCES, Json
from gpulease.model.times import format_time
from gpulease_sandbox.nodes.description import CARDS, NO_PLUGIN, OFFLINE, Description, node_resources, ready_condition
from gpulease_sandbox.nodes.host import Host
from gpulease_sandbox.nodes.pod_runner import PodRunner
from gpulease_sandbox.nodes.retry import until_answered

log = logging.getLogger(__name__)

_UNREACHABLE = "node.kubernetes.io/unreachable"


class Kubelet:
    """Stands in for one node's kubelet."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._node: Json | None = None
        self._simulated = False
        self._assigned: dict[str, Json] = {}  # by UID: what the API server has bound here, whether seen or not
        self._runners: dict[str, PodRunner] = {}
        self._leftovers: dict[str, PodRunner] = {}
        self._marked: tuple[str, bool, str] | None = None

    def node_changed(self, node: Json | None) -> None:
        self._node = node
        if node is not None:
            self._read_description(node["metadata"].get("annotations") or {})
        if not self._simulated:
            return
        description = self._host.machine.description
        online = node is not None and description.fault != OFFLINE
        if online and not self._host.online.is_set():
            for uid in [*self._runners.keys() - self._assigned.keys(), *self._assigned]:
                self._sync(uid)
        self._host.connect(online=online)
        if description.kill_leftovers:
            self._kill_leftovers()
        if node is not None and self._marked != (mark := (node["metadata"]["uid"], online, description.fault)):
            self._marked = mark
            self._host.shared.tasks.create_task(self._mark_node())

    def pod_changed(self, uid: str, pod: Json | None) -> None:
        if pod is None:
            del self._assigned[uid]
        else:
            self._assigned[uid] = pod
        if self._host.online.is_set():
            self._sync(uid)
        if pod is None and self._host.machine.description.kill_leftovers:
            self._kill_leftovers()

    def _read_description(self, annotations: dict[str, str]) -> None:
        try:
            description = Description.parse(annotations)
        except ValueError as error:
            log.warning("%s: %s", self._host.name, error)
            return
        if CARDS in annotations:
            self._simulated = True
        else:  # the cards stay in the computer, whatever a Node made again says
            description = replace(description, cards=self._host.machine.description.cards)
        self._host.machine.description = description

    def _sync(self, uid: str) -> None:
        pod = self._assigned.get(uid)
        if uid in self._runners:
            self._runners[uid].update(pod)
            if pod is None:
                self._leftovers[uid] = self._runners.pop(uid)
                alive = self._host.machine.processes
                self._leftovers = {uid: runner for uid, runner in self._leftovers.items() if uid in alive}
        elif pod is not None:
            self._runners[uid] = PodRunner(self._host, pod)

    def _kill_leftovers(self) -> None:
        unseen = [self._runners.pop(uid) for uid in self._runners.keys() - self._assigned.keys()]
        for runner in (*unseen, *self._leftovers.values()):
            runner.kill()
        self._leftovers.clear()

    async def _mark_node(self) -> None:
        await until_answered(self._write_status)
        await until_answered(self._write_taints)

    async def _write_status(self) -> None:
        if self._node is None:
            return
        before, status = self._node["status"], dict[str, Any]()
        ready = ready_condition(online=self._host.online.is_set())
        if not any(
            condition["type"] == "Ready" and condition["status"] == ready["status"]
            for condition in before.get("conditions", ())
        ):
            status = {"conditions": [ready]}
        description, allocatable = self._host.machine.description, before.get("allocatable", {})
        slots = self._host.shared.settings.slots if description.cards else 0
        if SLOT_RESOURCE not in allocatable:
            status |= node_resources(slots)
        # A kubelet keeps the capacity of a plugin that has gone, and offers none of it.
        is_gone = description.fault == NO_PLUGIN
        if is_gone != (allocatable.get(SLOT_RESOURCE) == "0") and slots:
            offered = dict.fromkeys(SLOT_RESOURCES, "0" if is_gone else str(slots))
            status["allocatable"] = status.get("allocatable", {}) | offered
        if status:
            await self._patch(self._node, {"status": status}, "status")

    async def _write_taints(self) -> None:
        if self._node is None:
            return
        before = self._node["spec"].get("taints", [])
        taints = [taint for taint in before if taint["key"] != _UNREACHABLE]
        if not self._host.online.is_set():
            added = {"key": _UNREACHABLE, "timeAdded": format_time(time.time())}
            taints += [added | {"effect": effect} for effect in ("NoSchedule", "NoExecute")]
        if len(taints) != len(before):
            await self._patch(self._node, {"spec": {"taints": taints}}, None)

    async def _patch(self, node: Json, change: Json, sub: str | None) -> None:
        seen = {"metadata": {"resourceVersion": node["metadata"]["resourceVersion"]}}
        await self._host.shared.api.patch(NODES, self._host.name, None, seen | change, sub=sub)
