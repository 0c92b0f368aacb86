"""The story that `gpulease demo` tells on one card: sharing, waiting, the cap, parking, a reclaim and serving."""

import click

from gpulease.kube.api import LEASES, PODS, Resource
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.names import SERVING_LABEL
from gpulease.model.reasons import Reason
from gpulease_sandbox.bundled import bundled
from gpulease_sandbox.errors import SandboxError
from gpulease_sandbox.plan import NodeGroup
from gpulease_sandbox.sandbox import Sandbox

NODES = [NodeGroup("a100", count=1, gpus=1, model="A100-80GB", memory_mib=81920)]


_ENDPOINT_SLICES = Resource("discovery.k8s.io", "v1", "endpointslices", True)


class Tour:
    """Shows each kubectl command, and waits for what it leads to."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox

    def play(self) -> None:
        _heading("1. One simulated node has one 80Gi card. Two pods ask for 40Gi and 24Gi, and share it.")
        self._apply("sharing.yaml")
        self._wait("chat", Phase.ACTIVE)
        self._wait("embeddings", Phase.ACTIVE)
        self._kubectl("get", "gpuleases")

        _heading("2. A third asks for 32Gi. Only 16Gi are free, so it waits, and its lease says why.")
        self._apply("waiting.yaml")
        self._wait("trainer", Phase.PENDING, Reason.WAITING_FOR_MEMORY)
        self._kubectl("get", "gpuleases")

        _heading("3. One pod goes. Once it has stopped, the waiting pod gets its memory and starts.")
        self._kubectl("delete", "pod", "embeddings")
        self._wait("embeddings", Phase.ENDED)
        self._wait("trainer", Phase.ACTIVE)
        self._kubectl("get", "gpuleases")

        self._cap()
        self._parking()
        self._reclaim()
        self._serving()

    def _cap(self) -> None:
        _heading("4. A capped pod is granted 8Gi and tries to take 20Gi. It gets 8Gi, and its neighbours keep theirs.")
        self._apply("capped.yaml")
        self._sandbox.wait(lambda: any(lease.peak_mib for lease in self._leases("greedy")), "no use was seen", "nodes")
        columns = "custom-columns=POD:.spec.podRef.name,GRANTED:.status.memory,USED_MIB:.status.usedMiB"
        self._kubectl("get", "gpuleases", "-l", "gpulease.io/pod=greedy", "-o", columns)

    def _parking(self) -> None:
        self._clear()
        _heading("5. Two notebooks need 60Gi each. One is idle, so it is parked in host RAM, and both are Running.")
        self._apply("notebooks.yaml")
        self._sandbox.wait(
            lambda: self._notebook(Phase.PARKED) and self._notebook(Phase.ACTIVE), "none parked", "nodes"
        )
        parked, awake = self._notebook(Phase.PARKED), self._notebook(Phase.ACTIVE)
        self._wait(awake, Phase.ACTIVE)
        self._kubectl("get", "gpuleases")
        self._kubectl("get", "pods")

        _heading("6. The parked one makes a CUDA call. It gets its room back, and the other is parked.")
        self._kubectl("annotate", "--overwrite", "pod", parked, "sandbox.gpulease.io/idle=false")
        self._wait(parked, Phase.ACTIVE)
        self._wait(awake, Phase.PARKED)
        self._kubectl("get", "gpuleases")

    def _reclaim(self) -> None:
        self._clear()
        _heading("7. A team owns the card and leaves it idle, so another's pod borrows it.")
        self._apply("borrowing.yaml")
        self._sandbox.wait(
            lambda: any(lease.status.borrowed for lease in self._leases("borrower")), "none borrowed", "operator"
        )
        self._kubectl("get", "gpuleases")

        _heading("8. The team wants its card, and reclaims it.")
        self._apply("owner.yaml")
        self._wait("borrower", Phase.ENDED, Reason.RECLAIMED)
        self._wait("owner", Phase.ACTIVE)
        self._kubectl("get", "gpuleases", "--all-namespaces")

    def _serving(self) -> None:
        self._kubectl("delete", "pods", "--all", "--namespace", self._leases("owner")[0].namespace)
        _heading(
            "9. Two replicas of a model take turns on the card. Their Service sends traffic to the one that is awake."
        )
        self._apply("serving.yaml")

        def is_settled() -> bool:
            pods = self._sandbox.api.items(PODS, "default", "app=model")
            slices = self._sandbox.api.items(_ENDPOINT_SLICES, "default", "kubernetes.io/service-name=model")
            serving = [pod["metadata"]["name"] for pod in pods if SERVING_LABEL in pod["metadata"]["labels"]]
            endpoints = [endpoint["targetRef"]["name"] for found in slices for endpoint in found["endpoints"] or ()]
            return len(pods) == 2 and len(serving) == 1 and endpoints == serving

        self._sandbox.wait(is_settled, "no replica left the Service", "operator")
        columns = "custom-columns=POD:.metadata.name,IP:.status.podIP,SERVING:.metadata.labels.gpulease\\.io/serving"
        self._kubectl("get", "pods", "-l", "app=model", "-o", columns)
        self._kubectl("get", "endpointslices", "-l", "kubernetes.io/service-name=model")

    def _clear(self) -> None:
        self._kubectl("delete", "pods", "--all")

        def forgotten() -> bool:
            leases = list(map(Lease.from_json, self._sandbox.api.items(LEASES)))
            if all(lease.phase is Phase.ENDED for lease in leases):
                self._sandbox.api.delete_all(LEASES, "default")
            return not leases

        self._sandbox.wait(forgotten, "the leases did not end", "operator")

    def _apply(self, file: str) -> None:
        path = f"manifests/demo/{file}"
        self._kubectl("apply", "-f", str(bundled(path)), shown=f"apply -f {path}")

    def _kubectl(self, *arguments: str, shown: str = "") -> None:
        click.secho(f"\n$ kubectl {shown or ' '.join(arguments)}", fg="cyan")
        result = self._sandbox.kubectl(*arguments)
        if result.returncode:
            raise SandboxError(f"kubectl failed: {result.stderr.strip()}")
        click.echo(result.stdout, nl=False)

    def _leases(self, *pods: str) -> list[Lease]:
        return [lease for lease in map(Lease.from_json, self._sandbox.api.items(LEASES)) if lease.holder.name in pods]

    def _notebook(self, phase: Phase) -> str:
        return next((lease.holder.name for lease in self._leases("first", "second") if lease.phase is phase), "")

    def _wait(self, pod: str, phase: Phase, reason: Reason | None = None) -> None:
        def reached() -> bool:
            for lease in self._leases(pod):
                if lease.phase is phase and reason in (None, lease.reason):
                    body = self._sandbox.api.find(PODS, pod, lease.namespace)
                    return phase is not Phase.ACTIVE or bool(body and body["status"].get("phase") == "Running")
            return False

        self._sandbox.wait(reached, f"the lease of pod {pod} did not become {phase}", "operator")


def _heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)
