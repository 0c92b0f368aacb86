"""The cluster behind `gpulease demo --ui`: three teams, with servers, notebooks, a gang, and jobs that come and go."""

import contextlib
import itertools
from collections.abc import Iterator

from gpulease.kube.api import LEASES, NAMESPACES, PODS, TEAMS
from gpulease.kube.errors import NotFound
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.names import API_VERSION, REQUEST_PREFIX, Json
from gpulease_sandbox.client import SERVICE_ACCOUNTS
from gpulease_sandbox.nodes.description import PREFIX
from gpulease_sandbox.plan import NodeGroup
from gpulease_sandbox.sandbox import Sandbox

NODES = [NodeGroup("a100", 2, 4, "A100-80GB", 81920), NodeGroup("l4", 2, 2, "L4", 23552)]
_GUARANTEES = {"research": (5, 0), "serving": (2, 3), "students": (1, 1)}  # A100s and L4s
_JOBS_AT_ONCE = 4


class Workday:
    """`begin` fills the cluster, and each step of `changes` stirs it."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._api = sandbox, sandbox.api

    def begin(self) -> None:
        for name, (large, small) in _GUARANTEES.items():
            self._api.create(NAMESPACES, {"metadata": {"name": name}})
            gpus = [{"models": ["A100"], "guaranteed": large}, {"models": ["L4"], "guaranteed": small}]
            team = {"metadata": {"name": name}, "spec": {"namespaces": [name], "gpus": gpus}}
            self._api.create(TEAMS, {"apiVersion": API_VERSION, "kind": "GPUTeam", **team})
        self._sandbox.wait(
            lambda: all(self._api.find(SERVICE_ACCOUNTS, "default", name) for name in _GUARANTEES),
            "the namespaces have no accounts",
            "controller-manager",
        )
        for number in range(3):
            gang = {"gpus": "1", "models": "A100", "gang": "pretrain", "gang-size": "3"}
            self._pod("research", f"pretrain-{number}", gang, uses="74Gi", utilisation="100")
        self._pod("research", "forgotten", {"gpus": "1", "models": "A100"}, uses="2Gi", idle="true")
        self._pod("serving", "chat", {"memory": "48Gi"}, uses="44Gi", utilisation="30")
        self._pod("serving", "reranker", {"memory": "32Gi"}, uses="9Gi", utilisation="60")
        for name in ("embed-0", "embed-1", "speech"):
            self._pod("serving", name, {"memory": "10Gi"}, uses="8Gi")
        for name in ("thesis", "homework"):
            self._pod("students", name, {"memory": "30Gi", "park": "true"}, uses="18Gi", idle="true")
        self._pod("students", "too-large", {"memory": "120Gi"})
        self._sandbox.wait(lambda: self._park("homework"), "no notebook was parked", "operator")

    def changes(self) -> Iterator[None]:
        """More jobs than there is room for, so that some borrow and some wait."""
        for number in itertools.count():
            namespace = ("students", "research")[number % 2]
            self._pod(namespace, f"sweep-{number}", {"memory": "60Gi"}, uses=f"{45 + number % 3 * 5}Gi")
            with contextlib.suppress(NotFound):
                self._api.delete(PODS, f"sweep-{number - _JOBS_AT_ONCE}", namespace)
            if number >= _JOBS_AT_ONCE - 1:
                yield

    def _park(self, pod: str) -> bool:
        """True once the pod is parked."""
        for lease in map(Lease.from_json, self._api.items(LEASES, "students")):
            if lease.holder.name == pod and lease.peak_mib and lease.spec.parking is None:
                self._api.patch(LEASES, lease.name, "students", {"spec": {"parking": {"action": "Hold", "id": "1"}}})
            if lease.holder.name == pod and lease.phase is Phase.PARKED:
                return True
        return False

    def _pod(self, namespace: str, name: str, request: Json, **workload: str) -> None:
        annotations = {REQUEST_PREFIX + key: value for key, value in request.items()}
        annotations |= {PREFIX + key: value for key, value in workload.items()}
        spec = {"containers": [{"name": "main", "image": "none"}], "terminationGracePeriodSeconds": 1}
        self._api.create(
            PODS, {"metadata": {"name": name, "namespace": namespace, "annotations": annotations}, "spec": spec}
        )
