"""Three ways to give a pod a part of a GPU, on the same nodes."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

from bench.harness.rig import CARD_MIB, CARDS_PER_NODE, NAMESPACE, Rig
from gpulease.kube.api import EVENTS, LEASES, LEDGERS, NAMESPACES, NODES, PODS, TEAMS, Resource
from gpulease.model.names import API_VERSION, REQUEST_PREFIX, Json
from gpulease_sandbox.client import SERVICE_ACCOUNTS

DRA_GATE = "DRAConsumableCapacity=true"

_DRIVER = "gpu.example.com"
_EXTENDED_RESOURCE = "example.com/gpu-gib"
_CLASSES = Resource("resource.k8s.io", "v1", "deviceclasses", False)
_SLICES = Resource("resource.k8s.io", "v1", "resourceslices", False)
_TEMPLATES = Resource("resource.k8s.io", "v1", "resourceclaimtemplates", True)
_CLAIMS = Resource("resource.k8s.io", "v1", "resourceclaims", True)


class Contender:
    name: str
    summary: str
    namespaces: Sequence[str] = (NAMESPACE,)

    def __init__(self, rig: Rig, gib: int) -> None:
        self.rig, self.gib = rig, gib

    def install(self) -> None:
        """Before any contender is measured."""

    def prepare(self) -> None:
        """Before each of its turns. `clear` ends the turn."""

    def pod(self, name: str) -> Json:
        spec = {"containers": [{"name": "main", "image": "none"}], "automountServiceAccountToken": False}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": NAMESPACE}, "spec": spec}

    def booked_gib(self) -> float:
        """By its own records, which shows that the pods were not bound for nothing."""
        raise NotImplementedError

    def expected_gib(self, pods: int) -> float:
        return pods * self.gib

    def clear(self) -> None:
        self.rig.remove_all(PODS, self.namespaces)
        self._clear_records()
        self.rig.remove_all(EVENTS, self.namespaces)
        self.rig.wait_quiet()

    def _clear_records(self) -> None:
        pass

    def _node_names(self) -> list[str]:
        return [node["metadata"]["name"] for node in self.rig.api.items(NODES)]


class Plain(Contender):
    name = "plain"
    summary = "kube-scheduler alone, counting an extended resource for each node; it knows no cards, so is the ceiling"

    def install(self) -> None:
        amount = {_EXTENDED_RESOURCE: str(CARDS_PER_NODE * CARD_MIB // 1024)}
        patch = {"status": {"capacity": amount, "allocatable": amount}}
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda node: self.rig.api.patch(NODES, node, None, patch, "status"), self._node_names()))

    def pod(self, name: str) -> Json:
        pod = super().pod(name)
        pod["spec"]["containers"][0]["resources"] = {"limits": {_EXTENDED_RESOURCE: str(self.gib)}}
        return pod

    def booked_gib(self) -> float:
        pods = self.rig.api.items(PODS, NAMESPACE, fields="spec.nodeName!=")
        return sum(int(pod["spec"]["containers"][0]["resources"]["limits"][_EXTENDED_RESOURCE]) for pod in pods)


class Dra(Contender):
    name = "DRA"
    summary = "kube-scheduler with consumable capacity, and a claim for each pod from a ResourceClaimTemplate"

    def install(self) -> None:
        api = self.rig.api
        api.create(_CLASSES, {"metadata": {"name": _DRIVER}, "spec": {}})
        request = {"deviceClassName": _DRIVER, "capacity": {"requests": {"memory": f"{self.gib}Gi"}}}
        claim = {"spec": {"devices": {"requests": [{"name": "gpu", "exactly": request}]}}}
        api.create(_TEMPLATES, {"metadata": {"name": "gpu", "namespace": NAMESPACE}, "spec": claim})
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda node: api.create(_SLICES, _slice_of(node)), self._node_names()))

    def pod(self, name: str) -> Json:
        pod = super().pod(name)
        pod["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": "gpu"}]
        pod["spec"]["containers"][0]["resources"] = {"claims": [{"name": "gpu"}]}
        return pod

    def booked_gib(self) -> float:
        allocations = (claim["status"].get("allocation") for claim in self.rig.api.items(_CLAIMS, NAMESPACE))
        results = (result for allocation in allocations if allocation for result in allocation["devices"]["results"])
        return sum(int(result["consumedCapacity"]["memory"].removesuffix("Gi")) for result in results)

    def _clear_records(self) -> None:
        self.rig.remove_all(_CLAIMS)


class GpuLease(Contender):
    name = "gpulease"
    summary = "webhook, admission policies, extender, a GPUQuota, the operator, and each node's agent and start gate"

    def install(self) -> None:
        self.rig.add_quota()

    def pod(self, name: str) -> Json:
        pod = super().pod(name)
        pod["metadata"]["annotations"] = {REQUEST_PREFIX + "memory": f"{self.gib}Gi"}
        return pod

    def booked_gib(self) -> float:
        return float(sum(ledger["status"]["bookedMiB"] for ledger in self.rig.api.items(LEDGERS)) / 1024)

    def _clear_records(self) -> None:
        self.rig.wait(lambda: not self.booked_gib(), "the ledgers did not empty", pause=1)
        self.rig.wait_quiet()
        self.rig.remove_all(LEASES, self.namespaces)


class Mixed(GpuLease):
    name = "mixed"
    summary = (
        "the same with what a team sends: sizes from 1Gi to 24Gi, percentages and two cards, under the one GPUQuota"
    )
    # Each with the GiB that it books. Their mean is 8.
    _REQUESTS = (
        ("1Gi", 1, 1),
        ("2Gi", 1, 2),
        ("4Gi", 2, 8),
        ("5%", 1, 4),
        ("6Gi", 1, 6),
        ("3Gi", 1, 3),
        ("16Gi", 1, 16),
        ("24Gi", 1, 24),
    )

    def __init__(self, rig: Rig, gib: int) -> None:
        super().__init__(rig, gib)
        self._requests = cycle(self._REQUESTS)

    def prepare(self) -> None:
        self._requests = cycle(self._REQUESTS)

    def expected_gib(self, pods: int) -> float:
        return sum(gib for *_, gib in islice(cycle(self._REQUESTS), pods))

    def pod(self, name: str) -> Json:
        pod, (memory, gpus, _) = super().pod(name), next(self._requests)
        pod["metadata"]["annotations"] = {REQUEST_PREFIX + "memory": memory, REQUEST_PREFIX + "gpus": str(gpus)}
        return pod


class WithTeams(GpuLease):
    """Its teams exist only during its turns, since they change how every pod is placed."""

    name = "20 teams"
    summary = "gpulease with 20 teams in place of the quota, each with a guarantee and a limit; half the pods borrow"
    namespaces = tuple(f"team-{number}" for number in range(20))

    def __init__(self, rig: Rig, gib: int, pods: int) -> None:
        super().__init__(rig, gib)
        self._cards = -(-pods * gib * 1024 // CARD_MIB // len(self.namespaces))
        self._next_namespace = cycle(self.namespaces)

    def install(self) -> None:
        for name in self.namespaces:
            self.rig.api.create(NAMESPACES, {"metadata": {"name": name}})
        self.rig.wait(
            lambda: all(self.rig.api.find(SERVICE_ACCOUNTS, "default", name) for name in self.namespaces),
            "the namespaces got no service accounts",
        )

    def prepare(self) -> None:
        api, gpus = self.rig.api, [{"guaranteed": self._cards // 2, "limit": self._cards * 2}]
        for name in self.namespaces:
            spec = {"namespaces": [name], "gpus": gpus}
            api.create(TEAMS, {"apiVersion": API_VERSION, "kind": "GPUTeam", "metadata": {"name": name}, "spec": spec})
        self.rig.wait(
            lambda: all(team.get("status", {}).get("swept") for team in api.items(TEAMS)), "no team was swept"
        )
        self.rig.wait_quiet()

    def pod(self, name: str) -> Json:
        pod = super().pod(name)
        pod["metadata"]["namespace"] = next(self._next_namespace)
        return pod

    def _clear_records(self) -> None:
        super()._clear_records()
        for name in self.namespaces:
            self.rig.api.delete(TEAMS, name)


class Sampling(GpuLease):
    name = "sampling"
    summary = "gpulease with kube-scheduler's sampling of nodes on, which the chart turns off; see bench.sampling"

    def install(self) -> None:
        """It shares gpulease's quota, if that runs."""

    def prepare(self) -> None:
        self.rig.sample_nodes(True)

    def _clear_records(self) -> None:
        super()._clear_records()
        self.rig.sample_nodes(False)


def _slice_of(node: str) -> Json:
    card = {"allowMultipleAllocations": True, "capacity": {"memory": {"value": f"{CARD_MIB}Mi"}}}
    spec = {
        "driver": _DRIVER,
        "nodeName": node,
        "pool": {"name": node, "generation": 1, "resourceSliceCount": 1},
        "devices": [{"name": f"gpu-{index}", **card} for index in range(CARDS_PER_NODE)],
    }
    return {"metadata": {"name": node}, "spec": spec}
